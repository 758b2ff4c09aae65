// Reduces logits to what greedy decoding and scoring need. A thread takes one panel (x) of one
// output (y), whose request is its number of tokens and then the token to look up.

var<immediate> p: Summary;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let panels = (p.vocab + p.panel - 1u) / p.panel;
    if id.x >= panels {
        return;
    }
    let logits = p.logits + id.y * p.vocab;
    let end = min((id.x + 1u) * p.panel, work[p.requests + 2u * id.y]);
    var peak = LOWEST;
    var best = NONE;
    var spoiled = false;
    for (var token = id.x * p.panel; token < end; token++) {
        spoiled = spoiled || (work[logits + token] & 0x7f800000u) == 0x7f800000u;
        if load(logits + token) > peak {
            peak = load(logits + token);
            best = token;
        }
    }
    var sum = 0.0;
    for (var token = id.x * p.panel; token < end; token++) {
        sum += exp(load(logits + token) - peak);
    }
    let out = p.out + 4u * (id.y * panels + id.x);
    work[out] = select(bitcast<u32>(peak), 0x7fc00000u, spoiled);
    save(out + 1u, sum);
    work[out + 2u] = best;
    work[out + 3u] = work[logits + work[p.requests + 2u * id.y + 1u]];
}
