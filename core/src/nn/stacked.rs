//! A linear layer for each of several experts.

use std::sync::OnceLock;

use super::{Module, Parameter, Visitor};
use crate::{Result, Tensor, base::require, tensor::gathered::Groups};

/// The linear layers that [`Experts`](super::Experts) are made of.
#[derive(Debug)]
pub struct StackedLinear {
    weights: Vec<Parameter>,
    bias: Option<Parameter>,
    is_transposed: bool,
    /// Constants that lie in files, as one tensor and as one for each expert. Either is paged apart from the other.
    whole: OnceLock<Option<Tensor>>,
    parts: OnceLock<Option<Vec<Tensor>>>,
}

impl StackedLinear {
    /// Of one weight [experts, outputs, inputs], or of one [outputs, inputs] for each expert. A bias is [experts, outputs].
    pub fn new(weights: Vec<Parameter>, bias: Option<Parameter>) -> Result<Self> {
        Self::of(weights, bias, false)
    }

    /// The same, for matrices of [inputs, outputs].
    pub fn transposed(weights: Vec<Parameter>, bias: Option<Parameter>) -> Result<Self> {
        Self::of(weights, bias, true)
    }

    fn of(weights: Vec<Parameter>, bias: Option<Parameter>, is_transposed: bool) -> Result<Self> {
        let tensors: Vec<_> = weights.iter().map(Parameter::tensor).collect();
        let fits = match &tensors[..] {
            [stack] if stack.ndim() == 3 => stack.numel() > 0,
            [first, rest @ ..] => {
                first.ndim() == 2
                    && first.numel() > 0
                    && rest.iter().all(|it| it.shape() == first.shape())
            }
            [] => false,
        };
        require!(
            fits,
            "StackedLinear",
            "it takes one weight of three dimensions, or matrices of one shape"
        );
        let layer =
            Self { weights, bias, is_transposed, whole: OnceLock::new(), parts: OnceLock::new() };
        let (wanted, bias) = (&layer.shape()[..2], layer.bias.as_ref().map(Parameter::tensor));
        require!(
            bias.is_none_or(|it| it.shape() == wanted),
            "StackedLinear",
            "its bias must have the shape {wanted:?}"
        );
        Ok(layer)
    }

    /// Its experts, outputs and inputs.
    pub fn shape(&self) -> [usize; 3] {
        let first = self.weights[0].tensor();
        let (count, [rows, columns]) = match *first.shape() {
            [count, rows, columns] => (count, [rows, columns]),
            _ => (self.weights.len(), [first.shape()[0], first.shape()[1]]),
        };
        if self.is_transposed { [count, columns, rows] } else { [count, rows, columns] }
    }

    /// Its weights, each as a stack.
    fn stacks(&self) -> Result<Vec<Tensor>> {
        let stack = |it: Tensor| if it.ndim() == 3 { Ok(it) } else { it.unsqueeze(0) };
        self.weights.iter().map(|it| stack(it.tensor())).collect()
    }

    pub(super) fn is_constant(&self) -> bool {
        self.weights.iter().chain(&self.bias).all(Parameter::is_constant)
    }

    /// One tensor of them all, if that takes no computing.
    fn stored_whole(&self) -> Option<&Tensor> {
        let joined = || match &self.stacks().ok()?[..] {
            _ if !self.is_constant() => None,
            [only] => Some(only.clone()),
            all => Tensor::cat_stored(all),
        };
        self.whole.get_or_init(joined).as_ref()
    }

    pub(super) fn is_mapped(&self) -> bool {
        self.stored_whole().is_some_and(Tensor::is_mapped)
    }

    /// The matrix of one expert as [1, .., ..], if it lies in a file.
    pub(super) fn stored_part(&self, expert: usize) -> Option<&Tensor> {
        let apart = || match &self.stacks().ok()?[..] {
            [only] => {
                only.split(1, 0).ok()?.into_iter().map(|it| Tensor::cat_stored(&[it])).collect()
            }
            all => Some(all.to_vec()),
        };
        Some(&self.parts.get_or_init(apart).as_ref()?[expert])
    }

    fn upright(&self, weights: Tensor) -> Result<Tensor> {
        if self.is_transposed { weights.transpose(-2, -1) } else { Ok(weights) }
    }

    pub(super) fn of_groups(&self, groups: &Groups, tiles: &Tensor) -> Result<Tensor> {
        let weights = self
            .stored_whole()
            .map_or_else(|| Tensor::cat(&self.stacks()?, 0), |it| Ok(it.clone()))?;
        groups.linear(
            tiles,
            &self.upright(weights)?,
            self.bias.as_ref().map(Parameter::tensor).as_ref(),
        )
    }

    /// It runs on the device of the rows.
    pub(super) fn of_one(&self, expert: usize, rows: &Tensor) -> Result<Tensor> {
        let row = |all: &Tensor, at: usize| all.to(rows.device())?.select(0, at as isize);
        let weight = match self.stored_part(expert) {
            Some(part) => row(part, 0)?,
            None => row(&self.weights[0].tensor(), expert)?,
        };
        let bias = self.bias.as_ref().map(|it| row(&it.tensor(), expert)).transpose()?;
        rows.linear(&self.upright(weight)?, bias.as_ref())
    }
}

impl Module for StackedLinear {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match &self.weights[..] {
            [only] => visitor.child("weight", only),
            _ => visitor.child("weight", &self.weights),
        }
        visitor.child("bias", &self.bias);
    }
}
