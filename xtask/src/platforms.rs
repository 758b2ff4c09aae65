//! Other machines, from an x86-64 Linux one: by emulation, or else by type-checking.

use std::{env, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    setup::{self, ARM64_LIBC, ARM64_LINKER, QEMU},
    shell::{Run, built, command, in_workspace, release_binary},
};

#[derive(clap::Args)]
pub struct Args {
    /// Which to check [default: all]
    platforms: Vec<Platform>,
    /// Passed to `cargo test` on ARM64, to choose tests
    #[arg(last = true)]
    tests: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Platform {
    /// The kernel, format and runtime tests on an emulated Neoverse N1, which has dot products
    Neoverse,
    /// The same on an emulated Cortex-A72, which has none
    CortexA72,
    /// The command on an emulated Haswell and Nehalem
    OldX86,
    /// Type-check the library and the command for x86-64 Windows
    Windows,
    /// Type-check them for macOS on Apple silicon
    Macos,
}

const ARM64: &str = "aarch64-unknown-linux-gnu";
const WINDOWS: &str = "x86_64-pc-windows-msvc";
const MACOS: &str = "aarch64-apple-darwin";

pub fn run(Args { platforms, tests }: &Args) -> Result<()> {
    ensure!(
        cfg!(all(target_arch = "x86_64", target_os = "linux")),
        "this task needs x86-64 Linux; `cargo xtask test` tests the machine that it runs on"
    );
    let all = if platforms.is_empty() { Platform::value_variants() } else { platforms };
    all.iter().try_for_each(|platform| match platform {
        Platform::Neoverse => arm64("neoverse-n1", tests),
        Platform::CortexA72 => arm64("cortex-a72", tests),
        Platform::OldX86 => old_x86(),
        Platform::Windows => type_check(WINDOWS),
        Platform::Macos => type_check(MACOS),
    })
}

/// Cargo of the oldest supported Rust, so that this checks that version too.
fn cross_cargo(arguments: &str, target: &str) -> Result<Command> {
    let programs = setup::oldest_rust(&[ARM64, WINDOWS, MACOS])?;
    let mut cargo = in_workspace(programs.join("cargo"));
    let path = env::var_os("PATH").unwrap_or_default();
    cargo
        .env("PATH", env::join_paths([programs].into_iter().chain(env::split_paths(&path)))?)
        .env("CARGO_TARGET_DIR", built("platforms/build"))
        .env_remove("CARGO")
        .args(arguments.split(' '))
        .args(["--locked", "--target", target]);
    Ok(cargo)
}

fn arm64(cpu: &str, tests: &[String]) -> Result<()> {
    setup::install(&[QEMU, ARM64_LINKER, ARM64_LIBC])?;
    cross_cargo("test --release -p hotset-kernels -p hotset-format -p hotset-runtime", ARM64)?
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-aarch64")
        .env("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu")
        .env("QEMU_CPU", cpu)
        // Else the harness reports slow tests, and the test that counts allocations sees that.
        .env("RUST_TEST_THREADS", "1")
        .args(tests)
        .run()
}

fn old_x86() -> Result<()> {
    setup::install(&[QEMU])?;
    let hotset = release_binary()?;
    for (cpu, isa) in [("Haswell", "avx2"), ("Nehalem", "portable")] {
        let greedy = ["generate", "-p", "Once upon a time", "-n", "50", "--temperature", "0"];
        // The same text shows that the emulated CPU was given the kernels meant for it.
        let expected = command(&hotset).args(greedy).args(["--isa", isa]).read()?;
        let found = emulated(cpu, &hotset).args(greedy).read()?;
        ensure!(found == expected, "as a {cpu}, hotset wrote {found:?} and not {expected:?}");
        println!("{cpu}:");
        emulated(cpu, &hotset).args(["check", "--ctx", "256"]).run()?;
    }
    Ok(())
}

fn emulated(cpu: &str, program: &Path) -> Command {
    let mut qemu = command("qemu-x86_64");
    // Else it warns of each feature of the kernel's that it does not emulate.
    qemu.arg("-cpu").arg(format!("{cpu},check=off")).arg(program);
    qemu
}

/// Nothing is linked, so the build scripts that compile or find C libraries are left out.
fn type_check(target: &str) -> Result<()> {
    let mut clippy = cross_cargo("clippy --keep-going -p hotset -p hotset-cli", target)?;
    let aws_lc = linked_name("aws-lc-sys")?;
    for setting in [
        "hwloc.rustc-link-lib=[]".to_owned(),
        format!("{aws_lc}.rustc-cfg=['universal','aws_lc_has_native_private_seed']"),
        format!("{aws_lc}.include=''"),
    ] {
        clippy.arg("--config").arg(format!("target.{target}.{setting}"));
    }
    // This has blake3 do without its C.
    clippy.env("CARGO_FEATURE_PURE", "1").args(["--", "-D", "warnings"]).run()
}

/// The name under which a package's build script can be replaced.
fn linked_name(package: &str) -> Result<String> {
    let metadata = crate::shell::metadata("--locked")?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let links = packages.find(|found| found["name"] == package).and_then(|it| it["links"].as_str());
    links.map(str::to_owned).with_context(|| format!("{package} is no longer a dependency"))
}
