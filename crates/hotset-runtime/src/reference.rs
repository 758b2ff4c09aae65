//! The plain f32 back end: the same steps, with no tiles, no vector kernels and no rounding.

use std::thread;

use hotset_format::{
    Activation, Attention, Checkpoint, Convolution, Experts, Input, Latent, LatentProjections,
    NormKind, Precision, Projections, Role, Routing, Scoring, Step, Weight,
};

/// A row for each token.
pub type Rows = Vec<Vec<f32>>;

/// Multiplies rows by a matrix, without its bias.
pub type Product<'a> = &'a mut dyn FnMut(&Weight, &[Vec<f32>]) -> Rows;

/// Texts of one length, one after another, between two steps.
pub struct States {
    /// The residual stream.
    pub residual: Rows,
    mixed: Rows,
    hidden: Rows,
    len: usize,
}

/// Runs a checkpoint as simply as possible, on its weights as `precision` rounds them.
pub struct Reference<'a> {
    /// The model.
    pub checkpoint: &'a Checkpoint,
    /// The types that its weights are rounded to.
    pub precision: Precision,
}

impl Reference<'_> {
    /// Calls `each` with the logits that follow each of `tokens`, which must be valid and fit the
    /// context.
    pub fn logits(&self, tokens: &[u32], mut each: impl FnMut(&[f32])) {
        let (spec, program) = (self.checkpoint.spec(), self.checkpoint.program());
        let mut states = self.embed(tokens, tokens.len());
        for step in &program.steps {
            self.step(step, &mut states, &mut |weight, x| self.product(weight, x));
        }
        for states in self.head_inputs(&states).chunks(256) {
            for mut logits in self.product(&program.head, states) {
                logits.iter_mut().for_each(|logit| *logit /= spec.logit_divisor);
                each(&logits);
            }
        }
    }

    /// Starts on `tokens`, which are texts of `len` each.
    pub fn embed(&self, tokens: &[u32], len: usize) -> States {
        let (spec, program) = (self.checkpoint.spec(), self.checkpoint.program());
        let row = |weight: &Weight, row: usize| self.values(weight, row..row + 1);
        let mut residual: Rows =
            tokens.iter().map(|&token| row(&program.embedding, token as usize)).collect();
        for (at, x) in residual.iter_mut().enumerate() {
            x.iter_mut().for_each(|x| *x *= spec.embedding_scale);
            program.positions.iter().for_each(|table| add(x, 1.0, &row(table, at % len)));
        }
        States { residual, mixed: Rows::new(), hidden: Rows::new(), len }
    }

    /// Takes `states` through `step`, with every matrix multiplied by `product`.
    pub fn step(&self, step: &Step, states: &mut States, product: Product<'_>) {
        let multiply: Product<'_> = &mut |weight, x| {
            let (mut out, bias) = (product(weight, x), self.bias(weight, weight.rows));
            out.iter_mut().for_each(|out| add(out, 1.0, &bias));
            out
        };
        let (States { residual: x, mixed, hidden, len }, mut added) = (states, Rows::new());
        match step {
            Step::Attention(step) => {
                *mixed = self.attention(step, &self.norm(&step.norm, x), *len, multiply)
            }
            Step::Convolution(step) => {
                *mixed = self.convolution(step, &self.norm(&step.norm, x), *len, multiply)
            }
            Step::Up(step) => {
                *hidden =
                    self.widen(step.gate.as_ref(), &step.up, &self.norm(&step.norm, x), multiply)
            }
            Step::Project(step) => {
                added = multiply(
                    &step.matrix,
                    &std::mem::take(if step.input == Input::Mixed { mixed } else { hidden }),
                );
                if let Some(norm) = &step.post_norm {
                    added = self.norm(norm, &added);
                }
            }
            Step::Experts(step) => added = self.experts(step, &self.norm(&step.norm, x), multiply),
        }
        x.iter_mut()
            .zip(&added)
            .for_each(|(x, added)| add(x, self.checkpoint.spec().residual_scale, added));
    }

    /// What the head multiplies, after the last step.
    pub fn head_inputs(&self, states: &States) -> Rows {
        self.norm(&self.checkpoint.program().final_norm, &states.residual)
    }

    fn values(&self, weight: &Weight, rows: std::ops::Range<usize>) -> Vec<f32> {
        let dtype = self.checkpoint.dtype(weight, self.precision);
        self.checkpoint.tensor(weight).slice(rows).to_dtype(dtype).to_values()
    }

    fn bias(&self, weight: &Weight, len: usize) -> Vec<f32> {
        self.checkpoint.bias(weight).map_or(vec![0.0; len], |bias| bias.to_values())
    }

    /// Normalizes each run of `weight.cols` values.
    fn norm(&self, weight: &Weight, x: &[Vec<f32>]) -> Rows {
        let (spec, len) = (self.checkpoint.spec(), weight.cols);
        let is_latent = matches!(weight.role, Role::QueryDownNorm | Role::LatentNorm);
        let epsilon = if is_latent { Latent::NORM_EPSILON } else { spec.norm_epsilon };
        let (scales, bias) = (self.values(weight, 0..1), self.bias(weight, len));
        let mut out = x.to_vec();
        for x in out.iter_mut().flat_map(|row| row.chunks_mut(len)) {
            let mean =
                if spec.norm == NormKind::Layer { x.iter().sum::<f32>() / len as f32 } else { 0.0 };
            x.iter_mut().for_each(|x| *x -= mean);
            let deviation = (dot(x, x) / len as f32 + epsilon).sqrt();
            (0..len).for_each(|at| x[at] = x[at] / deviation * scales[at] + bias[at]);
        }
        out
    }

    fn product(&self, weight: &Weight, x: &[Vec<f32>]) -> Rows {
        const BAND: usize = 32;
        in_parallel(x, |_, x| {
            let mut out = vec![vec![0.0; weight.rows]; x.len()];
            for first in (0..weight.rows).step_by(BAND) {
                let band = self.values(weight, first..weight.rows.min(first + BAND));
                for (x, out) in x.iter().zip(&mut out) {
                    band.chunks(weight.cols)
                        .zip(&mut out[first..])
                        .for_each(|(row, out)| *out += dot(row, x));
                }
            }
            out
        })
    }

    fn attention(
        &self,
        step: &Attention,
        x: &[Vec<f32>],
        len: usize,
        multiply: Product<'_>,
    ) -> Rows {
        match &step.projections {
            Projections::Direct(all) => {
                self.attend(step, all.map(|weight| multiply(&weight, x)), len)
            }
            Projections::Latent(all) => self.latent_attention((step, all), x, len, multiply),
        }
    }

    fn latent_attention(
        &self,
        (step, matrices): (&Attention, &LatentProjections),
        x: &[Vec<f32>],
        len: usize,
        multiply: Product<'_>,
    ) -> Rows {
        let spec = self.checkpoint.spec();
        let sizes = spec.latent.expect("the step was lowered from it");
        let (mut projected, compressed) =
            (multiply(&matrices.query, x), multiply(&matrices.latent, x));
        if let Some((norm, up)) = &matrices.query_up {
            projected = multiply(up, &self.norm(norm, &projected));
        }
        let mut keys = columns(&compressed, sizes.rank, sizes.rotary_dim);
        join(&mut keys, self.norm(&matrices.latent_norm, &columns(&compressed, 0, sizes.rank)));

        let mut queries = vec![Vec::new(); x.len()];
        for (head, matrix) in matrices.keys.iter().enumerate() {
            let first = head * sizes.query_dim();
            join(&mut queries, columns(&projected, first + sizes.plain_dim, sizes.rotary_dim));
            join(&mut queries, multiply(matrix, &columns(&projected, first, sizes.plain_dim)));
        }
        let sums = self.attend(step, [queries, keys.clone(), keys], len);
        let mut out = vec![Vec::new(); x.len()];
        for (head, matrix) in matrices.values.iter().enumerate() {
            let first = head * spec.head_dim + sizes.rotary_dim;
            join(&mut out, multiply(matrix, &columns(&sums, first, sizes.rank)));
        }
        out
    }

    fn attend(
        &self,
        step: &Attention,
        [mut queries, mut keys, values]: [Rows; 3],
        len: usize,
    ) -> Rows {
        let spec = self.checkpoint.spec();
        let (head_dim, group) = (spec.head_dim, spec.heads / spec.kv_heads);
        if let Some([of_queries, of_keys]) = &step.head_norms {
            (queries, keys) = (self.norm(of_queries, &queries), self.norm(of_keys, &keys));
        }
        if let Some(rope) = step.rope.map(|index| &spec.ropes[index]) {
            let frequencies = rope.frequencies();
            for (position, row) in queries.iter_mut().enumerate().chain(keys.iter_mut().enumerate())
            {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = ((position % len) as f32 * frequency).sin_cos();
                    for head in row.chunks_mut(head_dim) {
                        let [a, b] =
                            [head[2 * pair], head[2 * pair + 1]].map(|x| x * rope.magnitude);
                        (head[2 * pair], head[2 * pair + 1]) =
                            (a * cos - b * sin, b * cos + a * sin);
                    }
                }
            }
        }

        let attend = |position: usize, queries: &Vec<f32>| {
            let seen =
                position - (position % len).min(step.window.unwrap_or(len) - 1)..position + 1;
            let mut out = vec![0.0; queries.len()];
            for (head, (query, out)) in
                queries.chunks(head_dim).zip(out.chunks_mut(head_dim)).enumerate()
            {
                let columns = head / group * head_dim..(head / group + 1) * head_dim;
                let scores = keys[seen.clone()]
                    .iter()
                    .map(|key| dot(query, &key[columns.clone()]) * spec.attention_scale);
                for (weight, value) in
                    softmax(scores.collect()).into_iter().zip(&values[seen.clone()])
                {
                    add(out, weight, &value[columns.clone()]);
                }
            }
            out
        };
        in_parallel(&queries, |first, queries| {
            (first..).zip(queries).map(|(at, row)| attend(at, row)).collect()
        })
    }

    fn convolution(
        &self,
        step: &Convolution,
        x: &[Vec<f32>],
        len: usize,
        multiply: Product<'_>,
    ) -> Rows {
        let [b, mut c, x] = step.projections.map(|weight| multiply(&weight, x));
        let taps = self.values(&step.taps, 0..step.taps.rows);
        for (position, c) in c.iter_mut().enumerate() {
            for (channel, (c, taps)) in c.iter_mut().zip(taps.chunks(step.taps.cols)).enumerate() {
                let past = (position - position % len..=position).rev().zip(taps.iter().rev());
                *c *= past.map(|(at, tap)| tap * b[at][channel] * x[at][channel]).sum::<f32>();
            }
        }
        c
    }

    fn widen(
        &self,
        gate: Option<&Weight>,
        up: &Weight,
        x: &[Vec<f32>],
        multiply: Product<'_>,
    ) -> Rows {
        let mut units = multiply(gate.unwrap_or(up), x);
        units
            .iter_mut()
            .flatten()
            .for_each(|unit| *unit = activate(self.checkpoint.spec().activation, *unit));
        if gate.is_some() {
            units
                .iter_mut()
                .flatten()
                .zip(multiply(up, x).iter().flatten())
                .for_each(|(unit, up)| *unit *= up);
        }
        units
    }

    fn experts(&self, step: &Experts, x: &[Vec<f32>], multiply: Product<'_>) -> Rows {
        let mut routed = vec![Vec::new(); step.experts.len()];
        let bias = step.bias.map_or(vec![0.0; routed.len()], |bias| self.values(&bias, 0..1));
        for (row, logits) in multiply(&step.router, x).into_iter().enumerate() {
            for (expert, weight) in route(step, logits, &bias) {
                routed[expert].push((row, weight));
            }
        }
        let mut out = vec![vec![0.0; step.norm.cols]; x.len()];
        for ([gate, up, down], routed) in step.experts.iter().zip(routed) {
            let inputs: Rows = routed.iter().map(|&(row, _)| x[row].clone()).collect();
            let hidden = self.widen(Some(gate), up, &inputs, multiply);
            let results = multiply(down, &hidden);
            routed
                .into_iter()
                .zip(results)
                .for_each(|((row, weight), result)| add(&mut out[row], weight, &result));
        }
        out
    }
}

/// The experts that `logits` choose, each with its weight.
fn route(step: &Experts, logits: Vec<f32>, bias: &[f32]) -> Vec<(usize, f32)> {
    let Routing { scoring, groups, renormalize, scale } = step.routing;
    let scores = match scoring {
        Scoring::Softmax => softmax(logits),
        Scoring::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
    };
    let mut biased = scores.clone();
    add(&mut biased, 1.0, bias);
    let mut chosen = ranked(&biased);
    if let Some(groups) = groups {
        let size = scores.len() / groups.count;
        let merit =
            |group: &[f32]| ranked(group)[..groups.ranked_by].iter().map(|&at| group[at]).sum();
        let best = ranked(&biased.chunks(size).map(merit).collect::<Vec<f32>>());
        chosen.retain(|expert| best[..groups.kept].contains(&(expert / size)));
    }
    chosen.truncate(step.active);
    let sum = chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + Routing::EPSILON;
    let total = if renormalize { sum } else { 1.0 };
    chosen.into_iter().map(|expert| (expert, scores[expert] / total * scale)).collect()
}

/// The indices of `values`, from the largest down.
fn ranked(values: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

fn columns(rows: &[Vec<f32>], first: usize, count: usize) -> Rows {
    rows.iter().map(|row| row[first..][..count].to_vec()).collect()
}

/// Puts `more` to the right of `rows`.
fn join(rows: &mut Rows, more: Rows) {
    rows.iter_mut().zip(more).for_each(|(row, more)| row.extend(more));
}

/// Maps runs of `rows` on all CPUs. `map` is also given the index of its run's first row.
fn in_parallel(rows: &[Vec<f32>], map: impl Fn(usize, &[Vec<f32>]) -> Rows + Sync) -> Rows {
    let each = rows.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(16);
    thread::scope(|scope| {
        let map = &map;
        let spawn = |(index, rows)| scope.spawn(move || map(index * each, rows));
        let threads: Vec<_> = rows.chunks(each).enumerate().map(spawn).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("the reference does not panic"))
            .collect()
    })
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, b, mut sums) = (a.as_chunks::<32>(), b.as_chunks::<32>(), [0.0; 32]);
    for (a, b) in a.0.iter().zip(b.0) {
        (0..32).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    let eighths: [f32; 8] = std::array::from_fn(|lane| {
        (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24])
    });
    eighths.into_iter().chain(a.1.iter().zip(b.1).map(|(a, b)| a * b)).sum()
}

fn add(x: &mut [f32], scale: f32, y: &[f32]) {
    x.iter_mut().zip(y).for_each(|(x, y)| *x += scale * y);
}

fn softmax(mut x: Vec<f32>) -> Vec<f32> {
    let largest = x.iter().copied().fold(f32::MIN, f32::max);
    x.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let total: f32 = x.iter().sum();
    x.iter().map(|x| x / total).collect()
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2)),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh())
        }
        Activation::Relu => x.max(0.0),
    }
}
