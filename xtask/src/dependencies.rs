//! Checks that each dependency is used, and that its licence lets anyone ship hotset.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;
use spdx::{Expression, ParseMode};

use crate::shell::{Run, cargo, root, rust_files};

const PERMISSIVE: &[&str] = &[
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CC0-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

/// Under MPL-2.0, which binds only their own files. They come with `tokenizers` and `hf-hub`.
const FILE_COPYLEFT: &[&str] = &["colored", "option-ext"];

/// Dependencies that no code names, as they are there to turn on another crate's features.
const FOR_FEATURES: &[(&str, &str)] = &[("hotset-train", "gemm")];

/// Covers whatever any feature builds on any platform.
pub fn licence_faults() -> Result<BTreeSet<String>> {
    let tree = "tree --locked --workspace --all-features --target all --edges no-dev --prefix none";
    let lines = cargo(tree).args(["--format", "{l}|{p}"]).read()?;
    let packages = lines.lines().filter_map(|line| {
        let (licence, package) = line.split_once('|')?;
        Some((package.split(' ').next()?, licence))
    });
    Ok(packages
        .filter(|(name, licence)| !is_allowed(name, licence))
        .map(|(name, licence)| format!("{name} has the licence `{licence}`, which is not allowed"))
        .collect())
}

fn is_allowed(package: &str, licence: &str) -> bool {
    let allows =
        |id| PERMISSIVE.contains(&id) || id == "MPL-2.0" && FILE_COPYLEFT.contains(&package);
    // Older crates write `/` for OR.
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|term| term.license.id().is_some_and(|id| allows(id.name)))
    })
}

/// `packages` are the workspace's, as `cargo metadata` gives them.
pub fn unused_faults(packages: &[Value]) -> Result<Vec<String>> {
    let (mut faults, mut declared) = (Vec::new(), BTreeSet::new());
    for package in packages {
        let text = |key: &str| package[key].as_str().context("cargo metadata has changed its form");
        let (name, folder) = (text("name")?, Path::new(text("manifest_path")?).with_file_name(""));
        let (mut in_src, mut anywhere) = (String::new(), String::new());
        for path in rust_files(&folder)? {
            let source = fs::read_to_string(&path)?;
            if path.starts_with(folder.join("src")) || path.ends_with("build.rs") {
                in_src += &source;
            }
            anywhere += &source;
        }
        for dependency in package["dependencies"].as_array().into_iter().flatten() {
            let known_as = dependency["rename"].as_str().or(dependency["name"].as_str());
            let known_as = known_as.unwrap_or_default();
            let source = if dependency["kind"] == "dev" { &anywhere } else { &in_src };
            if !names(source, known_as) && !FOR_FEATURES.contains(&(name, known_as)) {
                faults.push(format!("{name} does not use {known_as}"));
            }
            declared.insert(known_as);
        }
    }
    let manifest = fs::read_to_string(root().join("Cargo.toml"))?;
    let shared = manifest.lines().skip_while(|line| *line != "[workspace.dependencies]").skip(1);
    for line in shared.take_while(|line| !line.starts_with('[')) {
        if let Some((name, _)) = line.split_once(" = ").filter(|_| !line.starts_with('#'))
            && !declared.contains(name)
        {
            faults.push(format!("no crate uses the workspace's {name}"));
        }
    }
    Ok(faults)
}

/// Whether a path in `source` starts with this crate.
fn names(source: &str, package: &str) -> bool {
    // The one dependency whose library has another name.
    let library = if package == "perf-event2" { "perf_event" } else { &package.replace('-', "_") };
    source.match_indices(library).any(|(at, _)| {
        let (before, after) = (&source[..at], &source[at + library.len()..]);
        let is_whole = !before.ends_with(|c: char| c.is_alphanumeric() || c == '_');
        is_whole
            && (after.starts_with("::")
                || before.ends_with("use ") && after.starts_with([' ', ';']))
    })
}

#[cfg(test)]
mod tests {
    use super::{is_allowed, names};

    #[test]
    fn a_licence_needs_one_allowed_choice_and_every_part_of_it() {
        for licence in ["MIT/Apache-2.0", "GPL-3.0-only OR MIT", "Apache-2.0 WITH LLVM-exception"] {
            assert!(is_allowed("any", licence), "{licence}");
        }
        for licence in ["", "GPL-3.0-only", "MIT AND GPL-3.0-only", "MPL-2.0", "see LICENSE"] {
            assert!(!is_allowed("any", licence), "{licence}");
        }
    }

    #[test]
    fn a_crate_is_named_only_by_a_whole_path() {
        assert!(names("rand_pcg::Pcg64", "rand-pcg") && names("pub use rand as dice;", "rand"));
        assert!(!names("use rand_pcg::Pcg64; fastrand::u8(..); let rand = 4;", "rand"));
    }
}
