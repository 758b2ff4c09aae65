//! Model files are untrusted. Each limit lies well above any real model, and is checked before
//! the memory is taken.

/// Bytes in a GGUF header, a safetensors header, or a JSON file.
pub const HEADER_BYTES: usize = 100 << 20;
/// Values in a GGUF's metadata, counting each element of an array.
pub const METADATA_VALUES: usize = 4 << 20;
/// Tensors in a model.
pub const TENSORS: usize = 1 << 18;
/// Files that a model is split into.
pub const FILES: usize = 1 << 10;
/// Layers in a model.
pub const LAYERS: usize = 1 << 10;
/// Experts in a layer.
pub const EXPERTS: usize = 1 << 12;
/// Any width of a layer.
pub const WIDTH: usize = 1 << 18;
/// Attention heads, elements in a head, and taps in a convolution.
pub const HEAD: usize = 1 << 12;
/// Tokens in a vocabulary.
pub const VOCABULARY: usize = 1 << 21;
/// Bytes in a SentencePiece token, each of whose splits is a possible merge.
pub const PIECE_BYTES: usize = 512;
/// Positions in a context.
pub const CONTEXT: usize = 1 << 24;
