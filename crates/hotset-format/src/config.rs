//! Typed access to a model's config, in the vocabulary of `transformers`.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{
    Result,
    error::{invalid, unsupported, within},
};

/// A JSON object in which `null` counts as absent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pub values: Map<String, Value>,
    /// Whether it was translated from GGUF metadata, where some options are implied.
    pub from_gguf: bool,
}

impl Config {
    pub fn from_json(text: &str) -> Result<Self> {
        let values = serde_json::from_str(text).map_err(|e| invalid!("not a JSON object: {e}"))?;
        Ok(Self { values, from_gguf: false })
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.to_owned(), value.into());
    }

    /// Gives `key` the value of `other`, if that has one.
    pub fn alias(&mut self, other: &str, key: &str) {
        if let Some(value) = self.get(other).cloned() {
            self.set(key, value);
        }
    }

    /// This config with the entries of `object` on top.
    pub fn overlaid(&self, object: Option<&Value>) -> Self {
        let mut merged = self.clone();
        merged.values.extend(object.and_then(Value::as_object).cloned().unwrap_or_default());
        merged
    }

    pub fn parse<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| T::deserialize(value).map_err(|e| invalid!("`{key}` is wrong: {e}"));
        self.get(key).map(parse).transpose()
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        let text = |value| Value::as_str(value).ok_or_else(|| invalid!("`{key}` must be text"));
        self.get(key).map(text).transpose()
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.parse(key)?.unwrap_or(false))
    }

    /// A whole number from 1 to `limit`. Zero counts as absent, as it does in GGUF.
    pub fn optional_count(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        let count = self.parse::<u64>(key)?.filter(|count| *count > 0);
        count.map(|count| within(&format!("`{key}`"), count, limit)).transpose()
    }

    pub fn count(&self, key: &str, limit: usize) -> Result<usize> {
        self.optional_count(key, limit)?.ok_or_else(|| invalid!("`{key}` is missing or zero"))
    }

    pub fn number_or(&self, key: &str, default: f64) -> Result<f64> {
        Ok(self.parse(key)?.unwrap_or(default))
    }

    pub fn positive_or(&self, key: &str, default: f32) -> Result<f32> {
        match self.number_or(key, default.into())? as f32 {
            value if value > 0.0 && value.is_finite() => Ok(value),
            value => Err(invalid!("`{key}` must be positive, not {value}")),
        }
    }

    /// Refuses an option that changes the maths, unless it is off.
    pub fn refuse(&self, key: &str) -> Result<()> {
        match self.get(key) {
            Some(value) if value.as_f64() == Some(0.0) => Ok(()),
            _ => self.refuse_unless(key, false),
        }
    }

    /// Refuses an option that changes the maths, unless it has the value that is implemented.
    pub fn refuse_unless(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        match self.get(key) {
            Some(value) if *value != implemented.into() => {
                Err(unsupported!("the option `{key}` = {:.80} is not supported", value.to_string()))
            }
            _ => Ok(()),
        }
    }
}
