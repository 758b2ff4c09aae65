//! Llama 2 and 3, Yi, SmolLM, Mistral and Mixtral, which are one architecture in GGUF.

use super::{
    Family,
    common::{route, slide},
};
use crate::{ModelSpec, Result, Role, binding::bind, config::Config};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    architecture: Some("llama"),
    gguf_interleaves: true,
    adjust: |config, spec| if config.from_gguf { like_mixtral(config, spec) } else { Ok(()) },
    ..Family::PLAIN
};

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8}"#,
    adjust: like_mixtral,
    ..LLAMA
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
        "num_local_experts": 8, "num_experts_per_tok": 2}"#,
    names: &[
        bind("layers.{l}.block_sparse_moe.gate", &[Role::Router]),
        bind("layers.{l}.block_sparse_moe.experts.{e}.w1", &[Role::ExpertGate]),
        bind("layers.{l}.block_sparse_moe.experts.{e}.w3", &[Role::ExpertUp]),
        bind("layers.{l}.block_sparse_moe.experts.{e}.w2", &[Role::ExpertDown]),
    ],
    ..MISTRAL
};

fn like_mixtral(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    slide(config, spec, |_| true)?;
    route(config, spec, true, |_| true)
}
