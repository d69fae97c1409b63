//! The attention kernel takes no mask. But most masks only hide padding or the future, which two numbers
//! can say. Whichever has the mask finds them, the host or the device.

use super::{
    ElementType,
    known::broadcast,
    run::Context,
    value::{Data, Value},
};
use crate::{AttentionOptions, DType, Result, Tensor, base::lock};

/// A score with this added has no weight, whatever it was.
const HIDING: f64 = -1e9;
/// Examples that differ in length get a kernel each.
const MAX_SEPARATE: usize = 16;

/// Query `t` sees the keys up to `position + t`, among the first `keys`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Sight {
    keys: usize,
    position: usize,
}

/// `rows` has, for each query or for all at once, whether it sees each key.
fn sight_of(rows: &[bool], keys: usize) -> Option<Sight> {
    let count = |row: &[bool]| row.iter().take_while(|&&it| it).count();
    let (first, last) = (count(rows.get(..keys)?), count(&rows[rows.len() - keys..]));
    let sight = Sight { keys: last, position: first.checked_sub(1)? };
    let is_as_said = |(at, &sees): (usize, &bool)| {
        sees == (at % keys < sight.keys && at % keys <= sight.position + at / keys)
    };
    rows.iter().enumerate().all(is_as_said).then_some(sight)
}

/// The same on the device, for a mask of [examples, queries, keys].
async fn sights_on_device(mask: &Tensor) -> Result<Option<Vec<Sight>>> {
    let (sees, hides) = match mask.dtype() {
        DType::Bool => (mask.clone(), mask.logical_not()?),
        _ => (mask.eq(0)?, mask.widened()?.le(HIDING)?),
    };
    let [first, last] = [0, -1].map(|row| sees.narrow(1, row, 1)?.count(2, true));
    let [queries, keys] = [1, 2].map(|dim| Tensor::arange(mask.shape()[dim], mask.device()));
    let (first, last) = (first?, last?);
    let is_in_sight = keys?.lt(first.add(queries?.unsqueeze(1)?)?.minimum(&last)?)?;
    let is_as_said = is_in_sight.where_cond(sees, hides)?.all([1, 2], true)?;
    let numbers = Tensor::cat(&[first.mul(is_as_said)?, last], 2)?.to_vec::<i32>().await?;
    let sight = |it: &[i32]| {
        Some(Sight { keys: it[1] as usize, position: (it[0] as usize).checked_sub(1)? })
    };
    Ok(numbers.chunks(2).map(sight).collect())
}

/// Has the device look at a mask. That takes a read, but the layers of a model share one mask.
pub(super) async fn inspect(mask: &Value, context: &Context<'_>) -> Result<()> {
    let Data::Tensor(tensor) = &mask.data else { return Ok(()) };
    let is_last = lock(&context.last_mask).as_ref().is_some_and(|(it, _)| it.is(tensor));
    if is_last || tensor.requires_grad() {
        return Ok(());
    }
    let &[examples, 1, queries @ (1..), keys @ (2..)] = &broadcast(mask.shape(), &[1; 4])?[..]
    else {
        return Ok(());
    };
    let sights = sights_on_device(&tensor.reshape([examples, queries, keys])?).await?;
    *lock(&context.last_mask) = Some((tensor.clone(), sights));
    Ok(())
}

/// One for each example, or one for all.
fn sights(mask: &Value, scores: [usize; 4], context: &Context<'_>) -> Option<Vec<Sight>> {
    let shape = broadcast(mask.shape(), &[1, 1, 1, scores[3]]).ok()?;
    if shape.get(1) != Some(&1) || broadcast(&shape, &scores).ok()? != scores || shape.contains(&0)
    {
        return None;
    }
    let sees = |it: f64| match mask.element {
        ElementType::Bool => Some(it != 0.0),
        _ => (it == 0.0 || it <= HIDING).then_some(it == 0.0),
    };
    let sights = match &mask.data {
        Data::Known(known) => {
            let seen =
                known.expand(&shape).floats().into_iter().map(sees).collect::<Option<Vec<_>>>()?;
            seen.chunks(shape[2] * shape[3])
                .map(|it| sight_of(it, shape[3]))
                .collect::<Option<_>>()?
        }
        Data::Tensor(tensor) => {
            lock(&context.last_mask).clone().filter(|(it, _)| it.is(tensor))?.1?
        }
    };
    if sights.iter().all(|it| *it == sights[0]) {
        return Some(vec![sights[0]]);
    }
    (sights.len() <= MAX_SEPARATE).then_some(sights)
}

/// Attention on [batch, heads, length, size] in the fused kernel, if the mask allows that.
pub(super) fn attend_within(
    mask: Option<&Value>,
    operands: &[Tensor; 3],
    scale: f32,
    context: &Context<'_>,
) -> Result<Option<Tensor>> {
    let ([query, key, value], keys) = (operands, operands[1].shape()[2]);
    let Some(mask) = mask else {
        let options = AttentionOptions::default().scale(scale);
        return query.scaled_dot_product_attention(key, value, &options).map(Some);
    };
    let scores = [query.shape()[0], query.shape()[1], query.shape()[2], keys];
    let Some(sights) = sights(mask, scores, context) else { return Ok(None) };
    let attend = |(at, sight): (usize, &Sight)| {
        let own = |it: &Tensor| {
            if sights.len() == 1 { Ok(it.clone()) } else { it.narrow(0, at as isize, 1) }
        };
        let [key, value] = [key, value].map(|it| own(it)?.narrow(2, 0, sight.keys));
        let options = AttentionOptions::causal_from(sight.position).scale(scale);
        // The kernel's result has tokens before heads, and so has the next op.
        own(query)?.scaled_dot_product_attention(&key?, &value?, &options)?.transpose(1, 2)
    };
    let parts = sights.iter().enumerate().map(attend).collect::<Result<Vec<_>>>()?;
    let joined = if let [only] = &parts[..] { only.clone() } else { Tensor::cat(&parts, 0)? };
    joined.transpose(1, 2).map(Some)
}
