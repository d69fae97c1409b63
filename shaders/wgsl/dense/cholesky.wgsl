// The lower Cholesky factor of a small matrix. A workgroup owns one, and works in its result.
// Columns are scaled only at the end, so each step needs one barrier. A pivot that is not positive gives zero.

fn item(thread: u32) {
    let size = a_size(0u);
    for (var at = thread; at < size * size; at += THREADS) {
        store(at, select(Real(), a(at), at % size <= at / size));
    }
    for (var step = 0u; step < size; step++) {
        storageBarrier();
        let pivot = coracle_stored(step * size + step);
        let rest = size - step - 1u;
        for (var at = thread; at < rest * rest; at += THREADS) {
            let row = step + 1u + at / rest;
            let column = step + 1u + at % rest;
            if column <= row {
                let share = coracle_stored(row * size + step) / pivot * coracle_stored(column * size + step);
                store(row * size + column, coracle_stored(row * size + column) - share);
            }
        }
    }
    storageBarrier();
    for (var column = thread; column < size; column += THREADS) {
        let root = sqrt(max(coracle_stored(column * size + column), 0.0));
        store(column * size + column, root);
        for (var row = column + 1u; row < size; row++) {
            store(row * size + column, coracle_stored(row * size + column) / root);
        }
    }
}
