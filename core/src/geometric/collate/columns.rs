//! Joins and pads one field of several graphs.

use std::sync::Arc;

use super::{Fields, OP};
use crate::{Result, Tensor, base::require, storage::reserved};

/// How many rows each of these has.
pub(super) fn common_rows<'a>(
    fields: impl Iterator<Item = &'a Tensor>,
    what: &str,
) -> Result<usize> {
    let shapes: Vec<_> = fields.map(Tensor::shape).collect();
    let rows = shapes.first().and_then(|it| it.first());
    require!(
        rows.is_some() && shapes.iter().all(|it| it.first() == rows),
        OP,
        "the fields of a graph's {what} have the shapes {shapes:?}, and must start with one size"
    );
    Ok(shapes[0][0])
}

/// For each field, these `rows` of each store, and then zeros up to `room`.
pub(super) async fn padded_fields(
    stores: &[&Fields],
    rows: &[Vec<usize>],
    room: usize,
) -> Result<Fields> {
    let mut fields = Fields::new();
    let are_alike = stores.iter().all(|it| it.keys().eq(stores[0].keys()));
    require!(are_alike, OP, "the graphs differ in the names of their fields");
    for (name, first) in stores[0] {
        let (dtype, row_shape) = (first.dtype(), &first.shape()[1..]);
        let shape = Tensor::zeros([&[room], row_shape].concat(), dtype, first.device())?;
        let width = dtype.bytes(row_shape.iter().product()) as usize;
        let mut joined = reserved(dtype.bytes(shape.numel()))?;
        for (value, rows) in stores.iter().map(|it| &it[name]).zip(rows) {
            let fits = value.dtype() == dtype && value.shape()[1..] == *row_shape;
            require!(
                fits,
                OP,
                "the field {name} is {first:?} in one graph, and {value:?} in another"
            );
            let bytes = value.to_bytes().await?;
            rows.iter().for_each(|row| joined.extend_from_slice(&bytes[row * width..][..width]));
        }
        joined.resize(room * width, 0);
        let value = Tensor::from_source(Arc::new(joined), 0, shape.shape(), dtype, first.device())?;
        fields.insert(name.clone(), value);
    }
    Ok(fields)
}
