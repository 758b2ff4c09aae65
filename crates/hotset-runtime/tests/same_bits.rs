//! Nothing about how a model is run may change its logits.

mod common;

use std::sync::Arc;

use common::*;
use hotset_format::DType;
use hotset_kernels::Kernels;
use hotset_runtime::{Sampling, Scheduler, Settings, Speculation, Task};

fn settings(sampling: Sampling, speculation: Speculation) -> Settings {
    Settings { sampling, max_tokens: Some(70), speculation, ..Settings::default() }
}

#[test]
fn logits_do_not_depend_on_workers_or_chunks() {
    let tokens = tokens(300, 0);
    for (index, kind) in KINDS.into_iter().enumerate() {
        let checkpoint = Arc::new(checkpoint(kind, 333, 1));
        for dtype in [DType::WRITABLE[index % 3], DType::WRITABLE[3 + index % 2]] {
            let expected = logits(&mut engine(&checkpoint, dtype, 1), &tokens, 1);
            for (threads, chunk) in
                [(1, 512), (2, 1), (2, 7), (2, 512), (3, 7), (3, 512), (4, 100), (16, 512)]
            {
                let mut engine = engine(&checkpoint, dtype, threads);
                assert!(
                    logits(&mut engine, &tokens, chunk) == expected,
                    "{kind} {dtype}, {threads} threads, chunks of {chunk}"
                );

                // A prompt whose outputs are not wanted takes other paths, in passes of 256.
                let sequence = engine.sequence().unwrap();
                assert!(
                    last_logits(&mut engine, sequence, &tokens).1 == expected[299],
                    "{kind} {threads}"
                );
            }
        }
    }
}

#[test]
fn that_holds_on_every_instruction_set() {
    let (checkpoint, tokens) = (Arc::new(checkpoint(KINDS[0], 333, 2)), tokens(140, 1));
    for (kernels, dtype) in
        Kernels::available().flat_map(|kernels| DType::WRITABLE.map(|dtype| (kernels, dtype)))
    {
        let run = |threads, chunk| {
            logits(&mut engine_on(&checkpoint, &options(dtype, threads), kernels), &tokens, chunk)
        };
        assert!(run(1, 1) == run(2, 512), "{} {dtype}", kernels.isa());
    }
}

#[test]
fn scores_are_the_log_softmax_of_the_logits_however_they_are_batched() {
    for kind in KINDS {
        let checkpoint = Arc::new(checkpoint(kind, 777, 3));
        let texts = [tokens(290, 1), tokens(1, 2), Vec::new(), tokens(40, 3), tokens(2, 4)];
        let score = |threads, texts: &[Vec<u32>]| {
            let mut engine = engine(&checkpoint, DType::Q8_0, threads);
            let task = || Task::Score { first: 1, alternatives: 0 };
            let mut jobs: Vec<_> = texts.iter().map(|text| job(&engine, text, task())).collect();
            finish(&mut engine, &mut jobs);
            jobs.into_iter().map(|job| job.output.logprobs).collect::<Vec<_>>()
        };
        let alone: Vec<_> = texts.chunks(1).flat_map(|text| score(1, text)).collect();
        assert!(score(2, &texts) == alone && score(3, &texts) == alone, "{kind}");

        let rows = logits(&mut engine(&checkpoint, DType::Q8_0, 2), &texts[3], 64);
        assert_eq!(alone[3].len(), 39);
        for ((row, &next), found) in rows.iter().zip(&texts[3][1..]).zip(&alone[3]) {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            assert!((f64::from(row[next as usize] - found) - total.ln()).abs() < 1e-5);
        }
    }
}

#[test]
fn a_batch_gives_each_sequence_the_tokens_that_it_gets_alone() {
    let samplings = [
        Sampling::default(),
        Sampling { temperature: 0.9, seed: 5, repeat_penalty: 1.2, ..Sampling::default() },
        Sampling { temperature: 1.1, top_k: 0, top_p: 0.9, seed: 6, ..Sampling::default() },
    ];
    for (kind, dtype) in KINDS.into_iter().zip([DType::F16, DType::Q4_0].into_iter().cycle()) {
        let mut engine = engine(&Arc::new(checkpoint(kind, 2100, 4)), dtype, 2);
        let job = |index: usize| {
            (tokens(1 + index * index, index), settings(samplings[index % 3], Speculation::Off))
        };
        let alone: Vec<_> = (0..18)
            .map(job)
            .map(|(prompt, settings)| generate(&mut engine, &prompt, settings))
            .collect();
        let mut batch: Vec<_> =
            (0..18).map(job).map(|(prompt, settings)| start(&engine, &prompt, settings)).collect();
        assert_eq!(finish(&mut engine, &mut batch), alone, "{kind}");
    }
}

#[test]
fn speculation_changes_no_token() {
    let mut records = [(0, 0); 2];
    for kind in KINDS {
        let checkpoint = Arc::new(checkpoint(kind, 2100, 5));
        let (mut engine, draft) =
            (engine(&checkpoint, DType::F32, 2), engine(&checkpoint, DType::Q4_0, 2));
        let draft = Scheduler::new(draft, usize::MAX);
        for temperature in [0.0, 0.1, 0.8] {
            let sampling = Sampling {
                temperature,
                repeat_penalty: 1.0 + temperature / 8.0,
                seed: 9,
                ..Sampling::default()
            };
            let prompt = tokens(8, 1).repeat(4);
            let plain = generate(&mut engine, &prompt, settings(sampling, Speculation::Off));
            for (speculation, record) in [Speculation::Lookup, Speculation::Draft(draft.clone())]
                .into_iter()
                .zip(&mut records)
            {
                let mut guessing = [start(&engine, &prompt, settings(sampling, speculation))];
                assert_eq!(finish(&mut engine, &mut guessing)[0], plain, "{kind}");
                *record = (
                    record.0 + guessing[0].output.guesses.0,
                    record.1 + guessing[0].output.guesses.1,
                );
            }
        }
    }
    // Both paths were taken: some guesses were right, and some were wrong.
    assert!(records.iter().all(|&(guessed, right)| 0 < right && right < guessed), "{records:?}");
}

#[test]
fn a_draft_may_have_a_differently_padded_vocabulary() {
    let mut target = engine(&Arc::new(checkpoint(KINDS[0], 400, 6)), DType::F32, 2);
    let plain =
        generate(&mut target, &tokens(9, 0), settings(Sampling::default(), Speculation::Off));
    for rows in [310, 512] {
        let draft = engine(&Arc::new(checkpoint(KINDS[0], rows, 7)), DType::F32, 2);
        let speculation = Speculation::Draft(Scheduler::new(draft, usize::MAX));
        assert_eq!(
            generate(&mut target, &tokens(9, 0), settings(Sampling::default(), speculation)),
            plain
        );
    }
}

#[test]
fn a_sequence_forks_and_rewinds_any_distance() {
    for kind in [KINDS[0], KINDS[5]] {
        let mut engine = engine(&Arc::new(checkpoint(kind, 333, 8)), DType::F32, 2);
        let (long, other) = (tokens(650, 1), tokens(20, 2));
        let mut sequence = engine.sequence().unwrap();
        for keep in [640, 395, 394, 393, 130, 1, 0] {
            sequence = last_logits(&mut engine, sequence, &long).0;
            let branch = [&long[..keep], &other].concat();
            let expected = logits(&mut engine, &branch, 512).pop().unwrap();
            let [forked, rewound] = [sequence.fork().unwrap(), sequence]
                .map(|sequence| last_logits(&mut engine, sequence, &branch));
            assert!(forked.1 == expected && rewound.1 == expected, "{kind} at {keep}");
            sequence = rewound.0;
        }
    }
}

#[test]
fn a_convolution_forgets_one_prompt_before_the_next() {
    let mut engine = engine(&Arc::new(checkpoint(KINDS[5], 333, 9)), DType::F32, 2);
    let mut answer = |seed| {
        generate(&mut engine, &tokens(12, seed), settings(Sampling::default(), Speculation::Lookup))
    };
    let [first, between, again] = [1, 2, 1].map(&mut answer);
    assert!(first == again && first != between);
}
