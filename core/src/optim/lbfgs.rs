//! Limited-memory BFGS. Its vectors stay on the device, and the host reads a few numbers in each iteration.

use std::collections::VecDeque;

use super::line_search::{LineSearch, Probe};
use crate::{Result, Tensor, base::require, nn::Parameter};

const OP: &str = "Lbfgs";

/// The most points that one line search tries.
const MAX_PROBES: usize = 25;

/// The settings of an [`Lbfgs`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LbfgsOptions {
    lr: f64,
    max_iter: usize,
    max_eval: Option<usize>,
    tolerance_grad: f64,
    tolerance_change: f64,
    history_size: usize,
    strong_wolfe: bool,
}

impl Default for LbfgsOptions {
    fn default() -> Self {
        Self {
            lr: 1.0,
            max_iter: 20,
            max_eval: None,
            tolerance_grad: 1e-7,
            tolerance_change: 1e-9,
            history_size: 100,
            strong_wolfe: false,
        }
    }
}

impl LbfgsOptions {
    /// The length of a step, or of the first that a line search tries, in place of 1.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr, ..self }
    }

    /// The most iterations in one [`Lbfgs::step`], in place of 20.
    pub fn max_iter(self, max_iter: usize) -> Self {
        Self { max_iter, ..self }
    }

    /// It stops once no gradient is larger, in place of 1e-7.
    pub fn tolerance_grad(self, tolerance_grad: f64) -> Self {
        Self { tolerance_grad, ..self }
    }

    /// It stops once the loss or the parameters change less, in place of 1e-9.
    pub fn tolerance_change(self, tolerance_change: f64) -> Self {
        Self { tolerance_change, ..self }
    }

    /// How many iterations it remembers, in place of 100. Each takes twice the memory of the parameters.
    pub fn history_size(self, history_size: usize) -> Self {
        Self { history_size, ..self }
    }

    /// Searches along each direction for a step that lowers the loss. Most problems need that.
    pub fn strong_wolfe(self, strong_wolfe: bool) -> Self {
        Self { strong_wolfe, ..self }
    }

    /// It starts no iteration after so many calls of the closure in one step, in place of 1.25 times `max_iter`.
    pub fn max_eval(self, max_eval: usize) -> Self {
        Self { max_eval: Some(max_eval), ..self }
    }
}

/// One iteration: how the parameters and the gradient changed, and the product of the two.
#[derive(Debug)]
struct Change {
    moved: Tensor,
    turned: Tensor,
    curvature: f64,
}

/// The parameters as one vector, and the loss and its gradient there.
#[derive(Clone)]
struct Point {
    place: Tensor,
    loss: f64,
    grad: Tensor,
}

/// Not a trait object, so that a step's future can go to another thread if the closure can.
trait Closure: FnMut() -> Result<Tensor> {}
impl<F: FnMut() -> Result<Tensor>> Closure for F {}

/// An optimizer for smooth losses that are the same at each call. It needs far fewer steps than Adam does there.
///
/// ```
/// use coracle::{Device, Tensor, nn::Parameter, optim::{Lbfgs, LbfgsOptions}};
///
/// # pollster::block_on(async {
/// let x = Parameter::new(Tensor::from_slice(&[3f64], (), &Device::cpu())?)?;
/// let mut optimizer = Lbfgs::new([x.clone()], LbfgsOptions::default().strong_wolfe(true))?;
/// optimizer.step(|| {
///     let loss = x.tensor().sub(1)?.cosh()?;
///     loss.backward().map(|()| loss)
/// }).await?;
/// assert!((x.tensor().item::<f64>().await? - 1.0).abs() < 1e-4);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Lbfgs {
    parameters: Vec<Parameter>,
    options: LbfgsOptions,
    /// Oldest first.
    history: VecDeque<Change>,
    is_fresh: bool,
}

fn flattened(tensors: impl Iterator<Item = Tensor>) -> Result<Tensor> {
    let flat = |it: Tensor| {
        if it.dtype().is_complex() { it.detach().view_as_real() } else { it.detach().widened() }?
            .flatten(0, -1)
    };
    Tensor::cat(&tensors.map(flat).collect::<Result<Vec<_>>>()?, 0)
}

async fn numbers<const N: usize>(tensors: [Tensor; N]) -> Result<[f64; N]> {
    Ok(Tensor::stack(&tensors, 0)?.to_vec().await?.try_into().expect("each is one number"))
}

impl Lbfgs {
    /// For parameters on one device. Those that are frozen now are left out.
    pub fn new(
        parameters: impl IntoIterator<Item = Parameter>,
        options: LbfgsOptions,
    ) -> Result<Self> {
        let parameters: Vec<_> = parameters.into_iter().filter(Parameter::requires_grad).collect();
        require!(
            parameters.iter().any(|it| it.tensor().numel() > 0),
            OP,
            "there is no parameter to train"
        );
        require!(
            (0..parameters.len()).all(|at| !parameters[..at].contains(&parameters[at])),
            OP,
            "a parameter is listed twice"
        );
        super::rules::check_settings(
            &[options.lr, options.tolerance_grad, options.tolerance_change],
            true,
        )?;
        Ok(Self { parameters, options, history: VecDeque::new(), is_fresh: true })
    }

    /// Iterates until it converges or reaches its limits, and gives the loss from before.
    ///
    /// `closure` computes the loss, calls `backward` on it, and returns it. The gradients are cleared before each call.
    /// After an error, the parameters are those of the last iteration that was finished.
    pub async fn step(&mut self, mut closure: impl FnMut() -> Result<Tensor>) -> Result<f64> {
        let place = flattened(self.parameters.iter().map(Parameter::tensor))?;
        let mut point = self.evaluate(place, &mut closure).await?;
        let first_loss = point.loss;
        require!(first_loss.is_finite(), OP, "the loss is {first_loss}");
        let outcome = self.iterate(&mut point, &mut closure).await;
        self.move_to(&point.place)?;
        outcome.map(|()| first_loss)
    }

    fn move_to(&self, place: &Tensor) -> Result<()> {
        let mut start = 0;
        for parameter in &self.parameters {
            let (value, is_complex) = (parameter.tensor(), parameter.tensor().dtype().is_complex());
            let part = place.narrow(0, start, value.numel() * (1 + usize::from(is_complex)))?;
            start += part.numel() as isize;
            let part = if is_complex {
                part.reshape([value.numel(), 2])?.view_as_complex()?
            } else {
                part
            };
            parameter.set(&part.reshape(value.shape())?)?;
        }
        Ok(())
    }

    async fn evaluate(&self, place: Tensor, closure: &mut impl Closure) -> Result<Point> {
        self.move_to(&place)?;
        self.parameters.iter().for_each(Parameter::zero_grad);
        let loss = closure()?;
        require!(
            self.parameters.iter().any(|it| it.grad().is_some()),
            OP,
            "no parameter has a gradient; call backward in the closure"
        );
        let grad = flattened(
            self.parameters.iter().map(|it| it.grad().unwrap_or_else(|| it.tensor().zeros_like())),
        )?;
        Ok(Point { loss: loss.item().await?, place, grad })
    }

    /// The gradient, times the estimate of the inverse Hessian, downhill.
    fn direction(&self, grad: &Tensor) -> Result<Tensor> {
        let dot = |a: &Tensor, b: &Tensor| a.mul(b)?.sum(0, false);
        let (mut direction, mut shares) = (grad.neg()?, Vec::new());
        for Change { moved, turned, curvature } in self.history.iter().rev() {
            let share = dot(moved, &direction)?.div(*curvature)?;
            direction = direction.sub(turned.mul(&share)?)?;
            shares.push(share);
        }
        if let Some(Change { turned, curvature, .. }) = self.history.back() {
            direction = direction.mul(dot(turned, turned)?.rdiv(*curvature)?)?;
        }
        for (Change { moved, turned, curvature }, share) in
            self.history.iter().zip(shares.iter().rev())
        {
            direction =
                direction.add(moved.mul(share.sub(dot(turned, &direction)?.div(*curvature)?)?)?)?;
        }
        Ok(direction)
    }

    async fn iterate(&mut self, point: &mut Point, closure: &mut impl Closure) -> Result<()> {
        let LbfgsOptions { lr, max_iter, max_eval, tolerance_grad, tolerance_change, .. } =
            self.options;
        let mut calls = 1;
        for _ in 0..max_iter {
            let (direction, sizes) = (self.direction(&point.grad)?, point.grad.abs()?);
            let slope = direction.mul(&point.grad)?.sum(0, false)?;
            let [largest, total, slope, reach] =
                numbers([sizes.max()?, sizes.sum(0, false)?, slope, direction.abs()?.max()?])
                    .await?;
            require!(total.is_finite(), OP, "a gradient is not finite");
            if largest <= tolerance_grad || slope > -tolerance_change {
                break;
            }
            let step =
                if std::mem::take(&mut self.is_fresh) { lr * total.recip().min(1.0) } else { lr };
            let start = Probe { step: 0.0, loss: point.loss, slope };
            let search =
                self.options.strong_wolfe.then(|| LineSearch::new(start, tolerance_change / reach));
            let (next, step) =
                self.advance(point, &direction, step, search, &mut calls, closure).await?;
            require!(
                next.loss.is_finite(),
                OP,
                "a step led to a loss of {}; use strong_wolfe, or a lower lr",
                next.loss
            );
            self.remember(direction.mul(step)?, next.grad.sub(&point.grad)?).await?;
            let change = (next.loss - point.loss).abs();
            *point = next;
            if calls >= max_eval.unwrap_or(max_iter.saturating_add(max_iter / 4))
                || step * reach <= tolerance_change
                || change < tolerance_change
            {
                break;
            }
        }
        Ok(())
    }

    /// The next point along a direction, and the step that leads there.
    async fn advance(
        &self,
        from: &Point,
        direction: &Tensor,
        mut step: f64,
        mut search: Option<LineSearch>,
        calls: &mut usize,
        closure: &mut impl Closure,
    ) -> Result<(Point, f64)> {
        let mut best = (from.clone(), 0.0);
        for _ in 0..MAX_PROBES {
            let point = self.evaluate(from.place.add(direction.mul(step)?)?, closure).await?;
            *calls += 1;
            let Some(search) = &mut search else { return Ok((point, step)) };
            let slope = point.grad.mul(direction)?.sum(0, false)?.item().await?;
            let (is_best, next) = search.tell(Probe { step, loss: point.loss, slope });
            if is_best {
                best = (point, step);
            }
            let Some(next) = next else { break };
            step = next;
        }
        Ok(best)
    }

    /// A change along which the loss does not curve upwards would spoil the estimate.
    async fn remember(&mut self, moved: Tensor, turned: Tensor) -> Result<()> {
        let curvature = moved.mul(&turned)?.sum(0, false)?.item().await?;
        if curvature > 1e-10 {
            self.history.push_back(Change { moved, turned, curvature });
            self.history.drain(..self.history.len().saturating_sub(self.options.history_size));
        }
        Ok(())
    }
}
