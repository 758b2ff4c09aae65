//! A checkpoint folder, and a llama2.c file with its tokenizer beside it.
#![no_main]

use hotset_format::Source;
use hotset_fuzz::{FILES, SEPARATOR, exercise};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in FILES.iter().zip(bytes.split(|byte| *byte == SEPARATOR)) {
        if !contents.is_empty() {
            std::fs::write(folder.path().join(name), contents).unwrap();
        }
    }
    exercise(Source::open(folder.path()));
    exercise(Source::open(folder.path().join("model.bin")));
});
