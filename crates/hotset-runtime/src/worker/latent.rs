//! Attention through a latent. Every worker reads the one KV head, and takes its own query heads
//! from their projection to their results.

use hotset_format::{Attention, Latent, LatentProjections};
use hotset_kernels::Output;

use super::{Array, Worker, attention::Share};
use crate::profile::Phase;

/// The start of the same columns in each row of an array.
#[derive(Clone, Copy)]
struct Columns {
    array: Array,
    first: usize,
    stride: usize,
}

impl Worker<'_, '_> {
    pub(super) fn latent_attention(
        &mut self,
        step: &Attention<usize, usize>,
        matrices: &LatentProjections<usize, usize>,
        is_last_mixer: bool,
    ) {
        let (spec, third) = (&self.model.spec, self.s.strides.projection);
        let sizes = spec.latent.expect("the step was lowered from it");
        self.project_input(step.norm, &[matrices.query, matrices.latent]);
        let squeezed = matrices.query_up.map(|_| (0, matrices.query));
        self.share_projected(squeezed.into_iter().chain([(1, matrices.latent)]));
        self.form_keys(sizes, matrices.latent_norm);
        self.remember(step, None, is_last_mixer);

        self.begin(Phase::Qkv);
        let projected = |first| Columns { array: Array::Projected, first, stride: 3 * third };
        let mut query = matrices.query;
        if let Some((norm, up)) = matrices.query_up {
            self.normalize_first_third(norm);
            self.multiply_columns(up, projected(0), 0);
            query = up;
        }
        let own = self.rows_of(query);
        let heads = own.start / sizes.query_dim()..own.end / sizes.query_dim();

        // The values are in the cache, so their third is free for the finished queries.
        let (from, to) = (|head| head * sizes.query_dim(), |head| 2 * third + head * spec.head_dim);
        for (head, &matrix) in matrices.keys.iter().enumerate() {
            self.multiply_columns(matrix, projected(from(head)), to(head) + sizes.rotary_dim);
        }
        for row in
            self.s.arrays[Array::Projected].chunks_exact_mut(3 * third).take(self.s.rows.len())
        {
            for head in heads.clone() {
                row.copy_within(from(head) + sizes.plain_dim..from(head + 1), to(head));
            }
        }

        self.begin(Phase::Attention);
        self.attend_all(step, &Share::Heads(heads.clone()), 2 * third);

        self.begin(Phase::Project);
        for (head, &matrix) in matrices.values.iter().enumerate() {
            let (first, stride) =
                (head * spec.head_dim + sizes.rotary_dim, spec.heads * spec.head_dim);
            let sums = Columns { array: Array::Mixed, first, stride };
            self.multiply_columns(matrix, sums, head * sizes.value_dim);
        }
        let (own, width) = (
            heads.start * sizes.value_dim..heads.end * sizes.value_dim,
            spec.heads * sizes.value_dim,
        );
        let [results, mixed] = self.s.arrays.pair(Array::Projected, Array::Mixed);
        for row in 0..self.s.rows.len() {
            mixed[row * width..][own.clone()]
                .copy_from_slice(&results[row * 3 * third..][own.clone()]);
        }
        self.post(Array::Mixed, own, width);
    }

    /// Turns each row's projected latent into its key, and the value beside that.
    fn form_keys(&mut self, Latent { rank, rotary_dim, .. }: Latent, norm: usize) {
        let (third, s) = (self.s.strides.projection, &mut *self.s);
        for row in s.arrays[Array::Projected].chunks_exact_mut(3 * third).take(s.rows.len()) {
            let (key, value) = row[third..].split_at_mut(third);
            // Nothing reads these sums, and zeros leave the value's scale to the latent.
            value[..rotary_dim].fill(0.0);
            let latent = &mut value[rotary_dim..][..rank];
            self.kernels.rms_norm(
                &key[..rank],
                self.own.vector(norm).0,
                Latent::NORM_EPSILON,
                latent,
            );
            key.copy_within(rank..rank + rotary_dim, 0);
            key[rotary_dim..][..rank].copy_from_slice(latent);
        }
    }

    fn normalize_first_third(&mut self, norm: usize) {
        let (weights, s) = (self.own.vector(norm).0, &mut *self.s);
        let rows = s.arrays[Array::Projected].chunks_exact_mut(3 * s.strides.projection);
        for row in rows.take(s.rows.len()) {
            let (row, line) = (&mut row[..weights.len()], &mut s.lines[0][..weights.len()]);
            line.copy_from_slice(row);
            self.kernels.rms_norm(line, weights, Latent::NORM_EPSILON, row);
        }
    }

    /// Multiplies `input` by this worker's rows of `matrix`, into [`Array::Projected`] from column
    /// `to` on. A product writes whole tiles, so fill a row from the left.
    fn multiply_columns(&mut self, matrix: usize, input: Columns, to: usize) {
        let (layout, cols) = (self.model.layout(matrix), self.model.matrix(matrix).weight.cols);
        let (words, tokens) = (self.kernels.encoded_len(layout, cols), self.s.rows.len());
        let mut is_encoded = false;
        for part in self.parts(matrix).filter(|part| !part.rows().is_empty()) {
            let s = &mut *self.s;
            let encoded = &mut s.encoded[..tokens * words];
            if !std::mem::replace(&mut is_encoded, true) {
                let rows = s.arrays[input.array][input.first..].chunks(input.stride);
                for (x, out) in rows.zip(encoded.chunks_exact_mut(words)) {
                    self.kernels.encode(layout, &x[..cols], out);
                }
            }
            let out = &mut s.arrays[Array::Projected][to + part.rows().start..];
            s.multiplier.run(
                part,
                part.rows(),
                encoded,
                Output::new(out, 3 * s.strides.projection),
            );
            self.team.upcoming = part.following();
        }
    }
}
