//! From final hidden states to what each row wants, without storing logits that none does.

use std::ops::Range;

use hotset_kernels::{Kernels, Layout, Output, TILE_ROWS};
use hotset_plan::HEAD_PANEL;

use super::{Array, Worker, feed_forward::panel_rows, normalize, runs, scratch::SCREEN_BATCH};
use crate::{
    MAX_ROWS,
    model::Model,
    pass::{Row, Want},
    profile::Phase,
};

/// How a row's output is found. All give the same bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Whole,
    Refined,
    Screened,
    None,
}

/// The head is sensitive to rounding in its input, so where the encoding rounds, what it lost is
/// multiplied too. Returns the number of such planes, and the words in each.
pub(super) fn planes(model: &Model) -> (usize, usize) {
    let (kernels, layout) = (model.kernels, model.head_layout());
    (
        1 + usize::from(kernels.encoding_rounds(layout)),
        kernels.encoded_len(layout, model.spec.width),
    )
}

/// Encodes `hidden` as its planes, one after the other.
pub(super) fn encode_planes(model: &Model, hidden: &[f32], line: &mut [f32], out: &mut [u32]) {
    let ((_, words), layout, lost) =
        (planes(model), model.head_layout(), &mut line[..hidden.len()]);
    let (first, second) = out.split_at_mut(words);
    model.kernels.encode_with_loss(layout, hidden, first, lost);
    if !second.is_empty() {
        model.kernels.encode(layout, lost, second);
    }
}

/// Adds up the planes' products, each `stride` long.
pub(super) fn join_planes(kernels: Kernels, products: &mut [f32], stride: usize) -> &mut [f32] {
    let (first, second) = products.split_at_mut(stride);
    if !second.is_empty() {
        kernels.add_scaled(first, 1.0, second);
    }
    first
}

impl Worker<'_, '_> {
    pub(super) fn head(&mut self) {
        self.begin(Phase::Head);
        (self.s.results.all_finite, self.s.results.exact_rows) = (true, 0);
        if self.s.rows.is_empty() {
            return;
        }
        let screen = self.model.screen.as_ref().map(|screen| screen.bytes(self.shards.start));
        self.team.upcoming = screen
            .or(self.model.head.get(self.shards.start).map(|head| head.bytes()))
            .unwrap_or_default();
        self.need(Array::Residual);

        let (model, pass, s) = (self.model, self.pass, &mut *self.s);
        let (width, norm) = (model.spec.width, self.own.vector(model.final_norm));
        for (row, x) in
            s.rows.iter().zip(s.arrays[Array::Residual].chunks_exact(s.strides.residual))
        {
            let hidden = &mut s.results.hidden[row.output_index() * width..][..width];
            normalize(model, norm, &x[..width], hidden);
            self.kernels.scale(hidden, 1.0 / model.spec.logit_divisor);
            s.results.all_finite &= self.kernels.dot(hidden, hidden).is_finite();
            s.results.start(row.output_index(), pass.sequences.get(row.sequence).request.want);
        }
        // Every teammate has the same states, so all leave together.
        if !s.results.all_finite {
            return;
        }

        let way = |row: &Row| match pass.sequences.get(row.sequence).request.want {
            Want::Best { count, .. } if count <= pass.screened_up_to => Way::Screened,
            Want::Best { .. }
                if matches!(model.head_layout(), Layout::Blocks(_)) && !model.head.is_empty() =>
            {
                Way::Refined
            }
            Want::Hidden => Way::None,
            _ => Way::Whole,
        };
        s.rows.sort_unstable_by_key(|row| (way(row), row.output));
        let mut first = 0;
        while let Some(own) = self.s.rows.get(first).map(way) {
            let rows = first..self.s.rows.partition_point(|row| way(row) <= own);
            first = rows.end;
            match own {
                Way::Whole => self.whole_head(rows),
                Way::Refined => self.refined_head(rows),
                Way::Screened => {
                    let screen = model.screen.as_ref().expect("the engine built the screen");
                    runs(rows, SCREEN_BATCH).for_each(|rows| self.screened_head(screen, rows));
                }
                Way::None => {}
            }
        }
    }

    /// Puts the planes of `rows` in `encoded`, and returns the words written.
    pub(super) fn encode_hidden(&mut self, rows: Range<usize>) -> usize {
        let ((planes, words), width, s) = (planes(self.model), self.model.spec.width, &mut *self.s);
        for (row, out) in
            s.rows[rows.clone()].iter().zip(s.encoded.chunks_exact_mut(planes * words))
        {
            encode_planes(
                self.model,
                &s.results.hidden[row.output_index() * width..][..width],
                &mut s.lines[0],
                out,
            );
        }
        rows.len() * planes * words
    }

    /// Ranks through a block-quantized head, multiplying the second plane only for the tiles that
    /// the first leaves a chance.
    fn refined_head(&mut self, rows: Range<usize>) {
        let (model, pass, kernels, s) = (self.model, self.pass, self.kernels, &mut *self.s);
        let ((_, words), width) = (planes(model), model.spec.width);
        let (firsts, seconds) =
            (&mut s.encoded[..rows.len() * words], &mut s.gathered[..rows.len() * words]);
        let mut lengths = [0.0; MAX_ROWS];
        for (index, row) in s.rows[rows.clone()].iter().enumerate() {
            let (hidden, lost) = (
                &s.results.hidden[row.output_index() * width..][..width],
                &mut s.lines[0][..width],
            );
            kernels.encode_with_loss(
                model.head_layout(),
                hidden,
                &mut firsts[index * words..][..words],
                lost,
            );
            kernels.encode(model.head_layout(), lost, &mut seconds[index * words..][..words]);
            // Rounding `lost` lengthens it by at most 2.3%, and the product by far less.
            lengths[index] =
                1.03 * kernels.dot(lost, lost).sqrt() + f32::MIN_POSITIVE.sqrt() * width as f32;
        }

        for part in model.head[self.shards.clone()].iter().map(|shard| shard.part(0)) {
            for tokens in runs(part.rows(), panel_rows(1, rows.len())) {
                let stride = tokens.len().next_multiple_of(TILE_ROWS);
                s.multiplier.run(part, tokens.clone(), firsts, Output::new(&mut s.panel, stride));
                for (index, (row, logits)) in
                    s.rows[rows.clone()].iter().zip(s.panel.chunks_exact_mut(stride)).enumerate()
                {
                    let sequence = pass.sequences.get(row.sequence);
                    let Want::Best { vocab, .. } = sequence.request.want else { continue };
                    sequence.mask(tokens.start, logits);
                    let (best, len) = (
                        &mut s.results.best[row.output_index()],
                        vocab.saturating_sub(tokens.start).min(tokens.len()),
                    );
                    let (margin, second, mut at) = (
                        lengths[index] * part.longest_row(),
                        &seconds[index * words..][..words],
                        0,
                    );
                    while let Some(found) = kernels.first_reaching(
                        &logits[at..len],
                        (best.threshold().next_down() - margin).next_down().max(f32::MIN),
                    ) {
                        let start = (at + found) / TILE_ROWS * TILE_ROWS;
                        at = len.min(start + TILE_ROWS);
                        let out = Output::new(&mut logits[start..], TILE_ROWS).adding(1.0);
                        s.multiplier.run(
                            part,
                            tokens.start + start..tokens.start + at,
                            second,
                            out,
                        );
                        best.offer_all(
                            kernels,
                            tokens.start + start,
                            &logits[start..at],
                            sequence.penalty_at(row.position),
                        );
                    }
                }
            }
        }
    }

    /// Where the head is not packed, it goes through the cache a panel at a time.
    fn whole_head(&mut self, rows: Range<usize>) {
        let words = self.encode_hidden(rows.clone());
        let (model, pass, kernels, s) = (self.model, self.pass, self.kernels, &mut *self.s);
        let planes = planes(model).0;
        let (head, layout) = (&model.plan.head, model.head_layout());
        for shard in self.shards.clone() {
            let packed = model.head.get(shard).map(|head| head.part(0));
            let step =
                packed.map_or(1, |_| panel_rows(planes, rows.len()) / HEAD_PANEL) * HEAD_PANEL;
            for tokens in runs(head.rows(shard..shard + 1), step) {
                let stride = tokens.len().next_multiple_of(HEAD_PANEL);
                let (inputs, out) = (&s.encoded[..words], Output::new(&mut s.panel, stride));
                if let Some(part) = packed {
                    s.multiplier.run(part, tokens.clone(), inputs, out);
                } else {
                    let stored = model.checkpoint.tensor(&head.weight).slice(tokens.clone());
                    s.multiplier.run_on_file((head.dtype, layout), &stored, inputs, out);
                }
                for (row, products) in
                    s.rows[rows.clone()].iter().zip(s.panel.chunks_exact_mut(planes * stride))
                {
                    let logits = &mut join_planes(kernels, products, stride)[..tokens.len()];
                    s.results.take(
                        model,
                        (*row, pass.sequences.get(row.sequence)),
                        tokens.start,
                        logits,
                    );
                }
            }
        }
    }
}
