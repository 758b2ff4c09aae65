//! Many callers on one engine.

mod common;

use std::{sync::Arc, thread, time::Instant};

use common::*;
use hotset_format::DType;
use hotset_runtime::{Error, Hooks, Output, Sampling, Scheduler, Settings, Task, Ticket, Until};

fn scheduler(kind: &str, kv_bytes: usize) -> Scheduler {
    Scheduler::new(engine(&Arc::new(checkpoint(kind, 333, 1)), DType::F32, 2), kv_bytes)
}

fn generating(max_tokens: usize, seed: u64) -> Task {
    let sampling = Sampling { temperature: 0.9, seed, ..Sampling::default() };
    Task::Generate(
        Settings { sampling, max_tokens: Some(max_tokens), ..Settings::default() },
        Hooks::default(),
    )
}

/// Prompts that share starts of many lengths, under every kind of task.
fn request(index: usize) -> (Vec<u32>, Task) {
    let prompt = [tokens(index * 37 % 400, index % 2), tokens(1 + index % 30, index)].concat();
    let task = match index % 4 {
        0 => Task::Score { first: prompt.len() / 2, alternatives: 2 },
        1 => Task::Logits(prompt.len() - 1..prompt.len()),
        _ => generating(40, index as u64),
    };
    (prompt, task)
}

fn outcome(mut ticket: Ticket) -> Output {
    while ticket.end.is_none() {
        ticket.wait(Until::Token, None);
    }
    ticket.end.take().unwrap().unwrap();
    Output { guesses: (0, 0), ..std::mem::take(&mut ticket.output) }
}

#[test]
fn each_caller_gets_what_it_gets_alone_whatever_others_do_and_however_short_memory_is() {
    for (kind, kv_bytes) in [(KINDS[0], usize::MAX), (KINDS[3], 5 << 20), (KINDS[5], usize::MAX)] {
        let scheduler = scheduler(kind, kv_bytes);
        let alone = |(prompt, task): (Vec<u32>, Task)| {
            let mut sequence = scheduler.sequence().unwrap();
            sequence.push(&prompt).unwrap();
            Output { guesses: (0, 0), ..scheduler.engine().complete(sequence, task).unwrap().1 }
        };
        let expected: Vec<_> = (0..96).map(request).map(alone).collect();
        let submit = |(prompt, task)| scheduler.submit(prompt, task).unwrap();
        let call = |first: usize| {
            for index in (first..96).step_by(12) {
                let (ticket, mut abandoned) = (submit(request(index)), submit(request(index + 3)));
                abandoned.wait(Until::Token, (index % 2 == 0).then(Instant::now));
                drop(abandoned);
                assert!(outcome(ticket) == expected[index], "{kind} {index}");
                assert!(scheduler.load().kv_bytes <= kv_bytes);
            }
        };
        thread::scope(|scope| (0..12).for_each(|first| drop(scope.spawn(move || call(first)))));
        assert!(scheduler.load().reused_tokens > 0);
    }
}

#[test]
fn a_job_that_outgrows_the_memory_makes_way_and_ends_as_it_would_have() {
    let wide = r#""model_type": "llama", "head_dim": 128"#;
    let run = |kv_bytes| {
        let scheduler = scheduler(wide, kv_bytes);
        let tickets =
            [0, 1, 2].map(|seed| scheduler.submit(tokens(100, seed), generating(200, 0)).unwrap());
        tickets.map(|ticket| (outcome(ticket).tokens, scheduler.load().waiting))
    };
    let (short, ample) = (run(5 << 20), run(usize::MAX));
    assert!(short.iter().zip(&ample).all(|(short, ample)| short.0 == ample.0));
    assert_eq!((short[0].1, ample[0].1), (1, 0));
}

#[test]
fn a_prompt_that_several_jobs_share_is_computed_once() {
    let scheduler = scheduler(KINDS[0], usize::MAX);
    let tickets =
        [0, 1, 2, 3].map(|seed| scheduler.submit(tokens(600, 0), generating(5, seed)).unwrap());
    assert_eq!(tickets.map(|ticket| outcome(ticket).tokens.len()), [5; 4]);
    assert_eq!(scheduler.load().reused_tokens, 3 * 599);
}

#[test]
fn a_short_job_passes_a_long_prompt_which_can_be_cancelled_midway() {
    let scheduler = scheduler(KINDS[0], usize::MAX);
    let mut sequence = scheduler.sequence().unwrap();
    sequence.push(&tokens(690, 0)).unwrap();
    let mut long = scheduler.lend(sequence, generating(5, 0));
    outcome(scheduler.submit(tokens(3, 1), generating(1, 0)).unwrap());
    assert_eq!(scheduler.load().running, 1);
    long.cancel();
    assert_eq!(scheduler.load().running, 0);
    long.wait(Until::End, None);
    assert!(matches!(long.end, Some(Err(Error::Cancelled))) && long.output.tokens.is_empty());
    assert_eq!(long.sequence.take().unwrap().tokens().len(), 690);
}

#[test]
fn a_job_that_fails_spoils_no_other() {
    let mut checkpoint = checkpoint(KINDS[1], 333, 1);
    let embedding = checkpoint.program().embedding;
    checkpoint.edit(&embedding, |values| values[332 * 72] = f32::NAN);
    let scheduler = Scheduler::new(engine(&Arc::new(checkpoint), DType::F32, 2), usize::MAX);
    let submit = |prompt| scheduler.submit(prompt, generating(1, 0)).unwrap();
    let expected = outcome(submit(tokens(20, 0)));
    for spoiled_at in [0, 25, 299] {
        let mut prompt = tokens(300, 0);
        prompt[spoiled_at] = 332;
        let mut bad = submit(prompt);
        assert_eq!(outcome(submit(tokens(20, 0))), expected);
        bad.wait(Until::End, None);
        assert!(matches!(bad.end, Some(Err(Error::NotFinite))));
        assert_eq!(outcome(submit(tokens(20, 0))), expected);
    }
}
