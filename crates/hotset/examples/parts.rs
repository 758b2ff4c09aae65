//! The planner and the kernels without the facade: plans a shape for this machine, then packs and
//! multiplies the first worker's rows of its first matrix.
//!
//! `cargo run --release --example parts`

use hotset_format::{DType, ModelSpec};
use hotset_kernels::{Kernels, Output, Rows, TILE_ROWS, Tiles};
use hotset_plan::{Options, Plan, layout_of};
use hotset_topology::Machine;

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 4096, "hidden_size": 256,
    "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let plan = Plan::new(
        &ModelSpec::from_config(CONFIG)?,
        &|_| DType::F32,
        &Machine::detect(),
        &Options::default(),
    )?;
    for worker in &plan.workers {
        println!(
            "{} bytes of weights, for a cache budget of {}",
            worker.weight_bytes, worker.budget
        );
    }

    let matrix =
        plan.steps[0].matrices().into_iter().next().ok_or("the first step has no matrix")?;
    let (rows, cols, layout) =
        (matrix.rows(0..1).len(), matrix.weight.cols, layout_of(matrix.dtype));
    let mut tiles = vec![0; layout.matrix_bytes(rows, cols)];
    let (kernels, stride) = (Kernels::best(), rows.next_multiple_of(TILE_ROWS));
    let values: Vec<Vec<f32>> = (0..rows).map(|row| vec![row as f32; cols]).collect();
    let bytes: Vec<&[u8]> = values.iter().map(|row| bytemuck::cast_slice(row)).collect();
    for (rows, tile) in bytes.chunks(TILE_ROWS).zip(tiles.chunks_mut(layout.tile_bytes(cols))) {
        kernels.pack(layout, cols, Rows::Floats(rows), tile);
    }

    let (mut input, mut products) = (vec![0; kernels.encoded_len(layout, cols)], vec![0.0; stride]);
    kernels.encode(layout, &vec![1.0; cols], &mut input);
    kernels.matmul(Tiles::new(layout, cols, &tiles), &input, Output::new(&mut products, stride));
    println!("{rows} rows on {}: the products start {:?}", kernels.isa(), &products[..4]);
    Ok(())
}
