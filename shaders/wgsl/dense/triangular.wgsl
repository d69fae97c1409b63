// Solves a small triangle `a` for the columns of `b`. A workgroup owns one system, and works in its result.
// Rows are divided by the diagonal only at the end, so each step needs one barrier.

// The row that is solved in a step.
fn row_at(step: u32) -> u32 {
    return select(step, a_size(0u) - 1u - step, IS_UPPER);
}

fn solved(row: u32, column: u32) -> Real {
    let diagonal = select(a(row * a_size(0u) + row), Real(1), IS_UNIT);
    return coracle_stored(row * b_size(1u) + column) / diagonal;
}

fn item(thread: u32) {
    let size = a_size(0u);
    let columns = b_size(1u);
    for (var at = thread; at < size * columns; at += THREADS) {
        store(at, b(at));
    }
    for (var step = 0u; step < size; step++) {
        storageBarrier();
        for (var at = (step + 1u) * columns + thread; at < size * columns; at += THREADS) {
            let row = row_at(at / columns);
            let place = row * columns + at % columns;
            store(place, coracle_stored(place) - a(row * size + row_at(step)) * solved(row_at(step), at % columns));
        }
    }
    storageBarrier();
    for (var at = thread; at < size * columns; at += THREADS) {
        store(at, solved(at / columns, at % columns));
    }
}
