//! Weights that come from disk give the logits of resident ones, and a failed read is an error.

mod common;

use std::{fs, path::Path, sync::Arc};

use common::*;
use hotset_format::{Checkpoint, DType, Source, export};
use hotset_kernels::Kernels;
use hotset_plan::{Disk, Options, Plan, Ram, Split};
use hotset_runtime::{Engine, Error, Scheduler, Settings, Task};
use hotset_topology::Machine;

fn saved(kind: &str, dtype: DType, path: &Path) -> Arc<Checkpoint> {
    let checkpoint = checkpoint(kind, 333, 1);
    export(&checkpoint, &checkpoint.synthetic_text(), pure(dtype), path).unwrap();
    Arc::new(Source::open(path).unwrap().checkpoint().unwrap())
}

/// An engine that keeps `share` of what it could beyond the least.
fn streamed(checkpoint: &Arc<Checkpoint>, options: &Options, share: f64) -> Engine {
    let (stored, machine) = (|weight: &_| checkpoint.tensor(weight).dtype(), Machine::detect());
    let mut plan = Plan::new(checkpoint.spec(), &stored, &machine, options).unwrap();
    let stream = plan.stream();
    let (least, most) = (stream.least_bytes(), stream.bytes(stream.split(u64::MAX)));
    let split: Split = stream.split(least + (share * (most - least) as f64) as u64);
    plan.tiers.ram = Some(Ram { budget: 1 << 30, used: 0, is_measured: false });
    plan.tiers.pass_rows = 16 + (share * 240.0) as usize;
    plan.tiers.disk = Some(Disk { stream, split, loaders: 3 });
    Engine::load(checkpoint.clone(), plan, Kernels::best()).unwrap()
}

#[test]
fn logits_do_not_depend_on_the_budget() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), tokens(70, 0));
    for (index, kind) in KINDS.into_iter().enumerate() {
        // GGUF cannot express every kind, and the others are streamed from memory.
        let checkpoint = match index {
            3 | 6 => Arc::new(checkpoint(kind, 333, 1)),
            _ => saved(
                kind,
                DType::WRITABLE[index % 3],
                &folder.path().join(format!("{index}.gguf")),
            ),
        };
        // Rows of the file's own type go through the ring as they are, and others as tiles.
        for dtype in [DType::WRITABLE[index % 3], DType::WRITABLE[3 + index % 2]] {
            let expected = logits(&mut engine(&checkpoint, dtype, 1), &tokens, 512);
            for (threads, chunk, share) in
                [(1, 1, 0.0), (2, 512, 0.0), (3, 7, 0.4), (2, 1, 0.8), (5, 512, 1.0)]
            {
                let found = logits(
                    &mut streamed(&checkpoint, &options(dtype, threads), share),
                    &tokens,
                    chunk,
                );
                assert!(found == expected, "{kind} {dtype}, {threads} threads, keeping {share}");
            }
        }
    }
}

#[test]
fn stored_blocks_give_the_same_logits_through_the_ring() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), tokens(20, 0));
    let kind = format!(r#"{}, "hidden_size": 192, "intermediate_size": 352"#, KINDS[0]);
    for dtype in [DType::Q8_0, DType::Q4_0] {
        let checkpoint = saved(&kind, dtype, &folder.path().join(format!("{dtype}.gguf")));
        let expected = logits(&mut engine(&checkpoint, dtype, 1), &tokens, 512);
        for (threads, chunk) in [(1, 1), (3, 512)] {
            assert!(
                logits(&mut streamed(&checkpoint, &options(dtype, threads), 0.0), &tokens, chunk)
                    == expected
            );
        }
        // The prompt is longer than a pass, and the first has no output.
        let settings = Settings { max_tokens: Some(5), ..Settings::default() };
        let [resident, from_disk] =
            [engine(&checkpoint, dtype, 1), streamed(&checkpoint, &options(dtype, 2), 0.0)]
                .map(|mut engine| generate(&mut engine, &tokens, settings.clone()));
        assert_eq!(resident, from_disk);
    }
}

#[test]
fn a_first_pass_from_the_file_gives_the_same_logits_or_an_error() {
    let (folder, tokens) = (tempfile::tempdir().unwrap(), tokens(70, 0));
    for (index, kind) in KINDS.into_iter().enumerate().filter(|(index, _)| ![3, 6].contains(index))
    {
        let (dtype, path) =
            (DType::WRITABLE[index % 3], folder.path().join(format!("{index}.gguf")));
        let checkpoint = saved(kind, dtype, &path);
        let lazy = |threads| {
            let stored = |weight: &_| checkpoint.tensor(weight).dtype();
            let plan =
                Plan::new(checkpoint.spec(), &stored, &Machine::detect(), &options(dtype, threads));
            Engine::load_lazily(checkpoint.clone(), plan.unwrap(), Kernels::best()).unwrap()
        };
        let expected = logits(&mut engine(&checkpoint, dtype, 1), &tokens, 512);
        for (threads, chunk) in [(1, 1), (2, 512), (3, 7)] {
            assert!(
                logits(&mut lazy(threads), &tokens, chunk) == expected,
                "{kind}, {threads} threads"
            );
        }
        let mut engine = lazy(2);
        fs::File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
        let mut sequence = engine.sequence().unwrap();
        sequence.push(&tokens).unwrap();
        assert!(matches!(engine.complete(sequence, Task::Logits(0..1)), Err(Error::Read(_))));
    }
}

#[test]
fn a_batch_shares_each_read_and_only_routed_experts_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let reads = |kind: &str, sequences: usize| {
        let checkpoint = saved(kind, DType::F16, &folder.path().join("model.gguf"));
        let mut engine = streamed(&checkpoint, &options(DType::F16, 2), 0.0);
        let settings = Settings {
            max_tokens: Some(40),
            speculation: hotset_runtime::Speculation::Off,
            ..Settings::default()
        };
        let mut jobs: Vec<_> =
            (0..sequences).map(|at| start(&engine, &[at as u32], settings.clone())).collect();
        finish(&mut engine, &mut jobs);
        Scheduler::new(engine, 0).reads().unwrap()
    };
    let [alone, together] = [1, 12].map(|sequences| reads(KINDS[0], sequences).bytes);
    assert!(alone > 0 && together < alone * 11 / 10, "{alone} {together}");
    assert_eq!(reads(KINDS[4], 1).experts, 40 * 3 * 2);
}

#[test]
fn a_file_that_shrinks_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    for (kind, share) in [(KINDS[0], Some(0.0)), (KINDS[4], Some(0.5)), (KINDS[1], None)] {
        let (checkpoint, options) = (saved(kind, DType::F16, &path), options(DType::F16, 2));
        let mut engine = match share {
            Some(share) => streamed(&checkpoint, &options, share),
            None => engine_on(&checkpoint, &options, Kernels::best()),
        };
        logits(&mut engine, &tokens(20, 0), 4);
        fs::File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
        // Streamed weights fail even for tokens whose embeddings have been read.
        for tokens in [tokens(20, if share.is_some() { 0 } else { 1 }), tokens(20, 1)] {
            let mut sequence = engine.sequence().unwrap();
            sequence.push(&tokens).unwrap();
            let error = engine.complete(sequence, Task::Logits(0..20)).err().unwrap();
            assert!(
                matches!(error, Error::Read(_)) && error.to_string().contains("shrank"),
                "{error}"
            );
        }
    }
}
