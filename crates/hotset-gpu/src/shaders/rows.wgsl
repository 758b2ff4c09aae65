// Everything that is done to a row between two products: activation, norm and rounding.
// A thread takes a block of 32 columns; y is the part of the row, such as a head, and z the row.

var<immediate> p: Rows;

fn activate(x: f32) -> f32 {
    switch p.activation {
        case 0u: {
            return x / (1.0 + exp(min(-x, 80.0)));
        }
        case 1u: {
            // The error function as in Abramowitz and Stegun, 7.1.26.
            let t = 1.0 / (1.0 + 0.23164189 * abs(x));
            let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
            let tail = 0.5 * series * exp(-0.5 * x * x);
            return x * select(1.0 - tail, tail, x < 0.0);
        }
        case 2u: {
            return x / (1.0 + exp(min(-1.5957692 * (x + 0.044715 * x * x * x), 80.0)));
        }
        case 3u: {
            return select(x, 0.0, x < 0.0);
        }
        default: {
            return x;
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var row = group.z;
    if p.gather != NONE {
        row = work[p.gather + row];
    }
    let source = p.source + row * p.stride + group.y * p.part_stride;

    var mean = 0.0;
    var factor = 1.0;
    if p.norm != NONE {
        if p.centred != 0u {
            for (var at = thread; at < p.len; at += THREADS) {
                mean += load(source + at);
            }
            mean = fold(thread, mean, false) / f32(p.len);
        }
        var squares = 0.0;
        for (var at = thread; at < p.len; at += THREADS) {
            let x = load(source + at) - mean;
            squares = fma(x, x, squares);
        }
        factor = 1.0 / sqrt(fold(thread, squares, false) / f32(p.len) + p.epsilon);
    }

    let block = group.x * THREADS + thread;
    let blocks = (p.len + 31u) / 32u;
    if block >= blocks {
        return;
    }
    var values: array<vec4<f32>, 8>;
    var peak = 0.0;
    for (var column = 0u; column < 32u; column++) {
        let at = block * 32u + column;
        var x = 0.0;
        if at < p.len {
            x = activate(load(source + at));
            if p.partner != NONE {
                x *= load(source + p.partner + at);
            }
            if p.norm != NONE {
                x = (x - mean) * factor * constants[p.norm + at];
            }
            if p.norm_bias != NONE {
                x += constants[p.norm_bias + at];
            }
            x *= p.scale;
            if p.out != NONE {
                let out = p.out + group.z * p.out_stride + group.y * p.out_part_stride + at;
                save(out, select(x, x + load(out), p.adds != 0u));
            }
        }
        values[column / 4u][column % 4u] = x;
        // As bits, so that a NaN is the peak and spoils the product.
        peak = bitcast<f32>(max(bitcast<u32>(peak), bitcast<u32>(x) & 0x7fffffffu));
    }
    if p.out != NONE {
        return;
    }

    let out = ((group.z * p.parts + group.y) * blocks + block) * BLOCK_VECTORS;
    let inverse = select(0.0, 127.0 / peak, peak > 1e-35);
    var sums = vec2(0);
    for (var half = 0u; half < 2u; half++) {
        var codes = vec4(0u);
        for (var quad = 0u; quad < 4u; quad++) {
            let rounded = vec4<i32>(round(values[4u * half + quad] * inverse));
            codes[quad] = pack4xI8(rounded);
            sums[half] += dot(rounded, vec4(1));
            encoded[out + 3u + 4u * half + quad] = bitcast<vec4<u32>>(values[4u * half + quad]);
        }
        encoded[out + half] = codes;
    }
    encoded[out + 2u] = vec4(bitcast<vec2<u32>>(sums), bitcast<u32>(peak / 127.0), 0u);
}
