//! GPT-2 and GPT-Neo: learned positions, layer norms and a plain feed-forward.

use super::Family;
use crate::{
    ModelSpec, NormKind, Result, Role,
    binding::{Arrangement::*, GGUF_FUSED_QKV, QKV, bind},
    config::Config,
    error::invalid,
    limits,
};

pub(super) const GPT2: Family = Family {
    model_type: "gpt2",
    architecture: Some("gpt2"),
    defaults: r#"{"learned_positions": true, "tie_word_embeddings": true, "rms_norm_eps": 1e-5,
        "hidden_act": "gelu_new", "max_position_embeddings": 1024}"#,
    aliases: &[
        ("n_embd", "hidden_size"),
        ("n_head", "num_attention_heads"),
        ("n_layer", "num_hidden_layers"),
        ("n_inner", "intermediate_size"),
        ("n_positions", "max_position_embeddings"),
        ("num_heads", "num_attention_heads"),
        ("num_layers", "num_hidden_layers"),
        ("layer_norm_epsilon", "rms_norm_eps"),
        ("activation_function", "hidden_act"),
    ],
    prefix: "transformer.",
    names: &[
        bind("wte", &[Role::Embedding]),
        bind("wpe", &[Role::Positions]),
        bind("h.{l}.ln_1", &[Role::MixerNorm]),
        bind("h.{l}.attn.c_attn", QKV).arranged(Transposed),
        bind("h.{l}.attn.c_proj", &[Role::AttentionOut]).arranged(Transposed),
        bind("h.{l}.ln_2", &[Role::FeedForwardNorm]),
        bind("h.{l}.mlp.c_fc", &[Role::Up]).arranged(Transposed),
        bind("h.{l}.mlp.c_proj", &[Role::Down]).arranged(Transposed),
        bind("ln_f", &[Role::FinalNorm]),
    ],
    gguf_names: &[GGUF_FUSED_QKV],
    adjust: |config, spec| {
        (spec.norm, spec.gated) = (NormKind::Layer, false);
        config.refuse("scale_attn_by_inverse_layer_idx")?;
        config.refuse_unless("scale_attn_weights", true)
    },
    ..Family::PLAIN
};

pub(super) const GPT_NEO: Family = Family {
    model_type: "gpt_neo",
    architecture: None,
    names: &[
        bind("wte", &[Role::Embedding]),
        bind("wpe", &[Role::Positions]),
        bind("h.{l}.ln_1", &[Role::MixerNorm]),
        bind("h.{l}.attn.attention.q_proj", &[Role::Query]),
        bind("h.{l}.attn.attention.k_proj", &[Role::Key]),
        bind("h.{l}.attn.attention.v_proj", &[Role::Value]),
        bind("h.{l}.attn.attention.out_proj", &[Role::AttentionOut]),
        bind("h.{l}.ln_2", &[Role::FeedForwardNorm]),
        bind("h.{l}.mlp.c_fc", &[Role::Up]),
        bind("h.{l}.mlp.c_proj", &[Role::Down]),
        bind("ln_f", &[Role::FinalNorm]),
    ],
    adjust: adjust_neo,
    ..GPT2
};

fn adjust_neo(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    (spec.norm, spec.gated, spec.attention_scale) = (NormKind::Layer, false, 1.0);
    // Patterns of "global" and "local", each with a count of repeats.
    let patterns: Vec<(Vec<String>, usize)> = config.parse("attention_types")?.unwrap_or_default();
    let kinds = patterns.iter().flat_map(|(kinds, repeats)| {
        kinds.iter().cycle().take(kinds.len().saturating_mul(*repeats))
    });
    let local: Vec<bool> = kinds.take(limits::LAYERS + 1).map(|kind| kind == "local").collect();
    if local.len() != spec.layers.len() {
        return Err(invalid!("`attention_types` does not list {} layers", spec.layers.len()));
    }
    let window = config.optional_count("window_size", limits::CONTEXT)?.unwrap_or(256);
    spec.set_windows(|layer| local[layer].then_some(window));
    Ok(())
}
