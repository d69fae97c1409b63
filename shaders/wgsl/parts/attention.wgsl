// What the attention kernels share. A head is HEAD_QUADS vectors of four.
//
// Queries and results are ordered [batch, token, head]. The keys may be cut into parts: then each
// part gets its own result, followed by its highest score and the total of its weights.
//
// attention_extras.wgsl and attention_pages.wgsl describe the hooks for masks and for pages.
//
// Needs the part `powers`.

const HEAD_SIZE = HEAD_QUADS * 4u;

// A workgroup starts with this. It gives the position of its sequence's first token, which must be passed on as a value:
// WGSL takes whatever comes from a private variable to differ between threads, and then forbids barriers in the loops over keys.
fn enter(key_head: u32) -> u32 {
    return params.position + enter_sequence(query_index(key_head, 0u));
}

// The keys of one part that a token sees, as (first, end). It may be empty.
fn visible_keys(position: u32, token: u32, part: u32) -> vec2<u32> {
    let end = min(position + token + 1u, params.keys);
    let first = end - min(end, params.window);
    return vec2(max(first, part * params.part_size), min(end, (part + 1u) * params.part_size));
}

// The queries that share a key head are numbered by token, then by head. `key_head` counts
// through the batches too.
fn query_index(key_head: u32, sharer: u32) -> u32 {
    let token = key_head / params.key_heads * params.tokens + sharer / params.heads_per_key;
    return (token * params.key_heads + key_head % params.key_heads) * params.heads_per_key + sharer % params.heads_per_key;
}

// The keys that any of `count` sharers from `first` on sees.
fn keys_of_tile(position: u32, first: u32, count: u32, part: u32) -> vec2<u32> {
    let last = min(first + count, params.tokens * params.heads_per_key) - 1u;
    return vec2(visible_keys(position, first / params.heads_per_key, part).x, visible_keys(position, last / params.heads_per_key, part).y);
}

fn scaled_query(query: u32, quad: u32) -> vec4<f32> {
    let values = load_query(query * HEAD_SIZE + quad * 4u, 4u);
    return values * two_to_the(-query_power(query * HEAD_SIZE)) * bitcast<f32>(params.scale);
}

fn result_start(query: u32, part: u32) -> u32 {
    return (query * params.parts + part) * (HEAD_SIZE + 2u * IN_PARTS);
}

// `ending` is from `finished`. Its total is at least 1 if any key was seen, and otherwise the sum is 0 too.
fn store_weighted_mean(at: u32, sum: vec4<f32>, ending: vec3<f32>) {
    store_quad(at, 4u, sum * ending.z / max(ending.y, 1.0));
}

fn store_notes(start: u32, ending: vec3<f32>) {
    if IN_PARTS == 1u {
        store_quad(start + HEAD_SIZE, 2u, ending.xyxy);
    }
}
