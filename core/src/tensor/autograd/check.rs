//! Checks gradients against finite differences.

use super::{no_grad, transforms::Taped};
use crate::{DType, Result, Tensor, base::require};

const OP: &str = "gradcheck";

/// The settings of [`gradcheck`]. With inputs that are all f64, the defaults are PyTorch's: a step of 1e-6, an `atol` of 1e-5
/// and an `rtol` of 1e-3. Otherwise they are 1e-2, 1e-3 and 1e-2.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct GradcheckOptions {
    eps: Option<f64>,
    atol: Option<f64>,
    rtol: Option<f64>,
}

impl GradcheckOptions {
    /// How far each element is moved, both ways.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps: Some(eps), ..self }
    }

    /// A derivative passes if it is within `atol`, plus `rtol` times the finite difference, of that.
    pub fn tolerances(self, atol: f64, rtol: f64) -> Self {
        Self { atol: Some(atol), rtol: Some(rtol), ..self }
    }
}

fn parts(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_complex() { x.view_as_real() } else { Ok(x.clone()) }
}

/// Compares every derivative of the function's result with a central difference. The error names the first that differs.
///
/// It calls the function twice for each element of the inputs, so keep them small. A complex number counts as two.
pub async fn gradcheck(
    mut function: impl FnMut(&[Tensor]) -> Result<Tensor>,
    inputs: &[&Tensor],
    options: GradcheckOptions,
) -> Result<()> {
    let usual = if inputs.iter().all(|it| it.dtype() == DType::F64) {
        [1e-6, 1e-5, 1e-3]
    } else {
        [1e-2, 1e-3, 1e-2]
    };
    let (eps, atol, rtol) = (
        options.eps.unwrap_or(usual[0]),
        options.atol.unwrap_or(usual[1]),
        options.rtol.unwrap_or(usual[2]),
    );
    require!(
        eps > 0.0 && atol >= 0.0 && rtol >= 0.0,
        OP,
        "the step must be positive, and no tolerance negative"
    );
    let reals = inputs.iter().map(|it| parts(&it.detach())).collect::<Result<Vec<_>>>()?;
    let mut on_reals = |reals: &[Tensor]| {
        let given = |(real, it): (&Tensor, &&Tensor)| {
            if it.dtype().is_complex() { real.view_as_complex() } else { Ok(real.clone()) }
        };
        parts(&function(&reals.iter().zip(inputs).map(given).collect::<Result<Vec<_>>>()?)?)
    };
    let taped = Taped::new(OP, &mut on_reals, &reals.iter().collect::<Vec<_>>())?;
    for (input, jacobian) in no_grad(|| taped.jacobians(OP))?.iter().enumerate() {
        let (derivatives, x) = (jacobian.to_vec::<f64>().await?, &reals[input]);
        for element in 0..x.numel() {
            let is_moved =
                Tensor::arange(x.numel(), x.device())?.eq(element as i64)?.reshape(x.shape())?;
            let (mut places, mut values) = (Vec::new(), Vec::new());
            for step in [-eps, eps] {
                let mut moved = reals.clone();
                moved[input] = is_moved.where_cond(x.add(step)?, x)?;
                // The step is what is left of it after rounding.
                places.push(
                    is_moved.where_cond(&moved[input], 0)?.sum((), false)?.item::<f64>().await?,
                );
                values.push(on_reals(&moved)?.to_vec::<f64>().await?);
            }
            for (output, (below, above)) in values[0].iter().zip(&values[1]).enumerate() {
                let (found, wanted) = (
                    derivatives[output * x.numel() + element],
                    (above - below) / (places[1] - places[0]),
                );
                require!(
                    (found - wanted).abs() <= atol + rtol * wanted.abs(),
                    OP,
                    "the derivative of element {output} of the result by element {element} of input {input} is {found}, \
                     but finite differences give {wanted}"
                );
            }
        }
    }
    Ok(())
}
