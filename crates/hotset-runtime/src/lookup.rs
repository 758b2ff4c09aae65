//! Finding where a sequence's last tokens have occurred before.

use std::io;

use crate::buffer::Buffer;

/// The longest match that is told apart from longer ones.
pub(crate) const LONGEST_MATCH: usize = 8;
const BUCKET_BITS: u32 = 12;
const PLACES_TRIED: usize = 16;

/// Chains the positions of each token, latest first. Positions are stored plus one.
#[derive(Debug)]
pub(crate) struct Lookup {
    latest: Vec<u32>,
    earlier: Buffer<u32>,
    indexed: usize,
}

fn bucket(token: u32) -> usize {
    (token.wrapping_mul(0x9e37_79b9) >> (32 - BUCKET_BITS)) as usize
}

impl Lookup {
    pub fn new(context: usize) -> io::Result<Self> {
        Ok(Self { latest: vec![0; 1 << BUCKET_BITS], earlier: Buffer::new(context)?, indexed: 0 })
    }

    /// The position after the longest earlier match for the end of `tokens`, and its length.
    /// `tokens` may only grow between calls.
    pub fn find(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        let (&last, before) = tokens.split_last()?;
        for (position, &token) in before.iter().enumerate().skip(self.indexed) {
            self.earlier[position] =
                std::mem::replace(&mut self.latest[bucket(token)], position as u32 + 1);
        }
        self.indexed = before.len();

        let (mut end, mut best) = (self.latest[bucket(last)] as usize, (0, 0));
        for _ in 0..PLACES_TRIED {
            if end == 0 || best.1 == LONGEST_MATCH {
                break;
            }
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            let length = pairs.take_while(|(a, b)| a == b).count();
            if length > best.1 {
                best = (end, length);
            }
            end = self.earlier[end - 1] as usize;
        }
        (best.1 > 0).then_some(best)
    }
}
