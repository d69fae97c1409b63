//! An optimizer, on one rank or on several.

use std::collections::BTreeMap;

use coracle::{
    nn::Parameter,
    optim::{self, Adam, AdamW, Optimizer, ParameterState, Sgd},
};
use coracle_native::distributed::{DataParallel, ParallelOptions};
use pyo3::prelude::*;

use crate::{
    compiled::{Cell, Compiled},
    distributed::together,
    errors::OrRaise,
    tensor::Wrapped,
    wait::wait,
};

/// The settings of a group of parameters.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub(crate) struct Rule(optim::Rule);

#[pymethods]
impl Rule {
    #[staticmethod]
    fn sgd(lr: f64, momentum: f64, dampening: f64, weight_decay: f64, nesterov: bool) -> Self {
        let rule = Sgd::new(lr).momentum(momentum).dampening(dampening).nesterov(nesterov);
        Self(rule.weight_decay(weight_decay).into())
    }

    #[staticmethod]
    fn adam(
        lr: f64,
        betas: [f64; 2],
        eps: f64,
        weight_decay: f64,
        amsgrad: bool,
        is_decoupled: bool,
    ) -> Self {
        let [first, second] = betas;
        macro_rules! rule {
            ($kind:ident) => {
                $kind::new(lr)
                    .betas(first, second)
                    .eps(eps)
                    .weight_decay(weight_decay)
                    .amsgrad(amsgrad)
                    .into()
            };
        }
        Self(if is_decoupled { rule!(AdamW) } else { rule!(Adam) })
    }
}

/// How often a parameter was updated, and its tensors under PyTorch's names.
type State = (u64, BTreeMap<String, Wrapped>);

fn parameters(cells: &[Cell]) -> PyResult<Vec<Parameter>> {
    cells.iter().map(|it| it.parameter().cloned()).collect()
}

#[pyclass]
pub(crate) struct Trainer(DataParallel<'static>);

#[pymethods]
impl Trainer {
    /// `states` has one for each parameter of each group. Every rank gets those of rank 0, and its weights.
    #[new]
    fn new(
        py: Python<'_>,
        weights: BTreeMap<String, Cell>,
        groups: Vec<(Vec<Cell>, Rule)>,
        states: Vec<State>,
    ) -> PyResult<Self> {
        let (first, others) = groups.split_first().expect("PyTorch refuses an empty optimizer");
        let mut optimizer = Optimizer::new(parameters(&first.0)?, first.1.0).or_raise()?;
        for (cells, rule) in others {
            optimizer.add_group(parameters(cells)?, rule.0).or_raise()?;
        }
        let mut state = optimizer.state();
        let own = |(steps, tensors): State| ParameterState {
            steps,
            tensors: tensors.into_iter().map(|(name, it)| (name, it.0)).collect(),
        };
        state.parameters = states.into_iter().map(own).collect();
        optimizer.set_state(&state).or_raise()?;
        let options = ParallelOptions::default();
        together(py, "the start of training", |world| {
            DataParallel::new(world, &weights, optimizer, options)
        })
        .map(Self)
    }

    fn set_rule(&mut self, group: usize, rule: Rule) -> PyResult<()> {
        self.0.optimizer_mut().set_rule(group, rule.0).or_raise()
    }

    fn states(&self) -> Vec<State> {
        let wrapped = |it: ParameterState| {
            (it.steps, it.tensors.into_iter().map(|(name, it)| (name, Wrapped(it))).collect())
        };
        self.0.optimizer().state().parameters.into_iter().map(wrapped).collect()
    }

    fn zero_grad(&self) {
        self.0.optimizer().zero_grad();
    }

    /// For a lone rank: a function that ends in `backward`, and the update, as one program.
    fn step(
        &mut self,
        py: Python<'_>,
        compiled: &mut Compiled,
        function: Py<PyAny>,
        inputs: Vec<Wrapped>,
        seed: Option<u64>,
    ) -> PyResult<Vec<Wrapped>> {
        let (optimizer, inputs) = (self.0.optimizer_mut(), Wrapped::unwrapped(inputs));
        compiled.tracing(function, seed, |it| wait(py, it.step_with(optimizer, inputs, &[])))
    }

    /// For several ranks: averages the gradients, calls `adjust`, and updates.
    fn step_together(&mut self, py: Python<'_>, adjust: Py<PyAny>) -> PyResult<()> {
        let mut adjusted = Ok(());
        let decide = |_: &Optimizer| {
            adjusted = Python::attach(|py| adjust.call0(py).map(drop));
            Ok(adjusted.is_ok())
        };
        let outcome = together(py, "a training step", |_| self.0.step_if(1, decide));
        adjusted.and(outcome.map(drop))
    }
}

#[pyfunction]
pub(crate) fn clip_grad_norm(cells: Vec<Cell>, max_norm: f64) -> PyResult<()> {
    optim::clip_grad_norm(&parameters(&cells)?, max_norm).map(drop).or_raise()
}
