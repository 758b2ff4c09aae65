//! Every family against what `transformers` computes for a tiny checkpoint.
//!
//! `cargo xtask reference-check tiny --store` writes the files in `families`. Each has a config, its
//! tensors' names and shapes, and log-probabilities; the weights come from a shared formula.

use std::{fs, path::Path};

use hotset::{Model, Options};
use serde_json::{Value, json};

/// `values` in xtask/reference/tiny.py.
fn weights(index: usize, shape: &[usize], mean: f32) -> impl Iterator<Item = f32> {
    let size = match shape {
        [_] => 0.25,
        [.., ..8] => 0.75,
        _ => 0.125,
    };
    (0..shape.iter().product::<usize>()).map(move |at| {
        let state = (0..3).fold((at + (index << 20)) as u32, |state, _| {
            (state ^ state >> 15).wrapping_mul(0x2c1b_3c6d)
        });
        mean + size * ((state >> 8) as f32 / (1 << 23) as f32 - 1.0)
    })
}

fn write_checkpoint(case: &Value, folder: &Path) {
    let tensors: Vec<(String, Vec<usize>, f32)> =
        serde_json::from_value(case["tensors"].clone()).unwrap();
    let (mut header, mut data) = (json!({}), Vec::new());
    for (index, (name, shape, mean)) in tensors.iter().enumerate() {
        let start = data.len();
        data.extend(weights(index, shape, *mean).flat_map(f32::to_le_bytes));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string().into_bytes();
    fs::write(
        folder.join("model.safetensors"),
        [(header.len() as u64).to_le_bytes().into(), header, data].concat(),
    )
    .unwrap();
    fs::write(folder.join("config.json"), case["config"].to_string()).unwrap();
}

#[test]
fn each_family_matches_transformers_from_its_checkpoint_and_from_gguf() {
    let tokens: Vec<u32> = (0..200).map(|at| (at * at * 31 + at * 7 + 1) % 307).collect();
    let (mut checked, mut refused) = (0, Vec::new());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/families")).unwrap()
    {
        let (path, folder) = (entry.unwrap().path(), tempfile::tempdir().unwrap());
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let case: Value = serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap();
        write_checkpoint(&case, folder.path());

        let model = Model::open(folder.path()).unwrap();
        let found = model.score(tokens.clone()).unwrap().logprobs;
        let expected: Vec<f32> = serde_json::from_value(case["logprobs"].clone()).unwrap();
        let errors: Vec<f32> = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).collect();
        // The 16-bit KV cache may flip a near tie between two experts.
        let wrong = errors.iter().filter(|error| **error > 0.003).count();
        assert!(errors.len() == 199 && wrong <= 2, "{name}: {errors:?}");
        let (accuracy, gates) = model.check(tokens.clone()).unwrap();
        assert!(accuracy.passes(gates), "{name}: {accuracy:?}");

        let gguf = folder.path().join("model.gguf");
        match Options::new().export(folder.path(), &gguf) {
            Ok(()) => assert_eq!(
                Model::open(gguf).unwrap().score(tokens.clone()).unwrap().logprobs,
                found,
                "{name}"
            ),
            Err(_) => refused.push(name),
        }
        checked += 1;
    }
    refused.sort();
    assert_eq!(
        (checked, refused),
        (
            26,
            ["deepseek-v3-halves", "gpt-neo", "qwen2-window", "qwen3-moe-mixed"]
                .map(String::from)
                .into()
        )
    );
}
