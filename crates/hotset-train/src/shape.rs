//! The widest model that fits a size.

use hotset_format::{DType, ModelSpec, Precision};

use crate::{Error, Result, vocabulary};

pub(crate) const CONTEXT: usize = 1024;
pub(crate) const EXPORTED: Precision =
    Precision { dtype: Some(DType::Q8_0), head_dtype: Some(DType::Q8_0) };
/// A CPU would take months over more.
const WIDEST: usize = 2048;

/// Four gated convolutions and two attention layers with one KV head, and a tied head.
fn config(width: usize) -> String {
    let head_dim = if width.is_multiple_of(64) { 64 } else { 32 };
    let config = serde_json::json!({
        "model_type": "lfm2", "vocab_size": vocabulary::SIZE, "hidden_size": width,
        "intermediate_size": (width * 7 / 2).next_multiple_of(32), "block_auto_adjust_ff_dim": false,
        "num_hidden_layers": 6, "full_attn_idxs": [2, 4], "conv_L_cache": 4,
        "num_attention_heads": width / head_dim, "num_key_value_heads": 1,
        "max_position_embeddings": CONTEXT, "rope_theta": 10_000.0,
    });
    config.to_string()
}

fn weight_bytes(width: usize) -> Result<usize> {
    let weights = ModelSpec::from_config(&config(width))?.lower().weights();
    Ok(weights
        .iter()
        .map(|weight| weight.rows * EXPORTED.dtype_of(weight, DType::F32).row_bytes(weight.cols))
        .sum())
}

/// The `config.json` of the widest model whose weights take at most `budget` bytes.
pub(crate) fn fitting(budget: usize) -> Result<String> {
    for width in (32..=WIDEST).rev().step_by(32) {
        if weight_bytes(width)? <= budget {
            return Ok(config(width));
        }
    }
    Err(Error::Invalid(format!(
        "no model fits {budget} bytes; the smallest takes {}KiB",
        weight_bytes(32)?.div_ceil(1024)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_mebibytes_hold_a_width_of_128() {
        assert_eq!(fitting(2 << 20).unwrap(), config(128));
        assert!(fitting(1000).unwrap_err().to_string().contains("the smallest takes"));
    }
}
