// The gated short convolution. A page has each position's input. A thread takes one channel (x) of
// one row (y), whose three projections stand where queries, keys and values would.

fn input_at(row: u32, position: u32, channel: u32) -> u32 {
    return page_of(row, position) + position % PAGE * p.out_stride + channel;
}

@compute @workgroup_size(THREADS)
fn append(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.out_stride {
        let at = id.y * p.stride + id.x;
        cache[input_at(id.y, position_of(id.y), id.x)] = bitcast<u32>(load(p.queries + at) * load(p.values + at));
    }
}

@compute @workgroup_size(THREADS)
fn attend(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.out_stride {
        let position = position_of(id.y);
        var sum = 0.0;
        for (var back = 0u; back < min(p.reach, position + 1u); back++) {
            let tap = constants[p.taps + (id.x + 1u) * p.reach - 1u - back];
            sum = fma(tap, bitcast<f32>(cache[input_at(id.y, position - back, id.x)]), sum);
        }
        save(p.out + id.y * p.out_stride + id.x, sum * load(p.keys + id.y * p.stride + id.x));
    }
}
