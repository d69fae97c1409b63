//! Applies rules to groups of parameters.

use rustc_hash::FxHashSet;

use super::{Rule, Schedule};
use crate::{DType, Error, Result, Tensor, error::require, eval, nn::Parameter};

/// What a rule remembers of one parameter, in f32. It is empty until the first gradient.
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
    pub(crate) rates: Vec<f64>,
    pub(crate) steps: u64,
    schedule: Schedule,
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
        rule.check()?;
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
        Some(self.rates.get(group)? * self.schedule.factor(self.steps))
    }

    /// Sets a group's learning rate, which the schedule then scales. It compiles nothing.
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        let unknown = || Error::invalid("set_lr", format!("there is no group {group}"));
        *self.rates.get_mut(group).ok_or_else(unknown)? = check_rate(lr)?;
        Ok(())
    }

    /// How many steps it has taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Clears the gradients, which otherwise add up from one backward pass to the next.
    pub fn zero_grad(&self) {
        self.members.iter().for_each(|member| member.parameter.zero_grad());
    }

    /// Computes the gradients, and then updates in place each parameter that has one. If the
    /// gradients fail, as on a bad index, no parameter is changed.
    pub async fn step(&mut self) -> Result<()> {
        let grads: Vec<_> = self.members.iter().map(|member| member.parameter.grad()).collect();
        eval(&grads.iter().flatten().collect::<Vec<_>>()).await?;

        let (factor, mut changed) = (self.schedule.factor(self.steps), Vec::new());
        for (Member { parameter, rule, state, group }, grad) in self.members.iter_mut().zip(&grads)
        {
            let Some(grad) = grad else { continue };
            let (value, grad) =
                (parameter.tensor().detach().to_dtype(DType::F32)?, grad.to_dtype(DType::F32)?);
            state.steps += 1;
            parameter.set(&rule.update(&value, &grad, state, self.rates[*group] * factor)?)?;
            changed.push(parameter.tensor());
            changed.extend(state.tensors.iter().cloned());
        }
        self.steps += 1;
        eval(&changed.iter().collect::<Vec<_>>()).await
    }
}
