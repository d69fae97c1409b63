//! The cells that a compiled function reads and writes.

use rustc_hash::FxHashSet;

use crate::{
    DType, Device, MatmulPrecision, Tensor,
    nn::{Buffer, Mode, Module, Parameter, modes},
    optim::{Optimizer, Rule},
    tensor::{autocast::of_product, tape::is_recording},
};

/// What was declared.
#[derive(Clone, Default)]
pub(super) struct Cells {
    pub parameters: Vec<Parameter>,
    pub buffers: Vec<(String, Buffer)>,
    modes: Vec<Mode>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slot {
    Parameter(usize),
    Gradient(usize),
    Buffer(usize),
    /// A member of the optimizer, and a tensor of its state.
    Moment(usize, usize),
}

/// The cells of one call.
pub(super) struct State<'a> {
    /// The optimizer's come first, so that they have the numbers of its members.
    pub parameters: Vec<Parameter>,
    pub cells: &'a Cells,
    pub optimizer: Option<&'a mut Optimizer>,
}

/// All that a trace depends on. A call with another is traced anew.
#[derive(PartialEq)]
pub(super) struct Signature {
    inputs: Vec<(Vec<usize>, DType, bool)>,
    /// Each with whether it is trained, and whether it has a gradient.
    parameters: Vec<(Parameter, bool, bool)>,
    rules: Option<Vec<Rule>>,
    modes: Vec<bool>,
    settings: (bool, DType, Option<(Device, MatmulPrecision)>),
}

/// Whether these are indices that the host can check.
pub(super) fn is_on_host(input: &Tensor) -> bool {
    input.dtype() == DType::I32 && input.node().value().is_some_and(|it| it.host_bytes().is_some())
}

impl Cells {
    pub fn add(&mut self, module: &dyn Module) {
        self.parameters.extend(module.parameters());
        self.buffers.extend(module.named_buffers());
        self.modes.extend(modes(module));
    }
}

impl<'a> State<'a> {
    pub fn new(cells: &'a Cells, optimizer: Option<&'a mut Optimizer>) -> Self {
        let mut parameters = optimizer.as_ref().map_or(Vec::new(), |it| it.parameters());
        let mut seen: FxHashSet<_> = parameters.iter().map(Parameter::identity).collect();
        parameters.extend(cells.parameters.iter().filter(|it| seen.insert(it.identity())).cloned());
        Self { parameters, cells, optimizer }
    }

    pub fn identities(&self) -> FxHashSet<usize> {
        let buffers = self.cells.buffers.iter().map(|it| it.1.identity());
        let modes = self.cells.modes.iter().map(Mode::identity);
        self.parameters.iter().map(Parameter::identity).chain(buffers).chain(modes).collect()
    }

    pub fn signature(&self, inputs: &[Tensor], device: Option<&Device>) -> Signature {
        let parameters = self.parameters.iter();
        Signature {
            inputs: inputs
                .iter()
                .map(|it| (it.shape().into(), it.dtype(), is_on_host(it)))
                .collect(),
            parameters: parameters
                .map(|it| (it.clone(), it.requires_grad(), it.grad().is_some()))
                .collect(),
            rules: self.optimizer.as_ref().map(|it| it.settings().0),
            modes: self.cells.modes.iter().map(Mode::is_training).collect(),
            settings: (
                is_recording(),
                of_product(DType::F32),
                device.map(|it| (it.clone(), it.matmul_precision())),
            ),
        }
    }

    /// Each cell once, but for the optimizer's state.
    pub fn slots(&self) -> Vec<Slot> {
        let (buffers, mut seen) = (&self.cells.buffers, FxHashSet::default());
        let buffers = (0..buffers.len()).filter(|&at| seen.insert(buffers[at].1.identity()));
        let parameters =
            (0..self.parameters.len()).flat_map(|at| [Slot::Parameter(at), Slot::Gradient(at)]);
        parameters.chain(buffers.map(Slot::Buffer)).collect()
    }

    pub fn get(&self, slot: Slot) -> Option<Tensor> {
        match slot {
            Slot::Parameter(at) => Some(self.parameters[at].tensor().detach()),
            Slot::Gradient(at) => self.parameters[at].grad(),
            Slot::Buffer(at) => Some(self.cells.buffers[at].1.latest()),
            Slot::Moment(member, at) => {
                self.optimizer.as_ref()?.members[member].state.tensors.get(at).cloned()
            }
        }
    }

    /// Returns what it held. Moments are added first to last, and taken away last to first.
    fn swap(&mut self, slot: Slot, value: Option<Tensor>) -> Option<Tensor> {
        match slot {
            Slot::Parameter(at) => Some(self.parameters[at].swap(value?)),
            Slot::Gradient(at) => {
                let before = self.get(slot);
                self.parameters[at]
                    .set_grad(value.as_ref())
                    .expect("it was a gradient in the trace");
                before
            }
            Slot::Buffer(at) => Some(self.cells.buffers[at].1.swap(value?)),
            Slot::Moment(member, at) => {
                let moments = &mut self.optimizer.as_mut()?.members[member].state.tensors;
                let before = (at < moments.len()).then(|| moments.remove(at));
                moments.splice(at..at, value);
                before
            }
        }
    }
}

/// Changes to the cells, which are undone unless they are committed: on an error, on a panic, and
/// when a call is dropped halfway.
pub(super) struct Changes<'a, 'b> {
    pub state: &'b mut State<'a>,
    /// What each slot held.
    pub before: Vec<(Slot, Option<Tensor>)>,
}

impl<'a, 'b> Changes<'a, 'b> {
    pub fn to(state: &'b mut State<'a>) -> Self {
        Self { state, before: Vec::new() }
    }

    pub fn set(&mut self, slot: Slot, value: Option<Tensor>) {
        let before = self.state.swap(slot, value);
        self.before.push((slot, before));
    }

    pub fn commit(mut self) {
        self.before.clear();
    }
}

impl Drop for Changes<'_, '_> {
    fn drop(&mut self) {
        while let Some((slot, value)) = self.before.pop() {
            self.state.swap(slot, value);
        }
    }
}
