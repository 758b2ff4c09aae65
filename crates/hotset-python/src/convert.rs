//! Between Python's values and the facade's.

use std::{fmt::Display, str::FromStr};

use bytesize::ByteSize;
use hotset::{Generate, Grammar, Message, Options, hardware::Machine};
use numpy::{IntoPyArray, PyArray1};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyFileNotFoundError, PyRuntimeError, PyValueError},
    prelude::*,
    types::PyString,
};

use crate::Engine;

pub fn raise(error: hotset::Error) -> PyErr {
    match error {
        hotset::Error::NotFound(message) => PyFileNotFoundError::new_err(message),
        _ if error.is_bad_input() || matches!(error, hotset::Error::Format(_)) => {
            PyValueError::new_err(error.to_string())
        }
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// Each result as its value, or as its exception.
pub fn outcomes<'py, T, V: IntoPyObject<'py>>(
    py: Python<'py>,
    results: Vec<hotset::Result<T>>,
    convert: fn(Python<'py>, T) -> V,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let outcome = |result| match result {
        Ok(value) => convert(py, value).into_bound_py_any(py),
        Err(error) => raise(error).into_bound_py_any(py),
    };
    results.into_iter().map(outcome).collect()
}

/// A text, a list of ids, or a list of roles with their contents.
pub struct Prompt(pub hotset::Prompt);

impl FromPyObject<'_, '_> for Prompt {
    type Error = PyErr;

    fn extract(prompt: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self(if prompt.is_instance_of::<PyString>() {
            prompt.extract::<String>()?.into()
        } else if let Ok(tokens) = prompt.extract::<Vec<u32>>() {
            tokens.into()
        } else {
            let turns: Vec<(String, String)> = prompt.extract()?;
            turns
                .into_iter()
                .map(|(role, content)| Message::new(role, content))
                .collect::<Vec<_>>()
                .into()
        }))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Opening {
    dtype: Option<String>,
    head_dtype: Option<String>,
    threads: Option<usize>,
    cores: Option<String>,
    ctx: Option<usize>,
    isa: Option<String>,
    require_cache: bool,
    kv_memory: Option<usize>,
    ram: Option<String>,
    device: Option<String>,
    vram: Option<String>,
    gpu_only: bool,
}

fn parse<T: FromStr<Err: Display>>(text: &Option<String>) -> PyResult<Option<T>> {
    text.as_deref()
        .map(T::from_str)
        .transpose()
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

impl Opening {
    pub fn options(&self) -> PyResult<Options> {
        let allowed = || {
            let setting = std::env::var("OMP_NUM_THREADS").ok().filter(|_| self.cores.is_none())?;
            let count: usize =
                setting.split(',').next()?.trim().parse().ok().filter(|count| *count > 0)?;
            Some(count.min(Machine::detect().parallelism))
        };
        Ok(Options::new()
            .dtype(parse::<hotset::DType>(&self.dtype)?)
            .head_dtype(parse::<hotset::DType>(&self.head_dtype)?)
            .isa(parse::<hotset::Isa>(&self.isa)?)
            .cores(parse::<hotset::CpuList>(&self.cores)?)
            // Python programs often run several to a machine, so only named cores are known to be ours.
            .pin(self.cores.is_some())
            .threads(self.threads.or_else(allowed))
            .context(self.ctx)
            .kv_memory(self.kv_memory)
            .ram(parse::<ByteSize>(&self.ram)?.map(|size| size.0))
            .device(parse(&self.device)?.unwrap_or_default())
            .vram(parse::<ByteSize>(&self.vram)?.map(|size| size.0))
            .gpu_only(self.gpu_only)
            .require_cache(self.require_cache))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Sampling<'py> {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
    ignore_eos: bool,
    speculate: bool,
    logprobs: Option<usize>,
    schema: Option<String>,
    regex: Option<String>,
    draft: Option<Bound<'py, Engine>>,
}

impl Sampling<'_> {
    pub fn setter(self) -> PyResult<impl Fn(Generate) -> Generate + Send + Sync + use<>> {
        let draft = self.draft.map(|draft| draft.get().0.get().cloned()).transpose()?;
        let grammar = self
            .schema
            .map(|text| Grammar::JsonSchema(text.into()))
            .or(self.regex.map(|text| Grammar::Regex(text.into())));
        Ok(move |generate: Generate| {
            let generate =
                self.stop.iter().fold(draft.iter().fold(generate, Generate::draft), Generate::stop);
            let generate = generate
                .temperature(self.temperature)
                .top_k(self.top_k)
                .top_p(self.top_p)
                .min_p(self.min_p);
            let generate = generate
                .repeat_penalty(self.repeat_penalty)
                .seed(self.seed)
                .max_tokens(self.max_tokens);
            generate
                .ignore_eos(self.ignore_eos)
                .speculate(self.speculate)
                .logprobs(self.logprobs)
                .grammar(grammar.clone())
        })
    }
}

#[derive(IntoPyObject)]
pub struct Completion<'py> {
    text: String,
    tokens: Vec<u32>,
    logprobs: Bound<'py, PyArray1<f32>>,
    alternatives: Vec<Vec<(u32, f32)>>,
    prompt_tokens: usize,
    finish_reason: &'static str,
}

impl<'py> Completion<'py> {
    pub fn new(py: Python<'py>, completion: hotset::Completion) -> Self {
        let hotset::Completion {
            text, tokens, logprobs, alternatives, prompt_tokens, finish, ..
        } = completion;
        Self {
            text,
            tokens,
            logprobs: logprobs.into_pyarray(py),
            alternatives,
            prompt_tokens,
            finish_reason: finish.name(),
        }
    }
}

#[derive(IntoPyObject)]
pub struct Score<'py> {
    logprob: f64,
    perplexity: f64,
    tokens: Vec<u32>,
    logprobs: Bound<'py, PyArray1<f32>>,
}

impl<'py> Score<'py> {
    pub fn new(py: Python<'py>, score: hotset::Score) -> Self {
        let (logprob, perplexity) = (score.logprob(), score.perplexity().unwrap_or(f64::NAN));
        Self {
            logprob,
            perplexity,
            tokens: score.tokens,
            logprobs: score.logprobs.into_pyarray(py),
        }
    }
}
