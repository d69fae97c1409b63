// Like dots_runs.wgsl, but it rounds each run of the left operand to signed bytes, so that one
// instruction multiplies four pairs. That is as precise as `medium` asks.

const STEP = 32u;

struct Left {
    quads: array<u32, 8>,
    scale: f32,
    sums: vec2<f32>,
}

alias HalfSum = i32;

fn load_left(base: u32, row: u32, k: u32) -> Left {
    var values = array<vec4<f32>, 8>();
    var largest = vec4(1e-30);
    // It is NaN if any value is not finite, which the bytes could not show.
    var spoilt = vec4(0.0);
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        values[quad] = lhs_quad(base, row, k + quad * 4u);
        largest = max(largest, abs(values[quad]));
        spoilt += values[quad];
    }
    let reach = max(max(largest.x, largest.y), max(largest.z, largest.w));
    var left = Left();
    let total = dot(spoilt, vec4(1.0));
    left.scale = select(reach / 127.0, total, is_nan(total));
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        left.quads[quad] = pack4x8snorm(values[quad] * (1.0 / reach));
        left.sums[quad / 4u] += f32(dot4I8Packed(left.quads[quad], 0x01010101u));
    }
    return left;
}

// The instruction wants signed bytes, so it gets each code less 128.
fn add_quad(sum: HalfSum, left: u32, codes: u32) -> HalfSum {
    return sum + dot4I8Packed(left, codes ^ 0x80808080u);
}

fn scaled_half(sum: HalfSum, left: Left, part: u32, scaling: vec2<f32>) -> f32 {
    return left.scale * dot(scaling, vec2(fma(128.0, left.sums[part], f32(sum)), left.sums[part]));
}
