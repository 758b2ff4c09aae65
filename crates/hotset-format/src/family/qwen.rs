//! Qwen2, Qwen2.5, Qwen3 and Qwen3-MoE.

use super::{
    Family,
    common::{route, slide},
};
use crate::{ModelSpec, Result, config::Config, limits};

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: Some("qwen2"),
    defaults: r#"{"sliding_window": 4096, "max_window_layers": 28}"#,
    adjust: slide_upper_layers,
    ..Family::PLAIN
};

pub(super) const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: Some("qwen3"),
    defaults: r#"{"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128}"#,
    adjust: |config, spec| {
        spec.head_norms = true;
        slide_upper_layers(config, spec)
    },
    ..Family::PLAIN
};

pub(super) const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    architecture: Some("qwen3moe"),
    defaults: r#"{"sliding_window": 4096, "num_local_experts": 128, "num_experts_per_tok": 8}"#,
    aliases: &[("num_experts", "num_local_experts")],
    adjust: |config, spec| {
        spec.head_norms = true;
        if config.flag("use_sliding_window")? {
            slide(config, spec, |_| true)?;
        }
        let dense: Vec<usize> = config.parse("mlp_only_layers")?.unwrap_or_default();
        let step = config.optional_count("decoder_sparse_step", limits::LAYERS)?.unwrap_or(1);
        let renormalize = config.from_gguf || config.flag("norm_topk_prob")?;
        route(config, spec, renormalize, |layer| (layer + 1) % step == 0 && !dense.contains(&layer))
    },
    ..Family::PLAIN
};

fn slide_upper_layers(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    if config.flag("use_sliding_window")? {
        let first = config.parse("max_window_layers")?.unwrap_or(0);
        slide(config, spec, |layer| layer >= first)?;
    }
    Ok(())
}
