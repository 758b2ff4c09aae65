//! LFM2: gated short convolutions, with attention in some layers.

use super::{Family, common::layer_types};
use crate::{
    FeedForward, Mixer, ModelSpec, Result, Role,
    binding::{CONVOLUTION_IN, bind},
    config::Config,
    error::within,
    limits,
};

pub(super) const LFM2: Family = Family {
    model_type: "lfm2",
    architecture: Some("lfm2"),
    defaults: r#"{"tie_word_embeddings": true, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "conv_L_cache": 3, "num_key_value_heads": 8, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}"#,
    aliases: &[
        ("norm_eps", "rms_norm_eps"),
        ("block_ff_dim", "intermediate_size"),
        ("tie_embedding", "tie_word_embeddings"),
    ],
    names: &[
        bind("layers.{l}.operator_norm", &[Role::MixerNorm]),
        bind("layers.{l}.self_attn.q_layernorm", &[Role::QueryNorm]),
        bind("layers.{l}.self_attn.k_layernorm", &[Role::KeyNorm]),
        bind("layers.{l}.self_attn.out_proj", &[Role::AttentionOut]),
        bind("layers.{l}.conv.in_proj", &CONVOLUTION_IN),
        bind("layers.{l}.conv.conv", &[Role::ConvolutionTaps]),
        bind("layers.{l}.conv.out_proj", &[Role::ConvolutionOut]),
        bind("layers.{l}.ffn_norm", &[Role::FeedForwardNorm]),
        bind("layers.{l}.feed_forward.w1", &[Role::Gate]),
        bind("layers.{l}.feed_forward.w3", &[Role::Up]),
        bind("layers.{l}.feed_forward.w2", &[Role::Down]),
        bind("embedding_norm", &[Role::FinalNorm]),
    ],
    gguf_names: &[bind("token_embd_norm", &[Role::FinalNorm])],
    adjust,
    ..Family::PLAIN
};

fn adjust(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    config.refuse("conv_bias")?;
    config.refuse("sliding_window")?;
    spec.head_norms = true;

    let mut hidden = config.count("intermediate_size", limits::WIDTH)?;
    if !config.from_gguf && config.flag("block_auto_adjust_ff_dim")? {
        hidden = 2 * hidden / 3;
        if let Some(multiplier) = config.parse::<f64>("block_ffn_dim_multiplier")? {
            let scaled = (multiplier * hidden as f64) as u64;
            hidden = within("the feed-forward's width", scaled, limits::WIDTH)?
                .next_multiple_of(config.count("block_multiple_of", limits::WIDTH)?);
        }
    }

    let taps = config.count("conv_L_cache", limits::HEAD)?;
    let types = layer_types(config, "layer_types", spec, ["full_attention", "conv"])?;
    let attending: Option<Vec<usize>> = config.parse("full_attn_idxs")?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        layer.feed_forward = FeedForward::Dense { hidden: hidden.max(1) };
        let convolves = match &types {
            Some(types) => types[index] == "conv",
            None => attending.as_ref().is_some_and(|attending| !attending.contains(&index)),
        };
        if convolves {
            layer.mixer = Mixer::Convolution { taps };
        }
    }
    Ok(())
}
