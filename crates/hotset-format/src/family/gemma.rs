//! Gemma 3's text models.

use super::{
    Family,
    common::{inverse_root, slide},
};
use crate::{Mixer, ModelSpec, Result, Role, Rope, binding::bind, config::Config, limits};

pub(super) const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    architecture: Some("gemma3"),
    defaults: r#"{"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4}"#,
    aliases: &[
        ("hidden_activation", "hidden_act"),
        ("_sliding_window_pattern", "sliding_window_pattern"),
    ],
    names: &[
        bind("layers.{l}.post_attention_layernorm", &[Role::MixerPostNorm]),
        bind("layers.{l}.pre_feedforward_layernorm", &[Role::FeedForwardNorm]),
        bind("layers.{l}.post_feedforward_layernorm", &[Role::FeedForwardPostNorm]),
    ],
    norm_offset: 1.0,
    adjust,
    ..Family::PLAIN
};

fn adjust(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    (spec.head_norms, spec.post_norms) = (true, true);
    spec.embedding_scale = (spec.width as f32).sqrt();
    // GGUF does not store the scalar. Only the 27B model, of 62 layers, departs from a head's size.
    spec.attention_scale = inverse_root(match (config.from_gguf, spec.layers.len()) {
        (true, 62) => (spec.width / spec.heads) as f32,
        (true, _) => spec.head_dim as f32,
        (false, _) => config.positive_or("query_pre_attn_scalar", 256.0)?,
    });

    let period = config.optional_count("sliding_window_pattern", limits::LAYERS)?.unwrap_or(6);
    slide(config, spec, |layer| (layer + 1) % period != 0)?;

    // Sliding layers have a rope of their own, which `rope_scaling` does not touch.
    let mut local = Config::default();
    local.set("rope_theta", config.positive_or("rope_local_base_freq", 1e4)?);
    let own = config.get("rope_parameters").and_then(|all| all.get("sliding_attention"));
    spec.ropes.push(Rope::read(&local.overlaid(own), spec.head_dim, &mut spec.context)?);
    for layer in &mut spec.layers {
        if let Mixer::Attention { window: Some(_), rope } = &mut layer.mixer {
            *rope = Some(1);
        }
    }
    Ok(())
}
