//! Walks the tape from outputs back to inputs.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{gather, sum::Sum};
use crate::{
    Error, Result, Tensor,
    base::{atomically, lock, require, sort_by_number},
    tensor::tape::{Link, Pull, Rule, State, Step, with_recording},
};

const NOT_TRACKED: &str = "call with_grad on the inputs, and compute outside no_grad";

/// A backward pass with its settings.
#[derive(Debug)]
#[must_use]
pub struct Backward {
    /// Each output, with the gradient that it starts from.
    seeds: Vec<(Tensor, Tensor)>,
    retain_graph: bool,
    create_graph: bool,
    /// Steps with lower ids count as leaves.
    horizon: u64,
}

impl Backward {
    /// Differentiates a single number.
    pub fn of(output: &Tensor) -> Result<Self> {
        require!(
            output.numel() == 1,
            "backward",
            "shape {:?} is not a single number; reduce it, or use Backward::weighted",
            output.shape()
        );
        require!(!output.dtype().is_complex(), "backward", "the number must be real");
        Self::weighted(&[(output, &output.ones_like())])
    }

    /// Differentiates the sum of `output * weight` over pairs `(output, weight)`.
    pub fn weighted(pairs: &[(&Tensor, &Tensor)]) -> Result<Self> {
        for (output, weight) in pairs {
            require!(
                output.requires_grad(),
                "backward",
                "{output:?} needs no gradient; {NOT_TRACKED}"
            );
            let fits = output.shape() == weight.shape() && output.device() == weight.device();
            require!(fits, "backward", "{weight:?} cannot weight {output:?}");
        }
        let seeds =
            pairs.iter().map(|&(output, weight)| (output.clone(), weight.clone())).collect();
        Ok(Self { seeds, retain_graph: false, create_graph: false, horizon: 0 })
    }

    /// Keeps what the ops saved, so that another pass can go through them.
    pub fn retain_graph(self) -> Self {
        Self { retain_graph: true, ..self }
    }

    /// Records the pass itself, so that the gradients from [`grad`](Self::grad) can be
    /// differentiated. It retains the graph too.
    pub fn create_graph(self) -> Self {
        Self { retain_graph: true, create_graph: true, ..self }
    }

    /// The gradient of each input. One that the outputs do not depend on is an error.
    pub fn grad(self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let ids = inputs.iter().enumerate().map(|(at, input)| {
            let refusal =
                || Error::invalid("grad", format!("input {at} needs no gradient; {NOT_TRACKED}"));
            Ok(input.step().ok_or_else(refusal)?.id)
        });
        let ids = ids.collect::<Result<Vec<_>>>()?;
        let targets: FxHashSet<u64> = ids.iter().copied().collect();
        let oldest = ids.iter().copied().min().unwrap_or(u64::MAX);
        let found = self.run(oldest, &|id, _| targets.contains(&id))?;
        let gradient = |(at, id): (usize, &u64)| {
            let refusal =
                || Error::invalid("grad", format!("the output does not depend on input {at}"));
            let place = found.binary_search_by_key(id, |(step, _)| step.id);
            place.map(|place| found[place].1.clone()).map_err(|_| refusal())
        };
        ids.iter().enumerate().map(gradient).collect()
    }

    /// Adds to the [`Tensor::grad`] of every leaf.
    pub fn accumulate(self) -> Result<()> {
        require!(
            !self.create_graph,
            "backward",
            "leaves keep no graph; use grad with create_graph"
        );
        let found = self.run(0, &|_, state| matches!(state, State::Leaf(_)))?;
        found.iter().try_for_each(|(leaf, _)| crate::tensor::scope::change_gradient(leaf.id))?;
        // The loss is seldom needed by its gradients, but costs next to nothing in their program.
        for (output, _) in &self.seeds {
            output.eval_with_next();
        }
        // A step on another thread takes all of this pass, or none of it.
        atomically(|| found.into_iter().rev().try_for_each(|(leaf, it)| gather(&leaf, it.detach())))
    }

    /// The gradient at each of some steps that it reaches. It looks behind none older than `horizon`.
    #[cfg(feature = "compile")]
    pub(crate) fn grad_at(self, steps: &[u64], horizon: u64) -> Result<Vec<Option<Tensor>>> {
        let targets: FxHashSet<u64> = steps.iter().copied().collect();
        let found = Self { horizon, ..self }.run(0, &|id, _| targets.contains(&id))?;
        let place = |id: &u64| found.binary_search_by_key(id, |(step, _)| step.id).ok();
        Ok(steps.iter().map(|id| place(id).map(|at| found[at].1.clone())).collect())
    }

    /// The steps behind the outputs, down to the id `oldest`, oldest first.
    fn steps(&self, oldest: u64) -> Vec<(Arc<Step>, State)> {
        let (mut steps, mut seen) = (Vec::new(), FxHashSet::default());
        let mut stack: Vec<_> =
            self.seeds.iter().filter_map(|(it, _)| it.step().cloned()).collect();
        while let Some(step) = stack.pop() {
            if step.id >= oldest && seen.insert(step.id) {
                let is_seen_into = step.id >= self.horizon;
                let state =
                    if is_seen_into { lock(&step.state).clone() } else { State::Leaf(None) };
                if let State::Op(link) = &state {
                    stack.extend(link.inputs.iter().flatten().cloned());
                }
                steps.push((step, state));
            }
        }
        sort_by_number(&mut steps, |(step, _)| step.id.into());
        steps
    }

    /// The gradient of each target that the outputs depend on, oldest first.
    fn run(
        &self,
        oldest: u64,
        is_target: &dyn Fn(u64, &State) -> bool,
    ) -> Result<Vec<(Arc<Step>, Tensor)>> {
        let steps = self.steps(oldest);
        let mut leads_to_target = FxHashSet::default();
        let wanted = |link: &Link, leading: &FxHashSet<u64>| -> Vec<bool> {
            link.inputs
                .iter()
                .map(|it| it.as_ref().is_some_and(|it| leading.contains(&it.id)))
                .collect()
        };
        for (step, state) in &steps {
            let id = step.id;
            let has_wanted =
                matches!(state, State::Op(link) if wanted(link, &leads_to_target).contains(&true));
            require!(
                id == oldest && is_target(id, state) || !matches!(state, State::Freed),
                "backward",
                "an earlier pass freed a part of this graph; give that pass retain_graph, or detach \
                 what is carried over"
            );
            if has_wanted || is_target(id, state) {
                leads_to_target.insert(id);
            }
        }

        let (mut found, mut passed, pass) = (Vec::new(), Vec::new(), Step::next_id());
        with_recording(self.create_graph, || -> Result<()> {
            let mut sums: FxHashMap<u64, Sum> = FxHashMap::default();
            for (output, weight) in &self.seeds {
                let step = output.step().expect("seeds are checked");
                #[cfg(feature = "anomaly")]
                let _call = super::anomaly::enter_step(step);
                sums.entry(step.id).or_default().add(step, weight)?;
            }
            for (step, state) in steps.iter().rev().filter(|it| leads_to_target.contains(&it.0.id))
            {
                // A branch or a loop passes nothing to an operand that turns out not to matter.
                let Some(sum) = sums.remove(&step.id) else { continue };
                #[cfg(feature = "anomaly")]
                let _call = super::anomaly::enter_step(step);
                let grad = sum.finish(step)?;
                if is_target(step.id, state) {
                    found.push((step.clone(), grad.clone()));
                }
                let State::Op(link) = state else { continue };
                let wanted = wanted(link, &leads_to_target);
                if wanted.contains(&true) {
                    pass_back(link, &Pull { grad: &grad, wanted: &wanted, step, pass }, &mut sums)?;
                    passed.extend(matches!(link.rule, Rule::Saving(_)).then_some(step));
                }
            }
            Ok(())
        })?;
        if !self.retain_graph {
            passed.into_iter().for_each(|step| *lock(&step.state) = State::Freed);
        }
        found.reverse();
        Ok(found)
    }
}

fn pass_back(link: &Link, pull: &Pull<'_>, sums: &mut FxHashMap<u64, Sum>) -> Result<()> {
    match &link.rule {
        Rule::Part(span) => {
            let input = link.inputs[0].as_ref().expect("its only operand is wanted");
            sums.entry(input.id).or_default().add_part(*span, pull.grad.clone());
        }
        Rule::Stateless(pullback) | Rule::Saving(pullback) => {
            for (input, grad) in link.inputs.iter().zip(pullback(pull)?) {
                if let (Some(input), Some(grad)) = (input, grad) {
                    #[cfg(feature = "anomaly")]
                    super::anomaly::note_gradient(pull.step, input, &grad);
                    sums.entry(input.id).or_default().add(input, &grad)?;
                }
            }
        }
    }
    Ok(())
}
