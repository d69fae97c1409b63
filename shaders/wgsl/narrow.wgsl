// Makes f16 factors of lines of any floats, for the matrix units. Each line is multiplied by the power of
// two that brings its largest magnitude to the top of f16's range. A team owns one line.
//
// The result is in words of eight. Every line is padded with zeros to whole words, and after the last line
// each has one more word, which starts with the exponent of its power.
//
// Parts: team, powers

alias Partial = f32;

fn combine(a: Partial, b: Partial) -> Partial {
    return max(a, b);
}

fn quad_at(line: u32, column: u32) -> vec4<f32> {
    let first = min(column, (params.length - 1u) & ~3u);
    let values = load_input(line * params.length + first, min(params.length - first, 4u));
    return select(vec4(0.0), values, column + vec4(0u, 1u, 2u, 3u) < vec4(params.length));
}

fn as_halves(values: vec4<f32>) -> vec2<u32> {
    return bitcast<vec2<u32>>(vec4<f16>(values));
}

@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let own_line = group_index(group) * TEAMS + team_in_group(thread);
    let line = min(own_line, params.lines - 1u);
    let words = ceil_div(params.length, 8u);
    var largest = 0.0;
    for (var word = team_member(thread); word < words; word += TEAM_SIZE) {
        largest = max(largest, largest_of(max(abs(quad_at(line, word * 8u)), abs(quad_at(line, word * 8u + 4u)))));
    }
    let power = power_for_f16(team_combine(thread, largest));
    if own_line != line {
        return;
    }
    for (var word = team_member(thread); word < words; word += TEAM_SIZE) {
        let values = mat2x4(quad_at(line, word * 8u), quad_at(line, word * 8u + 4u)) * two_to_the(power);
        store_word(line * words + word, vec4(as_halves(values[0]), as_halves(values[1])));
    }
    if team_member(thread) == 0u {
        store_word(params.lines * words + line, vec4(as_halves(vec4(f32(power))), 0u, 0u));
    }
}
