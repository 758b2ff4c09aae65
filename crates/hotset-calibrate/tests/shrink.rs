//! Shrinking small random models.

use std::sync::Arc;

use hotset_calibrate::{Error, Shrinker, Source, Target};
use hotset_format::{Checkpoint, DType, Precision};
use hotset_kernels::Kernels;
use hotset_runtime::{Accuracy, Reference};

const FOUR_BITS: Precision = Precision { dtype: Some(DType::Q4_0), head_dtype: Some(DType::Q4_0) };

/// Its norms favour a few channels, as trained ones do.
fn shrinker(kind: &str) -> Shrinker<'static> {
    let config = format!(
        r#"{{"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 48, "model_type": {kind}}}"#
    );
    let mut model = Checkpoint::synthetic(&config, 1).unwrap();
    for norm in
        model.program().weights().iter().filter(|weight| weight.is_norm() && weight.cols == 64)
    {
        model.edit(norm, |gains| {
            gains
                .iter_mut()
                .enumerate()
                .for_each(|(at, gain)| *gain *= if at % 8 == 0 { 2.0 } else { 0.3 })
        });
    }
    Shrinker {
        original: Arc::new(model),
        options: Default::default(),
        kernels: Kernels::best(),
        report: &|_| (),
    }
}

fn source() -> Source {
    Source { tokens: vec![5, 6, 7], start: Some(1), vocab: 200 }
}

/// On text of its own, by the f32 reference.
fn divergence(original: &Checkpoint, model: &Checkpoint, precision: Precision) -> f64 {
    let mut accuracy = Accuracy::default();
    for seed in 0..8 {
        let (tokens, mut expected) =
            ((0..48).map(|at| (at * at * 31 + seed * 7) % 200).collect::<Vec<_>>(), Vec::new());
        Reference { checkpoint: original, precision: Precision::default() }
            .logits(&tokens, |row| expected.insert(0, row.to_vec()));
        Reference { checkpoint: model, precision }
            .logits(&tokens, |row| accuracy.add(&expected.pop().unwrap(), row, 0));
    }
    accuracy.kl()
}

#[test]
fn calibration_beats_plain_rounding_for_every_kind_of_step() {
    for kind in [
        r#""llama", "tie_word_embeddings": true"#,
        r#""gpt_neox""#,
        r#""gemma3_text", "head_dim": 32"#,
        r#""mixtral", "num_local_experts": 3"#,
        r#""lfm2", "full_attn_idxs": [1], "block_auto_adjust_ff_dim": false"#,
        r#""deepseek_v3", "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16,
            "first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32"#,
    ] {
        let shrinker = shrinker(kind);
        let (original, (shrunk, _)) =
            (&shrinker.original, shrinker.shrink(&source(), Target::Types(FOUR_BITS)).unwrap());
        assert!(
            original
                .program()
                .weights()
                .iter()
                .all(|w| shrunk.tensor(w).dtype() == original.dtype(w, FOUR_BITS))
        );
        let (plain, calibrated) = (
            divergence(original, original, FOUR_BITS),
            divergence(original, &shrunk, Precision::default()),
        );
        assert!(calibrated < 0.8 * plain, "{kind}: {calibrated} against {plain}");
    }
}

#[test]
fn a_fit_loses_less_with_more_room_and_names_the_least_that_works() {
    let shrinker = shrinker(r#""llama""#);
    let bytes = |model: &Checkpoint| -> usize {
        model
            .program()
            .weights()
            .iter()
            .map(|w| w.rows * model.tensor(w).dtype().row_bytes(w.cols))
            .sum()
    };
    let fit = |budget| {
        shrinker.shrink(&source(), Target::Size { budget, unchanged: bytes(&shrinker.original) })
    };
    let Err(Error::TooSmall { smallest, .. }) = fit(1000) else { panic!("1000 bytes were enough") };
    assert!(fit(smallest - 1).is_err());
    let losses = [smallest, smallest * 3 / 2, smallest * 2, usize::MAX].map(|budget| {
        let (model, accuracy) = fit(budget).unwrap();
        assert!(bytes(&model) <= budget);
        accuracy.kl()
    });
    assert!(losses.is_sorted_by(|a, b| a > b) && losses[3] == 0.0, "{losses:?}");
}
