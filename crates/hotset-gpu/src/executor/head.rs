//! From the residual to what each output asks for. Only that comes back.

use bytemuck::{Pod, Zeroable, cast_slice};

use hotset_plan::HEAD_PANEL;

use super::{Area, Executor, HEAD_BATCH, Matrix, Vector, products::Stack};
use crate::{
    Result, Weights,
    parameters::{Product, Rows, Summary},
    pipelines::Shader,
};

/// What is wanted of a row.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Every logit.
    Logits,
    /// [`Panel`]s over the first `vocab` logits, each with the logit of `token` too.
    #[allow(missing_docs)]
    Panels { vocab: usize, token: u32 },
}

/// A run of [`HEAD_PANEL`] logits, reduced.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Panel {
    /// The largest, or NaN if any is not finite.
    pub peak: f32,
    /// The sum of their exponentials under that.
    pub exp_sum: f32,
    /// The first token that has the largest.
    pub best: u32,
    /// The logit of the token that was asked for.
    pub asked: f32,
}

/// The answer to a [`Request`].
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Outcome<'a> {
    Logits(&'a [f32]),
    Panels(&'a [Panel]),
}

impl Executor {
    /// Ends the pass, and gives `take` the index and the outcome of each of `outputs`, which each
    /// name a row.
    pub fn head(
        &mut self,
        (norm, head, weights): (Vector, Matrix, &Weights),
        outputs: &[(usize, Request)],
        mut take: impl FnMut(usize, Outcome<'_>),
    ) -> Result<()> {
        let (logits, summaries, [gather, requests]) =
            (self.areas.logits, self.areas.summaries, self.areas.outputs);
        for (first, batch) in (0..).step_by(HEAD_BATCH).zip(outputs.chunks(HEAD_BATCH)) {
            let asked = |(_, request): &(usize, Request)| match *request {
                Request::Logits => [0; 2],
                Request::Panels { vocab, token } => [vocab as u32, token],
            };
            self.write(gather, &batch.iter().map(|output| output.0 as u32).collect::<Vec<_>>())?;
            self.write(requests, &batch.iter().flat_map(asked).collect::<Vec<_>>())?;
            let scale = 1.0 / self.spec.logit_divisor;
            self.transform(
                Rows { gather, scale, ..self.normalized(self.areas.residual, norm) },
                batch.len(),
            );
            // The head is sensitive to rounding in its input.
            let product = Product { tokens: batch.len() as u32, ..Product::default() };
            self.multiply_stacks(
                &[head],
                (weights, Stack { rounded: false, ..Stack::ONE }),
                logits,
                product,
            );
            let panel = HEAD_PANEL as u32;
            let summary = Summary {
                logits: logits.start,
                vocab: logits.stride,
                panel,
                requests,
                out: summaries.start,
            };
            let grid = [self.groups(summaries.stride as usize / 4), batch.len(), 1];
            self.commands.dispatch(Shader::Summary, summary, &[&self.common], grid);

            let run = |(index, (_, request)): (usize, &(usize, Request))| {
                let Area { start, stride } =
                    if matches!(request, Request::Logits) { logits } else { summaries };
                start as usize + index * stride as usize
                    ..start as usize + (index + 1) * stride as usize
            };
            self.commands.read(&self.work.0, batch.iter().enumerate().map(run), |mut words| {
                for (index, output) in batch.iter().enumerate() {
                    let own;
                    (own, words) = words.split_at(run((index, output)).len());
                    take(
                        first + index,
                        match output.1 {
                            Request::Logits => Outcome::Logits(cast_slice(own)),
                            Request::Panels { .. } => Outcome::Panels(cast_slice(own)),
                        },
                    );
                }
            })?;
        }
        if outputs.is_empty() { self.finish() } else { Ok(()) }
    }
}
