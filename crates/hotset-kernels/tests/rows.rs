//! Attention and the element-wise kernels of every instruction set, against f64 arithmetic.

use std::ops::Range;

use hotset_kernels::{
    Activation, Attended, AttentionRoom, KV_PAGE, Kernels, KvLayout, flush, prefetch,
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

fn assert_close(
    kernels: Kernels,
    found: &[f32],
    expected: impl IntoIterator<Item = f64>,
    allowed: f64,
) {
    for (found, expected) in found.iter().zip(expected) {
        assert!(
            (f64::from(*found) - expected).abs() <= allowed * (1.0 + expected.abs()),
            "{}: {found} is not {expected}",
            kernels.isa()
        );
    }
}

fn wide(x: &[f32]) -> Vec<f64> {
    x.iter().copied().map(f64::from).collect()
}

fn softmax(x: &[f64]) -> Vec<f64> {
    let peak = x.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = x.iter().map(|x| (x - peak).exp()).sum();
    x.iter().map(|x| (x - peak).exp() / total).collect()
}

/// By Simpson's rule.
fn normal_cdf(x: f64) -> f64 {
    let (x, steps) = (x.clamp(-9.0, 9.0), 400);
    let weight = |at: i32| if at == 0 || at == steps { 1.0 } else { f64::from(2 + at % 2 * 2) };
    let sum: f64 = (0..=steps)
        .map(|at| weight(at) * (-(x * f64::from(at) / f64::from(steps)).powi(2) / 2.0).exp())
        .sum();
    0.5 + sum * x / f64::from(3 * steps) / std::f64::consts::TAU.sqrt()
}

fn attend(
    kernels: Kernels,
    layout: KvLayout,
    pages: &[u8],
    queries: &[f32],
    visible: &[Range<usize>],
) -> Vec<f32> {
    let (mut states, mut sums) =
        (visible.iter().cloned().map(Attended::new).collect::<Vec<_>>(), vec![0.0; queries.len()]);
    // What the room held before must not matter.
    let (room, nan) = (&mut AttentionRoom::default(), vec![f32::NAN; queries.len()]);
    let mut all = vec![Attended::new(0..KV_PAGE); visible.len()];
    kernels.attend(
        layout,
        (0, &pages[..layout.page_bytes()], &[]),
        &nan,
        &mut all,
        &mut nan.clone(),
        room,
    );
    for (index, page) in pages.chunks(layout.page_bytes()).enumerate() {
        kernels.attend(layout, (index * KV_PAGE, page, &[]), queries, &mut states, &mut sums, room);
    }
    sums.chunks_mut(layout.head_dim)
        .zip(&states)
        .for_each(|(sum, state)| kernels.scale(sum, state.normalizer()));
    sums
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn attention_is_right_and_does_not_depend_on_the_batch(
        head_dim in 1..100usize, positions in 1..300usize, count in 1..14usize, window in 1..400usize,
        pool in vec(-1.0..1.0f32, 997), size in prop::sample::select(vec![1e-9f32, 1.0, 1e9]),
    ) {
        let (layout, count) = (KvLayout { head_dim }, count.min(positions));
        let row = |index: usize, size: f32| (0..head_dim).map(|at| size * pool[(index * 101 + at * (index % 7 + 1)) % 997]).collect::<Vec<_>>();
        let (key, value) = (|at: usize| row(2 * at, size), |at: usize| row(2 * at + 1, size));
        let queries: Vec<f32> = (0..count).flat_map(|at| row(700 + at, 0.5 / size)).collect();
        let visible: Vec<_> = (positions - count + 1..=positions).map(|end| end.saturating_sub(window)..end).collect();
        for kernels in Kernels::available() {
            // Unwritten slots hold NaNs, which must never reach a result.
            let mut pages = vec![0xff; positions.div_ceil(KV_PAGE) * layout.page_bytes()];
            for at in 0..positions {
                let (page, slot) = (&mut pages[at / KV_PAGE * layout.page_bytes()..], at % KV_PAGE);
                let [tile, row] = page.get_disjoint_mut([layout.key_tile(slot), layout.value_row(slot)]).unwrap();
                kernels.store_key_value(slot, (&key(at), tile), (&value(at), row));
            }
            let together = attend(kernels, layout, &pages, &queries, &visible);
            for ((query, seen), found) in queries.chunks(head_dim).zip(&visible).zip(together.chunks(head_dim)) {
                let score = |at| wide(&key(at)).iter().zip(wide(query)).map(|(k, q)| k * q).sum();
                let weights = softmax(&seen.clone().map(score).collect::<Vec<f64>>());
                let values: Vec<_> = seen.clone().map(|at| wide(&value(at))).collect();
                let sum = |column: usize| weights.iter().zip(&values).map(|(w, v)| w * v[column] / f64::from(size)).sum();
                assert_close(kernels, &found.iter().map(|x| x / size).collect::<Vec<_>>(), (0..head_dim).map(sum), 2e-3);
                assert_eq!(attend(kernels, layout, &pages, query, std::slice::from_ref(seen)), found);
            }
        }
    }

    #[test]
    fn norms_are_right(rows in vec((-9.0..9.0f32, -2.0..2.0f32), 2..200), offset in prop::sample::select(vec![0.0f32, 30.0])) {
        let (x, weight): (Vec<f32>, Vec<f32>) = rows.into_iter().map(|(x, weight)| (x + offset, weight)).unzip();
        let normalized = |mean: f64, bias: f64| {
            let variance = wide(&x).iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
            wide(&x).into_iter().zip(wide(&weight)).map(move |(x, w)| (x - mean) / (variance + 1e-5).sqrt() * w + bias * w)
        };
        for kernels in Kernels::available() {
            let mut out = vec![f32::NAN; x.len()];
            kernels.rms_norm(&x, &weight, 1e-5, &mut out);
            assert_close(kernels, &out, normalized(0.0, 0.0), 1e-5);
            kernels.layer_norm(&x, &weight, &weight, 1e-5, &mut out);
            assert_close(kernels, &out, normalized(wide(&x).iter().sum::<f64>() / x.len() as f64, 1.0), 1e-4);
        }
    }

    #[test]
    fn activations_are_right(mut x in vec(-12.0..12.0f32, 1..70)) {
        x.extend([0.0, -1e-30, 90.0, -90.0, 7e4, -7e4, 1e30, -1e30]);
        type Case = (Activation, fn(f64) -> f64);
        let cases: [Case; 4] = [
            (Activation::Silu, |x| x / (1.0 + (-x).exp())),
            (Activation::Gelu, |x| if x < -9.0 { 0.0 } else { x * normal_cdf(x) }),
            (Activation::GeluTanh, |x| 0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())),
            (Activation::Relu, |x| x.max(0.0)),
        ];
        for (kernels, (activation, exact)) in Kernels::available().flat_map(|kernels| cases.map(|case| (kernels, case))) {
            let mut out = x.clone();
            kernels.activate(activation, &mut out);
            assert_close(kernels, &out, wide(&x).into_iter().map(exact), 2e-6);
        }
    }

    #[test]
    fn softmax_and_searches_are_right(steps in vec(-40..40i8, 1..300), size in prop::sample::select(vec![0.1f32, 1e4])) {
        let x: Vec<f32> = steps.iter().map(|&step| size * f32::from(step)).collect();
        let best = steps.iter().position(|step| Some(step) == steps.iter().max()).unwrap();
        for kernels in Kernels::available() {
            let (mut out, (peak, sum)) = (x.clone(), kernels.exp_sum(&x));
            kernels.softmax(&mut out);
            assert_close(kernels, &out, softmax(&wide(&x)), 2e-6);
            assert_close(kernels, &[1.0 / sum], [softmax(&wide(&x))[best]], 2e-6);
            assert_eq!((kernels.argmax(&x), peak), (Some(best), x[best]));
            assert_eq!(kernels.first_reaching(&x, 37.0 * size), steps.iter().position(|step| *step >= 37));
            for least in [-40, 0, 37] {
                let mut found = vec![0; x.len() + 4];
                let count = kernels.all_reaching(&x, f32::from(least) * size, 100, &mut found);
                let expected = (100..).zip(&steps).filter(|(_, step)| **step >= least).map(|(at, _)| at);
                assert_eq!(found[..count], expected.collect::<Vec<u32>>());
            }
            out.push(f32::NAN);
            assert_eq!(kernels.first_reaching(&out, 2.0), Some(x.len()));
        }
    }

    #[test]
    fn rotation_turns_pairs_and_leaves_the_rest(angles in vec(-3.0..3.0f32, 1..40), rest in 0..20usize) {
        let head_dim = 2 * angles.len() + rest;
        let x: Vec<f32> = (0..3 * head_dim).map(|at| (at % 11) as f32 - 5.0).collect();
        let cos: Vec<f32> = angles.iter().flat_map(|angle| [angle.cos(); 2]).collect();
        let sin: Vec<f32> = angles.iter().flat_map(|angle| [-angle.sin(), angle.sin()]).collect();
        let turned = |at: usize| match angles.get(at % head_dim / 2) {
            Some(&angle) => {
                let (first, angle) = (at - at % head_dim % 2, f64::from(angle));
                let (a, b) = (f64::from(x[first]), f64::from(x[first + 1]));
                a.hypot(b) * if at == first { (b.atan2(a) + angle).cos() } else { (b.atan2(a) + angle).sin() }
            }
            None => x[at].into(),
        };
        for kernels in Kernels::available() {
            let mut out = x.clone();
            kernels.rotate(&mut out, head_dim, &cos, &sin);
            assert_close(kernels, &out, (0..x.len()).map(turned), 1e-5);
        }
    }
}

#[test]
fn the_largest_value_passes_over_nan_and_relu_keeps_it() {
    for (kernels, at) in
        Kernels::available().flat_map(|kernels| (0..37).map(move |at| (kernels, at)))
    {
        let mut x: Vec<f32> = (0..37).map(|index| -((index + 36 - at) % 37) as f32).collect();
        x[at as usize] = f32::NAN;
        assert_eq!(kernels.largest(&x), 0.0, "{}", kernels.isa());
        kernels.activate(Activation::Relu, &mut x);
        assert!(x[at as usize].is_nan(), "{}", kernels.isa());
    }
}

#[test]
fn moving_lines_between_caches_changes_no_byte() {
    let bytes = vec![7; 1000];
    flush(&bytes);
    prefetch(&bytes);
    for kernels in Kernels::available() {
        kernels.prefetch_to_write(&bytes);
        assert_eq!(kernels.read_through(&bytes), 0x0707_0707);
    }
}
