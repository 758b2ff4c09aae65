//! The engine against the f32 reference, on ordinary and on extreme weights.

mod common;

use std::sync::Arc;

use common::*;
use hotset_format::{Checkpoint, DType, Role};
use hotset_kernels::Kernels;
use hotset_runtime::{Error, Sampling, Settings};

fn assert_passes(checkpoint: &Arc<Checkpoint>, dtype: DType, kernels: Kernels) {
    let mut engine = engine_on(checkpoint, &options(dtype, 2), kernels);
    let accuracy = engine.check(&tokens(400, 0), pure(dtype)).unwrap();
    assert!(
        accuracy.positions == 399 && accuracy.passes(engine.gates()),
        "{} {dtype} {}: {accuracy:?}",
        checkpoint.spec().family,
        kernels.isa()
    );
}

fn edited(kind: &str, edit: impl Fn(Role, &mut [f32])) -> Arc<Checkpoint> {
    let mut checkpoint = checkpoint(kind, 2100, 1);
    for weight in checkpoint.program().weights() {
        checkpoint.edit(&weight, |values| edit(weight.role, values));
    }
    Arc::new(checkpoint)
}

#[test]
fn every_kind_of_step_passes_the_gates_on_every_instruction_set() {
    for (index, kind) in KINDS.into_iter().enumerate() {
        let checkpoint = Arc::new(checkpoint(kind, 333, 1));
        let dtypes = dtypes_for_gates(&checkpoint);
        for (kernels, dtype) in Kernels::available().zip(dtypes.iter().cycle().skip(index)) {
            assert_passes(&checkpoint, *dtype, kernels);
        }
    }
}

#[test]
fn a_width_of_896_loads_in_every_dtype() {
    let checkpoint = Arc::new(checkpoint(
        r#""model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2, "num_hidden_layers": 1"#,
        333,
        1,
    ));
    DType::WRITABLE
        .into_iter()
        .for_each(|dtype| assert_passes(&checkpoint, dtype, Kernels::best()));
}

#[test]
fn activations_keys_and_values_may_lie_beyond_the_range_of_f16() {
    let checkpoint = edited(KINDS[0], |role, values| {
        let factor = match role {
            Role::MixerNorm => 300.0,
            Role::Key | Role::Value | Role::Up => 1000.0,
            Role::Query => 1e-8,
            _ => 1.0,
        };
        values.iter_mut().for_each(|value| *value *= factor);
    });
    assert_passes(&checkpoint, DType::F32, Kernels::best());
    assert_passes(&checkpoint, DType::BF16, Kernels::best());
}

#[test]
fn weights_that_are_not_finite_give_an_error_and_never_a_token() {
    for (kind, broken) in [
        (0, Role::Up),
        (0, Role::Value),
        (1, Role::Head),
        (4, Role::Router),
        (4, Role::ExpertGate),
        (7, Role::RouterBias),
    ] {
        let checkpoint = edited(KINDS[kind], |role, values| {
            if role == broken {
                values[5] = f32::NAN
            }
        });
        for (dtype, top_k) in
            [(DType::F32, 1), (DType::Q8_0, 1), (DType::Q4_0, 40), (DType::F32, 0)]
        {
            let mut engine = engine(&checkpoint, dtype, 2);
            let sampling = Sampling { temperature: 1.0, top_k, ..Sampling::default() };
            let mut generation =
                [start(&engine, &tokens(5, 0), Settings { sampling, ..Settings::default() })];
            engine.advance(&mut generation);
            assert!(
                matches!(generation[0].end, Some(Err(Error::NotFinite))),
                "{broken:?} {dtype} {top_k}"
            );
            assert!(generation[0].output.tokens.is_empty());
        }
    }
}
