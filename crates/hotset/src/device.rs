//! What computes a model.

use std::{fmt, str::FromStr, sync::Arc};

use hotset_format::Checkpoint;
use hotset_plan::Ram;
use hotset_runtime::Engine;

use crate::{Error, Info, Options, Result};

/// What computes a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The CPU's cores.
    #[default]
    Cpu,
    /// The best GPU that there is. It needs the `gpu` feature.
    Gpu,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::Cpu, Self::Gpu]
            .into_iter()
            .find(|device| device.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| {
            Error::invalid(format!("there is no device `{name}`; choose cpu or gpu"))
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Cpu { "cpu" } else { "gpu" })
    }
}

/// The device that some options name, ready for use.
#[derive(Clone, Debug)]
pub(crate) enum Opened {
    Cpu,
    #[cfg(feature = "gpu")]
    Gpu(Box<hotset_gpu::Gpu>),
}

impl Opened {
    pub fn new(options: &Options) -> Result<Self> {
        match options.device {
            Device::Cpu if options.vram.is_some() || options.gpu_only => {
                Err(Error::invalid("--vram and --gpu-only need --device gpu"))
            }
            Device::Gpu if options.plan.require_cache => Err(Error::invalid(
                "--require-cache is for the CPU; add --force, or use --device cpu",
            )),
            Device::Cpu => Ok(Self::Cpu),
            #[cfg(feature = "gpu")]
            Device::Gpu => Ok(Self::Gpu(Box::new(hotset_gpu::Gpu::open()?))),
            #[cfg(not(feature = "gpu"))]
            Device::Gpu => {
                Err(Error::invalid("this build has no GPU support; add the `gpu` feature"))
            }
        }
    }

    /// Plans `checkpoint` and loads it.
    pub fn load(
        &self,
        checkpoint: Arc<Checkpoint>,
        options: &Options,
        ram: Option<Ram>,
    ) -> Result<(Engine, Info)> {
        let info = Info::new(&checkpoint, options, (self, ram))?;
        let (plan, kernels) = (info.plan.clone(), options.kernels()?);
        match self {
            Self::Cpu if options.lazy => {
                Ok((Engine::load_lazily(checkpoint, plan, kernels)?, info))
            }
            Self::Cpu => Ok((Engine::load(checkpoint, plan, kernels)?, info)),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                let (mut gpu, vram) =
                    ((**gpu).clone(), plan.vram.clone().expect("it was planned for a GPU"));
                gpu.budget = vram.card.budget;
                match Engine::load_on(&gpu, checkpoint.clone(), plan, kernels) {
                    // The card has less room than it seemed, even for what never moves.
                    Err(full @ hotset_runtime::Error::Gpu(hotset_gpu::Error::OutOfMemory(_))) => {
                        let smaller =
                            options.clone().vram(vram.bytes().min(8 * vram.reserved_bytes) / 4 * 3);
                        self.load(checkpoint, &smaller, ram).map_err(|_| full.into())
                    }
                    engine => {
                        let engine = engine?;
                        let info = info.with_plan(engine.plan());
                        Ok((engine, info))
                    }
                }
            }
        }
    }
}
