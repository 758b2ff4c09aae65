//! Decoding real text within a memory cgroup, which counts the page cache too.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, built, command, root};

/// Tokens in a run. Every engine is fed two runs of the same text, and the second is timed.
pub const TOKENS: usize = 48;

/// A cgroup below this process's own. Making one takes root, or a delegated cgroup.
pub struct Cap(PathBuf);

impl Cap {
    /// Also drops `model` from the page cache, where it would count against another cgroup.
    pub fn new(megabytes: u64, model: &Path) -> Result<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let own =
            |marker: &str| membership.lines().find_map(|line| Some(line.split_once(marker)?.1));
        let (parent, limit) = match own(":memory:") {
            Some(path) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
            // In version 2 a cgroup with processes cannot limit its children, so this is a sibling.
            None => (format!("/sys/fs/cgroup{}/..", own("0::").unwrap_or("/")), "memory.max"),
        };
        let cap = Self(Path::new(&parent).join(format!("hotset-{}", std::process::id())));
        fs::create_dir(&cap.0)
            .and_then(|()| fs::write(cap.0.join(limit), (megabytes * 1_000_000).to_string()))
            .context("cannot make a memory cgroup; the capped rows need root")?;
        command("dd")
            .arg(format!("if={}", model.display()))
            .args(["iflag=nocache", "count=0", "status=none"])
            .run()?;
        Ok(cap)
    }

    pub fn around(&self, inner: &Command) -> Command {
        let mut outer = command("sh");
        outer.args(["-c", r#"echo $$ > "$0" && exec "$@""#]).arg(self.0.join("cgroup.procs"));
        outer.arg(inner.get_program()).args(inner.get_args());
        outer
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        drop(fs::remove_dir(&self.0));
    }
}

/// The first sentence of each paragraph of a text on many subjects.
pub fn varied_text() -> Result<PathBuf> {
    let text = fs::read_to_string(root().join("crates/hotset-cli/src/commands/check.txt"))?;
    let starts =
        text.split("\n\n").filter_map(|paragraph| paragraph.split_inclusive(['.', '?']).next());
    let path = built("bench/varied.txt");
    fs::write(&path, starts.collect::<Vec<_>>().join(" ") + &text)?;
    Ok(path)
}

/// The rate of the second chunk of `llama-perplexity`, which prints `[n]` as each one ends.
pub fn second_chunk(mut perplexity: Command) -> Result<f64> {
    let mut child = perplexity.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let parts = BufReader::new(child.stdout.take().context("no pipe")?).split(b']');
    let is_end = |part: &Vec<u8>| part.ends_with(b"[1") || part.ends_with(b"[2");
    let ends: Vec<_> = parts.map_while(Result::ok).filter(is_end).map(|_| Instant::now()).collect();
    ensure!(child.wait()?.success() && ends.len() == 2, "llama-perplexity failed under the cap");
    Ok(TOKENS as f64 / (ends[1] - ends[0]).as_secs_f64())
}
