//! The traits of modules and layers.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashSet;

use super::{Buffer, Mode, Parameter};
use crate::{
    DType, Device, Result, Tensor,
    base::{atomically, map_of, require},
};

#[derive(Clone, Copy)]
enum Member<'a> {
    Parameter(&'a Parameter),
    Buffer(&'a Buffer),
    Mode(&'a Mode),
}

/// Walks a module's tree.
pub struct Visitor<'a> {
    path: String,
    found: &'a mut dyn FnMut(&str, Member<'_>),
}

impl Visitor<'_> {
    /// Visits a part of the module. An empty name adds nothing to the names inside that part.
    pub fn child(&mut self, name: &str, child: &dyn Module) {
        let length = self.path.len();
        if length > 0 && !name.is_empty() {
            self.path.push('.');
        }
        self.path += name;
        child.visit(self);
        self.path.truncate(length);
    }
}

/// What `pick` makes of the members that it likes, with their names.
fn collect<T>(
    module: &(impl Module + ?Sized),
    mut pick: impl FnMut(Member<'_>) -> Option<T>,
) -> Vec<(String, T)> {
    let mut picked = Vec::new();
    let found = &mut |name: &str, member: Member<'_>| {
        picked.extend(pick(member).map(|it| (name.into(), it)))
    };
    module.visit(&mut Visitor { path: String::new(), found });
    picked
}

pub(crate) fn modes(module: &(impl Module + ?Sized)) -> Vec<Mode> {
    let mode =
        |member: Member<'_>| if let Member::Mode(it) = member { Some(it.clone()) } else { None };
    collect(module, mode).into_iter().map(|(_, mode)| mode).collect()
}

fn set_training(module: &(impl Module + ?Sized), is_training: bool) {
    modes(module).iter().for_each(|mode| mode.set_training(is_training));
}

/// Puts `state` into the cells of a module whose state is `own`. It is not generic, so that all modules share one copy of it.
fn load(
    state: &BTreeMap<String, Tensor>,
    own: &BTreeMap<String, Tensor>,
    parameters: &[(String, Parameter)],
    buffers: &[(String, Buffer)],
) -> Result<()> {
    const OP: &str = "load_state_dict";
    let given = parameters.iter().filter(|(name, _)| state.contains_key(name));
    let given: FxHashSet<_> = given.map(|(_, parameter)| parameter.identity()).collect();
    let covered = parameters.iter().filter(|(_, parameter)| given.contains(&parameter.identity()));
    let covered: FxHashSet<_> = covered.map(|(name, _)| name).collect();
    let missing: Vec<_> =
        own.keys().filter(|it| !state.contains_key(*it) && !covered.contains(it)).collect();
    let unexpected: Vec<_> = state.keys().filter(|name| !own.contains_key(*name)).collect();
    require!(
        missing.is_empty() && unexpected.is_empty(),
        OP,
        "the state is that of another model: it lacks {missing:?}, and has {unexpected:?} too many"
    );
    for (name, new) in state {
        let old = &own[name];
        let kind = |it: &Tensor| (it.dtype().is_inexact(), it.dtype().is_complex());
        require!(
            new.shape() == old.shape() && kind(new) == kind(old),
            OP,
            "{name} is {new:?}, and must be like {old:?}"
        );
        if new.dtype() == crate::DType::F64 && old.dtype() != new.dtype() {
            tracing::warn!("tensor {name} holds f64 numbers, which are rounded to {}", old.dtype());
        }
    }
    let new = |name: &String| state[name].to(own[name].device());
    atomically(|| {
        for (name, parameter) in parameters.iter().filter(|(name, _)| state.contains_key(name)) {
            parameter.set(&new(name)?)?;
        }
        buffers.iter().try_for_each(|(name, buffer)| buffer.set(&new(name)?))
    })
}

/// Something with named parameters and buffers. Derive it, and call the rest.
pub trait Module {
    /// Calls [`Visitor::child`] for each part.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Each parameter once, under its first name.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let mut seen = FxHashSet::default();
        collect(self, |member| match member {
            Member::Parameter(it) if seen.insert(it.identity()) => Some(it.clone()),
            _ => None,
        })
    }

    /// Each parameter once.
    fn parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// The buffers, with their names.
    fn named_buffers(&self) -> Vec<(String, Buffer)> {
        collect(
            self,
            |member| if let Member::Buffer(it) = member { Some(it.clone()) } else { None },
        )
    }

    /// The values of all parameters and buffers, under all their names.
    fn state_dict(&self) -> BTreeMap<String, Tensor> {
        let value = |member: Member<'_>| match member {
            Member::Parameter(it) => Some(it.tensor().detach()),
            Member::Buffer(it) => Some(it.tensor()),
            Member::Mode(_) => None,
        };
        // A step on another thread is in it wholly, or not at all.
        map_of(atomically(|| collect(self, value)))
    }

    /// Takes new values, whose names and shapes must be just those of [`state_dict`](Self::state_dict).
    /// A tied parameter needs only one of its names. Values may be on any device. On an error nothing is changed.
    fn load_state_dict(&self, state: &BTreeMap<String, Tensor>) -> Result<()> {
        let parameter =
            |it: Member<'_>| if let Member::Parameter(it) = it { Some(it.clone()) } else { None };
        load(state, &self.state_dict(), &collect(self, parameter), &self.named_buffers())
    }

    /// Turns on dropout, and has batch norms use and gather the batch's statistics.
    fn train(&self) {
        set_training(self, true);
    }

    /// The opposite of [`train`](Self::train). It does not stop the recording of gradients:
    /// [`no_grad`](crate::autograd::no_grad) does.
    fn eval(&self) {
        set_training(self, false);
    }

    /// Freezes all parameters with `false`, and thaws them with `true`.
    fn requires_grad_(&self, requires_grad: bool) {
        self.parameters().iter().for_each(|parameter| parameter.set_requires_grad(requires_grad));
    }

    /// Clears all gradients.
    fn zero_grad(&self) {
        self.parameters().iter().for_each(Parameter::zero_grad);
    }
}

/// A module that takes one tensor and gives one.
pub trait Layer: Module {
    /// Applies it.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

macro_rules! members {
    ($($type:ident),*) => {$(
        impl Module for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                (visitor.found)(&visitor.path, Member::$type(self));
            }
        }
    )*};
}
members!(Buffer, Mode);

impl Module for Parameter {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        if !self.is_constant() {
            (visitor.found)(&visitor.path, Member::Parameter(self));
        }
    }
}

macro_rules! settings {
    ($($type:ty),*) => {$(
        impl Module for $type {
            fn visit(&self, _: &mut Visitor<'_>) {}
        }
    )*};
}
settings!(bool, u8, i32, u32, i64, u64, isize, usize, f32, f64, String, DType, Device);

macro_rules! containers {
    ($(impl[$($parameter:tt)*] $type:ty: |$this:ident| $children:expr;)*) => {$(
        impl<$($parameter)*> Module for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                let $this = self;
                $children.for_each(|(name, child)| visitor.child(&name.to_string(), child));
            }
        }
    )*};
}
containers! {
    impl[M: Module] Option<M>: |it| it.iter().map(|child| ("", child));
    impl[M: Module] Vec<M>: |it| it.iter().enumerate();
    impl[M: Module, const N: usize] [M; N]: |it| it.iter().enumerate();
    impl[K: ToString, M: Module] BTreeMap<K, M>: |it| it.iter();
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        (**self).visit(visitor);
    }
}

impl<M: Module + ?Sized> Module for Arc<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        (**self).visit(visitor);
    }
}
