//! Far more workers than a test machine has cores, so that they are interrupted at every step.

mod common;

use std::{sync::Arc, thread};

use common::*;
use hotset_format::DType;
use hotset_runtime::{Hooks, Sampling, Scheduler, Settings, Task, Until};

fn request(index: usize) -> (Vec<u32>, Settings) {
    let sampling = Sampling { temperature: 0.9, seed: index as u64, ..Sampling::default() };
    // Long prompts divide the workers into teams, and short ones leave most with nothing to do.
    let prompt = [tokens(index * 53 % 300, 0), tokens(1 + index % 5, index)].concat();
    (prompt, Settings { sampling, max_tokens: Some(6), ..Settings::default() })
}

fn callers_get_what_one_worker_gives(workers: usize, kinds: &[&str]) {
    for kind in kinds {
        let checkpoint = Arc::new(checkpoint(kind, 333, 1));
        let mut alone = engine(&checkpoint, DType::Q8_0, 1);
        let expected: Vec<_> = (0..16)
            .map(request)
            .map(|(prompt, settings)| generate(&mut alone, &prompt, settings))
            .collect();
        let scheduler = Scheduler::new(engine(&checkpoint, DType::Q8_0, workers), usize::MAX);
        let submit = |(prompt, settings)| {
            scheduler.submit(prompt, Task::Generate(settings, Hooks::default())).unwrap()
        };
        let call = |first: usize| {
            for index in [first, first + 8] {
                let (mut ticket, abandoned) = (submit(request(index)), submit(request(index + 1)));
                ticket.wait(Until::Token, None);
                drop(abandoned);
                ticket.wait(Until::End, None);
                assert!(matches!(ticket.end, Some(Ok(_))), "{kind} {index}");
                assert_eq!(ticket.output.tokens, expected[index], "{kind} {index}");
            }
        };
        thread::scope(|scope| (0..8).for_each(|first| drop(scope.spawn(move || call(first)))));
    }
}

#[test]
fn sixteen_workers_serve_many_callers() {
    callers_get_what_one_worker_gives(16, &KINDS);
}

#[test]
fn sixty_four_workers_serve_many_callers() {
    callers_get_what_one_worker_gives(64, &[KINDS[0], KINDS[4], KINDS[5]]);
}
