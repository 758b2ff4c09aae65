//! The token loop allocates nothing, and leaves its thread as it was.
#![allow(unsafe_code)]

mod common;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use common::*;
use hotset_format::DType;
use hotset_runtime::{Hooks, Sampling, Scheduler, Settings, Task, Until};
use hotset_topology::os::allowed_cpus;

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it only counts, and the system's allocator does the rest.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The only test here, as the count is of the whole process.
#[test]
fn decoding_allocates_nothing_and_keeps_the_affinity_mask() {
    let mask = allowed_cpus();
    for (kind, (dtype, top_k)) in KINDS
        .into_iter()
        .zip([(DType::F32, 1), (DType::Q4_0, 40), (DType::Q8_0, 0)].into_iter().cycle())
    {
        let scheduler =
            Scheduler::new(engine(&Arc::new(checkpoint(kind, 20_000, 1)), dtype, 2), usize::MAX);
        let sampling = Sampling { temperature: 0.8, top_k, top_p: 0.9, ..Sampling::default() };
        let task = Task::Generate(Settings { sampling, ..Settings::default() }, Hooks::default());
        let mut ticket = scheduler.submit(tokens(5, 0), task).unwrap();
        // The first tokens build the screen or pack the head.
        (0..2).for_each(|_| _ = ticket.wait(Until::Token, None));
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        while ticket.output.tokens.len() < 300 {
            assert!(ticket.wait(Until::Token, None) && ticket.end.is_none());
        }
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before, "{kind}");
    }
    assert_eq!(allowed_cpus(), mask);
}
