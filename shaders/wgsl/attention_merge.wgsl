// Joins the parts of attention that was split over the keys. Each part is `head_size` results and
// then the log of their softmax's denominator. A thread owns one element of the result.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(group) * WORKGROUP_SIZE + thread;
    if index >= params.count {
        return;
    }
    let width = params.head_size + 1u;
    let first = index / params.head_size * params.parts * width;
    let end = first + params.parts * width;

    var highest = LOWEST;
    for (var part = first; part < end; part += width) {
        highest = max(highest, load_input(part + params.head_size));
    }
    var sum = 0.0;
    var total = 0.0;
    for (var part = first; part < end; part += width) {
        let weight = exp(load_input(part + params.head_size) - highest);
        sum += weight * load_input(part + index % params.head_size);
        total += weight;
    }
    store(index, sum / total);
}
