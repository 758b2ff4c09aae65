//! Pulls fields out of a text as JSON that is sure to fit a schema.
//!
//! `cargo run --release --features hub,grammar --example extract -- SmolLM2-135M-Instruct "Ada, 36, lives in London."`

use std::env;

use hotset::{Grammar, Message};

const SCHEMA: &str = r#"{"type": "object", "additionalProperties": false, "required": ["name", "age", "city"],
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "city": {"type": "string", "maxLength": 40}}}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, text] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model and a text".into());
    };
    let request =
        Message::user(format!("Give the name, age and city in this text as JSON.\n\n{text}"));
    let answer =
        hotset::Model::open(model)?.chat(&[request]).grammar(Grammar::JsonSchema(SCHEMA.into()));
    println!("{}", answer.temperature(0.0).complete()?.text);
    Ok(())
}
