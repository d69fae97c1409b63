// Running sums over a workgroup, for kernels that put elements in order.

var<workgroup> running_sums: array<array<u32, WORKGROUP_SIZE>, 2>;

// The sum of the values of the threads before this one, and that of all. Every thread must call it.
fn sums_before(thread: u32, value: u32) -> vec2<u32> {
    var sum = value;
    var side = 0u;
    workgroupBarrier();
    running_sums[0][thread] = sum;
    for (var reach = 1u; reach < WORKGROUP_SIZE; reach *= 2u) {
        workgroupBarrier();
        if thread >= reach {
            sum += running_sums[side][thread - reach];
        }
        side ^= 1u;
        running_sums[side][thread] = sum;
    }
    workgroupBarrier();
    return vec2(sum - value, running_sums[side][WORKGROUP_SIZE - 1u]);
}
