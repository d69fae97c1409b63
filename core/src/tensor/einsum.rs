//! Einstein summation, as matrix products of two terms at a time.

use rustc_hash::FxHashMap;

use super::Tensor;
use crate::{
    Error, Result,
    base::{require, sort_by_number},
};

/// The dimensions under `...` come first, numbered from the right and then negated. Letters follow.
type Label = i64;

/// A tensor with a distinct label for each dimension.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

fn parse(text: &str, ndim: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let letters = |text: &str| -> Result<Vec<Label>> {
        let is_valid = text.bytes().all(|it| it.is_ascii_alphabetic());
        require!(is_valid, "einsum", "{text:?} may hold only letters and one ...");
        Ok(text.bytes().map(Label::from).collect())
    };
    let Some((before, after)) = text.split_once("...") else { return letters(text) };
    let (before, after) = (letters(before)?, letters(after)?);
    let named = before.len() + after.len();
    let hidden = ndim(named).saturating_sub(named) as Label;
    Ok(before.into_iter().chain(-hidden..0).chain(after).collect())
}

impl Term {
    /// Takes the diagonal wherever a label stands twice.
    fn new(mut tensor: Tensor, mut labels: Vec<Label>) -> Result<Self> {
        let repeat = |labels: &[Label]| {
            (0..labels.len())
                .find_map(|at| Some((labels[..at].iter().position(|&it| it == labels[at])?, at)))
        };
        while let Some((first, second)) = repeat(&labels) {
            let shape = tensor.shape();
            require!(
                shape[first] == shape[second],
                "einsum",
                "a repeated letter has two sizes in shape {shape:?}"
            );
            tensor = tensor.diagonal(0, first as isize, second as isize)?;
            let label = labels.remove(second);
            labels.remove(first);
            labels.push(label);
        }
        Ok(Self { tensor, labels })
    }

    /// Without the dimensions of size 1 that broadcast. Repeating them would copy the term.
    fn without_broadcast(self, sizes: &FxHashMap<Label, usize>) -> Result<Self> {
        let dims = self.labels.iter().zip(self.tensor.shape());
        let (labels, shape): (_, Vec<usize>) =
            dims.filter(|(it, size)| sizes[it] == **size).unzip();
        Ok(Self { tensor: self.tensor.reshaped(&shape)?, labels })
    }

    fn sum_except(self, is_needed: impl Fn(&Label) -> bool) -> Result<Self> {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&at| !is_needed(&self.labels[at])).collect();
        let tensor = if axes.is_empty() { self.tensor } else { self.tensor.sum(axes, false)? };
        Ok(Self { tensor, labels: self.labels.into_iter().filter(is_needed).collect() })
    }

    fn in_order(&self, labels: &[Label]) -> Tensor {
        let axis = |label| self.labels.iter().position(|it| it == label);
        self.tensor.permuted(&labels.iter().filter_map(axis).collect::<Vec<_>>())
    }

    /// Multiplies, and sums over the labels that are not needed afterwards.
    fn contract(
        self,
        other: Self,
        needed: &[Label],
        sizes: &FxHashMap<Label, usize>,
    ) -> Result<Self> {
        let left = self.sum_except(|it| needed.contains(it) || other.labels.contains(it))?;
        let right = other.sum_except(|it| needed.contains(it) || left.labels.contains(it))?;
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|it| right.labels.contains(it));
        let (batch, depth): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|it| needed.contains(it));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|it| !shared.contains(it)).collect();
        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            let shape = groups.map(|group| group.iter().map(|it| sizes[it]).product());
            term.in_order(&groups.concat()).reshaped(&shape)
        };
        let (a, b) = (
            matrices(&left, [&batch, &rows, &depth])?,
            matrices(&right, [&batch, &depth, &columns])?,
        );
        let product = if depth.is_empty() { a.mul(b)? } else { a.matmul(&b)? };
        let labels = [batch, rows, columns].concat();
        Ok(Self {
            tensor: product.reshaped(&labels.iter().map(|it| sizes[it]).collect::<Vec<_>>())?,
            labels,
        })
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// Sums products by an equation such as `"bij,bjk->bik"`. Without `->`, the result has the
    /// letters that stand once, in alphabetical order. `...` stands for other dimensions.
    pub fn einsum(equation: &str, operands: &[&Self]) -> Result<Self> {
        let compact: String = equation.split_whitespace().collect();
        let (inputs, output) =
            compact.split_once("->").map_or((&compact[..], None), |(a, b)| (a, Some(b)));
        let mismatch = || {
            let shapes: Vec<_> = operands.iter().map(|it| it.shape()).collect();
            Error::invalid("einsum", format!("{equation:?} does not fit the shapes {shapes:?}"))
        };
        if inputs.split(',').count() != operands.len() {
            return Err(mismatch());
        }
        let (mut terms, mut sizes, mut uses) =
            (Vec::new(), FxHashMap::default(), FxHashMap::default());
        for (text, &operand) in inputs.split(',').zip(operands) {
            let labels = parse(text, |_| operand.ndim())?;
            if labels.len() != operand.ndim() {
                return Err(mismatch());
            }
            for (&label, &size) in labels.iter().zip(operand.shape()) {
                *uses.entry(label).or_insert(0usize) += 1;
                match sizes.entry(label).or_insert(size) {
                    known @ 1 => *known = size,
                    known if size == 1 || size == *known => {}
                    _ => return Err(mismatch()),
                }
            }
            terms.push(Term::new(operand.clone(), labels)?);
        }
        let output = match output {
            Some(text) => parse(text, |named| named + sizes.keys().filter(|&&it| it < 0).count())?,
            None => {
                let mut labels: Vec<Label> = uses.keys().copied().collect();
                labels.retain(|label| *label < 0 || uses[label] == 1);
                sort_by_number(&mut labels, |label| label.abs_diff(Label::MIN).into());
                labels
            }
        };
        let is_valid = |(at, label)| sizes.contains_key(label) && !output[..at].contains(label);
        require!(
            output.iter().enumerate().all(is_valid),
            "einsum",
            "the result of {equation:?} has a letter that is new or repeated"
        );

        let mut terms =
            terms.into_iter().map(|it| it.without_broadcast(&sizes)).collect::<Result<Vec<_>>>()?;
        while let Some([first, second]) = smallest_pair(&terms, &output, &sizes) {
            let needed = needed_after(&terms, [first, second], &output);
            let (right, left) = (terms.remove(second), terms.remove(first));
            terms.insert(first, left.contract(right, &needed, &sizes)?);
        }
        let product = terms.pop().ok_or_else(mismatch)?;
        Ok(product.sum_except(|it| output.contains(it))?.in_order(&output))
    }
}

/// The labels that must outlast the product of a pair of terms.
fn needed_after(terms: &[Term], pair: [usize; 2], output: &[Label]) -> Vec<Label> {
    let others = terms.iter().enumerate().filter(|(at, _)| !pair.contains(at));
    others.flat_map(|(_, it)| &it.labels).chain(output).copied().collect()
}

/// The first of the pairs whose product has the fewest elements.
fn smallest_pair(
    terms: &[Term],
    output: &[Label],
    sizes: &FxHashMap<Label, usize>,
) -> Option<[usize; 2]> {
    let pairs = (1..terms.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
    pairs.min_by_key(|&pair| {
        let needed = needed_after(terms, pair, output);
        let is_held = |label: &Label| pair.iter().any(|&at| terms[at].labels.contains(label));
        let kept = sizes.iter().filter(|(label, _)| needed.contains(label) && is_held(label));
        kept.fold(1u64, |count, (_, &size)| count.saturating_mul(size as u64))
    })
}
