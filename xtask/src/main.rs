//! Tasks for working on hotset. It must build without hwloc, since it is what installs that.
#![forbid(unsafe_code)]

mod bench;
mod dependencies;
mod llama_cpp;
mod platforms;
mod setup;
mod shell;
mod synth;
mod tidy;

use anyhow::Result;
use clap::Parser;
use shell::{Run, built, cargo, command, in_workspace, release_binary};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what is missing, and generate text from the built-in model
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
    /// Check where unsafe code and intrinsics live, and the direction, use and licences of dependencies
    Tidy,
    /// Install what is missing, and test other CPUs by emulation and other systems by type-checking
    Platforms(platforms::Args),
    /// Compare token ids and logits with transformers, in a Python environment of its own
    ReferenceCheck {
        /// Passed to xtask/reference/check.py; try --help
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Compare calibrated export with llama-quantize
    Quantization {
        /// Passed to xtask/reference/quantization.py; try --help
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Time hotset and its peers side by side
    Bench(bench::Args),
    /// Time the library, Python and the server, or put the server through a long check
    Serving {
        #[arg(value_parser = ["speed", "soak", "harness"])]
        script: String,
        /// Passed to that script in xtask/serving; try --help
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build the Python wheel into target/wheels/release
    Wheel,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo => command(release_binary()?)
            .args(["generate", "-p", "Once upon a time", "-n", "200", "--ignore-eos"])
            .run(),
        Task::Test => test(),
        Task::Export { arguments } => {
            command(release_binary()?).arg("export").args(arguments).run()
        }
        Task::Synth(args) => synth::run(&args),
        Task::Tidy => tidy::run(),
        Task::Platforms(args) => platforms::run(&args),
        Task::ReferenceCheck { arguments } => reference_script("check")?.args(arguments).run(),
        Task::Quantization { arguments } => {
            let programs = llama_cpp::bench_program(false)?.with_file_name("");
            reference_script("quantization")?.arg("--llama-cpp").arg(programs).args(arguments).run()
        }
        Task::Bench(args) => bench::run(&args),
        Task::Serving { script, arguments } => serving(&script, &arguments),
        Task::Wheel => setup::install_wheel(&setup::python_tools()?, "release"),
    }
}

fn reference_script(name: &str) -> Result<std::process::Command> {
    let (hotset, mut script) =
        (release_binary()?, command(setup::reference_python(&["gguf", "accelerate"])?));
    cargo("build --release --package hotset-cli --example logits").run()?;
    script
        .arg(shell::root().join(format!("xtask/reference/{name}.py")))
        .arg("--hotset")
        .arg(hotset);
    Ok(script)
}

fn serving(script: &str, arguments: &[String]) -> Result<()> {
    let python = if script == "harness" {
        setup::reference_python(&["lm_eval[api]", "accelerate"])?
    } else {
        setup::python_tools()?
    };
    let mut run = in_workspace(&python);
    run.arg(format!("xtask/serving/{script}.py")).args(arguments).env("HOTSET", release_binary()?);
    if script == "speed" {
        cargo("build --release --package hotset-cli --example stream").run()?;
        setup::install_wheel(&python, "release")?;
        run.env("LLAMA_SERVER", llama_cpp::bench_program(false)?.with_file_name("llama-server"));
    }
    run.run()
}

fn test() -> Result<()> {
    setup::build_tools()?;
    setup::lint_tools()?;
    // The fuzz targets are only linted, but libFuzzer is built even so.
    setup::install(&[setup::MESA, setup::CXX])?;
    let python = setup::python_tools()?;
    let module = |line: &str| {
        let mut module = in_workspace(&python);
        module.arg("-m").args(line.split(' ')).env("HOTSET", built("debug/hotset")).run()
    };
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path fuzz/Cargo.toml").run()?;
    tidy::run()?;
    ["ruff check", "ruff format --check", "mypy"].into_iter().try_for_each(module)?;
    cargo("clippy --locked --workspace --all-features --all-targets -- -D warnings").run()?;
    cargo("clippy --locked --package hotset --no-default-features -- -D warnings").run()?;
    cargo(
        "clippy --manifest-path fuzz/Cargo.toml --all-targets --target-dir target -- -D warnings",
    )
    .run()?;
    // The ignored tests are those that need a download.
    cargo("test --locked --workspace --all-features -- --include-ignored")
        .env("LLAMA_CPP_SOURCE", llama_cpp::source()?)
        // As the trainer's documentation asks.
        .env("RAYON_NUM_THREADS", "1")
        .run()?;
    setup::install_wheel(&python, "dev")?;
    ["pytest crates/hotset-python/tests", "pytest crates/hotset-server/tests"]
        .into_iter()
        .try_for_each(module)
}
