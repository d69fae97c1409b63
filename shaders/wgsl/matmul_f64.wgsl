// A matrix product of f64. A workgroup owns 64 x 64 results, and a thread 4 x 4 of them that lie
// 16 apart. Both operands pass through workgroup memory, 16 steps of depth at a time.

const TILE = 64u;
const STEPS = 16u;

// As [step, line].
var<workgroup> left_tile: array<f64, TILE * STEPS>;
var<workgroup> right_tile: array<f64, TILE * STEPS>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let across = ceil_div(params.columns, TILE);
    let down = ceil_div(params.rows, TILE);
    let batch = group_index(group) / across / down;
    if batch >= params.batches {
        return;
    }
    let corner = vec2(group_index(group) / across % down, group_index(group) % across) * TILE;
    let own = vec2(thread / 16u, thread % 16u);
    let starts = vec2(left_start(batch), right_start(batch));
    var sums = array<vec4<f64>, 4>();
    for (var first_step = 0u; first_step < params.depth; first_step += STEPS) {
        for (var part = 0u; part < 4u; part++) { // unrolled
            let line = own.x + 16u * part;
            let step = first_step + own.y;
            // Past the edge it reads the last element again, which then counts as zero.
            let lines = min(corner + line, vec2(params.rows, params.columns) - 1u);
            let at = starts + lines * vec2(params.left_line, params.right_line)
                + min(step, params.depth - 1u) * vec2(params.left_step, params.right_step);
            left_tile[own.y * TILE + line] = select(0.0, double(load_left(at.x)), step < params.depth);
            right_tile[own.y * TILE + line] = select(0.0, double(load_right(at.y)), step < params.depth);
        }
        workgroupBarrier();
        for (var step = 0u; step < STEPS; step++) {
            let at = step * TILE + own;
            let right = vec4(right_tile[at.y], right_tile[at.y + 16u], right_tile[at.y + 32u], right_tile[at.y + 48u]);
            for (var part = 0u; part < 4u; part++) { // unrolled
                sums[part] += left_tile[at.x + 16u * part] * right;
            }
        }
        workgroupBarrier();
    }
    for (var part = 0u; part < 16u; part++) {
        let place = corner + own + 16u * vec2(part / 4u, part % 4u);
        if place.x < params.rows && place.y < params.columns {
            store((batch * params.rows + place.x) * params.columns + place.y, double_bits(sums[part / 4u][part % 4u]));
        }
    }
}
