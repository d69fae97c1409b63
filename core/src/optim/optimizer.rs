//! Applies rules to groups of parameters.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Factors, Rule, Schedule, step::Step};
use crate::{Error, Result, Tensor, base::require, device::Verdict, nn::Parameter};

/// What a rule remembers of one parameter, never in 16 bits. It is empty until the first gradient.
#[derive(Clone, Debug, Default)]
pub(crate) struct State {
    pub steps: u64,
    pub tensors: Vec<Tensor>,
}

#[derive(Debug)]
pub(crate) struct Member {
    pub parameter: Parameter,
    pub rule: Rule,
    pub state: State,
    group: usize,
}

/// Updates parameters from their gradients.
#[derive(Debug)]
pub struct Optimizer {
    pub(crate) members: Vec<Member>,
    /// For each group, before the schedule.
    rates: Vec<f64>,
    pub(crate) steps: u64,
    schedule: Schedule,
    /// The counted steps that may turn out void on the GPU, each with the members that it updates.
    pub(crate) open_steps: Vec<(Verdict, Arc<[usize]>)>,
}

/// All that an [`Optimizer`] has learnt. Its rules and schedule are not part of it.
#[derive(Clone, Debug)]
pub struct OptimizerState {
    /// How many steps it has taken.
    pub steps: u64,
    /// For each group, before the schedule.
    pub learning_rates: Vec<f64>,
    /// In the order of [`Optimizer::parameters`].
    pub parameters: Vec<ParameterState>,
}

/// What a rule remembers of one parameter.
#[derive(Clone, Debug)]
pub struct ParameterState {
    /// How often it was updated.
    pub steps: u64,
    /// In f32, or like a parameter that is wider. They are under PyTorch's names, such as `exp_avg`. There are none before its first update.
    pub tensors: Vec<(String, Tensor)>,
}

impl Member {
    fn state_from(&self, saved: &ParameterState) -> Option<State> {
        let value = self.parameter.tensor();
        let names = if saved.steps == 0 { &[] } else { self.rule.state_names() };
        let mut tensors = Vec::new();
        for name in names {
            let (_, it) = saved.tensors.iter().find(|(other, _)| other == name)?;
            let fits = it.shape() == value.shape() && it.device() == value.device();
            tensors.push((fits && it.dtype() == value.dtype().widened()).then(|| it.detach())?);
        }
        (tensors.len() == saved.tensors.len()).then_some(State { steps: saved.steps, tensors })
    }
}

fn check_rate(lr: f64) -> Result<f64> {
    require!(
        (0.0..f64::INFINITY).contains(&lr),
        "optimizer",
        "the learning rate is {lr}, and must be 0 or more"
    );
    Ok(lr)
}

impl Optimizer {
    /// With one group of parameters, whose number is 0.
    pub fn new(
        parameters: impl IntoIterator<Item = Parameter>,
        rule: impl Into<Rule>,
    ) -> Result<Self> {
        let mut optimizer = Self {
            members: Vec::new(),
            rates: Vec::new(),
            steps: 0,
            schedule: Schedule::constant(),
            open_steps: Vec::new(),
        };
        optimizer.add_group(parameters, rule)?;
        Ok(optimizer)
    }

    /// Adds parameters with a rule of their own, and returns the group's number.
    pub fn add_group(
        &mut self,
        parameters: impl IntoIterator<Item = Parameter>,
        rule: impl Into<Rule>,
    ) -> Result<usize> {
        let (parameters, rule, group) =
            (parameters.into_iter().collect::<Vec<_>>(), rule.into(), self.rates.len());
        rule.check(&parameters)?;
        let mut seen: FxHashSet<_> =
            self.members.iter().map(|it| it.parameter.identity()).collect();
        require!(!parameters.is_empty(), "optimizer", "the list of parameters is empty");
        require!(
            parameters.iter().all(|it| seen.insert(it.identity())),
            "optimizer",
            "a parameter is listed twice"
        );
        self.rates.push(check_rate(rule.lr())?);
        let member = |parameter| Member { parameter, rule, state: State::default(), group };
        self.members.extend(parameters.into_iter().map(member));
        Ok(group)
    }

    /// Scales every group's learning rate by the number of steps taken.
    #[must_use]
    pub fn with_schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// The learning rate of a group's next step, or `None` if there is no such group.
    pub fn lr(&self, group: usize) -> Option<f64> {
        Some(self.rates.get(group)? * self.schedule.factor(self.steps()))
    }

    /// Sets a group's learning rate, which the schedule then scales. It compiles nothing.
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        let unknown = || Error::invalid("set_lr", format!("there is no group {group}"));
        *self.rates.get_mut(group).ok_or_else(unknown)? = check_rate(lr)?;
        Ok(())
    }

    /// Gives a group another rule, with that rule's learning rate. A parameter keeps its state if both rules
    /// have the same tensors, and starts afresh if not. Another momentum of SGD, first beta of Adam or
    /// weight decay of AdamW compiles nothing.
    pub fn set_rule(&mut self, group: usize, rule: impl Into<Rule>) -> Result<()> {
        self.uncount_void_steps();
        let (rule, is_in_group) = (rule.into(), |it: &Member| it.group == group);
        let members = self.members.iter().filter(|it| is_in_group(it));
        rule.check(&members.map(|it| it.parameter.clone()).collect::<Vec<_>>())?;
        self.set_lr(group, rule.lr())?;
        for member in self.members.iter_mut().filter(|it| is_in_group(it)) {
            if member.rule.state_names() != rule.state_names() {
                member.state = State::default();
            }
            member.rule = rule;
        }
        Ok(())
    }

    /// How many steps it has taken.
    pub fn steps(&self) -> u64 {
        self.steps - self.void_steps().count() as u64
    }

    fn void_steps(&self) -> impl Iterator<Item = &[usize]> {
        self.open_steps.iter().filter(|it| it.0.has_failed()).map(|it| &*it.1)
    }

    /// Takes the steps that met a bad index, and those that were queued behind them, off the counts.
    pub(crate) fn uncount_void_steps(&mut self) {
        for (verdict, updated) in self.open_steps.extract_if(.., |it| it.0.outcome().is_some()) {
            if verdict.has_failed() {
                self.steps -= 1;
                for &at in updated.iter() {
                    // Another rule may have cleared the count since.
                    let steps = &mut self.members[at].state.steps;
                    *steps = steps.saturating_sub(1);
                }
            }
        }
    }

    /// Those of all groups, in the order in which they were added.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.members.iter().map(|member| member.parameter.clone()).collect()
    }

    /// The rule of each parameter, and the schedule.
    pub fn settings(&self) -> (Vec<Rule>, &Schedule) {
        (self.members.iter().map(|member| member.rule).collect(), &self.schedule)
    }

    /// Its state. While that is held, the next step cannot work in place.
    pub fn state(&self) -> OptimizerState {
        let of = |(at, Member { rule, state, .. }): (usize, &Member)| {
            let steps = state
                .steps
                .saturating_sub(self.void_steps().filter(|it| it.contains(&at)).count() as u64);
            let names = if steps == 0 { &[] } else { rule.state_names() };
            let names = names.iter().map(|&name| name.into());
            ParameterState { steps, tensors: names.zip(state.tensors.clone()).collect() }
        };
        let parameters = self.members.iter().enumerate().map(of).collect();
        OptimizerState { steps: self.steps(), learning_rates: self.rates.clone(), parameters }
    }

    /// Takes the state of an optimizer that was built in the same way. On an error nothing is changed.
    pub fn set_state(&mut self, state: &OptimizerState) -> Result<()> {
        const OP: &str = "set_state";
        require!(
            state.learning_rates.len() == self.rates.len()
                && state.parameters.len() == self.members.len(),
            OP,
            "the state is that of another optimizer: its groups or parameters differ"
        );
        state.learning_rates.iter().try_for_each(|&lr| check_rate(lr).map(drop))?;
        let mut states = Vec::new();
        for (member, saved) in self.members.iter().zip(&state.parameters) {
            let state = member.state_from(saved);
            require!(
                state.is_some(),
                OP,
                "the state is that of another optimizer: a {:?} needs [{}] like itself, and nothing else",
                member.parameter.tensor(),
                member.rule.state_names().join(", ")
            );
            states.extend(state);
        }
        self.members.iter_mut().zip(states).for_each(|(member, state)| member.state = state);
        self.rates.clone_from(&state.learning_rates);
        (self.steps, self.open_steps) = (state.steps, Vec::new());
        Ok(())
    }

    /// Clears the gradients, which otherwise add up from one backward pass to the next.
    pub fn zero_grad(&self) {
        self.members.iter().for_each(|member| member.parameter.zero_grad());
    }

    /// Updates in place each parameter that has a gradient.
    ///
    /// After an error, as on a bad index or too small a budget, the parameters, their gradients and the
    /// optimizer are as they were. Otherwise the error says to resume from a checkpoint, and is an
    /// [`ErrorKind::Lost`](crate::ErrorKind::Lost) unless the device has failed for good. That happens
    /// when a disk fills up halfway, a GPU is lost, or the second of several devices fails.
    ///
    /// If the future is dropped, the step is taken wholly or not at all, as [`steps`](Self::steps) shows.
    pub async fn step(&mut self) -> Result<()> {
        Step::take(self, false).await
    }

    /// A [`step`](Self::step) that also clears the gradients. They then need not all exist at once:
    /// under a memory budget each is dropped as soon as its parameter is updated.
    pub async fn step_and_zero_grad(&mut self) -> Result<()> {
        Step::take(self, true).await
    }

    /// The bits of those for a member's next update, as floats of this dtype.
    pub(crate) fn factors(&self, member: usize, dtype: crate::DType) -> Factors<u64> {
        let Member { rule, state, group, .. } = &self.members[member];
        let lr = self.rates[*group] * self.schedule.factor(self.steps);
        rule.factors(lr, state.steps + 1)
            .map(|it| crate::Scalar::Float(it).bits(dtype).unwrap_or_default())
    }
}
