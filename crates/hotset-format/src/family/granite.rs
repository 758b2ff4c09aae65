//! Granite, dense and with experts: Llama with four multipliers.

use super::{Family, common::route};
use crate::{Role, binding::bind};

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    architecture: Some("granite"),
    gguf_interleaves: true,
    adjust: |config, spec| {
        config.refuse_unless("rope.scaling.finetuned", true)?;
        let usual_scale = if config.from_gguf { spec.attention_scale } else { 1.0 };
        spec.attention_scale = config.positive_or("attention_multiplier", usual_scale)?;
        spec.embedding_scale = config.positive_or("embedding_multiplier", 1.0)?;
        spec.residual_scale = config.positive_or("residual_multiplier", 1.0)?;
        spec.logit_divisor = config.positive_or("logits_scaling", 1.0)?;
        route(config, spec, true, |_| true)
    },
    ..Family::PLAIN
};

pub(super) const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    architecture: Some("granitemoe"),
    defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2}"#,
    names: &[
        bind("layers.{l}.block_sparse_moe.router.layer", &[Role::Router]),
        bind("layers.{l}.block_sparse_moe.input_linear", &[Role::ExpertGate, Role::ExpertUp]),
        bind("layers.{l}.block_sparse_moe.output_linear", &[Role::ExpertDown]),
    ],
    ..GRANITE
};
