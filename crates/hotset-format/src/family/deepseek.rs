//! DeepSeek V2 and V3: latent attention, shared experts and routing by groups.

use serde_json::Value;

use super::{Family, common::route};
use crate::{
    FeedForward, Groups, Latent, ModelSpec, Result, Role, RopeScaling, Routing, Scoring,
    binding::{Arrangement, Binding, bind},
    config::Config,
    error::{invalid, unsupported, within},
    limits,
};

/// For each head, the rows that expand the latent to its key, and then those for its value.
const fn expansion(name: &'static str) -> Binding {
    bind(name, &[Role::KeyUp, Role::ValueUp]).arranged(Arrangement::FirstTransposed)
}

pub(super) const DEEPSEEK_V2: Family = Family {
    model_type: "deepseek_v2",
    architecture: Some("deepseek2"),
    defaults: r#"{"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 64, "n_shared_experts": 2,
        "moe_intermediate_size": 1407}"#,
    names: &[
        bind("layers.{l}.self_attn.q_a_proj", &[Role::QueryDown]),
        bind("layers.{l}.self_attn.q_a_layernorm", &[Role::QueryDownNorm]),
        bind("layers.{l}.self_attn.q_b_proj", &[Role::QueryUp]),
        bind("layers.{l}.self_attn.kv_a_proj_with_mqa", &[Role::Latent]),
        bind("layers.{l}.self_attn.kv_a_layernorm", &[Role::LatentNorm]),
        expansion("layers.{l}.self_attn.kv_b_proj"),
        bind("layers.{l}.mlp.gate.e_score_correction_bias", &[Role::RouterBias]),
        bind("layers.{l}.mlp.shared_experts.gate_proj", &[Role::SharedGate]),
        bind("layers.{l}.mlp.shared_experts.up_proj", &[Role::SharedUp]),
        bind("layers.{l}.mlp.shared_experts.down_proj", &[Role::SharedDown]),
    ],
    gguf_names: &[
        bind("blk.{l}.attn_q_a", &[Role::QueryDown]),
        bind("blk.{l}.attn_q_a_norm", &[Role::QueryDownNorm]),
        bind("blk.{l}.attn_q_b", &[Role::QueryUp]),
        bind("blk.{l}.attn_kv_a_mqa", &[Role::Latent]),
        bind("blk.{l}.attn_kv_a_norm", &[Role::LatentNorm]),
        bind("blk.{l}.attn_k_b", &[Role::KeyUp]),
        bind("blk.{l}.attn_v_b", &[Role::ValueUp]),
        expansion("blk.{l}.attn_kv_b"),
        bind("blk.{l}.exp_probs_b.bias", &[Role::RouterBias]),
        bind("blk.{l}.ffn_gate_shexp", &[Role::SharedGate]),
        bind("blk.{l}.ffn_up_shexp", &[Role::SharedUp]),
        bind("blk.{l}.ffn_down_shexp", &[Role::SharedDown]),
    ],
    interleaves: |_| Ok(true),
    gguf_interleaves: true,
    prepare,
    adjust: |config, spec| match config.from_gguf {
        true => adjust_from_gguf(config, spec),
        false => adjust_v2(config, spec),
    },
    ..Family::PLAIN
};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    defaults: r#"{"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1,
        "moe_intermediate_size": 2048, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "first_k_dense_replace": 3, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "max_position_embeddings": 4096}"#,
    interleaves: |config| {
        Ok(!config.values.contains_key("rope_interleave") || config.flag("rope_interleave")?)
    },
    adjust: |config, spec| {
        config.refuse_unless("scoring_func", "sigmoid")?;
        config.refuse_unless("topk_method", "noaux_tc")?;
        adjust(config, spec, Scoring::Sigmoid, true)
    },
    ..DEEPSEEK_V2
};

/// GGUF's keys, each with the option that it means.
const GGUF_KEYS: [(&str, &str); 10] = [
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("rotary_dim", "qk_rope_head_dim"),
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("num_local_experts", "n_routed_experts"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
];

fn prepare(config: &mut Config) -> Result<()> {
    if config.from_gguf {
        translate_gguf(config)?;
    }
    config.alias("n_routed_experts", "num_local_experts");
    // So that the rope is read for the part of a head that rotates.
    config.set("head_dim", config.count("qk_rope_head_dim", limits::HEAD)?);
    Ok(())
}

fn translate_gguf(config: &mut Config) -> Result<()> {
    for (key, option) in GGUF_KEYS {
        let value = config.values.remove(key);
        config.set(option, value.unwrap_or(Value::Null));
    }
    // Older files give the sizes of expanded heads under the usual keys.
    config.alias("attention.key_length_mla", "head_dim");
    config.alias("attention.value_length_mla", "attention.value_length");
    config.alias("attention.value_length", "v_head_dim");
    config.values.remove("attention.value_length");
    let rotary_dim = config.count("qk_rope_head_dim", limits::HEAD)?;
    config.set(
        "qk_nope_head_dim",
        config.count("head_dim", limits::HEAD)?.saturating_sub(rotary_dim),
    );

    const SLOPE: &str = "rope.scaling.yarn_log_multiplier";
    let mscale = config.number_or(SLOPE, 0.0)? / 0.1;
    config.values.remove(SLOPE);
    // llama.cpp then scales the scores in a way that no checkpoint does.
    if mscale == 0.0
        && config.text("rope_type")? == Some("yarn")
        && config.number_or("factor", 1.0)? > 1.0
    {
        return Err(unsupported!("in GGUF, YaRN without `mscale_all_dim` is not supported"));
    }
    config.refuse_unless("attention_factor", 1.0)?;
    config.set("mscale", mscale);
    config.set("mscale_all_dim", mscale);
    Ok(())
}

fn adjust_from_gguf(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    let has = |key| config.optional_count(key, limits::EXPERTS).map(|count| count.is_some());
    if has("n_routed_experts")? && !has("n_shared_experts")? {
        return Err(unsupported!("in GGUF, experts without `n_shared_experts` are not supported"));
    }
    match config.parse::<u32>("expert_gating_func")?.unwrap_or(1) {
        0 | 1 => adjust(config, spec, Scoring::Softmax, true),
        2 => {
            spec.family = DEEPSEEK_V3.model_type;
            adjust(config, spec, Scoring::Sigmoid, true)
        }
        _ => config.refuse("expert_gating_func"),
    }
}

fn adjust_v2(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    // `transformers` ignores this, and DeepSeek's own code does not.
    config.refuse("norm_topk_prob")?;
    config.refuse_unless("scoring_func", "softmax")?;
    let grouped = config.text("topk_method")? == Some("group_limited_greedy");
    if !grouped {
        config.refuse_unless("topk_method", "greedy")?;
    }
    adjust(config, spec, Scoring::Softmax, grouped)
}

fn adjust(config: &Config, spec: &mut ModelSpec, scoring: Scoring, grouped: bool) -> Result<()> {
    ["attention_bias", "mlp_bias"].into_iter().try_for_each(|key| config.refuse(key))?;
    config.refuse_unless("moe_layer_freq", 1)?;
    attend_through_latent(config, spec)?;

    let dense: usize = config.parse("first_k_dense_replace")?.unwrap_or(0);
    route(config, spec, config.flag("norm_topk_prob")?, |layer| layer >= dense)?;
    for layer in &mut spec.layers {
        let FeedForward::Experts { hidden, count, active, routing, biased, shared } =
            &mut layer.feed_forward
        else {
            continue;
        };
        let ranked_by = if scoring == Scoring::Sigmoid { 2 } else { 1 };
        *routing = Routing {
            scoring,
            groups: if grouped { groups(config, *count, *active, ranked_by)? } else { None },
            scale: config.positive_or("routed_scaling_factor", 1.0)?,
            ..*routing
        };
        *biased = scoring == Scoring::Sigmoid;
        let width =
            |count| within("the shared experts' width", (count * *hidden) as u64, limits::WIDTH);
        *shared =
            config.optional_count("n_shared_experts", limits::EXPERTS)?.map(width).transpose()?;
    }
    Ok(())
}

fn attend_through_latent(config: &Config, spec: &mut ModelSpec) -> Result<()> {
    let sizes = Latent {
        rank: config.count("kv_lora_rank", limits::HEAD)?,
        query_rank: config.optional_count("q_lora_rank", limits::WIDTH)?,
        plain_dim: config.count("qk_nope_head_dim", limits::HEAD)?,
        rotary_dim: spec.head_dim,
        value_dim: config.count("v_head_dim", limits::HEAD)?,
    };
    if spec.ropes.first().is_none_or(|rope| rope.dims != sizes.rotary_dim) {
        return Err(unsupported!("rotating only a part of `qk_rope_head_dim` is not supported"));
    }
    spec.head_dim = within("a head's size", (sizes.rotary_dim + sizes.rank) as u64, limits::HEAD)?;
    let widest = spec.head_dim.max(sizes.query_dim()).max(sizes.value_dim);
    within("the width of the queries", (spec.heads * widest) as u64, limits::WIDTH)?;
    within("the number of heads", (spec.heads * spec.layers.len()) as u64, limits::TENSORS / 2)?;
    (spec.kv_heads, spec.latent) = (1, Some(sizes));

    let options = super::common::rope_options(config, "full_attention");
    let factor = match spec.ropes[0].scaling {
        RopeScaling::None => 1.0,
        RopeScaling::Linear(factor) | RopeScaling::Yarn { factor, .. } => factor,
        RopeScaling::Divisors(_) => options.positive_or("factor", 1.0)?,
    };
    // In f32, as GGUF keeps it, so that an exported model has the same scale to the bit.
    let slope = (0.1 * options.number_or("mscale_all_dim", 0.0)?) as f32;
    let growth = 1.0 + f64::from(slope) * f64::from(factor.max(1.0)).ln();
    spec.attention_scale = (growth * growth / (sizes.query_dim() as f64).sqrt()) as f32;
    Ok(())
}

fn groups(
    config: &Config,
    experts: usize,
    active: usize,
    ranked_by: usize,
) -> Result<Option<Groups>> {
    let count = config.optional_count("n_group", experts)?.unwrap_or(1);
    let kept = config.optional_count("topk_group", count)?.unwrap_or(count);
    if kept == count {
        return Ok(None);
    }
    let size = experts / count;
    if !experts.is_multiple_of(count) || size < ranked_by || kept * size < active {
        return Err(invalid!(
            "{active} of {experts} experts cannot be chosen from {kept} of {count} equal groups"
        ));
    }
    Ok(Some(Groups { count, kept, ranked_by }))
}
