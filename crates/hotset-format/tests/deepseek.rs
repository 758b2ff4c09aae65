//! Latent attention and grouped experts, from configs and from both forms of GGUF.

use std::fs;

use hotset_format::{
    Checkpoint, DType, FeedForward, Groups, ModelSpec, Precision, Reader, Role, Source, Tensor,
    Weight, export,
};
use serde_json::{Value, json};
use tempfile::TempDir;

fn with(mut config: Value, extra: Value) -> Value {
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    config
}

fn yarn(mscale: f64) -> Value {
    json!({"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": mscale,
        "mscale_all_dim": mscale, "original_max_position_embeddings": 4096})
}

fn v2_lite() -> Value {
    json!({"model_type": "deepseek_v2", "vocab_size": 102400, "hidden_size": 2048,
        "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_hidden_layers": 27,
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": null,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_routed_experts": 64,
        "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1,
        "topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": false,
        "routed_scaling_factor": 1.0, "attention_bias": false, "max_position_embeddings": 163840,
        "rope_theta": 10000, "rope_scaling": yarn(0.707), "torch_dtype": "float16",
        "auto_map": {"AutoModel": "modeling_deepseek.DeepseekV2Model"}})
}

fn v3() -> Value {
    let changes = json!({"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168,
        "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 61,
        "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1, "rope_scaling": yarn(1.0),
        "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3",
            "quant_method": "fp8", "weight_block_size": [128, 128]}});
    with(v2_lite(), changes)
}

fn tiny(config: Value, extra: Value) -> Checkpoint {
    let sizes = json!({"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64,
        "moe_intermediate_size": 32, "num_hidden_layers": 2, "first_k_dense_replace": 1,
        "num_attention_heads": 3, "num_key_value_heads": 3, "kv_lora_rank": 64,
        "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 20, "n_routed_experts": 16});
    Checkpoint::synthetic(&with(with(config, sizes), extra).to_string(), 1).unwrap()
}

#[test]
fn a_config_alone_outlines_its_model() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("config.json");
    let outline = |path| Source::open(path).unwrap().outline().unwrap();
    for (config, dtype, parameters, scale) in [
        (v2_lite(), DType::F16, 15_706_484_224, 0.114_721_39),
        (v3(), DType::BF16, 671_026_419_200, 0.135_233_78),
    ] {
        fs::write(&path, config.to_string()).unwrap();
        let (spec, found) = outline(folder.path()).unwrap();
        assert_eq!((found, spec.lower().parameters()), (dtype, parameters));
        assert_eq!((spec.kv_heads, spec.head_dim, spec.ropes[0].magnitude), (1, 576, 1.0));
        assert!((spec.attention_scale - scale).abs() < 1e-7, "{}", spec.attention_scale);
        assert_eq!(outline(&path), Some((spec, dtype)));
    }
    let layers = outline(&path).unwrap().0.layers;
    let FeedForward::Experts { routing, .. } = layers[3].feed_forward else { panic!() };
    assert_eq!(routing.groups, Some(Groups { count: 8, kept: 4, ranked_by: 2 }));

    let error = Source::open(&path).unwrap().checkpoint().unwrap_err().to_string();
    assert!(error.contains("name its folder"), "{error}");
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    assert_eq!(outline(folder.path()), None);
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (config, extra, named) in [
        (v2_lite(), json!({"norm_topk_prob": true}), "norm_topk_prob"),
        (v2_lite(), json!({"scoring_func": "sigmoid"}), "scoring_func"),
        (v2_lite(), json!({"topk_method": "noaux_tc"}), "topk_method"),
        (v2_lite(), json!({"moe_layer_freq": 2}), "moe_layer_freq"),
        (v3(), json!({"attention_bias": true}), "attention_bias"),
        (v3(), json!({"partial_rotary_factor": 0.5}), "qk_rope_head_dim"),
        (v3(), json!({"n_group": 7}), "7 equal groups"),
        (v3(), json!({"n_group": 256, "topk_group": 9}), "256 equal groups"),
        (v3(), json!({"n_group": 64, "topk_group": 1}), "8 of 256 experts"),
        (v3(), json!({"topk_group": 9}), "topk_group"),
    ] {
        let error = ModelSpec::from_config(&with(config, extra).to_string()).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

fn through_gguf(model: &Checkpoint, dtype: DType) -> hotset_format::Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    let (path, precision) =
        (folder.path().join("a.gguf"), Precision { dtype: Some(dtype), head_dtype: None });
    export(model, &model.synthetic_text(), precision, &path)?;
    let read = Source::from_bytes(fs::read(path).unwrap())?.checkpoint()?;
    assert_eq!(read.spec(), model.spec());
    for weight in model.program().weights() {
        let expected = model.tensor(&weight).to_dtype(model.gguf_dtype(&weight, precision));
        assert!(read.tensor(&weight).to_values() == expected.to_values(), "{weight:?}");
    }
    Ok(read)
}

#[test]
fn an_export_reads_back_the_same() {
    let grouped = json!({"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2});
    for model in [
        tiny(v2_lite(), json!({})),
        tiny(v2_lite(), grouped),
        tiny(v2_lite(), json!({"first_k_dense_replace": 2, "rope_scaling": null})),
        tiny(v3(), json!({"q_lora_rank": 40, "first_k_dense_replace": 0})),
    ] {
        through_gguf(&model, DType::F32).unwrap();
        through_gguf(&model, DType::Q4_0).unwrap();
    }
    for (extra, named) in [
        (json!({"n_shared_experts": 0}), "n_shared_experts"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4}}), "mscale_all_dim"),
        (json!({"rope_scaling": with(yarn(1.0), json!({"mscale": 2}))}), "magnitude"),
    ] {
        let error = through_gguf(&tiny(v2_lite(), extra), DType::F32).unwrap_err().to_string();
        assert!(error.contains("GGUF") && error.contains(named), "{error}");
    }
}

/// A file of f32 and q8_0 matrices, whose options are all `u32`.
fn gguf(options: &[(&str, u32)], tensors: &[(String, Tensor)]) -> Vec<u8> {
    let count = |count: usize| (count as u64).to_le_bytes().to_vec();
    let string = |text: &str| [count(text.len()), text.into()].concat();
    let word = |word: u32| word.to_le_bytes().to_vec();
    let mut header =
        vec![b"GGUF".to_vec(), word(3), count(tensors.len()), count(options.len() + 1)];
    header.extend([string("general.architecture"), word(8), string("deepseek2")]);
    for (key, value) in options {
        header.extend([string(&format!("deepseek2.{key}")), word(4), word(*value)]);
    }
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        let dtype = word(if tensor.dtype() == DType::F32 { 0 } else { 8 });
        header.extend([
            string(name),
            word(2),
            count(tensor.cols()),
            count(tensor.rows()),
            dtype,
            count(data.len()),
        ]);
        (0..tensor.rows()).for_each(|row| data.extend(tensor.row(row)));
        data.resize(data.len().next_multiple_of(32), 0);
    }
    let mut header = header.concat();
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

#[test]
fn an_older_gguf_has_keys_and_values_in_one_tensor_and_may_have_a_layer_more() {
    let model = tiny(v2_lite(), json!({"num_hidden_layers": 1}));
    let weights = model.program().weights();
    let is_of_head = |weight: &&Weight| matches!(weight.role, Role::KeyUp | Role::ValueUp);
    let mut tensors: Vec<_> = (weights.iter().filter(|weight| !is_of_head(weight)))
        .map(|weight| (model.gguf_name(weight), model.tensor(weight).clone()))
        .collect();
    let values: Vec<f32> = (0..3 * 52 * 64).map(|at| (at as f32).sin()).collect();
    let both = Tensor::from_values(64, &values).to_dtype(DType::Q8_0);
    tensors.push(("blk.0.attn_kv_b.weight".into(), both.clone()));
    tensors.push(("blk.1.nextn.eh_proj.weight".into(), both.clone()));
    let options = [
        ("block_count", 2),
        ("nextn_predict_layers", 1),
        ("embedding_length", 32),
        ("feed_forward_length", 64),
        ("attention.head_count", 3),
        ("attention.head_count_kv", 3),
        ("attention.key_length", 40),
        ("attention.value_length", 20),
        ("attention.kv_lora_rank", 64),
        ("rope.dimension_count", 8),
    ];
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("old.gguf"), gguf(&options, &tensors)).unwrap();
    let read = Source::open(folder.path().join("old.gguf")).unwrap().checkpoint().unwrap();
    assert_eq!(read.program(), model.program());

    let (stored, mut reader) = (both.to_values(), Reader::default());
    for weight in weights.iter().filter(is_of_head) {
        let at = |row: usize, col: usize| match weight.role {
            Role::KeyUp => stored[(weight.expert * 52 + col) * 64 + row],
            _ => stored[(weight.expert * 52 + 32 + row) * 64 + col],
        };
        let band = read.tensor(weight).slice(3..19);
        assert!(band.stored_bytes() <= 32 * DType::Q8_0.row_bytes(64));
        let expected = (3..19).flat_map(|row| (0..weight.cols).map(move |col| at(row, col)));
        let found = band.fetch(&mut reader).unwrap().to_dtype(DType::F32).to_values();
        assert!(found == expected.collect::<Vec<_>>(), "{weight:?}");
    }
    through_gguf(&read, DType::Q8_0).unwrap();
}
