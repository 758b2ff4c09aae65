//! What is measured, and on which files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hotset_format::{DType, Precision};

use crate::{
    shell::{Run, built, command, root},
    synth,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// 256 tokens from an empty context.
    Decode,
    /// A prompt of 256 tokens.
    Prompt,
    /// 16 sequences at once, 128 tokens each.
    Batch,
    /// 64 tokens from position 2,000.
    Deep,
    /// Eight documents, over the whole life of the process.
    Score,
    /// Rewriting and extraction with speculation, against a peer's plain decoding.
    Tasks,
    /// Starts of the process, up to its first token.
    Start,
    /// Decoding real text under a memory cap of this many megabytes.
    Capped(u64),
}

impl Work {
    pub fn name(self) -> String {
        let name = match self {
            Self::Decode => "decode",
            Self::Prompt => "prompt",
            Self::Batch => "batch of 16",
            Self::Deep => "decode at 2,000",
            Self::Score => "score",
            Self::Tasks => "speculation",
            Self::Start => "first token",
            Self::Capped(megabytes) => return format!("capped at {megabytes} MB"),
        };
        name.into()
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub work: Work,
    /// A shape for random weights, a Hugging Face id, or the built-in model.
    model: &'static str,
    dtype: &'static str,
    pub quick: bool,
}

const BUILT_IN: &str = "crates/hotset-cli/built-in";
const PYTHIA: &str = "EleutherAI/pythia-14m";
const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SMOL_360: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

pub fn all() -> Vec<Case> {
    use Work::*;
    let cases = [
        (Decode, "stories15M", "bf16", false),
        (Decode, "stories15M", "q8_0", true),
        (Decode, "stories15M", "q4_0", true),
        (Decode, PYTHIA, "q8_0", true),
        (Decode, BUILT_IN, "q8_0", false),
        (Decode, "narrow-4M", "q8_0", false),
        (Decode, "odd-20M", "q4_0", false),
        (Decode, "stories42M", "q4_0", true),
        (Decode, "stories42M", "q8_0", false),
        (Decode, "stories110M", "q4_0", true),
        (Decode, SMOL, "q4_0", false),
        (Decode, SMOL, "q8_0", false),
        (Decode, SMOL_360, "q8_0", false),
        (Decode, SMOL_360, "Q4_K_M", false),
        (Decode, GRANITE, "q4_0", false),
        (Decode, GRANITE, "Q4_K_M", false),
        (Decode, GRANITE, "Q6_K", false),
        (Prompt, "stories15M", "q8_0", true),
        (Prompt, PYTHIA, "q8_0", true),
        (Prompt, SMOL, "q8_0", false),
        (Prompt, SMOL, "q4_0", false),
        (Prompt, GRANITE, "q4_0", false),
        (Prompt, GRANITE, "Q4_K_M", false),
        (Prompt, GRANITE, "Q6_K", false),
        (Batch, "stories15M", "q8_0", false),
        (Batch, SMOL, "q8_0", false),
        (Deep, "stories15M", "q8_0", false),
        (Deep, SMOL, "q8_0", false),
        (Score, SMOL, "q8_0", false),
        (Tasks, SMOL, "q8_0", false),
        (Start, "stories15M", "q8_0", false),
        (Start, SMOL, "q8_0", false),
        (Capped(500), GRANITE, "q8_0", false),
        (Capped(1000), GRANITE, "q8_0", false),
        (Capped(363), SMOL_360, "bf16", false),
    ];
    cases
        .into_iter()
        .map(|(work, model, dtype, quick)| Case { work, model, dtype, quick })
        .collect()
}

impl Case {
    fn is_synthetic(&self) -> bool {
        !self.model.contains('/')
    }

    fn short_name(&self) -> &'static str {
        self.model
            .rsplit('/')
            .next()
            .unwrap_or(self.model)
            .trim_end_matches("-Instruct")
            .trim_end_matches("-a400m-instruct")
    }

    pub fn model_name(&self) -> String {
        format!(
            "{} {}{}",
            self.short_name(),
            self.dtype,
            if self.is_synthetic() { " (synthetic)" } else { "" }
        )
    }

    /// The GGUF that every engine reads. Our own types are pure: the head has the same one. The
    /// mixes come from `quantizer`.
    pub fn file(&self, hotset: &Path, quantizer: &Path) -> Result<PathBuf> {
        if self.model == BUILT_IN {
            return Ok(root().join(BUILT_IN).with_extension("gguf"));
        }
        let path = built(&format!("bench/models/{}-{}.gguf", self.short_name(), self.dtype));
        if path.exists() {
            return Ok(path);
        }
        std::fs::create_dir_all(built("bench/models"))?;
        match self.dtype.parse::<DType>() {
            Ok(dtype) if self.is_synthetic() => synth::write(
                self.model,
                0,
                Precision { dtype: Some(dtype), head_dtype: Some(dtype) },
                &path,
            )?,
            Ok(_) => command(hotset)
                .args([
                    "export",
                    self.model,
                    "--dtype",
                    self.dtype,
                    "--head-dtype",
                    self.dtype,
                    "-o",
                ])
                .arg(&path)
                .run()?,
            Err(_) => {
                let (source, partial) = (
                    Self { dtype: "bf16", ..*self }.file(hotset, quantizer)?,
                    path.with_extension("partial"),
                );
                command(quantizer).arg(source).arg(&partial).arg(self.dtype).read()?;
                std::fs::rename(partial, &path)?;
            }
        }
        Ok(path)
    }
}
