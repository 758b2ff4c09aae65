//! Putting each shader's source together, and compiling it when it is first needed.
#![allow(unsafe_code)]

use std::collections::HashMap;

use hotset_format::{DType, Levels};
use hotset_kernels::KV_PAGE;

use crate::{Gpu, Tuning, parameters::DECLARATIONS};

/// Vectors of 16 bytes in an encoded block.
pub(crate) const BLOCK_VECTORS: usize = 11;

/// Words in one head's part of a page.
pub(crate) fn head_words(head_dim: usize) -> usize {
    2 * head_dim.div_ceil(2) * (1 + KV_PAGE) + 2 * KV_PAGE
}

/// A shader, with its entry point where it has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shader {
    Rows,
    /// For so many tokens at a time. Unless it is `rounded`, block formats multiply f32 inputs.
    Product {
        dtype: DType,
        tokens: u32,
        rounded: bool,
    },
    Attention {
        head_dim: usize,
        entry: &'static str,
    },
    Convolution {
        entry: &'static str,
    },
    Routing {
        experts: usize,
        entry: &'static str,
    },
    Summary,
}

pub(crate) struct Pipelines {
    /// The buffers that every shader has.
    pub common: wgpu::BindGroupLayout,
    pub weights: wgpu::BindGroupLayout,
    pub cache: wgpu::BindGroupLayout,
    compiled: HashMap<Shader, wgpu::ComputePipeline>,
}

impl Pipelines {
    pub fn new(gpu: &Gpu) -> Self {
        let layout = |read_only: &[bool]| {
            let entry = |(binding, &read_only)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only },
                    has_dynamic_offset: false,
                    min_binding_size: None,
                },
                count: None,
            };
            let entries: Vec<_> = (0..).zip(read_only).map(entry).collect();
            gpu.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            })
        };
        Self {
            common: layout(&[false, false, true]),
            weights: layout(&[true]),
            cache: layout(&[false]),
            compiled: HashMap::new(),
        }
    }

    /// `parameter_bytes` is the size of what the shader is told.
    pub fn get(
        &mut self,
        gpu: &Gpu,
        shader: Shader,
        parameter_bytes: usize,
    ) -> &wgpu::ComputePipeline {
        self.compiled.entry(shader).or_insert_with(|| {
            let (second, entry) = match shader {
                Shader::Product { .. } => (Some(&self.weights), "main"),
                Shader::Attention { entry, .. } | Shader::Convolution { entry } => {
                    (Some(&self.cache), entry)
                }
                Shader::Routing { entry, .. } => (None, entry),
                Shader::Rows | Shader::Summary => (None, "main"),
            };
            let groups = [Some(&self.common), second];
            let layout = gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &groups[..1 + usize::from(second.is_some())],
                immediate_size: parameter_bytes as u32,
            });
            let source = wgpu::ShaderSource::Wgsl(source(shader, gpu.tuning).into());
            // The counters that bound loops would keep drivers from unrolling them.
            let checks = wgpu::ShaderRuntimeChecks {
                force_loop_bounding: false,
                ..wgpu::ShaderRuntimeChecks::checked()
            };
            // SAFETY: every loop of these shaders counts up to a bound that it does not change.
            let module = unsafe {
                gpu.device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label: None, source },
                    checks,
                )
            };
            gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&layout),
                module: &module,
                entry_point: Some(entry),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })
        })
    }
}

fn source(shader: Shader, Tuning { threads, shuffled, .. }: Tuning) -> String {
    const PAGES: &str = include_str!("shaders/pages.wgsl");
    let own = match shader {
        Shader::Rows => include_str!("shaders/rows.wgsl").into(),
        Shader::Product { dtype, tokens, rounded } => {
            let product = include_str!("shaders/product.wgsl");
            format!(
                "const TOKENS = {tokens}u; const ROUNDED = {rounded};\n{product}{}",
                inner_loop(dtype)
            )
        }
        Shader::Attention { head_dim, .. } => {
            format!(
                "const HEAD_DIM = {head_dim}u; const HEAD_WORDS = {}u;\n{PAGES}{}",
                head_words(head_dim),
                include_str!("shaders/attention.wgsl")
            )
        }
        Shader::Convolution { .. } => {
            format!("{PAGES}{}", include_str!("shaders/convolution.wgsl"))
        }
        Shader::Routing { experts, .. } => {
            format!("const EXPERTS = {experts}u;\n{}", include_str!("shaders/routing.wgsl"))
        }
        Shader::Summary => include_str!("shaders/summary.wgsl").into(),
    };
    let across = if shuffled > 1 { "subgroupShuffleXor(x, bit)" } else { "x" };
    format!(
        "const THREADS = {threads}u; const SHUFFLED = {shuffled}u; const PAGE = {KV_PAGE}u;
        const BLOCK_VECTORS = {BLOCK_VECTORS}u;
        fn across(x: vec4<f32>, bit: u32) -> vec4<f32> {{ return {across}; }}
        {DECLARATIONS}{}{own}",
        include_str!("shaders/common.wgsl")
    )
}

fn inner_loop(dtype: DType) -> String {
    let Some(form) = dtype.block_form() else {
        let (bits, brain) = (8 * dtype.row_bytes(1), dtype == DType::BF16);
        return format!(
            "const BITS = {bits}u; const BRAIN = {brain};\n{}",
            include_str!("shaders/floats.wgsl")
        );
    };
    // Codes of 8 bits and a table's levels are made signed.
    let (zero, table) = match form.levels {
        Levels::Offset(zero) => (zero % 128, None),
        Levels::Table(levels) => (0, Some(bytemuck::cast::<_, [u32; 4]>(*levels))),
    };
    let [a, b, c, d] = table.unwrap_or_default();
    format!(
        "const BITS = {}u; const GROUP = {}u; const NESTED = {}; const MINS = {}; const BRAIN = {};
        const ZERO = {zero}i; const TABLE = {}; const LEVELS = vec4({a}u, {b}u, {c}u, {d}u);\n{}",
        form.bits,
        form.group.unwrap_or(32),
        form.group.is_some(),
        form.mins,
        form.bf16_scales,
        table.is_some(),
        include_str!("shaders/blocks.wgsl")
    )
}
