//! Orders points by example, and then along a Morton curve. Only speed depends on the second.

use super::checks::MAX_EXAMPLES;
use crate::{DType, Result, Tensor};

/// Each moves bits of a 10-bit number further apart, until two zeros lie between them.
const SPREADS: [(i32, i32); 4] =
    [(16, 0x0300_00ff), (8, 0x0300_f00f), (4, 0x030c_30c3), (2, 0x0924_9249)];

/// The most points by which outliers are told.
const SAMPLED: usize = 64;

/// Points, with their batch vector if they have one.
pub(super) type Cloud<'a> = (&'a Tensor, Option<&'a Tensor>);

/// The lowest corner and the side of a cube around all points but outliers, which would crowd the
/// others into a few cells.
fn bulk(points: &Tensor) -> Result<[Tensor; 2]> {
    let step = points.shape()[0].div_ceil(SAMPLED) | 1;
    let (sample, _) = points.slice(0, 0, i64::MAX, step)?.sort(0, false)?;
    let skipped = (sample.shape()[0] / 16) as isize;
    let (low, high) = (sample.select(0, skipped)?, sample.select(0, -1 - skipped)?);
    let margin = high.sub(&low)?.amax((), false)?;
    let low = low.sub(&margin)?.maximum(points.amin(0, false)?)?;
    let side = high.add(margin)?.minimum(points.amax(0, false)?)?.sub(&low)?.amax((), false)?;
    Ok([low, side.maximum(f32::MIN_POSITIVE)?])
}

/// A key for each of the points, and for each of the queries on the same curve.
pub(super) fn keys(points: Cloud<'_>, queries: Cloud<'_>) -> Result<[Tensor; 2]> {
    let (device, axes) = (points.0.device(), points.0.shape()[1].min(3));
    let finite = |it: &Tensor| it.narrow(1, 0, axes)?.nan_to_num(0.0, Some(0.0), Some(0.0));
    // Examples may lie far apart, so each is seen from its first point.
    let centred = |(cloud, batch): Cloud<'_>| {
        let Some((batch, all)) = batch.zip(points.1) else { return finite(cloud) };
        let first = super::rank(batch, all, false)?.minimum(all.numel() as i64 - 1)?;
        finite(cloud)?.sub(finite(points.0)?.pick(0, &first.unsqueeze(1)?)?)
    };
    let places = centred(points)?;
    let [low, side] = bulk(&places)?;
    let keys_of = |places: Tensor, batch: Option<&Tensor>| {
        let cells = places.sub(&low)?.div(&side)?.mul(1023)?.clamp(0, 1023)?;
        let mut cells = cells.to_dtype(DType::I32)?;
        for (shift, mask) in SPREADS {
            cells = cells.bitwise_or(cells.bitwise_left_shift(shift)?)?.bitwise_and(mask)?;
        }
        let keys = cells.bitwise_left_shift(Tensor::arange(axes, device)?)?.count(1, false)?;
        let Some((batch, all)) = batch.zip(points.1) else { return Ok(keys) };
        let examples = all.select(0, -1)?.add(1)?;
        let room = examples.full_like(MAX_EXAMPLES as i64)?.div_trunc(&examples)?;
        batch.mul(&room)?.add(keys.div_trunc(examples)?.minimum(room.sub(1)?)?)
    };
    Ok([keys_of(places, points.1)?, keys_of(centred(queries)?, queries.1)?])
}
