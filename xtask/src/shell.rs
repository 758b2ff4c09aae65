//! Running other programs.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// A path in Cargo's build folder, where everything that tasks make can be deleted.
pub fn built(path: &str) -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join(path)
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    Command::new(program)
}

/// Cargo at the workspace's root, with `arguments` split at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = in_workspace(env!("CARGO"));
    cargo.args(arguments.split(' '));
    cargo
}

/// A program that builds or checks the workspace, at its root.
pub fn in_workspace(program: impl AsRef<OsStr>) -> Command {
    let mut program = command(program);
    program.current_dir(root());
    // `cargo run` sets these for xtask itself, and some build scripts rerun when they change.
    let inherited =
        |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars()
        .map(|(name, _)| name)
        .filter(inherited)
        .for_each(|name| _ = program.env_remove(name));
    program
}

pub fn metadata(options: &str) -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&cargo(&format!("metadata --format-version 1 {options}")).read()?)?)
}

/// Every Rust source under `folder`.
pub fn rust_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(files)
}

/// Builds the `hotset` command, and returns its path.
pub fn release_binary() -> Result<PathBuf> {
    crate::setup::build_tools()?;
    cargo("build --release --package hotset-cli").run()?;
    Ok(built("release/hotset").with_extension(std::env::consts::EXE_EXTENSION))
}

pub trait Run {
    /// Runs with this terminal, and fails if the program does.
    fn run(&mut self) -> Result<()>;
    /// Returns stdout, and on failure reports the end of stderr.
    fn read(&mut self) -> Result<String>;
    /// Whether the program exists and succeeds.
    fn works(&mut self) -> bool {
        self.read().is_ok()
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status =
            self.status().with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(status.success(), "{} failed: {status}", line(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot start {:?}", self.get_program()))?;
        let complaint =
            String::from_utf8_lossy(&output.stderr[output.stderr.len().saturating_sub(600)..]);
        ensure!(output.status.success(), "{} failed: {}\n{complaint}", line(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    format!("`{}`", words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" "))
}
