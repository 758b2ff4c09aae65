//! Rendering a chat template as `transformers` does. A template comes with a model, and is untrusted.

use std::collections::BTreeMap;

use minijinja::{
    Environment, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::{Error, Message, Result};

/// Instructions that a template may run, and that it may add for each message and each byte.
const FUEL: (u64, u64, u64) = (1_000_000, 10_000, 16);
const LONGEST_TEMPLATE: usize = 1 << 20;

pub(crate) fn render(
    source: &str,
    named_tokens: &BTreeMap<String, String>,
    messages: &[Message],
) -> Result<String> {
    if source.len() > LONGEST_TEMPLATE {
        return Err(Error::Template(format!("it is past the limit of {LONGEST_TEMPLATE} bytes")));
    }
    let failed = |error: minijinja::Error| Error::Template(error.to_string());
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.map_err(failed)?);
    let bytes: usize = messages.iter().map(|message| message.content.len()).sum();
    environment.set_fuel(Some(FUEL.0 + FUEL.1 * messages.len() as u64 + FUEL.2 * bytes as u64));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |text: String| Err::<Value, _>(refusal(text)));
    environment.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(refusal)
    });
    environment.add_filter("tojson", to_json);

    let tokens =
        named_tokens.iter().map(|(name, text)| (name.as_str(), Value::from(text.as_str())));
    let context = tokens.chain([
        ("messages", Value::from(Serde(messages))),
        ("add_generation_prompt", Value::from(true)),
        ("tools", Value::from(())),
        ("documents", Value::from(())),
    ]);
    // These tags only mark the assistant's text for training.
    let source = [("generation", "if true"), ("endgeneration", "endif")].iter().fold(
        source.to_owned(),
        |source, (tag, plain)| {
            source
                .replace(&format!("% {tag} "), &format!("% {plain} "))
                .replace(&format!("%- {tag} "), &format!("%- {plain} "))
        },
    );
    environment.render_str(&source, Value::from_pairs(context)).map_err(failed)
}

fn refusal(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`. The built-in filter escapes HTML, and writes no spaces.
fn to_json(value: Value, options: Kwargs) -> Result<String, minijinja::Error> {
    const WIDEST_INDENT: usize = 64;
    let mut json = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(width) => {
            let formatter =
                PrettyFormatter::with_indent(&[b' '; WIDEST_INDENT][..width.min(WIDEST_INDENT)]);
            value.serialize(&mut Serializer::with_formatter(&mut json, formatter))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(refusal)?;
    String::from_utf8(json).map_err(refusal)
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> std::io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(
        &mut self,
        out: &mut W,
    ) -> std::io::Result<()> {
        out.write_all(b": ")
    }
}
