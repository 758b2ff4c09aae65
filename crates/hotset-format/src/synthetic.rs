//! Seeded random models, for tests and for timing a shape that has no checkpoint at hand.

use std::collections::HashMap;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use crate::{
    Checkpoint, DType, NormKind, Result, Role, Tensor, TextSpec, TokenKind, TokenizerData,
    Vocabulary, VocabularyKind, Weight, config::Config, family::Family,
};

impl Checkpoint {
    /// Random f32 weights for the `config.json` in `config`.
    pub fn synthetic(config: &str, seed: u64) -> Result<Self> {
        Self::random(config, seed, None)
    }

    /// The same for a model too large for memory: each matrix repeats a few rows, which are already
    /// in `dtype`.
    pub fn synthetic_repeating(config: &str, seed: u64, dtype: DType) -> Result<Self> {
        Self::random(config, seed, Some(dtype))
    }

    fn random(config: &str, seed: u64, repeating: Option<DType>) -> Result<Self> {
        const DISTINCT_ROWS: usize = 61;
        let config = Config::from_json(config)?;
        let family = Family::of(&config)?;
        let spec = family.spec(&config)?;
        let program = spec.lower();
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let mut normal = |count: usize, cols: usize, mean: f32, deviation: f32| {
            let value = |_| mean + deviation * random.sample::<f32, _>(StandardNormal);
            Tensor::from_values(cols, &(0..count).map(value).collect::<Vec<_>>())
        };

        let (mut tensors, mut biases) = (HashMap::new(), HashMap::new());
        for weight in program.weights() {
            // The layers then outweigh the embedding, so a tied head does not just echo its input.
            let (mean, deviation) = match weight.is_norm() {
                true => (1.0, 0.1),
                false => (0.0, (weight.cols as f32).powf(-0.5)),
            };
            let repeating =
                repeating.filter(|_| weight.rows > DISTINCT_ROWS && !weight.is_vector());
            let rows = repeating.map_or(weight.rows, |_| DISTINCT_ROWS);
            let tensor = normal(rows * weight.cols, weight.cols, mean, deviation);
            let repeated =
                |dtype| tensor.to_dtype(dtype).select((0..weight.rows).map(|row| row % rows));
            tensors.insert(weight, repeating.map(repeated).unwrap_or(tensor));
            let is_table = matches!(weight.role, Role::Embedding | Role::Positions | Role::Head);
            if spec.norm == NormKind::Layer && !is_table {
                let outputs = if weight.is_norm() { weight.cols } else { weight.rows };
                biases.insert(weight, normal(outputs, 1, 0.0, 0.05));
            }
        }
        Ok(Self { family, spec, program, tensors, biases, files: Vec::new() })
    }

    /// Changes the values of one weight, which become f32.
    pub fn edit(&mut self, weight: &Weight, edit: impl FnOnce(&mut [f32])) {
        let mut values = self.tensor(weight).to_values();
        edit(&mut values);
        self.set(weight, Tensor::from_values(weight.cols, &values));
    }

    /// A SentencePiece vocabulary of this model's size: three markers, the bytes, and then every
    /// short lower-case word in turn.
    pub fn synthetic_text(&self) -> TextSpec {
        let markers = [
            ("<unk>", TokenKind::Unknown),
            ("<s>", TokenKind::Control),
            ("</s>", TokenKind::Control),
        ];
        let markers = markers.map(|(text, kind)| (text.to_owned(), kind));
        let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), TokenKind::Byte));
        let word = |mut number: usize| {
            let mut letters = String::new();
            while number > 0 {
                letters.insert(0, char::from(b'a' + ((number - 1) % 26) as u8));
                number = (number - 1) / 26;
            }
            letters
        };
        let words = (0..).flat_map(|number| [word(number), format!("\u{2581}{}", word(number))]);
        let words = words.skip(1).map(|word| (word, TokenKind::Normal));
        let tokens: Vec<_> =
            markers.into_iter().chain(bytes).chain(words).take(self.spec.vocab).collect();

        let scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
        let kind = VocabularyKind::SentencePiece {
            scores,
            space_prefix: true,
            markers_take_spaces: false,
        };
        let vocabulary = Vocabulary { kind, tokens, prefix: Some(1), suffix: None, json: None };
        TextSpec {
            tokenizer: Some(TokenizerData::Vocabulary(vocabulary)),
            start_token: Some(1),
            end_tokens: vec![2],
            ..TextSpec::default()
        }
    }
}
