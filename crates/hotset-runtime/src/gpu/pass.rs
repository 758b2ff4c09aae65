//! One pass on a GPU: each step where its weights are, or with them brought there.
#![allow(unsafe_code)]

use std::{borrow::BorrowMut, ops::Range, sync::atomic::Ordering};

use hotset_format::{Experts, Step};
use hotset_gpu::{Matrix, Row, Vector};
use hotset_plan::is_feed_forward;

use super::{Device, vram};
use crate::{
    Engine, Result, Sequence,
    model::Model,
    stream::Shared,
    worker::{self, Pass},
};

impl Engine {
    /// Computes the rows that have been dealt.
    pub(crate) fn run_on_gpu<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        device: &mut Device,
        sequences: &mut [F],
    ) -> Result<()> {
        for sequence in sequences.iter_mut().map(F::borrow_mut) {
            let end = sequence.computed() + sequence.request.count;
            device.executor.reserve(&mut sequence.cache.pages, end)?;
        }
        let outcome = self.record_on(device, sequences);
        let streamer = &self.model.streamer.as_ref().expect("a GPU has one").shared;
        if outcome.is_err() || streamer.has_failed() {
            // The streamer is in mid-pass, or has handed over what it could not read.
            streamer.abandon();
            device.slots.resize(0, |_| ());
            device.slots.resize(vram(&self.model.plan).slots, |_| ());
        }
        outcome
    }

    fn record_on<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        device: &mut Device,
        sequences: &[F],
    ) -> Result<()> {
        device.begin(&self.model, &self.deal.rows, sequences)?;
        let may_use_cpu =
            sequences.iter().map(F::borrow).any(|own| own.request.count > 0 && own.is_decoding());
        let mut next = 0;
        while next < device.steps.len() {
            let is_for_cpu = |step: &usize| {
                may_use_cpu && !self.plan().holds(*step) && is_feed_forward(&device.steps[*step])
            };
            let for_cpu = (next..device.steps.len()).take_while(is_for_cpu).count();
            match for_cpu {
                0 => device.step(&self.model, next)?,
                _ => self.run_on_cpu(device, next..next + for_cpu, sequences)?,
            }
            next += for_cpu.max(1);
        }
        device.outputs(&self.model, &self.deal.rows, &sequences, &mut self.scratch[0].results)
    }

    fn run_on_cpu<F: BorrowMut<Sequence> + Sync>(
        &mut self,
        device: &mut Device,
        steps: Range<usize>,
        sequences: &[F],
    ) -> Result<()> {
        device.executor.residual(&mut device.residual)?;
        let pass = Pass::new(&self.model, &self.deal, &sequences, 0);
        let (residual, workers) = (&device.residual[..], self.scratch.len());
        self.pool.lock().run(&mut self.scratch, workers, |seat, scratch| {
            worker::run(&pass, seat, scratch, |worker| {
                worker.continue_from(residual, steps.clone())
            })
        });
        let width = self.model.spec.width;
        for (row, out) in
            device.residual.chunks_exact_mut(width).enumerate().take(self.deal.rows.len())
        {
            out.copy_from_slice(&self.scratch[0].residual(row)[..width]);
        }
        Ok(device.executor.set_residual(&device.residual)?)
    }
}

impl Device {
    fn begin<F: BorrowMut<Sequence>>(
        &mut self,
        model: &Model,
        rows: &[crate::pass::Row],
        sequences: &[F],
    ) -> Result<()> {
        let (mut line, mut scratch, mut turns) =
            (vec![0.0; model.spec.width], <(_, _)>::default(), Vec::new());
        for (row, out) in rows.iter().zip(self.residual.chunks_exact_mut(model.spec.width)) {
            model.embed(row, [out, &mut line], (&mut scratch.0, &mut scratch.1));
            for (table, rope) in model.ropes.iter().zip(&model.spec.ropes) {
                let (cosines, sines) = table.at(row.position);
                turns.extend(
                    (0..rope.dims).map(|at| if at % 2 == 0 { cosines[at] } else { sines[at] }),
                );
            }
        }
        self.slots.age(rows.len());
        let rows = rows.iter().map(|row| Row {
            position: row.position,
            pages: &sequences[row.sequence].borrow().cache.pages,
        });
        self.executor.begin(rows, &turns)?;
        Ok(self.executor.set_residual(&self.residual)?)
    }

    fn step(&mut self, model: &Model, index: usize) -> Result<()> {
        let streamer = &*model.streamer.as_ref().expect("a GPU has one").shared;
        streamer.step.store(index, Ordering::Relaxed);
        let (step, home) = (&self.steps[index], self.homes.held[index].as_ref());
        if let (Step::Experts(experts), Some(router)) = (step, &self.routers[index]) {
            self.executor.step(step, router);
            let bytes = streamer.catalog.bytes(streamer.catalog.expert(index, 0));
            match home {
                Some(home) => self.executor.apply_experts(
                    experts,
                    (home, experts.experts.len(), bytes),
                    None,
                )?,
                None => Waves {
                    device: (&mut self.executor, &mut self.slots, &self.homes.slots),
                    model,
                    streamer,
                    index,
                }
                .run(experts)?,
            }
            self.executor.add_experts(experts);
        } else if let Some(home) = home {
            self.executor.step(step, home);
        } else {
            let bay = &self.homes.bays[self.next_bay];
            self.next_bay = 1 - self.next_bay;
            // SAFETY: the tiles are copied before the step is left.
            let (tiles, must_leave, _) = unsafe { streamer.step(index) };
            self.executor.upload(bay, 0, tiles)?;
            // It stands in for every worker.
            model.shards.iter().filter(|_| must_leave).for_each(|_| streamer.leave(index));
            self.executor.step(step, bay);
        }
        Ok(())
    }
}

/// A step whose experts go through the GPU's slots. Only those that were chosen move.
struct Waves<'a> {
    device: (&'a mut hotset_gpu::Executor, &'a mut crate::stream::Slots, &'a hotset_gpu::Weights),
    model: &'a Model,
    streamer: &'a Shared,
    index: usize,
}

impl Waves<'_> {
    fn run(self, step: &Experts<Matrix, Vector>) -> Result<()> {
        let (Self { device: (executor, slots, weights), model, streamer, index }, mut uses) =
            (self, Vec::new());
        let (count, bytes) = (vram(&model.plan).slots, vram(&model.plan).slot_bytes as usize);
        executor.count_choices(step, &mut uses)?;
        let first = streamer.catalog.expert(index, 0);
        let chosen: Vec<_> = (first..).zip(uses).filter(|own| own.1 > 0).collect();

        for wave in chosen.chunks(slots.wave_len()) {
            slots.next_wave();
            let missing: Vec<_> =
                wave.iter().copied().filter(|&(unit, uses)| !slots.touch(unit, uses)).collect();
            for part in missing.chunks(streamer.wave_len()) {
                streamer.ask(streamer.waves() + 1, part.iter().copied(), std::iter::empty());
                for &(unit, _) in part {
                    let (slot, _) =
                        slots.claim(unit, |_| false).expect("a wave is a third of the slots");
                    // SAFETY: the tiles are copied before another wave is asked for.
                    let ((), tiles) = unsafe { streamer.any([((), unit)].into_iter()) };
                    executor.upload(weights, slot * bytes, tiles)?;
                }
            }
            let mut table = vec![None; step.experts.len()];
            wave.iter().for_each(|&(unit, _)| table[unit - first] = slots.slot_of(unit));
            executor.apply_experts(step, (weights, count, bytes), Some(&table))?;
        }
        Ok(())
    }
}
