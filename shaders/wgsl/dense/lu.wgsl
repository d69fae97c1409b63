// Gaussian elimination with partial pivoting, of a matrix with few columns. A workgroup owns one, and a
// thread some of its rows. The result has both factors, the row that each row came from, and the sign of that order.

// The largest element that each thread has found below the diagonal, and its row.
var<workgroup> largest: array<Real, THREADS>;
var<workgroup> largest_row: array<u32, THREADS>;

fn swap(first: u32, second: u32) {
    let kept = coracle_stored(first);
    store(first, coracle_stored(second));
    store(second, kept);
}

fn offer_pivot(thread: u32, step: u32) {
    largest[thread] = -1.0;
    largest_row[thread] = step;
    for (var row = step + thread; row < a_size(0u); row += THREADS) {
        let size = abs(coracle_stored(row * a_size(1u) + step));
        if size > largest[thread] {
            largest[thread] = size;
            largest_row[thread] = row;
        }
    }
}

// Of equal ones, the first.
fn pivot_row() -> u32 {
    var best = 0u;
    for (var other = 1u; other < THREADS; other++) {
        let is_earlier = largest[other] == largest[best] && largest_row[other] < largest_row[best];
        best = select(best, other, largest[other] > largest[best] || is_earlier);
    }
    return largest_row[best];
}

fn item(thread: u32) {
    let rows = a_size(0u);
    let columns = a_size(1u);
    let order = rows * columns;
    for (var at = thread; at < order + rows; at += THREADS) {
        store(at, select(a(at), Real(at - order), at >= order));
    }
    var parity = Real(1);
    for (var step = 0u; step < min(rows, columns); step++) {
        storageBarrier();
        offer_pivot(thread, step);
        workgroupBarrier();
        let best = pivot_row();
        parity = select(-parity, parity, best == step);
        for (var column = thread; column < columns; column += THREADS) {
            swap(step * columns + column, best * columns + column);
        }
        if thread == 0u {
            swap(order + step, order + best);
        }
        storageBarrier();
        workgroupBarrier();
        // A column of zeros needs no elimination.
        let pivot = coracle_stored(step * columns + step);
        for (var row = step + 1u + thread; row < rows && pivot != 0.0; row += THREADS) {
            let factor = coracle_stored(row * columns + step) / pivot;
            store(row * columns + step, factor);
            for (var column = step + 1u; column < columns; column++) {
                let at = row * columns + column;
                store(at, coracle_stored(at) - factor * coracle_stored(step * columns + column));
            }
        }
    }
    if thread == 0u {
        store(order + rows, parity);
    }
}
