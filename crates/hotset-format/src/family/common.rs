//! The options that families share, read as Llama and its relatives mean them.

use crate::{
    Activation, FeedForward, Layer, Mixer, ModelSpec, NormKind, Result, Rope, Routing,
    config::Config,
    error::{invalid, unsupported, within},
    limits,
    tensor::fp8,
};

/// Options of `transformers` or of GGUF that change the maths, and that Llama lacks.
const REFUSED: [&str; 15] = [
    "add_cross_attention",
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.rope_pattern",
    "attention.temperature_scale",
    "attn_logit_softcapping",
    "clip_qkv",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_weights_scale",
    "final_logit_softcapping",
    "no_rope_layers",
    "rope.scaling.yarn_log_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
];

pub(super) fn llama_spec(family: &'static str, config: &Config) -> Result<ModelSpec> {
    REFUSED.into_iter().try_for_each(|key| config.refuse(key))?;
    config.refuse_unless("attention.causal", true)?;
    fp8::block_size(config)?;

    let width = config.count("hidden_size", limits::WIDTH)?;
    let heads = config.count("num_attention_heads", limits::HEAD)?;
    let kv_heads = config.optional_count("num_key_value_heads", limits::HEAD)?.unwrap_or(heads);
    let head_dim = config.optional_count("head_dim", limits::HEAD)?.unwrap_or(width / heads);
    if heads % kv_heads != 0 || head_dim == 0 {
        return Err(invalid!(
            "{heads} heads cannot share {kv_heads} KV heads in a width of {width}"
        ));
    }
    within("a head's size", head_dim as u64, limits::HEAD)?;
    within("the width of the queries", (heads * head_dim) as u64, limits::WIDTH)?;
    config.refuse_unless("attention.value_length", head_dim)?;

    let context = config.optional_count("max_position_embeddings", limits::CONTEXT)?;
    let mut context = context.unwrap_or(2048);
    let learned_positions = config.flag("learned_positions")?;
    let mut ropes = Vec::new();
    if !learned_positions {
        ropes.push(Rope::read(&rope_options(config, "full_attention"), head_dim, &mut context)?);
    }

    let hidden = config.optional_count("intermediate_size", limits::WIDTH)?.unwrap_or(4 * width);
    let layer = Layer {
        mixer: Mixer::Attention { window: None, rope: (!learned_positions).then_some(0) },
        feed_forward: FeedForward::Dense { hidden },
    };
    Ok(ModelSpec {
        family,
        vocab: config.count("vocab_size", limits::VOCABULARY)?,
        width,
        context,
        heads,
        kv_heads,
        head_dim,
        latent: None,
        norm: NormKind::Rms,
        norm_epsilon: config.positive_or("rms_norm_eps", 1e-6)?,
        activation: activation(config.text("hidden_act")?.unwrap_or("silu"))?,
        gated: true,
        learned_positions,
        parallel_residual: false,
        post_norms: false,
        head_norms: false,
        tied_head: config.flag("tie_word_embeddings")?,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        attention_scale: inverse_root(head_dim as f32),
        logit_divisor: 1.0,
        ropes,
        layers: vec![layer; config.count("num_hidden_layers", limits::LAYERS)?],
    })
}

pub(super) fn inverse_root(x: f32) -> f32 {
    f64::from(x).powf(-0.5) as f32
}

fn activation(name: &str) -> Result<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        _ => Err(unsupported!("the activation `{name}` is not supported")),
    }
}

/// Lifts the rope's options to the top. `transformers` 4 keeps them there and in `rope_scaling`;
/// version 5 keeps them in `rope_parameters`, by kind of layer where those differ.
pub(super) fn rope_options(config: &Config, layer_type: &str) -> Config {
    let parameters = config.get("rope_parameters");
    let parameters = parameters.map(|all| all.get(layer_type).unwrap_or(all));
    let mut options = config.overlaid(parameters).overlaid(config.get("rope_scaling"));
    let scaling = config.get("rope_scaling").or(parameters);
    if scaling.is_some_and(|scaling| scaling.get("rope_type").is_none()) {
        options.alias("type", "rope_type");
    }
    options
}

/// Each layer's entry in the list `key`, which must be one of `known`.
pub(super) fn layer_types(
    config: &Config,
    key: &str,
    spec: &ModelSpec,
    known: [&str; 2],
) -> Result<Option<Vec<String>>> {
    let Some(types) = config.parse::<Vec<String>>(key)? else { return Ok(None) };
    if let Some(other) = types.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(unsupported!("`{key}` has `{other}`, which is not supported"));
    }
    if types.len() != spec.layers.len() {
        return Err(invalid!("`{key}` lists {} of {} layers", types.len(), spec.layers.len()));
    }
    Ok(Some(types))
}

/// Applies `sliding_window` to the layers that `layer_types` names, or else to those of `slides`.
pub(super) fn slide(
    config: &Config,
    spec: &mut ModelSpec,
    slides: impl Fn(usize) -> bool,
) -> Result<()> {
    let window = config.optional_count("sliding_window", limits::CONTEXT)?;
    match layer_types(config, "layer_types", spec, ["full_attention", "sliding_attention"])? {
        Some(types) => spec.set_windows(|at| window.filter(|_| types[at] == "sliding_attention")),
        None => spec.set_windows(|at| window.filter(|_| slides(at))),
    }
    Ok(())
}

/// Gives experts to the layers of `sparse`, if the config has any.
pub(super) fn route(
    config: &Config,
    spec: &mut ModelSpec,
    renormalize: bool,
    sparse: impl Fn(usize) -> bool,
) -> Result<()> {
    let Some(count) = config.optional_count("num_local_experts", limits::EXPERTS)? else {
        return Ok(());
    };
    within("the number of experts", (count * spec.layers.len()) as u64, limits::TENSORS / 3)?;
    let active = config.count("num_experts_per_tok", count)?;
    let own_width = config.optional_count("moe_intermediate_size", limits::WIDTH)?;
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        if let FeedForward::Dense { hidden } = layer.feed_forward
            && sparse(index)
        {
            let hidden = own_width.unwrap_or(hidden);
            let routing = Routing::greedy(renormalize);
            layer.feed_forward = FeedForward::Experts {
                hidden,
                count,
                active,
                routing,
                biased: false,
                shared: None,
            };
        }
    }
    Ok(())
}
