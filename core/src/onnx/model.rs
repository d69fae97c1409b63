//! A loaded model.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Mutex, atomic::AtomicU64},
};

use super::{
    ElementType, Port,
    constants::{Constant, Loader},
    graph::Graph,
    import::{Importer, Source},
    known::{Known, is_small},
    run::{Context, Run},
    value::Value,
    wire::Message,
};
use crate::{
    DType, Device, Error, Result, Scalar, Tensor,
    formats::{Files, MAX_TENSORS, past_limit, refuse_lfs_pointer},
    nn::{Module, Parameter, Visitor},
};

/// An ONNX model on a device.
///
/// Its float initializers are the [`Module`]'s parameters, under their own names. They stay in the
/// file until an op needs them, and are paged like any weights. They start frozen:
/// [`requires_grad_`](Module::requires_grad_) makes them trainable.
pub struct Model {
    graph: Graph,
    opset: i64,
    is_from_pytorch: bool,
    /// By slot.
    constants: Vec<Option<Constant>>,
    parameters: Vec<(String, Parameter)>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    device: Device,
    draws: AtomicU64,
}

impl Model {
    /// Reads the graph in `file`. External data is looked for beside that, and never outside its folder.
    ///
    /// If any op, attribute or type is not supported, the error lists all of them.
    pub async fn load(files: &dyn Files, file: &str, device: &Device) -> Result<Self> {
        let missing = || Error::file(files.name(), format!("it has no file {file}"));
        let source = files.open(file).await?.ok_or_else(missing)?;
        let name = source.name();
        refuse_lfs_pointer(name, &source.read_exact(0..source.size().min(64)).await?)?;
        let model = Message::read_model(&*source).await?;
        let main = model.message(7).ok_or_else(|| Error::file(name, "it has no ONNX graph"))?;

        let mut importer = Importer::new(&model);
        let inputs: Vec<Port> =
            Importer::open_inputs(main).filter_map(|it| importer.port(it)).collect();
        let outputs: Vec<Port> = main.messages(12).filter_map(|it| importer.port(it)).collect();
        let graph = importer.graph(main);
        if !importer.unsupported.is_empty() {
            let list: String = importer.unsupported.iter().map(|it| format!("\n  {it}")).collect();
            return Err(refusal!("{name} uses what is not supported:{list}"));
        }
        let graph = graph.map_err(|it| Error::file(name, it))?;
        if importer.constants.len() > MAX_TENSORS {
            return Err(past_limit(name, MAX_TENSORS, "tensors"));
        }

        let is_in_double = inputs.iter().chain(&outputs).any(|it| it.element == ElementType::F64);
        let mut loader =
            Loader { files, file, model: &source, device, is_in_double, opened: BTreeMap::new() };
        let mut constants: Vec<_> = (0..importer.slots).map(|_| None).collect();
        let mut parameters = Vec::new();
        for (slot, source) in importer.constants {
            constants[slot] = Some(match source {
                Source::Listed(value) => Constant::Fixed(value),
                Source::Stored(tensor, name) => {
                    let name = name.filter(|_| !importer.settings.contains(&slot));
                    let constant = loader.load(tensor, name.is_some()).await?;
                    if let (Constant::Weight(_, parameter), Some(name)) = (&constant, name) {
                        parameters.push((name, parameter.clone()));
                    }
                    constant
                }
            });
        }
        let (opset, device, draws) = (importer.opset, device.clone(), AtomicU64::new(0));
        let is_from_pytorch = model.text(2) == "pytorch";
        Ok(Self {
            graph,
            opset,
            is_from_pytorch,
            constants,
            parameters,
            inputs,
            outputs,
            device,
            draws,
        })
    }

    /// What [`run`](Self::run) takes.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// What it gives, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The outputs for named inputs. Each has the [dtype](ElementType::dtype) of its declared type.
    ///
    /// They are lazy like the result of any op, and gradients flow through them. It is async since a
    /// shape or a branch may depend on data.
    pub async fn run(&self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        if let Some(port) = self.inputs.iter().chain(&self.outputs).find(|it| it.is_sequence) {
            return Err(refusal!(
                "the model has the sequence {}, so it needs run_lists",
                port.name
            ));
        }
        let lists: Vec<_> =
            inputs.iter().map(|&(name, it)| (name, std::slice::from_ref(it))).collect();
        Ok(self.run_lists(&lists).await?.into_iter().flatten().collect())
    }

    /// Like [`run`](Self::run), for a model that takes or gives a [sequence](Port::is_sequence). Each input and
    /// output is a list, which has one tensor unless it is a sequence.
    pub async fn run_lists(&self, inputs: &[(&str, &[Tensor])]) -> Result<Vec<Vec<Tensor>>> {
        let is_given = |it: &Port| inputs.iter().any(|(name, _)| *name == it.name);
        if inputs.len() != self.inputs.len() || !self.inputs.iter().all(is_given) {
            let given: Vec<_> = inputs.iter().map(|(name, _)| name).collect();
            let list: String = self.inputs.iter().map(|it| format!("\n  {it}")).collect();
            return Err(refusal!("the inputs are {given:?}, and the model takes these:{list}"));
        }
        let context = Context {
            device: &self.device,
            constants: &self.constants,
            opset: self.opset,
            is_from_pytorch: self.is_from_pytorch,
            last_masks: Mutex::default(),
            draws: &self.draws,
            doubts: Mutex::default(),
        };
        let mut values = Vec::new();
        for port in &self.inputs {
            let (_, tensors) =
                inputs.iter().find(|(name, _)| *name == port.name).expect("it is given");
            let mut items =
                tensors.iter().map(|it| admit(port, it, &context)).collect::<Result<Vec<_>>>()?;
            ensure!(
                port.is_sequence || items.len() == 1,
                "the model takes {port}, and gets {} tensors",
                items.len()
            );
            values.push(if port.is_sequence {
                Value::sequence(port.element, items)?
            } else {
                items.remove(0)
            });
        }
        let slots = vec![None; self.constants.len()];
        let mut run = Run { context, values: slots };
        let results = run.graph(&self.graph, values).await?;
        run.values.clear();
        run.context.settle_doubts().await?;
        let deliver = |(value, port): (Value, &Port)| {
            let (name, made) = (&port.name, value.element);
            ensure!(made == port.element, "the model computes {made} for its output {port}");
            ensure!(
                value.as_sequence().is_some() == port.is_sequence,
                "what the model computes is no {port}"
            );
            let tensors = value.items().iter().map(|it| it.tensor(&self.device));
            tensors.collect::<Result<_>>().map_err(|it| refusal!("the output {name}: {it}"))
        };
        results.into_iter().zip(&self.outputs).map(deliver).collect()
    }
}

/// Any float will do for a float, and any integer in range for an integer.
fn admit(port: &Port, tensor: &Tensor, context: &Context<'_>) -> Result<Value> {
    let (element, dtype, device) = (port.element, tensor.dtype(), context.device);
    let is_alike = element.is_float() == dtype.is_float()
        && dtype != DType::C64
        && (element == ElementType::Bool) == (dtype == DType::Bool);
    ensure!(
        is_alike && port.admits(tensor.shape()) && tensor.device() == device,
        "the model takes {port} on {device}, and gets {tensor:?}"
    );
    let problem = || format!("the input {} has a number that does not fit in {element}", port.name);
    let [low, high] = element.range();
    // Masks and shapes are made of such inputs.
    if let Some(numbers) = is_small(tensor.shape()).then(|| tensor.host_integers()).flatten() {
        ensure!(numbers.iter().all(|it| (low..=high).contains(it)), "{}", problem());
        return Ok(Value::known(
            element,
            Known::new(tensor.shape(), numbers.into_iter().map(Scalar::from)),
        ));
    }
    if element.is_float() && dtype != element.dtype() && dtype.size() >= element.size() {
        tracing::warn!("the input {} is {dtype}, and is rounded to {element}", port.name);
    }
    // Of the integers that a tensor can have, an int64 holds all.
    let may_not_fit =
        dtype != element.dtype() || element.size() < dtype.size() || element == ElementType::U64;
    if dtype.is_integer() && element != ElementType::I64 && may_not_fit {
        let wide = tensor.to_dtype(DType::I64)?;
        context.doubt(&wide.lt(low)?.logical_or(&wide.gt(high)?)?, problem())?;
    }
    Value::of(element, tensor)
}

impl Module for Model {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.parameters.iter().for_each(|(name, parameter)| visitor.child(name, parameter));
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model.field("inputs", &self.inputs).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
