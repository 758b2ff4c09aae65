//! GGUF's hyperparameters, to and from the config that families read.

use serde_json::{Value, json};

use crate::{
    FeedForward, Mixer, ModelSpec, NormKind, Result, RopeScaling, Tensor,
    checkpoint::Store,
    config::Config,
    error::{invalid, unsupported},
};

/// Keys after the architecture's name, each with the option that it means.
const KEYS: [(&str, &str); 28] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("shortconv.l_cache", "conv_L_cache"),
    ("rope.dimension_count", "rotary_dim"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

const DIVISORS: &str = "rope_freqs.weight";
const SHORT_DIVISORS: &str = "rope_factors_short.weight";
const LONG_DIVISORS: &str = "rope_factors_long.weight";

/// Translates `metadata`, and the tensors that are really options, which it takes out of `store`.
pub(crate) fn read(metadata: &Config, store: &mut Store) -> Result<Config> {
    let architecture = metadata.text("general.architecture")?;
    let architecture = architecture.ok_or_else(|| invalid!("`general.architecture` is missing"))?;
    let mut config = Config { from_gguf: true, ..Config::default() };
    config.set("general.architecture", architecture);
    // A family's default window is for its checkpoints; GGUF states one or has none.
    config.set("sliding_window", Value::Null);
    let prefix = format!("{architecture}.");
    for (key, value) in &metadata.values {
        if let Some(key) = key.strip_prefix(&prefix) {
            let option = KEYS.iter().find(|(own, _)| *own == key).map_or(key, |(_, option)| option);
            config.set(option, value.clone());
        }
    }
    if let Some(embedding) = store.get("token_embd.weight") {
        config.set("vocab_size", embedding.rows());
    }

    // Given for each layer, zero KV heads mark a convolution.
    if let Some(Value::Array(_)) = config.get("num_key_value_heads") {
        let heads: Vec<u64> = config.parse("num_key_value_heads")?.unwrap_or_default();
        let most = heads.iter().copied().max().unwrap_or(0);
        if heads.iter().any(|&own| own != most && (own > 0 || architecture != "lfm2")) {
            return Err(unsupported!(
                "layers with different numbers of KV heads are not supported"
            ));
        }
        let kind = |&own| if own == 0 { "conv" } else { "full_attention" };
        if heads.contains(&0) {
            config.set("layer_types", heads.iter().map(kind).collect::<Value>());
        }
        config.set("num_key_value_heads", most);
    }

    if config.number_or("factor", 0.0)? == 0.0 {
        config.set("factor", Value::Null);
    } else if config.get("rope_type").is_none() {
        config.set("rope_type", "linear");
    }
    config.refuse("rope.scaling.yarn_log_multiplier")?;
    if ![1.0, -1.0].contains(&config.number_or("rope.scaling.yarn_ext_factor", 1.0)?) {
        config.refuse_unless("rope.scaling.yarn_ext_factor", 1.0)?;
    }
    config.alias("rope.scaling.yarn_truncate", "truncate");
    config.alias("rope.scaling.yarn_attn_factor", "attention_factor");
    config.alias("rope.scaling.attn_factor", "attention_factor");
    store.remove(LONG_DIVISORS);
    for (name, kind, key) in
        [(DIVISORS, "divisors", "divisors"), (SHORT_DIVISORS, "longrope", "short_factor")]
    {
        if let Some(divisors) = store.remove(name).filter(|tensor| tensor.rows() == 1) {
            let count = divisors.cols() as u64;
            crate::error::within("the number of rope factors", count, crate::limits::HEAD)?;
            config.set("rope_type", kind);
            config.set(key, divisors.to_values());
        }
    }
    Ok(config)
}

/// The metadata and the option tensors that describe `spec`, as far as GGUF can.
pub(crate) fn write(architecture: &str, spec: &ModelSpec) -> (Config, Store) {
    let (mut metadata, mut store) = (Config::default(), Store::new());
    metadata.set("general.architecture", architecture);
    let mut set = |key: &str, value: Value| metadata.set(&format!("{architecture}.{key}"), value);
    set("vocab_size", json!(spec.vocab));
    set("context_length", json!(spec.context));
    set("embedding_length", json!(spec.width));
    set("block_count", json!(spec.layers.len()));
    set("attention.head_count", json!(spec.heads));
    set("attention.head_count_kv", json!(spec.kv_heads));
    set("attention.key_length", json!(spec.head_dim));
    set("attention.value_length", json!(spec.head_dim));
    match spec.norm {
        NormKind::Rms => set("attention.layer_norm_rms_epsilon", json!(spec.norm_epsilon)),
        NormKind::Layer => set("attention.layer_norm_epsilon", json!(spec.norm_epsilon)),
    }
    if architecture == "gptneox" {
        set("use_parallel_residual", json!(spec.parallel_residual));
    }
    if architecture.starts_with("granite") {
        set("attention.scale", json!(spec.attention_scale));
        set("embedding_scale", json!(spec.embedding_scale));
        set("residual_scale", json!(spec.residual_scale));
        set("logit_scale", json!(spec.logit_divisor));
    }

    for layer in &spec.layers {
        match layer.mixer {
            Mixer::Attention { window: None, .. } => {}
            Mixer::Attention { window, .. } => set("attention.sliding_window", json!(window)),
            Mixer::Convolution { taps } => {
                let attends = |layer: &crate::Layer| matches!(layer.mixer, Mixer::Attention { .. });
                let heads = spec.layers.iter().map(|l| if attends(l) { spec.kv_heads } else { 0 });
                set("attention.head_count_kv", heads.collect());
                set("shortconv.l_cache", json!(taps));
            }
        }
        match layer.feed_forward {
            FeedForward::Dense { hidden } => set("feed_forward_length", json!(hidden)),
            FeedForward::Experts { hidden, count, active, .. } => {
                set("feed_forward_length", json!(hidden));
                set("expert_feed_forward_length", json!(hidden));
                set("expert_count", json!(count));
                set("expert_used_count", json!(active));
            }
        }
    }

    if let Some(local) = spec.ropes.get(1) {
        let is_global = |l: &crate::Layer| matches!(l.mixer, Mixer::Attention { window: None, .. });
        let period = spec.layers.iter().position(is_global).unwrap_or(spec.layers.len()) + 1;
        set("attention.sliding_window_pattern", json!(period));
        set("rope.freq_base_swa", json!(local.base));
    }
    if let Some(rope) = spec.ropes.first() {
        set("rope.dimension_count", json!(rope.dims));
        set("rope.freq_base", json!(rope.base));
        match &rope.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear(factor) => {
                set("rope.scaling.type", json!("linear"));
                set("rope.scaling.factor", json!(factor));
            }
            RopeScaling::Yarn { factor, original_context, turns } => {
                set("rope.scaling.type", json!("yarn"));
                set("rope.scaling.factor", json!(factor));
                set("rope.scaling.original_context_length", json!(original_context));
                set("rope.scaling.yarn_beta_fast", json!(turns[0]));
                set("rope.scaling.yarn_beta_slow", json!(turns[1]));
            }
            RopeScaling::Divisors(divisors) => {
                let names = if architecture == "phi3" {
                    set("rope.scaling.attn_factor", json!(rope.magnitude));
                    &[SHORT_DIVISORS, LONG_DIVISORS][..]
                } else {
                    &[DIVISORS]
                };
                let tensor = Tensor::from_values(divisors.len(), divisors);
                store.extend(names.iter().map(|name| (name.to_string(), tensor.clone())));
            }
        }
    }
    (metadata, store)
}
