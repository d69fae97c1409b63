// Reads an element of the item that a thread of a custom op works on.

fn NAME(coracle_index: u32) -> TYPE {
    if coracle_index >= NAME_len() {
        return TYPE(0);
    }
    return bitcast<TYPE>(WORDS[START(coracle_item) + coracle_index]);
}
