//! Hotset and its peers on the same files and cores. The machine's speed drifts, so they take
//! turns, and each round gives one ratio.

mod capped;
mod cases;
mod engines;
mod report;

use std::path::{Path, PathBuf};

use anyhow::Result;
use cases::{Case, Work};
use engines::{Conditions, Peer};
use report::{Row, Series};

use crate::{
    llama_cpp,
    shell::{Run, built, cargo, command, release_binary},
};

#[derive(clap::Args)]
pub struct Args {
    /// Small models and three rounds: under two minutes, once everything is built
    #[arg(long)]
    quick: bool,
    /// Another llama-bench program to compare with, such as ik_llama.cpp's; may be repeated
    #[arg(long, value_name = "PATH")]
    peer: Vec<PathBuf>,
    /// Only the rows whose work and model contain all of these words; may be repeated
    #[arg(long, value_name = "WORDS")]
    only: Vec<String>,
    /// Rounds in which the engines take turns [default: 5, or 3 with --quick]; at most 3 from 250 MB on
    #[arg(long)]
    rounds: Option<usize>,
    /// Run every engine on these CPUs, through taskset
    #[arg(long)]
    cores: Option<String>,
    /// Threads for every engine [default: one for each core]
    #[arg(long)]
    threads: Option<usize>,
    /// Hold hotset and llama.cpp to AVX2
    #[arg(long)]
    avx2: bool,
    /// Time the GPU tier instead, with the arguments after `--`; try `-- --help`
    #[arg(long)]
    gpu: bool,
    #[arg(last = true, requires = "gpu", hide = true)]
    for_gpu: Vec<String>,
    /// Where to write results.md, results.json and results.svg [default: target/bench]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    if args.gpu {
        return cargo("run --release --package hotset-benches --features gpu --")
            .args(&args.for_gpu)
            .run();
    }
    let hotset = release_binary()?;
    let llama_bench = llama_cpp::bench_program(args.avx2)?;
    let quantizer = llama_bench.with_file_name("llama-quantize");
    let mut peers = vec![Peer::new(llama_bench, Some("llama.cpp"))?];
    for path in &args.peer {
        peers.push(Peer::new(path.clone(), None)?);
    }

    let mut describe = command(if args.cores.is_some() { Path::new("taskset") } else { &hotset });
    args.cores.iter().for_each(|cores| _ = describe.args(["-c", cores]).arg(&hotset));
    let machine: serde_json::Value =
        serde_json::from_str(&describe.args(["hw", "--json"]).read()?)?;
    let cores = machine["cores"]
        .as_array()
        .map_or(1, Vec::len)
        .min(machine["parallelism"].as_u64().unwrap_or(1) as usize);
    let (threads, isa) = (args.threads.unwrap_or(cores), args.avx2.then(|| "avx2".to_owned()));
    let conditions = Conditions { hotset, threads, cores: args.cores.clone(), isa };

    let mut rows = Vec::new();
    let rounds = args.rounds.unwrap_or(if args.quick { 3 } else { 5 }).max(1);
    for case in cases::all() {
        let title = format!("{} {}", case.work.name(), case.model_name());
        let named = |words: &String| words.split(' ').all(|word| title.contains(word));
        if (case.quick || !args.quick) && (args.only.is_empty() || args.only.iter().any(named)) {
            let row = measure(
                case,
                &case.file(&conditions.hotset, &quantizer)?,
                &conditions,
                &peers,
                rounds,
            )?;
            eprintln!("{}", row.line());
            rows.push(row);
        }
    }
    let isa = conditions.isa.map_or(machine["isa"].clone(), Into::into);
    let setting = format!("{}, {threads} threads, {isa}", machine["cpu"]).replace('"', "");
    report::write(&setting, &rows, args.output.as_deref().unwrap_or(&built("bench")))
}

fn measure(
    case: Case,
    file: &Path,
    conditions: &Conditions,
    peers: &[Peer],
    rounds: usize,
) -> Result<Row> {
    // A small model's run is over in milliseconds, so it is repeated within each turn.
    let file_bytes = file.metadata()?.len();
    let repeats = if file_bytes < 50_000_000 { 3 } else { 1 };
    let rounds = if file_bytes < 250_000_000 { rounds } else { rounds.min(3) };
    let mut series = Vec::new();
    for peer in peers {
        // Under a cap there is one setting, and trying it takes a minute.
        if let (Work::Capped(_), &[only]) = (case.work, peer.flag_sets(case.work)) {
            series.push(Series { engine: peer.name.clone(), flags: Some(only), rates: Vec::new() });
            continue;
        }
        let tried = peer
            .flag_sets(case.work)
            .iter()
            .map(|&flags| (flags, peer.measure(conditions, case.work, (file, flags), repeats)));
        let working = tried.filter_map(|(flags, rate)| {
            rate.inspect_err(|error| eprintln!("{}: {error}", peer.name))
                .ok()
                .map(|rate| (flags, rate))
        });
        let best = working.max_by(|a, b| a.1.total_cmp(&b.1));
        series.push(Series {
            engine: peer.name.clone(),
            flags: best.map(|best| best.0),
            rates: Vec::new(),
        });
    }

    let mut own = Vec::new();
    for _ in 0..rounds {
        own.push(conditions.measure(case.work, file, repeats)?);
        for (peer, series) in peers.iter().zip(&mut series) {
            if let Some(flags) = series.flags {
                series.rates.push(peer.measure(conditions, case.work, (file, flags), repeats)?);
            }
        }
    }
    Ok(Row::new(case, file_bytes, &own, series))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values
        .get(values.len() / 2)
        .map_or(f64::NAN, |upper| (upper + values[(values.len() - 1) / 2]) / 2.0)
}
