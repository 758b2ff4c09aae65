//! How a job's results reach its caller.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Instant,
};

use super::Scheduler;
use crate::{Error, Finish, Output, Result, Sequence, Task, pool::lock};

/// What a caller waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// A new token, or the end.
    Token,
    /// The end.
    End,
}

#[derive(Default)]
struct Post {
    cancelled: AtomicBool,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    output: Output,
    end: Option<Result<Finish>>,
    sequence: Option<Sequence>,
    waiter: Option<(Waker, Until)>,
}

impl Mail {
    fn has(&self, until: Until) -> bool {
        self.end.is_some() || (until == Until::Token && !self.output.tokens.is_empty())
    }
}

/// A caller's hold on a job. Dropping it cancels the job.
pub struct Ticket {
    /// All that has arrived.
    pub output: Output,
    /// How the job ended, once that has arrived.
    pub end: Option<Result<Finish>>,
    /// A lent sequence, which arrives with the end.
    pub sequence: Option<Sequence>,
    has_ended: bool,
    post: Arc<Post>,
    scheduler: Scheduler,
}

impl Ticket {
    pub(super) fn new(scheduler: Scheduler, task: &Task) -> (Self, Sender) {
        let expected = match task {
            Task::Generate(settings, _) => settings.max_tokens.unwrap_or(usize::MAX).min(1 << 14),
            _ => 0,
        };
        let mail = Mail { output: Output::with_capacity(expected.min(64)), ..Mail::default() };
        let post = Arc::new(Post { mail: Mutex::new(mail), ..Post::default() });
        let (output, sender) =
            (Output::with_capacity(expected), Sender { post: Some(post.clone()), has_sent: false });
        (Self { output, end: None, sequence: None, has_ended: false, post, scheduler }, sender)
    }

    /// Works or sleeps until there is news, and returns false if `deadline` came first. A pass
    /// that has begun is finished.
    pub fn wait(&mut self, until: Until, deadline: Option<Instant>) -> bool {
        let has_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
        while !self.collect(until, None) {
            if !has_time() {
                return false;
            }
            if let Some(mut turn) = self.scheduler.take_turn(true) {
                while turn.step(true) && !lock(&self.post.mail).has(until) && has_time() {}
            } else if self.collect(until, Some(&Arc::new(Unpark(thread::current())).into())) {
                break;
            } else {
                deadline.map_or_else(thread::park, |deadline| {
                    thread::park_timeout(deadline - Instant::now())
                });
            }
        }
        true
    }

    /// The same without blocking: another thread does the work.
    pub fn poll(&mut self, until: Until, context: &mut Context<'_>) -> Poll<()> {
        if self.collect(until, Some(context.waker())) {
            return Poll::Ready(());
        }
        if let Some(mut turn) = self.scheduler.take_turn(true) {
            turn.hand_over();
        }
        Poll::Pending
    }

    /// Has the job end with [`Error::Cancelled`] before the next pass.
    pub fn cancel(&self) {
        self.post.cancelled.store(true, Ordering::Relaxed);
        if let Some(mut turn) = self.scheduler.take_turn(false) {
            turn.step(false);
        }
    }

    /// Takes the mail if it has what is awaited, and otherwise leaves `waker`.
    fn collect(&mut self, until: Until, waker: Option<&Waker>) -> bool {
        let mut mail = lock(&self.post.mail);
        let arrived = mail.has(until);
        mail.waiter = waker.filter(|_| !arrived).map(|waker| (waker.clone(), until));
        if arrived {
            self.output.append(&mut mail.output);
            (self.end, self.sequence) = (mail.end.take(), mail.sequence.take());
            self.has_ended = self.end.is_some();
        }
        arrived || self.has_ended
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.has_ended {
            self.cancel();
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The scheduler's end of a ticket. If it is dropped, the job ends as cancelled.
pub(super) struct Sender {
    post: Option<Arc<Post>>,
    has_sent: bool,
}

impl Sender {
    pub fn is_cancelled(&self) -> bool {
        self.post.as_ref().is_none_or(|post| post.cancelled.load(Ordering::Relaxed))
    }

    /// Posts `output`. The first token wakes a sleeping reader, and later ones only with `wake`.
    pub fn send(&mut self, output: &mut Output, wake: bool) {
        let wake = wake || !self.has_sent;
        self.has_sent |= !output.tokens.is_empty();
        self.edit(wake, |mail| mail.output.append(output));
    }

    pub fn finish(&mut self, end: Result<Finish>, sequence: Option<Sequence>) {
        self.edit(true, |mail| (mail.end, mail.sequence) = (Some(end), sequence));
        self.post = None;
    }

    fn edit(&self, wake: bool, change: impl FnOnce(&mut Mail)) {
        let Some(post) = &self.post else { return };
        let mut mail = lock(&post.mail);
        change(&mut mail);
        if wake && mail.waiter.as_ref().is_some_and(|waiter| mail.has(waiter.1)) {
            let waiter = mail.waiter.take();
            drop(mail);
            waiter.into_iter().for_each(|waiter| waiter.0.wake());
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.finish(Err(Error::Cancelled), None);
    }
}
