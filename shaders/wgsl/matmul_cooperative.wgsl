// A matrix product on the matrix units of a GPU, in fragments of SIDE x SIDE. They multiply `Factor`s,
// which are f16 or f32, and add up in f32.
//
// A workgroup owns a tile of results, and each of DOWN x ACROSS subgroups owns ROW_FRAGMENTS x COLUMN_FRAGMENTS
// fragments of it. It is sized for the widest subgroups, so with narrower ones some repeat the work of others.
// A thread fetches its part of the next factors while it works on these; see parts/units.wgsl.
//
// The left operand is in range already. If IS_SCALED, each line on the right is scaled as it is fetched.
//
// Parts: powers, results

const SUBGROUPS = DOWN * ACROSS;
// In quads. The padding spreads the rows of a fragment over the banks, and keeps them aligned to 16 bytes.
const PITCH = TILE_DEPTH / 4u + 2u;
const STAGE = (lhs_TILE + rhs_TILE) * PITCH;
const FRAGMENT = SIDE * SIDE;

// For each stage, the left operand's lines and then the right one's. With two, one is filled while the other is read.
// parts/cells_quads.wgsl declares the array, and a quad is CELLS of its elements.
const tiles_QUADS = STAGES * STAGE;
// A fragment of results for each subgroup. Before that, the largest magnitudes that the threads have seen.
var<workgroup> scratch: array<f32, max(SUBGROUPS * FRAGMENT, rhs_TILE * rhs_LINE_UNITS)>;
var<workgroup> powers: array<i32, rhs_TILE>;
// A flag, four times over; see parts/cells_quads.wgsl.
var<workgroup> starts_over: vec4<u32>;

// Sets the power of each line by what was seen of it, and says whether any has changed.
fn revise_powers(thread: u32) -> bool {
    for (var own = 0u; own < rhs_FETCHES; own++) { // unrolled
        let place = rhs_place(thread, own);
        for (var line = 0u; line < rhs_UNIT_LINES; line++) { // unrolled
            scratch[(place.x + line) * rhs_LINE_UNITS + place.y / rhs_UNIT_STEPS] = rhs_largest[own][line];
        }
    }
    workgroupBarrier();
    for (var line = thread; line < rhs_TILE; line += WORKGROUP_SIZE) {
        var largest = 0.0;
        for (var unit = 0u; unit < rhs_LINE_UNITS; unit++) {
            largest = max(largest, scratch[line * rhs_LINE_UNITS + unit]);
        }
        powers[line] = power_after_trying(largest);
        if powers[line] != USUAL_POWER {
            starts_over = vec4(1u);
        }
    }
    return workgroupUniformLoad(&starts_over).x == 1u;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let row_tiles = ceil_div(params.lhs_lines, lhs_TILE);
    let column_tiles = ceil_div(params.rhs_lines, rhs_TILE);
    let tile = group_index(group);
    let corner = vec2(tile % row_tiles * lhs_TILE, tile / row_tiles % column_tiles * rhs_TILE);
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }
    let depth = depth_of(batch);
    let lhs = lhs_address(batch);
    let rhs = rhs_address(batch);
    let own = first_of_subgroup(subgroup % SUBGROUPS);
    for (var line = thread; line < rhs_TILE; line += WORKGROUP_SIZE) {
        powers[line] = USUAL_POWER * i32(IS_SCALED);
    }
    if thread == 0u {
        starts_over = vec4(0u);
    }
    for (var unit = 0u; unit < lhs_FETCHES; unit++) { // unrolled
        lhs_scales[unit] = vec4(1.0);
    }
    workgroupBarrier();

    var sums: array<Sums, FRAGMENTS>;
    for (var attempt = 0u; attempt <= IS_SCALED; attempt++) {
        for (var at = 0u; at < FRAGMENTS; at++) { // unrolled
            sums[at] = Sums();
        }
        for (var unit = 0u; unit < rhs_FETCHES; unit++) { // unrolled
            for (var line = 0u; line < rhs_UNIT_LINES; line++) { // unrolled
                rhs_scales[unit][line] = two_to_the(powers[rhs_place(thread, unit).x + line]);
            }
        }
        lhs_fetch_tile(thread, lhs, corner.x, 0u);
        rhs_fetch_tile(thread, rhs, corner.y, 0u);
        var stage = 0u;
        for (var tile_k = 0u; tile_k < depth; tile_k += TILE_DEPTH) {
            lhs_keep_tile(thread, stage, tile_k);
            rhs_keep_tile(thread, stage + lhs_TILE * PITCH, tile_k);
            workgroupBarrier();
            lhs_fetch_tile(thread, lhs, corner.x, tile_k + TILE_DEPTH);
            rhs_fetch_tile(thread, rhs, corner.y, tile_k + TILE_DEPTH);
            for (var first = 0u; first < TILE_DEPTH; first += STEPS * SIDE) {
                for (var step = 0u; step < STEPS; step++) { // unrolled
                    let quad = stage + (first + step * SIDE) / 4u;
                    var right: array<Right, COLUMN_FRAGMENTS>;
                    for (var across = 0u; across < COLUMN_FRAGMENTS; across++) { // unrolled
                        right[across] = coopLoad<Right>(&tiles[(quad + (lhs_TILE + own.y + across * SIDE) * PITCH) * CELLS], PITCH * CELLS);
                    }
                    for (var down = 0u; down < ROW_FRAGMENTS; down++) { // unrolled
                        let left = coopLoadT<Left>(&tiles[(quad + (own.x + down * SIDE) * PITCH) * CELLS], PITCH * CELLS);
                        for (var across = 0u; across < COLUMN_FRAGMENTS; across++) { // unrolled
                            sums[down * COLUMN_FRAGMENTS + across] = coopMultiplyAdd(left, right[across], sums[down * COLUMN_FRAGMENTS + across]);
                        }
                    }
                }
            }
            if STAGES == 1u {
                workgroupBarrier();
            } else {
                stage = STAGE - stage;
            }
        }
        if attempt == IS_SCALED || !revise_powers(thread) {
            break;
        }
    }

    // WGSL cannot reach into a fragment, so each passes through memory. With a loop, the epilogue is compiled once.
    let own_scratch = subgroup % SUBGROUPS * FRAGMENT;
    for (var at = 0u; at < FRAGMENTS; at++) {
        for (var which = 0u; which < FRAGMENTS; which++) { // unrolled
            if at == which {
                coopStoreT(sums[which], &scratch[own_scratch], SIDE);
            }
        }
        workgroupBarrier();
        for (var first = thread * 4u; first < SUBGROUPS * FRAGMENT; first += WORKGROUP_SIZE * 4u) {
            let fragment = vec2(at / COLUMN_FRAGMENTS, at % COLUMN_FRAGMENTS);
            let place = first_of_subgroup(first / FRAGMENT) + fragment * SIDE + vec2(first / SIDE, first) % SIDE;
            let four = vec4(scratch[first], scratch[first + 1u], scratch[first + 2u], scratch[first + 3u]);
            let four_powers = vec4(powers[place.y], powers[place.y + 1u], powers[place.y + 2u], powers[place.y + 3u]);
            store_results(batch, lhs, corner + place, four, four_powers * i32(IS_SCALED));
        }
        workgroupBarrier();
    }
}

// Its first row and column within the tile.
fn first_of_subgroup(subgroup: u32) -> vec2<u32> {
    return vec2(subgroup / ACROSS * ROW_FRAGMENTS, subgroup % ACROSS * COLUMN_FRAGMENTS) * SIDE;
}
