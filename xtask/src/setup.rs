//! Installing what a fresh machine lacks.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail, ensure};

use crate::shell::{Run, built, cargo, command, in_workspace};

/// Something that the system must have, and its packages for apt, dnf, pacman and Homebrew.
pub struct Need {
    what: &'static str,
    /// A command that succeeds if it is there.
    probe: &'static [&'static str],
    packages: [&'static str; 4],
}

const MANAGERS: [(&str, &str); 4] = [
    ("apt-get", "install --yes --no-install-recommends"),
    ("dnf", "install --assumeyes"),
    ("pacman", "--sync --needed --noconfirm"),
    ("brew", "install"),
];

const HWLOC: Need = Need {
    what: "hwloc",
    probe: &["pkg-config", "--atleast-version=2.8", "hwloc"],
    packages: ["pkg-config libhwloc-dev", "pkgconf hwloc-devel", "pkgconf hwloc", "pkgconf hwloc"],
};
const UDEV: Need = Need {
    what: "libudev, which hwloc links",
    probe: &["pkg-config", "--exists", "libudev"],
    packages: ["libudev-dev", "systemd-devel", "systemd-libs", ""],
};
const PYTHON: Need = Need {
    what: "Python",
    probe: &["python3", "-c", "import ensurepip, venv"],
    packages: ["python3 python3-venv", "python3", "python", "python"],
};
/// Its software adapter runs the real shaders where there is no GPU.
pub const MESA: Need = Need {
    what: "Mesa's Vulkan drivers",
    probe: &["sh", "-c", "[ $(uname) != Linux ] || ls /usr/share/vulkan/icd.d/lvp_icd*"],
    packages: ["mesa-vulkan-drivers libvulkan1", "mesa-vulkan-drivers", "vulkan-swrast", ""],
};
pub const CMAKE: Need = Need {
    what: "CMake",
    probe: &["cmake", "--version"],
    packages: ["cmake make", "cmake make", "cmake make", "cmake"],
};
pub const CXX: Need = Need {
    what: "a C++ compiler",
    probe: &["c++", "--version"],
    packages: ["g++", "gcc-c++", "gcc", "gcc"],
};
pub const QEMU: Need = Need {
    what: "QEMU's user-mode emulators",
    probe: &["qemu-aarch64", "--version"],
    packages: ["qemu-user", "qemu-user", "qemu-user", ""],
};
pub const ARM64_LINKER: Need = Need {
    what: "a linker for ARM64",
    probe: &["aarch64-linux-gnu-gcc", "--version"],
    packages: ["gcc-aarch64-linux-gnu", "gcc-aarch64-linux-gnu", "aarch64-linux-gnu-gcc", ""],
};
pub const ARM64_LIBC: Need = Need {
    what: "a C library for ARM64",
    probe: &["test", "-e", "/usr/aarch64-linux-gnu/lib/libc.so"],
    packages: ["libc6-dev-arm64-cross", "", "aarch64-linux-gnu-glibc", ""],
};

/// Installs those of `needs` that are missing. At a terminal it asks first.
pub fn install(needs: &[Need]) -> Result<()> {
    let missing: Vec<_> = needs
        .iter()
        .filter(|need| !command(need.probe[0]).args(&need.probe[1..]).works())
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let what = missing.iter().map(|need| need.what).collect::<Vec<_>>().join("; ");
    let Some(index) = MANAGERS.iter().position(|(name, _)| command(name).arg("--version").works())
    else {
        bail!("missing: {what}. Install that with your system's package manager");
    };
    let (manager, verb) = MANAGERS[index];
    let packages = missing.iter().map(|need| need.packages[index]).collect::<Vec<_>>().join(" ");
    let needs_sudo = manager != "brew" && command("id").arg("-u").read()?.trim() != "0";
    let prefix = if needs_sudo { format!("sudo {manager}") } else { manager.to_owned() };
    eprintln!("Missing: {what}.\nInstalling with: {prefix} {verb} {packages}");
    if io::stdin().is_terminal() {
        eprint!("Go ahead? [Y/n] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or("n".into());
        ensure!(matches!(answer.trim(), "" | "y" | "Y" | "yes"), "nothing was installed");
    }
    let refresh = (manager == "apt-get").then(|| format!("{prefix} update"));
    for line in refresh.into_iter().chain([format!("{prefix} {verb} {packages}")]) {
        let words: Vec<&str> = line.split_whitespace().collect();
        command(words[0]).args(&words[1..]).env("DEBIAN_FRONTEND", "noninteractive").run()?;
    }
    Ok(())
}

pub fn build_tools() -> Result<()> {
    if cfg!(target_os = "linux") { install(&[HWLOC, UDEV]) } else { install(&[HWLOC]) }
}

/// Adds rustfmt and clippy where they are missing.
pub fn lint_tools() -> Result<()> {
    if !cargo("fmt --version").works() || !cargo("clippy --version").works() {
        command("rustup").args(["component", "add", "rustfmt", "clippy"]).run()?;
    }
    Ok(())
}

/// The folder of programs of the oldest supported Rust, which has a library for each of `targets`.
pub fn oldest_rust(targets: &[&str]) -> Result<PathBuf> {
    const VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
    // conda-forge's is preferred as it stays within the build folder.
    let folder = built(&format!("platforms/rust-{VERSION}"));
    if targets.iter().all(|target| folder.join("lib/rustlib").join(target).exists()) {
        return Ok(folder.join("bin"));
    }
    eprintln!("Installing Rust {VERSION} for {}", targets.join(", "));
    if has_micromamba() {
        let libraries = targets.iter().map(|target| format!("rust-std-{target}={VERSION}"));
        micromamba_create(&folder).arg(format!("rust={VERSION}")).args(libraries).run()?;
        return Ok(folder.join("bin"));
    }
    command("rustup")
        .args(["toolchain", "install", VERSION, "--profile=minimal", "--component=clippy"])
        .args(["--no-self-update", "--target", &targets.join(",")])
        .run()?;
    let cargo = command("rustup").args(["which", "--toolchain", VERSION, "cargo"]).read()?;
    Ok(Path::new(cargo.trim()).with_file_name(""))
}

fn has_micromamba() -> bool {
    command("micromamba").arg("--version").works()
}

/// Makes an environment in `folder`, of the packages that are added as arguments.
fn micromamba_create(folder: &Path) -> Command {
    let mut create = command("micromamba");
    create.args(["create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"]).arg(folder);
    create
}

/// A Python that has what lints, builds and tests the package, and the clients of the server.
pub fn python_tools() -> Result<PathBuf> {
    virtual_environment(
        "tools",
        &["ruff", "mypy", "maturin", "pytest", "numpy", "openai", "ray[data]"],
    )
}

/// Builds the wheel in `profile`, and installs it for `python`, which has [`python_tools`].
pub fn install_wheel(python: &Path, profile: &str) -> Result<()> {
    let folder = built(&format!("wheels/{profile}"));
    let build = [
        "-m",
        "maturin",
        "build",
        "--locked",
        "--manifest-path",
        "crates/hotset-python/Cargo.toml",
    ];
    in_workspace(python).args(build).args(["--profile", profile, "--out"]).arg(&folder).run()?;
    let install = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--force-reinstall",
        "--no-deps",
        "--no-index",
        "hotset",
    ];
    command(python).args(install).arg("--find-links").arg(folder).run()
}

/// A Python in the build folder that has `packages`.
pub fn virtual_environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = built(&format!("python/{name}"));
    let python = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    if !python.exists() {
        install(&[PYTHON])?;
        command("python3").args(["-m", "venv"]).arg(&folder).run()?;
    }
    if !has_modules(&python, packages) {
        eprintln!("Installing {} into {}", packages.join(", "), folder.display());
        command(&python).args(["-m", "pip", "install", "--quiet"]).args(packages).run()?;
    }
    Ok(python)
}

/// A Python that has PyTorch and transformers. conda-forge's build of those is far the smaller.
pub fn reference_python(more: &[&str]) -> Result<PathBuf> {
    const MODULES: [&str; 2] = ["torch", "transformers"];
    let folder = built("python/reference");
    let python = folder.join("bin/python");
    if !has_modules(&python, &MODULES) && has_micromamba() {
        eprintln!("Installing PyTorch and transformers into {}", folder.display());
        let packages = ["python=3.12", "pytorch-cpu", "transformers>=5"];
        micromamba_create(&folder).args(packages).run()?;
    }
    virtual_environment("reference", &[&MODULES[..], more].concat())
}

fn has_modules(python: &Path, packages: &[&str]) -> bool {
    let script =
        "import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))";
    let modules = packages.iter().filter_map(|package| package.split('[').next());
    command(python).args(["-c", script]).args(modules).works()
}
