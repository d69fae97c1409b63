// Reads quantised blocks from the words of BUFFER, whose name also tells its functions apart.
//
// The elements come in runs of 32, which are eight quads. Each format defines `run(run, quad)`. For
// quad 0 that is the whole run. For any other only its first codes and scaling are meant, and are those
// of that quad; the compiler drops the loads for the rest.

fn BUFFER_aligned(at: u32) -> vec4<u32> {
    return vec4(BUFFER[at], BUFFER[at + 1u], BUFFER[at + 2u], BUFFER[at + 3u]);
}

// Four words from a 16-bit boundary on. Blocks of some formats start in the middle of a word.
fn BUFFER_words(start: u32) -> vec4<u32> {
    let low = BUFFER_aligned(start >> 1u);
    let high = vec4(low.yzw, BUFFER[((start + 1u) >> 1u) + 3u]);
    return select(low, (low >> vec4(16u)) | (high << vec4(16u)), (start & 1u) == 1u);
}

fn BUFFER_half(at: u32) -> u32 {
    return half_word(BUFFER[at >> 1u], at);
}

fn BUFFER_quad(address: u32) -> vec4<f32> {
    let run = BUFFER_run(address >> 5u, (address >> 2u) & 7u);
    return run.scalings[0].x * bytes_as_floats(run.codes[0].x) + run.scalings[0].y;
}
