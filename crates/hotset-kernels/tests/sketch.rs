//! Sketches of every instruction set, against f64 arithmetic on the rows that they were made from.

use hotset_kernels::{Column, Kernels, Output, Sketch, TILE_ROWS};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

const ROWS: usize = 2 * Sketch::ROWS;

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

fn length(x: &[f32]) -> f64 {
    dot(x, x).sqrt()
}

/// The tiles of `rows`, which end with their side columns, and the length that each row lost.
fn sketch(kernels: Kernels, shape: Sketch, rows: &[Vec<f32>]) -> (Vec<u8>, Vec<f32>) {
    let (mut tiles, mut errors) = (vec![0xff; shape.bytes(ROWS)], Vec::new());
    for (index, rows) in rows.chunks(TILE_ROWS).enumerate() {
        let column = |col: usize| -> Column { std::array::from_fn(|lane| rows[lane][col]) };
        let mut columns: Vec<_> = (0..shape.cols + shape.sides).map(column).collect();
        let (columns, sides) = columns.split_at_mut(shape.cols);
        let pair = tiles.chunks_mut(shape.bytes(Sketch::ROWS)).nth(index / 2).unwrap();
        errors.extend(kernels.sketch_rows(shape, columns, (pair, index % 2)));
        kernels.sketch_sides(sides, (pair, index % 2));
        assert!(sides.as_flattened().iter().all(|lost| *lost == 0.0));
        for (row, found) in rows.iter().zip(kernels.row_lengths(columns)) {
            assert!(
                (f64::from(found) - length(&row[..shape.cols])).abs() <= 1e-5 * f64::from(found)
            );
        }
    }
    (tiles, errors)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn products_lie_within_the_error_that_was_reported(
        cols in 1..300usize, sides in 1..6usize, one_group: bool, tokens in 1..15usize, extreme: bool,
        pool in vec(-1.0..1.0f32, 997), size in prop::sample::select(vec![0.0f32, 1e-7, 1.0, 1e4]),
    ) {
        let shape = Sketch { cols, sides, one_group };
        let draw = |index: usize, at: usize| pool[(index * 101 + at * (index % 7 + 1)) % 997];
        let value = |index, at| if extreme { (draw(index, at) + 0.8).signum() } else { draw(index, at) };
        // Side columns that f16 holds exactly.
        let entry = |index, at| if at < cols { size * value(index, at) } else { (8.0 * draw(index, at)).round() };
        let rows: Vec<Vec<f32>> = (0..ROWS).map(|index| (0..cols + sides).map(|at| entry(index, at)).collect()).collect();
        for kernels in Kernels::available() {
            let (tiles, errors) = sketch(kernels, shape, &rows);
            for (row, error) in rows.iter().zip(&errors).filter(|_| size >= 1.0) {
                assert!(f64::from(*error) <= 0.2 * length(&row[..cols]), "{}", kernels.isa());
            }
            let inputs: Vec<Vec<f32>> = (0..tokens).map(|token| (0..cols + sides).map(|at| 3.0 * value(500 + token, at)).collect()).collect();
            let (mut encoded, mut losses) = (vec![0; tokens * shape.encoded_len()], Vec::new());
            for (x, out) in inputs.iter().zip(encoded.chunks_mut(shape.encoded_len())) {
                let mut lost = x[..cols].to_vec();
                kernels.encode_for_sketch(shape, &x[cols..], &mut lost, out);
                assert!(lost.iter().all(|lost| lost.abs() <= 3.0 / 253.0));
                losses.push(length(&lost));
            }
            let (mut products, mut peaks) = (vec![f32::NAN; tokens * ROWS], vec![f32::MIN; tokens]);
            kernels.multiply_sketch(shape, (&tiles, 0), &encoded, Output::new(&mut products, ROWS), &mut peaks);
            for (token, (x, products)) in inputs.iter().zip(products.chunks(ROWS)).enumerate() {
                assert_eq!(peaks[token], products.iter().copied().fold(f32::MIN, f32::max));
                for ((row, &error), &found) in rows.iter().zip(&errors).zip(products) {
                    let (error, rounding) = (f64::from(error), 1e-5 * length(row) * length(x));
                    let allowed = error * length(&x[..cols]) + (length(&row[..cols]) + error) * losses[token];
                    assert!((f64::from(found) - dot(row, x)).abs() <= allowed + rounding, "{}", kernels.isa());
                }
            }

            // One input for each column gives the rounded rows back, and so their true error.
            let mut squares = [0.0; ROWS];
            for col in 0..cols {
                let (mut unit, out) = (vec![0.0; cols], &mut encoded[..shape.encoded_len()]);
                unit[col] = 1.0;
                kernels.encode_for_sketch(shape, &vec![0.0; sides], &mut unit, out);
                kernels.multiply_sketch(shape, (&tiles, 0), out, Output::new(&mut products, ROWS), &mut peaks);
                (0..ROWS).for_each(|row| squares[row] += f64::from(products[row] - rows[row][col]).powi(2));
            }
            for ((squares, error), row) in squares.iter().zip(errors).zip(&rows) {
                assert!((squares.sqrt() - f64::from(error)).abs() <= 1e-4 * length(&row[..cols]), "{}", kernels.isa());
            }
        }
    }
}
