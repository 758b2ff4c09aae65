//! Small random models of each kind of step.
#![allow(dead_code)]

use std::sync::Arc;

use hotset_format::{Checkpoint, DType, Precision};
use hotset_kernels::Kernels;
use hotset_plan::{Options, Plan};
use hotset_runtime::{Engine, Hooks, Job, Sequence, Settings, Task};
use hotset_topology::Machine;

/// Widths that are no multiple of a block or a tile, and head counts that divide badly.
pub const KINDS: [&str; 8] = [
    r#""model_type": "llama", "num_key_value_heads": 3, "tie_word_embeddings": true"#,
    r#""model_type": "gpt_neox", "partial_rotary_factor": 0.5"#,
    r#""model_type": "gpt2""#,
    r#""model_type": "gemma3_text", "head_dim": 24, "num_key_value_heads": 1, "sliding_window": 50, "sliding_window_pattern": 2"#,
    r#""model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 5, "num_experts_per_tok": 2"#,
    r#""model_type": "lfm2", "num_key_value_heads": 2, "full_attn_idxs": [1], "conv_L_cache": 4, "block_auto_adjust_ff_dim": false"#,
    r#""model_type": "deepseek_v2", "q_lora_rank": null, "kv_lora_rank": 42, "qk_nope_head_dim": 20, "qk_rope_head_dim": 6,
        "v_head_dim": 52, "first_k_dense_replace": 3, "num_experts_per_tok": 2"#,
    r#""model_type": "deepseek_v3", "q_lora_rank": 35, "kv_lora_rank": 24, "qk_nope_head_dim": 33, "qk_rope_head_dim": 10,
        "v_head_dim": 9, "first_k_dense_replace": 1, "n_routed_experts": 18, "num_experts_per_tok": 3, "n_group": 3,
        "topk_group": 2, "moe_intermediate_size": 40, "n_shared_experts": 5"#,
];

pub fn checkpoint(kind: &str, vocab: usize, seed: u64) -> Checkpoint {
    let config = format!(
        r#"{{"hidden_size": 72, "intermediate_size": 172, "num_hidden_layers": 3, "num_attention_heads": 6,
        "vocab_size": {vocab}, "max_position_embeddings": 700, {kind}}}"#
    );
    Checkpoint::synthetic(&config, seed).unwrap()
}

/// Rounded activations flip near ties among a few random experts, far more than among trained ones.
pub fn dtypes_for_gates(checkpoint: &Checkpoint) -> &'static [DType] {
    let routes = ["mixtral", "deepseek_v3"].contains(&checkpoint.spec().family);
    if routes { &DType::WRITABLE[..2] } else { &DType::WRITABLE }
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
    let (mut sequence, mut rows, vocab) =
        (engine.sequence().unwrap(), Vec::new(), engine.spec().vocab);
    for chunk in tokens.chunks(chunk) {
        sequence.push(chunk).unwrap();
        let (fed, output) =
            engine.complete(sequence, Task::Logits(rows.len()..usize::MAX)).unwrap();
        rows.extend(output.logits.chunks(vocab).map(<[f32]>::to_vec));
        sequence = fed;
    }
    rows
}

/// The logits after `tokens`, with whatever `sequence` already has of them.
pub fn last_logits(
    engine: &mut Engine,
    mut sequence: Sequence,
    tokens: &[u32],
) -> (Sequence, Vec<f32>) {
    sequence.assign(tokens).unwrap();
    let (sequence, output) =
        engine.complete(sequence, Task::Logits(tokens.len() - 1..tokens.len())).unwrap();
    (sequence, output.logits)
}

pub fn job(engine: &Engine, tokens: &[u32], task: Task) -> Job {
    let mut sequence = engine.sequence().unwrap();
    sequence.push(tokens).unwrap();
    Job::new(engine, sequence, task).unwrap()
}

pub fn start(engine: &Engine, prompt: &[u32], settings: Settings) -> Job {
    job(engine, prompt, Task::Generate(settings, Hooks::default()))
}

/// The new tokens of each job.
pub fn finish(engine: &mut Engine, jobs: &mut [Job]) -> Vec<Vec<u32>> {
    while jobs.iter().any(|job| job.end.is_none()) {
        engine.advance(jobs);
    }
    assert!(jobs.iter().all(|job| matches!(job.end, Some(Ok(_)))));
    jobs.iter().map(|job| job.output.tokens.clone()).collect()
}

pub fn generate(engine: &mut Engine, prompt: &[u32], settings: Settings) -> Vec<u32> {
    let generation = start(engine, prompt, settings);
    finish(engine, &mut [generation]).remove(0)
}
