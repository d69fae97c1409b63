// Turns pairs of columns of a small matrix until all are orthogonal. Its elements are at most about 1.
// A workgroup owns one matrix. The result is the turned matrix above the product of the turns, and a thread owns a row of it.

const MAX_SWEEPS = 24u;

// The cosine and sine for each pair of a round.
var<workgroup> turns: array<vec2<Real>, THREADS / 4u>;
var<workgroup> goes_on: u32;

// Over all rounds each column meets each other once, as in a tournament. With an odd count, one sits out.
fn pair_in(round_number: u32, pair: u32) -> vec2<u32> {
    let last = (a_size(1u) - 1u) | 1u;
    return vec2(select((round_number + pair) % last, last, pair == 0u), (round_number + last - pair) % last);
}

fn in_row(row: u32, columns: vec2<u32>) -> vec2<Real> {
    let places = row * a_size(1u) + columns;
    return vec2(coracle_stored(places.x), coracle_stored(places.y));
}

fn turn_for(columns: vec2<u32>) -> vec2<Real> {
    var squares = vec2<Real>();
    var product = Real();
    for (var row = 0u; row < a_size(0u) && columns.x < a_size(1u); row++) {
        let both = in_row(row, columns);
        squares += both * both;
        product += both.x * both.y;
    }
    // A column that is mere rounding error would never settle.
    let matters = min(squares.x, squares.y) > EPSILON * EPSILON / 16.0;
    if !(matters && abs(product) > EPSILON * sqrt(squares.x * squares.y)) {
        return vec2<Real>(1, 0);
    }
    let gap = squares.y - squares.x;
    let tangent = 2.0 * product / (gap + select(Real(1), Real(-1), gap < 0.0) * sqrt(gap * gap + 4.0 * product * product));
    return vec2(1.0, tangent) / sqrt(1.0 + tangent * tangent);
}

fn item(row: u32) {
    let columns = a_size(1u);
    let pairs = (columns + 1u) / 2u;
    for (var column = 0u; column < columns; column++) {
        store(row * columns + column, select(Real(row - a_size(0u) == column), a(row * columns + column), row < a_size(0u)));
    }
    for (var sweep = 0u; sweep < MAX_SWEEPS; sweep++) {
        var has_turned = false;
        for (var round_number = 0u; round_number < 2u * pairs - 1u; round_number++) {
            storageBarrier();
            workgroupBarrier();
            if row < pairs {
                turns[row] = turn_for(pair_in(round_number, row));
            }
            workgroupBarrier();
            for (var pair = 0u; pair < pairs && row < result_size(0u); pair++) {
                let turn = turns[pair];
                if turn.y != 0.0 {
                    let both = pair_in(round_number, pair);
                    let before = in_row(row, both);
                    store(row * columns + both.x, turn.x * before.x - turn.y * before.y);
                    store(row * columns + both.y, turn.y * before.x + turn.x * before.y);
                    has_turned = true;
                }
            }
        }
        if row == 0u {
            goes_on = u32(has_turned);
        }
        if workgroupUniformLoad(&goes_on) == 0u {
            break;
        }
    }
}
