use std::collections::BTreeSet;

use anyhow::Result;
use hotset::Info;
use serde_json::{Value, json};

use crate::{
    load::ModelArgs,
    output::{show, size},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let Info { spec, parameters, plan, placement, isa, .. } =
        args.model.options().info(args.model.name.location())?;
    let dtypes: BTreeSet<_> =
        plan.steps.iter().flat_map(|step| step.matrices()).map(|matrix| matrix.dtype).collect();
    let dtypes: Vec<String> = dtypes.iter().map(ToString::to_string).collect();
    let (weights, kv_bytes) =
        (plan.total(|worker| worker.weight_bytes), plan.total(|worker| worker.kv_bytes));
    // A cyclic scan of more than a cache holds evicts all of it.
    let cached = plan
        .total(|worker| if worker.weight_bytes <= worker.budget { worker.weight_bytes } else { 0 });
    let cache_share = cached as f64 / weights as f64;

    if json {
        let workers = plan.workers.iter().map(|worker| json!({
            "cpu": worker.cpu, "weight_bytes": worker.weight_bytes, "kv_bytes_per_position": worker.kv_bytes, "budget_bytes": worker.budget,
        }));
        return Ok(show!(
            "{}",
            json!({
                "family": spec.family, "parameters": parameters, "layers": spec.layers.len(), "width": spec.width,
                "heads": spec.heads, "kv_heads": spec.kv_heads, "vocab": spec.vocab, "context": plan.context,
                "dtypes": dtypes, "head_dtype": plan.head.dtype.to_string(), "head_screen": plan.screen.is_some(),
                "isa": isa.name(), "weight_bytes": weights, "bytes_per_token": plan.total(|worker| worker.token_bytes),
                "cached_positions": plan.cached_positions(), "tiers": {"cache": cache_share, "ram": 1.0 - cache_share},
                "workers": workers.collect::<Value>(), "placement": placement.to_string(),
            })
        )?);
    }

    show!(
        "model      {}, {:.1}M parameters, context {}",
        spec.family,
        parameters as f64 / 1e6,
        plan.context
    )?;
    show!(
        "shape      {} layers of width {}, {} heads of {} ({} for KV), vocabulary {}",
        spec.layers.len(),
        spec.width,
        spec.heads,
        spec.head_dim,
        spec.kv_heads,
        spec.vocab
    )?;
    let screened = if plan.screen.is_some() { ", read through a 4-bit screen" } else { "" };
    show!("types      {}; head {}{screened}", dtypes.join(", "), plan.head.dtype)?;
    show!(
        "reads      {} a token, and {} for each position; on {isa}",
        size(plan.total(|worker| worker.token_bytes)),
        size(kv_bytes)
    )?;
    show!("tiers      {:.0}% cache, {:.0}% RAM", 100.0 * cache_share, 100.0 * (1.0 - cache_share))?;
    show!("placement  {placement}\n")?;
    show!("{:<6} {:>10} {:>16} {:>10}", "cpu", "weights", "KV of a context", "budget")?;
    for worker in &plan.workers {
        let (cpu, kv) = (
            worker.cpu.map_or("any".into(), |cpu| cpu.to_string()),
            worker.kv_bytes * plan.context as u64,
        );
        show!(
            "{cpu:<6} {:>10} {:>16} {:>10}",
            size(worker.weight_bytes),
            size(kv),
            size(worker.budget)
        )?;
    }
    Ok(())
}
