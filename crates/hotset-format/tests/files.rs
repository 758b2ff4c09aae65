//! Files written here to each format's specification, whole and damaged.

use std::{fs, path::Path};

use hotset_format::{
    Checkpoint, DType, ModelSpec, Precision, Role, Source, TokenKind, TokenizerData, export,
};
use serde_json::{Value, json};
use tempfile::TempDir;

fn config() -> Value {
    json!({"model_type": "llama", "vocab_size": 300, "hidden_size": 32, "intermediate_size": 172,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 64, "tie_word_embeddings": true})
}

fn with(extra: Value) -> String {
    let mut config = config();
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    config.to_string()
}

fn model() -> Checkpoint {
    Checkpoint::synthetic(&config().to_string(), 1).unwrap()
}

fn gguf_bytes() -> Vec<u8> {
    let (folder, model) = (TempDir::new().unwrap(), model());
    export(&model, &model.synthetic_text(), Precision::default(), &folder.path().join("a.gguf"))
        .unwrap();
    fs::read(folder.path().join("a.gguf")).unwrap()
}

fn error_of(path: &Path) -> String {
    Source::open(path).and_then(|source| source.checkpoint()).unwrap_err().to_string()
}

fn error_for(bytes: &[u8]) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model"), bytes).unwrap();
    error_of(&folder.path().join("model"))
}

fn assert_same(a: &Checkpoint, b: &Checkpoint) {
    assert_eq!(a.spec(), b.spec());
    for weight in a.program().weights() {
        assert!(a.tensor(&weight).to_values() == b.tensor(&weight).to_values(), "{weight:?}");
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn number(key: &str, value: u32) -> Vec<u8> {
    [string(key), 4u32.to_le_bytes().into(), value.to_le_bytes().into()].concat()
}

fn entry(name: &str, shape: [u64; 2], dtype: u32, offset: u64) -> Vec<u8> {
    [
        string(name),
        2u32.to_le_bytes().into(),
        shape.map(u64::to_le_bytes).concat(),
        dtype.to_le_bytes().into(),
        offset.to_le_bytes().into(),
    ]
    .concat()
}

fn gguf(keys: &[Vec<u8>], entries: &[Vec<u8>], data: &[u8]) -> Vec<u8> {
    let counts = [entries.len() as u64, keys.len() as u64].map(u64::to_le_bytes).concat();
    let mut bytes = [b"GGUF\x03\0\0\0".into(), counts, keys.concat(), entries.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [&bytes, data].concat()
}

/// Each role with its name in GGUF and in a checkpoint, in llama2.c's order.
const NAMES: [(Role, &str, &str); 11] = [
    (Role::Embedding, "token_embd", "embed_tokens"),
    (Role::MixerNorm, "blk.#.attn_norm", "layers.#.input_layernorm"),
    (Role::Query, "blk.#.attn_q", "layers.#.self_attn.q_proj"),
    (Role::Key, "blk.#.attn_k", "layers.#.self_attn.k_proj"),
    (Role::Value, "blk.#.attn_v", "layers.#.self_attn.v_proj"),
    (Role::AttentionOut, "blk.#.attn_output", "layers.#.self_attn.o_proj"),
    (Role::FeedForwardNorm, "blk.#.ffn_norm", "layers.#.post_attention_layernorm"),
    (Role::Gate, "blk.#.ffn_gate", "layers.#.mlp.gate_proj"),
    (Role::Down, "blk.#.ffn_down", "layers.#.mlp.down_proj"),
    (Role::Up, "blk.#.ffn_up", "layers.#.mlp.up_proj"),
    (Role::FinalNorm, "output_norm", "norm"),
];

/// The model's tensors in that order: both names, rows and columns, and the bytes.
fn tensors(model: &Checkpoint) -> Vec<([String; 2], [usize; 2], Vec<u8>)> {
    let weights = model.program().weights();
    let of_role = |(role, gguf, checkpoint): (Role, &'static str, &'static str)| {
        weights.iter().filter(move |weight| weight.role == role).map(move |weight| {
            let names = [gguf, checkpoint]
                .map(|name| name.replace('#', &weight.layer.to_string()) + ".weight");
            (
                names,
                [weight.rows, weight.cols],
                bytemuck::cast_slice(&model.tensor(weight).to_values()).to_vec(),
            )
        })
    };
    NAMES.into_iter().flat_map(of_role).collect()
}

/// Writes a checkpoint in `shards` files, with each rotating pair half a head apart.
fn write_folder(folder: &Path, shards: usize) {
    let (tensors, mut index) = (tensors(&model()), serde_json::Map::new());
    for (shard, tensors) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
        let file = if shards == 1 {
            "model.safetensors".into()
        } else {
            format!("part{shard}.safetensors")
        };
        let (mut header, mut data) = (json!({}), Vec::new());
        for ([_, name], shape, bytes) in tensors {
            let (start, name) = (data.len(), format!("model.{name}"));
            let rotates = name.contains("q_proj") || name.contains("k_proj");
            let source =
                |row: usize| if rotates { row / 8 * 8 + row % 4 * 2 + row % 8 / 4 } else { row };
            (0..shape[0])
                .for_each(|row| data.extend(&bytes[4 * shape[1] * source(row)..][..4 * shape[1]]));
            header[&name] =
                json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
            index.insert(name, file.clone().into());
        }
        fs::write(folder.join(file), [string(&header.to_string()), data].concat()).unwrap();
    }
    fs::write(
        folder.join("model.safetensors.index.json"),
        json!({"weight_map": index}).to_string(),
    )
    .unwrap();
    fs::write(folder.join("config.json"), config().to_string()).unwrap();
}

#[test]
fn an_export_reads_back_whole_and_its_embedding_serves_as_the_head() {
    let source = Source::from_bytes(gguf_bytes()).unwrap();
    assert_same(&source.checkpoint().unwrap(), &model());
    assert!(source.checkpoint().unwrap().spec().tied_head);
    let [Some(TokenizerData::Vocabulary(read)), Some(TokenizerData::Vocabulary(written))] =
        [source.text().unwrap().tokenizer, model().synthetic_text().tokenizer]
    else {
        panic!()
    };
    assert_eq!(read, written);
}

#[test]
fn an_export_keeps_the_head_at_16_bits_and_ragged_rows_out_of_blocks() {
    let (folder, model) = (TempDir::new().unwrap(), model());
    let path = folder.path().join("a.gguf");
    export(
        &model,
        &model.synthetic_text(),
        Precision { dtype: Some(DType::Q4_0), head_dtype: None },
        &path,
    )
    .unwrap();
    let read = Source::open(&path).unwrap().checkpoint().unwrap();
    for weight in read.program().weights() {
        let expected = match weight.role {
            Role::Embedding | Role::Down => DType::F16,
            _ if weight.rows == 1 => DType::F32,
            _ => DType::Q4_0,
        };
        assert_eq!(read.tensor(&weight).dtype(), expected, "{weight:?}");
    }
}

#[test]
fn an_export_never_replaces_its_input() {
    let folder = TempDir::new().unwrap();
    let (input, link) = (folder.path().join("a.gguf"), folder.path().join("link.gguf"));
    fs::write(&input, gguf_bytes()).unwrap();
    fs::hard_link(&input, &link).unwrap();
    write_folder(folder.path(), 1);
    for (from, to) in
        [(&*input, &input), (&input, &link), (folder.path(), &folder.path().join("config.json"))]
    {
        let (before, model) =
            (fs::read(to).unwrap(), Source::open(from).unwrap().checkpoint().unwrap());
        let error = export(&model, &Default::default(), Precision::default(), to).unwrap_err();
        assert!(
            error.to_string().contains("part of the model being read")
                && fs::read(to).unwrap() == before
        );
    }
}

#[test]
fn a_checkpoint_reads_the_same_single_or_sharded() {
    for shards in [1, 3] {
        let folder = TempDir::new().unwrap();
        write_folder(folder.path(), shards);
        assert_same(&Source::open(folder.path()).unwrap().checkpoint().unwrap(), &model());
    }
}

#[test]
fn a_config_may_have_a_byte_order_mark_or_be_utf16() {
    let (folder, text) =
        (TempDir::new().unwrap(), format!("\u{feff}{:#}", config()).replace('\n', "\r\n"));
    write_folder(folder.path(), 1);
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        fs::write(folder.path().join("config.json"), bytes).unwrap();
        assert_eq!(
            Source::open(folder.path()).unwrap().checkpoint().unwrap().spec(),
            model().spec()
        );
    }
}

#[test]
fn a_split_gguf_opens_from_any_part() {
    let (folder, tensors) = (TempDir::new().unwrap(), tensors(&model()));
    let options = [
        ("context_length", 64),
        ("embedding_length", 32),
        ("block_count", 2),
        ("feed_forward_length", 172),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
    ];
    let path = |part: usize| folder.path().join(format!("tiny-0000{}-of-00002.gguf", part + 1));
    for (part, tensors) in tensors.chunks(11).enumerate() {
        let (mut keys, mut entries, mut data) =
            (vec![number("split.no", part as u32), number("split.count", 2)], vec![], vec![]);
        if part == 0 {
            keys.push(
                [string("general.architecture"), 8u32.to_le_bytes().into(), string("llama")]
                    .concat(),
            );
            keys.push(
                [
                    string("llama.attention.layer_norm_rms_epsilon"),
                    6u32.to_le_bytes().into(),
                    1e-5f32.to_le_bytes().into(),
                ]
                .concat(),
            );
            keys.extend(options.map(|(key, value)| number(&format!("llama.{key}"), value)));
        }
        for ([name, _], [rows, cols], bytes) in tensors {
            entries.push(entry(name, [*cols as u64, *rows as u64], 0, data.len() as u64));
            data.extend(bytes);
        }
        fs::write(path(part), gguf(&keys, &entries, &data)).unwrap();
    }
    (0..2).for_each(|part| {
        assert_same(&Source::open(path(part)).unwrap().checkpoint().unwrap(), &model())
    });
    fs::remove_file(path(1)).unwrap();
    assert!(error_of(&path(0)).contains("tiny-00002-of-00002.gguf"));
}

#[test]
fn llama2c_files_are_read_with_their_tokenizer() {
    let (folder, tensors) = (TempDir::new().unwrap(), tensors(&model()));
    let sizes = [32, 172, 2, 4, 2, 300, 64].map(i32::to_le_bytes).concat();
    let bytes = |wanted: &dyn Fn(&str) -> bool| {
        tensors.iter().filter(|t| wanted(&t.0[0])).flat_map(|t| t.2.clone()).collect::<Vec<u8>>()
    };
    let legacy = [sizes.clone(), bytes(&|_| true), vec![0; 4 * 64 * 8]].concat();
    let mut header = [b"24ka\x01\0\0\0".into(), sizes, vec![1]].concat();
    header.resize(256, 0);
    let norms = ["attn_norm", "ffn_norm", "output_norm"]
        .map(|part| bytes(&|name| name.contains(part)))
        .concat();
    let versioned = [header, norms, bytes(&|name| !name.contains("norm"))].concat();

    let markers = ["<unk>", "\n<s>\n", "\n</s>\n"].map(String::from).into_iter();
    let pieces = markers
        .chain((0..256).map(|byte| format!("<0x{byte:02X}>")))
        .chain((0..41).map(|at| format!(" w{at}")));
    let piece = |text: String| {
        [0f32.to_le_bytes().into(), (text.len() as u32).to_le_bytes().into(), text.into_bytes()]
            .concat()
    };
    fs::write(
        folder.path().join("tokenizer.bin"),
        9u32.to_le_bytes().into_iter().chain(pieces.flat_map(piece)).collect::<Vec<_>>(),
    )
    .unwrap();

    for file in [legacy, versioned] {
        fs::write(folder.path().join("model.bin"), &file).unwrap();
        let source = Source::open(folder.path().join("model.bin")).unwrap();
        assert_same(&source.checkpoint().unwrap(), &model());
        let Some(TokenizerData::Vocabulary(vocabulary)) = source.text().unwrap().tokenizer else {
            panic!()
        };
        let expected = [
            ("<s>".to_owned(), TokenKind::Control),
            ("<0x0A>".into(), TokenKind::Byte),
            ("\u{2581}w0".into(), TokenKind::Normal),
        ];
        assert_eq!([1, 13, 259].map(|id| vocabulary.tokens[id].clone()), expected);
        assert!(error_for(&file[..file.len() - 1]).contains("cut short"));
    }
}

#[test]
fn a_file_that_is_cut_short_or_is_something_else_says_so() {
    let whole = gguf_bytes();
    for len in [1, 3, 20, 500, 9000, whole.len() / 2, whole.len() - 40] {
        assert!(error_for(&whole[..len]).contains("cut short"), "{len}");
    }
    let stand_ins: [(&[u8], &str); 5] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        (b"PK\x03\x04 a zip archive of pickled tensors", "save_pretrained"),
        (b"a few words that are no model of any kind", "not a GGUF file"),
    ];
    let folder = TempDir::new().unwrap();
    write_folder(folder.path(), 1);
    let weights = folder.path().join("model.safetensors");
    let whole = fs::read(&weights).unwrap();
    stand_ins
        .iter()
        .for_each(|(bytes, cause)| assert!(error_for(bytes).contains(cause), "{cause}"));
    for (bytes, cause) in stand_ins[..3]
        .iter()
        .copied()
        .chain([4, 100, whole.len() - 1].map(|len| (&whole[..len], "cut short")))
    {
        fs::write(&weights, bytes).unwrap();
        let error = error_of(folder.path());
        assert!(error.contains(cause) && error.contains("model.safetensors"), "{error}");
    }
}

#[test]
fn a_hostile_header_is_refused_before_it_takes_memory() {
    let array = |count: u64| {
        [
            string("a"),
            9u32.to_le_bytes().into(),
            0u32.to_le_bytes().into(),
            count.to_le_bytes().into(),
        ]
        .concat()
    };
    let huge = u64::from(u32::MAX);
    let cases = [
        (gguf(&[number("general.alignment", 0)], &[], &[]), "not a power of two"),
        (gguf(&[], &[entry("a", [huge, huge], 0, 0)], &[]), "overflows"),
        (gguf(&[], &[entry("a", [1 << 62, 4], 0, 0)], &[]), "past the limit"),
        (gguf(&[], &[entry("a", [1, 1], 0, u64::MAX)], &[]), "overflows"),
        (gguf(&[], &[entry("a", [256, 1], 16, 0)], &[0; 99]), "iq2_xxs is not supported"),
        (gguf(&[], &[entry("a", [33, 1], 8, 0)], &[0; 99]), "not whole blocks"),
        (gguf(&[], &[entry("a", [99, 1], 0, 0), entry("b", [99, 1], 0, 0)], &[0; 396]), "overlap"),
        (gguf(&[array(u64::MAX)], &[], &[]), "past the limit"),
        (gguf(&[u64::MAX.to_le_bytes().into()], &[], &[]), "past the limit"),
        ([&b"GGUF\x03\0\0\0"[..], &[0xff; 16]].concat(), "past the limit"),
    ];
    cases.iter().for_each(|(bytes, cause)| {
        assert!(error_for(bytes).contains(cause), "{}", error_for(bytes))
    });
}

#[test]
fn a_folder_that_cannot_be_used_says_why() {
    let folder = TempDir::new().unwrap();
    assert!(error_of(folder.path()).contains("has no config.json"));
    fs::write(folder.path().join("config.json"), config().to_string()).unwrap();
    assert!(error_of(folder.path()).contains("save_pretrained"));
    fs::write(
        folder.path().join("model.safetensors.index.json"),
        r#"{"weight_map": {"a": "../other"}}"#,
    )
    .unwrap();
    assert!(error_of(folder.path()).contains("outside the checkpoint's folder"));
    write_folder(folder.path(), 1);
    for (change, cause) in [
        (
            json!({"intermediate_size": 171}),
            "has 172 x 32 values, but the config calls for 171 x 32",
        ),
        (json!({"num_hidden_layers": 3}), "`layers.2.input_layernorm.weight` is missing"),
        (json!({"tie_word_embeddings": false}), "`lm_head.weight` is missing"),
    ] {
        fs::write(folder.path().join("config.json"), with(change)).unwrap();
        assert!(error_of(folder.path()).contains(cause), "{}", error_of(folder.path()));
    }
}

#[test]
fn configs_of_transformers_4_and_5_give_the_same_model() {
    let pairs = [
        (
            json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
            json!({"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}}),
        ),
        (
            json!({"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 300, "rope_scaling": null}),
            json!({"model_type": "gpt_neox", "rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 300.0, "rope_type": "default"}}),
        ),
        (
            json!({"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_theta": 7e5, "rope_local_base_freq": 900.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
            json!({"model_type": "gemma3_text", "layer_types": ["sliding_attention", "full_attention"], "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 7e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 900.0}}}),
        ),
    ];
    for (old, new) in pairs {
        let plain = ModelSpec::from_config(&with(
            json!({"model_type": old.get("model_type").unwrap_or(&json!("llama"))}),
        ))
        .unwrap();
        let [old, new] = [old, new].map(|extra| ModelSpec::from_config(&with(extra)).unwrap());
        assert!(old == new && old != plain, "{old:?}");
    }
}

#[test]
fn an_option_that_is_not_implemented_is_refused_by_name() {
    let cases = [
        (json!({"model_type": "mamba"}), "`mamba` models are not supported"),
        (json!({"hidden_act": "xielu"}), "xielu"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "dynamic"),
        (
            json!({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "truncate": false}}),
            "truncate",
        ),
        (json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config"),
        (
            json!({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}),
            "final_logit_softcapping",
        ),
        (
            json!({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true}),
            "scale_attn_by_inverse_layer_idx",
        ),
        (json!({"model_type": "lfm2", "conv_bias": true}), "conv_bias"),
        (json!({"num_hidden_layers": 1_000_000}), "`num_hidden_layers` is 1000000, past the limit"),
        (json!({"num_key_value_heads": 3}), "4 heads cannot share 3"),
    ];
    for (extra, cause) in cases {
        let error = ModelSpec::from_config(&with(extra)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_published_vocabulary_gets_the_end_tokens_and_markers_that_it_leaves_unsaid() {
    let text =
        |key: &str, value: &str| [string(key), 8u32.to_le_bytes().into(), string(value)].concat();
    let tokens = ["a", "<|endoftext|>", "<|im_end|>", "<|im_start|>", "</s>"];
    let array = [9u32, 8, tokens.len() as u32, 0].map(u32::to_le_bytes).concat();
    let keys = [
        text("general.architecture", "qwen2"),
        text("tokenizer.ggml.model", "gpt2"),
        text("tokenizer.chat_template", "<|im_end|>"),
        [string("tokenizer.ggml.tokens"), array, tokens.map(string).concat()].concat(),
    ];
    let read = Source::from_bytes(gguf(&keys, &[], &[])).unwrap().text().unwrap();
    let Some(TokenizerData::Vocabulary(vocabulary)) = read.tokenizer else { panic!() };
    assert_eq!((read.end_tokens, vocabulary.tokens[3].1), (vec![1, 2], TokenKind::Control));
    assert!(format!("{:?}", vocabulary.kind).contains("qwen2"));
}
