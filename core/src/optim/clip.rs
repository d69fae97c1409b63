//! Gradient clipping. It is lazy, and so reads nothing back.

use crate::{
    DType, Device, Error, Result, Tensor,
    base::{atomically, require},
    nn::Parameter,
};

pub(super) fn change_grads(
    parameters: &[Parameter],
    change: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<()> {
    let mut with_grads =
        parameters.iter().filter_map(|parameter| Some((parameter, parameter.grad()?)));
    atomically(|| with_grads.try_for_each(|(it, grad)| it.set_grad(Some(&change(grad)?))))
}

/// Scales the gradients so that their joint length is at most `max_norm`. Returns the length before.
pub fn clip_grad_norm(parameters: &[Parameter], max_norm: f64) -> Result<Tensor> {
    const OP: &str = "clip_grad_norm";
    require!(max_norm >= 0.0, OP, "the norm is {max_norm}, and must be 0 or more");
    let first =
        parameters.first().ok_or_else(|| Error::invalid(OP, "the list of parameters is empty"))?;
    atomically(|| scale_to(parameters, max_norm, first.tensor().device()))
}

fn scale_to(parameters: &[Parameter], max_norm: f64, device: &Device) -> Result<Tensor> {
    let mut squares = Tensor::zeros((), DType::F32, device)?;
    for grad in parameters.iter().filter_map(Parameter::grad) {
        let grad = if grad.dtype().is_computed_complex() { grad.abs()? } else { grad };
        squares = squares.add(grad.widened()?.square()?.sum((), false)?.to(squares.device())?)?;
    }
    let norm = squares.sqrt()?;
    let scale = norm.add(1e-6)?.rdiv(max_norm)?.minimum(1)?;
    change_grads(parameters, |grad| {
        grad.mul(scale.to_dtype(grad.dtype().widened_float())?.to(grad.device())?)
    })?;
    Ok(norm)
}

/// Clamps every element of the gradients between `-limit` and `limit`.
pub fn clip_grad_value(parameters: &[Parameter], limit: f64) -> Result<()> {
    require!(limit >= 0.0, "clip_grad_value", "the limit is {limit}, and must be 0 or more");
    change_grads(parameters, |grad| grad.clamp(-limit, limit))
}
