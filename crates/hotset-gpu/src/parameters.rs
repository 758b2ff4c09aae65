//! What a dispatch is told, declared once for Rust and for WGSL. Places are in words: of the
//! constants for norms, biases and taps, and otherwise of the work buffer.

use bytemuck::{Pod, Zeroable};

/// An absent place.
pub(crate) const NONE: u32 = u32::MAX;

macro_rules! parameters {
    ($($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ident = $default:expr,)* })*) => {
        $(
            $(#[$about])*
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$doc])* pub $field: $ty,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: $default,)* }
                }
            }
        )*

        pub(crate) const DECLARATIONS: &str = concat!($(
            "struct ", stringify!($name), " {", $(stringify!($field), ": ", stringify!($ty), ", ",)* "}\n",
        )*);
    };
}

parameters! {
    Rows {
        source: u32 = 0,
        stride: u32 = 0,
        len: u32 = 0,
        parts: u32 = 1,
        part_stride: u32 = 0,
        /// A list of the rows to take.
        gather: u32 = NONE,
        activation: u32 = NONE,
        /// How far after each value the one lies that multiplies its activation.
        partner: u32 = NONE,
        norm: u32 = NONE,
        norm_bias: u32 = NONE,
        centred: u32 = 0,
        epsilon: f32 = 0.0,
        scale: f32 = 1.0,
        /// Without one, the rows are encoded for a product.
        out: u32 = NONE,
        out_stride: u32 = 0,
        out_part_stride: u32 = 0,
        adds: u32 = 0,
    }

    /// Weights are counted in lines of 64 bytes, from the start of the bound buffer.
    Product {
        line: u32 = 0,
        tile_lines: u32 = 0,
        matrix_lines: u32 = 0,
        buffer_lines: u32 = 0,
        first_tile: u32 = 0,
        rows: u32 = 0,
        cols: u32 = 0,
        tokens: u32 = 0,
        /// Heads, each with a matrix and an input of its own.
        parts: u32 = 1,
        mode: u32 = 0,
        lists: u32 = NONE,
        /// A table of where each expert is.
        slots: u32 = NONE,
        /// How many choices have the same input.
        shared_by: u32 = 1,
        bias: u32 = NONE,
        out: u32 = 0,
        out_stride: u32 = 0,
        out_part_stride: u32 = 0,
        adds: u32 = 0,
        scale: f32 = 1.0,
    }

    Mixer {
        table: u32 = 0,
        page_words: u32 = 0,
        queries: u32 = 0,
        keys: u32 = 0,
        values: u32 = 0,
        stride: u32 = 0,
        /// A cosine and a sine for each of the first `turned / 2` pairs.
        turns: u32 = 0,
        turns_stride: u32 = 0,
        turned: u32 = 0,
        /// Query heads for each KV head.
        group: u32 = 1,
        /// The positions that a row sees.
        reach: u32 = NONE,
        scale: f32 = 1.0,
        taps: u32 = NONE,
        out: u32 = 0,
        out_stride: u32 = 0,
    }

    Routing {
        logits: u32 = 0,
        stride: u32 = 0,
        rows: u32 = 0,
        experts: u32 = 0,
        chosen: u32 = 0,
        sigmoid: u32 = 0,
        bias: u32 = NONE,
        groups: u32 = 1,
        kept_groups: u32 = 1,
        ranked_by: u32 = 1,
        renormalize: u32 = 0,
        epsilon: f32 = hotset_format::Routing::EPSILON,
        scale: f32 = 1.0,
        choices: u32 = 0,
        shares: u32 = 0,
        lists: u32 = 0,
        results: u32 = 0,
        residual: u32 = 0,
        width: u32 = 0,
    }

    Summary {
        logits: u32 = 0,
        vocab: u32 = 0,
        panel: u32 = 0,
        requests: u32 = 0,
        out: u32 = 0,
    }
}
