// What every kernel may use.

// A grid is one line of workgroups, folded into two dimensions because each ends at 65,535.
// The fold can add workgroups at the end, so every kernel checks its bounds.
// A long one is launched in parts, each of which starts at `first_group`.
fn group_index(id: vec3<u32>) -> u32 {
    return params.first_group + id.y * params.grid_width + id.x;
}

fn ceil_div(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// Stands in for minus infinity, which WGSL may assume never occurs.
const LOWEST = -3.0e38f;
