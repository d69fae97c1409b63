//! Walks a graph and calls the tensor ops. They are lazy, so most models end as one program. It
//! waits only where a shape or a branch depends on what the device computes.

use std::sync::{Mutex, MutexGuard, atomic::AtomicU64};

use super::{
    constants::Constant,
    graph::{Graph, Node, Slot},
    known::Known,
    masks::{LastMasks, inspect},
    ops::{Call, Rule},
    patterns::Shortcut,
    value::{Data, Value},
};
use crate::{BoxFuture, Device, Error, ErrorKind, Result, Tensor, formats::MAX_RANK};

/// What the nodes of one run share.
pub(super) struct Context<'a> {
    pub device: &'a Device,
    pub constants: &'a [Option<Constant>],
    pub opset: i64,
    pub is_from_pytorch: bool,
    pub last_masks: Mutex<LastMasks>,
    /// How often the model has drawn from a seed of its own.
    pub draws: &'a AtomicU64,
    /// Truth values that are read at the end, each with what is wrong if it is true.
    pub doubts: Mutex<Vec<(Tensor, String)>>,
}

pub(super) struct Run<'a> {
    pub context: Context<'a>,
    pub values: Vec<Option<Value>>,
}

/// The parts of a context are locked only so that a run can move between threads.
pub(super) fn lock<T>(part: &Mutex<T>) -> MutexGuard<'_, T> {
    part.lock().expect("a panic ends the run")
}

impl Node {
    /// Puts its name in an error about its arguments.
    pub fn blame(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Invalid { .. } | ErrorKind::Index { .. } | ErrorKind::Model(_) => {
                refusal!("{} {:?}: {error}", self.op.name, self.name)
            }
            _ => error,
        }
    }
}

impl Context<'_> {
    /// Has the run fail if any of these is true.
    pub fn doubt(&self, is_wrong: &Tensor, problem: String) -> Result<()> {
        lock(&self.doubts).push((is_wrong.any((), false)?, problem));
        Ok(())
    }

    /// A value that steers the run, on the host. So no number before it may be wrong.
    pub async fn fetch(&self, value: &Value, limit: usize) -> Result<Value> {
        ensure!(value.numel() <= limit, "a setting has the shape {:?}", value.shape());
        let Data::Tensor(tensor) = &value.data else { return Ok(value.clone()) };
        self.settle_doubts().await?;
        Ok(Value::known(value.element, Known::read(tensor, value.element).await?))
    }

    pub async fn settle_doubts(&self) -> Result<()> {
        let (flags, problems): (Vec<_>, Vec<_>) = lock(&self.doubts).drain(..).unzip();
        if flags.is_empty() {
            return Ok(());
        }
        let flags = Tensor::stack(&flags, 0)?.to_vec::<bool>().await?;
        flags
            .iter()
            .zip(problems)
            .find(|(it, _)| **it)
            .map_or(Ok(()), |(_, it)| Err(refusal!("{it}")))
    }
}

impl Run<'_> {
    pub fn get(&self, slot: Slot) -> Result<Value> {
        match (&self.values[slot], &self.context.constants[slot]) {
            (Some(value), _) => Ok(value.clone()),
            (_, Some(constant)) => constant.value(),
            _ => unreachable!("a value is kept until its last use"),
        }
    }

    pub fn graph<'a>(
        &'a mut self,
        graph: &'a Graph,
        inputs: Vec<Value>,
    ) -> BoxFuture<'a, Result<Vec<Value>>> {
        Box::pin(async move {
            let (given, needed) = (inputs.len(), graph.inputs.len());
            ensure!(given == needed, "its graph takes {needed} inputs, and gets {given}");
            graph.inputs.iter().zip(inputs).for_each(|(&slot, it)| self.values[slot] = Some(it));
            for node in &graph.nodes {
                self.node(node).await.map_err(|it| node.blame(it))?;
                node.last_uses.iter().for_each(|&slot| self.values[slot] = None);
            }
            let outputs = graph.outputs.iter().map(|&slot| self.get(slot)).collect();
            let own = graph.outputs.iter().filter(|&&slot| slot >= graph.first);
            own.for_each(|&slot| self.values[slot] = None);
            outputs
        })
    }

    async fn node(&mut self, node: &Node) -> Result<()> {
        let mut inputs = Vec::new();
        for (at, slot) in node.inputs.iter().enumerate() {
            let mut value = slot.map(|it| self.get(it)).transpose()?;
            value.iter().try_for_each(|it| node.op.check_kind(at, it))?;
            if let (Some(value), Some(limit)) = (&mut value, node.op.limit_on_host(at)) {
                *value = self.context.fetch(value, limit).await?;
            }
            inputs.push(value);
        }
        let own_mask = node.op.mask().and_then(|at| *node.inputs.get(at)?);
        for slot in node.shortcuts.iter().filter_map(Shortcut::mask).chain(own_mask) {
            inspect(&self.get(slot)?, &self.context).await?;
        }
        let shortcut =
            node.shortcuts.iter().find_map(|it| it.take(self).transpose()).transpose()?;
        let outputs = match (shortcut, &node.op.rule) {
            (Some(value), _) => vec![value],
            (_, Rule::If) => self.branch(node, inputs).await?,
            (_, Rule::Loop) => self.repeat(node, inputs).await?,
            (_, Rule::Scan) => self.scan(node, inputs).await?,
            (_, Rule::SequenceMap) => self.map(node, inputs).await?,
            _ => Call::new(node, &inputs, &self.context).run()?,
        };
        let wanted = node.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(wanted <= outputs.len(), "it has {} outputs, not {wanted}", outputs.len());
        for (slot, value) in node.outputs.iter().zip(outputs) {
            ensure!(value.shape().len() <= MAX_RANK, "its result has over {MAX_RANK} dimensions");
            slot.iter().for_each(|&slot| self.values[slot] = Some(value.clone()));
        }
        Ok(())
    }
}
