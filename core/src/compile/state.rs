//! The cells that a compiled function reads and writes.

use rustc_hash::FxHashSet;

use crate::{
    DType, Device, MatmulPrecision, Scalar, Tensor,
    ir::graph::{Dims, Layout},
    nn::{Buffer, Mode, Module, Parameter, modes},
    optim::{Optimizer, Rule},
    tensor::{
        autocast::of_product,
        scope::{Declared, Scope},
        tape::is_recording,
    },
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
    /// The device's, in which late checks leave a bad index.
    Flag,
}

/// The cells of one call.
pub(super) struct State<'a> {
    /// The optimizer's come first, so that they have the numbers of its members.
    pub parameters: Vec<Parameter>,
    /// Each once.
    buffers: Vec<Buffer>,
    modes: &'a [Mode],
    pub optimizer: Option<&'a mut Optimizer>,
    /// That of the inputs and the cells, once it is known.
    pub device: Option<Device>,
}

/// All that a trace depends on. A call with another is traced anew.
#[derive(PartialEq)]
pub(super) struct Signature {
    inputs: Vec<(Dims, DType, bool)>,
    pub scalars: Vec<DType>,
    /// Each with whether it is trained, and whether it has a gradient.
    parameters: Vec<(Parameter, bool, bool)>,
    rules: Option<Vec<Rule>>,
    modes: Vec<bool>,
    settings: (bool, DType),
    /// With the largest operand of a kernel that cannot be split, which follows the budget.
    device: Option<(Device, MatmulPrecision, u64)>,
}

/// Whether these are indices that the host can check.
pub(super) fn is_on_host(input: &Tensor) -> bool {
    matches!(input.dtype(), DType::I32 | DType::I64)
        && input.node().value().is_some_and(|it| it.host_bytes().is_some())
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
        let buffers = cells.buffers.iter().map(|it| it.1.clone());
        let buffers = buffers.filter(|it| seen.insert(it.identity())).collect();
        Self { parameters, buffers, modes: &cells.modes, optimizer, device: None }
    }

    /// Twins of its cells that hold stand-ins, as the function of a scope is to see them.
    pub fn twin(&self, scope: &mut Scope, signature: &Signature) -> State<'static> {
        let parameters = signature.parameters.iter().map(|(parameter, _, has_grad)| {
            let value = parameter.tensor();
            parameter.twin(scope.stand_in(&value), has_grad.then(|| scope.stand_in(&value)))
        });
        let buffers = self.buffers.iter().map(|it| Buffer::new(scope.stand_in(&it.latest())));
        let (parameters, buffers): (Vec<_>, Vec<_>) = (parameters.collect(), buffers.collect());
        scope.declared = Some(Declared {
            parameters: self
                .parameters
                .iter()
                .map(Parameter::identity)
                .zip(parameters.clone())
                .collect(),
            buffers: self.buffers.iter().map(Buffer::identity).zip(buffers.clone()).collect(),
            modes: self.modes.iter().map(Mode::identity).collect(),
        });
        State { parameters, buffers, modes: &[], optimizer: None, device: None }
    }

    pub fn signature(&self, inputs: &[Tensor], scalars: &[Scalar]) -> Signature {
        let parameters = self.parameters.iter();
        // A float keeps all its digits for a function that computes in f64.
        let dtype_of = |scalar: &Scalar| {
            let held = parameters.clone().map(|it| it.tensor().dtype());
            let mut dtypes = inputs.iter().map(Tensor::dtype).chain(held);
            let is_wide = scalar.dtype().is_float() && dtypes.any(DType::is_computed_f64);
            let has_f64 = || self.device.as_ref().is_some_and(|it| it.target().has_f64);
            if is_wide && has_f64() { DType::F64 } else { scalar.dtype() }
        };
        Signature {
            inputs: inputs
                .iter()
                .map(|it| (it.shape().into(), it.dtype(), is_on_host(it)))
                .collect(),
            scalars: scalars.iter().map(dtype_of).collect(),
            parameters: parameters
                .map(|it| (it.clone(), it.requires_grad(), it.grad().is_some()))
                .collect(),
            rules: self
                .optimizer
                .as_ref()
                .map(|it| it.members.iter().map(|it| it.rule.form()).collect()),
            modes: self.modes.iter().map(Mode::is_training).collect(),
            settings: (is_recording(), of_product(DType::F32)),
            device: self
                .device
                .as_ref()
                .map(|it| (it.clone(), it.matmul_precision(), it.target().max_whole_bytes)),
        }
    }

    /// Each cell once, but for the optimizer's state and the flag.
    pub fn slots(&self) -> Vec<Slot> {
        let parameters =
            (0..self.parameters.len()).flat_map(|at| [Slot::Parameter(at), Slot::Gradient(at)]);
        parameters.chain((0..self.buffers.len()).map(Slot::Buffer)).collect()
    }

    pub fn get(&self, slot: Slot) -> Option<Tensor> {
        match slot {
            Slot::Parameter(at) => Some(self.parameters[at].tensor().detach()),
            Slot::Gradient(at) => self.parameters[at].grad(),
            Slot::Buffer(at) => Some(self.buffers[at].latest()),
            Slot::Moment(member, at) => {
                self.optimizer.as_ref()?.members[member].state.tensors.get(at).cloned()
            }
            Slot::Flag => {
                self.device.as_ref().map(|it| Tensor::showing(it.flag(), Layout::dense(&[2]), it))
            }
        }
    }

    /// The id of the node that a cell holds.
    pub fn node_in(&self, slot: Slot) -> Option<u64> {
        self.get(slot).map(|it| it.node().id)
    }

    /// Only a gradient or a moment can be `None`. Moments are added first to last.
    pub fn put(&mut self, slot: Slot, value: Option<Tensor>) {
        match (slot, value) {
            (Slot::Gradient(at), grad) => {
                self.parameters[at]
                    .set_grad(grad.as_ref())
                    .expect("it was a gradient in the trace");
            }
            (Slot::Moment(member, at), value) => {
                let optimizer = self.optimizer.as_mut().expect("only a step has moments");
                let moments = &mut optimizer.members[member].state.tensors;
                moments.splice(at..moments.len().min(at + 1), value);
            }
            (Slot::Parameter(at), Some(value)) => self.parameters[at].put(value),
            (Slot::Buffer(at), Some(value)) => self.buffers[at].put(value),
            (Slot::Flag, Some(value)) => value.device().set_flag(value.node().clone()),
            (_, None) => unreachable!("the other cells always have a value"),
        }
    }
}
