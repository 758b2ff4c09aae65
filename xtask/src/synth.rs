//! Random weights in the shape of a known model, for timing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotset_format::{Checkpoint, DType, ModelSpec, Precision, export};
use serde_json::json;

/// Width, feed-forward, layers, heads, KV heads and vocabulary. All are Llamas with a tied head.
const SHAPES: [(&str, [usize; 6]); 8] = [
    ("stories15M", [288, 768, 6, 6, 6, 32_000]),
    ("stories42M", [512, 1376, 8, 8, 8, 32_000]),
    ("stories110M", [768, 2048, 12, 12, 12, 32_000]),
    ("SmolLM2-135M", [576, 1536, 30, 9, 3, 49_152]),
    ("SmolLM2-360M", [960, 2560, 32, 15, 5, 49_152]),
    ("narrow-4M", [192, 512, 5, 3, 1, 8_192]),
    ("odd-20M", [448, 1184, 5, 7, 7, 20_011]),
    // Half the layers of a 70B, which is 20 GB in q4_0.
    ("half-70B", [8192, 28_672, 40, 64, 8, 128_256]),
];

#[derive(clap::Args)]
pub struct Args {
    /// stories15M, stories42M, stories110M, SmolLM2-135M, SmolLM2-360M, narrow-4M, odd-20M, half-70B, or a config.json
    shape: String,
    /// The GGUF file to write
    #[arg(short, long)]
    output: PathBuf,
    /// The type of the layers
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// The type of the head [default: the same]
    #[arg(long)]
    head_dtype: Option<DType>,
    #[arg(long, default_value = "0")]
    seed: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let precision =
        Precision { dtype: Some(args.dtype), head_dtype: args.head_dtype.or(Some(args.dtype)) };
    write(&args.shape, args.seed, precision, &args.output)
}

pub fn write(shape: &str, seed: u64, precision: Precision, output: &Path) -> Result<()> {
    let config = match SHAPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(shape)) {
        Some((_, [width, hidden, layers, heads, kv_heads, vocab])) => json!({
            "model_type": "llama", "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocab,
            "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
        })
        .to_string(),
        None => std::fs::read_to_string(shape).with_context(|| format!("`{shape}` is neither a known shape nor a config file"))?,
    };
    let checkpoint = match ModelSpec::from_config(&config)?.lower().parameters() {
        ..1_000_000_000 => Checkpoint::synthetic(&config, seed)?,
        _ => Checkpoint::synthetic_repeating(&config, seed, precision.dtype.unwrap_or(DType::F32))?,
    };
    export(&checkpoint, &checkpoint.synthetic_text(), precision, output)?;
    eprintln!("wrote {}: {} synthetic parameters", output.display(), checkpoint.parameters());
    Ok(())
}
