//! The tape: what each op leaves behind, so that [`autograd`](crate::autograd) can go backwards.
//!
//! A rule is written in tensor ops. So a backward pass is an ordinary lazy graph, and with recording
//! on it can be differentiated again.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use super::{Tensor, view::Span};
use crate::{DType, Result, Shareable, base::lock, ir::graph::Dims};

thread_local! {
    static IS_RECORDING: Cell<bool> = const { Cell::new(true) };
    /// The links that wait for an outer drop to get to them, while there is one.
    static DROPPING: RefCell<Option<Vec<Arc<Link>>>> = const { RefCell::new(None) };
}

pub(crate) fn is_recording() -> bool {
    IS_RECORDING.get()
}

pub(crate) fn with_recording<T>(is_on: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_RECORDING.set(self.0);
        }
    }
    let _restore = Restore(IS_RECORDING.replace(is_on));
    work()
}

/// How one tensor came about. It does not hold the tensor's data.
pub(crate) struct Step {
    /// Higher than that of every step behind it.
    pub id: u64,
    pub shape: Dims,
    pub dtype: DType,
    pub state: Mutex<State>,
    /// In anomaly mode, the call that it is a part of.
    #[cfg(feature = "anomaly")]
    pub call: Option<Arc<super::autograd::anomaly::Call>>,
}

impl Step {
    pub fn next_id() -> u64 {
        static STEPS: AtomicU64 = AtomicU64::new(0);
        STEPS.fetch_add(1, Ordering::Relaxed)
    }
}

#[derive(Clone)]
pub(crate) enum State {
    /// With the gradient that it has gathered.
    Leaf(Option<Tensor>),
    Op(Arc<Link>),
    /// A backward pass let go of the tensors that its rule needs.
    Freed,
}

pub(crate) struct Link {
    /// `None` for an operand that needs no gradient.
    pub inputs: Vec<Option<Arc<Step>>>,
    pub rule: Rule,
}

pub(crate) enum Rule {
    /// The gradient belongs to a part of the operand. Several parts can share one buffer.
    Part(Span),
    /// It holds no tensor, and so outlasts a backward pass.
    Stateless(Box<dyn Pullback>),
    Saving(Box<dyn Pullback>),
}

/// Gives a gradient for each operand that wants one.
pub(crate) trait Pullback: Fn(&Pull<'_>) -> Result<Vec<Option<Tensor>>> + Shareable {}
impl<F: Fn(&Pull<'_>) -> Result<Vec<Option<Tensor>>> + Shareable> Pullback for F {}

/// What a rule is asked.
pub(crate) struct Pull<'a> {
    /// That of the op's result.
    pub grad: &'a Tensor,
    pub wanted: &'a [bool],
    pub step: &'a Arc<Step>,
    /// It tells apart the backward passes that go through one tape at once.
    #[cfg_attr(not(feature = "compile"), expect(dead_code, reason = "branches and loops read it"))]
    pub pass: u64,
}

impl Pull<'_> {
    /// Calls `gradient` with the position of each operand that wants one.
    pub fn each(&self, gradient: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
        self.each_of(&gradient)
    }

    /// It is not generic, so that all rules share one copy of it.
    fn each_of(&self, gradient: &dyn Fn(usize) -> Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
        let wanted = self.wanted.iter().enumerate();
        wanted.map(|(operand, wanted)| wanted.then(|| gradient(operand)).transpose()).collect()
    }

    /// The op's result. A rule saves it detached, since it would otherwise own its own step.
    pub fn result(&self, saved: &Tensor) -> Tensor {
        saved.clone().with_step(Some(self.step.clone()))
    }

    /// The gradients of a fused op, by running its definition in simpler ops.
    pub fn through(
        &self,
        operands: &[Tensor],
        definition: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Vec<Option<Tensor>>> {
        // Aliases keep the operands apart, even if one was computed from another.
        let alias = |it: &Tensor| it.clone().record_stateless(&[it], |grad, _| Ok(grad.clone()));
        let aliases: Vec<Tensor> = with_recording(true, || operands.iter().map(alias).collect());
        let result = with_recording(true, || definition(&aliases))?;
        let wanted = aliases.iter().zip(self.wanted).filter(|(_, wanted)| **wanted);
        let wanted: Vec<_> = wanted.map(|(alias, _)| alias).collect();
        let pass = crate::autograd::Backward::weighted(&[(&result, self.grad)])?.retain_graph();
        let pass = if is_recording() { pass.create_graph() } else { pass };
        let mut found = pass.grad(&wanted)?.into_iter();
        Ok(self.wanted.iter().map(|wanted| wanted.then(|| found.next()).flatten()).collect())
    }
}

impl Drop for Step {
    /// Works through a list, since recursion would overflow the stack on a long tape.
    fn drop(&mut self) {
        let State::Op(link) = std::mem::replace(&mut *lock(&self.state), State::Freed) else {
            return;
        };
        let _ = DROPPING.try_with(|list| {
            let is_outermost = list.borrow().is_none();
            list.borrow_mut().get_or_insert_default().push(link);
            if is_outermost {
                std::iter::from_fn(|| list.borrow_mut().as_mut()?.pop()).for_each(drop);
                list.take();
            }
        });
    }
}

impl Tensor {
    pub(crate) fn step(&self) -> Option<&Arc<Step>> {
        self.0.tape.as_ref()
    }

    pub(crate) fn with_step(mut self, tape: Option<Arc<Step>>) -> Self {
        if tape.is_some() || self.requires_grad() {
            Arc::make_mut(&mut self.0).tape = tape;
        }
        self
    }

    pub(crate) fn with_new_step(self, state: State) -> Self {
        let (id, shape) = (Step::next_id(), Dims::from_slice(self.shape()));
        let step = Step {
            id,
            shape,
            dtype: self.dtype(),
            state: Mutex::new(state),
            #[cfg(feature = "anomaly")]
            call: super::autograd::anomaly::running_call(),
        };
        self.with_step(Some(Arc::new(step)))
    }

    /// Makes this tensor the result of an op, in place of whatever made it. `rule` is called only
    /// if some operand needs a gradient.
    pub(super) fn record_with(self, operands: &[&Self], rule: impl FnOnce() -> Rule) -> Self {
        match self.is_recorded_from(operands) {
            true => self.linked_to(operands, rule()),
            false => self.with_step(None),
        }
    }

    /// This and `linked_to` stand apart from the generic `record_with`, so that all ops share one copy.
    fn is_recorded_from(&self, operands: &[&Self]) -> bool {
        operands.iter().any(|it| it.requires_grad()) && self.dtype().is_inexact() && is_recording()
    }

    fn linked_to(self, operands: &[&Self], rule: Rule) -> Self {
        let inputs = operands.iter().map(|operand| operand.0.tape.clone()).collect();
        self.with_new_step(State::Op(Arc::new(Link { inputs, rule })))
    }

    /// `gradient` takes the result's gradient and an operand's position.
    pub(crate) fn record(
        self,
        operands: &[&Self],
        gradient: impl Fn(&Self, usize) -> Result<Self> + Shareable + 'static,
    ) -> Self {
        self.record_jointly(operands, move |pull| pull.each(|operand| gradient(pull.grad, operand)))
    }

    /// For a `gradient` that holds no tensor.
    pub(super) fn record_stateless(
        self,
        operands: &[&Self],
        gradient: impl Fn(&Self, usize) -> Result<Self> + Shareable + 'static,
    ) -> Self {
        let rule = move |pull: &Pull<'_>| pull.each(|operand| gradient(pull.grad, operand));
        self.record_with(operands, || Rule::Stateless(Box::new(rule)))
    }

    pub(crate) fn record_jointly(
        self,
        operands: &[&Self],
        rule: impl Fn(&Pull<'_>) -> Result<Vec<Option<Self>>> + Shareable + 'static,
    ) -> Self {
        self.record_with(operands, || Rule::Saving(Box::new(rule)))
    }

    /// The same tensor, with a gradient of zero for operands that turn out not to matter.
    pub(crate) fn ignoring(&self, others: &[&Self]) -> Self {
        let shapes: Vec<_> = others.iter().map(|it| it.shape().to_vec()).collect();
        self.clone().record_stateless(&[&[self], others].concat(), move |grad, operand| {
            match operand {
                0 => Ok(grad.clone()),
                _ => Self::zeros(&shapes[operand - 1], grad.dtype(), grad.device()),
            }
        })
    }

    /// The same data, cut off from the ops that made it: no gradient flows back through it.
    #[must_use]
    pub fn detach(&self) -> Self {
        self.clone().with_step(None)
    }

    /// Whether gradients flow to it or through it.
    pub fn requires_grad(&self) -> bool {
        self.0.tape.is_some()
    }
}
