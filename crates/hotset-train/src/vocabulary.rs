//! A byte-level BPE for the corpus.

use hotset_format::{SamplingDefaults, TextSpec, TokenizerData, TokenizerJson};
use tokenizers::{
    AddedToken, Tokenizer,
    models::{
        TrainerWrapper,
        bpe::{BPE, BpeTrainer},
    },
    pre_tokenizers::byte_level::ByteLevel,
};

use crate::{Error, Result};

pub(crate) const SIZE: usize = 4096;
/// Stands between documents.
pub(crate) const BOUNDARY: u32 = 0;
const BOUNDARY_TEXT: &str = "<|endoftext|>";

/// The text of a `tokenizer.json`.
pub(crate) fn train(documents: &[String]) -> Result<String> {
    /// Merges are settled long before this much text.
    const ENOUGH_BYTES: usize = 64 << 20;
    let builder = BpeTrainer::builder()
        .vocab_size(SIZE)
        .min_frequency(2)
        .show_progress(false)
        .max_token_length(Some(64));
    let builder = builder.special_tokens(vec![AddedToken::from(BOUNDARY_TEXT, true)]);
    let mut trainer = TrainerWrapper::from(
        builder.initial_alphabet(ByteLevel::alphabet().into_iter().collect()).build(),
    );
    let (mut tokenizer, bytes) =
        (Tokenizer::new(BPE::default()), ByteLevel::default().add_prefix_space(false));
    tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
    let sample = documents
        .iter()
        .step_by(documents.iter().map(String::len).sum::<usize>().div_ceil(ENOUGH_BYTES));
    let json = tokenizer.train(&mut trainer, sample).and_then(|trained| trained.to_string(false));
    json.map_err(|error| Error::Invalid(format!("cannot train a tokenizer: {error}")))
}

pub(crate) fn text_spec(tokenizer: String) -> Result<TextSpec> {
    Ok(hotset_tokenizer::Tokenizer::for_gguf(TextSpec {
        tokenizer: Some(TokenizerData::Json(TokenizerJson {
            tokenizer,
            overrides: serde_json::json!({}),
        })),
        named_tokens: ["bos_token", "eos_token"]
            .map(|name| (name.into(), BOUNDARY_TEXT.into()))
            .into(),
        start_token: Some(BOUNDARY),
        end_tokens: vec![BOUNDARY],
        // So small a model goes round in circles if it always takes its best token.
        sampling: SamplingDefaults { temperature: Some(0.8), ..SamplingDefaults::default() },
        chat_template: None,
    })?)
}
