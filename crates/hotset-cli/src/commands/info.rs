use std::collections::BTreeSet;

use anyhow::Result;
use hotset::{Forecast, Info, TierBytes, hardware::Machine};
use serde_json::{Map, Value, json};

use crate::{
    load::ModelArgs,
    output::{show, size},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Plan for another machine: a file from `lstopo --of xml`, or a description like "l3:2(size=32MiB) l2:8(size=1MiB) core:1 pu:2"
    #[cfg(feature = "hwloc")]
    #[arg(long, value_name = "MACHINE")]
    topology: Option<String>,
}

impl Args {
    fn machine(&self) -> Result<Option<Machine>> {
        #[cfg(feature = "hwloc")]
        if let Some(text) = &self.topology {
            let path = std::path::Path::new(text);
            return Ok(Some(if path.exists() {
                Machine::from_xml(path)
            } else {
                Machine::synthetic(text)
            }?));
        }
        Ok(None)
    }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let machine = args.machine()?;
    let assumed = if machine.is_some() { "assuming" } else { "with" };
    let info = args.model.options().machine(machine).info(args.model.name.location())?;
    let (Forecast { reads, rate }, rates) = info.forecast()?;
    let Info { spec, parameters, plan, placement, isa, gpu, .. } = info;
    let dtypes: BTreeSet<_> =
        plan.steps.iter().flat_map(|step| step.matrices()).map(|matrix| matrix.dtype).collect();
    let dtypes: Vec<String> = dtypes.iter().map(ToString::to_string).collect();
    let (weights, kv_bytes) =
        (plan.total(|worker| worker.weight_bytes), plan.total(|worker| worker.kv_bytes));
    let named = |bytes: TierBytes| {
        [("gpu", bytes.gpu), ("cache", bytes.cache), ("ram", bytes.ram), ("disk", bytes.disk)]
    };
    let (tiers, budget) = (named(plan.weights()), plan.tiers.ram.map(|ram| ram.budget));
    let object = |tiers: &[(&str, u64)], value: &dyn Fn(u64) -> Value| -> Map<String, Value> {
        tiers.iter().map(|&(name, bytes)| (name.into(), value(bytes))).collect()
    };
    let listed = |tiers: &[(&str, u64)]| {
        let used = tiers.iter().filter(|tier| tier.1 > 0);
        let total: u64 = used.clone().map(|tier| tier.1).sum();
        let one = |&(name, bytes): &(&str, u64)| {
            format!("{name} {} ({:.0}%)", size(bytes), 100.0 * bytes as f64 / total as f64)
        };
        used.map(one).collect::<Vec<_>>().join(", ")
    };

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
                "cached_positions": plan.cached_positions(), "tiers": object(&tiers, &|bytes| json!(bytes as f64 / weights as f64)),
                "tier_bytes": object(&tiers, &Value::from), "token_tier_bytes": object(&named(reads), &Value::from),
                "gpu": gpu, "gpu_bytes": plan.vram.as_ref().map(|vram| vram.bytes()), "ram_budget_bytes": budget, "predicted_tok_s": rate,
                "workers": workers.collect::<Value>(), "placement": placement.to_string(),
            })
        )?);
    }

    show!(
        "model      {}, {} parameters, context {}",
        spec.family,
        match parameters as f64 / 1e6 {
            millions @ ..1000.0 => format!("{millions:.1}M"),
            millions => format!("{:.1}B", millions / 1e3),
        },
        plan.context
    )?;
    show!(
        "shape      {} layers of width {}, {} heads of {} ({} for KV), vocabulary {}",
        spec.layers.len(),
        spec.width,
        spec.heads,
        spec.latent.map_or(spec.head_dim, |latent| latent.query_dim()),
        spec.kv_heads,
        spec.vocab
    )?;
    let screened = if plan.screen.is_some() { ", read through a 4-bit screen" } else { "" };
    show!("types      {}; head {}{screened}", dtypes.join(", "), plan.head.dtype)?;
    show!(
        "reads      {} a token, and {} for each position; on {}",
        size(plan.total(|worker| worker.token_bytes)),
        size(kv_bytes),
        gpu.unwrap_or(isa.to_string())
    )?;
    show!("tiers      {}", listed(&tiers))?;
    show!("a token    {}", listed(&named(reads)))?;
    let used = [
        ("the GPU's memory", reads.gpu, rates.gpu),
        ("its bus", reads.gpu.min(reads.ram + reads.disk), rates.bus),
        ("a core's cache", reads.cache, rates.cache),
        ("RAM", reads.ram, rates.ram),
        ("disk", reads.disk, rates.disk),
    ];
    let used = used
        .iter()
        .filter(|tier| tier.1 > 0)
        .map(|(name, _, rate)| format!("{name} at {:.1} GB/s", rate / 1e9));

    show!(
        "speed      about {rate:.*} tok/s, {assumed} {}",
        if rate < 20.0 { 2 } else { 0 },
        used.collect::<Vec<_>>().join(", ")
    )?;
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
