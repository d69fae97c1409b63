// For a product in which each batch names its right operand among a stack. One that names none takes no step.

fn place_in_stack(batch: u32) -> u32 {
    return bitcast<u32>(load_index(index_address(batch))) - params.first_matrix;
}

fn matrix_of(batch: u32) -> u32 {
    return min(place_in_stack(batch), params.matrices - 1u);
}

fn depth_of(batch: u32) -> u32 {
    return select(0u, params.depth, place_in_stack(batch) < params.matrices);
}
