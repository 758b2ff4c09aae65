// What every shader starts with. THREADS, SHUFFLED and `across` come from the adapter.

// Activations and tables, as words: a small integer would not survive as a denormal float.
@group(0) @binding(0) var<storage, read_write> work: array<u32>;
// A product's input. Each block of 32 columns is two vectors of 8-bit codes, one with their scale
// and the sum of each half, and eight with the values themselves.
@group(0) @binding(1) var<storage, read_write> encoded: array<vec4<u32>>;
// Norms, biases and taps.
@group(0) @binding(2) var<storage, read> constants: array<f32>;

const NONE = 0xffffffffu;
const LOWEST = -3.0e38;


fn load(at: u32) -> f32 {
    return bitcast<f32>(work[at]);
}

fn save(at: u32, value: f32) {
    work[at] = bitcast<u32>(value);
}

var<workgroup> agreed: vec2<u32>;

// The same for every thread. Some compilers allow a barrier to depend on memory only through this.
fn uniform_pair(thread: u32, own: vec2<u32>) -> vec2<u32> {
    if thread == 0u {
        agreed = own;
    }
    return workgroupUniformLoad(&agreed);
}

var<workgroup> folded: array<f32, THREADS / SHUFFLED>;

fn join(a: f32, b: f32, largest: bool) -> f32 {
    return select(a + b, max(a, b), largest);
}

// The sum, or the largest, of every thread's value. The order is fixed, whatever the subgroup size.
fn fold(thread: u32, value: f32, largest: bool) -> f32 {
    var own = value;
    for (var bit = 1u; bit < SHUFFLED; bit *= 2u) {
        own = join(own, across(vec4(own), bit).x, largest);
    }
    workgroupBarrier();
    if thread % SHUFFLED == 0u {
        folded[thread / SHUFFLED] = own;
    }
    workgroupBarrier();
    var all = folded[0];
    for (var part = 1u; part < THREADS / SHUFFLED; part++) {
        all = join(all, folded[part], largest);
    }
    return all;
}
