// Householder's reflections of a small matrix with the identity beside it, which gives R with the transpose
// of Q beside it. A workgroup owns one matrix, and a thread one column of the result. The signs are LAPACK's.

fn entry(row: u32, column: u32) -> Real {
    return coracle_stored(row * result_size(1u) + column);
}

// Applies to a column the reflection that clears the column `step`, and gives what that leaves on the diagonal.
fn reflect_column(column: u32, step: u32) -> Real {
    let rows = a_size(0u);
    // The reflection's vector is scaled, so that no square overflows.
    var scale = Real();
    for (var row = step; row < rows; row++) {
        scale = max(scale, abs(entry(row, step)));
    }
    scale = select(scale, 1.0, scale == 0.0);
    var tail = Real();
    var along = Real();
    for (var row = step + 1u; row < rows; row++) {
        let part = entry(row, step) / scale;
        tail += part * part;
        along += part * entry(row, column);
    }
    if tail == 0.0 {
        return entry(step, step);
    }
    let head = entry(step, step) / scale;
    let image = select(Real(-1), Real(1), head < 0.0) * sqrt(head * head + tail);
    let amount = (along + (head - image) * entry(step, column)) / (image * (image - head));
    for (var row = step; row < rows && column > step; row++) {
        let part = select(entry(row, step) / scale, head - image, row == step);
        store(row * result_size(1u) + column, entry(row, column) - amount * part);
    }
    return image * scale;
}

fn item(column: u32) {
    let rows = a_size(0u);
    let columns = a_size(1u);
    let width = columns + rows;
    for (var row = 0u; row < rows && column < width; row++) {
        store(row * width + column, select(Real(column - columns == row), a(row * columns + column), column < columns));
    }
    var diagonal = Real();
    for (var step = 0u; step < min(rows, columns); step++) {
        storageBarrier();
        if column >= step && column < width {
            diagonal = reflect_column(column, step);
        }
    }
    // Only now is a column no longer needed for its reflection.
    storageBarrier();
    for (var row = column; row < rows && column < columns; row++) {
        store(row * width + column, select(Real(), diagonal, row == column));
    }
}
