//! A request's parameters. Each is taken as it is understood, and any that is left is refused.

use std::{collections::BTreeMap, ops::RangeInclusive};

use axum::http::StatusCode;
use hotset::{Generate, Grammar};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};

use crate::error::{Refusal, Result};

const MOST_STOPS: usize = 32;
const LONGEST_STOP: usize = 1024;
pub(crate) const MOST_ALTERNATIVES: usize = 20;

/// These cannot change an answer. There is one model, whatever a client calls it.
const HARMLESS: [&str; 10] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "cache_prompt",
];

/// Whether `value` leaves a feature that is not supported off.
fn is_off(name: &str, value: &Value) -> bool {
    match name {
        "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
        "best_of" => *value == 1,
        "suffix" => *value == "",
        "logit_bias" => *value == json!({}),
        "tools" | "functions" => *value == json!([]),
        "tool_choice" | "function_call" => *value == "none" || *value == "auto",
        "modalities" => *value == json!(["text"]),
        _ => false,
    }
}

pub(crate) struct Parameters(BTreeMap<String, Box<RawValue>>);

impl Parameters {
    pub fn new(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut all: BTreeMap<String, Box<RawValue>> =
            serde_json::from_slice(body).map_err(|error| {
                Refusal::new(
                    StatusCode::BAD_REQUEST,
                    "invalid_json",
                    format!("the body must be a JSON object: {:.200}", error.to_string()),
                )
            })?;
        all.retain(|_, value| value.get() != "null");
        Ok(Self(all))
    }

    pub fn has_grammar(&self) -> bool {
        self.0.contains_key("response_format") || self.0.contains_key("regex")
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let parse = |raw: Box<RawValue>| serde_json::from_str(raw.get());
        self.0
            .remove(name)
            .map(parse)
            .transpose()
            .map_err(|error| Refusal::of_parameter(name, format!("is wrong: {error}")))
    }

    /// A parameter that may be one value, or a list of them. It is left if it is neither.
    pub fn take_list<T: DeserializeOwned>(&mut self, name: &str) -> Option<Vec<T>> {
        let text = self.0.get(name)?.get();
        let list = serde_json::from_str(text)
            .map(|one| vec![one])
            .or_else(|_| serde_json::from_str(text))
            .ok()?;
        self.0.remove(name).map(|_| list)
    }

    pub fn take_count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        match self.take(name)? {
            Some(count) if !range.contains(&count) => Err(Refusal::of_parameter(
                name,
                format!("must be from {} to {}, not {count}", range.start(), range.end()),
            )),
            count => Ok(count),
        }
    }

    /// Takes what both endpoints share, as a change to any generation.
    pub fn take_sampling(&mut self) -> Result<impl Fn(Generate) -> Generate + use<>> {
        let (temperature, top_p, min_p) = (
            self.take::<f32>("temperature")?,
            self.take::<f32>("top_p")?,
            self.take::<f32>("min_p")?,
        );
        // Other servers turn it off with -1.
        let top_k = self.take::<isize>("top_k")?.map(|count| count.max(0) as usize);
        let penalty = self.take::<f32>("repetition_penalty")?.or(self.take("repeat_penalty")?);
        let (ignore_eos, grammar) =
            (self.take("ignore_eos")?.unwrap_or(false), self.take_grammar()?);
        let speculate = self.take("speculate")?.unwrap_or(true);
        let stops: Vec<String> = self.take_list("stop").unwrap_or_default();
        if self.0.contains_key("stop")
            || stops.len() > MOST_STOPS
            || stops.iter().any(|stop| stop.len() > LONGEST_STOP)
        {
            return Err(Refusal::of_parameter(
                "stop",
                format!("must be up to {MOST_STOPS} strings of up to {LONGEST_STOP} bytes"),
            ));
        }
        Ok(move |generate: Generate| {
            let generate = generate
                .temperature(temperature)
                .top_p(top_p)
                .min_p(min_p)
                .top_k(top_k)
                .repeat_penalty(penalty);
            stops.iter().fold(
                generate.ignore_eos(ignore_eos).speculate(speculate).grammar(grammar.clone()),
                Generate::stop,
            )
        })
    }

    fn take_grammar(&mut self) -> Result<Option<Grammar>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Format {
            r#type: String,
            json_schema: Option<Named>,
        }
        #[derive(Deserialize)]
        struct Named {
            schema: Box<RawValue>,
        }
        let schema = match self.take("response_format")? {
            None => None,
            Some(Format { r#type, json_schema }) => match (r#type.as_str(), json_schema) {
                ("text", None) => None,
                ("json_object", None) => Some(r#"{"type": "object"}"#.into()),
                ("json_schema", Some(named)) => Some(named.schema.get().into()),
                _ => {
                    return Err(Refusal::of_parameter(
                        "response_format",
                        "must be `text`, `json_object`, or `json_schema` with a schema",
                    ));
                }
            },
        };
        match (schema, self.take::<String>("regex")?.map(Into::into)) {
            (Some(_), Some(_)) => {
                Err(Refusal::of_parameter("regex", "cannot go with `response_format`"))
            }
            (schema, regex) => Ok(schema.map(Grammar::JsonSchema).or(regex.map(Grammar::Regex))),
        }
    }

    pub fn refuse_the_rest(self) -> Result<()> {
        const LONGEST_OFF: usize = 64;
        let matters = |(name, raw): &(String, Box<RawValue>)| {
            let value = Some(raw.get())
                .filter(|text| text.len() <= LONGEST_OFF)
                .and_then(|text| serde_json::from_str(text).ok());
            !HARMLESS.contains(&name.as_str()) && !value.is_some_and(|value| is_off(name, &value))
        };
        self.0.into_iter().find(matters).map_or(Ok(()), |(name, _)| {
            Err(Refusal::of_parameter(&name, "is not supported; leave it out"))
        })
    }
}
