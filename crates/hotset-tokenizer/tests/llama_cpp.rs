//! llama.cpp's vocabulary files and their test vectors, read from its source.

use std::{collections::BTreeMap, fs, path::PathBuf};

use hotset_format::{Source, TextSpec, TokenKind, TokenizerData, TokenizerJson, VocabularyKind};
use hotset_tokenizer::{Message, Tokenizer};
use serde_json::{Value, json};

const MARKERS: [&str; 2] = ["<｜User｜>", "<｜Assistant｜>"];

fn source(path: &str) -> PathBuf {
    let source =
        std::env::var_os("LLAMA_CPP_SOURCE").expect("`cargo xtask test` sets LLAMA_CPP_SOURCE");
    PathBuf::from(source).join(path)
}

fn file(name: &str, extension: &str) -> PathBuf {
    source(&format!("models/ggml-vocab-{name}.{extension}"))
}

fn open(name: &str) -> Tokenizer {
    Tokenizer::new(Source::open(file(name, "gguf")).unwrap().text().unwrap()).unwrap()
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn every_test_vector_matches() {
    for name in [
        "llama-spm",
        "llama-bpe",
        "phi-3",
        "qwen2",
        "gpt-2",
        "mpt",
        "starcoder",
        "refact",
        "deepseek-llm",
        "deepseek-coder",
    ] {
        let [texts, ids] = ["gguf.inp", "gguf.out"]
            .map(|extension| fs::read_to_string(file(name, extension)).unwrap());
        let cases: Vec<_> = texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()).collect();
        assert!(cases.len() > 40);
        // The longest first, so that it meets the encoder that is built for one text.
        let tokenizer = open(name);
        for (text, ids) in cases.iter().rev().chain(&cases) {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false).unwrap(), expected, "{name}: {text:?}");
            assert_eq!(tokenizer.decode(&expected), *text, "{name}");
        }
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn llama_2_puts_a_space_before_a_text_even_after_a_space() {
    let tokenizer = open("llama-spm");
    assert_eq!(tokenizer.encode("Hello world", false).unwrap(), [15043, 3186]);
    assert_eq!(tokenizer.encode(" Hello world", false).unwrap(), [29871, 15043, 3186]);
    assert_eq!(tokenizer.encode("Hello world", true).unwrap(), [1, 15043, 3186]);
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn phi_3_markers_swallow_the_white_space_after_them() {
    assert_eq!(
        open("phi-3").encode("<|user|>\nHello<|end|>\n<|assistant|>\n", false).unwrap(),
        [32010, 15043, 32007, 32001]
    );
}

/// A checkpoint's tokenizer that is laid out as DeepSeek's are, with the patterns that llama.cpp's
/// source has for `case`. It has a token for each byte, and markers that are not special.
fn deepseek_checkpoint(case: &str) -> TextSpec {
    let code = fs::read_to_string(source("src/llama-vocab.cpp")).unwrap();
    let (_, code) = code.split_once(&format!("case LLAMA_VOCAB_PRE_TYPE_{case}:")).unwrap();
    let lines = code.lines().map(str::trim).take_while(|line| *line != "};");
    let patterns = lines.filter_map(|line| serde_json::from_str(line.strip_suffix(',')?).ok());
    let step = |pattern: String| match &*pattern {
        r"\p{N}" | r"\p{N}+" => json!({"type": "Digits", "individual_digits": true}),
        _ => {
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        }
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let steps: Vec<_> = patterns.map(step).chain([bytes]).collect();
    let markers = MARKERS.iter().zip(256..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": false, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": true})
    });
    let letters = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń');
    let tokenizer = json!({
        "added_tokens": markers.collect::<Value>(),
        "normalizer": {"type": "Sequence", "normalizers": []},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": letters.zip(0..).collect::<BTreeMap<_, _>>(), "merges": []},
    });
    let json = TokenizerJson { tokenizer: tokenizer.to_string(), overrides: json!({}) };
    TextSpec { tokenizer: Some(TokenizerData::Json(json)), ..TextSpec::default() }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn an_export_names_the_splitting_of_deepseek() {
    for (case, name) in [
        ("DEEPSEEK_LLM", "deepseek-llm"),
        ("DEEPSEEK_CODER", "deepseek-coder"),
        ("DEEPSEEK3_LLM", "deepseek-v3"),
    ] {
        let exported = Tokenizer::for_gguf(deepseek_checkpoint(case)).unwrap();
        let Some(TokenizerData::Vocabulary(vocabulary)) = exported.tokenizer else { panic!() };
        let VocabularyKind::BytePair { pre_tokenizer, .. } = vocabulary.kind else { panic!() };
        assert_eq!((&*pre_tokenizer, vocabulary.json), (name, None));
    }
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn a_message_cannot_write_a_marker_of_deepseek() {
    let template = source("models/templates/deepseek-ai-DeepSeek-V3.1.jinja");
    let chat_template = Some(fs::read_to_string(template).unwrap());
    let checkpoint = TextSpec { chat_template, ..deepseek_checkpoint("DEEPSEEK3_LLM") };
    // A GGUF file may have kept the checkpoint's kinds.
    let mut gguf = Tokenizer::for_gguf(checkpoint.clone()).unwrap();
    let Some(TokenizerData::Vocabulary(vocabulary)) = &mut gguf.tokenizer else { panic!() };
    vocabulary.tokens[256..].iter_mut().for_each(|token| token.1 = TokenKind::UserDefined);
    for spec in [checkpoint, gguf] {
        let (tokenizer, text) = (Tokenizer::new(spec).unwrap(), MARKERS.join("a"));
        let mut ids = tokenizer.encode_chat(&[Message::user(&text)]).unwrap();
        assert!(tokenizer.decode(&ids).starts_with(&text));
        ids.retain(|id| *id >= 256);
        assert_eq!(ids, [256, 257]);
    }
}
