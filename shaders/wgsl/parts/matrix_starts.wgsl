// For operands whose lines are rows of quantised runs: the first step of each line, which is a run or a pair of them.

fn MATRIX_starts(batch: u32, line: u32) -> vec4<u32> {
    let lines = min(line + vec4(0u, 1u, 2u, 3u), vec4(params.MATRIX_lines - 1u));
    return (MATRIX_address(batch) + lines * params.MATRIX_line_stride) >> vec4(countTrailingZeros(STEP));
}
