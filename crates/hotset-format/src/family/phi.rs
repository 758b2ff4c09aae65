//! Phi-3, and the later Phi models that keep its architecture.

use super::{Family, common::slide};
use crate::{
    Role,
    binding::{GGUF_FUSED_QKV, QKV, bind},
};

pub(super) const PHI3: Family = Family {
    model_type: "phi3",
    architecture: Some("phi3"),
    defaults: r#"{"rms_norm_eps": 1e-5}"#,
    names: &[
        bind("layers.{l}.self_attn.qkv_proj", QKV),
        bind("layers.{l}.mlp.gate_up_proj", &[Role::Gate, Role::Up]),
    ],
    gguf_names: &[GGUF_FUSED_QKV, bind("blk.{l}.ffn_up", &[Role::Gate, Role::Up])],
    adjust: |config, spec| slide(config, spec, |_| true),
    ..Family::PLAIN
};
