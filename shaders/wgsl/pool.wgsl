// Sums each window of a plane, or if FINDS_LARGEST gives the place of its largest element in the
// plane. A thread owns one window.
//
// Parts: cascade

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let window = sliding_window();
    let plane = index / volume(window.output) * volume(window.input);
    let corner = position_in(window.output, index) * window.stride - window.padding;

    var cascade = empty_cascade();
    var largest = 0.0;
    var found = -1;
    for (var tap = 0u; tap < volume(window.kernel); tap++) {
        // A place before the start wraps around to a huge one.
        let place = corner + position_in(window.kernel, tap) * window.dilation;
        if all(place < window.input) {
            let value = load_first(plane + index_in(window.input, place));
            if FINDS_LARGEST == 0u {
                add_to(&cascade, value);
            }
            if found < 0 || value > largest || is_nan(value) {
                largest = value;
                found = i32(index_in(window.input, place));
            }
        }
    }
    store(index, select(Result(total_of(cascade)), Result(found), FINDS_LARGEST == 1u));
}
