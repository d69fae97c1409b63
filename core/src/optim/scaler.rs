//! Loss scaling, which keeps small gradients within the range of f16.

use super::Optimizer;
use crate::{Result, Tensor, base::require};

/// Multiplies the loss before the backward pass, and divides the gradients before the step. After an
/// overflow it skips the step and halves its scale, and after 2,000 good steps it doubles that.
///
/// It serves one optimizer, so give that all parameters, in groups if need be.
///
/// ```
/// use coracle::{DType, Device, Reduction, Tensor, autocast, nn::*, optim::*};
///
/// # pollster::block_on(async {
/// let device = Device::cpu();
/// let (model, x) = (Linear::new(4, 4, &device)?, Tensor::randn([32, 4], &device)?);
/// let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-2))?;
/// let mut scaler = GradScaler::default();
/// let loss = autocast(DType::F16, || model.forward(&x)?.mse_loss(&x, Reduction::Mean))?;
/// scaler.scale(&loss)?.backward()?;
/// scaler.step(&mut optimizer).await?;
/// optimizer.zero_grad();
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct GradScaler {
    factor: f64,
    good_steps: u64,
    gradients: Gradients,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Gradients {
    Spent,
    Scaled,
    Unscaled,
}

const GROWTH_INTERVAL: u64 = 2000;

impl Default for GradScaler {
    fn default() -> Self {
        Self { factor: 65_536.0, good_steps: 0, gradients: Gradients::Spent }
    }
}

impl GradScaler {
    /// One that goes on from a [`state`](Self::state), or starts with another scale than 65,536.
    pub fn new(scale: f64, good_steps: u64) -> Result<Self> {
        require!(
            scale > 0.0 && (scale as f32).is_normal(),
            "GradScaler",
            "the scale is {scale}, and must be positive and finite"
        );
        Ok(Self { factor: scale, good_steps, gradients: Gradients::Spent })
    }

    /// Its scale, and the steps since that last changed.
    pub fn state(&self) -> (f64, u64) {
        (self.factor, self.good_steps)
    }

    /// The loss to call `backward` on.
    pub fn scale(&mut self, loss: &Tensor) -> Result<Tensor> {
        self.gradients = Gradients::Scaled;
        loss.to_dtype(loss.dtype().widened_float())?.mul(self.factor)
    }

    /// Gives the gradients their true size before the step does, so that they can be clipped.
    pub fn unscale(&mut self, optimizer: &Optimizer) -> Result<()> {
        require!(
            self.gradients == Gradients::Scaled,
            "GradScaler",
            "no loss was scaled since the last unscale or step; a scaler serves one optimizer"
        );
        self.gradients = Gradients::Unscaled;
        super::clip::change_grads(&optimizer.parameters(), |grad| grad.div(self.factor))
    }

    /// Takes a step if all gradients are finite, and says whether they were. It reads one flag back.
    pub async fn step(&mut self, optimizer: &mut Optimizer) -> Result<bool> {
        let is_finite = self.are_finite(optimizer).await?;
        if is_finite {
            optimizer.step().await?;
        }
        Ok(self.adapt(is_finite))
    }

    /// All of [`step`](Self::step) but the step itself, which is the caller's to take if this says so.
    pub async fn approves(&mut self, optimizer: &Optimizer) -> Result<bool> {
        let is_finite = self.are_finite(optimizer).await?;
        Ok(self.adapt(is_finite))
    }

    async fn are_finite(&mut self, optimizer: &Optimizer) -> Result<bool> {
        if self.gradients != Gradients::Unscaled {
            self.unscale(optimizer)?;
        }
        let grads: Vec<_> = optimizer.parameters().iter().filter_map(|it| it.grad()).collect();
        let flag = |it: &Tensor| it.isfinite()?.all((), false)?.to(grads[0].device());
        let flags = grads.iter().map(flag).collect::<Result<Vec<_>>>()?;
        Ok(flags.is_empty() || Tensor::stack(&flags, 0)?.all((), false)?.item().await?)
    }

    fn adapt(&mut self, is_finite: bool) -> bool {
        self.gradients = Gradients::Spent;
        self.good_steps = if is_finite { (self.good_steps + 1) % GROWTH_INTERVAL } else { 0 };
        if self.good_steps == 0 {
            let changed = self.factor * if is_finite { 2.0 } else { 0.5 };
            self.factor = if (changed as f32).is_normal() { changed } else { self.factor };
        }
        is_finite
    }
}
