// The inner loop for block-quantized weights: codes of BITS bits about ZERO or into LEVELS, with a
// scale for each GROUP of columns. With ROUNDED it multiplies 8-bit inputs, four at a time.

const SIDES = select(1u, 2u, MINS);
// A code is one field of bits, or two, each a power of two wide.
const LOW = 1u << firstLeadingBit(BITS);

var<private> lines: array<vec4<u32>, BITS>;

// The vectors in the header of a span of `blocks`.
fn header_vectors(blocks: u32) -> u32 {
    let end = select(2u * blocks, 2u + blocks * 32u / GROUP, NESTED) * SIDES;
    return (end + 3u) / 4u * 4u;
}

// The scales (`side` is 0) or minimums (1) for a half of a block.
fn scales(header: u32, block: u32, half: u32, side: u32, lanes: u32) -> vec4<f32> {
    if !NESTED {
        return halves(header + 2u * (block * SIDES + side), lanes);
    }
    let multiples = weights[header + (2u + (32u * block + 16u * half) / GROUP) * SIDES + side][lanes];
    return halves(header + 2u * side, lanes) * vec4<f32>(unpack4xI8(multiples));
}

fn field(place: u32, width: u32, quad: u32) -> vec4<u32> {
    let bits = lines[place + quad * width / 8u] >> vec4(quad * width % 8u);
    return (bits & vec4(((1u << width) - 1u) * 0x01010101u)) << vec4(place);
}

// Four columns of each row as signed bytes, which are their levels plus ZERO.
fn codes(quad: u32) -> vec4<u32> {
    var all = field(0u, LOW, quad);
    if BITS > LOW {
        all |= field(LOW, BITS - LOW, quad);
    }
    if BITS == 8u {
        return all ^ vec4(0x80808080u);
    }
    if !TABLE {
        return all;
    }
    var levels = vec4(0u);
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let code = (all >> vec4(shift)) & vec4(15u);
        let odd = (code & vec4(4u)) != vec4(0u);
        let word = select(select(LEVELS.xxxx, LEVELS.yyyy, odd), select(LEVELS.zzzz, LEVELS.wwww, odd), code >= vec4(8u));
        levels |= ((word >> (code % 4u * 8u)) & vec4(255u)) << vec4(shift);
    }
    return levels;
}

fn accumulate(tile: u32, lanes: u32, slice: u32) {
    let blocks = (p.cols + 31u) / 32u;
    for (var block = slice; block < blocks; block += SLICES) {
        let header = tile + block / 8u * (header_vectors(8u) + 32u * BITS);
        let first = header + header_vectors(min(8u, blocks - block / 8u * 8u)) + block % 8u * 4u * BITS;
        for (var line = 0u; line < BITS; line++) {
            lines[line] = weights[first + 4u * line + lanes];
        }
        for (var half = 0u; half < 2u; half++) {
            let quads = array(codes(4u * half), codes(4u * half + 1u), codes(4u * half + 2u), codes(4u * half + 3u));
            let scale = scales(header, block % 8u, half, 0u, lanes);
            var minimum = vec4(0.0);
            if MINS {
                minimum = scales(header, block % 8u, half, 1u, lanes);
            }
            for (var n = 0u; n < TOKENS; n++) {
                let input = inputs[n] + block * BLOCK_VECTORS;
                var products = vec4(0.0);
                var sum = 0.0;
                if ROUNDED {
                    let x = encoded[input + half];
                    let about = encoded[input + 2u];
                    var sums = vec4(-ZERO * bitcast<i32>(about[half]));
                    for (var quad = 0u; quad < 4u; quad++) {
                        let w = quads[quad];
                        let own = x[quad];
                        sums += vec4(dot4I8Packed(w.x, own), dot4I8Packed(w.y, own), dot4I8Packed(w.z, own), dot4I8Packed(w.w, own));
                    }
                    products = vec4<f32>(sums) * bitcast<f32>(about.z);
                    sum = f32(bitcast<i32>(about[half])) * bitcast<f32>(about.z);
                } else {
                    for (var quad = 0u; quad < 4u; quad++) {
                        let x = bitcast<vec4<f32>>(encoded[input + 3u + 4u * half + quad]);
                        for (var column = 0u; column < 4u; column++) {
                            let levels = bitcast<vec4<i32>>(quads[quad] << vec4(24u - 8u * column)) >> vec4(24u);
                            products = fma(vec4<f32>(levels - ZERO), vec4(x[column]), products);
                            sum += x[column];
                        }
                    }
                }
                totals[n] = fma(products, scale, totals[n]);
                if MINS {
                    totals[n] = fma(minimum, vec4(sum), totals[n]);
                }
            }
        }
    }
}
