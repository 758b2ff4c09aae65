//! The tokenizer, chat template and sampling defaults in GGUF's metadata.

use serde_json::{Value, json};

use crate::{
    Result, SamplingDefaults, TextSpec, TokenKind, TokenizerData, TokenizerJson, Vocabulary,
    VocabularyKind,
    config::Config,
    error::{invalid, unsupported, within},
    limits,
};

const END_KEYS: [&str; 3] =
    ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// Where this is present it lists every end token, and none is guessed.
const ALL_END_TOKENS: &str = "tokenizer.ggml.eos_token_ids";
const JSON_OVERRIDES: &str = "tokenizer.huggingface.overrides";
/// Published files often name one end token, and leave the reader to know these.
const END_OF_TEXT: [&str; 4] = ["<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>"];
const END_OF_TURN: [&str; 5] =
    ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];
const START_OF_TURN: [&str; 5] =
    ["<|im_start|>", "<start_of_turn>", "<|system|>", "<|user|>", "<|assistant|>"];

pub(crate) fn read(metadata: &Config) -> Result<TextSpec> {
    let id = |name: &str| metadata.parse::<u32>(&format!("tokenizer.ggml.{name}_token_id"));
    let mut text = TextSpec {
        chat_template: metadata.parse("tokenizer.chat_template")?,
        start_token: id("bos")?,
        sampling: SamplingDefaults {
            temperature: metadata.parse("general.sampling.temp")?,
            top_k: metadata.parse::<i64>("general.sampling.top_k")?.map(|k| k.max(0) as usize),
            top_p: metadata.parse("general.sampling.top_p")?,
            min_p: metadata.parse("general.sampling.min_p")?,
            repeat_penalty: metadata.parse("general.sampling.penalty_repeat")?,
        },
        ..TextSpec::default()
    };
    for key in END_KEYS {
        text.end_tokens.extend(metadata.parse::<u32>(key)?);
    }
    let listed = metadata.parse::<Vec<u32>>(ALL_END_TOKENS)?;
    listed.iter().for_each(|all| text.end_tokens.clone_from(all));

    let Some(vocabulary) = vocabulary(metadata)? else { return Ok(text) };
    for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some((token, _)) = id(key)?.and_then(|id| vocabulary.tokens.get(id as usize)) {
            text.named_tokens.insert(format!("{name}_token"), token.clone());
        }
    }
    let markers = (0..).zip(&vocabulary.tokens).filter(|(_, token)| token.1 != TokenKind::Normal);
    for (id, (token, _)) in markers.filter(|_| listed.is_none()) {
        let in_template =
            || text.chat_template.as_ref().is_some_and(|source| source.contains(token));
        if END_OF_TEXT.contains(&&**token) || (END_OF_TURN.contains(&&**token) && in_template()) {
            text.end_tokens.push(id);
        }
    }
    text.tokenizer = Some(TokenizerData::Vocabulary(vocabulary));
    Ok(text)
}

fn vocabulary(metadata: &Config) -> Result<Option<Vocabulary>> {
    let architecture = metadata.text("general.architecture")?;
    // Files from before this key have their family's splitting.
    let pre_tokenizer =
        match (metadata.text("tokenizer.ggml.pre")?.unwrap_or("default"), architecture) {
            ("default", Some("gpt2")) => "gpt-2",
            ("default", Some("gptneox")) => "olmo",
            ("default", Some("qwen2")) => "qwen2",
            (named, _) => named,
        }
        .to_owned();
    let (kind, usually_prefixed) = match metadata.text("tokenizer.ggml.model")? {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some("gpt2") => {
            let prefixed = matches!(&*pre_tokenizer, "llama-bpe" | "llama3" | "tekken" | "lfm2");
            let merges = metadata.parse("tokenizer.ggml.merges")?.unwrap_or_default();
            (VocabularyKind::BytePair { merges, pre_tokenizer }, prefixed)
        }
        Some("llama") => {
            // JSON has no infinity, so such a score arrives as null.
            let scores: Option<Vec<Option<f32>>> = metadata.parse("tokenizer.ggml.scores")?;
            let scores = scores.into_iter().flatten().map(|s| s.unwrap_or(f32::MIN)).collect();
            let space_prefix = metadata.parse("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
            let markers_take_spaces = architecture == Some("phi3");
            (VocabularyKind::SentencePiece { scores, space_prefix, markers_take_spaces }, true)
        }
        Some(other) => return Err(unsupported!("the `{other}` tokenizer is not supported")),
    };
    let texts: Vec<String> = metadata.parse("tokenizer.ggml.tokens")?.unwrap_or_default();
    within("the number of tokens", texts.len() as u64, limits::VOCABULARY)?;
    let kinds: Vec<u64> = metadata.parse("tokenizer.ggml.token_type")?.unwrap_or_default();
    let kinds = kinds.into_iter().chain(std::iter::repeat(1)).map(TokenKind::from_number);
    let mut tokens: Vec<_> = texts.into_iter().zip(kinds).collect();
    // Older files type these as text, which would let a message end its turn.
    for (token, kind) in tokens.iter_mut().filter(|token| token.0.starts_with('<')) {
        let in_chats = END_OF_TURN.iter().chain(&START_OF_TURN).any(|marker| marker == token);
        if in_chats || END_OF_TEXT[..2].contains(&&**token) {
            *kind = TokenKind::Control;
        }
    }

    let added = |name: &str, usually: bool| {
        let wanted =
            metadata.parse(&format!("tokenizer.ggml.add_{name}_token"))?.unwrap_or(usually);
        match metadata.parse::<u32>(&format!("tokenizer.ggml.{name}_token_id"))?.filter(|_| wanted)
        {
            Some(id) if id as usize >= tokens.len() => {
                Err(invalid!("the {name} token is {id}, of only {} tokens", tokens.len()))
            }
            id => Ok(id),
        }
    };
    let (prefix, suffix) = (added("bos", usually_prefixed)?, added("eos", false)?);
    let overrides =
        Config::from_json(metadata.text(JSON_OVERRIDES)?.unwrap_or("{}"))?.values.into();
    let json = metadata
        .parse("tokenizer.huggingface.json")?
        .map(|tokenizer| TokenizerJson { tokenizer, overrides });
    Ok(Some(Vocabulary { kind, tokens, prefix, suffix, json }))
}

/// Writes `text`, with its vocabulary padded to the `rows` of the embedding.
pub(crate) fn write(metadata: &mut Config, text: &TextSpec, rows: usize) -> Result<()> {
    let mut set = |key: &str, value: Value| {
        if !value.is_null() {
            metadata.set(key, value);
        }
    };
    let SamplingDefaults { temperature, top_k, top_p, min_p, repeat_penalty } = text.sampling;
    set("general.sampling.temp", json!(temperature));
    set("general.sampling.top_k", json!(top_k));
    set("general.sampling.top_p", json!(top_p));
    set("general.sampling.min_p", json!(min_p));
    set("general.sampling.penalty_repeat", json!(repeat_penalty));
    set("tokenizer.chat_template", json!(text.chat_template));

    let vocabulary = match &text.tokenizer {
        Some(TokenizerData::Vocabulary(vocabulary)) => Some(vocabulary),
        Some(TokenizerData::Json(_)) => return Err(invalid!("GGUF needs a vocabulary, not JSON")),
        None => None,
    };
    let named = |name: &str| {
        let wanted = text.named_tokens.get(name)?;
        vocabulary?.tokens.iter().position(|token| token.0 == *wanted).map(|id| id as u32)
    };
    // A template's `eos_token` is the first end token, so the tokenizer's own comes first.
    let mut ends = Vec::from_iter(named("eos_token"));
    ends.extend(text.end_tokens.iter().filter(|id| Some(**id) != named("eos_token")));
    END_KEYS.iter().zip(&ends).for_each(|(key, id)| set(key, json!(id)));
    let own = if text.end_tokens.is_empty() { &ends } else { &text.end_tokens };
    set(ALL_END_TOKENS, json!(Some(own).filter(|own| !own.is_empty())));
    let start = vocabulary.and_then(|v| v.prefix).or(named("bos_token")).or(text.start_token);
    set("tokenizer.ggml.bos_token_id", json!(start));
    set("tokenizer.ggml.unknown_token_id", json!(named("unk_token")));
    set("tokenizer.ggml.padding_token_id", json!(named("pad_token")));

    let Some(vocabulary) = vocabulary else {
        set("tokenizer.ggml.model", json!("none"));
        return Ok(());
    };
    let padding = (vocabulary.tokens.len()..).map(|_| (String::new(), TokenKind::Unused));
    let tokens = vocabulary.tokens.iter().cloned().chain(padding).take(rows).enumerate();
    let name = |id, token: String| if token.is_empty() { format!("[PAD{id}]") } else { token };
    let (texts, kinds): (Vec<_>, Vec<_>) =
        tokens.map(|(id, (token, kind))| (name(id, token), kind as u32)).unzip();
    set("tokenizer.ggml.tokens", json!(texts));
    set("tokenizer.ggml.token_type", json!(kinds));
    set("tokenizer.ggml.add_bos_token", json!(vocabulary.prefix.is_some()));
    set("tokenizer.ggml.add_eos_token", json!(vocabulary.suffix.is_some()));
    if let Some(TokenizerJson { tokenizer, overrides }) = &vocabulary.json {
        set("tokenizer.huggingface.json", json!(tokenizer));
        set(JSON_OVERRIDES, json!(overrides.to_string()));
    }
    match &vocabulary.kind {
        VocabularyKind::BytePair { merges, pre_tokenizer } => {
            set("tokenizer.ggml.model", json!("gpt2"));
            set("tokenizer.ggml.pre", json!(pre_tokenizer));
            set("tokenizer.ggml.merges", json!(merges));
        }
        VocabularyKind::SentencePiece { scores, space_prefix, markers_take_spaces } => {
            // llama.cpp knows this habit by the model's name.
            set("general.name", json!(markers_take_spaces.then_some("Phi-3")));
            let scores = scores.iter().copied().chain(std::iter::repeat(0.0)).take(rows);
            set("tokenizer.ggml.model", json!("llama"));
            set("tokenizer.ggml.scores", scores.collect());
            set("tokenizer.ggml.add_space_prefix", json!(space_prefix));
        }
    }
    Ok(())
}
