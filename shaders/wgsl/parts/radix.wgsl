// What the kernels of a radix sort share. A workgroup owns a block of one row, and each thread also stands for one digit.

fn blocks() -> u32 {
    return ceil_div(params.length, BLOCK);
}

// The key and the position of what is now at a place in a row.
fn entry_at(row: u32, at: u32) -> vec2<u32> {
    let index = row * params.length + at;
    if IS_FIRST == 1u {
        return vec2(sort_key(load_element(index)) ^ params.flip, at);
    }
    return vec2(u32(load_element(2u * index)), u32(load_element(2u * index + 1u)));
}

fn digit_of(entry: vec2<u32>) -> u32 {
    return (entry.x >> params.shift) & 255u;
}

// Where a row's counts have that of one digit and block.
fn count_index(row: u32, digit: u32, block: u32) -> u32 {
    return (row * 256u + digit) * blocks() + block;
}
