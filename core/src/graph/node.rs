//! Nodes, which tensors share.

use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;

use super::{Layout, Op};
use crate::{DType, Error, storage::Value, sync::lock};

/// A dense array of at least one element.
pub(crate) struct Node {
    pub dtype: DType,
    pub len: usize,
    state: Mutex<State>,
}

pub(super) enum State {
    Pending {
        op: Op,
        operands: Vec<NodeView>,
        arguments: SmallVec<[u32; 3]>,
    },
    Ready(Arc<Value>),
    /// Its buffer was given to a run that did not finish.
    Lost(Error),
}

/// A view of a node.
#[derive(Clone)]
pub(crate) struct NodeView {
    pub node: Arc<Node>,
    pub layout: Layout,
}

impl Node {
    pub fn pending(
        op: Op,
        operands: Vec<NodeView>,
        arguments: &[u32],
        dtype: DType,
        len: usize,
    ) -> Arc<Self> {
        let state = State::Pending { op, operands, arguments: arguments.into() };
        Arc::new(Self { dtype, len, state: Mutex::new(state) })
    }

    pub fn ready(value: Value) -> Arc<Self> {
        let (dtype, len) = (value.dtype, value.len);
        Arc::new(Self { dtype, len, state: Mutex::new(State::Ready(Arc::new(value))) })
    }

    /// Its data, once it is evaluated.
    pub fn value(&self) -> Option<Arc<Value>> {
        match &*self.state() {
            State::Ready(value) => Some(value.clone()),
            _ => None,
        }
    }

    pub fn is_generated(&self) -> bool {
        matches!(&*self.state(), State::Pending { op, .. } if op.is_generated())
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Settles the node, which lets go of its operands.
    pub(super) fn set_state(&self, state: State) {
        // The old state is dropped after the lock is released.
        let _old = std::mem::replace(&mut *self.state(), state);
    }

    fn take_operands(&mut self) -> Vec<NodeView> {
        match self.state.get_mut() {
            Ok(State::Pending { operands, .. }) => std::mem::take(operands),
            _ => Vec::new(),
        }
    }
}

impl Drop for Node {
    /// Works through a list, since recursion would overflow the stack on a long chain.
    fn drop(&mut self) {
        let mut orphans = self.take_operands();
        while let Some(operand) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(operand.node) {
                orphans.append(&mut node.take_operands());
            }
        }
    }
}
