// What the kernels for the gradient of attention share. They run four times, and store no score:
//
// PASS 0 gives each query its highest score, and the total of its weights.
// PASS 1, 2 and 3 give the gradients of the queries, keys and values. Together they would not fit in registers.
//
// A query's row is [query | gradient of its result], and a key's is [key | value]. So the passes are alike: a workgroup
// *owns* some rows of one kind, and walks over the *others* in tiles. The products of the first halves are the scores, and
// those of the second are *pulls*. Each other row then adds a *share* of one of its halves to each own one.
//
// A query has four notes: its highest score, the inverse of its total, the mean of its pulls, and the scale of its scores.

const HEAD_SIZE = HEAD_QUADS * 4u;
const OWNS_KEYS = PASS >= 2u;

struct Query {
    notes: vec4<f32>,
    // The first key that it sees, and how many.
    seen: vec2<u32>,
    extras: Extras,
}

fn row_count(is_key: bool) -> u32 {
    return select(params.queries, params.keys, is_key);
}

// Where a row starts. There may be rows of zeros after the last.
fn row_start(is_key: bool, head: u32, row: u32) -> u32 {
    let first = head * select(params.query_rows, params.key_rows, is_key);
    return select(params.queries_start, params.keys_start, is_key) + (first + row) * 2u * HEAD_SIZE;
}

// The queries that share a key head are numbered by head, then by token. One past the last sees nothing.
fn query_of(head: u32, query: u32) -> Query {
    let index = head * params.queries + min(query, params.queries - 1u);
    let end = min(params.position + query % params.tokens + 1u, params.keys);
    let count = select(0u, min(end, params.window), query < params.queries);
    return Query(load_notes(params.notes_start + index * 4u), vec2(end - count, count), extras_of(index));
}

// Whether a tile of queries surely sees none of a tile of keys. The pairs are for the own rows and for the others.
fn are_apart(firsts: vec2<u32>, counts: vec2<u32>) -> bool {
    let first = select(firsts, firsts.yx, OWNS_KEYS);
    let count = select(counts, counts.yx, OWNS_KEYS);
    let token = first.x % params.tokens;
    let earliest = select(0u, token, token + count.x <= params.tokens);
    let is_past = first.y + count.y + params.window <= min(params.position + earliest + 1u, params.keys);
    return is_past || first.y >= params.position + token + count.x;
}

// It is LOWEST for a key that is hidden.
fn score_of(query: Query, key: u32, product: f32) -> f32 {
    let is_seen = key - query.seen.x < query.seen.y && !is_masked(query.extras, key);
    return select(LOWEST, adjusted(query.extras, key, product * query.notes.w), is_seen);
}

// Adds a score, or the total of several, to a highest score and a total.
fn counted(running: vec2<f32>, added: vec2<f32>) -> vec2<f32> {
    let highest = max(running.x, added.x);
    return vec2(highest, running.y * exp(running.x - highest) + select(added.y * exp(added.x - highest), 0.0, added.x == LOWEST));
}

// For the values it is the weight, and otherwise the gradient of the score. Neither has the gain of dropout yet.
fn share_of(query: Query, key: u32, product: f32, pull: f32) -> f32 {
    let score = score_of(query, key, product);
    // Another pass may round a huge score to a little more.
    let weight = exp(select(score - query.notes.x, 0.0, score > query.notes.x)) * query.notes.y;
    let reach = select(0.0, bent(product * query.notes.w), IS_CAPPED == 1u);
    let of_score = weight * (kept(query.extras, key) * pull - query.notes.z) * (1.0 - reach * reach);
    return select(select(of_score, weight * kept(query.extras, key), PASS == 3u), 0.0, score == LOWEST);
}
