//! One step of an optimizer, which is taken wholly or not at all.
//!
//! The cells get their new values at once, as lazy graph, since the old ones can be overwritten only
//! when nothing else holds them. A step that fails goes back to those, if they are all still there.

use super::{Optimizer, Terms, optimizer::Member};
use crate::{Device, Error, ErrorKind, Result, Tensor, base::atomically, eval, tensor::WeakTensor};

/// The error of a step after which the parameters are not as they were.
fn halfway(cause: &Error) -> Error {
    const ADVICE: &str = "the step failed and the parameters are lost, so resume from a checkpoint";
    match cause.kind() {
        ErrorKind::Device(cause) => ErrorKind::Device(format!("{cause}; {ADVICE}")),
        ErrorKind::Lost(cause) => ErrorKind::Lost(format!("{ADVICE} ({cause})")),
        _ => ErrorKind::Lost(format!("{ADVICE} ({cause})")),
    }
    .into()
}

impl Optimizer {
    /// The error of a step that was undone, which says so if the old values did not outlast it.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let is_lost = |it: &Tensor| it.node().is_lost();
        let has_lost =
            |it: &Member| is_lost(&it.parameter.tensor()) || it.state.tensors.iter().any(is_lost);
        let is_gone =
            matches!(error.kind(), ErrorKind::Device(_)) || self.members.iter().any(has_lost);
        if is_gone { halfway(&error) } else { error }
    }
}

/// What one member of the optimizer had before. Its new value's graph holds all that until it has run.
struct Before {
    member: usize,
    /// Its gradient, its value, and the tensors of its state.
    tensors: Vec<WeakTensor>,
    /// The id of its new value's node.
    replaced_by: u64,
}

/// If it is dropped unfinished, it undoes what it can. What it cannot undo stays taken, and is computed
/// when it is next needed.
pub(super) struct Step<'a> {
    optimizer: &'a mut Optimizer,
    clears: bool,
    /// Those of the members that are not updated yet.
    grads: Vec<Option<Tensor>>,
    updated: Vec<Before>,
    devices: Vec<Device>,
    is_counted: bool,
}

impl<'a> Step<'a> {
    pub async fn take(optimizer: &'a mut Optimizer, clears: bool) -> Result<()> {
        crate::tensor::scope::refuse_reading()?;
        // Nothing holds this step back on the device, so a compiled call before it must have gone well.
        for member in &optimizer.members {
            member.parameter.tensor().device().settle().await?;
        }
        optimizer.uncount_void_steps();
        // What other threads gather from here on is for the next step.
        let grads = atomically(|| {
            let grads = optimizer.members.iter().map(|member| member.parameter.grad()).collect();
            if clears {
                optimizer.zero_grad();
            }
            grads
        });
        let (updated, devices) = Default::default();
        let mut step = Self { optimizer, clears, grads, updated, devices, is_counted: false };
        let outcome = match step.run().await {
            Ok(()) => Ok(()),
            Err(error) => step.recover(error).await,
        };
        step.updated.clear();
        outcome
    }

    async fn run(&mut self) -> Result<()> {
        let grads: Vec<_> = self.grads.iter().flatten().collect();
        // Otherwise gradients and updates are one program.
        if grads.iter().any(|grad| grad.node().may_fail()) {
            eval(&grads).await?;
        }
        let changed = atomically(|| self.update())?;
        eval(&changed.iter().collect::<Vec<_>>()).await
    }

    /// Gives the cells their new values, and returns those.
    fn update(&mut self) -> Result<Vec<Tensor>> {
        let mut changed = Vec::new();
        for at in 0..self.grads.len() {
            let Some(grad) = &self.grads[at] else { continue };
            let (dtype, device) = (grad.dtype().widened_float(), grad.device());
            let factors = self
                .optimizer
                .factors(at, dtype)
                .map(|it| Tensor::constant(it, &[], dtype, device));
            let member = &mut self.optimizer.members[at];
            let (value, mut moments) = (member.parameter.tensor(), member.state.tensors.clone());
            let tensors =
                [grad, &value].into_iter().chain(&moments).map(Tensor::downgrade).collect();
            let zeros = Tensor::constant(0, value.shape(), value.dtype().widened(), device);
            moments.resize(member.rule.state_names().len(), zeros);
            let terms = Terms { factors, is_taken: None };
            member.parameter.set(&member.rule.update(&value, grad, &mut moments, &terms)?)?;

            let value = member.parameter.tensor();
            self.updated.push(Before { member: at, tensors, replaced_by: value.node().id });
            self.devices.extend((!self.devices.contains(device)).then(|| device.clone()));
            changed.extend([value].into_iter().chain(moments.clone()));
            (member.state.steps, member.state.tensors) = (member.state.steps + 1, moments);
            self.grads[at] = None;
        }
        (self.optimizer.steps, self.is_counted) = (self.optimizer.steps + 1, true);
        Ok(changed)
    }

    async fn recover(&mut self, error: Error) -> Result<()> {
        if let Some(held) = self.hold() {
            for device in &self.devices {
                device.catch_up().await;
            }
            if self.undo(held) {
                return Err(self.optimizer.explain(error));
            }
        }
        // A cancellation harms nothing, so the rest of the step is computed when it is next needed.
        if matches!(error.kind(), ErrorKind::Cancelled) { Ok(()) } else { Err(halfway(&error)) }
    }

    /// All the old tensors, if they are still there. No run that starts later overwrites them, but one
    /// that another thread has started may.
    fn hold(&self) -> Option<Vec<Vec<Tensor>>> {
        let hold = |it: &Before| it.tensors.iter().map(WeakTensor::upgrade).collect();
        self.updated.iter().map(hold).collect()
    }

    /// Says whether it could.
    fn undo(&mut self, held: Vec<Vec<Tensor>>) -> bool {
        atomically(|| {
            let members = &mut self.optimizer.members;
            let is_latest =
                |it: &Before| members[it.member].parameter.tensor().node().id == it.replaced_by;
            if !self.updated.iter().all(is_latest)
                || held.iter().flat_map(|it| &it[1..]).any(|it| it.node().is_lost())
            {
                return false;
            }
            for (before, mut tensors) in self.updated.drain(..).zip(held) {
                let member = &mut members[before.member];
                (member.state.steps, member.state.tensors) =
                    (member.state.steps - 1, tensors.split_off(2));
                member.parameter.put(tensors.remove(1));
                self.grads[before.member] = tensors.pop();
            }
            self.optimizer.steps -= u64::from(std::mem::take(&mut self.is_counted));
            true
        })
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.updated.is_empty()
            && let Some(held) = self.hold()
            && self.devices.iter().all(Device::is_idle)
        {
            self.undo(held);
        }
        let unused =
            self.optimizer.members.iter().zip(self.grads.drain(..)).filter(|_| self.clears);
        atomically(|| {
            for (member, grad) in unused {
                // It came from there, and so it fits.
                let _ = grad.map(|it| member.parameter.add_to_grad(it));
            }
        });
    }
}
