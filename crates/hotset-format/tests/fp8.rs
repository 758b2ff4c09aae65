//! Checkpoints of 8-bit floats with block scales.

use std::{fs, path::Path};

use hotset_format::{Checkpoint, DType, Precision, Reader, Role, Source, Tensor, export};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Each matrix in FP8: its role, its name, and its rows and columns.
const MATRICES: [(Role, &str, [usize; 2]); 7] = [
    (Role::Query, "self_attn.q_proj", [28, 24]),
    (Role::Latent, "self_attn.kv_a_proj_with_mqa", [37, 24]),
    (Role::KeyUp, "self_attn.kv_b_proj", [34, 33]),
    (Role::AttentionOut, "self_attn.o_proj", [24, 14]),
    (Role::Gate, "mlp.gate_proj", [50, 24]),
    (Role::Up, "mlp.up_proj", [50, 24]),
    (Role::Down, "mlp.down_proj", [24, 50]),
];

/// Every code but the two that are not numbers.
fn code(at: usize) -> u8 {
    Some((at * 37) as u8).filter(|code| code & 0x7f != 0x7f).unwrap_or(0)
}

fn scale(block: usize) -> f32 {
    0.003 + block as f32 / 700.0
}

/// By the format's definition.
fn value([row, col]: [usize; 2], cols: usize, block: [usize; 2]) -> f32 {
    let code = i32::from(code(row * cols + col));
    let (sign, exponent, mantissa) = (code >> 7, code >> 3 & 15, code & 7);
    let significand = (mantissa + if exponent == 0 { 0 } else { 8 }) * (1 - 2 * sign);
    let unscaled = significand as f32 * 2f32.powi(exponent.max(1) - 10);
    unscaled.copysign(0.5 - sign as f32)
        * scale(row / block[0] * cols.div_ceil(block[1]) + col / block[1])
}

/// The codes go in one shard, and all else in another.
fn write_folder(block: [usize; 2], quantization: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let config = json!({"model_type": "deepseek_v3", "vocab_size": 300, "hidden_size": 24,
        "intermediate_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2,
        "q_lora_rank": null, "kv_lora_rank": 33, "qk_nope_head_dim": 10, "qk_rope_head_dim": 4,
        "v_head_dim": 7, "tie_word_embeddings": true, "quantization_config": quantization});
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();

    let floats = |name: String, shape: [usize; 2]| {
        let bytes = (0..shape[0] * shape[1]).flat_map(|at| scale(at).to_le_bytes());
        (name, "F32", shape, bytes.collect::<Vec<u8>>())
    };
    let others = [
        ("embed_tokens", [300, 24]),
        ("norm", [1, 24]),
        ("layers.0.input_layernorm", [1, 24]),
        ("layers.0.post_attention_layernorm", [1, 24]),
        ("layers.0.self_attn.kv_a_layernorm", [1, 33]),
    ];
    let mut rest =
        Vec::from(others.map(|(name, shape)| floats(format!("model.{name}.weight"), shape)));
    let mut codes = Vec::new();
    for (_, name, [rows, cols]) in MATRICES {
        let name = format!("model.layers.0.{name}.weight");
        rest.push(floats(
            format!("{name}_scale_inv"),
            [rows.div_ceil(block[0]), cols.div_ceil(block[1])],
        ));
        codes.push((name, "F8_E4M3", [rows, cols], (0..rows * cols).map(code).collect()));
    }
    let mut index = json!({});
    for (file, tensors) in [("codes.safetensors", codes), ("rest.safetensors", rest)] {
        let (mut header, mut data) = (json!({}), Vec::new());
        for (name, dtype, shape, bytes) in tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[&name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            index["weight_map"][name] = json!(file);
            data.extend(bytes);
        }
        let header = header.to_string().into_bytes();
        let bytes = [(header.len() as u64).to_le_bytes().into(), header, data].concat();
        fs::write(folder.path().join(file), bytes).unwrap();
    }
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    folder
}

fn in_blocks_of(block: Value) -> Value {
    json!({"quant_method": "fp8", "weight_block_size": block})
}

fn open(folder: &Path) -> hotset_format::Result<Checkpoint> {
    Source::open(folder)?.checkpoint()
}

#[test]
fn any_band_is_scaled_and_rounded_once_whatever_the_blocks() {
    let whole = ([99, 99], Value::Null);
    for (block, named) in
        [[8, 16], [5, 7], [1, 128]].map(|b| (b, json!(b))).into_iter().chain([whole])
    {
        let folder = write_folder(block, in_blocks_of(named));
        let model = open(folder.path()).unwrap();
        for weight in model.program().weights() {
            let role = if weight.role == Role::ValueUp { Role::KeyUp } else { weight.role };
            let Some((.., [_, cols])) = MATRICES.into_iter().find(|matrix| matrix.0 == role) else {
                continue;
            };
            let place = |row: usize, col: usize| match weight.role {
                Role::KeyUp => [weight.expert * 17 + col, row],
                Role::ValueUp => [weight.expert * 17 + 10 + row, col],
                _ => [row, col],
            };
            let at = |at: usize| value(place(at / weight.cols, at % weight.cols), cols, block);
            let exact: Vec<f32> = (0..weight.rows * weight.cols).map(at).collect();
            let (exact, tensor) = (Tensor::from_values(weight.cols, &exact), model.tensor(&weight));
            assert_eq!(tensor.dtype(), DType::BF16);
            for (dtype, first) in DType::WRITABLE.into_iter().zip([0, 6, 3, 1, 5]) {
                let [band, exact] = [tensor, &exact].map(|all| all.slice(first..weight.rows));
                let fetched = band.fetch(&mut Reader::uncached(0).unwrap()).unwrap();
                for found in [band, fetched] {
                    let [found, expected] = [&found, &exact].map(|t| t.to_dtype(dtype).to_values());
                    assert!(found == expected, "{weight:?} {dtype} {block:?}");
                }
            }
        }
    }
}

#[test]
fn scales_that_do_not_fit_the_config_are_refused() {
    for (quantization, named) in [
        (in_blocks_of(json!([8, 8])), "weight_block_size"),
        (in_blocks_of(json!([0, 16])), "weight_block_size"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "fmt"),
        (Value::Null, "quantization_config"),
    ] {
        let error = open(write_folder([8, 16], quantization).path()).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

/// Touching the mapping of a file that has been emptied would end the test with a signal.
#[cfg(unix)]
#[test]
fn a_fetched_band_outlives_its_files_and_an_export_notices_their_loss() {
    for lost in ["codes.safetensors", "rest.safetensors"] {
        let folder = write_folder([8, 16], in_blocks_of(json!([8, 16])));
        let model = open(folder.path()).unwrap();
        let fetch = |weight| {
            let tensor = model.tensor(&weight);
            (tensor.fetch(&mut Reader::default()).unwrap(), tensor.to_values())
        };
        let fetched: Vec<_> = model.program().weights().into_iter().map(fetch).collect();
        fs::File::create(folder.path().join(lost)).unwrap();
        assert!(fetched.iter().all(|(tensor, values)| tensor.to_values() == *values));

        let path = folder.path().join("a.gguf");
        let error =
            export(&model, &model.synthetic_text(), Precision::default(), &path).unwrap_err();
        assert!(error.to_string().contains("shrank") && !path.exists(), "{error}");
    }
}
