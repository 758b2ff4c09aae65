//! Exporting a model with calibrated rounding.

use std::{path::Path, sync::Arc};

use hotset_calibrate::{Shrinker, Source, Target};
use hotset_format::{Precision, export, export_size};

use crate::{
    Accuracy, Error, Info, Location, Options, Result, Tokenizer,
    device::Opened,
    files::{Need, locate},
};

/// The most that an exported file may take.
#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// What this machine's caches hold, beside the KV cache of 256 positions or of the context
    /// that the options name.
    Cache,
    /// This many bytes.
    Bytes(usize),
}

/// How to shrink a model. By default it takes the options' types, and writes its own text.
#[derive(Clone, Debug, Default)]
pub struct Shrink {
    /// Text to calibrate on, beside the model's own.
    pub text: Option<String>,
    /// Choose each tensor's type to lose the least within this.
    pub fit: Option<Budget>,
}

impl Options {
    /// Like [`Self::export`], but chooses each block's values from real activations, which takes
    /// minutes. `report` is given each stage's name, the parts done and the parts in all. Returns how
    /// the result compares with the original, on other text that the model wrote.
    pub fn shrink(
        &self,
        model: impl Into<Location>,
        output: impl AsRef<Path>,
        how: &Shrink,
        report: impl Fn(&str, usize, usize) + Sync,
    ) -> Result<Accuracy> {
        let source = locate(model.into(), Need::Everything, self)?;
        let (original, text) =
            (Arc::new(source.checkpoint()?), Tokenizer::for_gguf(source.text()?)?);
        let unchanged = export_size(&original, &text, Precision::default(), output.as_ref())?;
        let info = Info::new(&original, &self.clone().require_cache(false), (&Opened::Cpu, None))?;
        let target = match how.fit {
            None => Target::Types(self.plan.precision),
            Some(Budget::Bytes(budget)) => Target::Size { budget, unchanged },
            Some(Budget::Cache) => {
                let kv = info.plan.total(|worker| worker.kv_bytes)
                    * self.plan.context.unwrap_or(256) as u64;
                Target::Size {
                    budget: info.plan.total(|worker| worker.budget).saturating_sub(kv) as usize,
                    unchanged,
                }
            }
        };

        let tokenizer = Tokenizer::new(text.clone());
        let vocab = tokenizer.as_ref().map_or(info.spec.vocab, Tokenizer::vocab_size);
        let tokens = how
            .text
            .as_ref()
            .map(|own| tokenizer?.encode(&own.replace("\r\n", "\n"), false))
            .transpose()?;
        if how.text.as_ref().is_some_and(|own| own.trim().is_empty()) {
            return Err(Error::invalid(
                "the calibration text is empty; without one, the model writes its own",
            ));
        }
        let tokens = tokens
            .into_iter()
            .flatten()
            .filter(|token| (*token as usize) < info.spec.vocab)
            .collect();
        let source = Source {
            tokens,
            start: text.start_token.filter(|token| (*token as usize) < info.spec.vocab),
            vocab,
        };

        let report = &|progress: hotset_calibrate::Progress| {
            report(progress.stage, progress.done, progress.total)
        };
        let shrinker =
            Shrinker { original, options: self.plan.clone(), kernels: self.kernels()?, report };
        let (shrunk, accuracy) = shrinker.shrink(&source, target)?;
        export(&shrunk, &text, Precision::default(), output.as_ref())?;
        Ok(accuracy)
    }
}
