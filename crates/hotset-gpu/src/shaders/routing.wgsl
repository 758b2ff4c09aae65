// Choosing experts, and adding up their results. Choice `c` of row `r` has the number
// `r * chosen + c`, with the best first.

var<immediate> p: Routing;

var<workgroup> scores: array<f32, EXPERTS>;
// As keys that order like the floats and have no NaN, so that each expert gets a rank of its own.
var<workgroup> merits: array<u32, EXPERTS>;
var<workgroup> group_merits: array<u32, EXPERTS>;

fn key_of(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return max(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), 1u);
}

fn value_of(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

// A workgroup takes one row.
@compute @workgroup_size(THREADS)
fn choose(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let logits = p.logits + group.x * p.stride;
    var peak = LOWEST;
    for (var at = thread; at < p.experts; at += THREADS) {
        peak = max(peak, load(logits + at));
    }
    peak = fold(thread, peak, true);
    var total = 0.0;
    for (var at = thread; at < p.experts; at += THREADS) {
        total += exp(load(logits + at) - peak);
    }
    total = fold(thread, total, false);
    for (var at = thread; at < p.experts; at += THREADS) {
        let logit = load(logits + at);
        var score = select(exp(logit - peak) / total, 1.0 / (1.0 + exp(min(-logit, 80.0))), p.sigmoid != 0u);
        scores[at] = score;
        if p.bias != NONE {
            score += constants[p.bias + at];
        }
        merits[at] = key_of(score);
    }
    workgroupBarrier();

    let size = p.experts / p.groups;
    for (var own = thread; own < p.groups; own += THREADS) {
        var best = vec2(0u);
        for (var at = own * size; at < (own + 1u) * size; at++) {
            best = vec2(max(best.x, merits[at]), max(best.y, min(best.x, merits[at])));
        }
        group_merits[own] = select(best.x, key_of(value_of(best.x) + value_of(best.y)), p.ranked_by == 2u);
    }
    workgroupBarrier();
    for (var at = thread; at < p.experts; at += THREADS) {
        let own = at / size;
        var rank = 0u;
        for (var other = 0u; other < p.groups; other++) {
            rank += u32(group_merits[other] > group_merits[own] || (group_merits[other] == group_merits[own] && other < own));
        }
        merits[at] *= u32(rank < p.kept_groups);
    }
    workgroupBarrier();

    // From here, `group_merits` holds each expert's rank.
    var chosen_total = 0.0;
    for (var at = thread; at < p.experts; at += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < p.experts; other++) {
            rank += u32(merits[other] > merits[at] || (merits[other] == merits[at] && other < at));
        }
        group_merits[at] = rank;
        chosen_total += select(0.0, scores[at], rank < p.chosen);
    }
    let divisor = select(1.0, fold(thread, chosen_total, false) + p.epsilon, p.renormalize != 0u);
    for (var at = thread; at < p.experts; at += THREADS) {
        if group_merits[at] < p.chosen {
            let choice = group.x * p.chosen + group_merits[at];
            work[p.choices + choice] = at;
            save(p.shares + choice, scores[at] / divisor * p.scale);
        }
    }
}

// A thread lists one expert's choices, after their number.
@compute @workgroup_size(THREADS)
fn list(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.experts {
        let own = p.lists + id.x * (p.rows + 1u);
        var count = 0u;
        for (var choice = 0u; choice < p.rows * p.chosen; choice++) {
            if work[p.choices + choice] == id.x {
                count++;
                work[own + count] = choice;
            }
        }
        work[own] = count;
    }
}

// A thread adds to one element (x) of one row (y) of the residual.
@compute @workgroup_size(THREADS)
fn add(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let out = p.residual + id.y * p.width + id.x;
        var sum = load(out);
        for (var choice = id.y * p.chosen; choice < (id.y + 1u) * p.chosen; choice++) {
            sum = fma(load(p.shares + choice), load(p.results + choice * p.width + id.x), sum);
        }
        save(out, sum);
    }
}
