// The inner loop for float weights, of BITS bits.

// Two columns of this thread's four rows.
fn column_pair(tile: u32, pair: u32, lanes: u32) -> mat2x4<f32> {
    if BITS == 32u {
        let at = tile + 8u * pair + lanes;
        return mat2x4(bitcast<vec4<f32>>(weights[at]), bitcast<vec4<f32>>(weights[at + 4u]));
    }
    if BRAIN {
        let both = weights[tile + 4u * pair + lanes];
        return mat2x4(bitcast<vec4<f32>>(both << vec4(16u)), bitcast<vec4<f32>>(both & vec4(0xffff0000u)));
    }
    return mat2x4(halves(tile + 4u * pair, lanes), halves(tile + 4u * pair + 2u, lanes));
}

fn accumulate(tile: u32, lanes: u32, slice: u32) {
    let pairs = (p.cols + 1u) / 2u;
    for (var quad = slice; 2u * quad < pairs; quad += SLICES) {
        let a = column_pair(tile, 2u * quad, lanes);
        // Past the last column the inputs are zero.
        let b = column_pair(tile, min(2u * quad + 1u, pairs - 1u), lanes);
        for (var n = 0u; n < TOKENS; n++) {
            let x = bitcast<vec4<f32>>(encoded[inputs[n] + quad / 8u * BLOCK_VECTORS + 3u + quad % 8u]);
            totals[n] = fma(b[1], x.wwww, fma(b[0], x.zzzz, fma(a[1], x.yyyy, fma(a[0], x.xxxx, totals[n]))));
        }
    }
}
