//! Traces a compiled function once, and makes a recording of the graph.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    changes::Output,
    recording::{Check, OP, Recording, Source, Variable},
    state::{Signature, Slot, State, is_on_host},
};
use crate::{
    DType, Device, Error, Result, Tensor,
    base::require,
    device::{NodeView, Template},
    optim::{Optimizer, Terms},
    tensor::{
        HostCheck,
        late_check::LateChecks,
        scope::{Link, Scope, stand_in},
    },
};

pub(super) type Function<'a> = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + 'a;

/// What calling the function left.
pub(super) struct Draft {
    scope: Scope,
    stand_ins: Vec<(Tensor, Source)>,
    /// The function's results, and then the cells' new values. A gradient may be cleared.
    outputs: Vec<(Option<Slot>, Option<Tensor>)>,
    /// By the id of a node, each with its place among that node's arguments.
    variables: FxHashMap<u64, Vec<(usize, Variable)>>,
    updated: Vec<usize>,
}

impl Draft {
    /// Calls the function with stand-ins in place of the inputs, and twins in place of all cells.
    pub fn of(
        function: &mut Function<'_>,
        inputs: &[Tensor],
        state: &State<'_>,
        signature: &Signature,
    ) -> Result<Self> {
        let mut scope = Scope::new(OP);
        let mut given: Vec<_> = inputs.iter().map(|it| scope.stand_in(it)).collect();
        let on_host = given.iter().zip(inputs).filter(|it| is_on_host(it.1));
        scope.on_host = on_host.map(|it| it.0.node().id).collect();
        let mut stand_ins: Vec<_> = given.iter().cloned().zip((0..).map(Source::Input)).collect();
        for &dtype in &signature.scalars {
            let lacking =
                || Error::invalid(OP, "scalars need an input or a state, for their device");
            let scalar =
                Tensor::constant(0, &[], dtype, state.device.as_ref().ok_or_else(lacking)?);
            scope.scalars.push(scalar.node().id);
            scope.on_host.extend(dtype.is_integer().then_some(scalar.node().id));
            given.push(scalar);
        }
        let (mut twin, slots) = (state.twin(&mut scope, signature), state.slots());
        let before: Vec<_> = slots.into_iter().map(|slot| (slot, twin.get(slot))).collect();
        stand_ins.extend(before.iter().filter_map(|it| Some((it.1.clone()?, Source::Cell(it.0)))));

        let (results, scope) = scope.run(|| function(&given))?;
        let outputs = results.into_iter().map(|it| (None, Some(it))).collect();
        let (variables, updated) = Default::default();
        let mut draft = Self { scope, stand_ins, outputs, variables, updated };
        draft.note_variables(&signature.scalars);
        let members = state.optimizer.as_ref().map_or(0, |it| it.members.len());
        let is_clear = draft.hold_back(&mut twin, &before, members)?;
        if let Some(optimizer) = &state.optimizer {
            draft.update(optimizer, &twin, is_clear.as_ref())?;
        }
        let changed = before.iter().filter(|it| has_changed(&twin, it));
        draft.outputs.extend(changed.map(|&(slot, _)| (Some(slot), twin.get(slot))));
        draft.give_outputs_buffers()?;
        Ok(draft)
    }

    fn vary(&mut self, node: u64, argument: usize, variable: Variable) {
        self.variables.entry(node).or_default().push((argument, variable));
    }

    fn note_variables(&mut self, scalars: &[DType]) {
        for (draw, key) in self.scope.keys.clone().into_iter().enumerate() {
            (0..2).for_each(|half| self.vary(key[half].node().id, 0, Variable::Key(draw, half)));
        }
        for (scalar, dtype) in scalars.iter().enumerate() {
            for word in 0..dtype.lane().words() {
                self.vary(self.scope.scalars[scalar], word, Variable::Word(scalar, *dtype, word));
            }
        }
        for Link { node, argument, scalar, factor } in std::mem::take(&mut self.scope.links) {
            self.vary(node, argument, Variable::Multiple(scalar, factor));
        }
    }

    /// If it has late checks, has each cell keep its value once the flag is raised. Returns whether
    /// that is not so. The gradients of the first `members` are left to the optimizer, which clears them.
    fn hold_back(
        &mut self,
        twin: &mut State<'_>,
        before: &[(Slot, Option<Tensor>)],
        members: usize,
    ) -> Result<Option<Tensor>> {
        let Some(LateChecks { flag_before, flag, is_clear, first_code, .. }) = &self.scope.late
        else {
            return Ok(None);
        };
        for cell @ (slot, old) in before {
            let is_cleared = matches!(*slot, Slot::Gradient(at) if at < members);
            if let Some(new) = twin.get(*slot).filter(|_| has_changed(twin, cell) && !is_cleared) {
                let old = old.clone().unwrap_or_else(|| new.zeros_like());
                twin.put(*slot, Some(is_clear.where_cond(new.detach(), old)?));
            }
        }
        self.stand_ins.push((flag_before.clone(), Source::Cell(Slot::Flag)));
        self.outputs.push((Some(Slot::Flag), Some(flag.clone())));
        let is_clear = is_clear.clone();
        self.vary(first_code.node().id, 0, Variable::FirstCode);
        Ok(Some(is_clear))
    }

    /// Adds the optimizer's step.
    fn update(
        &mut self,
        optimizer: &Optimizer,
        twin: &State<'_>,
        is_taken: Option<&Tensor>,
    ) -> Result<()> {
        for (at, (member, parameter)) in optimizer.members.iter().zip(&twin.parameters).enumerate()
        {
            let (value, Some(grad)) = (parameter.tensor(), parameter.grad()) else {
                continue;
            };
            let slots = (0..member.rule.state_names().len()).map(|it| Slot::Moment(at, it));
            let like_value =
                |_| stand_in(OP, value.shape(), value.dtype().widened(), value.device());
            let mut moments: Vec<_> = slots.clone().map(like_value).collect();
            self.stand_ins.extend(moments.iter().cloned().zip(slots.clone().map(Source::Cell)));
            let factors = std::array::from_fn(|factor| {
                let dtype = value.dtype().widened_float();
                let constant = Tensor::constant(0, &[], dtype, value.device());
                for word in 0..dtype.lane().words() {
                    self.vary(constant.node().id, word, Variable::Factor(at, factor, dtype, word));
                }
                constant
            });
            let terms = Terms { factors, is_taken };
            parameter.set(&member.rule.update(&value, &grad, &mut moments, &terms)?)?;
            parameter.zero_grad();
            self.outputs.extend(slots.map(Some).zip(moments.into_iter().map(Some)));
            self.updated.push(at);
        }
        require!(
            !self.updated.is_empty(),
            OP,
            "no parameter has a gradient; call backward in the function"
        );
        Ok(())
    }

    /// Each result needs a buffer that the program fills, and no two cells share one.
    fn give_outputs_buffers(&mut self) -> Result<()> {
        let mut in_cells = FxHashSet::default();
        for (slot, output) in &mut self.outputs {
            let Some(output) = output else { continue };
            let dense = output.detach().contiguous()?;
            let is_own = (dense.node().id > self.scope.start.node && dense.node().is_pending())
                && (slot.is_none() || in_cells.insert(dense.node().id));
            *output = if is_own { dense } else { dense.copy()? };
        }
        Ok(())
    }

    /// Evaluates, once and for all, what the function takes from outside.
    pub async fn finish(self, device: Option<Device>) -> Result<Recording> {
        let values: Vec<_> = self.outputs.iter().filter_map(|it| it.1.as_ref()).collect();
        let device = device.or(values.first().map(|it| it.device().clone()));
        let device =
            device.ok_or_else(|| Error::invalid(OP, "the function takes and gives nothing"))?;
        for value in &values {
            require!(
                *value.device() == device,
                OP,
                "it runs on {device} alone, and gives {value:?}"
            );
        }
        let roots: Vec<_> = values.iter().filter(|it| it.numel() > 0).map(|it| it.node()).collect();
        let outside = Template::surroundings(OP, &roots, self.scope.start.node)?;
        device.eval(&outside.iter().collect::<Vec<_>>()).await?;
        // A call does not look at its constants, so none may be in doubt.
        if outside.iter().any(|it| it.doubt.is_some()) {
            device.settle().await?;
        }
        let stand_ins = self.stand_ins.iter().filter(|it| it.0.numel() > 0);
        let nodes = stand_ins.clone().map(|it| it.0.node().clone()).collect();
        let (replay, lowered) =
            device.lower(roots.iter().map(|&it| it.clone()).collect(), nodes).await?;

        let sources: FxHashMap<_, _> =
            stand_ins.map(|(it, source)| (it.node().id, *source)).collect();
        let places: FxHashMap<u64, usize> = lowered.results.iter().copied().zip(0..).collect();
        let mut results = vec![(DType::F32, 0); places.len()];
        roots.iter().for_each(|root| results[places[&root.id]] = (root.dtype, root.len));
        let form =
            |it: &Tensor| (places.get(&it.node().id).copied(), it.layout().clone(), it.dtype());
        let variables = lowered.first_arguments.iter().flat_map(|&(id, first)| {
            let own = self.variables.get(&id).into_iter().flatten();
            own.map(move |&(argument, variable)| (first + argument, variable))
        });
        let check = |(view, rule): (NodeView, HostCheck)| match sources.get(&view.node.id) {
            Some(&Source::Input(at)) => Check::Input(at, view.layout, rule),
            _ => {
                let scalar = self.scope.scalars.iter().position(|&it| it == view.node.id);
                Check::Scalar(scalar.expect("the host has no others"), view.layout.len(), rule)
            }
        };
        let is_traced = |slot: &Slot| {
            self.stand_ins.iter().any(|it| matches!(it.1, Source::Cell(cell) if cell == *slot))
        };
        let output = |(slot, value): &(Option<Slot>, Option<Tensor>)| Output {
            slot: *slot,
            value: value.as_ref().map(form),
            is_new_gradient: slot
                .is_some_and(|it| matches!(it, Slot::Gradient(_)) && !is_traced(&it)),
        };
        Ok(Recording {
            replay: Arc::new(replay),
            device,
            outputs: self.outputs.iter().map(output).collect(),
            results,
            variables: variables.collect(),
            sources: lowered.inputs.iter().map(|id| sources[id]).collect(),
            constants: lowered.constants,
            arguments: lowered.arguments,
            draws: self.scope.keys.len(),
            updated: self.updated.into(),
            lookups: self.scope.late.map(|it| it.lookups.into()),
            checks: self.scope.checks.into_iter().map(check).collect(),
        })
    }
}

fn has_changed(twin: &State<'_>, (slot, before): &(Slot, Option<Tensor>)) -> bool {
    twin.node_in(*slot) != before.as_ref().map(|it| it.node().id)
}
