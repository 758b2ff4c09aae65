use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::Result;
use hotset::{Phase, Timings, Workload};
use serde_json::{Map, Value, json};

use crate::{input::Text, load::ModelArgs, output::show};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// Feed the tokens of this text, not random ones; that matters where experts are read from disk
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Tokens to decode; 0 skips decoding
    #[arg(short = 'n', long, value_name = "N", default_value = "256")]
    tokens: usize,
    /// Tokens in the prompt, which has a run of its own; 0 skips it
    #[arg(long, value_name = "N", default_value = "256")]
    prompt_tokens: usize,
    /// Decode from this position, not from an empty context
    #[arg(long, value_name = "N", default_value = "0")]
    depth: usize,
    /// Sequences to decode at once
    #[arg(long, value_name = "B", default_value = "1")]
    batch: NonZeroUsize,
    /// Runs to take the median of
    #[arg(long, value_name = "N", default_value = "7")]
    runs: NonZeroUsize,
    /// Decode again while another thread thrashes L3 with random reads
    #[arg(long)]
    evict: bool,
    /// Decode again with the weights flushed before each token, outside the timing
    #[arg(long)]
    cold: bool,
    /// Show the share of time in each kind of step
    #[arg(long)]
    profile: bool,
    /// Read the whole head at every token, without the screen
    #[arg(long)]
    full_head: bool,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let model = args.model.open(args.model.options().full_head(args.full_head))?;
    let info = model.info();
    let l3_bytes = info.machine.groups.iter().map(|group| group.l3_bytes as usize).max();
    let Args { tokens, prompt_tokens, depth, cold, .. } = args;
    let (batch, runs, evict) = (args.batch.get(), args.runs.get(), l3_bytes.filter(|_| args.evict));
    let text = args.file.as_ref().map(|path| Text::file(path)?.whole()).transpose()?;
    let text = text.map(|text| model.encode(&text)).transpose()?.unwrap_or_default();
    let timings =
        model.bench(Workload { tokens, prompt_tokens, depth, batch, runs, evict, cold }, &text)?;

    let Timings { decode, prefill, evicted, crowded, cold, bytes_per_token, dram_share, .. } =
        timings;
    let [p50, p99] = [0, 1].map(|at| timings.latency.map(|times| times[at].as_secs_f64() * 1e3));
    let (gb_s, roofline) =
        (decode.map(|rate| rate * bytes_per_token / 1e9), timings.roofline / 1e9);
    let profile = if decode.is_some() { &timings.decode_profile } else { &timings.prefill_profile };
    let share_of =
        |phase| profile.iter().find(|share| share.0 == phase).map_or(0.0, |share| share.1);
    let wait_share = share_of(Phase::Wait);
    let disk =
        timings.disk.zip(decode).map(|(disk, rate)| (disk, disk.bytes_per_token * rate / 1e9));
    let named = |profile: &[(Phase, f64)]| -> Map<String, Value> {
        profile
            .iter()
            .map(|(phase, share)| (format!("{phase:?}").to_lowercase(), json!(share)))
            .collect()
    };

    if json {
        let mut result = json!({
            "decode_tok_s": decode, "prefill_tok_s": prefill, "p50_ms": p50, "p99_ms": p99,
            "bytes_per_token": bytes_per_token.round() as u64, "gb_s": gb_s, "roofline_gb_s": roofline,
            "wait_share": wait_share, "dram_share": dram_share, "cores": info.plan.workers.len(),
            "isa": info.isa.name(), "cpu": info.machine.name, "batch": batch,
        });
        for (key, rate) in
            [("evicted_tok_s", evicted), ("crowded_tok_s", crowded), ("cold_tok_s", cold)]
        {
            rate.into_iter().for_each(|rate| result[key] = json!(rate));
        }
        if let Some((disk, gb_s)) = disk {
            result["disk"] = json!({
                "bytes_per_token": disk.bytes_per_token.round() as u64, "gb_s": gb_s, "wait_share": share_of(Phase::Disk),
                "expert_hit_rate": disk.expert_hits, "experts_guessed": disk.experts_guessed,
            });
        }
        if args.profile {
            result["profile"] = json!({"decode": named(&timings.decode_profile), "prefill": named(&timings.prefill_profile)});
        }
        return Ok(show!("{result}")?);
    }

    show!("{}, {} workers, {}", info.machine.name, info.plan.workers.len(), info.isa)?;
    let rates = [
        ("prefill", prefill, String::new()),
        (
            "decode",
            decode,
            p50.zip(p99)
                .map(|(p50, p99)| format!("p50 {p50:.3} ms, p99 {p99:.3} ms"))
                .unwrap_or_default(),
        ),
        ("crowded", crowded, "beside a busy thread that reads nothing".into()),
        ("evicted", evicted, "beside one that thrashes L3".into()),
        ("cold", cold, "weights flushed before each token".into()),
    ];
    for (name, rate, remark) in rates {
        rate.map_or(Ok(()), |rate| {
            show!("{}", format!("{name:<8} {rate:>9.1} tok/s  {remark}").trim_end())
        })?;
    }
    if let Some(gb_s) = gb_s {
        let dram = dram_share
            .map_or("no DRAM counter".into(), |share| format!("{:.0}% from DRAM", 100.0 * share));
        show!(
            "reads    {gb_s:>9.1} GB/s   {:.1} MB a token; a plain read of the weights gets {roofline:.1} GB/s; {dram}",
            bytes_per_token / 1e6
        )?;
    }
    if let Some((disk, gb_s)) = disk {
        let (megabytes, waited) = (disk.bytes_per_token / 1e6, 100.0 * share_of(Phase::Disk));
        show!(
            "disk     {gb_s:>9.1} GB/s   {megabytes:.1} MB a token; waited for {waited:.0}% of the time"
        )?;
        if let Some((hits, guessed)) = disk.expert_hits.zip(disk.experts_guessed) {
            let (hits, guessed) = (100.0 * hits, 100.0 * guessed);
            show!(
                "experts  {hits:>9.1} %      were in memory or on their way; {guessed:.1}% as many were read on a guess"
            )?;
        }
    }
    show!("waiting  {:>9.1} %", 100.0 * wait_share)?;
    for (name, profile) in
        [("decode", &timings.decode_profile), ("prefill", &timings.prefill_profile)]
    {
        if args.profile && !profile.is_empty() {
            let shares = profile
                .iter()
                .map(|(phase, share)| format!("{phase:?} {:.1}%", 100.0 * share).to_lowercase());
            show!("{name} time: {}", shares.collect::<Vec<_>>().join(", "))?;
        }
    }
    Ok(())
}
