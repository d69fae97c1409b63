//! Nodes, which tensors share.

use std::sync::{
    Arc, Mutex, MutexGuard, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::{
    BoxFuture, DType, Device, Error, Result, Shareable,
    base::{Site, lock, sort_by_number},
    device::Verdict,
    ir::graph::{Layout, Op},
    storage::Value,
};

/// A dense array of at least one element.
pub(crate) struct Node {
    pub dtype: DType,
    pub len: usize,
    /// Higher than that of every node made before it. Work runs in this order, as it was written.
    pub id: u64,
    /// It is pending, and behind it is an op that [may fail](Op::may_fail).
    may_fail: bool,
    /// Where it was called, if it is itself such an op.
    pub site: OnceLock<Site>,
    /// It comes of a call that may yet turn out to have met a bad index.
    pub doubt: Option<Verdict>,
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
    /// The host is yet to make it, of other nodes.
    Crossing(Box<Crossing>),
    Ready(Arc<Value>),
    /// Its buffer was given to a run that did not finish, or it never had one.
    Lost(Error),
}

#[derive(Clone)]
pub(crate) struct Crossing {
    pub sources: Vec<NodeView>,
    pub from: Device,
    pub to: Device,
    /// Without one it is a copy of the only source, which is dense.
    pub errand: Option<Arc<dyn Errand>>,
}

/// Makes a value of some nodes, which it may evaluate and read. It can be run again.
pub(crate) trait Errand: Shareable {
    fn run<'a>(&'a self, sources: &'a [NodeView]) -> BoxFuture<'a, Result<Arc<Value>>>;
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
        let doubt = Verdict::gravest(operands.iter().map(|operand| &*operand.node));
        let state = State::Pending { op, operands, arguments: arguments.into() };
        Self::new(state, dtype, len, may_fail, doubt)
    }

    pub fn awaiting(crossing: Crossing, dtype: DType, len: usize) -> Arc<Self> {
        let may_fail = crossing.sources.iter().any(|it| it.node.may_fail());
        Self::new(State::Crossing(Box::new(crossing)), dtype, len, may_fail, None)
    }

    pub fn crossing(&self) -> Option<Crossing> {
        match &*self.state() {
            State::Crossing(crossing) => Some((**crossing).clone()),
            _ => None,
        }
    }

    /// The copies between any devices that these nodes wait for, each after those that it needs.
    pub fn crossings_behind(roots: &[&Arc<Self>]) -> Vec<Arc<Self>> {
        let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
        let mut stack: Vec<_> = roots.iter().map(|&it| it.clone()).collect();
        while let Some(node) = stack.pop() {
            match &*node.state() {
                _ if !seen.insert(node.id) => {}
                State::Pending { operands, .. } => {
                    stack.extend(operands.iter().map(|it| it.node.clone()));
                }
                State::Crossing(crossing) => {
                    stack.extend(crossing.sources.iter().map(|it| it.node.clone()));
                    found.push(node.clone());
                }
                State::Ready(_) | State::Lost(_) => {}
            }
        }
        sort_by_number(&mut found, |node| node.id.into());
        found
    }

    pub fn ready(value: Value) -> Arc<Self> {
        let (dtype, len) = (value.dtype, value.len);
        Self::new(State::Ready(Arc::new(value)), dtype, len, false, None)
    }

    /// One with no data, whose eval gives this error.
    #[cfg(feature = "compile")]
    pub fn lacking(error: Error, dtype: DType, len: usize, doubt: Option<Verdict>) -> Arc<Self> {
        Self::new(State::Lost(error), dtype, len, false, doubt)
    }

    fn new(
        state: State,
        dtype: DType,
        len: usize,
        may_fail: bool,
        doubt: Option<Verdict>,
    ) -> Arc<Self> {
        Arc::new(Self {
            dtype,
            len,
            id: Self::next_id(),
            may_fail,
            site: OnceLock::new(),
            doubt,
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
        self.may_fail && !self.is_ready()
    }

    /// Its site and the rows of its table, if it is a pending lookup that may fail.
    pub fn lookup(&self) -> Option<(Site, usize)> {
        match *self.state() {
            State::Pending { op: Op::Gather { rows, .. }, .. } => Some((*self.site.get()?, rows)),
            _ => None,
        }
    }

    /// Fails if its data is known to be worthless.
    pub fn check_doubt(&self) -> Result<()> {
        self.doubt.as_ref().and_then(Verdict::outcome).cloned().unwrap_or(Ok(()))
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
            State::Ready(value) => self.check_doubt().map(|()| value.clone()),
            State::Lost(error) => Err(error.clone()),
            State::Pending { .. } | State::Crossing(_) => unreachable!("an eval stores its roots"),
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(*self.state(), State::Ready(_))
    }

    #[cfg(feature = "compile")]
    pub fn is_pending(&self) -> bool {
        matches!(*self.state(), State::Pending { .. })
    }

    /// Whether it had data, and some of that is gone.
    pub fn is_lost(&self) -> bool {
        match &*self.state() {
            State::Ready(value) => value.shards.iter().any(|it| it.is_lost()),
            state => matches!(state, State::Lost(_)),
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
        self.share_value(Arc::new(value));
    }

    pub fn share_value(&self, value: Arc<Value>) {
        self.set_state(State::Ready(value));
    }

    /// Whatever needs the node fails from now on.
    pub fn set_error(&self, error: Error) {
        self.set_state(State::Lost(error));
    }

    /// Has one that lacks data be computed as a copy of an older node.
    #[cfg(feature = "compile")]
    pub fn set_copy_of(&self, source: NodeView) {
        let op = Op::Map {
            function: crate::base::function::Function::Identity,
            lane: self.dtype.lane(),
        };
        self.set_state(State::Pending { op, operands: vec![source], arguments: SmallVec::new() });
    }

    fn set_state(&self, state: State) {
        // The old state is dropped after the lock is released.
        let _old = std::mem::replace(&mut *self.state(), state);
    }

    fn take_operands(&mut self) -> Vec<NodeView> {
        match self.state.get_mut() {
            Ok(State::Pending { operands, .. }) => std::mem::take(operands),
            Ok(State::Crossing(crossing)) => std::mem::take(&mut crossing.sources),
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
