// Reads quantised blocks from the words of BUFFER, whose name also tells its functions apart.
//
// The elements come in runs of 32, which are eight quads. Each format defines `of_pair(pair, odd, quad)` for the
// run `2 * pair + odd`. A kernel that reads both runs of a pair has `odd` as a constant, and the compiler then
// shares their loads and knows their alignment.
//
// For quad 0 it gives the whole run, and for quad 4 the second half in place of the first. For any other only its
// first codes and scaling are meant, and are those of that quad; the compiler drops the loads for the rest.

fn BUFFER_aligned(at: u32) -> vec4<u32> {
    return vec4(BUFFER[at], BUFFER[at + 1u], BUFFER[at + 2u], BUFFER[at + 3u]);
}

// Four words from so many halves past a word on. Blocks of some formats start in the middle of one.
fn BUFFER_words(word: u32, halves: u32) -> vec4<u32> {
    let at = word + (halves >> 1u);
    let low = BUFFER_aligned(at);
    let high = vec4(low.yzw, BUFFER[at + 3u + (halves & 1u)]);
    return select(low, (low >> vec4(16u)) | (high << vec4(16u)), (halves & 1u) == 1u);
}

fn BUFFER_half(word: u32, halves: u32) -> u32 {
    return half_word(BUFFER[word + (halves >> 1u)], halves);
}

// A byte of a block that starts so many halves into the buffer.
fn BUFFER_byte(start: u32, at: u32) -> u32 {
    return byte_of_word(BUFFER[(start + (at >> 1u)) >> 1u], start * 2u + at);
}

fn BUFFER_run(run: u32, quad: u32) -> Run {
    return BUFFER_of_pair(run >> 1u, run & 1u, quad);
}

fn BUFFER_quad(address: u32) -> vec4<f32> {
    let run = BUFFER_run(address >> 5u, (address >> 2u) & 7u);
    return run.scalings[0].x * bytes_as_floats(run.codes[0].x) + run.scalings[0].y;
}
