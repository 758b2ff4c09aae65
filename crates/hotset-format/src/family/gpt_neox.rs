//! GPT-NeoX and Pythia: partial rotary positions, and usually a parallel residual.

use super::Family;
use crate::{
    NormKind, Role,
    binding::{Arrangement, GGUF_FUSED_QKV, QKV, bind},
};

pub(super) const GPT_NEOX: Family = Family {
    model_type: "gpt_neox",
    architecture: Some("gptneox"),
    defaults: r#"{"hidden_act": "gelu", "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.25,
        "use_parallel_residual": true}"#,
    aliases: &[
        ("layer_norm_eps", "rms_norm_eps"),
        ("rotary_pct", "partial_rotary_factor"),
        ("rotary_emb_base", "rope_theta"),
    ],
    prefix: "gpt_neox.",
    names: &[
        bind("embed_in", &[Role::Embedding]),
        bind("layers.{l}.attention.query_key_value", QKV).arranged(Arrangement::ByHead),
        bind("layers.{l}.attention.dense", &[Role::AttentionOut]),
        bind("layers.{l}.mlp.dense_h_to_4h", &[Role::Up]),
        bind("layers.{l}.mlp.dense_4h_to_h", &[Role::Down]),
        bind("final_layer_norm", &[Role::FinalNorm]),
        bind("embed_out", &[Role::Head]),
    ],
    gguf_names: &[GGUF_FUSED_QKV],
    adjust: |config, spec| {
        (spec.norm, spec.gated) = (NormKind::Layer, false);
        spec.parallel_residual = config.flag("use_parallel_residual")?;
        Ok(())
    },
    ..Family::PLAIN
};
