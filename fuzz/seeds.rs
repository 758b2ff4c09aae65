//! Writes small valid inputs to `corpus`, for the fuzzer to start from.

use std::{fs, path::Path};

use hotset_format::{Checkpoint, DType, Precision, export};
use hotset_fuzz::SEPARATOR;

const SHAPE: &str = r#""vocab_size": 6, "hidden_size": 4, "intermediate_size": 2, "head_dim": 2,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4"#;
const FAMILIES: [&str; 8] = [
    r#""llama", "rope_scaling": {"rope_type": "yarn", "factor": 2.0}"#,
    r#""llama", "hidden_size": 32, "rope_parameters": {"rope_type": "llama3", "factor": 2.0}"#,
    r#""gpt2""#,
    r#""gpt_neox", "rotary_pct": 1.0"#,
    r#""phi3", "sliding_window": 2"#,
    r#""gemma3_text", "query_pre_attn_scalar": 2"#,
    r#""granitemoe", "num_local_experts": 2"#,
    r#""lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1], "block_multiple_of": 2"#,
];
const TOKENIZER: &str = r#"{"added_tokens": [{"id": 3, "content": "</s>", "special": true, "single_word": false,
    "lstrip": false, "rstrip": false, "normalized": false}],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}}"#;
const TEMPLATE: &str = "{% for m in messages %}{{ m.content | trim }}{{ eos_token }}{% endfor %}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus");
    let (files, folders) = (corpus.join("model_file"), corpus.join("folder"));
    [&files, &folders].into_iter().try_for_each(fs::create_dir_all)?;

    let llama2c = [[2, 1, 1, 1, 1, 4, 1].map(i32::to_le_bytes).concat(), vec![0; 160]].concat();
    let piece =
        |text: &str| [&[0; 4], &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    let pieces = [vec![5, 0, 0, 0], ["<unk>", "<s>", "</s>", " a"].map(piece).concat()].concat();
    fs::write(files.join("llama2c"), &llama2c)?;

    // GPT-2 of width 1, whose every tensor is one value but for the fused one.
    let names = "wte wpe ln_f h.0.ln_1 h.0.ln_2 h.0.attn.c_proj h.0.mlp.c_fc h.0.mlp.c_proj";
    let entry = |(at, name)| {
        format!(
            r#""{name}.weight":{{"dtype":"F16","shape":[1,1],"data_offsets":[{},{}]}},"#,
            2 * at,
            2 * at + 2
        )
    };
    let header: String = names.split(' ').enumerate().map(entry).collect();
    let header = format!(
        r#"{{{header}"h.0.attn.c_attn.weight":{{"dtype":"F16","shape":[1,3],"data_offsets":[16,22]}}}}"#
    );
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 22]].concat();
    let smallest = r#"{"model_type":"gpt2","vocab_size":1,"n_embd":1,"n_head":1,"n_layer":1,"n_inner":1,"n_positions":1}"#;
    let options = format!(r#"{{"eos_token": "</s>", "chat_template": "{TEMPLATE}"}}"#);

    let configs = FAMILIES.map(|family| format!(r#"{{{SHAPE}, "model_type": {family}}}"#));
    for (index, config) in configs.iter().map(String::as_str).chain([smallest]).enumerate() {
        let checkpoint = Checkpoint::synthetic(config, 0)?;
        let text = hotset_format::TextSpec {
            chat_template: Some(TEMPLATE.into()),
            ..checkpoint.synthetic_text()
        };
        let precision = Precision { dtype: Some(DType::Q4_0), head_dtype: None };
        export(&checkpoint, &text, precision, &files.join(index.to_string()))?;

        let parts: [&[u8]; 9] = [
            config.as_bytes(),
            if index == 1 { b"" } else { &weights },
            if index % 2 == 0 { TOKENIZER.as_bytes() } else { b"" },
            options.as_bytes(),
            br#"{"eos_token_id": [1, 2], "do_sample": true}"#,
            b"\x0a\x03\x0a\x01a\x0a\x04\x0a\x02aa\x12\x02\x18\x02\x1a\x00",
            br#"{"weight_map": {"a": "model.bin"}}"#,
            &llama2c,
            &pieces,
        ];
        fs::write(folders.join(index.to_string()), parts.join(&SEPARATOR))?;
    }
    Ok(())
}
