//! Derivatives of functions. Each calls its function once, and builds a graph that can be differentiated in turn.

use super::Backward;
use crate::{
    Result, Tensor,
    base::require,
    tensor::tape::{is_recording, with_recording},
    vmap,
};

/// A function's result, with a tape from its own inputs on.
pub(super) struct Taped {
    pub inputs: Vec<Tensor>,
    pub output: Tensor,
}

impl Taped {
    pub fn new(
        op: &'static str,
        function: impl FnOnce(&[Tensor]) -> Result<Tensor>,
        inputs: &[&Tensor],
    ) -> Result<Self> {
        require!(
            inputs.iter().all(|it| it.dtype().is_inexact()),
            op,
            "only floats have derivatives, not {inputs:?}"
        );
        with_recording(true, || {
            // An input that has a tape keeps it, so that transforms nest.
            let own = |it: &&Tensor| {
                if it.requires_grad() { Ok(it.ignoring(&[])) } else { it.with_grad() }
            };
            let inputs = inputs.iter().map(own).collect::<Result<Vec<_>>>()?;
            Ok(Self { output: function(&inputs)?, inputs })
        })
    }

    /// The gradient of `output * weight` for each input, which is zeros for one that does not matter.
    pub fn pull_back(&self, weight: &Tensor) -> Result<Vec<Tensor>> {
        gradients(&[(&self.output, weight)], &self.inputs)
    }

    /// The result for the caller, who may not be recording.
    fn into_output(self) -> Tensor {
        if is_recording() { self.output } else { self.output.detach() }
    }

    /// For each input, the derivatives of all outputs, as [outputs.., inputs..].
    pub fn jacobians(&self, op: &'static str) -> Result<Vec<Tensor>> {
        let output = &self.output;
        require!(
            output.dtype().is_float(),
            op,
            "the function must give real floats, not {output:?}"
        );
        let units = Tensor::eye(output.numel(), output.dtype().computed(), output.device())?;
        let rows: Vec<_> = vmap(
            |[unit]| self.pull_back(&unit),
            [units.reshape([&[output.numel()], output.shape()].concat())?],
        )?;
        rows.iter().map(|it| it.reshape([output.shape(), &it.shape()[1..]].concat())).collect()
    }
}

fn gradients(weighted: &[(&Tensor, &Tensor)], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let weighted: Vec<_> =
        weighted.iter().copied().filter(|(output, _)| output.requires_grad()).collect();
    let pass = Backward::weighted(&weighted)?;
    let pass = if is_recording() { pass.create_graph() } else { pass.retain_graph() };
    let steps: Vec<_> = inputs.iter().filter_map(|it| Some(it.step()?.id)).collect();
    let found = pass.grad_at(&steps, steps.iter().copied().min().unwrap_or(u64::MAX))?;
    Ok(found
        .into_iter()
        .zip(inputs)
        .map(|(grad, input)| grad.unwrap_or_else(|| input.zeros_like()))
        .collect())
}

/// The function's result, and the gradients of the sum of that times `weight`.
pub fn vjp(
    function: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    inputs: &[&Tensor],
    weight: &Tensor,
) -> Result<(Tensor, Vec<Tensor>)> {
    let taped = Taped::new("vjp", function, inputs)?;
    require!(
        weight.shape() == taped.output.shape(),
        "vjp",
        "{weight:?} cannot weight {:?}",
        taped.output
    );
    let grads = taped.pull_back(weight)?;
    Ok((taped.into_output(), grads))
}

/// The function's result, and how fast that changes as the inputs move along `tangents`.
pub fn jvp(
    function: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    inputs: &[&Tensor],
    tangents: &[&Tensor],
) -> Result<(Tensor, Tensor)> {
    let fit = inputs.iter().map(|it| it.shape()).eq(tangents.iter().map(|it| it.shape()));
    require!(fit, "jvp", "the tangents {tangents:?} must have the shapes of the inputs {inputs:?}");
    let taped = Taped::new("jvp", function, inputs)?;
    // A backward pass is linear in its weights, so a pass back through it goes forwards. What their values
    // would have led to is never needed, and so never runs.
    let weight = taped.output.ones_like().with_grad()?;
    let grads = with_recording(true, || taped.pull_back(&weight))?;
    let mut slopes =
        gradients(&grads.iter().zip(tangents.iter().copied()).collect::<Vec<_>>(), &[weight])?;
    Ok((taped.into_output(), slopes.remove(0)))
}

/// The derivative of each element of the function's result by each of `x`. Its shape is that of the result, and then that
/// of `x`.
///
/// ```
/// # use coracle::{Device, Tensor, autograd::jacobian};
/// # pollster::block_on(async {
/// let x = Tensor::from_slice(&[2f32, 3.], 2, &Device::cpu())?;
/// assert_eq!(jacobian(|x| x.cumprod(0), &x)?.to_vec::<f32>().await?, [1., 0., 3., 2.]);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn jacobian(function: impl FnOnce(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    Ok(Taped::new("jacobian", |inputs| function(&inputs[0]), &[x])?
        .jacobians("jacobian")?
        .remove(0))
}

/// The second derivatives of the function's result. Its shape is that of the result, and then that of `x` twice.
pub fn hessian(function: impl FnOnce(&Tensor) -> Result<Tensor>, x: &Tensor) -> Result<Tensor> {
    jacobian(|x| jacobian(function, x), x)
}
