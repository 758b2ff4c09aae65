//! Muon for the layers' matrices, and Adam for the embedding and the taps.

use candle_core::{Result, Tensor};
use hotset_format::{Role, Weight};

const ADAM_RATE: f64 = 0.01;
const MUON_RATE: f64 = 0.02;
const DECAY: f64 = 0.1;

/// One tensor, and what is remembered of its gradients.
pub(crate) struct Parameter {
    pub value: Tensor,
    pub mean: Tensor,
    pub mean_square: Tensor,
}

impl Parameter {
    pub fn new(value: Tensor) -> Result<Self> {
        Ok(Self { mean: value.zeros_like()?, mean_square: value.zeros_like()?, value })
    }

    /// `pace` scales the learning rate, and `step` counts from one.
    pub fn update(
        &mut self,
        weight: &Weight,
        gradient: &Tensor,
        step: usize,
        pace: f64,
    ) -> Result<()> {
        let blend = |old: &Tensor, new: &Tensor, kept: f64| (old * kept)? + (new * (1.0 - kept))?;
        let (direction, rate) = if matches!(weight.role, Role::Embedding | Role::ConvolutionTaps) {
            let (kept, unbiased) = ([0.9, 0.99], |kept: f64| 1.0 - kept.powf(step as f64));
            self.mean = blend(&self.mean, gradient, kept[0])?;
            self.mean_square = blend(&self.mean_square, &gradient.sqr()?, kept[1])?;
            let deviation = ((&self.mean_square / unbiased(kept[1]))?.sqrt()? + 1e-10)?;
            (((&self.mean / unbiased(kept[0]))? / deviation)?, ADAM_RATE)
        } else {
            const KEPT: f64 = 0.95;
            self.mean = blend(&self.mean, gradient, KEPT)?;
            let tallness = (weight.rows as f64 / weight.cols as f64).max(1.0).sqrt();
            ((orthogonalized(&blend(&self.mean, gradient, KEPT)?)? * tallness)?, MUON_RATE)
        };
        self.value = ((&self.value * (1.0 - pace * rate * DECAY))? - (direction * (pace * rate))?)?;
        Ok(())
    }
}

/// Brings every singular value close to one, by Jordan's quintic Newton-Schulz iteration.
fn orthogonalized(matrix: &Tensor) -> Result<Tensor> {
    const TERMS: [f64; 3] = [3.4445, -4.775, 2.0315];
    let is_tall = matrix.dim(0)? > matrix.dim(1)?;
    let length = f64::from(matrix.sqr()?.sum_all()?.to_scalar::<f32>()?).sqrt();
    let mut x = (matrix / (length + 1e-12))?;
    for _ in 0..5 {
        let gram = if is_tall { x.t()?.matmul(&x)? } else { x.matmul(&x.t()?)? };
        let factor = ((&gram * TERMS[1])? + (gram.matmul(&gram)? * TERMS[2])?)?;
        x = ((&x * TERMS[0])? + if is_tall { x.matmul(&factor)? } else { factor.matmul(&x)? })?;
    }
    Ok(x)
}
