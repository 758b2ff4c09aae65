//! One worker's way through a pass.

mod attention;
mod convolution;
mod experts;
mod feed_forward;
mod head;
mod latent;
mod multiplier;
mod results;
mod routing;
mod scratch;
mod screened;
mod supply;
mod team;

use std::{borrow::Borrow, ops::Range};

use hotset_format::{NormKind, Step};
use hotset_kernels::{Kernels, Layout, Output};
pub(crate) use results::Results;
pub(crate) use scratch::Scratch;
use supply::Supply;
use team::{Array, Team};

use crate::{
    Sequence,
    model::Model,
    pass::Deal,
    pool::Seat,
    profile::Phase,
    shard::{Part, Shard},
};

/// What the workers are given for a pass.
pub(crate) struct Pass<'a> {
    pub model: &'a Model,
    pub deal: &'a Deal,
    pub sequences: &'a dyn Sequences,
    /// The screen serves rows that want at most this many logits.
    pub screened_up_to: usize,
    /// The waves of experts that the streamer had been asked for before the workers started.
    waves: usize,
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Model,
        deal: &'a Deal,
        sequences: &'a dyn Sequences,
        screened_up_to: usize,
    ) -> Self {
        let waves = model.streamer.as_ref().map_or(0, |streamer| streamer.shared.waves());
        Self { model, deal, sequences, screened_up_to, waves }
    }
}

/// The sequences of a pass, whatever owns them.
pub(crate) trait Sequences: Sync {
    fn get(&self, index: usize) -> &Sequence;
}

impl<T: Borrow<Sequence> + Sync> Sequences for &[T] {
    fn get(&self, index: usize) -> &Sequence {
        self[index].borrow()
    }
}

pub(crate) struct Worker<'a, 'job> {
    pass: &'a Pass<'a>,
    model: &'a Model,
    kernels: Kernels,
    team: Team<'a, 'job>,
    /// The shards that this worker computes: its own in a team of all, and more in a smaller one.
    shards: Range<usize>,
    /// Its own shard, for the vectors that all have.
    own: &'a Shard,
    s: &'a mut Scratch,
    supply: Supply<'a>,
}

pub(crate) fn run(
    pass: &Pass<'_>,
    seat: &mut Seat<'_>,
    scratch: &mut Scratch,
    work: impl FnOnce(&mut Worker<'_, '_>),
) {
    let (model, mut stopwatch) = (pass.model, std::mem::take(&mut scratch.stopwatch));
    scratch.rows.clear();
    scratch.rows.extend(pass.deal.rows_of(seat.index()));
    let own = &model.shards[seat.index()];
    let team = Team::new(seat, &mut stopwatch, model.kernels);
    let (place, team_size) = team.place();
    let each = model.shards.len() / team_size;
    let (shards, supply) = (place * each..(place + 1) * each, Supply::new(pass));
    work(&mut Worker {
        pass,
        model,
        kernels: model.kernels,
        team,
        shards,
        own,
        s: scratch,
        supply,
    });
    stopwatch.switch(None);
    scratch.stopwatch = stopwatch;
}

impl<'a> Worker<'a, '_> {
    pub fn forward(&mut self) {
        self.embed();
        self.steps(0..self.model.steps.len());
        self.head();
    }

    /// Takes `residual` through some feed-forward steps, and leaves all of it in this worker's own.
    #[cfg(feature = "gpu")]
    pub fn continue_from(&mut self, residual: &[f32], steps: Range<usize>) {
        let (width, s) = (self.model.spec.width, &mut *self.s);
        let rows =
            s.arrays[Array::Residual].chunks_exact_mut(s.strides.residual).take(s.rows.len());
        rows.zip(residual.chunks_exact(width))
            .for_each(|(own, given)| own[..width].copy_from_slice(given));
        self.steps(steps);
        self.need(Array::Residual);
        self.need(Array::Hidden);
    }

    fn steps(&mut self, steps: Range<usize>) {
        for (index, step) in steps.clone().zip(&self.model.steps[steps]) {
            let is_last_mixer = index == self.model.last_mixer;
            self.await_step(index);
            match step {
                Step::Attention(step) => self.attention(step, is_last_mixer),
                Step::Convolution(step) => self.convolution(step, is_last_mixer),
                Step::Up(step) => self.up(step, self.model.down_after(index)),
                Step::Project(step) => self.project(step),
                Step::Experts(step) => self.experts(step, index),
            }
            self.supply.leave_step(index);
        }
    }

    fn begin(&mut self, phase: Phase) {
        self.team.stopwatch.switch(Some(phase));
    }

    fn need(&mut self, array: Array) {
        self.team.need(&mut self.s.arrays, array);
    }

    /// Offers `columns` of each row of `array` to the team.
    fn post(&mut self, array: Array, columns: Range<usize>, stride: usize) {
        self.team.post(&self.s.arrays, array, columns, (self.s.rows.len(), stride));
    }

    /// This worker's rows of a matrix.
    fn rows_of(&self, matrix: usize) -> Range<usize> {
        self.model.matrix(matrix).rows(self.shards.clone())
    }

    /// The same rows, shard by shard. They are for the current step or expert only.
    fn parts(&self, matrix: usize) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let (unit, stored) =
            (self.supply.unit, self.supply.stored.iter().find(|own| own.item == matrix));
        self.model.shards[self.shards.clone()]
            .iter()
            .map(move |shard| shard.part(matrix).within(unit, stored))
    }

    fn has_other_teams(&self) -> bool {
        self.shards.len() > 1
    }

    fn embed(&mut self) {
        self.begin(Phase::Embed);
        let (width, s) = (self.model.spec.width, &mut *self.s);
        for (row, out) in
            s.rows.iter().zip(s.arrays[Array::Residual].chunks_exact_mut(s.strides.residual))
        {
            let lines = [&mut out[..width], &mut s.lines[0][..width]];
            self.model.embed(row, lines, (&mut s.stored_row, &mut s.multiplier.packer.unpacked[0]));
        }
    }

    /// Encodes the normalized residual for matrices in `layout`, and returns the words written.
    fn encode_input(&mut self, norm: usize, layout: Layout) -> usize {
        self.need(Array::Residual);
        let (width, s) = (self.model.spec.width, &mut *self.s);
        let (words, line) = (self.kernels.encoded_len(layout, width), &mut s.lines[0][..width]);
        let residual = s.arrays[Array::Residual].chunks_exact(s.strides.residual);
        for (x, out) in residual.zip(s.encoded.chunks_exact_mut(words)).take(s.rows.len()) {
            normalize(self.model, self.own.vector(norm), &x[..width], line);
            self.kernels.encode(layout, line, out);
        }
        words * s.rows.len()
    }

    /// Multiplies the normalized residual by this worker's rows of up to three matrices, each into
    /// its third of [`Array::Projected`].
    fn project_input(&mut self, norm: usize, matrices: &[usize]) {
        let (mut encoded_for, mut words, third) = (None, 0, self.s.strides.projection);
        for (index, &matrix) in matrices.iter().enumerate() {
            let layout = self.model.layout(matrix);
            if encoded_for.replace(layout) != Some(layout) {
                words = self.encode_input(norm, layout);
            }
            for part in self.parts(matrix) {
                let out = &mut self.s.arrays[Array::Projected][index * third + part.rows().start..];
                self.s.multiplier.run(
                    part,
                    part.rows(),
                    &self.s.encoded[..words],
                    Output::new(out, 3 * third),
                );
                self.team.upcoming = part.following();
            }
        }
    }

    /// Once the last mixer has stored their state, rows that give no output have no more to do.
    fn keep_output_rows(&mut self) {
        let s = &mut *self.s;
        let kept = s.rows.iter().enumerate().filter(|(_, row)| row.output.is_some());
        for (to, (from, _)) in kept.enumerate().filter(|(to, (from, _))| to != from) {
            for (array, stride) in [
                (Array::Residual, s.strides.residual),
                (Array::Projected, 3 * s.strides.projection),
            ] {
                s.arrays[array].copy_within(from * stride..(from + 1) * stride, to * stride);
            }
        }
        s.rows.retain(|row| row.output.is_some());
    }
}

#[inline]
fn normalize(model: &Model, (weight, bias): (&[f32], &[f32]), x: &[f32], out: &mut [f32]) {
    match model.spec.norm {
        NormKind::Rms => model.kernels.rms_norm(x, weight, model.spec.norm_epsilon, out),
        NormKind::Layer => model.kernels.layer_norm(x, weight, bias, model.spec.norm_epsilon, out),
    }
}

/// `range` in runs of at most `step`.
fn runs(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}
