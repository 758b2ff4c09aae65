//! Choosing each row's experts from a router's logits.

use hotset_format::{Experts, Groups, Routing, Scoring};
use hotset_kernels::Kernels;

use super::{Array, Worker};

/// Marks what has been chosen or ruled out.
const OUT: f32 = f32::NEG_INFINITY;

impl Worker<'_, '_> {
    /// Fills `routes`, in order of expert, which is the order in which a row's results are added.
    pub(super) fn route(&mut self, step: &Experts<usize, usize>) {
        let Routing { scoring, groups, renormalize, scale } = step.routing;
        let (kernels, count, s) = (self.kernels, step.experts.len(), &mut *self.s);
        s.routes.clear();
        let rows = s.arrays[Array::Projected].chunks_exact_mut(3 * s.strides.projection);
        for (row, logits) in rows.take(s.rows.len()).enumerate() {
            // The rest of the row is free.
            let (scores, rest) = logits.split_at_mut(count);
            let (merits, rest) = rest.split_at_mut(count);
            let mut total = match scoring {
                Scoring::Softmax => kernels.exponentiate(scores, 1.0),
                Scoring::Sigmoid => {
                    scores.iter_mut().for_each(|score| *score = 1.0 / (1.0 + libm::expf(-*score)));
                    1.0
                }
            };
            merits.copy_from_slice(scores);
            if let Some(bias) = step.bias {
                kernels.add_scaled(merits, total, self.own.vector(bias).0);
            }
            // A comparison would pass over NaN, which must reach the logits to be reported.
            let is_broken = merits.iter().any(|merit| !merit.is_finite());
            if is_broken {
                s.routes.extend((0..step.active).map(|expert| (expert, row, f32::NAN)));
                continue;
            }
            if let Some(groups) = groups {
                keep_best_groups(kernels, groups, merits, &mut rest[..groups.count]);
            }

            let first = s.routes.len();
            for _ in 0..step.active {
                let expert = take_best(kernels, merits);
                s.routes.push((expert, row, scores[expert]));
            }
            if renormalize {
                total =
                    s.routes[first..].iter().map(|route| route.2).sum::<f32>() + Routing::EPSILON;
            }
            s.routes[first..].iter_mut().for_each(|route| route.2 = route.2 / total * scale);
        }
        s.routes.sort_unstable_by_key(|&(expert, row, _)| (expert, row));
    }
}

/// Rules out the experts of the other groups. `ranks` is space for a number for each group.
fn keep_best_groups(kernels: Kernels, groups: Groups, merits: &mut [f32], ranks: &mut [f32]) {
    let size = merits.len() / groups.count;
    for (rank, group) in ranks.iter_mut().zip(merits.chunks_exact(size)) {
        let best_two = group.iter().fold([OUT; 2], |[first, second], &merit| {
            [first.max(merit), second.max(first.min(merit))]
        });
        *rank = best_two[..groups.ranked_by].iter().sum::<f32>().max(f32::MIN);
    }
    for _ in 0..groups.kept {
        take_best(kernels, ranks);
    }
    let others = ranks.iter().zip(merits.chunks_exact_mut(size)).filter(|(rank, _)| **rank != OUT);
    others.for_each(|(_, group)| group.fill(OUT));
}

fn take_best(kernels: Kernels, values: &mut [f32]) -> usize {
    let best = kernels.argmax(values).unwrap_or(0);
    values[best] = OUT;
    best
}
