// Like matvec.wgsl for quantised lines, but with the left operand rounded to signed bytes, so that one instruction
// multiplies four pairs. That is as precise as `medium` asks.
//
// A workgroup rounds a chunk of its rows' activations once for all its teams, which needs no dispatch of its own.
// The members of a team take turns by pairs of runs.
//
// Parts: team, columns

// A run of activations. For each half, its bytes and the sum of the values that those stand for.
struct Rounded {
    bytes: array<vec4<u32>, 2>,
    sums: vec2<f32>,
    scale: f32,
}

// A pair within the chunk.
alias Left = u32;

const STEP = 64u;
// The bits of about 1e-35, whose inverse is finite.
const LEAST_REACH = 0x05500000u;
// A thread rounds half a run.
const ROUNDED_PAIRS = WORKGROUP_SIZE / 4u;

// These two are indexed [half of a run, within its pair][row, and pair]. The second has the scale and the sum.
var<workgroup> bytes: array<array<vec4<u32>, ROWS * CHUNK_PAIRS>, 4>;
var<workgroup> notes: array<array<vec2<f32>, ROWS * CHUNK_PAIRS>, 4>;
var<workgroup> reaches: array<u32, WORKGROUP_SIZE>;

fn round_pairs(thread: u32, place: Place, first_pair: u32, own_pair: u32) {
    let row = own_pair / CHUNK_PAIRS;
    let k = min(first_pair + own_pair % CHUNK_PAIRS, params.depth / 64u - 1u) * 64u + thread % 4u * 16u;
    let values = mat4x4(left_quad(place, row, k), left_quad(place, row, k + 4u), left_quad(place, row, k + 8u), left_quad(place, row, k + 12u));
    // By their bits a NaN is the largest magnitude. So it gets into the scale, as the bytes cannot show it.
    var largest = vec4(LEAST_REACH);
    for (var quad = 0u; quad < 4u; quad++) { // unrolled
        largest = max(largest, bitcast<vec4<u32>>(values[quad]) & vec4(0x7fffffffu));
    }
    let own_reach = max(max(largest.x, largest.y), max(largest.z, largest.w));
    workgroupBarrier();
    reaches[thread] = own_reach;
    workgroupBarrier();
    let reach = bitcast<f32>(max(own_reach, reaches[thread ^ 1u]));
    var rounded = vec4(0u);
    var sum = 0;
    for (var quad = 0u; quad < 4u; quad++) { // unrolled
        rounded[quad] = pack4x8snorm(values[quad] * (1.0 / reach));
        sum += dot4I8Packed(rounded[quad], 0x01010101u);
    }
    bytes[thread % 4u][own_pair] = rounded;
    notes[thread % 4u][own_pair] = reach / 127.0 * vec2(1.0, f32(sum));
}

fn rounded_run(pair: u32, odd: u32) -> Rounded {
    let first = notes[2u * odd][pair];
    return Rounded(array(bytes[2u * odd][pair], bytes[2u * odd + 1u][pair]), vec2(first.y, notes[2u * odd + 1u][pair].y), first.x);
}

// The instruction wants signed bytes, so codes of eight bits are each taken less 128.
fn run_product(run: Run, left: Rounded, has_eight_bits: bool, has_two_scales: bool) -> f32 {
    var totals = vec2(0);
    var scalings = run.scalings;
    for (var part = 0u; part < 2u; part++) { // unrolled
        var sum = select(totals[0], 0, has_two_scales);
        for (var quad = 0u; quad < 4u; quad++) { // unrolled
            sum += dot4I8Packed(left.bytes[part][quad], run.codes[part][quad] ^ select(0u, 0x80808080u, has_eight_bits));
        }
        totals[part] = sum;
        if has_eight_bits {
            scalings[part].y += 128.0 * scalings[part].x;
        }
    }
    let products = left.scale * vec2<f32>(totals);
    if has_two_scales {
        return dot(scalings[0], vec2(products.x, left.sums.x)) + dot(scalings[1], vec2(products.y, left.sums.y));
    }
    return dot(scalings[0], vec2(products.y, left.sums.x + left.sums.y));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if batch_of(group_index(group)) >= params.batches {
        return;
    }
    let place = place_of(group_index(group), thread);
    let rights = right_starts(place.batch, place.column);
    let all_pairs = depth_of(batch_of(group_index(group))) / 64u;
    for (var first_pair = 0u; first_pair < all_pairs; first_pair += CHUNK_PAIRS) {
        let pairs = min(all_pairs - first_pair, CHUNK_PAIRS);
        for (var first = 0u; first < (ROWS - 1u) * CHUNK_PAIRS + pairs; first += ROUNDED_PAIRS) {
            round_pairs(thread, place, first_pair, first + thread / 4u);
        }
        workgroupBarrier();
        for (var pair = team_member(thread); pair < pairs; pair += TEAM_SIZE) {
            add_dots(rights, place.column, first_pair + pair, pair);
        }
    }
    finish(thread, place);
}
