//! The options of every command that loads a model.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::FalseyValueParser;
use hotset::{CpuList, DType, Device, Download, Isa, Location, Model, Options};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::note;

const BUILT_IN: &[u8] = include_bytes!("../built-in.gguf");

#[derive(clap::Args)]
pub struct Name {
    /// A GGUF file, a checkpoint folder, a llama2.c file, a Hugging Face id or a short name [default: a built-in model of 2 MB]
    model: Option<PathBuf>,
}

impl Name {
    pub fn location(&self) -> Location {
        self.model.clone().map_or_else(|| Location::Memory(BUILT_IN.into()), Location::Named)
    }

    /// A hub id stands whole, but a path is no business of others'.
    pub fn public(&self) -> String {
        let end = |path: &PathBuf| {
            path.file_name()
                .filter(|_| path.exists())
                .unwrap_or(path.as_os_str())
                .to_string_lossy()
                .into_owned()
        };
        self.model.as_ref().map_or("built-in".into(), end)
    }
}

#[derive(clap::Args)]
pub struct ModelArgs {
    #[command(flatten)]
    pub name: Name,
    /// The CPUs to run on, like 0-7
    #[arg(long, help_heading = "Placement")]
    cores: Option<CpuList>,
    /// How many workers to run [default: the planner's choice]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    threads: Option<NonZeroUsize>,
    /// The most tokens in a sequence [default: the model's whole context]
    #[arg(long, value_name = "N", help_heading = "Placement")]
    ctx: Option<NonZeroUsize>,
    /// Convert the layers to f32, f16, bf16, q8_0 or q4_0 [default: the checkpoint's own]
    #[arg(long, help_heading = "Placement")]
    pub dtype: Option<DType>,
    /// Convert the head and the embedding [default: 16 bits beside a block dtype]
    #[arg(long, value_name = "DTYPE", help_heading = "Placement")]
    head_dtype: Option<DType>,
    /// Bound the whole process, like 4GiB; what does not fit is read from disk [default: the memory available]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    ram: Option<ByteSize>,
    /// cpu or gpu
    #[arg(long, default_value = "cpu", help_heading = "Placement")]
    device: Device,
    /// Bound the GPU's memory; what does not fit waits in RAM or on disk [default: most of it]
    #[arg(long, value_name = "SIZE", help_heading = "Placement")]
    vram: Option<ByteSize>,
    /// Leave no step to the CPU, so that logits do not depend on --vram
    #[arg(long, help_heading = "Placement")]
    gpu_only: bool,
    /// portable, avx2, avx-vnni, avx512, avx512-bf16, neon or neon-dot [default: the best that the CPU has]
    #[arg(long, value_name = "NAME", help_heading = "Placement")]
    isa: Option<Isa>,
    /// Refuse unless the weights and a whole context fit the caches
    #[arg(long, env = "HOTSET_REQUIRE_CACHE", value_parser = FalseyValueParser::new(), help_heading = "Placement")]
    require_cache: bool,
    /// Run in spite of --require-cache
    #[arg(long, help_heading = "Placement")]
    force: bool,
}

impl ModelArgs {
    pub fn options(&self) -> Options {
        self.placed()
            .device(self.device)
            .vram(self.vram.map(|size| size.0))
            .gpu_only(self.gpu_only)
            .context(self.ctx.map(usize::from))
            .dtype(self.dtype)
            .head_dtype(self.head_dtype)
            .require_cache(self.require_cache && !self.force)
    }

    fn placed(&self) -> Options {
        with_progress()
            .cores(self.cores.clone())
            .threads(self.threads.map(usize::from))
            .ram(self.ram.map(|size| size.0))
            .isa(self.isa)
    }

    /// Loads the model, and says where it lives.
    pub fn open(&self, options: Options) -> Result<Model> {
        let model = options.open(self.name.location())?;
        note!("{}", model.info().placement);
        Ok(model)
    }

    /// Loads a draft on the same workers as `model`, in the dtypes that were asked for, and within the
    /// memory that the model can spare.
    pub fn open_draft(&self, name: &Path, model: &Model) -> Result<Model> {
        let (plan, workers) = (&model.info().plan, &model.info().plan.workers);
        let cores: Option<CpuList> = workers.iter().map(|worker| worker.cpu).collect();
        self.placed()
            .ram(plan.tiers.ram.map(|ram| ram.budget.saturating_sub(plan.unspent_bytes())))
            .cores(cores)
            .threads(workers.len())
            .dtype(self.dtype)
            .head_dtype(self.head_dtype)
            .open(name)
            .context("cannot load the draft beside the model")
    }
}

/// Options that show a bar for each download, if stderr is a terminal.
pub fn with_progress() -> Options {
    let current = Mutex::new(None::<ProgressBar>);
    Options::new().on_download(move |Download { file, done, total }| {
        let Ok(mut current) = current.lock() else { return };
        current.take_if(|bar| bar.message() != file);
        let bar = current.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(
                "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}",
            );
            let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
            bar.with_message(file.to_owned()).with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(done);
        if done >= total {
            bar.finish_and_clear();
        }
    })
}
