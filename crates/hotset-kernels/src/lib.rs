//! The arithmetic of hotset, written once over a 16-lane vector and compiled per instruction set.
//!
//! Weights are packed into tiles of 16 rows, one row to a lane, so a product needs no horizontal
//! sum and one tile serves one token or many. On one instruction set, each output has a single
//! order of summation: it does not depend on which other rows or tokens share the call. Only a
//! [`Sketch`], which gives bounds, is free of that.
//!
//! No kernel allocates, starts a thread or does I/O. Slices of the wrong size are a caller's bug,
//! and panic.
//!
//! ```
//! use hotset_kernels::{Kernels, Layout, Output, Rows, TILE_ROWS, Tiles};
//!
//! let kernels = Kernels::best();
//! let (layout, cols) = (Layout::F32, 3);
//! let mut tile = vec![0; layout.tile_bytes(cols)];
//! let weights = [1.0f32, 2.0, 3.0];
//! kernels.pack(layout, cols, Rows::Floats(&[bytemuck::cast_slice(&weights)]), &mut tile);
//!
//! let mut input = vec![0; kernels.encoded_len(layout, cols)];
//! kernels.encode(layout, &[1.0, 10.0, 100.0], &mut input);
//! let mut products = [0.0; TILE_ROWS];
//! kernels.matmul(Tiles::new(layout, cols, &tile), &input, Output::new(&mut products, TILE_ROWS));
//! assert_eq!(products[0], 321.0);
//! ```

#[macro_use]
mod isa;

mod attention;
mod elementwise;
mod encode;
mod layout;
mod matmul;
mod memory;
mod pack;
mod reduce;
mod simd;
mod sketch;

pub use attention::{Attended, AttentionRoom, KV_PAGE, KV_TILE, KvLayout};
pub use elementwise::Activation;
pub use isa::{Isa, IsaError, Kernels};
pub use layout::{BLOCK, Blocks, Layout, Levels, Scaling, TILE_ROWS, Tiles};
pub use matmul::Output;
pub use memory::{CACHE_LINE, flush, prefetch};
pub use pack::{Codes, Rows};
pub use sketch::{Column, Sketch};
