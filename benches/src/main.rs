//! Times the GPU tier on synthetic weights in the shape of an 8B. It needs no network, and no
//! checkout: copy the program to the machine that has the card.

use std::{
    io::{Write, stdout},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Parser;
use hotset::{DType, Device, Options, Workload, hardware};
use hotset_format::{Checkpoint, Precision, export};
use serde_json::json;

#[derive(Parser)]
struct Args {
    /// An 8B has 32
    #[arg(long, default_value = "32")]
    layers: usize,
    /// The types to time
    #[arg(long, default_values = ["q4_0", "bf16"])]
    dtype: Vec<DType>,
    /// The budget of the streaming runs [default: half of the model]
    #[arg(long, value_name = "SIZE")]
    vram: Option<ByteSize>,
    /// Tokens in each run of decoding; a prompt has four times as many
    #[arg(short = 'n', long, default_value = "64")]
    tokens: usize,
    /// Runs to take the median of
    #[arg(long, default_value = "3")]
    runs: usize,
    /// A Python that has torch for CUDA, transformers and accelerate, to compare with in bf16
    #[arg(long, default_value = "python3")]
    python: PathBuf,
}

fn main() -> Result<()> {
    let (args, mut out) = (Args::parse(), stdout());
    let (adapter, rates) =
        (hardware::adapters().into_iter().next(), hardware::gpu_bandwidths(512 << 20)?);
    let name = adapter.context("no GPU")?.name;
    writeln!(
        out,
        "{name}: memory {:.0} GB/s, bus {:.1} GB/s; synthetic weights\n",
        rates.memory / 1e9,
        rates.bus / 1e9
    )?;
    writeln!(
        out,
        "| type | run | GPU memory | prompt tok/s | decode tok/s | against |\n|---|---|---|---|---|---|"
    )?;
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": args.layers,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 4096,
    })
    .to_string();

    for &dtype in &args.dtype {
        let (folder, checkpoint) =
            (tempfile::tempdir()?, Checkpoint::synthetic_repeating(&config, 0, dtype)?);
        let (path, precision) = (
            folder.path().join("8B.gguf"),
            Precision { dtype: Some(dtype), head_dtype: Some(dtype) },
        );
        export(&checkpoint, &checkpoint.synthetic_text(), precision, &path)?;
        let budget = args.vram.map_or(path.metadata()?.len() / 2, |size| size.0);
        for (run, vram, gpu_only) in [
            ("resident", None, true),
            ("streaming", Some(budget), true),
            ("with the CPU", Some(budget), false),
        ] {
            let options = Options::new()
                .device(Device::Gpu)
                .vram(vram)
                .gpu_only(gpu_only)
                .context(4 * args.tokens + 1);
            let Timed { prompt, decode, taken, reads: [own, moved] } =
                time(&options, &path, &args)?;
            let against = match (run, moved) {
                ("resident", 0.0) => format!(
                    "{:.0}% of its memory's rate; the target is 70%",
                    100.0 * own * decode / rates.memory
                ),
                ("resident", _) => "it does not fit this card".into(),
                ("streaming", _) => format!(
                    "{:.0}% of its bus's rate; the target is 85%",
                    100.0 * moved * decode / rates.bus
                ),
                _ if dtype != DType::BF16 => String::new(),
                _ => match offloaded(&args, &config, budget) {
                    Ok(peer) => format!(
                        "{:.2} times accelerate's {peer:.2} tok/s; the target is 2",
                        decode / peer
                    ),
                    Err(error) => format!("accelerate did not run: {error}"),
                },
            };
            writeln!(
                out,
                "| {dtype} | {run} | {} | {prompt:.1} | {decode:.2} | {against} |",
                ByteSize(taken)
            )?;
        }
    }
    Ok(())
}

struct Timed {
    prompt: f64,
    decode: f64,
    taken: u64,
    /// The bytes of a token that are on the GPU, and those that are not.
    reads: [f64; 2],
}

fn time(options: &Options, path: &Path, &Args { tokens, runs, .. }: &Args) -> Result<Timed> {
    let model = options.open(path)?;
    let workload = Workload {
        tokens,
        prompt_tokens: 4 * tokens,
        depth: 0,
        batch: 1,
        runs,
        evict: None,
        cold: false,
    };
    let (timings, plan) = (model.bench(workload, &[])?, &model.info().plan);
    let (prompt, decode) = timings.prefill.zip(timings.decode).context("nothing was timed")?;
    let (weights, taken) = (plan.weights(), plan.vram.as_ref().map_or(0, |vram| vram.bytes()));
    Ok(Timed {
        prompt,
        decode,
        taken,
        reads: [weights.gpu as f64, (weights.ram + weights.disk) as f64],
    })
}

/// The rate of `transformers` with `accelerate`'s offloading, within the same budget.
fn offloaded(args: &Args, config: &str, budget: u64) -> Result<f64> {
    let numbers = [budget as usize, args.tokens].map(|number| number.to_string());
    let output = Command::new(&args.python)
        .args(["-c", include_str!("offload.py"), config])
        .args(numbers)
        .output()?;
    let complaint =
        String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().to_owned();
    String::from_utf8_lossy(&output.stdout).trim().parse().ok().context(complaint)
}
