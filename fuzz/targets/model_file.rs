//! A GGUF or llama2.c file.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    hotset_fuzz::exercise(hotset_format::Source::from_bytes(bytes.to_vec()));
});
