//! The block codecs against ggml's. `blocks.json` holds what its `gguf` Python package computes.

use hotset_format::{DType, Tensor};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::Value;

fn expectations() -> Value {
    serde_json::from_str(include_str!("blocks.json")).unwrap()
}

fn numbers(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn every_block_format_decodes_as_ggml_does() {
    for dtype in DType::all().filter(|dtype| dtype.block_len() > 1) {
        let case = &expectations()[dtype.to_string()];
        let first = case["seed"].as_u64().unwrap() as u32 + 1;
        let bytes = (first..)
            .take(dtype.row_bytes(256))
            .map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8);
        let values = Tensor::from_bytes(dtype, 256, bytes.collect()).to_values();
        let expected = numbers(&case["values"]);
        assert_eq!(expected.len(), 86);
        for (found, expected) in values.into_iter().step_by(3).zip(expected) {
            assert!(
                (found - expected).abs() <= 2e-6 * expected.abs(),
                "{dtype}: {found} is not {expected}"
            );
        }
    }
}

#[test]
fn rounding_gives_ggmls_bytes_for_ties_and_zeros_too() {
    let case = &expectations()["rounded"];
    for dtype in [DType::Q8_0, DType::Q4_0] {
        let rounded = Tensor::from_values(128, &numbers(&case["from"])).to_dtype(dtype);
        let hex: String = rounded.row(0).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, case[dtype.to_string()], "{dtype}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_round_trip_of_any_width_stays_within_a_step(values in vec(-4.0..4.0f32, 1..300)) {
        for (dtype, step) in DType::WRITABLE.into_iter().zip([0.0, 0.002, 0.016, 0.018, 0.51]) {
            let back = Tensor::from_values(values.len(), &values).to_dtype(dtype).to_values();
            assert!(back.len() == values.len() && back.iter().zip(&values).all(|(a, b)| (a - b).abs() <= step), "{dtype}");
        }
    }
}
