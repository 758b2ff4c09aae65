//! The best logits through the screen: bound every row, and compute only those that could win.

use std::ops::Range;

use hotset_kernels::{Output, TILE_ROWS, Tiles, prefetch};

use super::{
    Array, Worker,
    head::{join_planes, planes},
    scratch::{CHOSEN, SCREEN_BATCH},
};
use crate::{pass::Want, profile::Phase, ranking::Candidate, screen::Screen};

/// Rows beyond those wanted that set the first threshold, since the best bounds are not quite the
/// best logits.
const EXTRA_SEEDS: usize = 3;

impl Worker<'_, '_> {
    pub(super) fn screened_head(&mut self, screen: &Screen, rows: Range<usize>) {
        let offsets = self.bound_logits(screen, rows.clone());
        self.begin(Phase::Exact);
        self.encode_hidden(rows.clone());
        let (kernels, stride) = (self.kernels, self.bounds_stride());

        // The best bounds go first. Their logits, with the teammates', give a threshold.
        let (place, team_size) = self.team.place();
        let most = rows.clone().map(|row| self.wanted(row).0).max().unwrap_or(0);
        let seeds_at = |place: usize, index: usize| (place * rows.len() + index) * most;
        for (index, row) in rows.clone().enumerate() {
            self.s.chosen.clear();
            self.s.chosen.extend(self.s.seeds[index].best().iter().map(|seed| seed.token as usize));
            self.compute_chosen(screen, row, index);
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
            for (number, band) in screen.bands(self.shards.clone()).enumerate() {
                let (mut at, end) = (band.start, band.end.min(vocab));
                // Above minus infinity, which marks the rows that are done.
                let threshold = (shared.max(self.s.results.best[output].threshold())
                    - offsets[index])
                    .next_down()
                    .max(f32::MIN);
                // Most bands need not come back into the cache. A peak passes over NaN, but then the
                // offset is not finite either.
                if threshold > f32::MIN && self.s.peaks[number * rows.len() + index] < threshold {
                    continue;
                }
                while let Some(found) = kernels
                    .first_reaching(&self.s.bounds[index * stride..][at.min(end)..end], threshold)
                {
                    prefetch(screen.exact_row(at + found));
                    self.s.chosen.push(at + found);
                    at += found + 1;
                    if self.s.chosen.len() == CHOSEN {
                        self.compute_chosen(screen, row, index);
                    }
                }
            }
            self.compute_chosen(screen, row, index);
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
        self.model.spec.vocab.next_multiple_of(TILE_ROWS)
    }

    /// Fills `bounds` and `seeds` for `rows`, and returns what each row's bounds are short by.
    fn bound_logits(&mut self, screen: &Screen, rows: Range<usize>) -> [f32; SCREEN_BATCH] {
        let (kernels, width, stride) = (self.kernels, self.model.spec.width, self.bounds_stride());
        let wanted: [_; SCREEN_BATCH] = std::array::from_fn(|index| {
            rows.clone().nth(index).map(|row| self.wanted(row)).unwrap_or_default()
        });
        let ([copy_words, side_words], s) = (screen.input_words(kernels), &mut *self.s);
        let (for_copy, for_side) = s.gathered[..rows.len() * (copy_words + side_words)]
            .split_at_mut(rows.len() * copy_words);

        let mut offsets = [0.0; SCREEN_BATCH];
        let inputs =
            for_copy.chunks_exact_mut(copy_words).zip(for_side.chunks_exact_mut(side_words));
        for (index, (row, inputs)) in s.rows[rows.clone()].iter().zip(inputs).enumerate() {
            let hidden = &s.results.hidden[row.output_index() * width..][..width];
            offsets[index] = screen.encode(
                kernels,
                hidden,
                s.lines.each_mut().map(|line| &mut line[..width]),
                inputs,
            );
            s.seeds[index].reset(wanted[index].0 + EXTRA_SEEDS);
        }
        for (number, band) in screen.bands(self.shards.clone()).enumerate() {
            if rows.len() == 1 {
                // The screen has pushed these out of the cache since the last token.
                kernels.prefetch_to_write(bytemuck::cast_slice(&s.bounds[band.clone()]));
            }
            let [copy, side] = screen.tiles(band.clone());
            kernels.matmul(copy, for_copy, Output::new(&mut s.bounds[band.start..], stride));
            kernels.matmul(
                side,
                for_side,
                Output::new(&mut s.bounds[band.start..], stride).adding(1.0),
            );
            for (index, row) in s.rows[rows.clone()].iter().enumerate() {
                let (tokens, offset) =
                    (band.start..band.end.min(wanted[index].1).max(band.start), offsets[index]);
                self.pass
                    .sequences
                    .get(row.sequence)
                    .mask(band.start, &mut s.bounds[index * stride..][tokens.clone()]);
                let (bounds, seeds) = (&s.bounds[index * stride..][tokens], &mut s.seeds[index]);
                let peak = kernels.largest(bounds);
                s.peaks[number * rows.len() + index] = peak;
                if peak >= seeds.threshold() {
                    let penalty = self.pass.sequences.get(row.sequence).penalty_at(row.position);
                    let lowered = |token, bound: f32| penalty(token, bound + offset) - offset;
                    seeds.offer_all(kernels, band.start, bounds, lowered);
                }
            }
        }
        offsets
    }

    /// Ranks the `chosen` tokens for `row`, which is at `index` in its batch. Their rows are packed
    /// into a tile for the head's own kernel, so their logits have the bits of the whole head's.
    fn compute_chosen(&mut self, screen: &Screen, row: usize, index: usize) {
        let (model, kernels, stride, s) =
            (self.model, self.kernels, self.bounds_stride(), &mut *self.s);
        let (row, (planes, words)) = (s.rows[row], planes(model));
        let (format, cols) = ((model.plan.head.dtype, model.head_layout()), model.spec.width);
        let (inputs, penalty) = (
            &s.encoded[index * planes * words..][..planes * words],
            self.pass.sequences.get(row.sequence).penalty_at(row.position),
        );
        let tile = &mut s.tiles[..format.1.tile_bytes(cols)];
        s.chosen.iter().take(TILE_ROWS).for_each(|&token| prefetch(screen.exact_row(token)));
        for tokens in s.chosen.chunks(TILE_ROWS) {
            s.packer.pack_tile(
                format,
                cols,
                tokens.iter().map(|&token| screen.exact_row(token)),
                tile,
            );
            let mut products = [0.0; 2 * TILE_ROWS];
            let tile = Tiles::new(format.1, cols, tile).with_lookahead(0);
            kernels.matmul(tile, inputs, Output::new(&mut products, TILE_ROWS));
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
        s.chosen.clear();
    }
}
