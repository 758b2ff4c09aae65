//! Small random models of each kind of step.
#![allow(dead_code)]

use std::sync::Arc;

use hotset_format::{Checkpoint, DType, Precision};
use hotset_kernels::Kernels;
use hotset_plan::{Options, Plan};
use hotset_runtime::{Engine, Generation, Settings};
use hotset_topology::Machine;

/// Widths that are no multiple of a block or a tile, and head counts that divide badly.
pub const KINDS: [&str; 6] = [
    r#""model_type": "llama", "num_key_value_heads": 3, "tie_word_embeddings": true"#,
    r#""model_type": "gpt_neox", "partial_rotary_factor": 0.5"#,
    r#""model_type": "gpt2""#,
    r#""model_type": "gemma3_text", "head_dim": 24, "num_key_value_heads": 1, "sliding_window": 50, "sliding_window_pattern": 2"#,
    r#""model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 5, "num_experts_per_tok": 2"#,
    r#""model_type": "lfm2", "num_key_value_heads": 2, "full_attn_idxs": [1], "conv_L_cache": 4, "block_auto_adjust_ff_dim": false"#,
];

pub fn checkpoint(kind: &str, vocab: usize, seed: u64) -> Checkpoint {
    let config = format!(
        r#"{{"hidden_size": 72, "intermediate_size": 172, "num_hidden_layers": 3, "num_attention_heads": 6,
        "vocab_size": {vocab}, "max_position_embeddings": 700, {kind}}}"#
    );
    Checkpoint::synthetic(&config, seed).unwrap()
}

pub fn pure(dtype: DType) -> Precision {
    Precision { dtype: Some(dtype), head_dtype: Some(dtype) }
}

pub fn options(dtype: DType, threads: usize) -> Options {
    Options { precision: pure(dtype), threads: Some(threads), ..Options::default() }
}

pub fn engine_on(checkpoint: &Arc<Checkpoint>, options: &Options, kernels: Kernels) -> Engine {
    let plan = Plan::new(
        checkpoint.spec(),
        &|weight| checkpoint.tensor(weight).dtype(),
        &Machine::detect(),
        options,
    );
    Engine::load(checkpoint.clone(), plan.unwrap(), kernels).unwrap()
}

pub fn engine(checkpoint: &Arc<Checkpoint>, dtype: DType, threads: usize) -> Engine {
    engine_on(checkpoint, &options(dtype, threads), Kernels::best())
}

pub fn tokens(count: usize, seed: usize) -> Vec<u32> {
    (0..count).map(|at| ((at * at * 31 + at * 7 + seed * 13) % 300) as u32).collect()
}

/// The logits after each token, with the tokens fed `chunk` at a time.
pub fn logits(engine: &mut Engine, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    let (mut sequence, mut rows) = (engine.sequence().unwrap(), Vec::new());
    for chunk in tokens.chunks(chunk) {
        sequence.push(chunk).unwrap();
        engine.logits(&mut sequence, rows.len(), |row| rows.push(row.to_vec())).unwrap();
    }
    rows
}

pub fn start(engine: &Engine, prompt: &[u32], settings: Settings) -> Generation {
    let mut sequence = engine.sequence().unwrap();
    sequence.push(prompt).unwrap();
    Generation::new(engine, sequence, settings).unwrap()
}

pub fn finish(engine: &mut Engine, generations: &mut [Generation]) -> Vec<Vec<u32>> {
    let mut outputs = vec![Vec::new(); generations.len()];
    while generations.iter().any(|generation| generation.finish().is_none()) {
        engine.advance(generations).unwrap();
        for (generation, output) in generations.iter_mut().zip(&mut outputs) {
            output.extend(std::iter::from_fn(|| generation.take_token()));
        }
    }
    outputs
}

pub fn generate(engine: &mut Engine, prompt: &[u32], settings: Settings) -> Vec<u32> {
    let generation = start(engine, prompt, settings);
    finish(engine, &mut [generation]).remove(0)
}
