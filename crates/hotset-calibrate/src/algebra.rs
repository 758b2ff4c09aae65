//! Products over many tokens, whose rows the reference keeps apart.

use faer::{Accum, Mat, MatRef, Par, linalg::matmul::matmul};
use hotset_format::Tensor;
use hotset_runtime::Rows;
use rayon::prelude::*;

/// Tokens that are gathered into a matrix at a time.
const CHUNK: usize = 1024;

pub(crate) fn matrix_of(tensor: &Tensor) -> Mat<f32> {
    MatRef::from_row_major_slice(&tensor.to_values(), tensor.rows(), tensor.cols()).to_owned()
}

/// Each of `x` times `weights`.
pub(crate) fn product(weights: &Tensor, x: &[Vec<f32>]) -> Rows {
    let weights = matrix_of(weights);
    let of_chunk = |x: &[Vec<f32>]| {
        let (inputs, mut out) = (x.concat(), Mat::zeros(weights.nrows(), x.len()));
        let inputs = MatRef::from_column_major_slice(&inputs, weights.ncols(), x.len());
        matmul(&mut out, Accum::Replace, &weights, inputs, 1.0, Par::Seq);
        (0..x.len()).map(move |token| out.col_as_slice(token).to_vec())
    };
    x.par_chunks(CHUNK / 4).flat_map_iter(of_chunk).collect()
}

/// The sum over tokens of `left` times the transpose of `x`, each weighted by its `importance`.
/// `left` gives a token's `rows` values.
pub(crate) fn outer_sum<I: Iterator<Item = f32>>(
    (rows, left): (usize, impl Fn(usize) -> I),
    x: &[Vec<f32>],
    importance: &[f32],
) -> Mat<f32> {
    let (cols, mut lefts) = (x[0].len(), Vec::new());
    let mut sum = Mat::zeros(rows, cols);
    for (index, x) in x.chunks(CHUNK).enumerate() {
        lefts.clear();
        for token in (index * CHUNK..).take(x.len()) {
            let importance = importance[token];
            lefts.extend(left(token).map(|value| value * importance));
        }
        let (lefts, rights) = (MatRef::from_column_major_slice(&lefts, rows, x.len()), x.concat());
        matmul(
            &mut sum,
            Accum::Add,
            lefts,
            MatRef::from_row_major_slice(&rights, x.len(), cols),
            1.0,
            Par::rayon(0),
        );
    }
    sum
}
