//! A node with its inputs, as a rule sees it.

use std::ops::Deref;

use super::{Rule, fold::fold};
use crate::{
    DType, Device, Result, Tensor,
    onnx::{
        ElementType,
        constants::Constant,
        graph::Node,
        known::Known,
        run::Context,
        value::{Value, position},
    },
};

#[derive(Clone, Copy)]
pub(in crate::onnx) struct Call<'a> {
    node: &'a Node,
    inputs: &'a [Option<Value>],
    pub context: &'a Context<'a>,
    pub device: &'a Device,
}

/// For its attributes.
impl Deref for Call<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, reason = "only products of bytes prepare a weight")
)]
impl<'a> Call<'a> {
    pub fn new(node: &'a Node, inputs: &'a [Option<Value>], context: &'a Context<'a>) -> Self {
        Self { node, inputs, context, device: context.device }
    }

    pub fn run(&self) -> Result<Vec<Value>> {
        if let Some(value) = fold(self) {
            return Ok(vec![value]);
        }
        let value = match self.op.rule {
            Rule::Same(rule) => self.like_first(&rule(self, self.tensor(0)?)?)?,
            Rule::Test(rule) => Value::of(ElementType::Bool, &rule(self, self.tensor(0)?)?)?,
            Rule::One(rule) => rule(self)?,
            Rule::Several(rule) => return rule(self),
            Rule::If | Rule::Loop | Rule::Scan | Rule::SequenceMap => {
                unreachable!("they have graphs to run")
            }
        };
        // An i64 tensor holds it, in which the upper half of the range would count as negative.
        if value.element == ElementType::U64 && value.as_sequence().is_none() {
            let (op, name) = (self.op.name, &self.name);
            let problem = format!("{op} {name:?}: its uint64 result does not fit in 63 bits");
            self.context.doubt(&value.tensor(self.device)?.lt(0)?, problem)?;
        }
        Ok(vec![value])
    }

    pub fn like_first(&self, result: &Tensor) -> Result<Value> {
        Value::of(self.value(0).element, result)
    }

    pub fn given(&self, at: usize) -> Option<&'a Value> {
        self.inputs.get(at)?.as_ref()
    }

    pub fn values(&self) -> impl Iterator<Item = &'a Value> {
        self.inputs.iter().flatten()
    }

    /// An input that is required.
    pub fn value(&self, at: usize) -> &'a Value {
        self.given(at).expect("it was checked")
    }

    /// In its own dtype, so that a 16-bit weight is read in place.
    pub fn stored(&self, at: usize) -> Result<Tensor> {
        self.value(at).tensor(self.device)
    }

    /// In at least 32 bits, so that a result is rounded once.
    pub fn tensor(&self, at: usize) -> Result<Tensor> {
        let stored = self.stored(at)?;
        stored.to_dtype(stored.dtype().widened())
    }

    /// The same, with integers as `f32`.
    pub fn floats(&self, at: usize) -> Result<Tensor> {
        let tensor = self.tensor(at)?;
        if tensor.dtype().is_float() { Ok(tensor) } else { tensor.to_dtype(DType::F32) }
    }

    pub fn optional(&self, at: usize) -> Result<Option<Tensor>> {
        self.given(at).map(|_| self.tensor(at)).transpose()
    }

    /// An input that the table has on the host.
    pub fn known(&self, at: usize) -> Option<&'a Known> {
        self.given(at)?.as_known()
    }

    pub fn list(&self, at: usize) -> Vec<i64> {
        self.known(at).map(Known::ints).unwrap_or_default()
    }

    /// A list that was an attribute, and became an input.
    pub fn list_or(&self, at: usize, attribute: &str) -> Option<Vec<i64>> {
        self.known(at).map(Known::ints).or_else(|| self.ints(attribute).map(Into::into))
    }

    pub fn number(&self, at: usize) -> Result<Option<f64>> {
        let only =
            |it: &Value| it.number().ok_or_else(|| refusal!("input {at} must be one number"));
        self.given(at).map(only).transpose()
    }

    pub fn rank(&self) -> usize {
        self.value(0).shape().len()
    }

    /// An axis of the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        position("axis", self.int("axis", default), self.rank())
    }

    /// Whether an input is the same in every run. One that is left out is.
    pub fn is_fixed(&self, at: usize) -> bool {
        let is_fixed = |&slot: &usize| {
            matches!(self.context.constants[slot], Some(Constant::Fixed(_) | Constant::Bytes(_)))
        };
        self.node.inputs.get(at).into_iter().flatten().all(is_fixed)
    }

    /// What the node makes of its fixed inputs. It is computed once, and then kept like a weight.
    pub fn prepared(&self, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        match self.node.prepared.get() {
            Some(kept) => Ok(kept.clone()),
            None => make().map(|it| self.node.prepared.get_or_init(|| it).clone()),
        }
    }

    pub fn wants(&self, output: usize) -> bool {
        self.outputs.iter().skip(output).any(Option::is_some)
    }
}

/// Distinct axes among `rank`.
pub(super) fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &axis in given {
        let axis = position("axis", axis, rank)?;
        ensure!(!axes.contains(&axis), "the axis {axis} is named twice");
        axes.push(axis);
    }
    Ok(axes)
}

/// With a term that may be absent, such as a bias.
pub(super) fn plus(x: Tensor, term: Option<Tensor>) -> Result<Tensor> {
    match term {
        Some(term) => x.add(term),
        None => Ok(x),
    }
}

/// A vector, shaped to broadcast along one of `rank` axes.
pub(super) fn along(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    vector.reshape(
        (0..rank).map(|it| if it == axis { vector.numel() } else { 1 }).collect::<Vec<_>>(),
    )
}
