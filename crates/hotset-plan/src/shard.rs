//! Dividing each matrix by output row, so that the workers read equal shares.

use std::ops::Range;

use hotset_format::{self as format, DType, Role, Step, Weight};
use hotset_kernels::{
    BLOCK, Blocks, KV_PAGE, KvLayout, Layout, Levels, Scaling, Sketch, TILE_ROWS,
};

use crate::{Plan, Worker, plan::Request};

/// The head is divided at multiples of this many rows, so that sums over the vocabulary can have
/// one order whatever the number of workers.
pub const HEAD_PANEL: usize = 128;

/// A matrix divided among the workers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharded {
    /// Which matrix.
    pub weight: Weight,
    /// The type that it runs in.
    pub dtype: DType,
    /// Each worker's first row, and then the number of rows.
    pub bounds: Vec<usize>,
}

impl Sharded {
    /// The rows of a run of workers.
    #[inline]
    pub fn rows(&self, workers: Range<usize>) -> Range<usize> {
        self.bounds[workers.start]..self.bounds[workers.end]
    }

    /// Bytes in one worker's tiles.
    pub fn bytes(&self, worker: usize) -> usize {
        layout_of(self.dtype).matrix_bytes(self.rows(worker..worker + 1).len(), self.weight.cols)
    }
}

/// The tile layout that holds `dtype` without loss.
pub fn layout_of(dtype: DType) -> Layout {
    let Some(form) = dtype.block_form() else {
        return match dtype {
            DType::F16 => Layout::F16,
            DType::BF16 => Layout::BF16,
            _ => Layout::F32,
        };
    };
    let levels = match form.levels {
        format::Levels::Offset(zero) => Levels::Offset(zero),
        format::Levels::Table(table) => Levels::Table(table),
    };
    let plain = if form.bf16_scales { Scaling::Brain } else { Scaling::Half };
    let blocks =
        Blocks::new(form.bits, levels, form.group.map_or(plain, Scaling::Nested), form.mins);
    Layout::Blocks(blocks.expect("every block format has a kernel"))
}

pub(crate) fn shard(request: Request<'_>, mut workers: Vec<Worker>, context: usize) -> Plan {
    let (spec, program) = (request.spec, request.spec.lower());
    let sharded = |weight: &Weight, bounds: Vec<usize>| {
        let dtype = request.options.precision.dtype_of(weight, (request.stored)(weight));
        Sharded { weight: *weight, dtype, bounds }
    };

    let kv_bounds = split(&workers, spec.kv_heads, 1);
    let kv_bounds = (spec.latent.is_none() && is_even(&workers, &kv_bounds)).then_some(kv_bounds);
    // In latent attention, a head stays with one worker from its query to its result.
    let head_bounds = split(&workers, spec.heads, 1);
    // A worker combines the same rows of a gate and its value, so those share their bounds. So do
    // the two products that a parallel residual or a shared expert adds with no barrier between them.
    let mut previous = Vec::new();
    let mut steps = Vec::new();
    for step in &program.steps {
        let read_share = match step {
            Step::Experts(step) => (step.active, step.experts.len()),
            _ => (1, 1),
        };
        let mut first_expert: Vec<Vec<usize>> = Vec::new();
        let divide = |weight: &Weight| {
            let bounds = match (weight.role, &kv_bounds) {
                (Role::Query | Role::QueryUp, _) if spec.latent.is_some() => {
                    head_bounds.iter().map(|head| head * weight.rows / spec.heads).collect()
                }
                (Role::KeyUp | Role::ValueUp, _) => {
                    let is_past = |head: &usize| *head > weight.expert;
                    head_bounds
                        .iter()
                        .map(|head| if is_past(head) { weight.rows } else { 0 })
                        .collect()
                }
                // A worker adds every expert's result to the same rows of the residual.
                (Role::ExpertDown, _) if weight.expert > 0 => first_expert[3].clone(),
                _ if weight.expert > 0 => first_expert[1].clone(),
                (Role::Query | Role::Key | Role::Value, Some(heads)) => {
                    heads.iter().map(|head| head * weight.rows / spec.kv_heads).collect()
                }
                (Role::ConvolutionGateOut | Role::ConvolutionValue | Role::ExpertUp, _) => {
                    previous.clone()
                }
                (Role::Up | Role::SharedUp, _) if spec.gated => previous.clone(),
                (Role::SharedDown, _) => previous.clone(),
                (Role::Down, _) if spec.parallel_residual => previous.clone(),
                // Their owner encodes the result for the next matrix, in whole blocks.
                (
                    Role::Gate | Role::Up | Role::ExpertGate | Role::SharedGate | Role::SharedUp,
                    _,
                ) => split(&workers, weight.rows, BLOCK),
                _ => split(&workers, weight.rows, TILE_ROWS),
            };
            previous.clone_from(&bounds);
            first_expert.extend((weight.expert == 0).then(|| bounds.clone()));
            let matrix = sharded(weight, bounds);
            let share = if weight.role == Role::Router { (1, 1) } else { read_share };
            charge(&mut workers, share, |worker| matrix.bytes(worker));
            matrix
        };
        let mut vector_bytes = 0;
        steps.push(step.map(divide, |vector| {
            vector_bytes += DType::F32.row_bytes(vector.rows * vector.cols);
            *vector
        }));
        charge(&mut workers, (1, 1), |_| vector_bytes);
    }

    let head = sharded(&program.head, split(&workers, spec.vocab, HEAD_PANEL));
    let layer_bytes = workers.iter().map(|worker| worker.token_bytes).sum();
    let screen = worthwhile_screen(&head, layer_bytes).filter(|_| !request.options.full_head);
    charge(&mut workers, (1, 1), |worker| match screen {
        Some(screen) => screen.bytes(head.rows(worker..worker + 1).len()),
        None => head.bytes(worker),
    });

    let attending = steps.iter().filter(|step| matches!(step, Step::Attention(_))).count();
    let head_bytes = attending * KvLayout { head_dim: spec.head_dim }.page_bytes() / KV_PAGE;
    let count = workers.len();
    for (index, worker) in workers.iter_mut().enumerate() {
        worker.kv_bytes = match &kv_bounds {
            Some(heads) => (heads[index + 1] - heads[index]) * head_bytes,
            None => (spec.kv_heads * head_bytes).div_ceil(count),
        } as u64;
    }
    let embedding_dtype = sharded(&program.embedding, Vec::new()).dtype;
    Plan {
        workers,
        steps,
        head,
        embedding_dtype,
        screen,
        kv_bounds,
        context,
        tiers: Default::default(),
        vram: None,
    }
}

fn charge(workers: &mut [Worker], (read, of): (usize, usize), bytes: impl Fn(usize) -> usize) {
    for (index, worker) in workers.iter_mut().enumerate() {
        worker.weight_bytes += bytes(index) as u64;
        worker.token_bytes += (bytes(index) * read / of) as u64;
    }
}

/// Divides `rows` in units of `granule`, by speed. Units left over go to the least loaded.
fn split(workers: &[Worker], rows: usize, granule: usize) -> Vec<usize> {
    let (units, speeds) = (rows.div_ceil(granule), workers.iter().map(|w| w.speed).sum::<u64>());
    let mut counts: Vec<usize> =
        workers.iter().map(|w| units * w.speed as usize / speeds as usize).collect();
    let mut by_load: Vec<usize> = (0..workers.len()).collect();
    by_load.sort_by_key(|&index| workers[index].weight_bytes / workers[index].speed);
    let left_over = units - counts.iter().sum::<usize>();
    by_load[..left_over].iter().for_each(|&index| counts[index] += 1);
    let ends = counts.iter().scan(0, |end, count| {
        *end += count * granule;
        Some(rows.min(*end))
    });
    std::iter::once(0).chain(ends).collect()
}

/// Whether no worker has over a seventh more than its share.
fn is_even(workers: &[Worker], bounds: &[usize]) -> bool {
    let (total, speeds) =
        (bounds[workers.len()] as u64, workers.iter().map(|w| w.speed).sum::<u64>());
    let within = |(worker, own): (&Worker, &[usize])| {
        7 * (own[1] - own[0]) as u64 * speeds <= 8 * total * worker.speed
    };
    workers.iter().zip(bounds.windows(2)).all(within)
}

/// A screen also reads some exact rows, and must be built, so a small saving is none.
fn worthwhile_screen(head: &Sharded, layer_bytes: u64) -> Option<Sketch> {
    let Weight { rows, cols, .. } = head.weight;
    // A bound grows with the root of the width, so only a narrow head can spare its scales.
    let screen = Sketch { cols, sides: (cols / 48).clamp(2, 9) + 1, one_group: cols <= 128 };
    let full = layout_of(head.dtype).matrix_bytes(rows, cols) as u64;
    let saved = full.saturating_sub(screen.bytes(rows) as u64);
    (rows >= 2048 && 3 * saved >= full && 25 * saved >= full + layer_bytes).then_some(screen)
}
