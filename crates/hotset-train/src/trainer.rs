//! The run, a step at a time.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use candle_core::{Device::Cpu, Tensor, Var};
use hotset_format::{Checkpoint, DType, Role, TextSpec, Weight, export, export_size};
use hotset_tokenizer::Tokenizer;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    Corpus, Error, Result,
    network::{Network, Weights},
    optimizer::Parameter,
    resume::State,
    shape::{self, CONTEXT, EXPORTED},
    vocabulary::{self, BOUNDARY},
};

const STEP_TOKENS: usize = 8192;
/// Attention is cheap at this length. The last steps stretch it to the whole context.
const USUAL_LEN: usize = 256;
/// The share of the steps that come last, and see the weights as q8_0 rounds them.
const FINISHING: f64 = 0.08;
const DROPOUT: f32 = 0.05;
const SAVE_EVERY: Duration = Duration::from_secs(10);

/// What to train.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The most bytes of weights.
    pub budget: usize,
    /// Steps of 8,192 tokens; by default ten passes over the corpus, or 40 tokens for each parameter
    /// if that is less.
    pub steps: Option<usize>,
    /// Decides the first weights and the order of the text.
    pub seed: u64,
    /// Carry on from where a run with the same corpus and settings was last saved.
    pub resume: bool,
}

impl Settings {
    /// The defaults for a model of at most `budget` bytes.
    pub fn new(budget: usize) -> Self {
        Self { budget, steps: None, seed: 0, resume: false }
    }
}

/// The losses after some step, in nats for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// How many steps were done.
    pub step: usize,
    /// On that step's text.
    pub training: f32,
    /// On a sample of the held-out text.
    pub validation: f32,
}

/// The exported model, on all of the held-out text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// In nats for each token.
    pub loss: f64,
    /// The same for each byte, in bits.
    pub bits_per_byte: f64,
}

/// A run. Its result does not depend on the number of threads, or on being resumed.
pub struct Trainer {
    model: Checkpoint,
    text: TextSpec,
    corpus: Corpus,
    /// The documents, with a boundary before each: those to learn from, and those held out.
    tokens: [Vec<u32>; 2],
    /// For the usual length, and for the last steps.
    networks: [Network; 2],
    state: State,
    steps: usize,
    seed: u64,
    output: PathBuf,
    saved: Instant,
    /// Each thread works on texts of its own.
    threads: ThreadPool,
}

fn resume_path(output: &Path) -> PathBuf {
    output.with_added_extension("resume")
}

impl Trainer {
    /// Reads `corpus`, and gets ready to write a GGUF file to `output`.
    pub fn new(corpus: &Path, output: &Path, settings: &Settings) -> Result<Self> {
        let (config, saved) = (shape::fitting(settings.budget)?, resume_path(output));
        if saved.exists() && !settings.resume {
            return Err(Error::Invalid(format!(
                "{} holds an unfinished run; add --resume, or delete it",
                saved.display()
            )));
        }
        if output.exists() && corpus.canonicalize().ok() == output.canonicalize().ok() {
            return Err(Error::Invalid(format!(
                "{} is the corpus; name another file",
                output.display()
            )));
        }
        let (corpus, mut model, mut hasher) =
            (Corpus::read(corpus)?, Checkpoint::synthetic(&config, settings.seed)?, Xxh3::new());
        let recipe = format!("{config} {:?} {}", settings.steps, settings.seed);
        corpus
            .training
            .iter()
            .chain(&corpus.held_out)
            .chain([&recipe])
            .for_each(|text| hasher.update(text.as_bytes()));
        let (norms, learned): (Vec<_>, Vec<_>) =
            model.program().weights().into_iter().partition(Weight::is_norm);
        norms.iter().for_each(|norm| model.edit(norm, |gains| gains.fill(1.0)));

        let state = if saved.exists() {
            State::load(&saved, hasher.digest(), learned.into_iter())?
        } else {
            let parameters = learned
                .iter()
                .map(|weight| Ok((*weight, first_value(&model, weight)?)))
                .collect::<Result<_>>()?;
            State {
                fingerprint: hasher.digest(),
                tokenizer: vocabulary::train(&corpus.training)?,
                step: 0,
                curve: Vec::new(),
                parameters,
            }
        };
        let text = vocabulary::text_spec(state.tokenizer.clone())?;
        export_size(&model, &text, EXPORTED, output)?;
        let tokenizer = Tokenizer::new(text.clone())?;
        let threads = ThreadPoolBuilder::new()
            .num_threads(std::thread::available_parallelism().map_or(1, usize::from))
            .build();
        let threads =
            threads.map_err(|error| Error::Invalid(format!("cannot start threads: {error}")))?;
        let tokens = [
            threads.install(|| pack(&tokenizer, &corpus.training))?,
            pack(&tokenizer, &corpus.held_out)?,
        ];
        if tokens[0].len() <= CONTEXT || tokens[1].len() < 2 {
            return Err(Error::Invalid("the corpus repeats itself too much to learn from".into()));
        }
        let usual_steps = (10 * tokens[0].len()).min(40 * model.parameters()).div_ceil(STEP_TOKENS);
        Ok(Self {
            networks: [
                Network::new(model.spec(), USUAL_LEN)?,
                Network::new(model.spec(), CONTEXT)?,
            ],
            steps: settings.steps.unwrap_or(usual_steps),
            seed: settings.seed,
            output: output.to_owned(),
            saved: Instant::now(),
            threads,
            model,
            text,
            corpus,
            tokens,
            state,
        })
    }

    /// The text, and what was wrong with it.
    pub fn corpus(&self) -> &Corpus {
        &self.corpus
    }

    /// How many values the model has.
    pub fn parameters(&self) -> usize {
        self.model.parameters()
    }

    /// The steps that are done, and the steps in all.
    pub fn progress(&self) -> (usize, usize) {
        (self.state.step, self.steps)
    }

    /// The losses so far, at about 40 points of the whole run.
    pub fn curve(&self) -> &[Point] {
        &self.state.curve
    }

    /// Takes a step, or returns false if none is left.
    pub fn step(&mut self) -> Result<bool> {
        if self.state.step >= self.steps {
            return Ok(false);
        }
        let (step, left) = (self.state.step + 1, 1.0 - self.state.step as f64 / self.steps as f64);
        let is_finishing = left <= FINISHING || step == self.steps;
        let (training, gradients) = self.gradients(is_finishing)?;
        if !training.is_finite() {
            return Err(Error::Invalid(format!(
                "the loss is not finite at step {step}; start over with another --seed"
            )));
        }
        // Up over the first steps, level, and then down to nothing.
        let pace = (step as f64 / (self.steps as f64 / 50.0).max(2.0)).min(1.0).min(left / 0.6);
        let update = |(weight, parameter): (&Weight, &mut Parameter)| {
            parameter.update(weight, &gradients[weight], step, pace)
        };
        self.threads.install(|| self.state.parameters.par_iter_mut().try_for_each(update))?;

        self.state.step = step;
        if step == 1 || step == self.steps || step.is_multiple_of(self.steps.div_ceil(40)) {
            let validation = self.held_out_loss(&self.networks[0], 2 * STEP_TOKENS)? as f32;
            self.state.curve.push(Point { step, training, validation });
        }
        if step == 1 || self.saved.elapsed() > SAVE_EVERY {
            self.state.save(&resume_path(&self.output))?;
            self.saved = Instant::now();
        }
        Ok(true)
    }

    /// The mean loss on this step's text, and its gradients. They are taken at the rounded weights
    /// when finishing, and applied to the exact ones.
    fn gradients(&self, is_finishing: bool) -> Result<(f32, Weights)> {
        let variable = |(weight, value): (Weight, Tensor)| {
            Ok((weight, Var::from_tensor(&value)?.into_inner()))
        };
        let weights =
            self.weights(is_finishing)?.into_iter().map(variable).collect::<Result<Weights>>()?;
        let (network, tokens) = (&self.networks[usize::from(is_finishing)], &self.tokens[0]);
        let of_text = |index: usize| {
            let mut random = Pcg64Mcg::seed_from_u64(
                self.seed ^ ((self.state.step * STEP_TOKENS + index) as u64).rotate_left(24),
            );
            let text =
                &tokens[random.random_range(0..tokens.len() - network.len())..][..=network.len()];
            let mut drop_some = |added: Tensor| {
                let kept = (0..added.elem_count())
                    .map(|_| f32::from(random.random::<f32>() >= DROPOUT) / (1.0 - DROPOUT));
                Tensor::from_iter(kept, &Cpu)?.reshape(added.shape())? * added
            };
            let loss = (network.loss(&weights, text, &mut drop_some)? / STEP_TOKENS as f64)?;
            let mut store = loss.backward()?;
            let gradients: Weights = weights
                .iter()
                .filter_map(|(weight, value)| Some((*weight, store.remove(value)?)))
                .collect();
            Ok((loss.to_scalar::<f32>()?, gradients))
        };
        self.threads.install(|| sum_in_order(0..STEP_TOKENS / network.len(), &of_text))
    }

    fn weights(&self, rounded: bool) -> Result<Weights> {
        let value = |(weight, parameter): (&Weight, &Parameter)| {
            let dtype = if rounded { EXPORTED.dtype_of(weight, DType::F32) } else { DType::F32 };
            let values = stored(weight, &parameter.value)?.to_dtype(dtype).to_values();
            Ok((*weight, Tensor::from_vec(values, (weight.rows, weight.cols), &Cpu)?))
        };
        self.state.parameters.iter().map(value).collect()
    }

    /// The mean loss of the rounded weights on about `most` held-out tokens, taken evenly.
    fn held_out_loss(&self, network: &Network, most: usize) -> Result<f64> {
        let (weights, tokens) = (self.weights(true)?, &self.tokens[1]);
        let starts: Vec<_> =
            (0..tokens.len() - 1).step_by(network.len() * tokens.len().div_ceil(most)).collect();
        let of_text = |&start: &usize| {
            let text = &tokens[start..tokens.len().min(start + network.len() + 1)];
            let shorter = (text.len() <= network.len())
                .then(|| Network::new(self.model.spec(), text.len() - 1))
                .transpose()?;
            let loss = shorter.as_ref().unwrap_or(network).loss(&weights, text, &mut Ok)?;
            Ok((f64::from(loss.to_scalar::<f32>()?), (text.len() - 1) as f64))
        };
        let (losses, counts): (Vec<_>, Vec<_>) =
            self.threads.install(|| starts.par_iter().map(of_text).collect::<Result<_>>())?;
        Ok(losses.iter().sum::<f64>() / counts.iter().sum::<f64>())
    }

    /// The trainer's own logits after each of `tokens`, with the weights as they are exported.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
        Ok(Network::new(self.model.spec(), tokens.len())?
            .logits(&self.weights(true)?, tokens)?
            .to_vec2()?)
    }

    /// Writes the model, and deletes what a run would resume from.
    pub fn finish(&mut self) -> Result<Summary> {
        for (weight, parameter) in &self.state.parameters {
            self.model.set(weight, stored(weight, &parameter.value)?);
        }
        export(&self.model, &self.text, EXPORTED, &self.output)?;
        // A run of no steps has saved nothing.
        let _ = std::fs::remove_file(resume_path(&self.output));
        let (loss, bytes) = (
            self.held_out_loss(&self.networks[1], usize::MAX)?,
            self.corpus.held_out.iter().map(String::len),
        );
        let bits = loss * (self.tokens[1].len() - 1) as f64 / std::f64::consts::LN_2;
        Ok(Summary { loss, bits_per_byte: bits / bytes.sum::<usize>() as f64 })
    }
}

/// The matrices that add to the residual start small, so that the embedding gets through at first.
fn first_value(model: &Checkpoint, weight: &Weight) -> Result<Parameter> {
    let scale = match weight.role {
        Role::AttentionOut | Role::ConvolutionOut | Role::Down => 0.05,
        Role::Embedding => 0.5,
        _ => 1.0,
    };
    let random =
        Tensor::from_vec(model.tensor(weight).to_values(), (weight.rows, weight.cols), &Cpu)?;
    Ok(Parameter::new((random * scale)?)?)
}

fn stored(weight: &Weight, value: &Tensor) -> Result<hotset_format::Tensor> {
    Ok(hotset_format::Tensor::from_values(weight.cols, &value.flatten_all()?.to_vec1()?))
}

fn pack(tokenizer: &Tokenizer, documents: &[String]) -> Result<Vec<u32>> {
    tokenizer.prepare()?;
    let encode =
        |document: &String| Ok([vec![BOUNDARY], tokenizer.encode_continuation(document)?].concat());
    Ok(documents.par_iter().map(encode).collect::<Result<Vec<_>>>()?.concat())
}

/// Adds up by halves, so that the order of the sums does not depend on the threads.
fn sum_in_order(
    texts: std::ops::Range<usize>,
    of_text: &(dyn Fn(usize) -> Result<(f32, Weights)> + Sync),
) -> Result<(f32, Weights)> {
    if texts.len() == 1 {
        return of_text(texts.start);
    }
    let middle = texts.start + texts.len() / 2;
    let (left, right) = rayon::join(
        || sum_in_order(texts.start..middle, of_text),
        || sum_in_order(middle..texts.end, of_text),
    );
    let ((loss, left), (more, right)) = (left?, right?);
    Ok((
        loss + more,
        left.into_iter()
            .map(|(weight, own)| Ok((weight, (own + &right[&weight])?)))
            .collect::<Result<_>>()?,
    ))
}
