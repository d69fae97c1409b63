//! Nodes, which tensors share.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{Layout, Op};
use crate::{DType, Error, Result, storage::Value, sync::lock};

/// A dense array of at least one element.
pub(crate) struct Node {
    pub dtype: DType,
    pub len: usize,
    /// Higher than that of every node made before it. Work runs in this order, as it was written.
    pub id: u64,
    /// It is pending, and behind it is an op that [may fail](Op::may_fail).
    may_fail: bool,
    /// It is not fused into its users.
    pub(super) stands_alone: AtomicBool,
    /// Users with a higher id compute it afresh, and so it is never stored for them.
    pub(super) forgotten_after: AtomicU64,
    /// Where the latest trace has its first computation, and its second.
    pub(super) places: [AtomicU64; 2],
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
        let may_fail = op.may_fail() || operands.iter().any(|operand| operand.node.may_fail());
        let state = State::Pending { op, operands, arguments: arguments.into() };
        Self::new(state, dtype, len, may_fail)
    }

    pub fn ready(value: Value) -> Arc<Self> {
        let (dtype, len) = (value.dtype, value.len);
        Self::new(State::Ready(Arc::new(value)), dtype, len, false)
    }

    fn new(state: State, dtype: DType, len: usize, may_fail: bool) -> Arc<Self> {
        Arc::new(Self {
            dtype,
            len,
            id: Self::next_id(),
            may_fail,
            stands_alone: false.into(),
            forgotten_after: u64::MAX.into(),
            places: Default::default(),
            state: Mutex::new(state),
        })
    }

    pub fn next_id() -> u64 {
        static NODES: AtomicU64 = AtomicU64::new(0);
        NODES.fetch_add(1, Relaxed)
    }

    /// Whether evaluating it can fail on its data, as on a bad index.
    pub fn may_fail(&self) -> bool {
        self.may_fail && self.value().is_none()
    }

    pub fn keep_unfused(&self) {
        self.stands_alone.store(true, Relaxed);
    }

    /// Has later users compute afresh the nodes behind `results` that were made after `start`.
    pub fn forget_behind(results: &[&Arc<Self>], start: u64) {
        let end = Self::next_id();
        let mut stack: Vec<_> = results.iter().map(|&it| it.clone()).collect();
        while let Some(node) = stack.pop() {
            let State::Pending { operands, .. } = &*node.state() else { continue };
            for NodeView { node, .. } in operands {
                let is_inside = node.id > start && results.iter().all(|it| it.id != node.id);
                if is_inside && node.forgotten_after.swap(end, Relaxed) != end {
                    stack.push(node.clone());
                }
            }
        }
    }

    /// Its data, once it is evaluated.
    pub fn value(&self) -> Option<Arc<Value>> {
        match &*self.state() {
            State::Ready(value) => Some(value.clone()),
            _ => None,
        }
    }

    /// The data of a node that an eval has seen to, unless it has been lost since.
    pub fn evaluated(&self) -> Result<Arc<Value>> {
        match &*self.state() {
            State::Ready(value) => Ok(value.clone()),
            State::Lost(error) => Err(error.clone()),
            State::Pending { .. } => unreachable!("an eval stores its roots"),
        }
    }

    pub fn is_generated(&self) -> bool {
        matches!(&*self.state(), State::Pending { op, .. } if op.is_generated())
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Settles the node, which lets go of its operands.
    pub fn set_value(&self, value: Value) {
        self.set_state(State::Ready(Arc::new(value)));
    }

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
