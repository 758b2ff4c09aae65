//! What computes a model.

use std::{fmt, str::FromStr, sync::Arc};

use hotset_format::Checkpoint;
use hotset_plan::Plan;
use hotset_runtime::Engine;

use crate::{Error, Options, Result};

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
            Device::Cpu if options.vram.is_some() => {
                Err(Error::invalid("--vram needs --device gpu"))
            }
            Device::Cpu => Ok(Self::Cpu),
            #[cfg(feature = "gpu")]
            Device::Gpu => Ok(Self::Gpu(Box::new(hotset_gpu::Gpu::open()?))),
            #[cfg(not(feature = "gpu"))]
            Device::Gpu => {
                Err(Error::invalid("this build has no GPU support; add the `gpu` feature"))
            }
        }
    }

    pub fn load(
        &self,
        checkpoint: Arc<Checkpoint>,
        plan: Plan,
        options: &Options,
    ) -> Result<Engine> {
        Ok(match self {
            Self::Cpu => Engine::load(checkpoint, plan, options.kernels()?)?,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                let mut gpu = (**gpu).clone();
                gpu.budget = plan.vram.as_ref().map_or(0, |vram| vram.card.budget);
                Engine::load_on(&gpu, checkpoint, plan, options.kernels()?)?
            }
        })
    }
}
