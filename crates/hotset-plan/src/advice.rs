//! Saying where a model lives, and what would make it fit.

use std::fmt;

use bytesize::ByteSize;
use hotset_format::{DType, ModelSpec, Precision, Weight};
use hotset_topology::Machine;

use crate::{Options, Plan, TierBytes, plan::Request};

/// A context shorter than this is of no use, so it is never suggested.
const SHORTEST_CONTEXT: usize = 64;

/// Where a plan's weights live, in one line.
#[derive(Clone, Debug)]
pub struct Placement(String);

impl Placement {
    /// Describes `plan`, if it is for a GPU.
    pub fn of_gpu(plan: &Plan) -> Option<Self> {
        let (vram, weights) = (plan.vram.as_ref()?, size(plan.total(|w| w.weight_bytes)));
        let TierBytes { gpu, ram, disk, .. } = plan.weights();
        let below = [("in RAM", ram), ("on disk", disk)].into_iter().filter(|tier| tier.1 > 0);
        let mut line = format!(
            "on the GPU: {} of {weights} of weights, within {} there",
            size(gpu),
            size(vram.bytes())
        );
        line.extend(below.map(|(tier, bytes)| format!("; {} {tier}", size(bytes))));
        line.extend(
            (vram.decodes_on_cpu && ram + disk > 0).then_some("; decoding uses the CPU for those"),
        );
        Some(Self(line))
    }

    /// Describes `plan`, which was made from the other arguments.
    pub fn new(
        plan: &Plan,
        spec: &ModelSpec,
        stored: &dyn Fn(&Weight) -> DType,
        machine: &Machine,
        options: &Options,
    ) -> Self {
        let (weights, budget) = (size(plan.total(|w| w.weight_bytes)), cache_budget(plan));
        if let Some(on_gpu) = Self::of_gpu(plan) {
            return on_gpu;
        }
        if let (Some(_), Some(ram)) = (&plan.tiers.disk, plan.tiers.ram) {
            let (tiers, budget) = (plan.weights(), size(ram.budget));
            return Self(match tiers.disk {
                0 => format!(
                    "in RAM: {weights} of weights, until the KV cache needs some of the {budget} allowed"
                ),
                _ => format!(
                    "on disk: {} of {weights} of weights are read as they are needed, to stay within {budget} of memory",
                    size(tiers.disk)
                ),
            });
        }
        Self(match plan.cached_positions() {
            _ if !machine.knows_caches() => {
                format!("{weights} of weights on {}, with caches of unknown size", cores(plan))
            }
            Some(positions) if positions == plan.context => {
                format!("in cache: {weights} of weights and a full context within {budget}")
            }
            Some(positions) => {
                format!("in cache up to position {positions}: {weights} of weights within {budget}")
            }
            None => {
                let remedy = remedy(Request { spec, stored, machine, options });
                format!("in RAM: {weights} of weights overflow {budget}; {remedy}")
            }
        })
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn refusal(request: Request<'_>, plan: &Plan) -> String {
    let way_out = "--force runs it anyway";
    if !request.machine.knows_caches() {
        return format!("the sizes of this machine's caches are unknown; {way_out}");
    }
    let weights = size(plan.total(|worker| worker.weight_bytes));
    let kv = size(plan.total(|worker| worker.kv_bytes) * plan.context as u64);
    format!(
        "{weights} of weights and {kv} of KV cache for {} positions overflow {}; {}, and {way_out}",
        plan.context,
        cache_budget(plan),
        remedy(request),
    )
}

/// The least drastic options under which the model and its whole context fit.
fn remedy(request: Request<'_>) -> String {
    let (q8, q4) = (Some(DType::Q8_0), Some(DType::Q4_0));
    let smaller = [(Some(DType::BF16), None), (q8, None), (q8, q8), (q4, q8), (q4, q4)];
    let smaller = smaller.map(|(dtype, head_dtype)| Precision { dtype, head_dtype });
    let mut least = u64::MAX;
    for precision in std::iter::once(request.options.precision).chain(smaller) {
        let options = Options {
            precision,
            require_cache: true,
            ram: None,
            gpu: None,
            ..request.options.clone()
        };
        let Ok(plan) = (Request { options: &options, ..request }).plan() else { continue };
        least = least.min(plan.total(|worker| worker.weight_bytes));
        let enough = |positions: &usize| *positions >= SHORTEST_CONTEXT.min(plan.context);
        let Some(positions) = plan.cached_positions().filter(enough) else { continue };
        let mut flags = Vec::new();
        if precision != request.options.precision {
            let head = precision.head_dtype.or(request
                .options
                .precision
                .head_dtype
                .map(|_| plan.head.dtype));
            flags.extend(precision.dtype.map(|dtype| format!("--dtype {dtype}")));
            flags.extend(head.map(|dtype| format!("--head-dtype {dtype}")));
        }
        flags.extend((positions < plan.context).then(|| format!("--ctx {positions}")));
        if flags.is_empty() {
            flags.push("--require-cache".into());
        }
        return format!("it would fit with {}", flags.join(" "));
    }
    format!("no --dtype or --ctx fits, as the weights take at least {}", size(least))
}

pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

fn cores(plan: &Plan) -> String {
    match plan.workers.len() {
        1 => "1 core".into(),
        count => format!("{count} cores"),
    }
}

fn cache_budget(plan: &Plan) -> String {
    format!("a cache budget of {} on {}", size(plan.total(|worker| worker.budget)), cores(plan))
}
