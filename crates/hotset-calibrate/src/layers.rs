//! Rounding a model's matrices in the order of their use.
//!
//! The original and the rounded model go through the text side by side. Each matrix is first fitted
//! to give the original's output from the rounded model's input, so it makes up for the error of
//! those before it, and is then rounded.

use faer::Mat;
use hotset_format::{Checkpoint, Precision, Projections, Role, Step, Weight};
use hotset_runtime::{Reference, Rows};

use crate::{
    Progress, Result, Shrinker,
    algebra::{matrix_of, outer_sum, product},
    rounding::Curvature,
    text::Texts,
};

/// What is known of the input that some matrices share.
struct Input {
    curvature: Curvature,
    /// The original's input less this one, times this one. Experts have none, as the two models
    /// may route a token differently; nor has latent attention, with its input for each head.
    drift: Option<Mat<f32>>,
}

impl Input {
    fn new(original: Option<&Rows>, x: &[Vec<f32>], importance: &[f32]) -> Result<Self> {
        let cols = x[0].len();
        let drift = original
            .map(|original| outer_sum((cols, |at| difference(original, x, at)), x, importance));
        let moments = outer_sum((cols, |at: usize| x[at].iter().copied()), x, importance);
        Ok(Self { curvature: Curvature::new(moments, x.len())?, drift })
    }
}

/// Whether a matrix reads something other than the one before it in its step does.
fn has_new_input(role: Role) -> bool {
    matches!(
        role,
        Role::ExpertGate | Role::ExpertDown | Role::QueryUp | Role::KeyUp | Role::ValueUp
    )
}

fn difference<'a>(
    a: &'a [Vec<f32>],
    b: &'a [Vec<f32>],
    token: usize,
) -> impl Iterator<Item = f32> + 'a {
    a[token].iter().zip(&b[token]).map(|(a, b)| a - b)
}

impl Shrinker<'_> {
    /// Chooses anew the values of each tensor of `model` that was rounded into blocks.
    pub(crate) fn calibrate(&self, model: &mut Checkpoint, texts: &Texts) -> Result<()> {
        let (spec, program) = (self.original.spec(), self.original.program());
        let reference = Reference { checkpoint: &self.original, precision: Precision::default() };
        let evenly = vec![1.0; texts.tokens.len()];
        let original_product =
            |weight: &Weight, x: &[Vec<f32>]| product(self.original.tensor(weight), x);
        let report =
            |stage, done| (self.report)(Progress { stage, done, total: program.steps.len() });

        // A tied head comes first, since every layer sees its rounding.
        if spec.tied_head && self.is_rounded(&program.head, model.tensor(&program.head).dtype()) {
            let mut states = reference.embed(
                &texts.tokens[..texts.tokens.len().div_ceil(4).next_multiple_of(texts.len)],
                texts.len,
            );
            for (done, step) in program.steps.iter().enumerate() {
                report("calibrating the head", done);
                reference.step(step, &mut states, &mut { original_product });
            }
            let input = Input::new(None, &reference.head_inputs(&states), &evenly)?;
            self.round(model, &program.head, &input, None);
        }

        let mut original = reference.embed(&texts.tokens, texts.len);
        let mut rounded =
            Reference { checkpoint: model, ..reference }.embed(&texts.tokens, texts.len);
        for (done, step) in program.steps.iter().enumerate() {
            report("calibrating", done);
            // A matrix that adds to the residual can make up for the error that is already in it.
            let adds_directly = matches!(step, Step::Project(step) if step.post_norm.is_none());
            let error = |at| {
                difference(&original.residual, &rounded.residual, at)
                    .map(|error| error / spec.residual_scale)
                    .collect()
            };
            let errors: Option<Rows> =
                adds_directly.then(|| (0..evenly.len()).map(error).collect());

            let has_one_input = match step {
                Step::Attention(step) => matches!(step.projections, Projections::Direct(_)),
                _ => !matches!(step, Step::Experts(_)),
            };
            let mut original_input = None;
            reference.step(step, &mut original, &mut |weight, x| {
                if has_one_input {
                    original_input.get_or_insert_with(|| x.to_vec());
                }
                original_product(weight, x)
            });
            // What follows divides by the residual's length, so an error counts for less beside a long one.
            let inverse_square = |x: &Vec<f32>| 1.0 / (self.kernels.dot(x, x) + spec.norm_epsilon);
            let importance = if adds_directly {
                &original.residual.iter().map(inverse_square).collect()
            } else {
                &evenly
            };

            let (mut shared, mut outcome) = (None, Ok(()));
            reference.step(step, &mut rounded, &mut |weight, x| {
                shared.take_if(|_| has_new_input(weight.role));
                if self.is_rounded(weight, model.tensor(weight).dtype())
                    && !x.is_empty()
                    && outcome.is_ok()
                {
                    let input = shared
                        .take()
                        .map_or_else(|| Input::new(original_input.as_ref(), x, importance), Ok);
                    outcome = input.map(|input| {
                        let pull = errors.as_ref().map(|errors| {
                            outer_sum(
                                (weight.rows, |at: usize| errors[at].iter().copied()),
                                x,
                                importance,
                            )
                        });
                        self.round(model, weight, &input, pull);
                        shared = Some(input);
                    });
                }
                product(model.tensor(weight), x)
            });
            outcome?;
        }

        if !spec.tied_head && self.is_rounded(&program.head, model.tensor(&program.head).dtype()) {
            let input = Input::new(
                Some(&reference.head_inputs(&original)),
                &reference.head_inputs(&rounded),
                &evenly,
            )?;
            self.round(model, &program.head, &input, None);
        }
        Ok(())
    }

    /// `pull` is any further output that is wanted, times the input.
    fn round(
        &self,
        model: &mut Checkpoint,
        weight: &Weight,
        input: &Input,
        pull: Option<Mat<f32>>,
    ) {
        let mut target = matrix_of(self.original.tensor(weight));
        let drifted = input.drift.as_ref().map(|drift| &target * drift);
        if let Some(pull) = drifted.into_iter().chain(pull).reduce(|a, b| a + b) {
            target += input.curvature.solve(&pull);
        }
        model.set(weight, input.curvature.round(&target, model.tensor(weight).dtype()));
    }
}
