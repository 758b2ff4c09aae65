//! The mixture-of-experts step. Rows are grouped by expert, so each is read once in a pass.

use bytemuck::cast_slice;
use hotset_format::Experts;
use hotset_kernels::{Output, TILE_ROWS};

use super::{
    Array, Worker,
    feed_forward::{Network, panel_rows},
    multiply, runs,
};
use crate::profile::Phase;

impl Worker<'_, '_> {
    pub(super) fn experts(&mut self, step: &Experts<usize, usize>) {
        self.begin(Phase::Experts);
        self.project_input(step.norm, &[step.router]);
        // Which weights come next is not known yet.
        self.team.upcoming = &[];
        self.post(Array::Projected, self.rows_of(step.router), 3 * self.s.strides.projection);
        self.need(Array::Projected);
        self.route(step);

        let routes = std::mem::take(&mut self.s.routes);
        let network = |expert: usize| {
            let [gate, up, down] = step.experts[expert];
            Network { gate: Some(gate), up, down }
        };
        // The planner gives a layer's experts the same types and the same bounds.
        let (model, kernels, first) = (self.model, self.kernels, network(0));
        let (layouts, width) = (self.input_layouts(first), model.spec.width);
        let stride = self.hidden_words(first.down, model.matrix(first.down).weight.cols);
        let words = layouts.map(|layout| kernels.encoded_len(layout, width));
        let groups = || {
            routes.chunk_by(|a, b| a.0 == b.0).scan(0, |end, group| {
                *end += group.len();
                Some((network(group[0].0), group, *end - group.len()..*end))
            })
        };

        // Where the two layouts differ, the up matrix's input follows the gate's.
        let kinds = if layouts[0] == layouts[1] { 1 } else { 2 };
        let up_start = if kinds == 1 { 0 } else { self.s.rows.len() * words[0] };
        let len = self.encode_input(step.norm, layouts[1]);
        if kinds == 2 {
            self.s.encoded.copy_within(..len, up_start);
            self.encode_input(step.norm, layouts[0]);
        }
        for (network, group, slots) in groups() {
            let (mut inputs, mut end) = ([(true, 0..0), (true, 0..0)], 0);
            for (kind, from) in [0, up_start].into_iter().enumerate().take(kinds) {
                let start = end;
                for &(_, row, _) in group {
                    let input = &self.s.encoded[from + row * words[kind]..][..words[kind]];
                    self.s.gathered[end..][..input.len()].copy_from_slice(input);
                    end += input.len();
                }
                inputs[kind..].fill((true, start..end));
            }
            self.widen(network, inputs, (Array::Routed, slots, stride));
        }
        self.team.upcoming =
            groups().next().map_or(&[], |(network, ..)| self.own.part(network.up).following());
        self.team.post(
            &self.s.arrays,
            Array::Routed,
            self.hidden_columns(first),
            (routes.len(), stride),
        );
        self.need(Array::Routed);

        for (network, group, slots) in groups() {
            for part in self.parts(network.down) {
                let s = &mut *self.s;
                let [hidden, residual] = s.arrays.pair(Array::Routed, Array::Residual);
                let inputs = cast_slice(&hidden[slots.start * stride..slots.end * stride]);
                for rows in runs(part.rows(), panel_rows(1, group.len())) {
                    let padded = rows.len().next_multiple_of(TILE_ROWS);
                    multiply(
                        kernels,
                        part,
                        rows.clone(),
                        inputs,
                        Output::new(&mut s.panel, padded),
                    );
                    for (&(_, row, weight), product) in
                        group.iter().zip(s.panel.chunks_exact(padded))
                    {
                        let out = &mut residual[row * s.strides.residual..][rows.clone()];
                        kernels.add_scaled(
                            out,
                            weight * model.spec.residual_scale,
                            &product[..rows.len()],
                        );
                    }
                }
            }
        }
        self.s.routes = routes;
        self.team.upcoming = self.own.part(network(step.experts.len() - 1).down).following();
        self.post(Array::Residual, self.rows_of(first.down), self.s.strides.residual);
    }
}
