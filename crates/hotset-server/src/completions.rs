//! `/v1/completions`.

use hotset::{Prompt, Tokenizer};
use serde_json::{Map, Value, json};

use crate::{
    App,
    answer::{Dialect, Order, Part, Token, token_text},
    error::{Refusal, Result},
    parameters::{MOST_ALTERNATIVES, Parameters},
};

const DIALECT: Dialect = Dialect { id_prefix: "cmpl", objects: ["text_completion"; 2], choice };
/// As at OpenAI.
const USUAL_TOKENS: usize = 16;

pub(crate) fn order(app: &App, parameters: &mut Parameters) -> Result<Order> {
    let texts =
        parameters.take_list("prompt").map(|all| all.into_iter().map(Prompt::Text).collect());
    let prompts = texts.or_else(|| {
        Some(parameters.take_list("prompt")?.into_iter().map(Prompt::Tokens).collect())
    });
    let prompts = prompts.filter(|all: &Vec<Prompt>| !all.is_empty());
    let prompts = prompts.ok_or_else(|| {
        Refusal::of_parameter("prompt", "must be a text or token ids, or a list of either")
    })?;
    let echoes = parameters.take("echo")?.unwrap_or(false);
    let prompts = prompts.into_iter().map(|prompt| {
        let echo = match &prompt {
            Prompt::Text(text) if echoes => Some(text.clone()),
            Prompt::Tokens(tokens) if echoes => Some(app.model.decode(tokens)?),
            _ => None,
        };
        Ok((app.model.generate(prompt), echo))
    });
    let max_tokens = parameters.take("max_tokens")?.or(Some(USUAL_TOKENS));
    let alternatives = parameters.take_count("logprobs", 0..=MOST_ALTERNATIVES)?;
    Order::new(app, parameters, &DIALECT, prompts, (max_tokens, alternatives))
}

fn choice(tokenizer: &Tokenizer, part: &Part, _is_event: bool) -> Value {
    let likeliest = |token: &Token| {
        let mut likeliest = Map::new();
        for &(id, logprob) in token.alternatives.iter().chain([&(token.id, token.logprob?)]) {
            likeliest.entry(token_text(tokenizer, id)).or_insert(logprob.into());
        }
        Some(likeliest)
    };
    let logprobs = |tokens: &Vec<Token>| {
        json!({
            "tokens": tokens.iter().map(|token| token_text(tokenizer, token.id)).collect::<Value>(),
            "token_logprobs": tokens.iter().map(|token| token.logprob).collect::<Value>(),
            "top_logprobs": tokens.iter().map(likeliest).collect::<Value>(),
            "text_offset": offsets(tokenizer, part, tokens),
        })
    };
    json!({"text": part.text, "logprobs": part.tokens.as_ref().map(logprobs)})
}

/// The character of the choice's text at which each token starts.
fn offsets(tokenizer: &Tokenizer, part: &Part, tokens: &[Token]) -> Vec<usize> {
    let mut rest = part.text.as_bytes();
    let mut characters = part.offset.unwrap_or(0);
    let start = |token: &Token| {
        let (start, bytes) = (characters, tokenizer.token_bytes(token.id));
        // The text lacks a space that the tokenizer added, and may have a special token's name.
        let name = tokenizer.token_name(token.id).unwrap_or_default().as_bytes();
        let forms = [&bytes[..], bytes.strip_prefix(b" ").unwrap_or_default(), name];
        let own = forms
            .into_iter()
            .find(|form| !form.is_empty() && rest.starts_with(form))
            .unwrap_or_default();
        characters += own.iter().filter(|byte| **byte & 0xc0 != 0x80).count();
        rest = &rest[own.len()..];
        start
    };
    tokens.iter().map(start).collect()
}
