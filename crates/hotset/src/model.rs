//! A loaded model.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use hotset_format::{Precision, Source};
use hotset_runtime::Engine;

use crate::{
    Accuracy, Error, Gates, Generate, Info, Message, Options, Prompt, Result, Sampling, Sequence,
    Timings, Tokenizer, Workload,
};

/// A model on its workers. Clones share it, and calls from several threads take turns token by token.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub engine: Arc<Mutex<Engine>>,
    /// A model without a usable tokenizer still works on ids.
    tokenizer: Result<Tokenizer, hotset_tokenizer::Error>,
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    pub sampling: Sampling,
    precision: Precision,
    info: Info,
}

/// How likely a model finds a text.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// The text's tokens.
    pub tokens: Vec<u32>,
    /// The natural log of the probability of each token after the first.
    pub logprobs: Vec<f32>,
}

impl Score {
    /// `None` for a text of fewer than two tokens.
    pub fn perplexity(&self) -> Option<f64> {
        let total: f64 = self.logprobs.iter().copied().map(f64::from).sum();
        (!self.logprobs.is_empty()).then(|| (-total / self.logprobs.len() as f64).exp())
    }
}

impl Model {
    /// Loads `model` with the default [`Options`].
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(model)
    }

    pub(crate) fn load(source: &Source, options: &Options) -> Result<Self> {
        let read_text = || {
            let text = source.text()?;
            let (start_token, end_tokens, sampling) =
                (text.start_token, text.end_tokens.clone(), text.sampling);
            Ok::<_, Error>((start_token, end_tokens, sampling, Tokenizer::new(text)))
        };
        let pack = || {
            let checkpoint = Arc::new(source.checkpoint()?);
            let info = Info::new(&checkpoint, options)?;
            Ok::<_, Error>((Engine::load(checkpoint, info.plan.clone(), options.kernels()?)?, info))
        };
        let (packed, text) = thread::scope(|scope| {
            let text = scope.spawn(read_text);
            (pack(), text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let ((engine, info), (start_token, mut end_tokens, sampling, tokenizer)) = (packed?, text?);
        let named = |name| tokenizer.as_ref().ok()?.named_token(name);
        if end_tokens.is_empty() {
            end_tokens.extend(named("eos_token"));
        }
        Ok(Self(Arc::new(Loaded {
            engine: Arc::new(Mutex::new(engine)),
            start_token: start_token.or_else(|| named("bos_token")),
            sampling: sampling.into(),
            precision: options.plan.precision,
            tokenizer,
            end_tokens,
            info,
        })))
    }

    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        self.0.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The model's shape, and where it lives.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// Its tokenizer, or why it has none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(|error| error.clone().into())
    }

    /// The ids of `text`, with any BOS that the tokenizer adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer()?.encode(text, true)?)
    }

    /// The text of `tokens`.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.tokenizer()?.decode(tokens))
    }

    /// Continues a text, or a run of ids.
    pub fn generate(&self, prompt: impl Into<Prompt>) -> Generate {
        Generate::new(self, prompt.into())
    }

    /// Answers a conversation, through the model's chat template.
    pub fn chat(&self, messages: &[Message]) -> Generate {
        Generate::new(self, Prompt::Chat(messages.to_vec()))
    }

    /// An empty sequence.
    pub fn sequence(&self) -> Result<Sequence> {
        Ok(Sequence { model: self.clone(), inner: self.engine().sequence()? })
    }

    /// The log-probability of each token of `text`.
    pub fn score(&self, text: impl Into<Prompt>) -> Result<Score> {
        Ok(self.score_all([text])?.remove(0))
    }

    /// Scores many texts, in order. Short ones share passes.
    pub fn score_all(
        &self,
        texts: impl IntoIterator<Item = impl Into<Prompt>>,
    ) -> Result<Vec<Score>> {
        /// Enough to fill a pass. Beyond that, more texts at once only take more KV memory.
        const TOKENS_AT_ONCE: usize = 512;
        const TEXTS_AT_ONCE: usize = 16;
        let (mut texts, mut sequences, mut scores) =
            (texts.into_iter().peekable(), Vec::new(), Vec::new());
        while texts.peek().is_some() {
            let (mut count, mut tokens) = (0, 0);
            while let Some(text) =
                texts.next_if(|_| count < TEXTS_AT_ONCE && tokens < TOKENS_AT_ONCE)
            {
                if count == sequences.len() {
                    sequences.push(self.engine().sequence()?);
                }
                sequences[count].assign(&text.into().tokens(self)?)?;
                (count, tokens) = (count + 1, tokens + sequences[count].tokens().len());
            }
            let logprobs = self.engine().log_probs(&mut sequences[..count])?;
            scores.extend(sequences.iter().zip(logprobs).map(|(sequence, logprobs)| Score {
                tokens: sequence.tokens().to_vec(),
                logprobs,
            }));
        }
        Ok(scores)
    }

    /// Compares the engine with a plain f32 computation on the same weights, and gives the gates
    /// that the result should pass.
    pub fn check(&self, text: impl Into<Prompt>) -> Result<(Accuracy, Gates)> {
        let (tokens, mut engine) = (text.into().tokens(self)?, self.engine());
        Ok((engine.check(&tokens, self.0.precision)?, engine.gates()))
    }

    /// Times decoding and prompts.
    pub fn bench(&self, workload: Workload) -> Result<Timings> {
        Ok(self.engine().bench(workload)?)
    }
}
