//! The real shaders, on whatever adapter there is. Mesa's software one will do.

mod common;

use std::sync::Arc;

use common::*;
use hotset_format::{Checkpoint, DType, Precision, Tensor};
use hotset_gpu::{Gpu, Tuning};
use hotset_kernels::Kernels;
use hotset_plan::{Card, Footprint, Options, Plan, Ram, Split};
use hotset_runtime::{Engine, Error, Sampling, Settings, Speculation, Task};
use hotset_topology::Machine;

fn gpu() -> Gpu {
    Gpu::open().expect("these tests need a Vulkan driver, such as Mesa's")
}

/// A plan whose GPU holds `share` of what it could beyond the least, and whose RAM holds half of the rest.
fn plan(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    precision: Precision,
    share: f64,
    decodes_on_cpu: bool,
) -> Plan {
    let needs = gpu.footprint(checkpoint.spec());
    let needs = Footprint { most_pages: needs.most_pages.min(40), ..needs };
    let card = Card {
        budget: 1 << 30,
        needs,
        shares_ram: false,
        bus_and_ram: decodes_on_cpu.then_some([1.0, 2.0]),
    };
    let ram = Some(Ram { budget: 1 << 30, used: 0, is_measured: false });
    let options =
        Options { precision, threads: Some(2), gpu: Some(card), ram, ..Options::default() };
    let stored = |weight: &_| checkpoint.tensor(weight).dtype();
    let mut plan = Plan::new(checkpoint.spec(), &stored, &Machine::detect(), &options).unwrap();
    let bytes = |plan: &mut Plan, budget| {
        plan.hold(budget);
        plan.vram.as_ref().unwrap().bytes()
    };
    let [least, most] = [0, u64::MAX].map(|budget| bytes(&mut plan, budget));
    bytes(&mut plan, least + (share * (most - least) as f64) as u64);
    let disk = plan.tiers.disk.as_mut().unwrap();
    disk.split = disk.stream.split(
        disk.stream.bytes(Split { kept: disk.stream.order.len(), slots: disk.stream.experts }) * 3
            / 4,
    );
    plan
}

fn on(
    gpu: &Gpu,
    checkpoint: &Arc<Checkpoint>,
    precision: Precision,
    share: f64,
    decodes_on_cpu: bool,
) -> Engine {
    let plan = plan(gpu, checkpoint, precision, share, decodes_on_cpu);
    let mut bounded = gpu.clone();
    // Each buffer of a tensor that is split holds a tile of the next.
    bounded.budget = gpu.allocated() + plan.vram.as_ref().unwrap().bytes() + (16 << 10);
    let engine =
        Engine::load_on(&bounded, checkpoint.clone(), plan.clone(), Kernels::best()).unwrap();
    assert_eq!(engine.plan().vram.as_ref().unwrap().held, plan.vram.unwrap().held);
    engine
}

fn passes_the_gates(engine: &mut Engine, precision: Precision, name: &str) {
    let accuracy = engine.check(&tokens(150, 1), precision).unwrap();
    assert!(accuracy.passes(engine.gates()), "{name}: {accuracy:?}");
}

#[test]
fn every_kind_of_model_passes_the_gates_with_the_same_bits_in_every_tier() {
    let (gpu, tokens) = (gpu(), tokens(40, 0));
    for (index, kind) in KINDS.into_iter().enumerate() {
        let checkpoint = Arc::new(checkpoint(kind, 333, 1));
        let dtypes = dtypes_for_gates(&checkpoint);
        let precision = pure(dtypes[(index + 2) % dtypes.len()]);
        let mut resident = on(&gpu, &checkpoint, precision, 1.0, false);
        passes_the_gates(&mut resident, precision, kind);
        let expected = logits(&mut resident, &tokens, 512);
        for (share, chunk) in [(0.0, 7), (0.5, 1)] {
            let found = logits(&mut on(&gpu, &checkpoint, precision, share, false), &tokens, chunk);
            assert!(found == expected, "{kind}, holding {share}, in chunks of {chunk}");
        }

        // The first token follows the prompt, which is the GPU's.
        let [alone, shared] = [&mut resident, &mut on(&gpu, &checkpoint, precision, 0.3, true)]
            .map(|engine| logprobs(engine, &[&tokens[..5]]).remove(0));
        let differences: Vec<f32> = alone.iter().zip(&shared).map(|(a, b)| (a - b).abs()).collect();
        assert!(
            differences[0] == 0.0 && differences[1] < 0.1 && alone != shared,
            "{kind}: {differences:?}"
        );
    }
}

/// Those of the tokens that follow each of `prompts`, in one batch.
fn logprobs(engine: &mut Engine, prompts: &[&[u32]]) -> Vec<Vec<f32>> {
    let settings = Settings { max_tokens: Some(8), logprobs: Some(0), ..Settings::default() };
    let mut jobs: Vec<_> =
        prompts.iter().map(|prompt| start(engine, prompt, settings.clone())).collect();
    finish(engine, &mut jobs);
    jobs.into_iter().map(|job| job.output.logprobs).collect()
}

#[test]
fn what_the_cpu_takes_over_depends_on_neither_the_batch_nor_what_was_reused() {
    let (gpu, checkpoint) = (gpu(), Arc::new(checkpoint(KINDS[0], 333, 6)));
    let mut engine = on(&gpu, &checkpoint, pure(DType::Q8_0), 0.3, true);
    let prompts = [tokens(1, 0), tokens(300, 1), tokens(3, 2).repeat(9)];
    let prompts = prompts.each_ref().map(Vec::as_slice);
    let alone: Vec<_> =
        prompts.iter().flat_map(|prompt| logprobs(&mut engine, &[prompt])).collect();
    assert_eq!(logprobs(&mut engine, &prompts), alone);

    // A conversation carries on from tokens that were decoded.
    let settings = Settings { max_tokens: Some(8), ..Settings::default() };
    let mut turn = [start(&engine, prompts[2], settings)];
    finish(&mut engine, &mut turn);
    let [hotset_runtime::Job { sequence, .. }] = turn;
    let (longer, fresh) = ([sequence.tokens(), &[7]].concat(), engine.sequence().unwrap());
    assert!(
        last_logits(&mut engine, sequence, &longer).1 == last_logits(&mut engine, fresh, &longer).1
    );
}

#[test]
fn every_block_format_is_read() {
    let config = r#"{"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1,
        "num_attention_heads": 4, "vocab_size": 300}"#;
    let gpu = gpu();
    for dtype in DType::all().filter(|dtype| dtype.block_form().is_some()) {
        let mut checkpoint = Checkpoint::synthetic(config, 0).unwrap();
        let (mut state, mut values, mut scratch) =
            (7u64, vec![0.0; dtype.block_len()], Default::default());
        // Random bytes, but only those blocks whose values are of a usual size.
        let mut block = || loop {
            let mut byte = |_| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 56) as u8
            };
            let bytes: Vec<u8> = (0..dtype.row_bytes(1)).map(&mut byte).collect();
            dtype.decode(&bytes, &mut values, &mut scratch);
            if values.iter().all(|value| value.abs() < 0.15)
                && values.iter().any(|value| value.abs() > 0.03)
            {
                break bytes;
            }
        };
        let blocks: Vec<Vec<u8>> = (0..61).map(|_| block()).collect();
        for weight in
            checkpoint.program().weights().into_iter().filter(|weight| !weight.is_vector())
        {
            let count = weight.rows * weight.cols / dtype.block_len();
            let bytes = (0..count).flat_map(|at| blocks[(at * at / 7 + at) % 61].clone()).collect();
            checkpoint.set(&weight, Tensor::from_bytes(dtype, weight.cols, bytes));
        }
        let precision = Precision::default();
        passes_the_gates(
            &mut on(&gpu, &Arc::new(checkpoint), precision, 1.0, false),
            precision,
            &dtype.to_string(),
        );
    }
}

#[test]
fn larger_workgroups_no_subgroups_and_small_buffers_work_too() {
    let config = r#"{"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2, "num_key_value_heads": 1,
        "num_attention_heads": 2, "vocab_size": 300, "num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 200}"#;
    let (checkpoint, precision) =
        (Arc::new(Checkpoint::synthetic(config, 3).unwrap()), pure(DType::F32));
    let mut gpu = gpu();
    for tuning in [
        Tuning { threads: 128, ..gpu.tuning },
        Tuning { shuffled: 1, binding_bytes: 900_000, ..gpu.tuning },
    ] {
        gpu.tuning = tuning;
        for share in [1.0, 0.4] {
            let plan = plan(&gpu, &checkpoint, precision, share, false);
            let mut engine =
                Engine::load_on(&gpu, checkpoint.clone(), plan, Kernels::best()).unwrap();
            passes_the_gates(&mut engine, precision, &format!("{tuning:?}"));
        }
    }
}

#[test]
fn batches_scores_guesses_and_forks_agree_with_the_logits() {
    let (gpu, checkpoint) = (gpu(), Arc::new(checkpoint(KINDS[4], 777, 4)));
    let mut engine = on(&gpu, &checkpoint, pure(DType::Q8_0), 1.0, false);
    let settings = |temperature, speculation| {
        let sampling = Sampling { temperature, seed: 3, ..Sampling::default() };
        Settings { sampling, max_tokens: Some(20), speculation, ..Settings::default() }
    };
    let prompts: Vec<_> = (0..4).map(|index| tokens(3, index).repeat(1 + index)).collect();
    let own = |index: usize, speculation| settings(index as f32 % 2.0, speculation);
    let before = engine.submissions().unwrap();
    let alone: Vec<_> =
        (0..4).map(|at| generate(&mut engine, &prompts[at], own(at, Speculation::Off))).collect();
    assert_eq!(engine.submissions().unwrap() - before, 4 * 20);
    let mut batch: Vec<_> =
        (0..4).map(|at| start(&engine, &prompts[at], own(at, Speculation::Off))).collect();
    assert_eq!(finish(&mut engine, &mut batch), alone);
    assert_eq!(generate(&mut engine, &prompts[2], own(2, Speculation::Lookup)), alone[2]);

    let text = [&prompts[0][..], &alone[0], &tokens(120, 5)].concat();
    let rows = logits(&mut engine, &text, 512);
    let best =
        |row: &[f32]| (0..777).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
    assert_eq!(rows[2..22].iter().map(|row| best(row)).collect::<Vec<_>>(), alone[0]);
    let mut scoring = [job(&engine, &text, Task::Score { first: 1, alternatives: 0 })];
    finish(&mut engine, &mut scoring);
    for ((row, &next), found) in rows.iter().zip(&text[1..]).zip(&scoring[0].output.logprobs) {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        assert!((f64::from(row[next as usize] - found) - total.ln()).abs() < 1e-4);
    }
    let fork = scoring[0].sequence.fork().unwrap();
    assert!(last_logits(&mut engine, fork, &text[..140]).1 == rows[139]);
}

#[test]
fn a_failed_allocation_drops_weights_a_tier_and_a_lost_device_is_an_error() {
    let (mut gpu, checkpoint, tokens) =
        (gpu(), Arc::new(checkpoint(KINDS[0], 333, 5)), tokens(9, 0));
    let expected = logits(&mut on(&gpu, &checkpoint, pure(DType::F32), 1.0, false), &tokens, 512);
    let mut plan = plan(&gpu, &checkpoint, pure(DType::F32), 1.0, false);
    gpu.budget = plan.vram.as_ref().unwrap().bytes() - 200_000;
    plan.tiers.disk.as_mut().unwrap().split = Split::default();
    let mut engine = Engine::load_on(&gpu, checkpoint, plan, Kernels::best()).unwrap();
    assert!(engine.plan().weights().disk > 0 && gpu.allocated() <= gpu.budget);
    assert!(logits(&mut engine, &tokens, 512) == expected);

    gpu.close();
    for _ in 0..2 {
        let mut sequence = engine.sequence().unwrap();
        sequence.push(&tokens).unwrap();
        let error = engine.complete(sequence, Task::Logits(0..9)).err().unwrap();
        assert!(matches!(error, Error::Gpu(hotset_gpu::Error::Lost(_))), "{error}");
    }
}
