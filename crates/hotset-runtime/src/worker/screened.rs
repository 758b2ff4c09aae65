//! The best logits through the screen: bound every row, and compute only those that could win.

use std::{cmp::Ordering, ops::Range};

use hotset_kernels::{Output, Sketch, TILE_ROWS, prefetch};

use super::{
    Array, Worker,
    head::{join_planes, planes},
    scratch::{CHOSEN, SCREEN_BATCH},
};
use crate::{
    pass::Want,
    profile::Phase,
    ranking::{Candidate, penalize},
    screen::Screen,
};

/// Rows beyond those wanted that set the first threshold, since the best bounds are not quite the
/// best logits.
const EXTRA_SEEDS: usize = 3;

impl Worker<'_, '_> {
    pub(super) fn screened_head(&mut self, screen: &Screen, rows: Range<usize>) {
        let most = rows.clone().map(|row| self.wanted(row).0).max().unwrap_or(0);
        let offsets = self.bound_logits(screen, rows.clone());
        self.begin(Phase::Exact);
        self.encode_hidden(rows.clone());
        let (kernels, stride) = (self.kernels, self.bounds_stride());

        // The best bounds go first. Their logits, with the teammates', give a threshold.
        let (place, team_size) = self.team.place();
        let seeds_at = |place: usize, index: usize| (place * rows.len() + index) * most;
        for (index, row) in rows.clone().enumerate() {
            self.pick_seeds(screen, row, (index, rows.len()), offsets[index]);
            let seeds = self.s.seeds[index].best();
            self.s.chosen.iter_mut().zip(seeds).for_each(|(chosen, seed)| *chosen = seed.token);
            self.compute_chosen(screen, (row, index), seeds.len());
            for seed in self.s.seeds[index].best() {
                self.s.bounds[index * stride + seed.token as usize] = f32::NEG_INFINITY;
            }
            let s = &mut *self.s;
            let best = s.results.best[s.rows[row].output_index()].best();
            let logits =
                best.iter().map(|best| best.logit).chain(std::iter::repeat(f32::NEG_INFINITY));
            s.arrays[Array::Projected][seeds_at(place, index)..][..most]
                .iter_mut()
                .zip(logits)
                .for_each(|(out, logit)| *out = logit);
        }
        self.team.upcoming = self.own.bytes();
        self.team.post(
            &self.s.arrays,
            Array::Projected,
            seeds_at(place, 0)..seeds_at(place + 1, 0),
            (1, 0),
        );
        self.need(Array::Projected);

        for (index, row) in rows.clone().enumerate() {
            let ((count, vocab), s) = (self.wanted(row), &mut *self.s);
            s.seeds[index].reset(count);
            for place in 0..team_size {
                s.seeds[index].offer_all(
                    kernels,
                    0,
                    &s.arrays[Array::Projected][seeds_at(place, index)..][..count],
                    |_, logit| logit,
                );
            }
            let (shared, output) = (s.seeds[index].threshold(), s.rows[row].output_index());
            let mut chosen = 0;
            for (number, band) in screen.bands(self.shards.clone(), vocab).enumerate() {
                let s = &mut *self.s;
                // Above minus infinity, which marks the rows that are done.
                let logit = shared.max(s.results.best[output].threshold());
                let threshold = (logit - offsets[index]).next_down().max(f32::MIN);
                // Most bands need not come back into the cache. A peak passes over NaN, but then the
                // offset is not finite either.
                if threshold > f32::MIN && s.peaks[number * rows.len() + index] < threshold {
                    continue;
                }
                let bounds = &s.bounds[index * stride..][band.clone()];
                chosen += kernels.all_reaching(
                    bounds,
                    threshold,
                    band.start as u32,
                    &mut s.chosen[chosen..],
                );
                if chosen >= CHOSEN {
                    self.compute_chosen(screen, (row, index), std::mem::take(&mut chosen));
                }
            }
            self.compute_chosen(screen, (row, index), chosen);
        }
        self.begin(Phase::Head);
    }

    /// How many logits `row` wants, and of how many tokens.
    fn wanted(&self, row: usize) -> (usize, usize) {
        match self.pass.sequences.get(self.s.rows[row].sequence).request.want {
            Want::Best { count, vocab, .. } => (count, vocab),
            _ => unreachable!("only these are screened"),
        }
    }

    fn bounds_stride(&self) -> usize {
        self.model.spec.vocab.next_multiple_of(Sketch::ROWS)
    }

    /// Fills `bounds` and `peaks` for `rows`, and returns what each row's bounds are short by.
    fn bound_logits(&mut self, screen: &Screen, rows: Range<usize>) -> [f32; SCREEN_BATCH] {
        let (kernels, stride) = (self.kernels, self.bounds_stride());
        let (words, width, s) =
            (screen.sketch().encoded_len(), self.model.spec.width, &mut *self.s);
        let (inputs, mut offsets) = (&mut s.gathered[..rows.len() * words], [0.0; SCREEN_BATCH]);
        for (index, (row, out)) in
            s.rows[rows.clone()].iter().zip(inputs.chunks_exact_mut(words)).enumerate()
        {
            let hidden = &s.results.hidden[row.output_index() * width..][..width];
            offsets[index] = screen.encode(kernels, hidden, &mut s.lines[0][..width], out);
        }
        for (band, peaks) in
            screen.bands(self.shards.clone(), usize::MAX).zip(s.peaks.chunks_exact_mut(rows.len()))
        {
            let out = Output::new(&mut s.bounds[band.start..], stride);
            screen.bound(kernels, band, inputs, (out, peaks));
        }
        offsets
    }

    /// Masks the bounds of `row`, which is at `index` in a batch of `batch`, and puts the best in its
    /// seeds.
    fn pick_seeds(
        &mut self,
        screen: &Screen,
        row: usize,
        (index, batch): (usize, usize),
        offset: f32,
    ) {
        let ((count, vocab), kernels, stride, s) =
            (self.wanted(row), self.kernels, self.bounds_stride(), &mut *self.s);
        let (sequence, seeds) =
            (self.pass.sequences.get(s.rows[row].sequence), &mut s.seeds[index]);
        let penalty = sequence.penalty_at(s.rows[row].position);
        let bands = || screen.bands(self.shards.clone(), vocab);
        let bounds = &mut s.bounds[index * stride..];
        let peaks = &mut s.peaks[index..];
        if sequence.is_masked() {
            for (band, peak) in bands().zip(peaks.iter_mut().step_by(batch)) {
                sequence.mask(band.start, &mut bounds[band.clone()]);
                *peak = kernels.largest(&bounds[band]);
            }
        }
        // Only the bands with the best peaks can have the best bounds.
        seeds.reset(count + EXTRA_SEEDS);
        let peaks = bands().zip(peaks.iter().step_by(batch));
        for (_, &logit) in peaks.clone() {
            if logit >= seeds.threshold() {
                seeds.offer(Candidate { token: 0, logit });
            }
        }
        let floor = match sequence.request.want {
            Want::Best { penalty, .. } if penalty != 1.0 => {
                (penalize(seeds.threshold() + offset, penalty) - offset).max(f32::MIN)
            }
            _ => seeds.threshold(),
        };
        seeds.reset(count + EXTRA_SEEDS);
        for (band, _) in peaks.filter(|(_, peak)| **peak >= floor) {
            let lowered = |token, bound: f32| penalty(token, bound + offset) - offset;
            seeds.offer_above(kernels, floor, (band.start, &bounds[band]), lowered);
        }
    }

    /// Ranks the first `count` of `chosen` for `row`, which is at `index` in its batch.
    fn compute_chosen(&mut self, screen: &Screen, (row, index): (usize, usize), count: usize) {
        let (model, kernels, s) = (self.model, self.kernels, &mut *self.s);
        let (row, (planes, words)) = (s.rows[row], planes(model));
        let format = (model.plan.head.dtype, model.head_layout(), model.spec.width);
        let inputs = &s.encoded[index * planes * words..][..planes * words];
        let penalty = self.pass.sequences.get(row.sequence).penalty_at(row.position);
        let best = &mut s.results.best[row.output_index()];
        let exact_row = |token: &u32| screen.exact_row(*token as usize);
        let mut ahead = s.chosen[..count].iter().map(exact_row);
        ahead.by_ref().take(TILE_ROWS).for_each(prefetch);
        for tokens in s.chosen[..count].chunks(TILE_ROWS) {
            ahead.by_ref().take(TILE_ROWS).for_each(prefetch);
            let mut products = [0.0; 2 * TILE_ROWS];
            let out = Output::new(&mut products, TILE_ROWS);
            s.multiplier.run_on_rows(format, tokens.iter().map(exact_row), inputs, out);
            let logits = join_planes(kernels, &mut products[..planes * TILE_ROWS], TILE_ROWS);
            for (&token, &mut logit) in tokens.iter().zip(logits) {
                if logit.partial_cmp(&best.threshold()) != Some(Ordering::Less) {
                    best.offer(Candidate { token, logit: penalty(token, logit) });
                }
            }
        }
        s.results.exact_rows += count;
    }
}
