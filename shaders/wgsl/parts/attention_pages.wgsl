// Finds keys that lie in pages. Without those, `enter_sequence` does nothing and a key's slot is its number.

var<private> own_pages: u32;

// Takes any query of the sequence, and returns its position.
fn enter_sequence(query: u32) -> u32 {
    own_pages = pages_address(query);
    return u32(positions_at(positions_address(query), 0u));
}

fn slot_of(key: u32) -> u32 {
    return u32(pages_at(own_pages, key / PAGE_LEN)) * PAGE_LEN + key % PAGE_LEN;
}
