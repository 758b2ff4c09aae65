//! `/v1/chat/completions`.

use std::collections::BTreeMap;

use hotset::{Message, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    App,
    answer::{Dialect, Order, Part, Token, token_text},
    error::{Refusal, Result},
    parameters::{MOST_ALTERNATIVES, Parameters},
};

const DIALECT: Dialect = Dialect {
    id_prefix: "chatcmpl",
    objects: ["chat.completion", "chat.completion.chunk"],
    choice,
};

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: Value,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Turn {
    fn into_message(self) -> std::result::Result<Message, String> {
        // Clients send an answer back with its empty fields.
        if let Some((name, _)) =
            self.others.iter().find(|(_, value)| !value.is_null() && **value != json!([]))
        {
            return Err(format!("has a `{name}`, which is not supported"));
        }
        let role = match self.role.as_str() {
            "developer" => "system",
            role @ ("system" | "user" | "assistant") => role,
            other => return Err(format!("has the role `{other}`; use system, user or assistant")),
        };
        let content = match self.content {
            Value::String(text) => Some(text),
            Value::Array(parts) => parts
                .iter()
                .map(|part| part["text"].as_str().filter(|_| part["type"] == "text"))
                .collect(),
            _ => None,
        };
        Ok(Message::new(role, content.ok_or("has content that is not text")?))
    }
}

pub(crate) fn order(app: &App, parameters: &mut Parameters) -> Result<Order> {
    let wrong = |problem: String| Refusal::of_parameter("messages", problem);
    let turns = parameters.take::<Vec<Turn>>("messages")?.filter(|turns| !turns.is_empty());
    let turns = turns.ok_or_else(|| wrong("must list at least one message".into()))?;
    let messages = turns
        .into_iter()
        .map(|turn| turn.into_message().map_err(wrong))
        .collect::<Result<Vec<_>>>()?;
    let max_tokens = parameters.take("max_completion_tokens")?.or(parameters.take("max_tokens")?);
    let alternatives = match (
        parameters.take("logprobs")?,
        parameters.take_count("top_logprobs", 0..=MOST_ALTERNATIVES)?,
    ) {
        (Some(true), count) => count.or(Some(0)),
        (_, Some(1..)) => {
            return Err(Refusal::of_parameter("top_logprobs", "needs `logprobs` to be true"));
        }
        _ => None,
    };
    let prompt = Ok((app.model.generate(messages), None));
    Order::new(app, parameters, &DIALECT, [prompt].into_iter(), (max_tokens, alternatives))
}

fn choice(tokenizer: &Tokenizer, part: &Part, is_event: bool) -> Value {
    let entry = |id, logprob: Option<f32>| json!({"token": token_text(tokenizer, id), "logprob": logprob, "bytes": tokenizer.token_bytes(id)});
    let listed = |token: &Token| {
        let mut listed = entry(token.id, token.logprob);
        listed["top_logprobs"] =
            token.alternatives.iter().map(|&(id, logprob)| entry(id, Some(logprob))).collect();
        listed
    };
    let logprobs = part.tokens.as_ref().map(
        |tokens| json!({"content": tokens.iter().map(listed).collect::<Value>(), "refusal": null}),
    );
    let message = match part.offset {
        None => json!({"role": "assistant", "content": part.text, "refusal": null}),
        Some(_) => json!({"content": part.text}),
    };
    let key = if is_event { "delta" } else { "message" };
    json!({key: message, "logprobs": logprobs})
}
