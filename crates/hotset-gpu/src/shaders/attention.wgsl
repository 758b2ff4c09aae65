// Attention over a 16-bit cache. For each head a page has a first key in f32, each position's two
// scales, the keys by pair of elements, and the values by position. As on the CPU, a key is stored
// less the sequence's first. A workgroup takes one head (x) of one row (y).

const PAIRS = (HEAD_DIM + 1u) / 2u;
const SCALES = 2u * PAIRS;
const KEYS = SCALES + 2u * PAGE;
const VALUES = KEYS + PAIRS * PAGE;
const_assert HEAD_WORDS == VALUES + PAIRS * PAGE;

var<workgroup> first_pairs: array<vec2<f32>, PAIRS>;
var<workgroup> second_pairs: array<vec2<f32>, PAIRS>;
var<workgroup> shares: array<f32, THREADS>;

fn pair_at(start: u32, pair: u32) -> vec2<f32> {
    return vec2(load(start + 2u * pair), select(0.0, load(start + 2u * pair + 1u), 2u * pair + 1u < HEAD_DIM));
}

fn rotated(start: u32, row: u32, pair: u32) -> vec2<f32> {
    let x = pair_at(start, pair);
    if 2u * pair >= p.turned {
        return x;
    }
    let turn = p.turns + row * p.turns_stride + 2u * pair;
    return fma(x, vec2(load(turn)), vec2(-x.y, x.x) * load(turn + 1u));
}

// A power of two that brings `peak` within the range of f16.
fn scale_for(peak: f32) -> f32 {
    return bitcast<f32>(max(bitcast<u32>(peak) & 0x7f800000u, 0x20000000u)) / 4096.0;
}

@compute @workgroup_size(THREADS)
fn append(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let position = position_of(row);
    let first_row = work[p.table + 3u * row + 2u];
    let first_page = page_of(row, 0u) + group.x * HEAD_WORDS;
    let own = group.x * HEAD_DIM;
    var peaks = vec2(0.0);
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        var first: vec2<f32>;
        if first_row == NONE {
            first = bitcast<vec2<f32>>(vec2(cache[first_page + 2u * pair], cache[first_page + 2u * pair + 1u]));
        } else {
            first = rotated(p.keys + first_row * p.stride + own, first_row, pair);
        }
        if position == 0u {
            cache[first_page + 2u * pair] = bitcast<u32>(first.x);
            cache[first_page + 2u * pair + 1u] = bitcast<u32>(first.y);
        }
        let key = rotated(p.keys + row * p.stride + own, row, pair) - first;
        let value = pair_at(p.values + row * p.stride + own, pair);
        first_pairs[pair] = key;
        second_pairs[pair] = value;
        peaks = max(peaks, max(abs(vec2(key.x, value.x)), abs(vec2(key.y, value.y))));
    }
    let key_scale = scale_for(fold(thread, peaks.x, true));
    let value_scale = scale_for(fold(thread, peaks.y, true));

    let page = page_of(row, position) + group.x * HEAD_WORDS;
    let slot = position % PAGE;
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        cache[page + KEYS + pair * PAGE + slot] = pack2x16float(first_pairs[pair] / key_scale);
        cache[page + VALUES + slot * PAIRS + pair] = pack2x16float(second_pairs[pair] / value_scale);
    }
    if thread == 0u {
        cache[page + SCALES + slot] = bitcast<u32>(key_scale);
        cache[page + SCALES + PAGE + slot] = bitcast<u32>(value_scale);
    }
}

// A thread scores one position of a run, and then sums some elements of the run's values.
@compute @workgroup_size(THREADS)
fn attend(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let own = group.x * HEAD_DIM;
    for (var pair = thread; pair < PAIRS; pair += THREADS) {
        first_pairs[pair] = rotated(p.queries + row * p.stride + own, row, pair) * p.scale;
        second_pairs[pair] = vec2(0.0);
    }
    // This is also the barrier before the query is read.
    let end = uniform_pair(thread, vec2(position_of(row))).x + 1u;
    let start = end - min(end, p.reach);
    var largest = LOWEST;
    var total = 0.0;
    for (var run = start / THREADS * THREADS; run < end; run += THREADS) {
        let page = page_of(row, run) + group.x / p.group * HEAD_WORDS;
        let slot = run % PAGE + thread;
        let is_seen = run + thread >= start && run + thread < end;
        var score = LOWEST;
        if is_seen {
            var sums = vec2(0.0);
            for (var pair = 0u; pair < PAIRS; pair++) {
                sums = fma(first_pairs[pair], unpack2x16float(cache[page + KEYS + pair * PAGE + slot]), sums);
            }
            score = (sums.x + sums.y) * bitcast<f32>(cache[page + SCALES + slot]);
        }
        let peak = max(largest, fold(thread, score, true));
        let fading = exp(max(largest - peak, -100.0));
        var weight = 0.0;
        if is_seen {
            weight = exp(score - peak);
            shares[thread] = weight * bitcast<f32>(cache[page + SCALES + PAGE + slot]);
        }
        total = fma(total, fading, fold(thread, weight, false));
        largest = peak;
        for (var pair = thread; pair < PAIRS; pair += THREADS) {
            var sum = second_pairs[pair] * fading;
            for (var at = max(start, run) - run; at < min(end - run, THREADS); at++) {
                sum = fma(vec2(shares[at]), unpack2x16float(cache[page + VALUES + (run % PAGE + at) * PAIRS + pair]), sum);
            }
            second_pairs[pair] = sum;
        }
    }

    workgroupBarrier();
    for (var at = thread; at < HEAD_DIM; at += THREADS) {
        save(p.out + row * p.out_stride + own + at, second_pairs[at / 2u][at % 2u] / total);
    }
}
