// The sizes of one item of a custom op's input or result. Past its dimensions they are 1.

fn NAME_len() -> u32 {
    return LEN;
}

fn NAME_size(dim: u32) -> u32 {
    var sizes = array(SIZES1u);
    // An input may be named like any built-in function, so none is called.
    if dim < DIMSu {
        return sizes[dim];
    }
    return 1u;
}
