//! Keeping the scheduler busy with a long run of calls, in constant memory.

use std::collections::VecDeque;

use crate::Result;

/// Enough that one long answer leaves the batch full behind it.
const MOST_CALLS: usize = 256;
const MOST_TOKENS: usize = 1 << 16;

/// Draws calls from `started` some way ahead, and yields what `finish` makes of each, in order.
pub(crate) fn in_order<T, R>(
    started: impl Iterator<Item = Result<T>>,
    tokens: fn(&T) -> usize,
    finish: fn(T) -> Result<R>,
) -> impl Iterator<Item = Result<R>> {
    let (mut started, mut ahead, mut total) = (started.fuse(), VecDeque::new(), 0);
    let size = move |call: &Result<T>| call.as_ref().map_or(0, tokens);
    std::iter::from_fn(move || {
        while ahead.len() < MOST_CALLS
            && total < MOST_TOKENS
            && let Some(call) = started.next()
        {
            total += size(&call);
            ahead.push_back(call);
        }
        let call = ahead.pop_front()?;
        total -= size(&call);
        Some(call.and_then(finish))
    })
}
