//! The parts of a module that change. Each is a cell that swaps one value for the next, and its
//! clones are the same cell.
//!
//! A function that is being traced works on *twins* of the cells, which its thread alone sees.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering},
};

use crate::{
    DType, Result, Tensor,
    base::{atomically, lock, require},
    device::{Deferred, Node, Verdict},
    tensor::{autograd::gather, scope},
};

/// `new`, made fit to take the place of `old`.
fn replacement(old: &Tensor, new: &Tensor) -> Result<Tensor> {
    require!(
        new.shape() == old.shape() && new.device() == old.device(),
        "set",
        "{new:?} cannot replace {old:?}"
    );
    // An integer from a file must not wrap around.
    let narrows = (new.dtype(), old.dtype()) == (DType::I64, DType::I32);
    let narrowed = if narrows { new.narrowed_on_host("set")? } else { None };
    narrowed.as_ref().unwrap_or(new).detach().to_dtype(old.dtype())?.contiguous()
}

/// A tensor that is trained. Clone it to tie two weights.
#[derive(Clone, Debug)]
pub struct Parameter(Arc<Trained>);

#[derive(Debug)]
struct Trained {
    /// Every value is the same leaf, and so has the same gradient.
    leaf: Mutex<Tensor>,
    is_frozen: AtomicBool,
}

impl Parameter {
    /// Starts from this value.
    pub fn new(value: Tensor) -> Result<Self> {
        let leaf = Mutex::new(value.detach().contiguous()?.with_grad()?);
        Ok(Self(Arc::new(Trained { leaf, is_frozen: false.into() })))
    }

    /// One that is never trained or set, and so holds its value just as it is: in 16 bits, quantised,
    /// or still in its file. It is no part of a module's parameters or state dict, and a compiled
    /// function takes it as it takes any other tensor.
    pub fn constant(value: Tensor) -> Self {
        Self(Arc::new(Trained { leaf: Mutex::new(value.detach()), is_frozen: true.into() }))
    }

    pub(crate) fn is_constant(&self) -> bool {
        !lock(&self.0.leaf).requires_grad()
    }

    /// One that holds these stand-ins, for a trace.
    #[cfg(feature = "compile")]
    pub(crate) fn twin(&self, value: Tensor, grad: Option<Tensor>) -> Self {
        let leaf = Mutex::new(value.with_new_step(crate::tensor::tape::State::Leaf(grad)));
        Self(Arc::new(Trained { leaf, is_frozen: (!self.requires_grad()).into() }))
    }

    /// The leaf that this thread sees, whether it is frozen or not.
    fn leaf(&self) -> Tensor {
        if self.is_constant() {
            return lock(&self.0.leaf).clone();
        }
        // The trace that this fails says so at its end.
        let twin = scope::use_parameter(self.identity(), false).unwrap_or_default();
        lock(&twin.as_ref().unwrap_or(self).0.leaf).clone()
    }

    /// Its value. Gradients flow to it unless it is frozen.
    pub fn tensor(&self) -> Tensor {
        if self.requires_grad() { self.leaf() } else { self.leaf().detach() }
    }

    /// Replaces its value, and keeps its shape, dtype and gradient.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        require!(!self.is_constant(), "set", "the parameter is a constant");
        let twin = scope::use_parameter(self.identity(), true)?;
        twin.as_ref().unwrap_or(self).put(replacement(&self.leaf(), value)?);
        Ok(())
    }

    /// For a value that is known to fit.
    pub(crate) fn put(&self, value: Tensor) {
        atomically(|| {
            let mut leaf = lock(&self.0.leaf);
            *leaf = value.with_step(leaf.step().cloned());
        });
    }

    /// The sum of the gradients since it was last cleared. A frozen parameter has none.
    pub fn grad(&self) -> Option<Tensor> {
        self.tensor().grad()
    }

    /// Replaces its gradient. `None` clears it.
    pub fn set_grad(&self, grad: Option<&Tensor>) -> Result<()> {
        if self.is_constant() {
            require!(grad.is_none(), "set_grad", "the parameter is a constant");
            return Ok(());
        }
        scope::use_parameter(self.identity(), false)?;
        self.leaf().set_grad(grad)
    }

    /// For one that is known to fit.
    pub(crate) fn add_to_grad(&self, grad: Tensor) -> Result<()> {
        gather(self.leaf().step().expect("it is a leaf"), grad)
    }

    /// Clears its gradient.
    pub fn zero_grad(&self) {
        // Only a trace refuses that, and says so at its end.
        let _ = self.set_grad(None);
    }

    /// False if it is frozen.
    pub fn requires_grad(&self) -> bool {
        !self.0.is_frozen.load(Ordering::Relaxed)
    }

    /// With `false` it is frozen: it gets no gradient, no optimizer state and no update. A
    /// [constant](Self::constant) stays frozen.
    pub fn set_requires_grad(&self, requires_grad: bool) {
        self.0.is_frozen.store(!requires_grad || self.is_constant(), Ordering::Relaxed);
        if !requires_grad {
            self.zero_grad();
        }
    }

    /// The same for all clones, and different from that of any other parameter that is alive.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

/// Clones are equal, and no others.
impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

/// A tensor that is saved with a module but not trained, such as a running mean.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<Mutex<Values>>);

#[derive(Debug)]
struct Values {
    latest: Tensor,
    /// Those to go back to, oldest first. They were computed, but all after the first come of compiled
    /// calls that may yet turn out void.
    earlier: Vec<Tensor>,
}

impl Values {
    fn roll_back(&mut self) {
        let sound = self.earlier.iter().rfind(|it| it.node().check_doubt().is_ok());
        self.latest = sound.unwrap_or(&self.earlier[0]).clone();
    }

    fn remember(&mut self, value: Tensor) {
        self.earlier.pop_if(|last| last.node().doubt == value.node().doubt);
        self.earlier.push(value);
        let is_certain = |it: &Tensor| it.node().doubt.as_ref().is_none_or(Verdict::has_passed);
        self.earlier.drain(..self.earlier.iter().rposition(is_certain).unwrap_or(0));
    }
}

impl Deferred for Weak<Mutex<Values>> {
    fn node(&self) -> Option<Arc<Node>> {
        Some(lock(&*self.upgrade()?).latest.node().clone())
    }

    fn can_roll_back(&self) -> bool {
        true
    }

    fn roll_back(&self) {
        if let Some(values) = self.upgrade() {
            lock(&values).roll_back();
        }
    }
}

impl Buffer {
    /// Starts from this value.
    pub fn new(value: Tensor) -> Self {
        Self(Arc::new(Mutex::new(Values { latest: value.detach(), earlier: vec![value.detach()] })))
    }

    /// Its value.
    pub fn tensor(&self) -> Tensor {
        scope::use_buffer(self).unwrap_or_default().as_ref().unwrap_or(self).latest()
    }

    pub(crate) fn latest(&self) -> Tensor {
        let mut values = lock(&self.0);
        if values.latest.node().check_doubt().is_err() {
            values.roll_back();
        }
        values.latest.clone()
    }

    /// For a value that is known to fit, and that no eval need take along.
    #[cfg(feature = "compile")]
    pub(crate) fn put(&self, value: Tensor) {
        atomically(|| lock(&self.0).latest = value);
    }

    #[cfg(feature = "compile")]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Replaces its value, and keeps its shape and dtype.
    ///
    /// The next eval on the device computes it, so a buffer that is never read builds up no graph.
    /// If that meets a bad index, the buffer keeps the value from before.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let twin = scope::use_buffer(self)?;
        let cell = twin.as_ref().unwrap_or(self);
        let value = replacement(&cell.latest(), value)?;
        atomically(|| {
            let mut values = lock(&cell.0);
            let before = std::mem::replace(&mut values.latest, value.clone());
            if before.node().is_ready() {
                values.remember(before);
            }
        });
        scope::defer(value.device(), Arc::downgrade(&cell.0));
        Ok(())
    }
}

/// A field that tells a module whether it is training, as it is at first.
/// [`train`](crate::nn::Module::train) and [`eval`](crate::nn::Module::eval) set it.
#[derive(Clone, Debug, Default)]
pub struct Mode {
    is_evaluating: Arc<AtomicBool>,
}

impl Mode {
    /// Whether the module is training.
    pub fn is_training(&self) -> bool {
        scope::use_mode(self.identity());
        !self.is_evaluating.load(Ordering::Relaxed)
    }

    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.is_evaluating).addr()
    }

    pub(crate) fn set_training(&self, is_training: bool) {
        self.is_evaluating.store(!is_training, Ordering::Relaxed);
    }
}
