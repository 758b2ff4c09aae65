//! How to open a model.

use std::{path::Path, sync::Arc};

use hotset_format::export;
use hotset_kernels::Kernels;

use crate::{
    CpuList, DType, Device, Download, Info, Isa, Location, Model, Result, Tokenizer,
    device::Opened,
    files::{Need, Progress, locate},
    hardware::Machine,
};

/// Where and in what precision a model runs. The defaults are faithful to the checkpoint.
///
/// ```no_run
/// use hotset::{DType, Options};
///
/// let model = Options::new().dtype(DType::Q8_0).threads(2).open("models/pythia-14m")?;
/// # Ok::<(), hotset::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(crate) plan: hotset_plan::Options,
    pub(crate) kv_memory: Option<usize>,
    pub(crate) ram: Option<u64>,
    pub(crate) device: Device,
    pub(crate) vram: Option<u64>,
    pub(crate) gpu_only: bool,
    pub(crate) lazy: bool,
    pub(crate) machine: Option<Machine>,
    isa: Option<Isa>,
    pub(crate) progress: Option<Progress>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs on these logical CPUs, a worker on each.
    pub fn cores(mut self, cores: impl Into<Option<CpuList>>) -> Self {
        self.plan.cores = cores.into();
        self
    }

    /// Runs this many workers. The calling thread is one of them.
    pub fn threads(mut self, threads: impl Into<Option<usize>>) -> Self {
        self.plan.threads = threads.into();
        self
    }

    /// Whether to pin the workers, as by default. Turn it off where other processes share the cores.
    pub fn pin(mut self, pinned: bool) -> Self {
        self.plan.unpinned = !pinned;
        self
    }

    /// Whether the first pass may read the weights straight from their files, and leave their loading
    /// to the second. The first token then comes sooner, which suits a program that makes one call.
    pub fn lazy(mut self, lazy: bool) -> Self {
        self.lazy = lazy;
        self
    }

    /// Bounds the KV caches of all calls together, by default at 2 GiB or one whole context,
    /// whichever is more, and always at what [`Self::ram`] leaves. Past it, newer calls wait. The oldest always runs.
    pub fn kv_memory(mut self, bytes: impl Into<Option<usize>>) -> Self {
        self.kv_memory = bytes.into();
        self
    }

    /// Bounds the memory of the whole process, by default at what the system and any cgroup have to
    /// spare. Weights that do not fit are read from disk as they are needed, with the same logits.
    pub fn ram(mut self, bytes: impl Into<Option<u64>>) -> Self {
        self.ram = bytes.into();
        self
    }

    /// Computes on this device.
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Bounds the GPU memory that the model takes, by default at seven eighths of a card's, or half of
    /// [`Self::ram`] where the GPU shares that. The other weights wait in RAM or on disk.
    pub fn vram(mut self, bytes: impl Into<Option<u64>>) -> Self {
        self.vram = bytes.into();
        self
    }

    /// Has a GPU compute every step, so that logits do not depend on [`Self::vram`]. By default the
    /// CPU takes some steps of generating, where it reads their weights faster than the bus carries them.
    pub fn gpu_only(mut self, only: bool) -> Self {
        self.gpu_only = only;
        self
    }

    /// Has [`Self::info`] plan for another machine. Loading always plans for this one.
    pub fn machine(mut self, machine: impl Into<Option<Machine>>) -> Self {
        self.machine = machine.into();
        self
    }

    /// Limits sequences to this many tokens. Memory grows with use either way.
    pub fn context(mut self, tokens: impl Into<Option<usize>>) -> Self {
        self.plan.context = tokens.into();
        self
    }

    /// Converts the layers' matrices to one of [`DType::WRITABLE`].
    pub fn dtype(mut self, dtype: impl Into<Option<DType>>) -> Self {
        self.plan.precision.dtype = dtype.into();
        self
    }

    /// Converts the head and the embedding. Beside a block `dtype` they default to 16 bits.
    pub fn head_dtype(mut self, dtype: impl Into<Option<DType>>) -> Self {
        self.plan.precision.head_dtype = dtype.into();
        self
    }

    /// Uses this instruction set, not the best that the CPU has.
    pub fn isa(mut self, isa: impl Into<Option<Isa>>) -> Self {
        self.isa = isa.into();
        self
    }

    /// Refuses a model unless its weights and a whole context fit the caches.
    pub fn require_cache(mut self, required: bool) -> Self {
        self.plan.require_cache = required;
        self
    }

    /// Plans for reading the whole head at every token, as scoring does. By default, generation
    /// reads a low-bit copy and then only the rows that could win, which gives the same tokens.
    pub fn full_head(mut self, full: bool) -> Self {
        self.plan.full_head = full;
        self
    }

    /// Calls `report` as files are downloaded.
    pub fn on_download(mut self, report: impl Fn(Download<'_>) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }

    /// Loads `model`: a path, or any other [`Location`].
    pub fn open(&self, model: impl Into<Location>) -> Result<Model> {
        Model::load(&locate(model.into(), Need::Everything, self)?, &self.clone().machine(None))
    }

    /// Plans `model` without loading its weights. A `config.json` will do.
    pub fn info(&self, model: impl Into<Location>) -> Result<Info> {
        let (source, device) = (locate(model.into(), Need::Outline, self)?, Opened::new(self)?);
        let place = (&device, self.memory());
        match source.outline()? {
            Some((spec, dtype)) => Info::of_spec(&spec, &|_| dtype, self, place),
            None => Info::new(&source.checkpoint()?, self, place),
        }
    }

    /// Loads only the tokenizer of `model`.
    pub fn tokenizer(&self, model: impl Into<Location>) -> Result<Tokenizer> {
        Ok(Tokenizer::new(locate(model.into(), Need::Text, self)?.text()?)?)
    }

    /// Writes `model` as a GGUF file in these options' types. `output` appears only when complete.
    pub fn export(&self, model: impl Into<Location>, output: impl AsRef<Path>) -> Result<()> {
        let source = locate(model.into(), Need::Everything, self)?;
        let (checkpoint, text) = (source.checkpoint()?, Tokenizer::for_gguf(source.text()?)?);
        Ok(export(&checkpoint, &text, self.plan.precision, output.as_ref())?)
    }

    pub(crate) fn kernels(&self) -> Result<Kernels> {
        Ok(self.isa.map_or(Ok(Kernels::best()), Kernels::new)?)
    }
}
