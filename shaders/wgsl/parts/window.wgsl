// A window that slides over up to three dimensions. In each vector, x is the innermost.
// `sliding_window()` gives it, and core/src/ir/graph/window.rs describes the fields.

struct Window {
    input: vec3<u32>,
    output: vec3<u32>,
    kernel: vec3<u32>,
    stride: vec3<u32>,
    padding: vec3<u32>,
    dilation: vec3<u32>,
}

fn volume(sizes: vec3<u32>) -> u32 {
    return sizes.x * sizes.y * sizes.z;
}

// The index may run on through several planes.
fn position_in(sizes: vec3<u32>, index: u32) -> vec3<u32> {
    return vec3(index, index / sizes.x, index / (sizes.x * sizes.y)) % sizes;
}

fn index_in(sizes: vec3<u32>, position: vec3<u32>) -> u32 {
    return (position.z * sizes.y + position.y) * sizes.x + position.x;
}
