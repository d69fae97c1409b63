// A matrix product on the matrix units of a GPU, in fragments of SIDE x SIDE. They multiply `Factor`s,
// which are f16 or f32, and add up in f32.
//
// A workgroup owns a square of TILE x TILE results, and each of four subgroups a quarter of that. The
// workgroup has four times the widest subgroup, so with narrower ones some repeat the work of others.
//
// f16 has too little range for some data. So the threads note the largest magnitude of each line as
// they fetch, and if any is out of range the workgroup starts over, with each line scaled by a power
// of two.

// A subgroup owns 4 x 4 fragments.
const QUARTER = 4u * SIDE;
const TILE = 2u * QUARTER;
const TILE_DEPTH = 2u * SIDE;
// The padding spreads the rows of a fragment over the banks, and keeps them aligned to 16 bytes.
const PITCH = TILE_DEPTH + 8u;
const DEPTH_QUADS = TILE_DEPTH / 4u;

// The left operand's lines and then the right one's, each along the depth.
var<workgroup> factors: array<Factor, 2u * TILE * PITCH>;
var<workgroup> results: array<f32, 4u * SIDE * SIDE>;
var<workgroup> largest: array<atomic<u32>, 2u * TILE>;
var<workgroup> scales: array<f32, 2u * TILE>;
var<workgroup> strays: atomic<u32>;
var<workgroup> starts_over: u32;

// Returns the largest magnitude of each of the four lines, as bits.
fn keep(block: mat4x4<f32>, first_line: u32, first_step: u32) -> vec4<u32> {
    var most = vec4(0u);
    for (var k = 0u; k < 4u; k++) { // unrolled
        most = max(most, bitcast<vec4<u32>>(block[k]) & vec4(0x7fffffffu));
        for (var line = 0u; line < 4u; line++) { // unrolled
            factors[(first_line + line) * PITCH + first_step + k] = Factor(block[k][line] * scales[first_line + line]);
        }
    }
    return most;
}

// Sets the scales, and says whether any line needs one. Between 2^-8 and 2^15 the subnormals of f16
// cost a line nothing that matters.
fn rescale(thread: u32) -> bool {
    for (var line = thread; line < 2u * TILE; line += WORKGROUP_SIZE) {
        let exponent = atomicLoad(&largest[line]) >> 23u;
        if exponent != 0u && (exponent < 119u || exponent > 141u) {
            scales[line] = bitcast<f32>(clamp(268u - exponent, 1u, 253u) << 23u);
            atomicStore(&strays, 1u);
        }
    }
    workgroupBarrier();
    if thread == 0u {
        starts_over = atomicLoad(&strays);
    }
    return workgroupUniformLoad(&starts_over) == 1u;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let row_tiles = ceil_div(params.lhs_lines, TILE);
    let column_tiles = ceil_div(params.rhs_lines, TILE);
    let tile = group_index(group);
    let corner = vec2(tile % row_tiles, tile / row_tiles % column_tiles) * TILE;
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }
    let lhs = lhs_address(batch);
    let rhs = rhs_address(batch);
    let quarter = subgroup % 4u;
    for (var line = thread; line < 2u * TILE; line += WORKGROUP_SIZE) {
        atomicStore(&largest[line], 0u);
        scales[line] = 1.0;
    }
    atomicStore(&strays, 0u);
    workgroupBarrier();

    var sums: array<Sums, 16>;
    for (var attempt = 0u; attempt < 2u; attempt++) {
        for (var at = 0u; at < 16u; at++) { // unrolled
            sums[at] = Sums();
        }
        // A thread always fetches the same lines: FETCHES blocks of each operand.
        var most = array<vec4<u32>, 2u * FETCHES>();
        for (var tile_k = 0u; tile_k < params.depth; tile_k += TILE_DEPTH) {
            for (var fetch = 0u; fetch < FETCHES; fetch++) { // unrolled
                let line = (thread + fetch * WORKGROUP_SIZE) / DEPTH_QUADS * 4u;
                let k = thread % DEPTH_QUADS * 4u;
                var left = mat4x4<f32>();
                var right = mat4x4<f32>();
                if line < TILE {
                    if tile_k + k < params.depth {
                        left = lhs_block(lhs, corner.x + line, tile_k + k);
                        right = rhs_block(rhs, corner.y + line, tile_k + k);
                    }
                    most[fetch] = max(most[fetch], keep(left, line, k));
                    most[FETCHES + fetch] = max(most[FETCHES + fetch], keep(right, TILE + line, k));
                }
            }
            workgroupBarrier();
            for (var k = 0u; k < TILE_DEPTH; k += SIDE) {
                var right: array<Right, 4>;
                for (var across = 0u; across < 4u; across++) { // unrolled
                    right[across] = coopLoad<Right>(&factors[(TILE + quarter % 2u * QUARTER + across * SIDE) * PITCH + k], PITCH);
                }
                for (var down = 0u; down < 4u; down++) { // unrolled
                    let left = coopLoadT<Left>(&factors[(quarter / 2u * QUARTER + down * SIDE) * PITCH + k], PITCH);
                    for (var across = 0u; across < 4u; across++) { // unrolled
                        sums[down * 4u + across] = coopMultiplyAdd(left, right[across], sums[down * 4u + across]);
                    }
                }
            }
            workgroupBarrier();
        }
        if attempt == 1u || IS_HALF == 0u {
            break;
        }
        for (var fetch = 0u; fetch < FETCHES; fetch++) { // unrolled
            let first = (thread + fetch * WORKGROUP_SIZE) / DEPTH_QUADS * 4u;
            for (var line = 0u; line < select(0u, 4u, first < TILE); line++) {
                atomicMax(&largest[first + line], most[fetch][line]);
                atomicMax(&largest[TILE + first + line], most[FETCHES + fetch][line]);
            }
        }
        workgroupBarrier();
        if !rescale(thread) {
            break;
        }
    }

    for (var at = 0u; at < 16u; at++) {
        for (var which = 0u; which < 16u; which++) { // unrolled
            if at == which {
                coopStoreT(sums[which], &results[quarter * SIDE * SIDE], SIDE);
            }
        }
        workgroupBarrier();
        for (var element = thread; element < 4u * SIDE * SIDE; element += WORKGROUP_SIZE) {
            let owner = element / (SIDE * SIDE);
            let within = vec2(owner / 2u, owner % 2u) * QUARTER + vec2(at / 4u, at % 4u) * SIDE + vec2(element / SIDE, element) % SIDE;
            let place = corner + within;
            if place.x < params.lhs_lines && place.y < params.rhs_lines {
                // In two even steps, since neither the scales' product nor either alone need be in range.
                let power = 254 - i32((bitcast<u32>(scales[within.x]) >> 23u) + (bitcast<u32>(scales[TILE + within.y]) >> 23u));
                let sum = ldexp(ldexp(results[element], power / 2), power - power / 2);
                store((batch * params.lhs_lines + place.x) * params.rhs_lines + place.y, sum);
            }
        }
        workgroupBarrier();
    }
}
