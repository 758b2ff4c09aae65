//! Which token comes out: the head's short cuts, the filters, and the ends.

mod common;

use std::sync::Arc;

use common::*;
use hotset_format::DType;
use hotset_kernels::Kernels;
use hotset_runtime::{
    Constraint, Engine, Finish, Hooks, Result, Sampling, Settings, Speculation, Task,
};
use proptest::{prelude::*, test_runner::RngSeed};

/// Rewrites a head so that rows are hard to tell apart, or to bound.
fn make_hostile(values: &mut [f32], width: usize, how: usize) {
    let original = values.to_vec();
    for (at, value) in values.iter_mut().enumerate() {
        let (row, col) = (at / width, at % width);
        *value = match how {
            0 => *value,
            // Exact ties, and rows that differ in their last bits.
            1 => original[row % 5 * width + col],
            2 => original[col] + 1e-6 * *value,
            // A shared offset that dwarfs the differences; a few huge rows; one huge column.
            3 => *value + 40.0,
            4 => *value * if row % 500 == 7 { 300.0 } else { 1.0 },
            5 => *value * if col == 3 { 500.0 } else { 1.0 },
            6 => *value * 1e-12,
            7 => 0.0,
            // Past what the screen's f16 columns hold.
            _ => *value + if row % 2 == 0 { 3e4 } else { -3e4 },
        };
    }
}

fn next_token(
    engine: &mut Engine,
    prompt: &[u32],
    sampling: Sampling,
    vocab: Option<usize>,
) -> u32 {
    generate(
        engine,
        prompt,
        Settings { sampling, vocab, max_tokens: Some(1), ..Settings::default() },
    )[0]
}

/// Tokens by their logits after the penalty, best first, and of equals the lowest.
fn ranked(logits: &[f32], seen: &[u32], penalty: f32) -> Vec<(u32, f32)> {
    let lowered = |(token, &logit): (u32, &f32)| match seen.contains(&token) {
        true => (token, if logit < 0.0 { logit * penalty } else { logit / penalty }),
        false => (token, logit),
    };
    let mut ranked: Vec<_> = (0..).zip(logits).map(lowered).collect();
    ranked.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    ranked
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_screen_and_the_refinement_pick_the_tokens_of_the_whole_head(
        how in 0..9usize, width in prop::sample::select(vec![72usize, 168]), seed: u64, threads in 1..4usize, vocab in 2048..2600usize, spiky: bool,
        dtype in prop::sample::select(DType::WRITABLE.to_vec()), isa in 0..5usize,
        top_k in prop::sample::select(vec![2usize, 7, 40]), penalty in prop::sample::select(vec![1.0f32, 1.3]),
    ) {
        let mut checkpoint = checkpoint(&format!(r#"{}, "hidden_size": {width}"#, KINDS[1]), vocab, seed);
        let (head, norm) = (checkpoint.program().head, checkpoint.program().final_norm);
        checkpoint.edit(&head, |values| make_hostile(values, width, how));
        // Hidden states that one element dominates, as GPT-2's are.
        checkpoint.edit(&norm, |values| values[11] *= if spiky { 1000.0 } else { 1.0 });
        let (checkpoint, kernels) = (Arc::new(checkpoint), Kernels::available().cycle().nth(isa).unwrap());
        let tokens = tokens(6, seed as usize % 50);
        let rows = logits(&mut engine_on(&checkpoint, &options(dtype, 1), kernels), &tokens, 64);

        for (position, row) in rows.iter().enumerate() {
            // A new engine each time, so that the screen has had no chance to give up.
            let engine = &mut engine_on(&checkpoint, &options(dtype, threads), kernels);
            assert!(engine.plan().screen.is_some() || dtype.block_len() > 1);
            let (prompt, real) = (&tokens[..=position], vocab - 9);
            let expected = ranked(&row[..real], prompt, penalty);
            let greedy = Sampling { repeat_penalty: penalty, ..Sampling::default() };
            // The first token may come straight from the stored head.
            (0..2).for_each(|_| assert_eq!(next_token(engine, prompt, greedy, Some(real)), expected[0].0));
            // So hot that all of the top k are equally likely, and a draw picks a rank.
            let hot = Sampling { temperature: f32::MAX, top_k, seed, ..greedy };
            let flat = &mut engine_on(&checkpoint, &hotset_plan::Options { full_head: true, ..options(dtype, 1) }, kernels);
            let token = next_token(engine, prompt, hot, Some(real));
            assert!(expected[..top_k].iter().any(|best| best.0 == token) && token == next_token(flat, prompt, hot, Some(real)));
        }
    }
}

#[test]
fn sampling_follows_the_filtered_distribution() {
    let (mut engine, prompt) =
        (engine(&Arc::new(checkpoint(KINDS[0], 333, 1)), DType::F32, 1), tokens(3, 0));
    let row = logits(&mut engine, &prompt, 64).pop().unwrap();
    let warm = Sampling { temperature: 0.4, ..Sampling::default() };
    let cases = [
        Sampling { top_k: 0, ..warm },
        Sampling { top_k: 5, ..warm },
        Sampling { top_k: 200, top_p: 0.7, ..warm },
        Sampling { top_k: 20, top_p: 0.7, ..warm },
        Sampling { top_k: 0, top_p: 0.5, repeat_penalty: 0.5, ..warm },
        Sampling { top_k: 0, min_p: 0.2, ..warm },
    ];
    for sampling in cases {
        let mut kept = ranked(&row, &prompt, sampling.repeat_penalty);
        kept.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
        let weights: Vec<f32> = kept
            .iter()
            .map(|(_, logit)| ((logit - kept[0].1) / sampling.temperature).exp())
            .collect();
        let before = |rank: usize| weights[..rank].iter().sum::<f32>();
        let passes = |rank: &usize| {
            before(*rank) < sampling.top_p * before(weights.len())
                && weights[*rank] >= sampling.min_p
        };
        let count = (0..kept.len()).take_while(passes).count();

        const DRAWS: u64 = 1500;
        let mut counts = vec![0.0; count];
        for seed in 0..DRAWS {
            let token = next_token(&mut engine, &prompt, Sampling { seed, ..sampling }, None);
            counts[kept.iter().position(|kept| kept.0 == token).unwrap()] += 1.0;
        }
        for (count, weight) in counts.iter().zip(&weights) {
            let expected = DRAWS as f32 * weight / before(counts.len());
            assert!(
                (count - expected).abs() <= 4.0 * expected.sqrt() + 2.0,
                "{sampling:?}: {count} for {expected}"
            );
        }
    }
}

#[test]
fn padding_rows_are_never_sampled() {
    for dtype in DType::WRITABLE {
        let mut engine = engine(&Arc::new(checkpoint(KINDS[0], 49_155, 2)), dtype, 2);
        for top_k in [1, 40, 0] {
            let sampling = Sampling { temperature: 2.0, top_k, ..Sampling::default() };
            let settings = Settings {
                sampling,
                vocab: Some(300),
                max_tokens: Some(20),
                ..Settings::default()
            };
            assert!(generate(&mut engine, &[1], settings).iter().all(|token| *token < 300));
        }
    }
}

#[test]
fn each_end_token_stops_and_the_context_ends_the_rest() {
    let mut engine = engine(&Arc::new(checkpoint(KINDS[0], 333, 3)), DType::F32, 2);
    let sampling = Sampling { temperature: 1.0, ..Sampling::default() };
    let settings = Settings { sampling, speculation: Speculation::Off, ..Settings::default() };
    let all = generate(&mut engine, &tokens(690, 0), settings.clone());
    assert_eq!(all.len(), 11);
    for end_tokens in [vec![all[4], 999], vec![999, all[4]]] {
        let mut generation =
            [start(&engine, &tokens(690, 0), Settings { end_tokens, ..settings.clone() })];
        let expected = all.split(|token| *token == all[4]).next().unwrap();
        assert_eq!(finish(&mut engine, &mut generation)[0], expected);
        assert!(matches!(generation[0].end, Some(Ok(Finish::Stop))));
    }
    let error = engine.sequence().unwrap().push(&tokens(701, 0)).unwrap_err().to_string();
    assert!(error.contains("701 tokens") && error.contains("context of 700"), "{error}");
}

#[test]
fn log_probabilities_change_no_token_and_equal_those_of_scoring() {
    let (mut engine, prompt) =
        (engine(&Arc::new(checkpoint(KINDS[0], 2500, 4)), DType::F16, 2), tokens(9, 0).repeat(2));
    for (temperature, top_k) in [(0.0, 0), (0.9, 20), (0.9, 0)] {
        let sampling = Sampling { temperature, top_k, repeat_penalty: 1.1, ..Sampling::default() };
        let settings = Settings { sampling, max_tokens: Some(30), ..Settings::default() };
        let plain = generate(&mut engine, &prompt, settings.clone());
        let scoring = Task::Score { first: prompt.len(), alternatives: 3 };
        let mut jobs = [
            start(&engine, &prompt, Settings { logprobs: Some(3), ..settings }),
            job(&engine, &[&prompt[..], &plain].concat(), scoring),
        ];
        assert_eq!(finish(&mut engine, &mut jobs)[0], plain);
        let [chosen, scored] = jobs.map(|job| (job.output.logprobs, job.output.alternatives));
        assert!(chosen == scored && chosen.0.len() == 30);
        let best = ranked(&logits(&mut engine, &prompt, 64).pop().unwrap(), &[], 1.0);
        assert!(chosen.1[0].iter().map(|best| best.0).eq(best[..3].iter().map(|best| best.0)));
    }
}

/// Allows the multiples of a number.
struct Multiples(usize);

impl Constraint for Multiples {
    fn allow(&mut self, allowed: &mut Vec<u32>) -> Result<bool> {
        allowed.resize(80, 0);
        (0..2500).step_by(self.0).for_each(|id| allowed[id / 32] |= 1 << (id % 32));
        Ok(false)
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        Ok(())
    }

    fn take_forced(&mut self, _: usize) -> Result<Vec<u32>> {
        Ok(Vec::new())
    }

    fn is_complete(&self) -> bool {
        false
    }
}

#[test]
fn every_way_through_the_head_takes_the_best_that_a_constraint_allows() {
    let (checkpoint, prompt) = (Arc::new(checkpoint(KINDS[0], 2500, 5)), tokens(7, 0));
    for (dtype, full_head) in [(DType::F32, false), (DType::F32, true), (DType::Q4_0, true)] {
        let options = hotset_plan::Options { full_head, ..options(dtype, 2) };
        let mut engine = engine_on(&checkpoint, &options, Kernels::best());
        let all = ranked(&logits(&mut engine, &prompt, 64).pop().unwrap(), &[], 1.0);
        for (step, top_k) in
            [3, 37, 1249].into_iter().flat_map(|step| [1, 50, 0].map(|k| (step, k)))
        {
            let sampling = Sampling { temperature: 9.0, top_k, ..Sampling::default() };
            let settings = Settings { sampling, max_tokens: Some(20), ..Settings::default() };
            let hooks = Hooks { constraint: Some(Box::new(Multiples(step as usize))), stop: None };
            let mut jobs = [job(&engine, &prompt, Task::Generate(settings, hooks))];
            let found = finish(&mut engine, &mut jobs).remove(0);
            assert!(found.len() == 20 && found.iter().all(|token| token % step == 0));
            assert!(
                top_k != 1 || found[0] == all.iter().find(|best| best.0 % step == 0).unwrap().0
            );
        }
    }
}
