// Masks, soft caps, dropout and sinks, for all kernels of attention. Each has a constant that switches it on.

// A mask that is finite lowers no score past this, so that it stays above that of a hidden key.
const LOWEST_SEEN = -1.0e38f;

// What a query needs for each of its keys.
struct Extras {
    seeds: vec2<u32>,
    mask: u32,
}

fn extras_of(query: u32) -> Extras {
    return Extras(vec2(seeds_at(seeds_address(query), 0u), seeds_at(seeds_address(query), 1u)), mask_address(query));
}

fn mask_of(extras: Extras, key: u32) -> f32 {
    return f32(mask_at(extras.mask, min(key, params.keys - 1u)));
}

fn is_masked(extras: Extras, key: u32) -> bool {
    const MINUS_INFINITY = 0xff800000u;
    return HAS_MASK == 1u && bitcast<u32>(mask_of(extras, key)) == select(0u, MINUS_INFINITY, ADDS_MASK == 1u);
}

// The share of the cap that a score reaches.
fn bent(score: f32) -> f32 {
    return safe_tanh(score / bitcast<f32>(params.cap));
}

fn adjusted(extras: Extras, key: u32, score: f32) -> f32 {
    let capped = select(score, bitcast<f32>(params.cap) * bent(score), IS_CAPPED == 1u);
    let added = capped + mask_of(extras, key);
    return select(capped, select(added, LOWEST_SEEN, added < LOWEST_SEEN), ADDS_MASK == 1u);
}

// 0 if dropout drops a weight, and otherwise 1. The seeds are random, so a short hash will do for the keys.
fn kept(extras: Extras, key: u32) -> f32 {
    let first = (key + extras.seeds.x) * DROPOUT_FACTOR0;
    let second = ((first ^ (first >> 16u)) + extras.seeds.y) * DROPOUT_FACTOR1;
    let draw = ((second ^ (second >> 15u)) * DROPOUT_FACTOR2) >> 8u;
    return select(1.0, 0.0, HAS_SEEDS == 1u && draw < params.threshold);
}

// The highest score and the total, once the sink counts in the first part, and the factor for the sums.
fn finished(query: u32, part: u32, highest: f32, total: f32) -> vec3<f32> {
    let gain = select(1.0, bitcast<f32>(params.gain), HAS_SEEDS == 1u);
    if HAS_SINKS == 0u || part > 0u {
        return vec3(highest, total, gain);
    }
    let sink = max(f32(sinks_at(sinks_address(query), 0u)), LOWEST);
    let raised = max(highest, sink);
    let decay = exp(highest - raised);
    return vec3(raised, total * decay + exp(sink - raised), gain * decay);
}
