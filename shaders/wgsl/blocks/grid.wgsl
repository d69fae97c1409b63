// The code book of FORMAT, with two entries in a word. Nothing writes to it, so a driver keeps it among the shader's constants.

var<private> FORMAT_grid = array(WORDS);

fn FORMAT_entry(number: u32) -> u32 {
    return half_word(FORMAT_grid[number >> 1u], number);
}
