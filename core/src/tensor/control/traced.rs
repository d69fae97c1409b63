//! A function as the graph that it made of stand-ins. Applying it copies that graph.
//!
//! Its gradient is another such function, which is traced when a backward pass first needs it. That
//! computes the forward work again from the inputs, so a loop saves only what it carries.

use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    DType, Result, Tensor,
    base::lock,
    device::{Template, Usage},
    tensor::{
        autograd::Backward,
        scope::{Start, stand_in},
        tape::{Link, Pull, Rule, State, Step, is_recording},
    },
};

pub(super) struct Traced {
    op: &'static str,
    start: Start,
    usage: Usage,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// The steps from outside that gradients flow to, such as those of parameters.
    captured: Vec<Arc<Step>>,
    template: Template,
    pullbacks: Mutex<Vec<(Demand, Arc<Pullback>)>>,
}

/// How a function is applied.
#[derive(Clone)]
pub(super) enum Application {
    /// While the 0-d gate is false, it meets no bad index and all its gradients are zeros.
    Once(Option<Tensor>),
    /// To so many examples. The results have them as their first dimension, and so do the inputs for which it says so.
    ToEach(usize, Vec<bool>),
}

/// What a backward pass asks.
#[derive(PartialEq)]
struct Demand {
    /// For each output, whether it has a gradient.
    given: Vec<bool>,
    /// For each input and then each captured step.
    wanted: Vec<bool>,
    is_recorded: bool,
}

struct Pullback {
    /// From the inputs and the given gradients to those that were found.
    function: Arc<Traced>,
    is_found: Vec<bool>,
}

fn steps_before(outputs: &[Tensor], start: u64) -> Vec<Arc<Step>> {
    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    let mut stack: Vec<_> = outputs.iter().filter_map(|it| it.step().cloned()).collect();
    while let Some(step) = stack.pop() {
        if !seen.insert(step.id) {
            continue;
        }
        if step.id < start {
            found.push(step);
        } else if let State::Op(link) = &*lock(&step.state) {
            stack.extend(link.inputs.iter().flatten().cloned());
        }
    }
    found
}

fn summed_over_examples(grads: &Tensor) -> Result<Tensor> {
    let Some(sum) = grads.0.view.summed_products() else { return grads.widened()?.sum(0, false) };
    let shape = grads.shape().to_vec();
    let sum = Tensor::showing(sum.node, sum.layout, grads.device());
    Ok(sum.record_stateless(&[grads], move |grad, _| Ok(grad.broadcast(&shape))))
}

/// A stand-in that gathers gradients, if any can be recorded.
pub(super) fn differentiable(stand_in: Tensor) -> Result<Tensor> {
    if is_recording() && stand_in.dtype().is_inexact() {
        stand_in.with_grad()
    } else {
        Ok(stand_in)
    }
}

impl Traced {
    pub fn new(
        op: &'static str,
        start: Start,
        usage: Usage,
        inputs: Vec<Tensor>,
        outputs: Vec<Tensor>,
    ) -> Result<Arc<Self>> {
        let roots: Vec<_> = outputs.iter().map(Tensor::node).collect();
        let holes = inputs.iter().map(|it| it.node().id).collect();
        let template = Template::new(op, &roots, holes, start.node, usage)?;
        let (captured, pullbacks) = (steps_before(&outputs, start.step), Mutex::default());
        Ok(Arc::new(Self { op, start, usage, inputs, outputs, captured, template, pullbacks }))
    }

    /// How many nodes each application adds to the graph.
    pub fn nodes(&self) -> usize {
        self.template.nodes()
    }

    /// Whether a gradient can flow through it, to these inputs or to what it uses.
    pub fn passes_gradients(&self, inputs: &[Tensor]) -> bool {
        is_recording() && (!self.captured.is_empty() || inputs.iter().any(Tensor::requires_grad))
    }

    fn copy(&self, inputs: &[Tensor], how: &Application) -> Vec<Tensor> {
        let fills = inputs.iter().map(|it| it.node().clone());
        let views: Vec<_> = match how {
            Application::Once(gate) => {
                let copies =
                    self.template.copy(fills.collect(), gate.as_ref().map(|it| &it.0.view));
                let copy = |it: &Tensor| {
                    (copies.get(&it.node().id).unwrap_or(it.node()).clone(), it.layout().clone())
                };
                self.outputs.iter().map(copy).collect()
            }
            Application::ToEach(size, are_batched) => {
                let results: Vec<_> = self.outputs.iter().map(|it| it.0.view.clone()).collect();
                let copies = self.template.copy_for_batch(
                    fills.zip(are_batched.iter().copied()).collect(),
                    *size,
                    &results,
                );
                copies.into_iter().map(|it| (it.node, it.layout)).collect()
            }
        };
        views
            .into_iter()
            .zip(&self.outputs)
            .map(|((node, layout), it)| Tensor::showing(node, layout, it.device()))
            .collect()
    }

    pub fn apply(self: &Arc<Self>, inputs: &[Tensor], how: &Application) -> Result<Vec<Tensor>> {
        // A constant fills a hole of one element as it is.
        let is_single = |it: &Tensor| it.numel() == 1 && it.node().len == 1;
        let dense =
            inputs.iter().map(|it| if is_single(it) { Ok(it.clone()) } else { it.contiguous() });
        let inputs = dense.collect::<Result<Vec<_>>>()?;
        let outputs = self.copy(&inputs, how);
        if outputs.is_empty() || !self.passes_gradients(&inputs) {
            return Ok(outputs);
        }
        let steps = inputs.iter().map(|it| it.step().cloned());
        let steps = steps.chain(self.captured.iter().cloned().map(Some)).collect();

        // A step of the tape has one result. So the outputs leave their gradients here, for a joint step
        // behind them all. Each pass has its own, as several threads may go through at once.
        let left = Arc::new(Mutex::new(FxHashMap::<(u64, usize), Tensor>::default()));
        let (this, how, gathered) = (self.clone(), how.clone(), left.clone());
        let rule = Rule::Saving(Box::new(move |pull: &Pull<'_>| {
            let take = |at| lock(&gathered).remove(&(pull.pass, at));
            let grads = (0..this.outputs.len()).map(take).collect();
            this.pull_back(&inputs, grads, pull.wanted, &how)
        }));
        let token = Tensor::constant(0, &[], DType::F32, outputs[0].device());
        let joint = token.clone().with_new_step(State::Op(Arc::new(Link { inputs: steps, rule })));
        let recorded = outputs.into_iter().enumerate().map(|(at, output)| {
            let (left, token) = (left.clone(), token.clone());
            let leave = move |pull: &Pull<'_>| {
                lock(&left).insert((pull.pass, at), pull.grad.clone());
                pull.each(|_| Ok(token.clone()))
            };
            match self.outputs[at].requires_grad() {
                true => output.record_jointly(&[&joint], leave),
                false => output,
            }
        });
        Ok(recorded.collect())
    }

    fn pull_back(
        &self,
        inputs: &[Tensor],
        grads: Vec<Option<Tensor>>,
        wanted: &[bool],
        how: &Application,
    ) -> Result<Vec<Option<Tensor>>> {
        let given = grads.iter().map(Option::is_some).collect();
        let pullback =
            self.pullback(Demand { given, wanted: wanted.into(), is_recorded: is_recording() })?;
        let operands: Vec<_> = inputs.iter().cloned().chain(grads.into_iter().flatten()).collect();
        let mut backwards = how.clone();
        if let Application::ToEach(_, are_batched) = &mut backwards {
            are_batched.resize(operands.len(), true);
        }
        let mut found = pullback.function.apply(&operands, &backwards)?.into_iter();
        let finished = |at: usize, grad: Tensor| match how {
            // Selecting drops a NaN, where a gradient of zero would only be multiplied by it.
            Application::Once(Some(gate)) => gate.where_cond(grad, 0),
            Application::ToEach(_, are_batched) if are_batched.get(at) != Some(&true) => {
                summed_over_examples(&grad)
            }
            _ => Ok(grad),
        };
        let grads = pullback.is_found.iter().map(|it| it.then(|| found.next()).flatten());
        grads.enumerate().map(|(at, grad)| grad.map(|it| finished(at, it)).transpose()).collect()
    }

    fn pullback(&self, demand: Demand) -> Result<Arc<Pullback>> {
        if let Some((_, known)) = lock(&self.pullbacks).iter().find(|it| it.0 == demand) {
            return Ok(known.clone());
        }
        let seeded: Vec<_> =
            self.outputs.iter().zip(&demand.given).filter(|it| *it.1).map(|it| it.0).collect();
        let seeds = seeded
            .iter()
            .map(|it| differentiable(stand_in(self.op, it.shape(), it.dtype(), it.device())));
        let seeds = seeds.collect::<Result<Vec<_>>>()?;
        let pass = Backward::weighted(&seeded.into_iter().zip(&seeds).collect::<Vec<_>>())?;
        let pass = if demand.is_recorded { pass.create_graph() } else { pass.retain_graph() };
        let steps = self.inputs.iter().map(Tensor::step).chain(self.captured.iter().map(Some));
        let steps = steps.zip(&demand.wanted).map(|(step, wanted)| step.filter(|_| *wanted));
        let steps: Vec<_> = steps.map(|it| it.map_or(u64::MAX, |step| step.id)).collect();
        let found = pass.grad_at(&steps, self.start.step)?;

        let is_found = found.iter().map(Option::is_some).collect();
        let (inputs, outputs) =
            ([&self.inputs[..], &seeds].concat(), found.into_iter().flatten().collect());
        let function = Self::new(self.op, self.start, self.usage, inputs, outputs)?;
        let pullback = Arc::new(Pullback { function, is_found });
        lock(&self.pullbacks).push((demand, pullback.clone()));
        Ok(pullback)
    }
}
