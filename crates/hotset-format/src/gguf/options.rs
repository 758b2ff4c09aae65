//! GGUF's hyperparameters, to and from the config that families read.

use serde_json::{Value, json};

use crate::{
    FeedForward, Latent, Mixer, ModelSpec, NormKind, Result, RopeScaling, Scoring, Tensor,
    checkpoint::Store,
    config::Config,
    error::{invalid, unsupported},
    limits,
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

    // Layers that guess further tokens follow the model's own, and are not run.
    if let Some(extra) = config.optional_count("nextn_predict_layers", limits::LAYERS)? {
        let layers = config.count("num_hidden_layers", limits::LAYERS)?.saturating_sub(extra);
        config.set("num_hidden_layers", layers);
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        store.retain(|name, _| layer_of(name).is_none_or(|layer: usize| layer < layers));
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
            crate::error::within("the number of rope factors", count, limits::HEAD)?;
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
    if let Some(sizes) = spec.latent {
        write_latent(spec, sizes, set);
    }
    (metadata, store)
}

/// The keys of `deepseek2`, some of which replace the usual ones.
fn write_latent(spec: &ModelSpec, sizes: Latent, mut set: impl FnMut(&str, Value)) {
    set("attention.value_length", json!(sizes.rank));
    set("attention.kv_lora_rank", json!(sizes.rank));
    set("attention.q_lora_rank", json!(sizes.query_rank.unwrap_or(0)));
    set("attention.key_length_mla", json!(sizes.query_dim()));
    set("attention.value_length_mla", json!(sizes.value_dim));
    if let RopeScaling::Yarn { factor, .. } = spec.ropes[0].scaling {
        let squared = f64::from(spec.attention_scale) * (sizes.query_dim() as f64).sqrt();
        let slope = (squared.sqrt() - 1.0) / f64::from(factor).ln();
        // What rounding the scale leaves of no slope is far smaller than any real one.
        let slope = if factor > 1.0 && slope.abs() > 1e-6 { slope } else { 0.0 };
        set("rope.scaling.yarn_log_multiplier", json!(slope as f32));
    }

    let is_dense = |layer: &&crate::Layer| matches!(layer.feed_forward, FeedForward::Dense { .. });
    let dense = spec.layers.iter().take_while(is_dense).count();
    set("leading_dense_block_count", json!(dense));
    if let FeedForward::Dense { hidden } = spec.layers[0].feed_forward {
        set("feed_forward_length", json!(hidden));
    }
    match spec.layers[spec.layers.len() - 1].feed_forward {
        // llama.cpp asks for these whether or not there are experts.
        FeedForward::Dense { hidden } => {
            set("expert_feed_forward_length", json!(hidden));
            set("expert_shared_count", json!(0));
        }
        FeedForward::Experts { hidden, routing, shared, .. } => {
            set("expert_shared_count", json!(shared.unwrap_or(0) / hidden));
            set("expert_weights_scale", json!(routing.scale));
            set("expert_weights_norm", json!(routing.renormalize));
            set("expert_gating_func", json!(1 + u32::from(routing.scoring == Scoring::Sigmoid)));
            if let Some(groups) = routing.groups {
                set("expert_group_count", json!(groups.count));
                set("expert_group_used_count", json!(groups.kept));
            }
        }
    }
}
