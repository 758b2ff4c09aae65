//! Writes the logits after each of a run of token ids to stdout, as little-endian f32.
//!
//! `cargo xtask reference-check` compares these with `transformers`.

use std::{io::Write, path::PathBuf};

use clap::Parser;
use hotset::{DType, Isa, Options};

#[derive(Parser)]
struct Args {
    model: PathBuf,
    tokens: Vec<u32>,
    #[arg(long)]
    dtype: Option<DType>,
    #[arg(long)]
    head_dtype: Option<DType>,
    #[arg(long)]
    isa: Option<Isa>,
}

fn main() -> anyhow::Result<()> {
    let Args { model, tokens, dtype, head_dtype, isa } = Args::parse();
    let model =
        Options::new().dtype(dtype).head_dtype(head_dtype).isa(isa).full_head(true).open(model)?;
    let mut bytes = Vec::new();
    model.sequence()?.feed_with_logits(&tokens, |row| {
        bytes.extend(row.iter().flat_map(|logit| logit.to_le_bytes()))
    })?;
    Ok(std::io::stdout().write_all(&bytes)?)
}
