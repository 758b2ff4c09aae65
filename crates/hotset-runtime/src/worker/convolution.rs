//! The gated short convolution step. A worker owns the same channels throughout.
#![allow(unsafe_code)]

use hotset_format::Convolution;

use super::{Array, Worker};
use crate::profile::Phase;

impl Worker<'_, '_> {
    pub(super) fn convolution(&mut self, step: &Convolution<usize, usize>, is_last_mixer: bool) {
        self.begin(Phase::Convolution);
        self.project_input(step.norm, &step.projections);
        let (channels, third) = (self.rows_of(step.projections[0]), self.s.strides.projection);
        let (pass, width) = (self.pass, self.model.spec.width);

        let s = &mut *self.s;
        for (row, projected) in
            s.rows.iter().zip(s.arrays[Array::Projected].chunks_exact_mut(3 * third))
        {
            let (gates, values) = projected.split_at_mut(2 * third);
            let input = &mut values[channels.clone()];
            self.kernels.multiply(input, &gates[channels.clone()]);
            let cache = &pass.sequences.get(row.sequence).cache;
            // SAFETY: one team has this row, one of its workers these channels, and readers wait.
            unsafe { cache.set_convolution_input(step.slot, row.position, channels.start, input) };
        }
        if self.has_other_teams() {
            self.team.barrier();
        }
        if is_last_mixer {
            self.keep_output_rows();
        }

        let (taps, s) = (self.own.vector(step.taps).0, &mut *self.s);
        let [projected, mixed] = s.arrays.pair(Array::Projected, Array::Mixed);
        for (index, row) in s.rows.iter().enumerate() {
            let cache = &pass.sequences.get(row.sequence).cache;
            let out = &mut mixed[index * width..][channels.clone()];
            out.fill(0.0);
            for (position, tap) in (0..=row.position).rev().zip(taps.rchunks_exact(width)) {
                // SAFETY: this worker wrote these channels, or others did before a barrier.
                let input =
                    unsafe { cache.convolution_input(step.slot, position, channels.clone()) };
                self.kernels.add_product(out, &tap[channels.clone()], input);
            }
            self.kernels.multiply(out, &projected[(3 * index + 1) * third..][channels.clone()]);
        }
        self.post(Array::Mixed, channels, width);
    }
}
