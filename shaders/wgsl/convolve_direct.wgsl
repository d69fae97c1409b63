// A convolution with no tiles in workgroup memory: for depthwise ones, which have too few filters to
// share a patch, and for software adapters.
//
// A thread owns ROWS rows of 4 * QUADS columns.
// A column and a step of depth each walk over the image, one by positions and the other by taps, and
// the element that is read lies at their sum. The steps count up like an odometer, so the loop has no
// division. In each vector, x is the innermost axis.

struct Walk {
    sizes: vec3<u32>,
    strides: vec3<u32>,
    // From the end of `sizes` on it goes through channels or images, which are so far apart.
    outer_stride: u32,
}

// A thread's columns are a workgroup apart so that loads coalesce, unless it must own the words of its results.
fn own_columns(thread: u32, quad: u32) -> vec4<u32> {
    return quad * 4u * WORKGROUP_SIZE + thread * THREAD_STEP + vec4(0u, 1u, 2u, 3u) * PART_STEP;
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row_tiles = ceil_div(params.lhs_lines, ROWS);
    let column_tiles = ceil_div(params.rhs_lines, WORKGROUP_SIZE * QUADS * 4u);
    let tile = group_index(group);
    let row = tile % row_tiles * ROWS;
    let first_column = tile / row_tiles % column_tiles * WORKGROUP_SIZE * QUADS * 4u;
    let batch = tile / row_tiles / column_tiles;
    if batch >= params.batches {
        return;
    }
    let across = column_walk();
    let along = depth_walk();
    let image = image_sizes();

    var starts = array<vec4<u32>, QUADS>();
    var corners = array<array<vec4<u32>, AXES>, QUADS>();
    for (var quad = 0u; quad < QUADS; quad++) { // unrolled
        // The workgroup's first column is divided once, and each thread carries its small offset over.
        var shared_rest = first_column;
        var carry = min(own_columns(thread, quad), vec4(params.rhs_lines - 1u - first_column));
        for (var axis = 0u; axis < AXES; axis++) { // unrolled
            let size = across.sizes[axis];
            let position = shared_rest % size + carry;
            shared_rest /= size;
            carry = select(vec4(0u), 1u + vec4<u32>((vec4<f32>(position - size) + 0.5) / f32(size)), position >= vec4(size));
            corners[quad][axis] = (position - carry * size) * across.strides[axis] + origin()[axis];
        }
        starts[quad] = rhs_address(batch) + (shared_rest + carry) * across.outer_stride;
    }

    let first = params.first_step;
    var counter = vec3(first, first / along.sizes.x, first / (along.sizes.x * along.sizes.y)) % along.sizes;
    var outer = first / (along.sizes.x * along.sizes.y * along.sizes.z) * along.outer_stride;
    let lhs = lhs_address(batch);
    var sums = array<array<vec4<f32>, QUADS>, ROWS>();
    for (var k = 0u; k < params.depth; k++) {
        var values = array<vec4<f32>, QUADS>();
        for (var quad = 0u; quad < QUADS; quad++) { // unrolled
            var at = starts[quad] + outer;
            var is_inside = vec4(true);
            var pitch = 1u;
            for (var axis = 0u; axis < AXES; axis++) { // unrolled
                // A place before the start wraps around to a huge one.
                var place = corners[quad][axis] + counter[axis] * along.strides[axis];
                if IS_STRIDED == 1u {
                    is_inside &= place % spacing()[axis] == vec4(0u);
                    place /= spacing()[axis];
                }
                is_inside &= place < vec4(image[axis]);
                at += place * pitch;
                pitch *= image[axis];
            }
            at = select(starts[quad], at, is_inside);
            values[quad] = select(vec4(0.0), vec4(load_rhs(at.x), load_rhs(at.y), load_rhs(at.z), load_rhs(at.w)), is_inside);
        }
        for (var down = 0u; down < ROWS; down++) { // unrolled
            let weight = load_lhs(lhs + min(row + down, params.lhs_lines - 1u) * params.lhs_line_stride + k * params.lhs_depth_stride);
            for (var quad = 0u; quad < QUADS; quad++) { // unrolled
                sums[down][quad] = fma(vec4(weight), values[quad], sums[down][quad]);
            }
        }
        var carry = 1u;
        for (var axis = 0u; axis < AXES; axis++) { // unrolled
            counter[axis] += carry;
            carry = u32(counter[axis] == along.sizes[axis]);
            counter[axis] *= 1u - carry;
        }
        outer += carry * along.outer_stride;
    }

    // A copy takes the run-time indices, so that `sums` stays in registers and `store` is compiled
    // four times at most.
    var results = sums;
    for (var item = 0u; item < min(ROWS, params.lhs_lines - row) * QUADS; item++) {
        let values = results[item / QUADS][item % QUADS];
        for (var offset = 0u; offset < 4u; offset++) { // unrolled
            let at = first_column + own_columns(thread, item % QUADS)[offset];
            if at < params.rhs_lines {
                store((batch * params.lhs_lines + row + item / QUADS) * params.rhs_lines + at, values[offset]);
            }
        }
    }
}
