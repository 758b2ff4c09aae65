//! Tasks for working on hotset. It must build without hwloc, since it is what installs that.
#![forbid(unsafe_code)]

mod bench;
mod llama_cpp;
mod setup;
mod shell;
mod synth;
mod tidy;

use anyhow::Result;
use clap::Parser;
use shell::{Run, cargo, command, release_binary};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what is missing, and generate text from a real model
    Demo,
    /// Install what is missing, and run every lint and test
    Test,
    /// Build hotset and run `hotset export` with these arguments
    Export {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Write seeded random weights in a named shape
    Synth(synth::Args),
    /// Check where unsafe code and intrinsics live, and the direction of dependencies
    Tidy,
    /// Compare token ids and logits with transformers, in a Python environment of its own
    ReferenceCheck {
        /// Passed to xtask/reference/check.py; try --help
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Time hotset and its peers side by side
    Bench(bench::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => {
            let options = ["--dtype", "q8_0", "-p", "Once upon a time", "-n", "120", "-t", "0.7"];
            command(release_binary()?)
                .args(["generate", "SmolLM2-135M-Instruct"])
                .args(options)
                .run()
        }
        Task::Test => test(),
        Task::Export { arguments } => {
            command(release_binary()?).arg("export").args(arguments).run()
        }
        Task::Synth(args) => synth::run(&args),
        Task::Tidy => tidy::run(),
        Task::ReferenceCheck { arguments } => {
            let (hotset, python) = (release_binary()?, setup::reference_python()?);
            cargo("build --release --package hotset-cli --example logits").run()?;
            command(python)
                .arg(shell::root().join("xtask/reference/check.py"))
                .arg("--hotset")
                .arg(hotset)
                .args(arguments)
                .run()
        }
        Task::Bench(args) => bench::run(&args),
    }
}

fn test() -> Result<()> {
    setup::build_tools()?;
    let python = setup::lint_tools()?;
    cargo("fmt --all --check").run()?;
    tidy::run()?;
    for lint in ["ruff check", "ruff format --check", "mypy"] {
        command(&python)
            .current_dir(shell::root().join("xtask/reference"))
            .arg("-m")
            .args(lint.split(' '))
            .run()?;
    }
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    cargo("clippy --locked --package hotset --no-default-features -- -D warnings").run()?;
    // The ignored tests are those that need a download.
    cargo("test --locked --workspace -- --include-ignored")
        .env("LLAMA_CPP_SOURCE", llama_cpp::source()?)
        .run()
}
