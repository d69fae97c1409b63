// Finds the key at which the masses of a block's elements, from the least key up, reach an amount. That goes a byte at a time
// from the highest, and each thread stands for one value of the byte.
//
// Needs the part `ranks`, and `key_and_mass(at)` and `amount_of(total mass)`.

var<workgroup> masses: array<atomic<u32>, WORKGROUP_SIZE>;
var<workgroup> found: vec2<u32>;

// The key, and how much of the amount is left for the elements that have it. Every thread must call it.
fn threshold(thread: u32, first: u32, end: u32) -> vec2<u32> {
    var so_far = vec2(0u);
    if thread == 0u {
        found = so_far;
    }
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        atomicStore(&masses[thread], 0u);
        workgroupBarrier();
        for (var at = first + thread; at < end; at += WORKGROUP_SIZE) {
            let element = key_and_mass(at);
            if (element.x ^ so_far.x) >> shift < 256u && element.y > 0u {
                atomicAdd(&masses[(element.x >> shift) & 255u], element.y);
            }
        }
        workgroupBarrier();
        let own = atomicLoad(&masses[thread]);
        let sums = sums_before(thread, own);
        let lacking = select(so_far.y, amount_of(sums.y), byte == 0u);
        if sums.x < lacking && lacking - sums.x <= own {
            found = vec2(so_far.x | (thread << shift), lacking - sums.x);
        }
        workgroupBarrier();
        so_far = found;
    }
    return so_far;
}
