//! The two dispatches that most steps are made of: preparing rows, and multiplying them.

use hotset_format::{Activation, NormKind};
use hotset_kernels::{BLOCK, CACHE_LINE, TILE_ROWS};

use super::{Area, Executor, Matrix, Vector};
use crate::{
    Weights,
    parameters::{NONE, Product, Rows},
    pipelines::Shader,
};

/// Tokens that share one reading of a tile.
const TOKENS: usize = 8;
/// What every adapter allows in one dimension of a dispatch.
const MOST_GROUPS: usize = 65535;

pub(super) fn place(constant: Option<usize>) -> u32 {
    constant.map_or(NONE, |start| start as u32)
}

/// Matrices of one shape, each `bytes` after the last.
#[derive(Clone, Copy)]
pub(super) struct Stack {
    pub count: usize,
    pub bytes: usize,
    /// The workgroups in the third dimension.
    pub depth: usize,
    /// Whether the inputs may be rounded to 8 bits.
    pub rounded: bool,
}

impl Stack {
    pub const ONE: Self = Self { count: 1, bytes: 0, depth: 1, rounded: true };
}

impl Matrix {
    fn bytes(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS) * self.tile_bytes
    }

    /// Both as one matrix, where `next` carries on from this.
    fn joined(&self, next: &Self) -> Option<Self> {
        let follows =
            self.rows.is_multiple_of(TILE_ROWS) && next.offset == self.offset + self.bytes();
        let is_alike =
            next.dtype == self.dtype && next.bias == self.bias.map(|bias| bias + self.rows);
        (follows && is_alike).then_some(Self { rows: self.rows + next.rows, ..*self })
    }
}

impl Executor {
    pub(super) fn rows_of(&self, area: Area, len: usize) -> Rows {
        Rows { source: area.start, stride: area.stride, len: len as u32, ..Rows::default() }
    }

    pub(super) fn normalized(&self, area: Area, norm: Vector) -> Rows {
        Rows {
            norm: norm.values as u32,
            norm_bias: place(norm.bias),
            centred: u32::from(self.spec.norm == NormKind::Layer),
            epsilon: self.spec.norm_epsilon,
            ..self.rows_of(area, norm.cols)
        }
    }

    /// `area` has `len` products of any gate, and then as many of the up matrix.
    pub(super) fn activated(&self, area: Area, len: usize) -> Rows {
        let activation = match self.spec.activation {
            Activation::Silu => 0,
            Activation::Gelu => 1,
            Activation::GeluTanh => 2,
            Activation::Relu => 3,
        };
        Rows {
            activation,
            partner: place(self.spec.gated.then_some(len)),
            ..self.rows_of(area, len)
        }
    }

    pub(super) fn transform(&mut self, rows: Rows, count: usize) {
        let groups = self.groups((rows.len as usize).div_ceil(BLOCK));
        self.commands.dispatch(
            Shader::Rows,
            rows,
            &[&self.common],
            [groups, rows.parts as usize, count],
        );
    }

    pub(super) fn encode_residual(&mut self, norm: Vector) {
        self.transform(self.normalized(self.areas.residual, norm), self.rows);
    }

    /// The workgroups that have a thread for each of `count`.
    pub(super) fn groups(&self, count: usize) -> usize {
        count.div_ceil(self.commands.gpu.tuning.threads as usize)
    }

    /// A product with every row of the pass.
    pub(super) fn plain(&self) -> Product {
        Product { tokens: self.rows as u32, ..Product::default() }
    }

    /// Multiplies the encoded rows by each of `matrices`, and puts the results side by side.
    pub(super) fn multiply_all(
        &mut self,
        matrices: &[Matrix],
        weights: &Weights,
        out: Area,
        product: Product,
    ) {
        self.multiply_stacks(matrices, (weights, Stack::ONE), out, product);
    }

    pub(super) fn multiply_stacks(
        &mut self,
        matrices: &[Matrix],
        weights: (&Weights, Stack),
        mut out: Area,
        product: Product,
    ) {
        let mut matrices = matrices.iter().peekable();
        while let Some(mut matrix) = matrices.next().copied() {
            while let Some(both) = matrices.peek().and_then(|next| matrix.joined(next)) {
                (matrix, _) = (both, matrices.next());
            }
            self.multiply(
                matrix,
                weights,
                Product { out: out.start, out_stride: out.stride, ..product },
            );
            out = out.from(matrix.rows);
        }
    }

    fn multiply(&mut self, matrix: Matrix, (weights, stack): (&Weights, Stack), product: Product) {
        let lines = |bytes: usize| (bytes / CACHE_LINE) as u32;
        let tokens = if product.tokens > 2 { TOKENS } else { 1 };
        let shader =
            Shader::Product { dtype: matrix.dtype, tokens: tokens as u32, rounded: stack.rounded };
        let last =
            matrix.offset + (stack.count - 1) * stack.bytes + matrix.bytes() - matrix.tile_bytes;
        for buffer in matrix.offset / weights.share..=last / weights.share {
            // Which of a stack's tiles lie in this buffer is for the shader to find.
            let tile_at =
                |byte: usize| byte.saturating_sub(matrix.offset).div_ceil(matrix.tile_bytes);
            let (start, all) = (buffer * weights.share, matrix.rows.div_ceil(TILE_ROWS));
            let tiles = if stack.count == 1 {
                tile_at(start)..tile_at(start + weights.share).min(all)
            } else {
                0..all
            };
            for first_tile in tiles.clone().step_by(MOST_GROUPS) {
                let product = Product {
                    line: lines(matrix.offset).wrapping_sub(lines(start)),
                    tile_lines: lines(matrix.tile_bytes),
                    matrix_lines: lines(stack.bytes),
                    buffer_lines: lines(weights.share),
                    first_tile: first_tile as u32,
                    rows: matrix.rows as u32,
                    cols: matrix.cols as u32,
                    bias: place(matrix.bias),
                    ..product
                };
                let grid = [
                    (tiles.end - first_tile).min(MOST_GROUPS),
                    (product.tokens as usize).div_ceil(tokens),
                    stack.depth,
                ];
                self.commands.dispatch(
                    shader,
                    product,
                    &[&self.common, &weights.buffers[buffer].1],
                    grid,
                );
            }
        }
    }
}
