//! Sums, maxima and searches over a row.

use crate::{
    Kernels,
    elementwise::weight_of,
    simd::{LANES, Simd, first_lanes},
};

impl Kernels {
    /// The dot product of two rows of one length.
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        assert_eq!(a.len(), b.len());
        dispatch!(self, |s| dot(s, a, b))
    }

    /// The largest value that is not NaN, or minus infinity.
    pub fn largest(self, x: &[f32]) -> f32 {
        dispatch!(self, |s| largest(s, x))
    }

    /// The index of the first largest value, or of an earlier NaN.
    pub fn argmax(self, x: &[f32]) -> Option<usize> {
        self.first_reaching(x, self.largest(x))
    }

    /// The index of the first value that is at least `threshold`, or is NaN.
    pub fn first_reaching(self, x: &[f32], threshold: f32) -> Option<usize> {
        dispatch!(self, |s| {
            let (whole, tail) = x.as_chunks::<LANES>();
            // Hits are rare, so first pass over four vectors to a branch.
            let mut skipped = 0;
            for group in whole.as_chunks::<4>().0 {
                let mut reached = 0;
                for values in group {
                    reached |= s.not_less(s.load(values), s.splat(threshold));
                }
                if reached != 0 {
                    break;
                }
                skipped += 4;
            }
            for (index, values) in (skipped..).zip(&whole[skipped..]) {
                let reached = s.not_less(s.load(values), s.splat(threshold));
                if reached != 0 {
                    return Some(index * LANES + reached.trailing_zeros() as usize);
                }
            }
            let reached = s.not_less(s.load(tail), s.splat(threshold)) & first_lanes(tail.len());
            (reached != 0).then(|| whole.len() * LANES + reached.trailing_zeros() as usize)
        })
    }

    /// Writes `first` plus the index of each such value to `out`, and returns how many there are.
    /// `out` needs room for four more than `x` has.
    pub fn all_reaching(self, x: &[f32], threshold: f32, first: u32, out: &mut [u32]) -> usize {
        dispatch!(self, |s| {
            let mut count = 0;
            for (first, group) in (first..).step_by(4 * LANES).zip(x.chunks(4 * LANES)) {
                let mut reached = 0;
                if let Ok(whole) = <&[f32; 4 * LANES]>::try_from(group) {
                    unrolled!(at < 4, {
                        let own = s.not_less(s.load(&whole[at * LANES..]), s.splat(threshold));
                        reached |= u64::from(own) << (at * LANES);
                    });
                } else {
                    for (at, values) in group.chunks(LANES).enumerate() {
                        let own = s.not_less(s.load(values), s.splat(threshold))
                            & first_lanes(values.len());
                        reached |= u64::from(own) << (at * LANES);
                    }
                }
                // Four at a time, wanted or not, since a branch for each would be mispredicted.
                loop {
                    let mut found = 0;
                    for out in &mut out[count..][..4] {
                        *out = first + reached.trailing_zeros();
                        found += usize::from(reached != 0);
                        reached &= reached.wrapping_sub(1);
                    }
                    count += found;
                    if reached == 0 {
                        break;
                    }
                }
            }
            count
        })
    }

    /// The largest value, and the sum of `e^(x - largest)`: a log-sum-exp before its logarithm.
    pub fn exp_sum(self, x: &[f32]) -> (f32, f32) {
        dispatch!(self, |s| {
            let largest = largest(s, x);
            let (whole, tail) = x.as_chunks::<LANES>();
            let mut sums = s.zero();
            for values in whole {
                sums = s.add(sums, weight_of(s, s.sub(s.load(values), s.splat(largest))));
            }
            if !tail.is_empty() {
                sums = s.add(sums, weight_of(s, s.sub(load_or_lowest(s, tail), s.splat(largest))));
            }
            (largest, s.sum(sums))
        })
    }
}

#[inline(always)]
fn load_or_lowest<S: Simd>(s: S, x: &[f32]) -> S::F {
    s.select(first_lanes(x.len()), s.load(x), s.splat(f32::NEG_INFINITY))
}

#[inline(always)]
fn largest<S: Simd>(s: S, x: &[f32]) -> f32 {
    let (whole, tail) = x.as_chunks::<LANES>();
    let (fours, rest) = whole.as_chunks::<4>();
    let mut each = [s.max(load_or_lowest(s, tail), s.splat(f32::NEG_INFINITY)); 4];
    for four in fours {
        for (largest, values) in each.iter_mut().zip(four) {
            *largest = s.max(s.load(values), *largest);
        }
    }
    let mut largest = s.max(s.max(each[0], each[1]), s.max(each[2], each[3]));
    for values in rest {
        largest = s.max(s.load(values), largest);
    }
    s.largest(largest)
}

#[inline(always)]
pub(crate) fn total<S: Simd>(s: S, x: &[f32]) -> f32 {
    let (whole, tail) = x.as_chunks::<LANES>();
    let mut sums = s.load(tail);
    for values in whole {
        sums = s.add(sums, s.load(values));
    }
    s.sum(sums)
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, b) = (a.as_chunks::<{ 2 * LANES }>(), b.as_chunks::<{ 2 * LANES }>());
    let mut sums = [s.zero(); 2];
    for (a, b) in a.0.iter().zip(b.0) {
        sums[0] = s.fma(s.load(a), s.load(b), sums[0]);
        sums[1] = s.fma(s.load(&a[LANES..]), s.load(&b[LANES..]), sums[1]);
    }
    for (a, b) in a.1.chunks(LANES).zip(b.1.chunks(LANES)) {
        sums[0] = s.fma(s.load(a), s.load(b), sums[0]);
    }
    s.sum(s.add(sums[0], sums[1]))
}
