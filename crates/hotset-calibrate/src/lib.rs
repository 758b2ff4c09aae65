//! Shrinking a model well: choosing each block's values from real activations, and each tensor's
//! type within a size. The blocks are ggml's standard ones.
#![forbid(unsafe_code)]

mod algebra;
mod fit;
mod layers;
mod measure;
mod rounding;
mod text;

use std::{collections::BTreeMap, sync::Arc};

use hotset_format::{Checkpoint, DType, Precision, Weight};
use hotset_kernels::Kernels;
use hotset_plan::Plan;
use hotset_runtime::{Accuracy, Engine};
use hotset_topology::Machine;
pub use text::Source;

/// The result of shrinking.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be shrunk.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No usable choice of types is small enough.
    #[error("nothing usable fits {}; the smallest size that would work is {} (--fit {smallest})", size(*.budget), size(*.smallest))]
    TooSmall {
        /// The bytes that were allowed.
        budget: usize,
        /// The fewest that would do.
        smallest: usize,
    },
    /// The model's options cannot be met.
    #[error(transparent)]
    Plan(#[from] hotset_plan::Error),
    /// The model could not be run.
    #[error(transparent)]
    Run(#[from] hotset_runtime::Error),
}

fn size(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().iec().to_string()
}

/// Which types the weights are to take.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// These.
    Types(Precision),
    /// Those that lose the least within a file of `budget` bytes.
    Size {
        /// The most bytes.
        budget: usize,
        /// The file's bytes with every type left as it is.
        unchanged: usize,
    },
}

/// How far one stage of the work has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// What is being done.
    pub stage: &'static str,
    /// The parts that are finished.
    pub done: usize,
    /// The parts in all.
    pub total: usize,
}

type Types = BTreeMap<Weight, DType>;

/// A model, and how to run it.
pub struct Shrinker<'a> {
    /// The model as it is.
    pub original: Arc<Checkpoint>,
    /// Where to run it. Its precision is not used.
    pub options: hotset_plan::Options,
    /// On what.
    pub kernels: Kernels,
    /// Called as the work goes on.
    pub report: &'a (dyn Fn(Progress) + Sync),
}

impl Shrinker<'_> {
    /// Returns the smaller model, and how it compares with the original on text that was held out.
    pub fn shrink(&self, source: &Source, target: Target) -> Result<(Checkpoint, Accuracy)> {
        let held_out = self.held_out_text(source)?;
        let types = match target {
            Target::Types(precision) => self.types_under(precision),
            Target::Size { budget, unchanged } => self.fit(&held_out, budget, unchanged)?,
        };
        let mut shrunk = self.converted(&types);
        if types.iter().any(|(weight, dtype)| self.is_rounded(weight, *dtype)) {
            self.calibrate(&mut shrunk, &self.calibration_text(source)?)?;
        }
        let accuracy = self.compare(&shrunk, &held_out)?;
        Ok((shrunk, accuracy))
    }

    /// As in a GGUF, where rows that are not whole blocks stay in 16 bits.
    fn types_under(&self, precision: Precision) -> Types {
        let dtype = |weight: Weight| (weight, self.original.gguf_dtype(&weight, precision));
        self.original.program().weights().into_iter().map(dtype).collect()
    }

    fn is_rounded(&self, weight: &Weight, dtype: DType) -> bool {
        dtype.block_len() > 1 && dtype != self.original.tensor(weight).dtype()
    }

    /// The model in `types`, by plain rounding.
    fn converted(&self, types: &Types) -> Checkpoint {
        let mut model = Checkpoint::clone(&self.original);
        types.iter().for_each(|(weight, dtype)| {
            model.set(weight, self.original.tensor(weight).to_dtype(*dtype))
        });
        model
    }

    fn load(&self, model: Arc<Checkpoint>) -> Result<Engine> {
        let (precision, stored) = (Precision::default(), |weight: &_| model.tensor(weight).dtype());
        let options = hotset_plan::Options {
            precision,
            full_head: true,
            require_cache: false,
            ..self.options.clone()
        };
        let plan = Plan::new(model.spec(), &stored, &Machine::detect(), &options)?;
        Ok(Engine::load(model, plan, self.kernels)?)
    }
}
