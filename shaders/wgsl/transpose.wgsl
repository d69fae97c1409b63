// Elementwise work of which one input is transposed: of the results [planes, rows, columns], those
// in neighbouring rows are neighbours in that input.
//
// A workgroup owns a square. It reads that down the columns and stores it along the rows, so that
// both coalesce.

const SIDE = 32u;

// One more column puts the elements of a column in different banks.
var<workgroup> square: array<array<f32, SIDE + 1u>, SIDE>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let size = vec2(params.rows, params.columns);
    let tiles = (size + (SIDE - 1u)) / SIDE;
    let tile = group_index(group);
    let corner = vec2(tile / tiles.y % tiles.x, tile % tiles.y) * SIDE;
    let plane = tile / tiles.y / tiles.x;
    if plane >= params.planes {
        return;
    }
    for (var element = thread; element < SIDE * SIDE; element += 256u) {
        let at = min(corner + vec2(element % SIDE, element / SIDE), size - 1u);
        square[element % SIDE][element / SIDE] = load_input((plane * size.x + at.x) * size.y + at.y);
    }
    workgroupBarrier();
    let own = vec2(thread / 8u, thread % 8u * 4u);
    let at = corner + own;
    if all(at < size) {
        let four = vec4(square[own.x][own.y], square[own.x][own.y + 1u], square[own.x][own.y + 2u], square[own.x][own.y + 3u]);
        store_quad((plane * size.x + at.x) * size.y + at.y, min(size.y - at.y, 4u), four);
    }
}
