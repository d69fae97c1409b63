//! A function of one example, applied to a batch.

use super::{
    flow::{Body, Work, from_list},
    traced::Application,
};
use crate::{Result, Tensor, base::require, device::Usage, tensor::scope::Borrowed};

const OP: &str = "vmap";

/// Applies `function` to each position of the inputs' first dimension, and stacks its results. It takes and gives an
/// array or a `Vec` of tensors. What all examples share, it simply uses.
///
/// `function` is called once, and each of its ops then runs once for the whole batch. It may take gradients, and they flow
/// through it. Each example draws its own random numbers. It cannot read a tensor, or update a buffer.
///
/// ```
/// # use coracle::{Device, Tensor, vmap};
/// # pollster::block_on(async {
/// let rows = Tensor::from_slice(&[1f32, 2., 3., 4.], [2, 2], &Device::cpu())?;
/// let [squares] = vmap(|[row]| Ok([row.dot(&row)?]), [rows])?;
/// assert_eq!(squares.to_vec::<f32>().await?, [5., 25.]);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn vmap<T, U>(function: impl FnOnce(T) -> Result<U>, inputs: T) -> Result<U>
where
    T: AsRef<[Tensor]> + TryFrom<Vec<Tensor>>,
    U: AsRef<[Tensor]> + TryFrom<Vec<Tensor>>,
{
    let work: Work<'_> = Box::new(|example| Ok(function(from_list(OP, example)?)?.as_ref().into()));
    from_list(OP, for_each(work, inputs.as_ref())?)
}

fn for_each(work: Work<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let size = inputs.first().and_then(|it| it.shape().first().copied());
    let agree = size.is_some() && inputs.iter().all(|it| it.shape().first() == size.as_ref());
    require!(agree, OP, "it needs inputs whose first sizes are equal, not {inputs:?}");
    let size = size.unwrap_or_default();
    let example = |it: &Tensor| Tensor::zeros(&it.shape()[1..], it.dtype().computed(), it.device());
    let body = Body::trace(
        OP,
        Usage::Batched,
        &inputs.iter().map(example).collect::<Result<Vec<_>>>()?,
        work,
    )?;
    require!(
        !body.buffers.iter().any(Borrowed::is_changed),
        OP,
        "the function updates a buffer, such as a batch norm's; put its layer in evaluation mode"
    );
    let shapes = body.results.iter().map(|it| [&[size], it.shape()].concat());
    if size == 0 {
        let empty = |(shape, it): (Vec<usize>, &Tensor)| {
            Tensor::zeros(shape, it.dtype().computed(), it.device())
        };
        return shapes.zip(&body.results).map(empty).collect();
    }
    shapes
        .map(|shape| crate::tensor::dims::element_count(OP, &shape))
        .try_for_each(|it| it.map(drop))?;

    let mut operands: Vec<_> = inputs.iter().map(|it| (it.clone(), true)).collect();
    operands.extend(body.buffers.iter().map(|it| (it.buffer.tensor(), false)));
    for device in body.draws.iter().flat_map(|it| [it; 2]) {
        operands.push((Tensor::random_bits(OP, &size, device)?, true));
    }
    let (operands, are_batched): (Vec<_>, _) = operands.into_iter().unzip();
    let mut results = body.function.apply(&operands, &Application::ToEach(size, are_batched))?;
    results.truncate(body.results.len());
    Ok(results)
}
