// Nothing but multiply-adds, to measure how many a GPU can do. A thread runs 32 chains of them.

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let factor = vec4(bitcast<f32>(params.factor));
    var chains = array<vec4<f32>, 8>();
    for (var chain = 0u; chain < 8u; chain++) { // unrolled
        chains[chain] = vec4<f32>(group_index(group) + thread + chain * 4u + vec4(0u, 1u, 2u, 3u));
    }
    for (var turn = 0u; turn < params.turns; turn++) {
        for (var repeat = 0u; repeat < 8u; repeat++) { // unrolled
            for (var chain = 0u; chain < 8u; chain++) { // unrolled
                chains[chain] = fma(chains[chain], factor, factor);
            }
        }
    }
    var sum = vec4(0.0);
    for (var chain = 0u; chain < 8u; chain++) { // unrolled
        sum += chains[chain];
    }
    // It never is, but the compiler cannot know.
    if dot(sum, vec4(1.0)) < 0.0 {
        keep(sum.x);
    }
}
