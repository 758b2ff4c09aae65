//! The attention step.
#![allow(unsafe_code)]

use std::ops::Range;

use hotset_format::{Attention, Projections};
use hotset_kernels::{Attended, KV_PAGE, KV_TILE, prefetch};

use super::{Array, Worker, normalize, runs, scratch::QUERY_BATCH};
use crate::{model::Model, pass::Row, profile::Phase, shard::Shard};

/// The query heads that one worker computes.
#[derive(Clone)]
pub(super) enum Share {
    /// These of every row: the ones whose queries it projected.
    Heads(Range<usize>),
    /// This run of all the rows' heads, counted row after row.
    Run(Range<usize>),
}

impl Share {
    fn of_row(&self, row: usize, heads: usize) -> Range<usize> {
        let within = |index: usize| index.saturating_sub(row * heads).min(heads);
        match self {
            Self::Heads(own) => own.clone(),
            Self::Run(run) => within(run.start)..within(run.end),
        }
    }
}

impl Worker<'_, '_> {
    pub(super) fn attention(&mut self, step: &Attention<usize, usize>, is_last_mixer: bool) {
        self.begin(Phase::Qkv);
        match &step.projections {
            Projections::Direct(matrices) => self.direct_attention(step, matrices, is_last_mixer),
            Projections::Latent(matrices) => self.latent_attention(step, matrices, is_last_mixer),
        }
    }

    fn direct_attention(
        &mut self,
        step: &Attention<usize, usize>,
        matrices: &[usize],
        is_last_mixer: bool,
    ) {
        self.prefetch_tile(step);
        self.project_input(step.norm, matrices);
        let spec = &self.model.spec;
        let place = self.team.place().0;
        let owned = self
            .model
            .plan
            .kv_bounds
            .as_ref()
            .map(|heads| heads[self.shards.start]..heads[self.shards.end]);
        if owned.is_none() {
            self.share_projected(matrices.iter().copied().enumerate());
        }
        self.remember(step, owned.clone(), is_last_mixer);

        let (group, width) = (spec.heads / spec.kv_heads, spec.heads * spec.head_dim);
        let share = match owned {
            Some(heads) => Share::Heads(heads.start * group..heads.end * group),
            None => Share::Run(self.query_bound(step, place)..self.query_bound(step, place + 1)),
        };
        self.attend_all(step, &share, 0);
        let columns = |heads: Range<usize>| heads.start * spec.head_dim..heads.end * spec.head_dim;
        match share {
            Share::Heads(heads) => self.post(Array::Mixed, columns(heads), width),
            Share::Run(run) => self.team.post(&self.s.arrays, Array::Mixed, columns(run), (1, 0)),
        }
    }

    /// Completes these thirds of [`Array::Projected`], each the product of a matrix.
    pub(super) fn share_projected(&mut self, thirds: impl Iterator<Item = (usize, usize)>) {
        let third = self.s.strides.projection;
        for (index, matrix) in thirds {
            let (rows, start) = (self.rows_of(matrix), index * third);
            self.post(Array::Projected, start + rows.start..start + rows.end, 3 * third);
        }
        self.need(Array::Projected);
    }

    /// Puts the last two thirds of [`Array::Projected`] in the cache as keys and values, and waits
    /// for those of others, unless this worker reads only the KV heads that it has `owned`.
    pub(super) fn remember(
        &mut self,
        step: &Attention<usize, usize>,
        owned: Option<Range<usize>>,
        is_last_mixer: bool,
    ) {
        self.begin(Phase::Attention);
        let (kv_heads, (place, team_size)) = (self.model.spec.kv_heads, self.team.place());
        let evenly = kv_heads * place / team_size..kv_heads * (place + 1) / team_size;
        self.append(step, owned.clone().unwrap_or(evenly));
        if owned.is_none() || self.has_other_teams() {
            self.team.barrier();
        }
        if is_last_mixer {
            self.keep_output_rows();
        }
    }

    /// Attends with `share` of the queries that start at `column` of [`Array::Projected`], into the
    /// same heads of [`Array::Mixed`].
    pub(super) fn attend_all(
        &mut self,
        step: &Attention<usize, usize>,
        share: &Share,
        column: usize,
    ) {
        let spec = &self.model.spec;
        let (group, mut first) = (spec.heads / spec.kv_heads, 0);
        while let Some(sequence) = self.s.rows.get(first).map(|row| row.sequence) {
            let count =
                self.s.rows[first..].iter().take_while(|row| row.sequence == sequence).count();
            for kv_head in 0..spec.kv_heads {
                for rows in runs(first..first + count, (QUERY_BATCH / group).max(1)) {
                    self.attend(step, kv_head, rows, (share, column));
                }
            }
            first += count;
        }
    }

    /// A lone token's key goes to a line for every two elements. Asked for now, those lines arrive
    /// during the projections.
    fn prefetch_tile(&self, step: &Attention<usize, usize>) {
        let ([row], Some(heads)) = (&self.pass.deal.rows[..], &self.model.plan.kv_bounds) else {
            return;
        };
        let cache = &self.pass.sequences.get(row.sequence).cache;
        for head in heads[self.shards.start]..heads[self.shards.end] {
            // SAFETY: this worker alone appends to the heads that it owns, for the only row.
            let page =
                unsafe { cache.page(step.slot * self.model.spec.kv_heads + head, row.position) };
            prefetch(&page[cache.shape.layout().key_tile(row.position % KV_PAGE)]);
        }
    }

    /// Where the run of the teammate at `place` starts, so that all read equally many positions.
    fn query_bound(&self, step: &Attention<usize, usize>, place: usize) -> usize {
        /// A query's fixed cost, in positions.
        const SETTING_UP: usize = 32;
        let heads = self.model.spec.heads;
        let costs = self.s.rows.iter().map(|row| visible(step, row).len() + SETTING_UP);
        let mut left = costs.clone().sum::<usize>() * heads * place / self.team.place().1;
        let mut bound = 0;
        for cost in costs {
            if left < cost * heads {
                return bound + (left + cost / 2) / cost;
            }
            (bound, left) = (bound + heads, left - cost * heads);
        }
        bound
    }

    /// Finishes the keys of `kv_heads`, and stores them with their values.
    fn append(&mut self, step: &Attention<usize, usize>, kv_heads: Range<usize>) {
        let (model, pass, third) = (self.model, self.pass, self.s.strides.projection);
        let (head_dim, first_head) = (model.spec.head_dim, step.slot * model.spec.kv_heads);
        let columns = kv_heads.start * head_dim..kv_heads.end * head_dim;
        let s = &mut *self.s;
        for (row, projected) in
            s.rows.iter().zip(s.arrays[Array::Projected].chunks_exact_mut(3 * third))
        {
            let keys = &mut projected[third..][columns.clone()];
            position_heads(model, self.own, step, (1, row.position), keys, &mut s.lines[0]);
            for (head, key) in
                kv_heads.clone().zip(keys.chunks_exact(head_dim)).filter(|_| row.position == 0)
            {
                // SAFETY: one team has this row, one of its workers this head, and readers wait.
                unsafe {
                    pass.sequences.get(row.sequence).cache.set_first_key(first_head + head, key)
                };
            }
        }
        if pass.deal.has_start && self.has_other_teams() {
            self.team.barrier();
        }
        let s = &mut *self.s;
        for (row, projected) in
            s.rows.iter().zip(s.arrays[Array::Projected].chunks_exact_mut(3 * third))
        {
            let (cache, (keys, values)) =
                (&pass.sequences.get(row.sequence).cache, projected[third..].split_at_mut(third));
            for head in kv_heads.clone() {
                let (key, value) = (
                    &mut keys[head * head_dim..][..head_dim],
                    &values[head * head_dim..][..head_dim],
                );
                // SAFETY: the deal gives each key tile to one team, and this head is this worker's
                // within it. The first key was stored by this worker, or before a barrier.
                unsafe { cache.append(self.kernels, first_head + head, row.position, key, value) };
            }
        }
    }

    /// Attends with this worker's queries for `kv_head` in `rows`, which are of one sequence.
    fn attend(
        &mut self,
        step: &Attention<usize, usize>,
        kv_head: usize,
        rows: Range<usize>,
        (share, column): (&Share, usize),
    ) {
        let (model, kernels, s) = (self.model, self.kernels, &mut *self.s);
        let (heads, head_dim, group) =
            (model.spec.heads, model.spec.head_dim, model.spec.heads / model.spec.kv_heads);
        let heads_in = |row: usize, kv_head: usize| {
            let own = share.of_row(row, heads);
            own.start.max(kv_head * group)..own.end.min((kv_head + 1) * group)
        };
        let owned = rows
            .clone()
            .map(|row| (row, heads_in(row, kv_head)))
            .filter(|(_, own)| !own.is_empty());
        let [queries, sums] = &mut s.queries;

        s.attended.clear();
        let (mut start, mut end) = (usize::MAX, 0);
        for (index, own) in owned.clone() {
            let (row, len) = (&s.rows[index], own.len() * head_dim);
            let out = &mut queries[s.attended.len() * head_dim..][..len];
            out.copy_from_slice(
                &s.arrays[Array::Projected]
                    [index * 3 * s.strides.projection + column + own.start * head_dim..][..len],
            );
            position_heads(model, self.own, step, (0, row.position), out, &mut s.lines[0]);
            let seen = visible(step, row);
            (start, end) = (start.min(seen.start), end.max(seen.end));
            s.attended.extend(own.map(|_| Attended::new(seen.clone())));
        }
        if s.attended.is_empty() {
            return;
        }
        let len = s.attended.len() * head_dim;
        let (queries, sums) = (&mut queries[..len], &mut sums[..len]);
        kernels.scale(queries, model.spec.attention_scale);
        sums.fill(0.0);

        let cache = &self.pass.sequences.get(s.rows[rows.start].sequence).cache;
        let (layout, head) = (cache.shape.layout(), step.slot * model.spec.kv_heads + kv_head);
        // SAFETY: only this worker appends to the heads that it reads, or all passed a barrier
        // since they did; and they append to this layer again only in a later pass.
        let page = |head: usize, first: usize| unsafe { cache.page(head, first) };
        let keys = |head, first: usize| {
            &page(head, first)[..layout.key_tile((end - first).min(KV_PAGE) + KV_TILE - 1).start]
        };
        let start = start - start % KV_PAGE;
        for first in (start..end).step_by(KV_PAGE) {
            let next = if first + KV_PAGE < end {
                keys(head, first + KV_PAGE)
            } else if heads_in(rows.start, kv_head + 1).is_empty() {
                &[]
            } else {
                keys(head + 1, start)
            };
            kernels.attend(
                layout,
                (first, page(head, first), next),
                queries,
                &mut s.attended,
                sums,
                &mut s.attention_room,
            );
        }

        let mut results = sums.chunks_exact_mut(head_dim).zip(&s.attended);
        for (index, own) in owned {
            for (head, (sum, state)) in own.zip(&mut results) {
                kernels.scale(sum, state.normalizer());
                s.arrays[Array::Mixed][(index * heads + head) * head_dim..][..head_dim]
                    .copy_from_slice(sum);
            }
        }
    }
}

fn visible(step: &Attention<usize, usize>, row: &Row) -> Range<usize> {
    let end = row.position + 1;
    step.window.map_or(0, |window| end.saturating_sub(window))..end
}

/// Normalizes and rotates queries (`kind` is 0) or keys (1), as far as the model does.
#[inline]
fn position_heads(
    model: &Model,
    own: &Shard,
    step: &Attention<usize, usize>,
    (kind, position): (usize, usize),
    heads: &mut [f32],
    line: &mut [f32],
) {
    let head_dim = model.spec.head_dim;
    if let Some(norms) = step.head_norms {
        for head in heads.chunks_exact_mut(head_dim) {
            line[..head_dim].copy_from_slice(head);
            normalize(model, own.vector(norms[kind]), &line[..head_dim], head);
        }
    }
    if let Some(rope) = step.rope {
        let (cos, sin) = model.ropes[rope].at(position);
        model.kernels.rotate(heads, head_dim, cos, sin);
    }
}
