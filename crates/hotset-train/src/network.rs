//! The model's steps in candle, which differentiates them.
//!
//! Norms have no learned gains, since the matrix after each can learn the same. Candle is quick at
//! products and at whole-tensor arithmetic and slow at the rest, which shapes some of the formulas.

use std::collections::BTreeMap;

use candle_core::{D, DType, Device::Cpu, Result, Tensor};
use hotset_format::{Attention, Convolution, ModelSpec, Program, Projections, Step, Weight};

/// Each matrix with a row for each output.
pub(crate) type Weights = BTreeMap<Weight, Tensor>;

/// What depends only on the shape and on the length of a text.
pub(crate) struct Network {
    spec: ModelSpec,
    program: Program,
    /// A column of ones, to repeat a row for each position.
    ones: Tensor,
    cosines: Tensor,
    sines: Tensor,
    /// Turns each pair of a head by a quarter.
    quarter_turn: Tensor,
    /// One where a position sees another.
    visible: Tensor,
}

impl Network {
    pub fn new(spec: &ModelSpec, len: usize) -> Result<Self> {
        let (dims, frequencies) = (spec.head_dim, spec.ropes[0].frequencies());
        let angles = (0..len * dims).map(|at| (at / dims) as f32 * frequencies[at % dims / 2]);
        let angles = Tensor::from_iter(angles, &Cpu)?.reshape((len, dims))?;
        let turn = |at: usize| match (at / dims, at % dims) {
            (from, to) if from ^ 1 == to => to as f32 - from as f32,
            _ => 0.0,
        };
        Ok(Self {
            spec: spec.clone(),
            program: spec.lower(),
            ones: Tensor::ones((len, 1), DType::F32, &Cpu)?,
            cosines: angles.cos()?,
            sines: angles.sin()?,
            quarter_turn: Tensor::from_iter((0..dims * dims).map(turn), &Cpu)?
                .reshape((dims, dims))?,
            visible: Tensor::tril2(len, DType::F32, &Cpu)?,
        })
    }

    pub fn len(&self) -> usize {
        self.ones.elem_count()
    }

    /// The summed surprise at each of `text`'s tokens after the first, of which there are [`Self::len`].
    pub fn loss(&self, weights: &Weights, text: &[u32], dropped: Dropout<'_>) -> Result<Tensor> {
        let (states, table) =
            (self.states(weights, &text[..self.len()], dropped)?, &weights[&self.program.head]);
        // Normalized states and decayed weights keep logits far from where `exp` overflows.
        let totals = product(&states, table)?.exp()?.sum(1)?.log()?.sum_all()?;
        totals - (table.index_select(&Tensor::new(&text[1..], &Cpu)?, 0)? * states)?.sum_all()?
    }

    pub fn logits(&self, weights: &Weights, text: &[u32]) -> Result<Tensor> {
        product(&self.states(weights, text, &mut Ok)?, &weights[&self.program.head])
    }

    fn states(&self, weights: &Weights, text: &[u32], dropped: Dropout<'_>) -> Result<Tensor> {
        let mut x = weights[&self.program.embedding].index_select(&Tensor::new(text, &Cpu)?, 0)?;
        let mut result = x.clone();
        for step in &self.program.steps {
            match step.map(|matrix| &weights[matrix], |vector| weights.get(vector)) {
                Step::Attention(step) => result = self.attention(&step, &self.norm(&x)?)?,
                Step::Convolution(step) => result = self.convolution(&step, &self.norm(&x)?)?,
                Step::Up(step) => {
                    let input = self.norm(&x)?;
                    result = (product(&input, step.gate.unwrap_or(step.up))?.silu()?
                        * product(&input, step.up)?)?;
                }
                Step::Project(step) => x = (x + dropped(product(&result, step.matrix)?)?)?,
                Step::Experts(_) => unreachable!("the shape has none"),
            }
        }
        self.norm(&x)
    }

    fn norm(&self, x: &Tensor) -> Result<Tensor> {
        let squares = x.sqr()?.sum_keepdim(D::Minus1)?;
        x.broadcast_mul(
            &squares
                .affine(1.0 / x.dim(D::Minus1)? as f64, self.spec.norm_epsilon.into())?
                .sqrt()?
                .recip()?,
        )
    }

    fn attention(&self, step: &Attention<&Tensor, Option<&Tensor>>, x: &Tensor) -> Result<Tensor> {
        let Projections::Direct([queries, keys, values]) = step.projections else {
            unreachable!("the shape has no latent")
        };
        let dims = self.spec.head_dim;
        let positioned = |matrix: &Tensor| {
            let head = self.norm(&product(x, matrix)?)?;
            (&head * &self.cosines)? + (head.matmul(&self.quarter_turn)? * &self.sines)?
        };
        let (keys, values) =
            ((positioned(keys)? * f64::from(self.spec.attention_scale))?, product(x, values)?);
        let head = |index: usize| {
            // Normalized queries and keys bound the scores, so there is no largest to take off.
            let shares = (product(&positioned(&queries.narrow(0, index * dims, dims)?)?, &keys)?
                .exp()?
                * &self.visible)?;
            shares.matmul(&values)?.broadcast_mul(&shares.sum_keepdim(1)?.recip()?)
        };
        Tensor::cat(&(0..self.spec.heads).map(head).collect::<Result<Vec<_>>>()?, 1)
    }

    fn convolution(
        &self,
        step: &Convolution<&Tensor, Option<&Tensor>>,
        x: &Tensor,
    ) -> Result<Tensor> {
        let ([b, c, value], taps) =
            (step.projections, step.taps.expect("taps are learned").t()?.contiguous()?);
        let padded =
            (product(x, b)? * product(x, value)?)?.pad_with_zeros(0, taps.dim(0)? - 1, 0)?;
        let term = |tap: usize| {
            padded.narrow(0, tap, self.len())? * self.ones.matmul(&taps.narrow(0, tap, 1)?)?
        };
        (1..taps.dim(0)?).try_fold(term(0)?, |sum, tap| sum + term(tap)?)? * product(x, c)?
    }
}

/// Changes what a step adds to the residual.
pub(crate) type Dropout<'a> = &'a mut dyn FnMut(Tensor) -> Result<Tensor>;

fn product(x: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    x.matmul(&matrix.t()?)
}
