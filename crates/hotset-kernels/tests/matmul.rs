//! Every product kernel that this CPU has, against plain arithmetic and against the portable one.

use half::{bf16, f16};
use hotset_kernels::{
    BLOCK, Blocks, Codes, Isa, Kernels, Layout, Levels, Output, Rows, Scaling, TILE_ROWS, Tiles,
};
use proptest::{prelude::*, test_runner::RngSeed};

const TABLE: [i8; 16] = [-128, -100, -77, -50, -31, -20, -9, -1, 0, 3, 14, 40, 66, 90, 111, 127];

/// Bits, levels, scaling and minimums.
type Form = (u32, Levels, Scaling, bool);

fn forms() -> Vec<Form> {
    use {Levels::*, Scaling::*};
    vec![
        (8, Offset(128), Half, false),
        (4, Offset(8), Half, false),
        (5, Offset(16), Half, false),
        (4, Offset(0), Half, true),
        (5, Offset(0), Half, true),
        (2, Offset(0), Nested(16), true),
        (3, Offset(4), Nested(16), false),
        (4, Offset(0), Nested(32), true),
        (5, Offset(0), Nested(32), true),
        (6, Offset(32), Nested(16), false),
        (4, Table(&TABLE), Half, false),
        (4, Table(&TABLE), Brain, false),
        (4, Table(&TABLE), Nested(32), false),
    ]
}

struct Matrix {
    layout: Layout,
    cols: usize,
    tiles: Vec<u8>,
    /// Each weight, and the sizes of the terms that it is made of.
    rows: Vec<Vec<(f64, f64)>>,
}

/// With `extreme`, every draw is the least or the greatest.
struct Draws(u64, bool);

impl Draws {
    fn below(&mut self, end: u32) -> u32 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let draw = (self.0 >> 33) as u32;
        if self.1 { u32::from(!draw.is_multiple_of(8)) * (end - 1) } else { draw % end }
    }

    fn signed(&mut self) -> f32 {
        self.below(2001) as f32 / 1000.0 - 1.0
    }
}

fn float_matrix(layout: Layout, (rows, cols): (usize, usize), draws: &mut Draws) -> Matrix {
    let (mut weights, mut all) = (Vec::new(), Vec::new());
    for _ in 0..rows {
        let stored = |x: f32| match layout {
            Layout::F16 => (f16::from_f32(x).to_le_bytes().to_vec(), f16::from_f32(x).to_f64()),
            Layout::BF16 => (bf16::from_f32(x).to_le_bytes().to_vec(), bf16::from_f32(x).to_f64()),
            _ => (x.to_le_bytes().to_vec(), x.into()),
        };
        let (bytes, values): (Vec<_>, Vec<f64>) = (0..cols).map(|_| stored(draws.signed())).unzip();
        all.push(bytes.concat());
        weights.push(values.iter().map(|x| (*x, x.abs())).collect());
    }
    let all: Vec<&[u8]> = all.iter().map(Vec::as_slice).collect();
    Matrix::new(layout, cols, all.chunks(TILE_ROWS).map(Rows::Floats), weights)
}

fn block_matrix(
    (bits, levels, scaling, mins): Form,
    (rows, cols): (usize, usize),
    draws: &mut Draws,
) -> Matrix {
    let layout = Layout::Blocks(Blocks::new(bits, levels, scaling, mins).unwrap());
    let (block, group) =
        if let Scaling::Nested(group) = scaling { (256, group) } else { (BLOCK, BLOCK) };
    let cols = if block == 256 { cols.next_multiple_of(block) } else { cols };
    let padded = cols.next_multiple_of(block);
    let (mut weights, mut all) = (Vec::new(), Vec::new());
    for _ in 0..rows {
        let codes: Vec<u8> = (0..padded).map(|_| draws.below(1 << bits) as u8).collect();
        let half = |x: f32| match scaling {
            Scaling::Brain => (bf16::from_f32(x).to_bits(), bf16::from_f32(x).to_f64()),
            _ => (f16::from_f32(x).to_bits(), f16::from_f32(x).to_f64()),
        };
        let [scales, minimums] = [(); 2].map(|()| {
            (0..padded / block).map(|_| half(draws.signed())).unzip::<_, _, Vec<_>, Vec<_>>()
        });
        let multiple = |_| if block == 256 { (draws.below(256) as i32 - 128) as i8 } else { 1 };
        let multiples: Vec<i8> = (0..2 * padded / group).map(multiple).collect();
        let (group_scales, group_mins) = multiples.split_at(padded / group);
        let weight = |col: usize| {
            let level = match levels {
                Levels::Offset(zero) => f64::from(codes[col]) - f64::from(zero),
                Levels::Table(table) => table[usize::from(codes[col])].into(),
            };
            let scaled = scales.1[col / block] * f64::from(group_scales[col / group]) * level;
            let min =
                f64::from(mins) * minimums.1[col / block] * f64::from(group_mins[col / group]);
            (scaled + min, scaled.abs() + min.abs())
        };
        weights.push((0..cols).map(weight).collect());
        all.push((codes, scales.0, minimums.0, group_scales.to_vec(), group_mins.to_vec()));
    }
    let all = all.iter().map(|(codes, scales, mins, group_scales, group_mins)| Codes {
        codes,
        scales,
        mins,
        group_scales,
        group_mins,
    });
    Matrix::new(layout, cols, all.collect::<Vec<_>>().chunks(TILE_ROWS).map(Rows::Codes), weights)
}

impl Matrix {
    /// Every instruction set must pack the same tiles, whatever was there before.
    fn new<'a>(
        layout: Layout,
        cols: usize,
        stored: impl Iterator<Item = Rows<'a>> + Clone,
        rows: Vec<Vec<(f64, f64)>>,
    ) -> Self {
        let pack = |(kernels, before): (Kernels, u8)| {
            let mut tiles = vec![before; layout.matrix_bytes(rows.len(), cols)];
            for (rows, tile) in stored.clone().zip(tiles.chunks_mut(layout.tile_bytes(cols))) {
                kernels.pack(layout, cols, rows, tile);
            }
            tiles
        };
        let tiles = pack((Kernels::best(), 0));
        assert!(Kernels::available().zip(1..).map(pack).all(|other| other == tiles));
        Self { layout, cols, tiles, rows }
    }

    /// The products, and the inputs as the encoding rounded them.
    fn times(&self, kernels: Kernels, inputs: &[Vec<f32>]) -> (Vec<Vec<f32>>, Vec<Vec<f64>>) {
        let (words, stride) = (
            kernels.encoded_len(self.layout, self.cols),
            self.rows.len().next_multiple_of(TILE_ROWS),
        );
        let (mut encoded, mut lost, mut rounded) =
            (vec![0; words * inputs.len()], vec![0.0; self.cols], vec![]);
        for (x, out) in inputs.iter().zip(encoded.chunks_mut(words)) {
            kernels.encode_with_loss(self.layout, x, out, &mut lost);
            rounded.push(
                x.iter().zip(&lost).map(|(x, lost)| f64::from(*x) - f64::from(*lost)).collect(),
            );
            let peak = x.iter().fold(0.0, |peak, x| x.abs().max(peak));
            assert!(lost.iter().all(|lost| lost.abs() <= peak / 253.0));
        }
        let mut out = vec![f32::NAN; stride * inputs.len()];
        kernels.matmul(
            Tiles::new(self.layout, self.cols, &self.tiles),
            &encoded,
            Output::new(&mut out, stride),
        );
        (out.chunks(stride).map(|row| row[..self.rows.len()].to_vec()).collect(), rounded)
    }

    fn check(&self, tokens: usize, size: f32, draws: &mut Draws) {
        let inputs: Vec<Vec<f32>> =
            (0..tokens).map(|_| (0..self.cols).map(|_| size * draws.signed()).collect()).collect();
        let portable = self.times(Kernels::new(Isa::Portable).unwrap(), &inputs).0;
        for kernels in Kernels::available() {
            let what = format!("{} on {:?}", kernels.isa(), self.layout);
            let (products, rounded) = self.times(kernels, &inputs);
            for (token, x) in rounded.iter().enumerate() {
                for (row, weights) in self.rows.iter().enumerate() {
                    let exact: f64 = weights.iter().zip(x).map(|(w, x)| w.0 * x).sum();
                    let sizes: f64 = weights.iter().zip(x).map(|(w, x)| w.1 * x.abs()).sum();
                    let found = f64::from(products[token][row]);
                    assert!(
                        (found - exact).abs() <= 1e-5 * sizes,
                        "{what}: {found} is not {exact}"
                    );
                    let allowed = if self.layout == Layout::BF16 { 4e-3 } else { 2e-5 };
                    assert!(
                        (found - f64::from(portable[token][row])).abs() <= allowed * sizes,
                        "{what}"
                    );
                }
                assert_eq!(
                    self.times(kernels, &inputs[token..=token]).0[0],
                    products[token],
                    "{what}: alone"
                );
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn products_are_right_and_do_not_depend_on_the_batch(
        shape in (1..55usize, 1..600usize), tokens in 1..15usize, seed: u64, extreme: bool,
        size in prop::sample::select(vec![1e-20f32, 1.0, 7e4, 1e25]),
    ) {
        let draws = &mut Draws(seed, extreme);
        for layout in [Layout::F32, Layout::F16, Layout::BF16] {
            float_matrix(layout, shape, draws).check(tokens, size, draws);
        }
        for form in forms() {
            block_matrix(form, shape, draws).check(tokens, size, draws);
        }
    }
}

#[test]
fn plain_blocks_pack_as_their_parts_do() {
    let draws = &mut Draws(3, false);
    for (form, blocks) in [forms()[0], forms()[1]]
        .into_iter()
        .flat_map(|form| (1..20).map(move |blocks| (form, blocks)))
    {
        let (layout, cols) =
            (Layout::Blocks(Blocks::new(form.0, form.1, form.2, form.3).unwrap()), blocks * BLOCK);
        let row = |_| {
            let codes: Vec<u8> = (0..cols).map(|_| draws.below(1 << form.0) as u8).collect();
            let scales: Vec<u16> = (0..blocks).map(|_| draws.below(1 << 16) as u16).collect();
            let mut stored = Vec::new();
            for (scale, codes) in scales.iter().zip(codes.chunks(BLOCK)) {
                stored.extend(scale.to_le_bytes());
                match form.0 {
                    8 => stored.extend(codes.iter().map(|code| code.wrapping_sub(128))),
                    _ => stored.extend((0..16).map(|at| codes[at] | codes[at + 16] << 4)),
                }
            }
            (codes, scales, stored)
        };
        let rows: Vec<_> = (0..TILE_ROWS).map(row).collect();
        let parts: Vec<_> = rows
            .iter()
            .map(|(codes, scales, _)| Codes { codes, scales, ..Codes::default() })
            .collect();
        let stored: Vec<_> = rows.iter().map(|row| &row.2[..]).collect();
        for kernels in Kernels::available() {
            let [mut expected, mut found] =
                [1, 2].map(|before| vec![before; layout.tile_bytes(cols)]);
            kernels.pack(layout, cols, Rows::Codes(&parts), &mut expected);
            kernels.pack(layout, cols, Rows::Plain(&stored), &mut found);
            assert!(found == expected, "{} on {blocks} blocks of {form:?}", kernels.isa());
        }
    }
}

#[test]
fn a_product_can_start_from_a_bias_and_add_to_its_output() {
    let matrix = float_matrix(Layout::F32, (16, 5), &mut Draws(1, false));
    let (x, bias) = (vec![1.0, -2.0, 0.5, 3.0, 0.25], [2.0; 16]);
    for kernels in Kernels::available() {
        let (mut encoded, mut out) = (vec![0; kernels.encoded_len(Layout::F32, 5)], [10.0; 16]);
        kernels.encode(Layout::F32, &x, &mut encoded);
        kernels.matmul(
            Tiles::new(Layout::F32, 5, &matrix.tiles),
            &encoded,
            Output::new(&mut out, 16).with_bias(Some(&bias)).adding(0.5),
        );
        let plain = &matrix.times(kernels, std::slice::from_ref(&x)).0[0];
        assert!(
            out.iter()
                .zip(plain)
                .all(|(out, plain)| (out - (10.0 + 0.5 * (plain + 2.0))).abs() < 1e-5)
        );
    }
}

#[test]
fn a_nan_among_the_inputs_is_not_rounded_away() {
    let matrix = block_matrix(forms()[0], (3, 40), &mut Draws(2, false));
    for kernels in Kernels::available() {
        let (mut x, mut out) = ([1.0; 40], [0.0; 16]);
        x[17] = f32::NAN;
        let mut encoded = vec![0; kernels.encoded_len(matrix.layout, 40)];
        kernels.encode(matrix.layout, &x, &mut encoded);
        kernels.matmul(
            Tiles::new(matrix.layout, 40, &matrix.tiles),
            &encoded,
            Output::new(&mut out, 16),
        );
        assert!(out[..3].iter().all(|product| product.is_nan()));
    }
}
