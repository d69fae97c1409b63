// The right operand of a convolution: the patches of an image, which are read from the image itself.
// A *tap* is a channel and a place in the kernel, and a *position* is a place of the window in one
// of the images. One of them is the depth. matrix_along_depth.wgsl describes `block`.

fn patch_elements(base: u32, taps: vec4<u32>, positions: vec4<u32>) -> vec4<f32> {
    let window = sliding_window();
    var tap = taps;
    var position = positions;
    var at = vec4(base);
    var is_inside = vec4(true);
    var pitch = 1u;
    // A place before the start wraps around to a huge one.
    for (var axis = 0u; axis < AXES; axis++) { // unrolled
        let reach = tap % window.kernel[axis] * window.dilation[axis];
        let stride = window.stride[axis];
        tap /= window.kernel[axis];
        if TRANSPOSED == 1u {
            let start = position % window.input[axis] + window.padding[axis] - reach;
            position /= window.input[axis];
            is_inside &= start < vec4(window.output[axis] * stride);
            if IS_STRIDED == 1u {
                is_inside &= start % stride == vec4(0u);
            }
            at += select(start, start / stride, IS_STRIDED == 1u) * pitch;
            pitch *= window.output[axis];
        } else {
            let place = position % window.output[axis] * stride + reach - window.padding[axis];
            position /= window.output[axis];
            is_inside &= place < vec4(window.input[axis]);
            at += place * pitch;
            pitch *= window.input[axis];
        }
    }
    at = select(vec4(base), at + tap * pitch + position * params.image_stride, is_inside);
    let values = vec4(load_MATRIX(at.x), load_MATRIX(at.y), load_MATRIX(at.z), load_MATRIX(at.w));
    return select(vec4(0.0), values, is_inside);
}

fn MATRIX_block(base: u32, line: u32, k: u32) -> mat4x4<f32> {
    let lines = min(line + vec4(0u, 1u, 2u, 3u), vec4(params.MATRIX_lines - 1u));
    var block = mat4x4<f32>();
    for (var offset = 0u; offset < 4u; offset++) { // unrolled
        let steps = vec4(params.first_step + min(k + offset, params.depth - 1u));
        let sums_taps = SUMS_POSITIONS == 0u;
        let values = patch_elements(base, select(lines, steps, sums_taps), select(steps, lines, sums_taps));
        block[offset] = select(vec4(0.0), values, k + offset < params.depth);
    }
    return block;
}
