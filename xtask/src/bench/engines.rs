//! Taking one measurement from hotset or from a peer. Every result is a rate.

use std::{
    ffi::OsStr,
    fs,
    io::Read,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{
    capped::{self, Cap},
    cases::Work,
};
use crate::shell::{Run, built, command, root};

const SCORED_TEXT: &str = include_str!("../../../crates/hotset-cli/src/commands/check.txt");
const DOCUMENTS: usize = 8;
const START_PROMPT: &str = "Once upon a time";

/// What all engines have in common.
pub struct Conditions {
    pub hotset: PathBuf,
    pub threads: usize,
    pub cores: Option<String>,
    pub isa: Option<String>,
}

/// One of hotset's measurements.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub rate: f64,
    /// While decoding: bytes a token, and the share of a plain read's bandwidth that it reached.
    /// Under a cap, both are of the disk.
    pub reading: Option<(f64, f64)>,
}

impl Conditions {
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some(cores) = &self.cores else { return command(program) };
        let mut pinned = command("taskset");
        pinned.args(["-c", cores]).arg(program);
        pinned
    }

    fn hotset(&self, subcommand: &str, model: &Path, arguments: &str) -> Command {
        let mut hotset = self.command(&self.hotset);
        hotset
            .arg(subcommand)
            .arg(model)
            .args(["--threads", &self.threads.to_string()])
            .args(arguments.split_whitespace());
        hotset.args(self.isa.iter().flat_map(|isa| ["--isa", isa]));
        hotset
    }

    pub fn measure(&self, work: Work, model: &Path, repeats: usize) -> Result<Sample> {
        let bench = |arguments: &str, key: &str| {
            let result =
                json(self.hotset("bench", model, &format!("--json --runs {repeats} {arguments}")))?;
            let reading = result["gb_s"]
                .as_f64()
                .zip(result["roofline_gb_s"].as_f64())
                .map(|(own, limit)| own / limit);
            Ok(Sample {
                rate: number(&result[key])?,
                reading: result["bytes_per_token"].as_f64().zip(reading),
            })
        };
        let rate = match work {
            Work::Decode => return bench("--prompt-tokens 0", "decode_tok_s"),
            Work::Prompt => return bench("-n 0", "prefill_tok_s"),
            Work::Batch => return bench("--prompt-tokens 0 -n 128 --batch 16", "decode_tok_s"),
            Work::Deep => return bench("--prompt-tokens 0 -n 64 --depth 2000", "decode_tok_s"),
            Work::Score => {
                let (file, tokens) = self.documents(model)?;
                let start = Instant::now();
                self.hotset("score", model, "--lines").arg("-f").arg(file).read()?;
                (DOCUMENTS * tokens) as f64 / start.elapsed().as_secs_f64()
            }
            Work::Capped(megabytes) => {
                let arguments =
                    format!("--json --runs 1 --prompt-tokens 0 -n {} -f", capped::TOKENS);
                let (mut bench, cap) =
                    (self.hotset("bench", model, &arguments), Cap::new(megabytes, model)?);
                let result = json(cap.around(bench.arg(capped::varied_text()?)))?;
                let limit =
                    hotset_topology::probe::file_bandwidth(model, Duration::from_millis(500))?;
                let share = number(&result["disk"]["gb_s"])? * 1e9 / limit;
                let reading = Some((number(&result["disk"]["bytes_per_token"])?, share));
                return Ok(Sample { rate: number(&result["decode_tok_s"])?, reading });
            }
            Work::Tasks => self.tasks(model)?,
            Work::Start => starts_per_second(
                self.hotset("generate", model, "-n 1 --ignore-eos").args(["-p", START_PROMPT]),
            )?,
        };
        Ok(Sample { rate, reading: None })
    }

    /// A file with a document on each line, and the tokens in each.
    fn documents(&self, model: &Path) -> Result<(PathBuf, usize)> {
        let (path, line) = (
            built("bench/documents.txt"),
            SCORED_TEXT.split_whitespace().collect::<Vec<_>>().join(" "),
        );
        fs::write(&path, format!("{line}\n").repeat(DOCUMENTS))?;
        let ids = command(&self.hotset).arg("tokenize").arg(model).args(["-p", &line]).read()?;
        Ok((path, ids.split_whitespace().count()))
    }

    /// Tokens a second over all the answers together.
    fn tasks(&self, model: &Path) -> Result<f64> {
        let (mut tokens, mut seconds) = (0.0, 0.0);
        for task in fs::read_dir(root().join("xtask/tasks"))? {
            let (path, mut chat) = (task?.path(), self.hotset("chat", model, "--json -t 0 -n 600"));
            chat.arg("-f").arg(&path);
            let answer = json(chat)?;
            ensure!(
                answer["finish_reason"] == "stop",
                "the answer to {} loops, so it cannot count",
                path.display()
            );
            let count = answer["tokens"].as_array().map_or(0, Vec::len) as f64 - 1.0;
            (tokens, seconds) =
                (tokens + count, seconds + count / number(&answer["decode_tok_s"])?);
        }
        Ok(tokens / seconds)
    }
}

/// A build of llama.cpp, or of a fork, found by its `llama-bench`.
pub struct Peer {
    pub name: String,
    bench: PathBuf,
    /// Whether it takes ik_llama.cpp's options.
    repacks: bool,
}

impl Peer {
    pub fn new(bench: PathBuf, name: Option<&str>) -> Result<Self> {
        let help = command(&bench)
            .arg("--help")
            .output()
            .with_context(|| format!("cannot run {}", bench.display()))?;
        let repacks = String::from_utf8_lossy(&help.stdout).contains("--run-time-repack");
        let name = name
            .or(repacks.then_some("ik_llama.cpp"))
            .map_or(bench.display().to_string(), str::to_owned);
        Ok(Self { name, bench, repacks })
    }

    /// The settings of which the fastest is used.
    pub fn flag_sets(&self, work: Work) -> &'static [&'static str] {
        match (self.repacks, work) {
            (false, Work::Start) => &["-no-cnv", "-no-cnv --no-repack"],
            // Repacking would copy the weights out of the mapping, and so past the cap.
            (false, Work::Capped(_)) => &["-fa on --no-repack"],
            (true, Work::Capped(_)) => &["-fa on"],
            (false, _) => &["-fa on", "-fa off"],
            (true, Work::Start) => &[""],
            (true, Work::Batch | Work::Score) => {
                &["-rtr -mqkv -fa on", "-rtr -mqkv -fa off", "-fa on"]
            }
            (true, _) => &["-rtr 1 -mqkv 1 -fa 0", "-rtr 1 -mqkv 1 -fa 1", "-fa 1"],
        }
    }

    pub fn measure(
        &self,
        conditions: &Conditions,
        work: Work,
        (model, flags): (&Path, &str),
        repeats: usize,
    ) -> Result<f64> {
        let tool = |name: &str, arguments: &str| {
            let mut tool = conditions.command(self.bench.with_file_name(name));
            tool.arg("-m").arg(model).args(["-t", &conditions.threads.to_string()]);
            tool.args(flags.split_whitespace()).args(arguments.split_whitespace());
            tool
        };
        let bench = |arguments: &str| {
            let name = self.bench.file_name().unwrap_or_default().to_string_lossy();
            let output = tool(&name, &format!("-o json -r {repeats} {arguments}")).read()?;
            // Forks print notes among the results, so the output is not always JSON.
            let samples = output
                .rsplit_once("\"samples_ts\":")
                .and_then(|(_, rest)| rest.split_inclusive(']').next());
            Ok(super::median(serde_json::from_str(
                samples.context("llama-bench gave no samples")?,
            )?))
        };
        match work {
            Work::Decode | Work::Tasks => bench("-p 0 -n 256"),
            Work::Prompt => bench("-p 256 -n 0"),
            Work::Deep if self.repacks => bench("-p 0 -n 0 -gp 2000,64"),
            Work::Deep => bench("-p 0 -n 64 -d 2000"),
            Work::Batch => {
                let mut batched = tool("llama-batched-bench", "-c 4096 -npp 1 -ntg 128 -npl 16");
                let output = batched.output()?;
                let table =
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
                let decoding = |row: &str| row.split('|').nth(8)?.trim().parse().ok();
                table.lines().find_map(decoding).context("llama-batched-bench gave no table")
            }
            Work::Score => {
                let (file, tokens) = conditions.documents(model)?;
                let start = Instant::now();
                tool(
                    "llama-perplexity",
                    &format!("-c {tokens} -b {tokens} --chunks {DOCUMENTS} -f"),
                )
                .arg(file)
                .read()?;
                Ok((DOCUMENTS * tokens) as f64 / start.elapsed().as_secs_f64())
            }
            Work::Capped(megabytes) => {
                let arguments =
                    format!("-c {} -b 1 -ub 1 --chunks 2 --no-warmup -f", capped::TOKENS);
                let (mut tool, cap) =
                    (tool("llama-perplexity", &arguments), Cap::new(megabytes, model)?);
                capped::second_chunk(cap.around(tool.arg(capped::varied_text()?)))
            }
            Work::Start => {
                let name = if self.repacks { "llama-cli" } else { "llama-completion" };
                let arguments =
                    "-n 1 -c 512 --temp 0 --ignore-eos --no-warmup --no-display-prompt -p";
                starts_per_second(tool(name, arguments).arg(START_PROMPT))
            }
        }
    }
}

/// The inverse of the time from starting `command` to its first byte of output.
fn starts_per_second(command: &mut Command) -> Result<f64> {
    // llama.cpp often exits before its logger has printed the token.
    for _ in 0..20 {
        let start = Instant::now();
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let first = child.stdout.as_mut().context("no pipe")?.read_exact(&mut [0]);
        let seconds = start.elapsed().as_secs_f64();
        if child.wait_with_output()?.status.success() && first.is_ok() {
            return Ok(1.0 / seconds);
        }
    }
    bail!("{command:?} gave no token")
}

fn json(mut command: Command) -> Result<Value> {
    Ok(serde_json::from_str(&command.read()?)?)
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().context("hotset gave no rate")
}
