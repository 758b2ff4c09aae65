//! `tokenizer.json` under the options of `tokenizer_config.json`.

use hotset_format::{TextSpec, TokenizerData, TokenizerJson};
use hotset_tokenizer::Tokenizer;
use serde_json::{Value, json};

/// The ids of `text`, which must be the same once the tokenizer is in GGUF's form.
fn encode(overrides: Value, text: &str) -> Vec<u32> {
    let tokenizer = json!({
        "added_tokens": [{"id": 0, "content": "<s>", "special": true, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false}],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
        "model": {"type": "BPE", "vocab": {"<s>": 0, "▁": 1, "a": 2, "▁a": 3}, "merges": ["▁ a"]},
    });
    let json = TokenizerJson { tokenizer: tokenizer.to_string(), overrides };
    let spec = TextSpec { tokenizer: Some(TokenizerData::Json(json)), ..TextSpec::default() };
    let [direct, exported] = [spec.clone(), Tokenizer::for_gguf(spec).unwrap()]
        .map(|spec| Tokenizer::new(spec).unwrap().encode(text, false).unwrap());
    assert_eq!(direct, exported);
    direct
}

#[test]
fn a_llama_tokenizer_adds_spaces_where_its_config_says() {
    let llama = |key: &str, value: bool| json!({"tokenizer_class": "LlamaTokenizer", key: value});
    assert_eq!(encode(json!({}), "a<s>a"), [3, 0, 3]);
    assert_eq!(encode(llama("legacy", true), "a<s>a<s> a"), [3, 0, 3, 0, 3]);
    assert_eq!(encode(llama("legacy", false), "a<s>a"), [3, 0, 2]);
    assert_eq!(encode(llama("legacy", false), " a"), [1, 3]);
    assert_eq!(encode(llama("add_prefix_space", false), "a a"), [2, 3]);
}

#[test]
fn a_token_that_only_the_config_lists_is_added() {
    let added = json!({"added_tokens_decoder": {"4": {"content": "<|new|>", "special": true}}});
    assert_eq!(encode(added, "<|new|><s>"), [4, 0]);
}
