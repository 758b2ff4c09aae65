//! One module for each command: its options, and how it shows its result.

pub mod bench;
pub mod chat;
pub mod check;
pub mod completions;
pub mod export;
pub mod generate;
pub mod hw;
pub mod info;
pub mod score;
pub mod serve;
pub mod tokenize;
pub mod train;
