//! llama.cpp's vocabulary files and their test vectors, read from its source.

use std::{fs, path::PathBuf};

use hotset_format::Source;
use hotset_tokenizer::Tokenizer;

fn file(name: &str, extension: &str) -> PathBuf {
    let source =
        std::env::var_os("LLAMA_CPP_SOURCE").expect("`cargo xtask test` sets LLAMA_CPP_SOURCE");
    PathBuf::from(source).join(format!("models/ggml-vocab-{name}.{extension}"))
}

fn open(name: &str) -> Tokenizer {
    Tokenizer::new(Source::open(file(name, "gguf")).unwrap().text().unwrap()).unwrap()
}

#[test]
#[ignore = "needs llama.cpp's source"]
fn every_test_vector_matches() {
    for name in ["llama-spm", "llama-bpe", "phi-3", "qwen2", "gpt-2", "mpt", "starcoder", "refact"]
    {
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
