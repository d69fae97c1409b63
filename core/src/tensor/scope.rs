//! What is being traced on this thread. Ops and cells report here all that a replay must do afresh.

use std::{cell::RefCell, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    DType, Device, DeviceKind, Error, Result, Tensor,
    base::Site,
    device::{Deferred, Node, NodeView},
    ir::graph::Layout,
    tensor::{
        HostCheck,
        cells::{Buffer, Parameter},
        late_check::LateChecks,
        tape::Step,
    },
};

thread_local! {
    /// Outermost first.
    static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

/// Nodes and steps of the tape with lower ids were made outside a scope.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub node: u64,
    pub step: u64,
}

/// A buffer that a branch or a loop uses.
pub(crate) struct Borrowed {
    pub buffer: Buffer,
    pub stand_in: Tensor,
    /// What the scope sees in its place. It holds the stand-in at first.
    pub twin: Buffer,
}

/// The cells that are the state of a compiled function, by their identities, and their twins.
pub(crate) struct Declared {
    pub parameters: FxHashMap<usize, Parameter>,
    pub buffers: FxHashMap<usize, Buffer>,
    pub modes: FxHashSet<usize>,
}

/// An argument of a node that each call sets from one of its scalars.
pub(crate) struct Link {
    pub node: u64,
    /// Its place among the node's arguments.
    pub argument: usize,
    pub scalar: usize,
    pub factor: usize,
}

pub(crate) struct Scope {
    pub op: &'static str,
    pub start: Start,
    /// The halves of each random key, in the order of the draws.
    pub keys: Vec<[Tensor; 2]>,
    /// Only `compile` has them. Without them the scope borrows any buffer.
    pub declared: Option<Declared>,
    pub borrowed: Vec<Borrowed>,
    /// The stand-ins for indices that the host will have, and the checks that wait for those.
    pub on_host: Vec<u64>,
    pub checks: Vec<(NodeView, HostCheck)>,
    /// The nodes of a compiled function's scalars.
    pub scalars: Vec<u64>,
    pub links: Vec<Link>,
    pub late: Option<LateChecks>,
    /// Not every call that causes one can return it.
    fault: Option<Error>,
}

/// Ends the innermost scope, on a panic too.
struct Leave<'a>(&'a mut Option<Scope>);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        *self.0 = SCOPES.with_borrow_mut(Vec::pop);
    }
}

fn unreadable(op: &'static str) -> Error {
    let message = "a tensor cannot be read or evaluated while a function is traced, nor one from \
                   inside it afterwards; return it, and read the result";
    Error::invalid(op, message)
}

/// A dense tensor with no data.
pub(crate) fn stand_in(op: &'static str, shape: &[usize], dtype: DType, device: &Device) -> Tensor {
    match Layout::dense(shape) {
        layout if layout.len() == 0 => Tensor::constant(0, shape, dtype, device),
        layout => Tensor::showing(
            Node::lacking(unreadable(op), dtype.computed(), layout.len(), None),
            layout,
            device,
        ),
    }
}

impl Scope {
    pub fn new(op: &'static str) -> Self {
        Self {
            op,
            start: Start { node: Node::next_id(), step: Step::next_id() },
            keys: Vec::new(),
            declared: None,
            borrowed: Vec::new(),
            on_host: Vec::new(),
            checks: Vec::new(),
            scalars: Vec::new(),
            links: Vec::new(),
            late: None,
            fault: None,
        }
    }

    pub fn stand_in(&self, like: &Tensor) -> Tensor {
        stand_in(self.op, like.shape(), like.dtype(), like.device())
    }

    /// Runs `work` within it, and returns it with what it gathered.
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let mut ended = None;
        SCOPES.with_borrow_mut(|scopes| scopes.push(self));
        let outcome = {
            let _leave = Leave(&mut ended);
            work()
        };
        let mut scope = ended.expect("scopes end in order");
        scope.fault.take().map_or(outcome, Err).map(|result| (result, scope))
    }

    fn fail(&mut self, error: Error) -> Error {
        self.fault.get_or_insert(error).clone()
    }

    /// What `find` makes of the declared cells, if it has any.
    fn declared<T>(
        &mut self,
        what: &str,
        find: impl FnOnce(&Declared) -> Option<T>,
    ) -> Result<Option<T>> {
        let found = self.declared.as_ref().map(find);
        found.map(|it| it.ok_or_else(|| self.undeclared(what))).transpose()
    }

    fn undeclared(&mut self, what: &str) -> Error {
        let message = format!(
            "the function uses a {what} that is not in its state; declare the module that has it"
        );
        self.fail(Error::invalid(self.op, message))
    }

    fn borrow(&mut self, buffer: &Buffer) -> Buffer {
        if let Some(known) =
            self.borrowed.iter().find(|it| it.buffer.identity() == buffer.identity())
        {
            return known.twin.clone();
        }
        let stand_in = self.stand_in(&buffer.latest());
        let twin = Buffer::new(stand_in.clone());
        self.borrowed.push(Borrowed { buffer: buffer.clone(), stand_in, twin: twin.clone() });
        twin
    }
}

/// Has the next eval take this work along, unless it is only being traced.
pub(crate) fn defer(device: &Device, work: impl Deferred + 'static) {
    if SCOPES.with_borrow(Vec::is_empty) {
        device.defer(work);
    }
}

#[cfg(any(feature = "anomaly", feature = "models"))]
pub(crate) fn is_tracing() -> bool {
    !SCOPES.with_borrow(Vec::is_empty)
}

pub(crate) fn refuse_reading() -> Result<()> {
    SCOPES.with_borrow_mut(|scopes| {
        scopes.last_mut().map_or(Ok(()), |it| Err(it.fail(unreadable(it.op))))
    })
}

pub(crate) fn random_key(device: &Device) -> Option<[Tensor; 2]> {
    SCOPES.with_borrow_mut(|scopes| {
        let scope = scopes.last_mut()?;
        // A compiled program takes a new key as an argument, and a loop's body as an operand.
        let key = [(); 2].map(|()| match scope.declared {
            Some(_) => Tensor::constant(0, &[], DType::U32, device),
            None => stand_in(scope.op, &[], DType::U32, device),
        });
        scope.keys.push(key.clone());
        Some(key)
    })
}

/// Whether these are indices that the host will have at each replay, and check then.
pub(crate) fn postpones(view: &NodeView, check: HostCheck) -> bool {
    SCOPES.with_borrow_mut(|scopes| {
        let owner = scopes.iter_mut().find(|it| it.on_host.contains(&view.node.id));
        owner.map(|it| it.checks.push((view.clone(), check))).is_some()
    })
}

/// Calls `work` on the scope of a compiled function, unless a branch or a loop is open within it.
/// Those copy their nodes, and the copies would be unknown to it.
fn in_compiled<T>(work: impl FnOnce(&mut Scope) -> Option<T>) -> Option<T> {
    SCOPES.with_borrow_mut(|scopes| match &mut scopes[..] {
        [scope] if scope.declared.is_some() => work(scope),
        _ => None,
    })
}

/// Which scalar of the function that is being compiled this is, if it is one.
pub(crate) fn scalar_number(tensor: &Tensor) -> Option<usize> {
    in_compiled(|scope| scope.scalars.iter().position(|&it| it == tensor.node().id))
}

/// Has an argument of a result's node be a scalar times a factor.
pub(crate) fn link(result: &Tensor, argument: usize, scalar: usize, factor: usize) {
    let link = Link { node: result.node().id, argument, scalar, factor };
    in_compiled(|scope| {
        scope.links.push(link);
        Some(())
    });
}

/// In a function that is compiled for a GPU, has a later read tell of a bad index, and gives
/// indices that are all in range.
pub(crate) fn check_late(index: &Tensor, rows: usize, site: Site) -> Result<Option<Tensor>> {
    let is_wanted = rows > 0 && index.device().info().kind != DeviceKind::Cpu;
    let Some((op, late)) = in_compiled(|it| is_wanted.then(|| (it.op, it.late.take()))) else {
        return Ok(None);
    };
    let mut late = late.map_or_else(|| LateChecks::new(op, index.device()), Ok)?;
    let harmless = late.add(index, rows, site);
    in_compiled(|scope| scope.late.replace(late));
    harmless.map(Some)
}

/// The twin that this thread is to use in place of a parameter, if any.
pub(crate) fn use_parameter(identity: usize, is_changed: bool) -> Result<Option<Parameter>> {
    SCOPES.with_borrow_mut(|scopes| {
        if let Some(scope) = scopes.iter_mut().find(|it| is_changed && it.declared.is_none()) {
            let message = "a parameter cannot be set within it; return the new value";
            return Err(scope.fail(Error::invalid(scope.op, message)));
        }
        // A compiled function cannot be called within another scope.
        let Some(outermost) = scopes.first_mut() else { return Ok(None) };
        outermost.declared("parameter", |it| it.parameters.get(&identity).cloned())
    })
}

pub(crate) fn use_mode(identity: usize) {
    SCOPES.with_borrow_mut(|scopes| {
        if let Some(outermost) = scopes.first_mut() {
            let find = |it: &Declared| it.modes.get(&identity).copied();
            let _ = outermost.declared("layer with a training mode", find);
        }
    });
}

/// The parameters of a compiled function's state are leaves of its own while it is traced.
pub(crate) fn change_gradient(leaf: u64) -> Result<()> {
    SCOPES.with_borrow_mut(|scopes| {
        let Some(scope) = scopes.last_mut().filter(|it| leaf < it.start.step) else { return Ok(()) };
        let message = match scope.declared {
            Some(_) => "a gradient reaches a tensor from outside the function; detach it, or take it from a \
                        parameter of the state within the function",
            None => "the gradient of a tensor from outside cannot change within it; call backward on its result",
        };
        Err(scope.fail(Error::invalid(scope.op, message)))
    })
}

/// The twin that this thread is to use in place of a buffer, if any. An outer scope hears of the
/// buffer when the inner one is applied.
pub(crate) fn use_buffer(buffer: &Buffer) -> Result<Option<Buffer>> {
    SCOPES.with_borrow_mut(|scopes| {
        let Some(scope) = scopes.last_mut() else { return Ok(None) };
        let twin = scope.declared("buffer", |it| it.buffers.get(&buffer.identity()).cloned())?;
        Ok(Some(twin.unwrap_or_else(|| scope.borrow(buffer))))
    })
}

impl Borrowed {
    pub fn is_changed(&self) -> bool {
        !Arc::ptr_eq(self.twin.latest().node(), self.stand_in.node())
    }
}
