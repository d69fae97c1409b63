// Moves each element to its place by one digit. The second operand has the running sums of radix_counts.wgsl.
//
// A thread takes one element of each round. It marks its bit in the mask of its digit, and the bits before that are its rank.
//
// Parts: radix

// Indexed [word][digit].
var<workgroup> masks: array<array<atomic<u32>, WORKGROUP_SIZE>, 8>;
// Where the next element with each digit goes.
var<workgroup> places: array<u32, WORKGROUP_SIZE>;

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group_index(group) >= params.count / WORKGROUP_SIZE {
        return;
    }
    let row = group_index(group) / blocks();
    let block = group_index(group) % blocks();
    var next_place = row * params.length;
    if thread + block > 0u {
        next_place += load_end(count_index(row, thread, block) - 1u);
    }
    for (var first = block * BLOCK; first < min((block + 1u) * BLOCK, params.length); first += WORKGROUP_SIZE) {
        places[thread] = next_place;
        for (var word = 0u; word < 8u; word++) { // unrolled
            atomicStore(&masks[word][thread], 0u);
        }
        workgroupBarrier();
        let is_inside = first + thread < params.length;
        let entry = entry_at(row, min(first + thread, params.length - 1u));
        let own_bit = 1u << (thread % 32u);
        atomicOr(&masks[thread / 32u][digit_of(entry)], select(0u, own_bit, is_inside));
        workgroupBarrier();
        var place = places[digit_of(entry)];
        for (var word = 0u; word < 8u; word++) { // unrolled
            let before = select(select(0u, own_bit - 1u, word == thread / 32u), 0xffffffffu, word < thread / 32u);
            place += countOneBits(atomicLoad(&masks[word][digit_of(entry)]) & before);
            next_place += countOneBits(atomicLoad(&masks[word][thread]));
        }
        if is_inside && IS_LAST == 1u {
            store(place, Result(entry.y));
        } else if is_inside {
            store(2u * place, Result(entry.x));
            store(2u * place + 1u, Result(entry.y));
        }
        workgroupBarrier();
    }
}
