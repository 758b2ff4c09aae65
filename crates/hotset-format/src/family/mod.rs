//! A family is data: its names, its defaults, and how its config departs from Llama's.

mod common;
mod deepseek;
mod gemma;
mod gpt;
mod gpt_neox;
mod granite;
mod lfm2;
mod llama;
mod phi;
mod qwen;

use crate::{
    ModelSpec, Result,
    binding::{Binding, CHECKPOINT_NAMES, GGUF_NAMES},
    config::Config,
    error::{invalid, unsupported},
};

/// Where several families share a GGUF architecture, the first reads its files.
const FAMILIES: &[Family] = &[
    llama::LLAMA,
    llama::MISTRAL,
    llama::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    gemma::GEMMA3,
    phi::PHI3,
    granite::GRANITE,
    granite::GRANITE_MOE,
    deepseek::DEEPSEEK_V2,
    deepseek::DEEPSEEK_V3,
    lfm2::LFM2,
    gpt::GPT2,
    gpt::GPT_NEO,
    gpt_neox::GPT_NEOX,
];

#[derive(Debug)]
pub(crate) struct Family {
    /// Its `model_type` in `config.json`.
    pub model_type: &'static str,
    /// Its `general.architecture`, if GGUF has one.
    pub architecture: Option<&'static str>,
    /// What `transformers` assumes for options that a config leaves out, as JSON.
    pub defaults: &'static str,
    /// Its own names for options, each with Llama's.
    pub aliases: &'static [(&'static str, &'static str)],
    /// What stands before most tensor names in a checkpoint that has a head.
    pub prefix: &'static str,
    /// Tensor names that differ from Llama's.
    pub names: &'static [Binding],
    /// Tensor names that differ from GGUF's usual ones.
    pub gguf_names: &'static [Binding],
    /// Whether adjacent elements of a checkpoint's queries and keys rotate together.
    pub interleaves: fn(&Config) -> Result<bool>,
    /// Whether they do in GGUF.
    pub gguf_interleaves: bool,
    /// What a checkpoint's norm weights lack; GGUF has it added.
    pub norm_offset: f32,
    /// Rewrites options that would be misread or refused as Llama's.
    pub prepare: fn(&mut Config) -> Result<()>,
    /// Changes the spec that a Llama with this config would have.
    pub adjust: fn(&Config, &mut ModelSpec) -> Result<()>,
}

impl Family {
    /// Nothing differs from Llama, but for the order of rows in GGUF.
    const PLAIN: Self = Self {
        model_type: "",
        architecture: None,
        defaults: "{}",
        aliases: &[],
        prefix: "model.",
        names: &[],
        gguf_names: &[],
        interleaves: |_| Ok(false),
        gguf_interleaves: false,
        norm_offset: 0.0,
        prepare: |_| Ok(()),
        adjust: |_, _| Ok(()),
    };

    pub fn of(config: &Config) -> Result<&'static Self> {
        let (key, name_of): (_, fn(&Self) -> _) = match config.from_gguf {
            true => ("general.architecture", |family| family.architecture),
            false => ("model_type", |family| Some(family.model_type)),
        };
        let name = config.text(key)?.ok_or_else(|| invalid!("`{key}` is missing"))?;
        FAMILIES.iter().find(|family| name_of(family) == Some(name)).ok_or_else(|| {
            let mut known: Vec<_> = FAMILIES.iter().filter_map(name_of).collect();
            known.dedup();
            unsupported!("`{name}` models are not supported; these are: {}", known.join(", "))
        })
    }

    pub fn spec(&'static self, config: &Config) -> Result<ModelSpec> {
        let mut complete = Config::from_json(self.defaults)?;
        complete.from_gguf = config.from_gguf;
        complete.values.extend(config.values.clone());
        self.aliases.iter().for_each(|(own, key)| complete.alias(own, key));
        (self.prepare)(&mut complete)?;
        let mut spec = common::llama_spec(self.model_type, &complete)?;
        (self.adjust)(&complete, &mut spec)?;
        Ok(spec)
    }

    /// The bindings to try, in order.
    pub fn bindings(&self, gguf: bool) -> impl Iterator<Item = &'static Binding> + Clone + use<> {
        match gguf {
            true => self.gguf_names.iter().chain(GGUF_NAMES),
            false => self.names.iter().chain(CHECKPOINT_NAMES),
        }
    }
}
