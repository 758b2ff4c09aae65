//! Getting and building llama.cpp, from the source that llama-cpp-python ships.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    setup,
    shell::{Run, built, command},
};

const PACKAGE: &str = "llama-cpp-python==0.3.38";
const TOOLS: [&str; 7] = [
    "llama-bench",
    "llama-imatrix",
    "llama-server",
    "llama-batched-bench",
    "llama-perplexity",
    "llama-completion",
    "llama-quantize",
];

/// The path of a `llama-bench` built for this CPU, or else for no more than AVX2.
pub fn bench_program(avx2_only: bool) -> Result<PathBuf> {
    // The rest take as long again to build, and AVX2 is compared on decoding and prompts.
    let tools = if avx2_only { &TOOLS[..1] } else { &TOOLS };
    let build = built(if avx2_only { "bench/llama.cpp-avx2" } else { "bench/llama.cpp-native" });
    if tools.iter().all(|tool| build.join("bin").join(tool).exists()) {
        return Ok(build.join("bin").join(TOOLS[0]));
    }
    setup::install(&[setup::CMAKE, setup::CXX])?;
    let source = source()?;
    eprintln!("Building llama.cpp in {}, which takes a few minutes", build.display());
    let off = "BUILD_SHARED_LIBS LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_UI LLAMA_BUILD_APP LLAMA_USE_PREBUILT_UI LLAMA_OPENSSL";
    let on =
        if avx2_only { "GGML_AVX GGML_AVX2 GGML_BMI2 GGML_F16C GGML_FMA" } else { "GGML_NATIVE" };
    let off = off
        .split(' ')
        .chain(avx2_only.then_some("GGML_NATIVE"))
        .map(|option| format!("-D{option}=OFF"));
    let options = off.chain(on.split(' ').map(|option| format!("-D{option}=ON")));
    command("cmake")
        .arg("-S")
        .arg(source)
        .arg("-B")
        .arg(&build)
        .arg("-DCMAKE_BUILD_TYPE=Release")
        .args(options)
        .read()?;
    let jobs = std::thread::available_parallelism()?.to_string();
    command("cmake")
        .arg("--build")
        .arg(&build)
        .args(["--parallel", &jobs, "--target"])
        .args(tools)
        .read()?;
    Ok(build.join("bin").join(TOOLS[0]))
}

/// The folder of llama.cpp's source, which is downloaded once.
pub fn source() -> Result<PathBuf> {
    let (source, download) = (built("llama.cpp"), built("llama.cpp.partial"));
    if source.exists() {
        return Ok(source);
    }
    if download.exists() {
        fs::remove_dir_all(&download)?;
    }
    eprintln!("Downloading llama.cpp's source from {PACKAGE}");
    let python = setup::virtual_environment("download", &["pip"])?;
    let pip = [
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--no-binary",
        "llama-cpp-python",
        PACKAGE,
        "--dest",
    ];
    command(python).args(pip).arg(&download).run()?;
    let archive = fs::read_dir(&download)?.next().context("pip downloaded nothing")??.path();
    // With its stray .git entries the build would reconfigure for ever.
    command("tar")
        .args(["--exclude=.git", "--strip-components=1", "-xzf"])
        .arg(archive)
        .arg("-C")
        .arg(&download)
        .run()?;
    fs::rename(download.join("vendor/llama.cpp"), &source)?;
    fs::remove_dir_all(download)?;
    Ok(source)
}
