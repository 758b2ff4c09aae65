//! `hotset._native`: the facade in Python's types. The package's Python half gives it its API.

mod convert;
mod process;

use std::{path::PathBuf, sync::Mutex};

use convert::{Completion, Opening, Prompt, Sampling, Score, outcomes, raise};
use hotset::{Generate, Model};
use numpy::{IntoPyArray, PyArray2, PyArrayMethods};
use process::{Interruption, OfProcess, interruptibly};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

#[pyclass(frozen, module = "hotset._native")]
struct Engine(OfProcess<Model>);

#[pyclass(frozen, module = "hotset._native")]
struct Stream(OfProcess<Mutex<hotset::Stream>>, Interruption);

impl Engine {
    /// Runs `work` without the GIL, on a model that gives way to Ctrl-C.
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Model) -> hotset::Result<T> + Send,
    ) -> PyResult<T> {
        let interruption = Interruption::default();
        let model = interruption.watch(self.0.get()?);
        let result = py.detach(|| work(&model));
        interruption.raise().and(result.map_err(raise))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, model: PathBuf, opening: Opening) -> PyResult<Self> {
        let options = opening.options()?;
        let open = move || {
            let model = options.open(model)?;
            // A model without a tokenizer still works on ids.
            drop(model.tokenizer().map(hotset::Tokenizer::prepare));
            Ok(model)
        };
        Ok(Self(OfProcess::new(interruptibly(py, open)?.map_err(raise)?)))
    }

    /// The context, the vocabulary, the number of workers, and where the weights live.
    fn info(&self) -> PyResult<(usize, usize, usize, String)> {
        let info = self.0.get()?.info();
        Ok((
            info.plan.context,
            info.spec.vocab,
            info.plan.workers.len(),
            info.placement.to_string(),
        ))
    }

    fn encode(&self, py: Python<'_>, prompt: Prompt, special: bool) -> PyResult<Vec<u32>> {
        self.run(py, |model| match prompt.0 {
            hotset::Prompt::Text(text) => Ok(model.tokenizer()?.encode(&text, special)?),
            other => other.tokens(model),
        })
    }

    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        self.run(py, |model| model.decode(&tokens))
    }

    fn complete<'py>(
        &self,
        py: Python<'py>,
        prompts: Vec<Prompt>,
        sampling: Sampling<'py>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let set_up = sampling.setter()?;
        let results = self.run(py, |model| {
            let generations = prompts.into_iter().map(|prompt| set_up(model.generate(prompt.0)));
            Generate::complete_all(generations).map(unless_cancelled).collect()
        })?;
        outcomes(py, results, Completion::new)
    }

    fn stream(&self, py: Python<'_>, prompt: Prompt, sampling: Sampling<'_>) -> PyResult<Stream> {
        let (set_up, interruption) = (sampling.setter()?, Interruption::default());
        let model = interruption.watch(self.0.get()?);
        let stream = py.detach(|| set_up(model.generate(prompt.0)).start()).map_err(raise)?;
        Ok(Stream(OfProcess::new(Mutex::new(stream)), interruption))
    }

    fn score<'py>(&self, py: Python<'py>, texts: Vec<Prompt>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let texts = texts.into_iter().map(|text| text.0);
        let results =
            self.run(py, |model| model.score_all(texts).map(unless_cancelled).collect())?;
        outcomes(py, results, Score::new)
    }

    fn choose(
        &self,
        py: Python<'_>,
        prompt: Prompt,
        labels: Vec<String>,
    ) -> PyResult<Vec<(String, f64, f64)>> {
        let choices = self.run(py, |model| model.choose(prompt.0, &labels))?;
        Ok(choices
            .into_iter()
            .map(|choice| (choice.label, choice.logprob, choice.probability))
            .collect())
    }

    fn logits<'py>(
        &self,
        py: Python<'py>,
        prompt: Prompt,
        last_only: bool,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let vocab = self.0.get()?.info().spec.vocab;
        let logits = self.run(py, |model| {
            let (tokens, mut sequence, mut logits) =
                (prompt.0.start(model)?, model.sequence()?, Vec::new());
            let (before, wanted) = tokens.split_at(if last_only { tokens.len() - 1 } else { 0 });
            sequence.feed(before)?;
            sequence.feed_with_logits(wanted, |row| logits.extend(row)).map(|()| logits)
        })?;
        let rows = logits.len() / vocab;
        logits.into_pyarray(py).reshape([rows, vocab])
    }
}

/// A cancellation ends a whole batch, where any other failure is of one row.
fn unless_cancelled<T>(result: hotset::Result<T>) -> hotset::Result<hotset::Result<T>> {
    match result {
        Err(error) if error.is_cancelled() => Err(error),
        other => Ok(other),
    }
}

#[pymethods]
impl Stream {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let stream = self.0.get()?;
        let piece =
            py.detach(|| stream.try_lock().ok().map(|mut stream| stream.next().transpose()));
        self.1.raise()?;
        piece
            .ok_or_else(|| PyRuntimeError::new_err("another thread is reading this stream"))?
            .map_err(raise)
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Engine>()?;
    module.add_class::<Stream>()
}
