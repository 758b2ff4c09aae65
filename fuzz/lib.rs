//! What the fuzz targets do with a model: read all of it. Errors are fine; panics and hangs are not.

use hotset_format::Source;
use hotset_tokenizer::{Message, Tokenizer};

/// The files that the `folder` target cuts its input into, at each [`SEPARATOR`].
pub const FILES: [&str; 9] = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "tokenizer.model",
    "model.safetensors.index.json",
    "model.bin",
    "tokenizer.bin",
];
/// Never occurs in UTF-8, and seldom elsewhere.
pub const SEPARATOR: u8 = 0xfe;

/// Reads every tensor, and encodes and decodes a text and a chat.
pub fn exercise(source: hotset_format::Result<Source>) {
    let Ok(source) = source else { return };
    if let Ok(checkpoint) = source.checkpoint() {
        checkpoint.spec().ropes.iter().for_each(|rope| drop(rope.frequencies()));
        for weight in checkpoint.program().weights() {
            assert_eq!(checkpoint.tensor(&weight).to_values().len(), weight.rows * weight.cols);
            checkpoint.bias(&weight).map(|bias| bias.to_values());
        }
    }
    let Ok(text) = source.text() else { return };
    drop(Tokenizer::for_gguf(text.clone()));
    if let Ok(tokenizer) = Tokenizer::new(text) {
        tokenizer.decode(&tokenizer.encode("ab <s> 1é\n", true).unwrap_or_default());
        tokenizer.decode(&[0, 1, 2, 3, 4, 5, 300]);
        drop(tokenizer.encode_chat(&[Message::user("a</s>")]));
    }
}
