//! Checks the rules of docs/architecture.md that the compiler cannot.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    dependencies,
    shell::{metadata, root, rust_files},
};

/// Each crate, and the crates of this workspace that it may depend on.
const DEPENDENCIES: [(&str, &[&str]); 15] = [
    ("hotset-topology", &[]),
    ("hotset-format", &["hotset-topology"]),
    ("hotset-kernels", &[]),
    ("hotset-plan", &["hotset-format", "hotset-kernels", "hotset-topology"]),
    ("hotset-gpu", &["hotset-format", "hotset-kernels", "hotset-plan"]),
    (
        "hotset-runtime",
        &["hotset-format", "hotset-gpu", "hotset-kernels", "hotset-plan", "hotset-topology"],
    ),
    ("hotset-tokenizer", &["hotset-format"]),
    (
        "hotset-calibrate",
        &["hotset-format", "hotset-kernels", "hotset-plan", "hotset-runtime", "hotset-topology"],
    ),
    ("hotset-train", &["hotset-format", "hotset-tokenizer"]),
    (
        "hotset",
        &[
            "hotset-calibrate",
            "hotset-train",
            "hotset-format",
            "hotset-gpu",
            "hotset-kernels",
            "hotset-plan",
            "hotset-runtime",
            "hotset-tokenizer",
            "hotset-topology",
        ],
    ),
    ("hotset-server", &["hotset"]),
    ("hotset-python", &["hotset"]),
    ("hotset-cli", &["hotset", "hotset-server"]),
    ("hotset-benches", &["hotset", "hotset-format", "hotset-kernels"]),
    ("xtask", &["hotset-format", "hotset-topology"]),
];

/// The files that may hold unsafe code. Clippy demands a reason for each block.
const UNSAFE: &[&str] = &[
    "hotset-cli/src/main.rs",
    "hotset-format/src/storage.rs",
    "hotset-gpu/src/device.rs",
    "hotset-gpu/src/pipelines.rs",
    "hotset-kernels/src/attention.rs",
    "hotset-kernels/src/matmul/blocks.rs",
    "hotset-kernels/src/matmul/floats.rs",
    "hotset-kernels/src/matmul/mod.rs",
    "hotset-kernels/src/matmul/sketches.rs",
    "hotset-kernels/src/memory.rs",
    "hotset-kernels/src/simd/avx2.rs",
    "hotset-kernels/src/simd/avx512.rs",
    "hotset-kernels/src/simd/neon.rs",
    "hotset-runtime/src/cache.rs",
    "hotset-runtime/src/cell.rs",
    "hotset-runtime/src/gpu/pass.rs",
    "hotset-runtime/src/pool/crew.rs",
    "hotset-runtime/src/pool/mod.rs",
    "hotset-runtime/src/pool/seat.rs",
    "hotset-runtime/src/stream/mod.rs",
    "hotset-runtime/src/worker/attention.rs",
    "hotset-runtime/src/worker/convolution.rs",
    "hotset-runtime/src/worker/supply.rs",
    "hotset-runtime/tests/allocations.rs",
    "hotset-topology/src/os/mod.rs",
    "hotset-runtime/tests/loom.rs",
];

const LONGEST_FILE: usize = 600;

pub fn run() -> Result<()> {
    let (metadata, crates) = (metadata("--no-deps")?, root().join("crates"));
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let mut faults = direction_faults(packages);
    faults.extend(dependencies::unused_faults(packages)?);
    faults.extend(dependencies::licence_faults()?);
    for path in rust_files(&crates)? {
        let name = path.strip_prefix(&crates)?.to_string_lossy().replace('\\', "/");
        let source = fs::read_to_string(&path)?;
        faults.extend(source_faults(&name, &source).map(|fault| format!("{name} {fault}")));
    }
    if fs::read_to_string(root().join(".cargo/config.toml"))?.contains("target-cpu") {
        faults.push("instruction sets are chosen at run time, so no target-cpu may be set".into());
    }
    ensure!(faults.is_empty(), "tidy found:\n{}", faults.join("\n"));
    Ok(())
}

fn source_faults(name: &str, source: &str) -> impl Iterator<Item = &'static str> {
    let code = || source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let has = |words: &[&str]| code().any(|line| words.iter().any(|word| line.contains(word)));
    let is_library = name.contains("/src/") && !name.starts_with("hotset-cli/");
    let rules = [
        (
            has(&["arch::", "::arch", "asm!"]) && !name.starts_with("hotset-kernels/"),
            "uses intrinsics outside the kernels",
        ),
        (
            has(&["allow(unsafe_code", "expect(unsafe_code"]) && !UNSAFE.contains(&name),
            "allows unsafe code, and is not on the list",
        ),
        (has(&["println!", "print!", "dbg!"]) && is_library, "prints, and is part of the library"),
        (source.lines().count() > LONGEST_FILE, "is long enough to have two jobs"),
    ];
    rules.into_iter().filter_map(|(broken, fault)| broken.then_some(fault))
}

fn direction_faults(packages: &[Value]) -> Vec<String> {
    let mut faults = Vec::new();
    for package in packages {
        let allowed = DEPENDENCIES
            .iter()
            .find(|(name, _)| package["name"] == *name)
            .map_or(&[][..], |rule| rule.1);
        for dependency in package["dependencies"].as_array().into_iter().flatten() {
            let is_ours = dependency["path"].is_string() && dependency["kind"] != "dev";
            if is_ours && !allowed.iter().any(|name| dependency["name"] == *name) {
                faults
                    .push(format!("{} may not depend on {}", package["name"], dependency["name"]));
            }
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::source_faults;

    #[test]
    fn finds_each_kind_of_fault_and_ignores_comments() {
        let count = |name, source| source_faults(name, source).count();
        assert_eq!(count("hotset-plan/src/x.rs", "use std::arch::x86_64::*;"), 1);
        assert_eq!(count("hotset-kernels/src/x.rs", "use std::arch::x86_64::*;"), 0);
        assert_eq!(
            count("hotset-plan/src/x.rs", "#![allow(unsafe_code)]\nfn f() { println!() }"),
            2
        );
        assert_eq!(count("hotset-plan/src/x.rs", "//! println!(\"an example\");"), 0);
    }
}
