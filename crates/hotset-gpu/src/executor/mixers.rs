//! Attention and convolution.

use hotset_format::{
    Attention, Convolution, Latent, LatentProjections, Mixer as Kind, Projections,
};

use super::{Area, Executor, Matrix, Vector, products::Stack};
use crate::{
    Weights,
    parameters::{Mixer, NONE, Product, Rows},
    pipelines::Shader,
};

impl Executor {
    pub(super) fn attention(&mut self, step: &Attention<Matrix, Vector>, weights: &Weights) {
        self.encode_residual(step.norm);
        let (head_dim, projected) = (self.spec.head_dim, self.areas.projected);
        let all @ [queries, keys, _] = match &step.projections {
            Projections::Direct(all) => all,
            Projections::Latent(all) => return self.latent_attention(step, all, weights),
        };
        self.multiply_all(all, weights, projected, self.plain());
        let areas =
            [0, queries.rows, queries.rows + keys.rows].map(|column| projected.from(column));
        for ((norm, area), matrix) in step.head_norms.into_iter().flatten().zip(areas).zip(all) {
            let heads = by_head(self.normalized(area, norm), matrix.rows / head_dim, head_dim);
            self.transform(stored(heads, area, head_dim), self.rows);
        }
        self.attend(step, areas, Area { stride: queries.rows as u32, ..self.areas.mixed });
    }

    fn latent_attention(
        &mut self,
        step: &Attention<Matrix, Vector>,
        all: &LatentProjections<Matrix, Vector>,
        weights: &Weights,
    ) {
        let sizes = self.spec.latent.expect("the step was lowered from it");
        let (heads, head_dim, rows) = (self.spec.heads, self.spec.head_dim, self.rows);
        let (projected, [queries, sums]) = (self.areas.projected, self.areas.latent);
        let inner_norm = |this: &Self, area, norm| Rows {
            epsilon: Latent::NORM_EPSILON,
            ..this.normalized(area, norm)
        };

        self.multiply_all(&[all.query, all.latent], weights, projected, self.plain());
        let (compressed, key) = (projected.from(all.query.rows), queries.from(heads * head_dim));
        self.transform(
            stored(self.rows_of(compressed.from(sizes.rank), sizes.rotary_dim), key, 0),
            rows,
        );
        self.transform(
            stored(inner_norm(self, compressed, all.latent_norm), key.from(sizes.rotary_dim), 0),
            rows,
        );

        let mut query_heads = projected;
        if let Some((norm, up)) = all.query_up {
            query_heads = compressed.from(all.latent.rows);
            self.transform(inner_norm(self, projected, norm), rows);
            self.multiply_all(&[up], weights, query_heads, self.plain());
        }
        let turning = self.rows_of(query_heads.from(sizes.plain_dim), sizes.rotary_dim);
        self.transform(stored(by_head(turning, heads, sizes.query_dim()), queries, head_dim), rows);
        self.multiply_heads(
            &all.keys,
            weights,
            (query_heads, sizes.query_dim()),
            (queries.from(sizes.rotary_dim), head_dim),
        );

        self.attend(step, [queries, key, key], sums);
        let mixed = Area { stride: (heads * sizes.value_dim) as u32, ..self.areas.mixed };
        self.multiply_heads(
            &all.values,
            weights,
            (sums.from(sizes.rotary_dim), head_dim),
            (mixed, sizes.value_dim),
        );
    }

    /// Each head has a matrix. Its input and its output each come with the distance between heads.
    fn multiply_heads(
        &mut self,
        matrices: &[Matrix],
        weights: &Weights,
        input: (Area, usize),
        out: (Area, usize),
    ) {
        let (first, count) = (matrices[0], matrices.len());
        self.transform(by_head(self.rows_of(input.0, first.cols), count, input.1), self.rows);
        let bytes = matrices.get(1).map_or(0, |second| second.offset - first.offset);
        let product =
            Product { parts: count as u32, out_part_stride: out.1 as u32, ..self.plain() };
        self.multiply_stacks(
            &[first],
            (weights, Stack { count, bytes, depth: count, rounded: false }),
            out.0,
            product,
        );
    }

    fn attend(&mut self, step: &Attention<Matrix, Vector>, inputs: [Area; 3], out: Area) {
        let (spec, turns) = (&self.spec, self.areas.turns);
        let before: usize = spec.ropes[..step.rope.unwrap_or(0)].iter().map(|rope| rope.dims).sum();
        let mixer = Mixer {
            turns: turns.from(before).start,
            turns_stride: turns.stride,
            turned: step.rope.map_or(0, |rope| spec.ropes[rope].dims as u32),
            group: (spec.heads / spec.kv_heads) as u32,
            reach: step.window.map_or(NONE, |window| window as u32),
            scale: spec.attention_scale,
            ..Mixer::default()
        };
        let (head_dim, groups) = (spec.head_dim, [spec.kv_heads, spec.heads]);
        self.mix(
            |entry| Shader::Attention { head_dim, entry },
            (step.slot, groups),
            (inputs, out),
            mixer,
        );
    }

    pub(super) fn convolution(&mut self, step: &Convolution<Matrix, Vector>, weights: &Weights) {
        let (width, projected) = (self.spec.width, self.areas.projected);
        self.encode_residual(step.norm);
        self.multiply_all(&step.projections, weights, projected, self.plain());
        let attending =
            self.spec.layers.iter().filter(|layer| matches!(layer.mixer, Kind::Attention { .. }));
        let layer = (attending.count() + step.slot, [self.groups(width); 2]);
        let areas = (
            [0, 1, 2].map(|third| projected.from(third * width)),
            Area { stride: width as u32, ..self.areas.mixed },
        );
        let mixer = Mixer {
            reach: step.taps.cols as u32,
            taps: step.taps.values as u32,
            ..Mixer::default()
        };
        self.mix(|entry| Shader::Convolution { entry }, layer, areas, mixer);
    }

    /// Appends to a layer's cache and then reads it, with so many workgroups for a row in each.
    fn mix(
        &mut self,
        shader: impl Fn(&'static str) -> Shader,
        (layer, groups): (usize, [usize; 2]),
        (inputs, out): ([Area; 3], Area),
        mixer: Mixer,
    ) {
        let ((_, cache, page_bytes), [queries, keys, values]) =
            (&self.pool.layers[layer], inputs.map(|area| area.start));
        let mixer = Mixer {
            table: self.areas.table.start,
            page_words: (page_bytes / 4) as u32,
            stride: inputs[0].stride,
            out: out.start,
            out_stride: out.stride,
            queries,
            keys,
            values,
            ..mixer
        };
        for (entry, groups) in ["append", "attend"].into_iter().zip(groups) {
            self.commands.dispatch(
                shader(entry),
                mixer,
                &[&self.common, cache],
                [groups, self.rows, 1],
            );
        }
    }
}

fn by_head(rows: Rows, heads: usize, distance: usize) -> Rows {
    Rows { parts: heads as u32, part_stride: distance as u32, ..rows }
}

/// Has `rows` go to `area` as they are, with `distance` between heads.
fn stored(rows: Rows, area: Area, distance: usize) -> Rows {
    Rows { out: area.start, out_stride: area.stride, out_part_stride: distance as u32, ..rows }
}
