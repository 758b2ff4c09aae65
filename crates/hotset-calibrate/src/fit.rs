//! The type for each tensor that loses the least within a size.
//!
//! Each tensor's loss is measured with it alone in 4 bits. Small losses add up, so the rest is a
//! knapsack.

use std::{collections::BTreeMap, sync::Arc};

use hotset_format::{DType, Precision, Weight};

use crate::{Error, Progress, Result, Shrinker, Types, measure::logits, text::Texts};

/// Past this KL divergence, before calibration, a model's text is of little use.
const USABLE: f64 = 1.0;
/// The losses are measured on this many tokens from the start of each held-out text.
const PROBE_TOKENS: usize = 128;

/// A type for the weights that share a GGUF tensor.
#[derive(Clone, Copy, Debug)]
struct Offer {
    dtype: DType,
    bytes: usize,
    loss: f64,
}

impl Shrinker<'_> {
    pub(crate) fn fit(&self, texts: &Texts, budget: usize, unchanged: usize) -> Result<Types> {
        let mut types = self.types_under(Precision::default());
        if unchanged <= budget {
            return Ok(types);
        }
        let smallest =
            self.types_under(Precision { dtype: Some(DType::Q4_0), head_dtype: Some(DType::Q4_0) });
        let mut groups = BTreeMap::<_, Vec<Weight>>::new();
        for (weight, _) in smallest.iter().filter(|(weight, dtype)| **dtype != types[weight]) {
            groups.entry(self.original.gguf_name(weight)).or_default().push(*weight);
        }
        let groups: Vec<_> = groups.into_values().collect();
        let losses = self.losses(&groups, &smallest, texts)?;

        let menu = |(group, loss): (&Vec<Weight>, f64)| {
            let bytes = |dtype: DType| {
                group
                    .iter()
                    .map(|w| w.rows * dtype.row_bytes(w.cols))
                    .sum::<usize>()
                    .next_multiple_of(32)
            };
            let (own, least) = (types[&group[0]], smallest[&group[0]]);
            // The squared error of rounding falls fourfold with each bit.
            let smaller =
                [(DType::Q4_0, 1.0), (DType::Q8_0, 4f64.powi(-4)), (DType::F16, 4f64.powi(-8))]
                    .into_iter();
            let smaller =
                smaller.filter(|(dtype, _)| (bytes(least)..bytes(own)).contains(&bytes(*dtype)));
            smaller
                .chain([(own, 0.0)])
                .map(|(dtype, share)| Offer { dtype, bytes: bytes(dtype), loss: loss * share })
                .collect()
        };
        let menus: Vec<Vec<Offer>> = groups.iter().zip(losses).map(menu).collect();
        let fixed = unchanged
            - menus.iter().flat_map(|menu| menu.last()).map(|own| own.bytes).sum::<usize>();
        let usable: Vec<_> =
            frontier(&menus).into_iter().filter(|choice| choice.loss <= USABLE).collect();
        let too_small = || Error::TooSmall { budget, smallest: fixed + usable[0].bytes };
        let best =
            usable.iter().rfind(|choice| fixed + choice.bytes <= budget).ok_or_else(too_small)?;
        for (group, dtype) in groups.iter().zip(&best.dtypes) {
            types.extend(group.iter().map(|weight| (*weight, *dtype)));
        }
        Ok(types)
    }

    /// The mean KL divergence with each group alone in its type of `types`.
    fn losses(&self, groups: &[Vec<Weight>], types: &Types, texts: &Texts) -> Result<Vec<f64>> {
        let (kernels, vocab) = (self.kernels, self.original.spec().vocab);
        let probes = texts
            .tokens
            .chunks(texts.len)
            .map(|text| &text[..text.len().min(PROBE_TOKENS)])
            .take(4);
        let run = |types: Types| {
            let mut engine = self.load(Arc::new(self.converted(&types)))?;
            probes.clone().map(|text| logits(&mut engine, text)).collect::<Result<Vec<_>>>()
        };
        let (expected, mut weights) = (run(Types::new())?, vec![0.0; vocab]);
        let mut divergence = |(expected, found): (&[f32], &mut [f32])| {
            weights.copy_from_slice(expected);
            let total = kernels.exponentiate(&mut weights, 1.0);
            // With the peaks aligned, the terms are small and f32 keeps their difference.
            let (peak, found_total) = kernels.exp_sum(found);
            let shift = kernels.largest(expected) - peak;
            found
                .iter_mut()
                .zip(expected)
                .for_each(|(found, expected)| *found = expected - *found - shift);
            f64::from(kernels.dot(&weights, found) / total + (found_total / total).ln())
        };
        let loss = |(done, group): (usize, &Vec<Weight>)| {
            (self.report)(Progress { stage: "weighing tensors", done, total: groups.len() });
            let mut found = run(group.iter().map(|weight| (*weight, types[weight])).collect())?;
            let rows = expected
                .iter()
                .zip(&mut found)
                .flat_map(|(a, b)| a.chunks(vocab).zip(b.chunks_mut(vocab)));
            let all: Vec<f64> = rows.map(&mut divergence).collect();
            Ok((all.iter().sum::<f64>() / all.len() as f64).max(1e-9))
        };
        groups.iter().enumerate().map(loss).collect()
    }
}

#[derive(Clone, Debug, Default)]
struct Choice {
    dtypes: Vec<DType>,
    bytes: usize,
    loss: f64,
}

/// The choices of one offer from each menu that no other beats in both size and loss, smallest
/// first. Of those that are within a 4,096th of the whole range in size, only the smallest is kept.
fn frontier(menus: &[Vec<Offer>]) -> Vec<Choice> {
    let grain =
        menus.iter().flat_map(|menu| menu.last()).map(|own| own.bytes).sum::<usize>() / 4096;
    menus.iter().fold(vec![Choice::default()], |choices, menu| {
        let extend = |(choice, offer): (&Choice, &Offer)| Choice {
            dtypes: [&choice.dtypes[..], &[offer.dtype]].concat(),
            bytes: choice.bytes + offer.bytes,
            loss: choice.loss + offer.loss,
        };
        let pairs = choices.iter().flat_map(|choice| menu.iter().map(move |offer| (choice, offer)));
        let mut all: Vec<_> = pairs.map(extend).collect();
        all.sort_by(|a, b| a.bytes.cmp(&b.bytes).then(a.loss.total_cmp(&b.loss)));
        all.dedup_by(|later, kept| {
            later.loss >= kept.loss
                || (later.bytes < kept.bytes + grain && later.loss > 0.9 * kept.loss)
        });
        all
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frontier_has_the_best_choice_for_each_size() {
        let menu = |bytes: usize, loss: f64| {
            vec![
                Offer { dtype: DType::Q4_0, bytes, loss },
                Offer { dtype: DType::Q8_0, bytes: 2 * bytes, loss: 0.0 },
            ]
        };
        // By loss for each byte, the small one would come first and leave no room for the large.
        let found = frontier(&[menu(1, 2.0), menu(10, 10.0), menu(4, 1.0)]);
        let points: Vec<_> = found.iter().map(|choice| (choice.bytes, choice.loss)).collect();
        assert_eq!(points, [(15, 13.0), (16, 11.0), (20, 10.0), (25, 3.0), (26, 1.0), (30, 0.0)]);
    }
}
