//! Differentiation: backward passes, and the transforms that are made of them.
//!
//! ```
//! # use coracle::{Device, Tensor, autograd::{Backward, grad}};
//! # pollster::block_on(async {
//! let x = Tensor::from_slice(&[3f32], (), &Device::cpu())?.with_grad()?;
//! x.pow(3)?.backward()?;
//! assert_eq!(x.grad().unwrap().item::<f32>().await?, 27.0);
//!
//! let slope = Backward::of(&x.pow(3)?)?.create_graph().grad(&[&x])?;
//! assert_eq!(grad(&slope[0], &[&x])?[0].item::<f32>().await?, 18.0);
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```
//!
//! A backward pass only builds a graph. That is fused, cached and planned like any other, and runs
//! together with the forward pass when something is read.

#[cfg(feature = "anomaly")]
pub(crate) mod anomaly;
#[cfg(feature = "compile")]
mod check;
mod pass;
mod sum;
#[cfg(feature = "compile")]
mod transforms;

use std::sync::Arc;

#[cfg(feature = "anomaly")]
pub use anomaly::{AnomalyWatch, detect_anomaly};
pub use pass::Backward;
#[cfg(feature = "compile")]
pub use {
    check::{GradcheckOptions, gradcheck},
    transforms::{hessian, jacobian, jvp, vjp},
};

use crate::{
    Error, Result, Tensor,
    base::{atomically, lock, require},
    device::Node,
    tensor::tape::{State, Step, with_recording},
};

/// Runs `work` with no op recorded on this thread, so its results need no gradient.
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    with_recording(false, work)
}

/// Runs `work`, and keeps none of its intermediate results for the backward pass, which computes
/// them again. That trades time for memory, and changes no number: random ones repeat too.
///
/// The pager recomputes cheap ops by itself. This is for whole blocks.
///
/// ```
/// # use coracle::{Device, Tensor, autograd::checkpoint};
/// let x = Tensor::from_slice(&[1f32, 2.], 2, &Device::cpu())?.with_grad()?;
/// let [y] = checkpoint(|| Ok([x.exp()?.sin()?.tanh()?]))?;
/// y.sum((), false)?.backward()?;
/// # Ok::<(), coracle::Error>(())
/// ```
pub fn checkpoint<T: AsRef<[Tensor]>>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Node::next_id();
    let results = work()?;
    Node::forget_behind(&results.as_ref().iter().map(Tensor::node).collect::<Vec<_>>(), start);
    Ok(results)
}

/// The gradients of a single number with respect to some tensors. It changes no
/// [`Tensor::grad`]. [`Backward`] has more settings.
pub fn grad(output: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    Backward::of(output)?.grad(inputs)
}

fn gathered(step: &Step) -> Option<Tensor> {
    match &*lock(&step.state) {
        State::Leaf(grad) => grad.clone(),
        _ => None,
    }
}

fn set_gathered(step: &Arc<Step>, grad: Option<Tensor>) {
    let device = grad.as_ref().map(|it| it.device().clone());
    let _before = atomically(|| std::mem::replace(&mut *lock(&step.state), State::Leaf(grad)));
    if let Some(device) = device {
        let step = Arc::downgrade(step);
        super::scope::defer(&device, move || Some(gathered(&*step.upgrade()?)?.node().clone()));
    }
}

/// Adds to a leaf's gradient.
pub(crate) fn gather(step: &Arc<Step>, grad: Tensor) -> Result<()> {
    #[cfg(feature = "anomaly")]
    let _call = anomaly::enter_step(step);
    atomically(|| {
        let sum = gathered(step).map_or_else(|| Ok(grad.clone()), |before| before.add(&grad))?;
        set_gathered(step, Some(sum));
        Ok(())
    })
}

impl Tensor {
    /// The same data as a new leaf, which gathers gradients: PyTorch's `detach().requires_grad_()`.
    pub fn with_grad(&self) -> Result<Self> {
        require!(
            self.dtype().is_inexact(),
            "with_grad",
            "only floats have gradients, not {}",
            self.dtype()
        );
        Ok(self.to_dtype(self.dtype().computed())?.with_new_step(State::Leaf(None)))
    }

    /// Adds the gradient of this single number to the [`grad`](Self::grad) of every leaf behind it.
    /// The next eval on the device computes them. Passes on several threads all count.
    pub fn backward(&self) -> Result<()> {
        Backward::of(self)?.accumulate()
    }

    /// The sum of the gradients that reached this leaf. `None` if none did, or if it is no leaf.
    pub fn grad(&self) -> Option<Self> {
        gathered(self.step()?)
    }

    /// Replaces a leaf's gradient. `None` clears it.
    pub fn set_grad(&self, grad: Option<&Self>) -> Result<()> {
        let leaf = self.step().filter(|step| matches!(*lock(&step.state), State::Leaf(_)));
        let leaf =
            leaf.ok_or_else(|| Error::invalid("set_grad", "the tensor is no leaf; see with_grad"))?;
        crate::tensor::scope::change_gradient(leaf.id)?;
        if let Some(grad) = grad {
            let fits = grad.shape() == self.shape() && grad.device() == self.device();
            require!(fits, "set_grad", "{grad:?} cannot be the gradient of {self:?}");
        }
        set_gathered(leaf, grad.map(|grad| grad.detach().to_dtype(self.dtype())).transpose()?);
        Ok(())
    }
}
