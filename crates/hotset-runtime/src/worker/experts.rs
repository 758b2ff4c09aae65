//! The mixture-of-experts step. Rows are grouped by expert, so each is read once in a pass.

use std::ops::Range;

use bytemuck::cast_slice;
use hotset_format::{Experts, Step};
use hotset_kernels::{Output, TILE_ROWS};

use super::{
    Array, Worker,
    feed_forward::{Network, panel_rows},
    runs,
};
use crate::profile::Phase;

/// An expert, a row that chose it, and the weight of its result.
type Route = (usize, usize, f32);

/// The routes of each expert, and where they lie among `routes`.
fn groups(routes: &[Route]) -> impl Iterator<Item = (&[Route], Range<usize>)> + Clone {
    routes.chunk_by(|a, b| a.0 == b.0).scan(0, |end, group| {
        *end += group.len();
        Some((group, *end - group.len()..*end))
    })
}

fn network(step: &Experts<usize, usize>, expert: usize) -> Network {
    let [gate, up, down] = step.experts[expert];
    Network { gate: Some(gate), up, down }
}

/// Where the encoded inputs of the gate and of the up matrix start, and the words in a row of each.
#[derive(Clone, Copy)]
struct Inputs {
    kinds: usize,
    starts: [usize; 2],
    words: [usize; 2],
}

impl Worker<'_, '_> {
    pub(super) fn experts(&mut self, step: &Experts<usize, usize>, index: usize) {
        self.begin(Phase::Experts);
        let next_step = self.guess_next_experts(index);
        self.choose_experts(step);
        let (routes, guesses) =
            (std::mem::take(&mut self.s.routes), std::mem::take(&mut self.s.guesses));
        let inputs = self.encode_expert_inputs(step);

        // Memory may not hold all the experts of a prompt at once, so they come in waves.
        let wave_len = self.supply.streamer.map_or(u128::BITS as usize, |own| own.wave_len());
        let len_of =
            |routes: &[Route]| groups(routes).take(wave_len).last().map_or(0, |last| last.1.end);
        let mut rest = &routes[..];
        while !rest.is_empty() {
            let wave;
            (wave, rest) = rest.split_at(len_of(rest));
            let uses = wave.chunk_by(|a, b| a.0 == b.0).map(|own| (own[0].0, own.len()));
            if rest.is_empty() {
                self.supply.ask(index, uses, (next_step, guesses.iter().copied()));
            } else {
                self.supply.ask(index, uses, (index, groups(rest).map(|group| group.0[0].0)));
            }
            self.run_wave(step, index, wave, inputs);
        }

        (self.s.routes, self.s.guesses) = (routes, guesses);
        self.s.guesses.clear();
        let down = network(step, step.experts.len() - 1).down;
        self.team.upcoming = self.own.part(down).following();
        self.post(Array::Residual, self.rows_of(down), self.s.strides.residual);
    }

    fn choose_experts(&mut self, step: &Experts<usize, usize>) {
        self.project_input(step.norm, &[step.router]);
        // Which weights come next is not known yet.
        self.team.upcoming = &[];
        self.post(Array::Projected, self.rows_of(step.router), 3 * self.s.strides.projection);
        self.need(Array::Projected);
        self.route(step);
    }

    /// The residual changes little in a layer, so the next router can already say much of what it
    /// will. Puts the experts that it names in `guesses`, likeliest first, and returns its step.
    fn guess_next_experts(&mut self, index: usize) -> usize {
        let mut later = self.model.steps.iter().enumerate().skip(index + 1);
        let next = self.supply.streamer.and_then(|_| {
            later.find_map(|(index, step)| match step {
                Step::Experts(step) if !self.model.plan.holds(index) => Some((index, step)),
                _ => None,
            })
        });
        let Some((index, step)) = next else { return index };
        self.choose_experts(step);
        let s = &mut *self.s;
        s.routes.dedup_by(|route, first| {
            first.2 += if route.0 == first.0 { route.2 } else { 0.0 };
            route.0 == first.0
        });
        s.routes.sort_unstable_by(|a, b| b.2.total_cmp(&a.2));
        s.guesses.extend(s.routes.iter().map(|route| route.0));
        index
    }

    /// The planner gives a layer's experts the same types. Where the gate's and the up matrix's
    /// differ, the second's input follows the first's.
    fn encode_expert_inputs(&mut self, step: &Experts<usize, usize>) -> Inputs {
        let layouts = self.input_layouts(network(step, 0));
        let words = layouts.map(|layout| self.kernels.encoded_len(layout, self.model.spec.width));
        let len = self.encode_input(step.norm, layouts[1]);
        if layouts[0] == layouts[1] {
            return Inputs { kinds: 1, starts: [0; 2], words };
        }
        let up_start = self.s.rows.len() * words[0];
        self.s.encoded.copy_within(..len, up_start);
        self.encode_input(step.norm, layouts[0]);
        Inputs { kinds: 2, starts: [0, up_start], words }
    }

    /// Widens with each expert as it comes, and then adds their results in the order of `wave`.
    fn run_wave(
        &mut self,
        step: &Experts<usize, usize>,
        index: usize,
        wave: &[Route],
        inputs: Inputs,
    ) {
        let first = network(step, wave[0].0);
        let stride = self.hidden_words(first.down, self.model.matrix(first.down).weight.cols);
        let mut done = 0u128;
        loop {
            let left = groups(wave).enumerate().filter(|(at, _)| done >> at & 1 == 0);
            let left = left.map(|(at, (group, slots))| ((at, group, slots), group[0].0));
            let Some((at, group, slots)) = self.await_expert(index, left) else { break };
            done |= 1 << at;
            let gathered = self.gather_inputs(group, inputs);
            self.widen(network(step, group[0].0), gathered, (Array::Routed, slots, stride));
        }
        self.team.upcoming = self.own.part(first.up).following();
        let columns = self.hidden_columns(first);
        self.team.post(&self.s.arrays, Array::Routed, columns, (wave.len(), stride));
        self.need(Array::Routed);

        for (group, slots) in groups(wave) {
            self.await_expert(index, [((), group[0].0)].into_iter());
            self.add_expert(
                network(step, group[0].0).down,
                group,
                slots.start * stride..slots.end * stride,
            );
        }
    }

    /// Brings the inputs of `group`'s rows together, as [`Self::widen`] takes them.
    fn gather_inputs(&mut self, group: &[Route], inputs: Inputs) -> [(bool, Range<usize>); 2] {
        let (mut ranges, mut end) = ([(true, 0..0), (true, 0..0)], 0);
        for kind in 0..inputs.kinds {
            let (start, words) = (end, inputs.words[kind]);
            for &(_, row, _) in group {
                let input = &self.s.encoded[inputs.starts[kind] + row * words..][..words];
                self.s.gathered[end..][..words].copy_from_slice(input);
                end += words;
            }
            ranges[kind..].fill((true, start..end));
        }
        ranges
    }

    /// Multiplies `down` by some `words` of [`Array::Routed`], and adds that to `group`'s rows.
    fn add_expert(&mut self, down: usize, group: &[Route], words: Range<usize>) {
        let (kernels, scale) = (self.kernels, self.model.spec.residual_scale);
        for part in self.parts(down) {
            let s = &mut *self.s;
            let [hidden, residual] = s.arrays.pair(Array::Routed, Array::Residual);
            let inputs = cast_slice(&hidden[words.clone()]);
            for rows in runs(part.rows(), panel_rows(1, group.len())) {
                let padded = rows.len().next_multiple_of(TILE_ROWS);
                s.multiplier.run(part, rows.clone(), inputs, Output::new(&mut s.panel, padded));
                for (&(_, row, weight), product) in group.iter().zip(s.panel.chunks_exact(padded)) {
                    let out = &mut residual[row * s.strides.residual..][rows.clone()];
                    kernels.add_scaled(out, weight * scale, &product[..rows.len()]);
                }
            }
        }
    }
}
