//! The steps that widen the residual and add to it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hotset_format::{Input, Project, Up};
use hotset_kernels::{BLOCK, Layout, Output};

use super::{Array, Worker, normalize, runs, scratch::PANEL};
use crate::profile::Phase;

/// The matrices of one feed-forward network.
#[derive(Clone, Copy)]
pub(super) struct Network {
    pub gate: Option<usize>,
    pub up: usize,
    pub down: usize,
}

/// How many rows of `matrices` products for `tokens` tokens fit a panel together.
pub(super) fn panel_rows(matrices: usize, tokens: usize) -> usize {
    (PANEL / (matrices * tokens.max(1)) / BLOCK * BLOCK).min(2048)
}

impl Worker<'_, '_> {
    pub(super) fn up(&mut self, step: &Up<usize, usize>, down: usize) {
        self.begin(Phase::Up);
        let network = Network { gate: step.gate, up: step.up, down };
        let layouts = self.input_layouts(network);
        // Where the two differ, the gate's input is kept aside.
        let mut words = [self.encode_input(step.norm, layouts[0]); 2];
        if layouts[0] != layouts[1] {
            self.s.gathered[..words[0]].copy_from_slice(&self.s.encoded[..words[0]]);
            words[1] = self.encode_input(step.norm, layouts[1]);
        }
        let stride = self.hidden_words(down, self.model.matrix(down).weight.cols);
        let gate_is_aside = layouts[0] != layouts[1];
        self.widen(
            network,
            [(gate_is_aside, 0..words[0]), (false, 0..words[1])],
            (Array::Hidden, 0..self.s.rows.len(), stride),
        );
        self.post(Array::Hidden, self.hidden_columns(network), stride);
    }

    /// Those of the gate and of the up matrix.
    pub(super) fn input_layouts(&self, network: Network) -> [Layout; 2] {
        [network.gate.unwrap_or(network.up), network.up].map(|matrix| self.model.layout(matrix))
    }

    pub(super) fn hidden_words(&self, down: usize, cols: usize) -> usize {
        self.kernels.encoded_len(self.model.layout(down), cols)
    }

    /// The words of an encoded hidden row that this worker writes.
    pub(super) fn hidden_columns(&self, network: Network) -> Range<usize> {
        let rows = self.rows_of(network.up);
        self.hidden_words(network.down, rows.start)..self.hidden_words(network.down, rows.end)
    }

    /// Computes this worker's hidden units for some tokens, into those rows of `array`.
    ///
    /// The gate's input and the up matrix's are each a range of words: of `gathered` if the flag is
    /// set, and otherwise of `encoded`.
    pub(super) fn widen(
        &mut self,
        network: Network,
        inputs: [(bool, Range<usize>); 2],
        (array, tokens, stride): (Array, Range<usize>, usize),
    ) {
        let (model, kernels) = (self.model, self.kernels);
        let (layout, step) = (model.layout(network.down), panel_rows(2, tokens.len()));
        for (up, gate) in self.parts(network.up).zip(self.parts(network.gate.unwrap_or(network.up)))
        {
            let s = &mut *self.s;
            let [gate_input, up_input] = inputs
                .clone()
                .map(|(aside, words)| if aside { &s.gathered[words] } else { &s.encoded[words] });
            for rows in runs(up.rows(), step) {
                let width = rows.len().next_multiple_of(BLOCK);
                let (units, ups) =
                    s.panel[..2 * tokens.len() * width].split_at_mut(tokens.len() * width);
                if network.gate.is_some() {
                    s.multiplier.run(gate, rows.clone(), gate_input, Output::new(units, width));
                    s.multiplier.run(up, rows.clone(), up_input, Output::new(ups, width));
                    kernels.activate(model.activation, units);
                    kernels.multiply(units, ups);
                } else {
                    s.multiplier.run(up, rows.clone(), up_input, Output::new(units, width));
                    kernels.activate(model.activation, units);
                }
                let words =
                    kernels.encoded_len(layout, rows.start)..kernels.encoded_len(layout, rows.end);
                let hidden: &mut [u32] = cast_slice_mut(&mut s.arrays[array]);
                for (token, units) in tokens.clone().zip(units.chunks_exact(width)) {
                    kernels.encode(
                        layout,
                        &units[..rows.len()],
                        &mut hidden[token * stride..][words.clone()],
                    );
                }
            }
            self.team.upcoming = up.following();
        }
    }

    pub(super) fn project(&mut self, step: &Project<usize, usize>) {
        self.begin(Phase::Project);
        let (model, kernels, tokens) = (self.model, self.kernels, self.s.rows.len());
        let (layout, cols) = (model.layout(step.matrix), model.matrix(step.matrix).weight.cols);
        let (words, stride, scale) =
            (kernels.encoded_len(layout, cols), self.s.strides.residual, model.spec.residual_scale);
        if step.input == Input::Mixed {
            self.need(Array::Mixed);
            let mixed = self.s.arrays[Array::Mixed].chunks_exact(cols).take(tokens);
            mixed
                .zip(self.s.encoded.chunks_exact_mut(words))
                .for_each(|(x, out)| kernels.encode(layout, x, out));
        } else {
            self.need(Array::Hidden);
        }

        // A norm of the product needs all of it, so then it is shared before it is added.
        let target = if step.post_norm.is_some() { Array::Projected } else { Array::Residual };
        for part in self.parts(step.matrix) {
            let [hidden, out] = self.s.arrays.pair(Array::Hidden, target);
            let inputs =
                if step.input == Input::Mixed { &self.s.encoded } else { cast_slice(hidden) };
            let out = Output::new(&mut out[part.rows().start..], stride);
            let out = if step.post_norm.is_some() { out } else { out.adding(scale) };
            self.s.multiplier.run(part, part.rows(), &inputs[..tokens * words], out);
            self.team.upcoming = part.following();
        }
        self.post(target, self.rows_of(step.matrix), stride);

        if let Some(norm) = step.post_norm {
            self.need(target);
            let (width, s) = (model.spec.width, &mut *self.s);
            let [products, residual] = s.arrays.pair(target, Array::Residual);
            for at in (0..tokens).map(|token| token * stride) {
                normalize(
                    model,
                    self.own.vector(norm),
                    &products[at..][..width],
                    &mut s.lines[0][..width],
                );
                kernels.add_scaled(&mut residual[at..][..width], scale, &s.lines[0][..width]);
            }
        }
    }
}
