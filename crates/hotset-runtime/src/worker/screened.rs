//! The best logits through the screen: bound every row, and compute only those that could win.

use std::ops::Range;

use hotset_kernels::{Layout, Output, TILE_ROWS, Tiles, prefetch};
use hotset_plan::{self as plan, HEAD_PANEL};

use super::{
    Array, Worker,
    head::{join_planes, planes},
};
use crate::{
    MAX_BEST, pass::Want, profile::Phase, ranking::Candidate, screen::ScreenShard,
    worker::scratch::SCREEN_BATCH,
};

/// Rows beyond those wanted that set the first threshold, since the best bounds are not quite the
/// best logits.
const EXTRA_SEEDS: usize = 3;

impl<'a> Worker<'a, '_> {
    pub(super) fn screened_head(&mut self, rows: Range<usize>) {
        let offsets = self.bound_logits(rows.clone());
        self.begin(Phase::Exact);
        self.encode_hidden(rows.clone());
        let (model, job, kernels) = (self.model, self.job, self.kernels);
        let (tokens, stride) = (model.plan.head.rows(self.shards.clone()), self.bounds_stride());
        let wanted = |s: &super::Scratch, index: usize| match job
            .sequences
            .get(s.rows[rows.start + index].sequence)
            .request
            .want
        {
            Want::Best { count, vocab, .. } => {
                (count, tokens.start.min(vocab)..tokens.end.min(vocab))
            }
            _ => unreachable!("only these are screened"),
        };

        // The best bounds go first. Their logits, with the teammates', give a threshold.
        let (place, team_size) = self.team.place();
        let most = (0..rows.len()).map(|index| wanted(self.s, index).0).max().unwrap_or(0);
        let seeds_at = |place: usize, index: usize| (place * rows.len() + index) * most;
        for index in 0..rows.len() {
            let (count, tokens) = wanted(self.s, index);
            let s = &mut *self.s;
            let bounds = &mut s.bounds[index * stride..];
            s.seeds.reset(count + EXTRA_SEEDS);
            s.seeds.offer_all(kernels, tokens.start, &bounds[tokens.clone()], |_, bound| bound);
            s.chosen.clear();
            s.chosen.extend(s.seeds.best().iter().map(|seed| seed.token as usize));
            self.compute_chosen(rows.start, index);

            let s = &mut *self.s;
            let best = s.results.best[s.rows[rows.start + index].output_index()].best();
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

        for (index, offset) in offsets.into_iter().enumerate().take(rows.len()) {
            let (count, tokens) = wanted(self.s, index);
            let s = &mut *self.s;
            s.seeds.reset(count);
            for place in 0..team_size {
                s.seeds.offer_all(
                    kernels,
                    0,
                    &s.arrays[Array::Projected][seeds_at(place, index)..][..count],
                    |_, logit| logit,
                );
            }
            let (shared, output) = (s.seeds.threshold(), s.rows[rows.start + index].output_index());
            let mut at = tokens.start;
            while at < tokens.end {
                let s = &mut *self.s;
                // Above minus infinity, which marks the rows that are done.
                let threshold = (shared.max(s.results.best[output].threshold()) - offset)
                    .next_down()
                    .max(f32::MIN);
                s.chosen.clear();
                while s.chosen.len() < 2 * MAX_BEST && at < tokens.end {
                    let found = kernels
                        .first_reaching(&s.bounds[index * stride..][at..tokens.end], threshold);
                    s.chosen.extend(found.map(|found| at + found));
                    at = found.map_or(tokens.end, |found| at + found + 1);
                }
                self.compute_chosen(rows.start, index);
            }
        }
        self.begin(Phase::Head);
    }

    fn bounds_stride(&self) -> usize {
        self.model.spec.vocab.next_multiple_of(HEAD_PANEL)
    }

    fn screen_shards(&self) -> &'a [ScreenShard] {
        self.model.screen.as_ref().map_or(&[], |screen| &screen.shards[self.shards.clone()])
    }

    /// Fills `bounds` for `rows`, and returns what each row's bounds are short by.
    fn bound_logits(&mut self, rows: Range<usize>) -> [f32; SCREEN_BATCH] {
        let (kernels, width, stride) = (self.kernels, self.model.spec.width, self.bounds_stride());
        let basis = &self.model.screen.as_ref().expect("the engine built the screen").basis;
        let (shards, s) = (self.screen_shards(), &mut *self.s);
        let copy_words = kernels.encoded_len(plan::Screen::LAYOUT, width);
        let side_words = kernels.encoded_len(Layout::F32, basis.side_columns());
        let (for_copy, for_side) = s.gathered[..rows.len() * (copy_words + side_words)]
            .split_at_mut(rows.len() * copy_words);

        let mut offsets = [0.0; SCREEN_BATCH];
        let inputs =
            for_copy.chunks_exact_mut(copy_words).zip(for_side.chunks_exact_mut(side_words));
        for ((row, inputs), offset) in s.rows[rows].iter().zip(inputs).zip(&mut offsets) {
            let [rest, lost, _] = &mut s.lines;
            let hidden = &s.results.hidden[row.output_index() * width..][..width];
            *offset =
                basis.encode(kernels, hidden, [&mut rest[..width], &mut lost[..width]], inputs);
        }
        for (first, copy, side) in shards.iter().flat_map(|shard| shard.bands(basis)) {
            kernels.matmul(copy, for_copy, Output::new(&mut s.bounds[first..], stride));
            kernels.matmul(side, for_side, Output::new(&mut s.bounds[first..], stride).adding(1.0));
        }
        offsets
    }

    /// Ranks the `chosen` tokens for row `first + index`. Their rows are packed into a tile and
    /// go through the head's own kernel, so their logits have the bits of the whole head's.
    fn compute_chosen(&mut self, first: usize, index: usize) {
        let (model, kernels, shards, stride) =
            (self.model, self.kernels, self.screen_shards(), self.bounds_stride());
        let s = &mut *self.s;
        let (row, (planes, words)) = (s.rows[first + index], planes(model));
        let (format, cols) = ((model.plan.head.dtype, model.head_layout()), model.spec.width);
        let (inputs, penalty) =
            (&s.encoded[index * planes * words..][..planes * words], self.job.penalty_for(row));
        let stored = |token: usize| {
            let shard = &shards[shards.partition_point(|shard| shard.rows.end <= token)];
            shard.exact.row(token - shard.rows.start)
        };

        const ROWS_AHEAD: usize = 8;
        let mut ahead = s.chosen.iter().map(|&token| stored(token));
        ahead.by_ref().take(ROWS_AHEAD).for_each(prefetch);
        for tokens in s.chosen.chunks(TILE_ROWS) {
            for (lane, &token) in tokens.iter().enumerate() {
                ahead.next().into_iter().for_each(prefetch);
                s.packer.pack_row(format, cols, stored(token), &mut s.tile, lane);
            }
            let mut products = [0.0; 2 * TILE_ROWS];
            kernels.matmul(
                Tiles::new(format.1, cols, &s.tile),
                inputs,
                Output::new(&mut products, TILE_ROWS),
            );
            for (&token, &mut logit) in tokens.iter().zip(join_planes(
                kernels,
                &mut products[..planes * TILE_ROWS],
                TILE_ROWS,
            )) {
                s.bounds[index * stride + token] = f32::NEG_INFINITY;
                s.results.best[row.output_index()]
                    .offer(Candidate { token: token as u32, logit: penalty(token as u32, logit) });
            }
        }
        s.results.exact_rows += s.chosen.len();
    }
}
