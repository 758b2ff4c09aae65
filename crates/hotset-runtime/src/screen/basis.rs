//! The screen's free choices. Any would be correct; good ones make its bound tight.

use hotset_format::Reader;
use hotset_kernels::Kernels;
use hotset_plan as plan;

use crate::{Result, model::Model};

pub(crate) struct Basis {
    /// The mean row.
    pub(super) mean: Vec<f32>,
    /// Those that dominate hidden states: of length one or zero, and close to orthogonal.
    directions: Vec<Vec<f32>>,
    /// Each column's scale and its inverse. They give more bits to the columns where states are large.
    scales: [Vec<f32>; 2],
}

impl Basis {
    /// Learns from the hidden states in `sample`, and takes no more directions than `largest` has.
    pub fn new(model: &Model, largest: plan::Screen, mut sample: Vec<Vec<f32>>) -> Result<Self> {
        const SAMPLED_ROWS: usize = 128;
        let (kernels, head) = (model.kernels, model.checkpoint.tensor(&model.plan.head.weight));
        let sampled = (0..SAMPLED_ROWS).map(|index| index * head.rows() / SAMPLED_ROWS);
        let mut reader = Reader::default();
        let rows = sampled.map(|row| Ok(head.slice(row..row + 1).fetch(&mut reader)?.to_values()));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        let mut mean = vec![0.0; head.cols()];
        rows.iter().for_each(|row| kernels.add_scaled(&mut mean, 1.0 / SAMPLED_ROWS as f32, row));
        rows.iter_mut().for_each(|row| kernels.add_scaled(row, -1.0, &mean));

        let mut directions = vec![take_main_direction(kernels, &mut sample)];
        // The product of the two lengths is least where each column has the same share of both.
        let ratios = spreads(kernels, &sample)
            .into_iter()
            .zip(spreads(kernels, &rows))
            .map(|(state, row)| (state / row).sqrt());
        let scales: Vec<f32> = ratios
            .map(|ratio| if ratio.is_normal() { ratio.clamp(0.125, 8.0) } else { 1.0 })
            .collect();

        // In so small a sample, any direction seems to hold a few states' worth. Columns are stored
        // in pairs, and the bound takes one.
        let by_chance = 1.0 - 2.5 / sample.len() as f32;
        let energy =
            |sample: &[Vec<f32>]| sample.iter().map(|state| kernels.dot(state, state)).sum::<f32>();
        while directions.len() + 2 <= largest.directions {
            let before = energy(&sample);
            let pair = [(); 2].map(|()| take_main_direction(kernels, &mut sample));
            if energy(&sample) >= by_chance * by_chance * before {
                break;
            }
            directions.extend(pair);
        }
        let inverses = scales.iter().map(|scale| 1.0 / scale).collect();
        Ok(Self { mean, directions, scales: [scales, inverses] })
    }

    pub fn shape(&self) -> plan::Screen {
        plan::Screen { directions: self.directions.len() }
    }

    pub fn width(&self) -> usize {
        self.mean.len()
    }

    /// Turns `x` into `y`, and writes each `a[j]`.
    pub(super) fn split_state(&self, kernels: Kernels, state: &mut [f32], shares: &mut [f32]) {
        for (share, direction) in shares.iter_mut().zip(&self.directions) {
            *share = take_out(kernels, state, direction);
        }
        kernels.multiply(state, &self.scales[1]);
    }

    /// Turns `w` into `(w - m) * d`, writes each `(w - m).u[j]`, and returns `|w - m|`.
    pub(super) fn split_row(&self, kernels: Kernels, row: &mut [f32], products: &mut [f32]) -> f32 {
        kernels.add_scaled(row, -1.0, &self.mean);
        for (product, direction) in products.iter_mut().zip(&self.directions) {
            *product = kernels.dot(row, direction);
        }
        let centred = length(kernels, row);
        kernels.multiply(row, &self.scales[0]);
        centred
    }
}

/// Finds the strongest direction by power iteration, and removes it from `sample`.
fn take_main_direction(kernels: Kernels, sample: &mut [Vec<f32>]) -> Vec<f32> {
    const STEPS: usize = 6;
    let longest = sample.iter().max_by(|a, b| length(kernels, a).total_cmp(&length(kernels, b)));
    let mut direction = longest.cloned().unwrap_or_default();
    for _ in 0..STEPS {
        let mut next = vec![0.0; direction.len()];
        sample
            .iter()
            .for_each(|state| kernels.add_scaled(&mut next, kernels.dot(state, &direction), state));
        let scale = 1.0 / length(kernels, &next);
        kernels.scale(&mut next, scale);
        direction = if scale.is_normal() && scale < 1e15 { next } else { vec![0.0; next.len()] };
    }
    sample.iter_mut().for_each(|state| _ = take_out(kernels, state, &direction));
    direction
}

/// Each column's root mean square over that of all, drawn towards one since the sample is small.
fn spreads(kernels: Kernels, vectors: &[Vec<f32>]) -> Vec<f32> {
    const DOUBT: f32 = 0.4;
    let mut squares = vec![0.0; vectors[0].len()];
    vectors.iter().for_each(|vector| kernels.add_product(&mut squares, vector, vector));
    let mean = squares.iter().sum::<f32>() / squares.len() as f32;
    squares.iter().map(|square| ((square / mean + DOUBT) / (1.0 + DOUBT)).sqrt()).collect()
}

/// Removes `direction` from `vector`, and returns how much of it there was.
fn take_out(kernels: Kernels, vector: &mut [f32], direction: &[f32]) -> f32 {
    let share = kernels.dot(vector, direction);
    kernels.add_scaled(vector, -share, direction);
    share
}

pub(super) fn length(kernels: Kernels, vector: &[f32]) -> f32 {
    kernels.dot(vector, vector).sqrt()
}

/// Squares below the smallest float vanish from a length, which may then be short by this much.
pub(super) fn underflow(len: usize) -> f32 {
    (len as f32 * f32::MIN_POSITIVE).sqrt()
}
