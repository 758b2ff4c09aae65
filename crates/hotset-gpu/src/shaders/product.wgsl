// Tiles times encoded rows. The tiles are the CPU's: a line of 64 bytes has a word for each of 16
// rows. A workgroup takes one tile (x) and TOKENS tokens (y) of one head or expert (z). A thread
// takes four of its rows and a slice of the columns.

@group(1) @binding(0) var<storage, read> weights: array<vec4<u32>>;
var<immediate> p: Product;

const SLICES = THREADS / 4u;
const PARTS = THREADS / max(SHUFFLED, 4u);

var<private> inputs: array<u32, TOKENS>;
var<private> totals: array<vec4<f32>, TOKENS>;
var<workgroup> partial: array<vec4<f32>, TOKENS * PARTS * 4u>;

// This thread's four of the sixteen 16-bit floats at `at`.
fn halves(at: u32, lanes: u32) -> vec4<f32> {
    let eight = weights[at + lanes / 2u];
    let four = select(eight.xy, eight.zw, lanes % 2u == 1u);
    if BRAIN {
        return bitcast<vec4<f32>>((four.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    return vec4(unpack2x16float(four.x), unpack2x16float(four.y));
}

// The number, among all the tokens or choices, of this head's or expert's `token`th.
fn token_at(group: vec3<u32>, token: u32) -> u32 {
    switch p.mode {
        case 1u: {
            return group.z;
        }
        case 2u: {
            return work[p.lists + group.z * (p.tokens + 1u) + 1u + token];
        }
        default: {
            return token;
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    // In mode 1, z is a choice of an expert. In mode 2 it is an expert, with a list of its choices.
    var matrix = group.z;
    var count = p.tokens;
    if p.mode != 0u {
        var own = vec2(group.z, 1u);
        if p.mode == 1u {
            own.x = work[p.lists + group.z];
        } else {
            own.y = work[p.lists + group.z * (p.tokens + 1u)];
        }
        if p.slots != NONE {
            own.x = work[p.slots + own.x];
        }
        let agreed_on = uniform_pair(thread, own);
        matrix = agreed_on.x;
        count = agreed_on.y;
    }
    let tile = p.first_tile + group.x;
    // A tile that starts in another buffer wraps around, or lies past this one's share.
    let line = p.line + matrix * p.matrix_lines + tile * p.tile_lines;
    let first = group.y * TOKENS;
    if matrix == NONE || line >= p.buffer_lines || first >= count {
        return;
    }

    let part = select(0u, group.z, p.mode == 0u);
    for (var n = 0u; n < TOKENS; n++) {
        let row = token_at(group, min(first + n, count - 1u)) / p.shared_by * p.parts + part;
        inputs[n] = row * ((p.cols + 31u) / 32u) * BLOCK_VECTORS;
        totals[n] = vec4(0.0);
    }
    accumulate(4u * line, thread % 4u, thread / 4u);

    for (var n = 0u; n < TOKENS; n++) {
        var total = totals[n];
        for (var bit = 4u; bit < SHUFFLED; bit *= 2u) {
            total += across(total, bit);
        }
        if thread % (THREADS / PARTS) < 4u {
            partial[(n * PARTS + thread / (THREADS / PARTS)) * 4u + thread % 4u] = total;
        }
    }
    workgroupBarrier();
    for (var at = thread; at < 16u * min(TOKENS, count - first); at += THREADS) {
        let n = at / 16u;
        let row = 16u * tile + at % 16u;
        if row < p.rows {
            var total = 0.0;
            if p.bias != NONE {
                total = constants[p.bias + row];
            }
            for (var each = 0u; each < PARTS; each++) {
                total += partial[(n * PARTS + each) * 4u + at % 16u / 4u][at % 4u];
            }
            let out = p.out + token_at(group, first + n) * p.out_stride + part * p.out_part_stride + row;
            if p.adds != 0u {
                total = fma(total, p.scale, load(out));
            }
            save(out, total);
        }
    }
}
