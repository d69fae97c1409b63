//! The attention kernel takes no mask. But most masks only hide padding or the future, which two numbers
//! can say. Whichever has the mask finds them, the host or the device.

use super::{
    ElementType,
    known::Known,
    run::{Context, lock},
    value::{Data, Value},
};
use crate::{AttentionOptions, DType, Result, Tensor};

/// A score with this added has no weight, whatever it was.
const HIDING: f64 = -1e9;
/// Examples that differ in length get a kernel each.
const MAX_SEPARATE: usize = 16;

/// Query `t` sees the keys up to `position + t`, among the first `keys`.
#[derive(Clone, Copy, PartialEq)]
struct Sight {
    keys: usize,
    position: usize,
}

/// A mask over so many keys, with a sight for each of its examples if they all have one.
struct Inspected {
    mask: Value,
    keys: usize,
    sights: Option<Vec<Sight>>,
}

/// The layers of a model share their masks, so each is looked at once. A decoder may take turns with
/// one on the host and one on the device.
#[derive(Default)]
pub(super) struct LastMasks {
    on_host: Option<Inspected>,
    on_device: Option<Inspected>,
}

impl Inspected {
    fn is_of(&self, mask: &Value, keys: usize) -> bool {
        self.mask.is(mask) && self.keys == keys
    }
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

/// For a mask of [examples, 1, queries, keys].
fn sights_on_host(mask: &Known, element: ElementType) -> Option<Vec<Sight>> {
    let sees = |it: f64| match element {
        ElementType::Bool => Some(it != 0.0),
        _ => (it == 0.0 || it <= HIDING).then_some(it == 0.0),
    };
    let seen = mask.floats().into_iter().map(sees).collect::<Option<Vec<_>>>()?;
    let (queries, keys) = (mask.shape[2], mask.shape[3]);
    seen.chunks(queries * keys).map(|it| sight_of(it, keys)).collect()
}

/// The same on the device, for a mask of [examples, queries, keys].
async fn sights_on_device(mask: &Tensor) -> Result<Option<Vec<Sight>>> {
    let (sees, hides) = match mask.dtype() {
        DType::Bool => (mask.clone(), mask.logical_not()?),
        _ => (mask.eq(0)?, mask.to_dtype(mask.dtype().widened())?.le(HIDING)?),
    };
    let [first, last] =
        [0, -1].map(|row| sees.narrow(1, row, 1)?.sum(2, true)?.to_dtype(DType::I32));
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

/// Has the device look at a mask, which takes a read.
pub(super) async fn inspect(mask: &Value, context: &Context<'_>) -> Result<()> {
    let Data::Tensor(tensor) = &mask.data else { return Ok(()) };
    let shape = Tensor::broadcast_shapes(mask.shape(), [1; 4])?;
    let &[examples, 1, queries @ (1..), keys @ (2..)] = &shape[..] else { return Ok(()) };
    let is_last =
        lock(&context.last_masks).on_device.as_ref().is_some_and(|it| it.is_of(mask, keys));
    if is_last || tensor.requires_grad() {
        return Ok(());
    }
    let sights = sights_on_device(&tensor.reshape([examples, queries, keys])?).await?;
    lock(&context.last_masks).on_device = Some(Inspected { mask: mask.clone(), keys, sights });
    Ok(())
}

/// One for each example, or one for all.
fn sights(mask: &Value, scores: [usize; 4], context: &Context<'_>) -> Option<Vec<Sight>> {
    let keys = scores[3];
    let shape = Tensor::broadcast_shapes(mask.shape(), [1, 1, 1, keys]).ok()?;
    let fits = Tensor::broadcast_shapes(&shape, scores).ok()? == scores;
    if shape.get(1) != Some(&1) || !fits || shape.contains(&0) {
        return None;
    }
    let mut last = lock(&context.last_masks);
    let inspected = match &mask.data {
        Data::Known(known) => {
            last.on_host.take_if(|it| !it.is_of(mask, keys));
            last.on_host.get_or_insert_with(|| {
                let sights = sights_on_host(&known.expand(&shape), mask.element);
                Inspected { mask: mask.clone(), keys, sights }
            })
        }
        Data::Tensor(_) => last.on_device.as_ref().filter(|it| it.is_of(mask, keys))?,
        Data::Sequence(_) => return None,
    };
    let sights = inspected.sights.clone()?;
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
