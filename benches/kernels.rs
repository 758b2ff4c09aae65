//! One core's kernels, in bytes a second, on working sets the size of L2, of L3 and of DRAM.

use std::{hint::black_box, time::Duration};

use criterion::{BenchmarkId, Criterion, Throughput};
use hotset_format::DType;
use hotset_kernels::{
    Activation, Attended, AttentionRoom, KV_PAGE, Kernels, KvLayout, Output, TILE_ROWS, Tiles,
};
use hotset_plan::layout_of;
use hotset_topology::os::Region;

const SIZES: [(&str, usize, usize); 3] = [
    ("L2", 384 << 10, Tiles::CACHE_LOOKAHEAD),
    ("L3", 8 << 20, Tiles::CACHE_LOOKAHEAD),
    ("DRAM", 256 << 20, Tiles::RAM_LOOKAHEAD),
];
const COLS: usize = 512;

/// Whole units of a byte that is an ordinary number in every type, and as a scale.
fn filled(bytes: usize, unit: usize) -> Region {
    let mut region = Region::dense(bytes / unit * unit).expect("memory for the working set");
    region.fill(0x3c);
    region
}

fn matmul(
    criterion: &mut Criterion,
    kernels: Kernels,
    dtype: DType,
    tokens: usize,
    sizes: &[(&str, usize, usize)],
) {
    let mut group =
        criterion.benchmark_group(format!("matmul/{}/{dtype}/{tokens} tokens", kernels.isa()));
    let (layout, band) = (layout_of(dtype), 16 * layout_of(dtype).tile_bytes(COLS));
    let mut input = vec![0; kernels.encoded_len(layout, COLS)];
    kernels.encode(layout, &[0.5; COLS], &mut input);
    let (inputs, mut out) = (input.repeat(tokens), vec![0.0; tokens * 16 * TILE_ROWS]);
    for &(name, bytes, lookahead) in sizes {
        let weights = filled(bytes.max(band), band);
        group.throughput(Throughput::BytesDecimal(weights.len() as u64)).bench_function(
            name,
            |bencher| {
                bencher.iter(|| {
                    for tiles in weights.chunks(band).map(|bytes| Tiles::new(layout, COLS, bytes)) {
                        kernels.matmul(
                            tiles.with_lookahead(lookahead),
                            &inputs,
                            Output::new(black_box(&mut out), 16 * TILE_ROWS),
                        );
                    }
                });
            },
        );
    }
}

fn attention(criterion: &mut Criterion, kernels: Kernels) {
    const QUERIES: usize = 3;
    let (mut group, layout) = (
        criterion.benchmark_group(format!("attention/{}", kernels.isa())),
        KvLayout { head_dim: 64 },
    );
    for (name, bytes, _) in SIZES {
        let memory = filled(bytes, layout.page_bytes());
        let pages: Vec<&[u8]> = memory.chunks(layout.page_bytes()).collect();
        group.throughput(Throughput::BytesDecimal(memory.len() as u64)).bench_function(
            name,
            |bencher| {
                let room = &mut AttentionRoom::default();
                bencher.iter(|| {
                    let (mut states, mut sums) =
                        ([(); QUERIES].map(|()| Attended::new(0..usize::MAX)), [0.0; QUERIES * 64]);
                    for (index, page) in pages.iter().enumerate() {
                        let next = pages
                            .get(index + 1)
                            .map_or(&[][..], |next| &next[..layout.value_row(0).start]);
                        kernels.attend(
                            layout,
                            (index * KV_PAGE, page, next),
                            &[0.1; QUERIES * 64],
                            &mut states,
                            &mut sums,
                            room,
                        );
                    }
                    sums
                });
            },
        );
    }
}

fn rows(criterion: &mut Criterion, kernels: Kernels) {
    let mut group = criterion.benchmark_group(format!("rows/{}", kernels.isa()));
    let x: Vec<f32> = (0..2048).map(|at| (at % 17) as f32 / 4.0 - 2.0).collect();
    type Kernel = fn(Kernels, &[f32], &mut [f32]);
    let cases: [(&str, Kernel); 7] = [
        ("rms_norm", |kernels, x, out| kernels.rms_norm(x, x, 1e-5, out)),
        ("layer_norm", |kernels, x, out| kernels.layer_norm(x, x, x, 1e-5, out)),
        ("rotate", |kernels, x, out| kernels.rotate(out, 64, &x[..64], &x[..64])),
        ("silu", |kernels, _, out| kernels.activate(Activation::Silu, out)),
        ("gelu", |kernels, _, out| kernels.activate(Activation::Gelu, out)),
        ("softmax", |kernels, _, out| kernels.softmax(out)),
        ("argmax", |kernels, x, _| _ = black_box(kernels.argmax(x))),
    ];
    for (name, kernel) in cases {
        let mut out = x.clone();
        group.throughput(Throughput::BytesDecimal(4 * x.len() as u64)).bench_function(
            BenchmarkId::from_parameter(name),
            |bencher| {
                bencher.iter(|| {
                    out.copy_from_slice(&x);
                    kernel(kernels, black_box(&x), black_box(&mut out));
                });
            },
        );
    }
}

fn main() {
    let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100));
    let mut criterion = brief.measurement_time(Duration::from_millis(400)).configure_from_args();
    for kernels in Kernels::available() {
        for dtype in DType::WRITABLE.into_iter().chain([DType::Q4_K, DType::Q6_K]) {
            matmul(&mut criterion, kernels, dtype, 1, &SIZES);
            matmul(&mut criterion, kernels, dtype, 48, &SIZES[..1]);
        }
        attention(&mut criterion, kernels);
        rows(&mut criterion, kernels);
    }
    criterion.final_summary();
}
