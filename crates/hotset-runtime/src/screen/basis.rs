//! The screen's free choices. Any would be correct; good ones make its bound tight.

use bytemuck::cast_slice;
use hotset_format::Reader;
use hotset_kernels::{Column, Kernels, Layout, Output, Sketch, TILE_ROWS, Tiles};

use crate::{Result, model::Model};

pub(crate) struct Basis {
    /// It has a side column for each direction, and one for the bound.
    pub(super) sketch: Sketch,
    /// The mean row.
    pub(super) mean: Vec<f32>,
    /// Those that dominate hidden states or rows: of length one or zero, and close to orthogonal.
    directions: Vec<Vec<f32>>,
    /// Each column's scale and its inverse. They give more bits to the columns where states are large.
    scales: [Vec<f32>; 2],
}

impl Basis {
    /// Learns from the hidden states in `sample`, and takes no more directions than `largest` has room for.
    pub fn new(model: &Model, largest: Sketch, sample: Vec<Vec<f32>>) -> Result<Self> {
        const SAMPLED_ROWS: usize = 128;
        let (kernels, head) = (model.kernels, model.checkpoint.tensor(&model.plan.head.weight));
        let sampled = (0..SAMPLED_ROWS).map(|index| index * head.rows() / SAMPLED_ROWS);
        let mut reader = Reader::default();
        let rows = sampled.map(|row| Ok(head.slice(row..row + 1).fetch(&mut reader)?.to_values()));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        let mut mean = vec![0.0; head.cols()];
        rows.iter().for_each(|row| kernels.add_scaled(&mut mean, 1.0 / SAMPLED_ROWS as f32, row));
        rows.iter_mut().for_each(|row| kernels.add_scaled(row, -1.0, &mean));

        let (mut sets, mut directions) = ([sample, rows], Vec::new());
        while directions.len() + 1 < largest.sides {
            let [of_states, of_rows] = sets.each_ref().map(|set| main_direction(kernels, set));
            let (gain, direction) =
                if directions.is_empty() || of_states.0 > of_rows.0 { of_states } else { of_rows };
            if gain <= 0.0 && !directions.is_empty() {
                break;
            }
            sets.iter_mut().flatten().for_each(|vector| _ = take_out(kernels, vector, &direction));
            directions.push(direction);
        }

        // The product of the two lengths is least where each column has the same share of both.
        let [of_states, of_rows] = sets.each_ref().map(|set| spreads(kernels, set));
        let ratios = of_states.into_iter().zip(of_rows).map(|(state, row)| (state / row).sqrt());
        let scales: Vec<f32> = ratios
            .map(|ratio| if ratio.is_normal() { ratio.clamp(0.125, 8.0) } else { 1.0 })
            .collect();
        let inverses = scales.iter().map(|scale| 1.0 / scale).collect();
        let sketch = Sketch { sides: directions.len() + 1, ..largest };
        Ok(Self { sketch, mean, directions, scales: [scales, inverses] })
    }

    /// Turns `x` into `y`, and writes each `a[j] + u[j].r`.
    pub(super) fn split_state(&self, kernels: Kernels, state: &mut [f32], factors: &mut [f32]) {
        for (factor, direction) in factors.iter_mut().zip(&self.directions) {
            *factor = take_out(kernels, state, direction);
        }
        for (factor, direction) in factors.iter_mut().zip(&self.directions) {
            *factor += kernels.dot(state, direction);
        }
        kernels.multiply(state, &self.scales[1]);
    }

    pub(super) fn splitter(&self, kernels: Kernels) -> Splitter {
        let (cols, count) = (self.mean.len(), self.directions.len());
        let encode = |vector: &[f32]| {
            let mut encoded = vec![0; kernels.encoded_len(Layout::F32, vector.len())];
            kernels.encode(Layout::F32, vector, &mut encoded);
            encoded
        };
        let across =
            |col: usize| self.directions.iter().map(|direction| direction[col]).collect::<Vec<_>>();
        let in_each_lane = |row: &[f32]| row.iter().flat_map(|&value| [value; TILE_ROWS]).collect();
        Splitter {
            kernels,
            count,
            mean: in_each_lane(&self.mean),
            scales: in_each_lane(&self.scales[0]),
            directions: self.directions.iter().flat_map(|direction| encode(direction)).collect(),
            transposed: (0..cols).flat_map(|col| encode(&across(col))).collect(),
            products: vec![[0.0; TILE_ROWS]; count.next_multiple_of(2)],
        }
    }
}

/// A basis, laid out for a tile of rows at a time.
pub(super) struct Splitter {
    kernels: Kernels,
    count: usize,
    mean: Vec<f32>,
    scales: Vec<f32>,
    directions: Vec<u32>,
    transposed: Vec<u32>,
    /// A tile whose rows are the `p[j]`.
    products: Vec<Column>,
}

impl Splitter {
    /// Turns each `w` of an f32 tile into `v * d`, and returns `|w - m|` and each `p[j]`.
    pub fn split(&mut self, tile: &mut [Column]) -> (Column, &[Column]) {
        let (kernels, cols) = (self.kernels, self.mean.len() / TILE_ROWS);
        kernels.add_scaled(tile[..cols].as_flattened_mut(), -1.0, &self.mean);
        let centred = kernels.row_lengths(&tile[..cols]);
        let out = Output::new(self.products.as_flattened_mut(), TILE_ROWS);
        kernels.matmul(Tiles::new(Layout::F32, cols, cast_slice(tile)), &self.directions, out);
        let out = Output::new(tile.as_flattened_mut(), TILE_ROWS).adding(-1.0);
        kernels.matmul(
            Tiles::new(Layout::F32, self.count, cast_slice(&self.products)),
            &self.transposed,
            out,
        );
        kernels.multiply(tile[..cols].as_flattened_mut(), &self.scales);
        (centred, &self.products[..self.count])
    }
}

/// The strongest direction of `sample`, by power iteration, and first how much more of the sample
/// lies along it than would by chance.
fn main_direction(kernels: Kernels, sample: &[Vec<f32>]) -> (f32, Vec<f32>) {
    const STEPS: usize = 6;
    let longest = sample.iter().max_by(|a, b| length(kernels, a).total_cmp(&length(kernels, b)));
    let mut direction = longest.cloned().unwrap_or_default();
    for _ in 0..STEPS {
        let mut next = vec![0.0; direction.len()];
        sample.iter().for_each(|vector| {
            kernels.add_scaled(&mut next, kernels.dot(vector, &direction), vector)
        });
        let scale = 1.0 / length(kernels, &next);
        kernels.scale(&mut next, scale);
        direction = if scale.is_normal() && scale < 1e15 { next } else { vec![0.0; next.len()] };
    }
    let along: f32 = sample.iter().map(|vector| kernels.dot(vector, &direction).powi(2)).sum();
    let all: f32 = sample.iter().map(|vector| kernels.dot(vector, vector)).sum();
    // The edge of the Marchenko-Pastur law, with a margin since the vectors differ in length.
    let by_chance =
        1.5 * ((sample.len() as f32).powf(-0.5) + (direction.len() as f32).powf(-0.5)).powi(2);
    ((along / all - by_chance).max(0.0), direction)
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
