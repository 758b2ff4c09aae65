//! Finding and opening an adapter.
#![allow(unsafe_code)]

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering},
};

use pollster::block_on;

use crate::{Error, Result};

/// What sort of device an adapter is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A card with memory of its own.
    Discrete,
    /// One that shares the system's memory.
    Integrated,
    /// A driver that runs shaders on the CPU.
    Software,
}

/// A GPU as its driver describes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// Its model.
    pub name: String,
    /// The API that it is reached through.
    pub backend: &'static str,
    /// Its sort.
    pub kind: Kind,
    /// The memory of a discrete one, where the API tells.
    pub memory: Option<u64>,
}

/// How the shaders are built for an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// Threads in a workgroup: 32, 64 or 128.
    pub threads: u32,
    /// Threads that exchange values through subgroup operations; 1 uses none.
    pub shuffled: u32,
    /// The most bytes in a buffer. Larger tensors are split.
    pub binding_bytes: u64,
}

/// An open device. Clones share it.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// What it is.
    pub adapter: Adapter,
    /// The most that the adapter allows. Each figure may be lowered.
    pub tuning: Tuning,
    /// Allocations that would take [`Self::allocated`] past this fail.
    pub budget: u64,
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) allocated: Arc<AtomicU64>,
    failure: Arc<OnceLock<Error>>,
}

/// The usable adapters, best first. `WGPU_BACKEND` and `WGPU_ADAPTER_NAME` narrow the choice.
pub fn adapters() -> Vec<Adapter> {
    find().into_iter().map(|found| found.0).collect()
}

fn find() -> Vec<(Adapter, wgpu::Adapter)> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.flags = wgpu::InstanceFlags::empty();
    // A clean refusal, where some drivers would start paging.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(97);
    let all = wgpu::Instance::new(descriptor.with_env()).enumerate_adapters(wgpu::Backends::all());
    let named = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default().to_lowercase();
    let usable =
        block_on(all).into_iter().filter(|own| own.features().contains(wgpu::Features::IMMEDIATES));
    let mut found: Vec<_> = usable.map(|own| (describe(&own), own)).collect();
    found.retain(|(adapter, _)| adapter.name.to_lowercase().contains(&named));
    found.sort_by_key(|(adapter, _)| (adapter.kind, std::cmp::Reverse(adapter.memory)));
    found
}

fn describe(adapter: &wgpu::Adapter) -> Adapter {
    let info = adapter.get_info();
    let kind = match info.device_type {
        wgpu::DeviceType::Cpu => Kind::Software,
        wgpu::DeviceType::IntegratedGpu => Kind::Integrated,
        _ => Kind::Discrete,
    };
    let memory = own_memory(adapter).filter(|_| kind == Kind::Discrete);
    Adapter { name: info.name, backend: info.backend.to_str(), kind, memory }
}

/// wgpu does not say, so this asks Vulkan.
#[cfg(not(target_vendor = "apple"))]
fn own_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handle outlives the call, which only reads the device's properties.
    let memory = unsafe {
        let vulkan = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = vulkan.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let local = memory
        .memory_heaps_as_slice()
        .iter()
        .filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    local.map(|heap| heap.size).max()
}

#[cfg(target_vendor = "apple")]
fn own_memory(_adapter: &wgpu::Adapter) -> Option<u64> {
    None
}

impl Gpu {
    /// Opens the best of the [`adapters`].
    pub fn open() -> Result<Self> {
        let none = || Error::Unavailable("no GPU was found".into());
        let (adapter, raw) = find().into_iter().next().ok_or_else(none)?;
        let (features, limits) = (
            raw.features() & (wgpu::Features::IMMEDIATES | wgpu::Features::SUBGROUP),
            raw.limits(),
        );
        let tuning = Tuning {
            threads: if adapter.kind == Kind::Software { 32 } else { 128 },
            shuffled: if features.contains(wgpu::Features::SUBGROUP) {
                raw.get_info().subgroup_min_size.clamp(1, 32)
            } else {
                1
            },
            binding_bytes: limits
                .max_storage_buffer_binding_size
                .min(limits.max_buffer_size)
                .min(1 << 30),
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // Small blocks, so that what the driver takes stays close to what is asked for.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 4 << 20..8 << 20,
            },
            ..Default::default()
        };
        let (device, queue) = block_on(raw.request_device(&descriptor)).map_err(|error| {
            Error::Unavailable(format!("{} cannot be opened ({error})", adapter.name))
        })?;

        // By default wgpu panics at a fault.
        let failure = Arc::new(OnceLock::new());
        let (lost, faulted) = (failure.clone(), failure.clone());
        device.set_device_lost_callback(move |reason, message| {
            drop(lost.set(Error::Lost(format!("{reason:?} {message}").trim().to_lowercase())))
        });
        device.on_uncaptured_error(Arc::new(move |error| {
            drop(faulted.set(match error {
                wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory("its driver's own needs"),
                wgpu::Error::Validation { description, .. } => Error::Unsupported(description),
                wgpu::Error::Internal { description, .. } => Error::Lost(description),
            }))
        }));
        Ok(Self {
            adapter,
            tuning,
            budget: u64::MAX,
            device,
            queue,
            allocated: Arc::default(),
            failure,
        })
    }

    /// The bytes in its buffers.
    pub fn allocated(&self) -> u64 {
        self.allocated.load(Ordering::Relaxed)
    }

    /// Gives the device up. Whatever uses it fails from then on, as it would after a reset.
    pub fn close(&self) {
        self.device.destroy();
        drop(self.wait(None));
    }

    /// Waits for a submission, or for all. Any fault since the device was opened is an error.
    pub(crate) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.check()?;
        let polled = self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None });
        self.check()?;
        polled.map(drop).map_err(|error| Error::Lost(error.to_string()))
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
