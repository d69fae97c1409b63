// The adjoint of pool.wgsl. A thread owns one element of a plane, and adds up the values of the
// windows that hold it. With HAS_SECOND, only of those whose largest element it was.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let window = sliding_window();
    let plane = index / volume(window.input) * volume(window.output);
    let place = position_in(window.input, index) + window.padding;
    let span = (window.kernel - 1u) * window.dilation;
    let first = (place - min(place, span) + window.stride - 1u) / window.stride;
    let counts = max(min(place / window.stride + 1u, window.output), first) - first;

    var sum = 0.0;
    for (var candidate = 0u; candidate < volume(counts); candidate++) {
        let position = first + position_in(counts, candidate);
        let at = plane + index_in(window.output, position);
        let is_tap = all((place - position * window.stride) % window.dilation == vec3(0u));
        if is_tap && (HAS_SECOND == 0u || u32(load_second(at)) == index % volume(window.input)) {
            sum += load_first(at);
        }
    }
    store(index, sum);
}
