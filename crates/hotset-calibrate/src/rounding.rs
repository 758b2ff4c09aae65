//! Rounding one matrix so that its products, not its values, change the least.
//!
//! With `H` the second moments of the input, a row's loss is `e H eᵀ` for its error `e`. Write
//! `H = L Lᵀ`. Columns are rounded one by one, each aiming off its value by what cancels the error
//! of those before it, as in GPTQ.

use faer::{
    Accum, Mat, MatRef, Par, Side,
    linalg::{
        matmul::matmul,
        solvers::{Llt, Solve},
    },
};
use half::f16;
use hotset_format::{DType, Tensor};
use hotset_kernels::BLOCK;
use hotset_runtime::Error::NotFinite;
use rayon::prelude::*;

use crate::Result;

/// Rows are independent, and this many stay in cache together.
const BAND: usize = 64;
/// Columns whose errors are passed on to the rest in one product.
const PANEL: usize = 32;

pub(crate) struct Curvature {
    /// The columns, weakest input first. They are rounded from the last, so that those which
    /// matter most have the most others left to make up for them.
    order: Vec<usize>,
    /// Of `H`, damped and in that order.
    factor: Llt<f32>,
    /// `L` with each column divided by its diagonal.
    feedback: Mat<f32>,
    /// What a squared error costs in each column once it is made up for, in the matrix's order.
    costs: Vec<f32>,
}

impl Curvature {
    /// From the second moments of `tokens` inputs.
    pub fn new(moments: Mat<f32>, tokens: usize) -> Result<Self> {
        let cols = moments.nrows();
        let mut order: Vec<usize> = (0..cols).collect();
        order.sort_by(|&a, &b| moments[(a, a)].total_cmp(&moments[(b, b)]));
        // Damping follows the median column, as a few huge inputs would decide the mean. Few tokens
        // say little, and are trusted less.
        let damping = 0.01 + 0.2 * cols as f32 / tokens as f32;
        let typical = moments[(order[cols / 2], order[cols / 2])].max(1e-20);
        let moments = Mat::from_fn(cols, cols, |row, col| {
            let moment = moments[(order[row], order[col])];
            if row == col { moment + damping * (0.1 * moment + typical) } else { moment }
        });
        let factor = moments.llt(Side::Lower).map_err(|_| NotFinite)?;
        let (lower, mut costs) = (factor.L(), vec![0.0; cols]);
        order.iter().enumerate().for_each(|(at, &col)| costs[col] = lower[(at, at)].powi(2));
        let feedback = Mat::from_fn(cols, cols, |row, col| {
            if row > col { lower[(row, col)] / lower[(col, col)] } else { 0.0 }
        });
        Ok(Self { order, factor, feedback, costs })
    }

    /// `pull H⁻¹`.
    pub fn solve(&self, pull: &Mat<f32>) -> Mat<f32> {
        let solved = self
            .factor
            .solve(Mat::from_fn(pull.ncols(), pull.nrows(), |at, row| pull[(row, self.order[at])]));
        let mut change = Mat::zeros(pull.nrows(), pull.ncols());
        self.order
            .iter()
            .enumerate()
            .for_each(|(at, &col)| change.col_mut(col).copy_from(solved.row(at).transpose()));
        change
    }

    pub fn round(&self, target: &Mat<f32>, dtype: DType) -> Tensor {
        let levels = if dtype == DType::Q4_0 { Levels(-8.0, 7.0) } else { Levels(-127.0, 127.0) };
        let band = |first: usize| {
            self.round_band(target.subrows(first, BAND.min(target.nrows() - first)), levels)
        };
        let blocks: Vec<_> =
            (0..target.nrows()).into_par_iter().step_by(BAND).flat_map_iter(band).collect();
        Tensor::from_levels(dtype, target.ncols(), blocks.into_iter())
    }

    fn round_band(&self, target: MatRef<'_, f32>, levels: Levels) -> Vec<(f16, [i8; BLOCK])> {
        let (rows, cols) = target.shape();
        let scales = Mat::from_fn(rows, cols / BLOCK, |row, block| {
            let values = std::array::from_fn(|at| target[(row, block * BLOCK + at)]);
            levels.best_scale(&values, &self.costs[block * BLOCK..][..BLOCK])
        });
        let mut rounded = Mat::<f32>::zeros(rows, cols);
        let ordered = Mat::from_fn(rows, cols, |row, at| target[(row, self.order[at])]);
        let (mut aims, mut errors) = (ordered.clone(), ordered);
        for first in (0..cols).step_by(PANEL).rev() {
            for at in (first..first + PANEL).rev() {
                let col = self.order[at];
                let wanted = aims.col_as_slice(at).iter().zip(scales.col_as_slice(col / BLOCK));
                let chosen =
                    rounded.col_as_slice_mut(col).iter_mut().zip(errors.col_as_slice_mut(at));
                for ((level, error), (&aim, &scale)) in chosen.zip(wanted) {
                    *level = levels.nearest(aim, scale);
                    *error -= *level * scale;
                }
                (first..at).for_each(|next| {
                    add_scaled(
                        aims.col_as_slice_mut(next),
                        self.feedback[(at, next)],
                        errors.col_as_slice(at),
                    )
                });
            }
            let feedback = self.feedback.submatrix(first, 0, PANEL, first);
            matmul(
                aims.subcols_mut(0, first),
                Accum::Add,
                errors.subcols(first, PANEL),
                feedback,
                1.0,
                Par::Seq,
            );
        }

        let block = |(row, block): (usize, usize)| {
            (
                f16::from_f32(scales[(row, block)]),
                std::array::from_fn(|at| rounded[(row, block * BLOCK + at)] as i8),
            )
        };
        (0..rows)
            .flat_map(|row| (0..cols / BLOCK).map(move |block| (row, block)))
            .map(block)
            .collect()
    }
}

fn add_scaled(x: &mut [f32], scale: f32, y: &[f32]) {
    x.iter_mut().zip(y).for_each(|(x, y)| *x += scale * y);
}

/// The lowest and the highest multiple of a block's scale.
#[derive(Clone, Copy)]
struct Levels(f32, f32);

impl Levels {
    fn nearest(self, value: f32, scale: f32) -> f32 {
        /// Adding this rounds to an integer, in a way that vectorizes on any CPU.
        const ROUNDER: f32 = 12_582_912.0;
        // A scale of zero gives NaN, which `max` drops.
        ((value / scale).max(self.0).min(self.1) + ROUNDER) - ROUNDER
    }

    /// Of scales that put the largest value near the end of the range, the one that costs least.
    fn best_scale(self, values: &[f32; BLOCK], costs: &[f32]) -> f32 {
        let peak = values.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
        let cost = |scale: f32| {
            let errors = values.map(|value| value - scale * self.nearest(value, scale));
            errors.iter().zip(costs).map(|(error, cost)| cost * error * error).sum::<f32>()
        };
        let ends = (-4..=8).map(|step| self.0 - 0.2 * step as f32);
        let scales = ends.map(|end| f16::from_f32(peak / end).to_f32());
        scales
            .map(|scale| (cost(scale), scale))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0.0, |best| best.1)
    }
}
