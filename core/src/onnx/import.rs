//! From messages to a graph. It checks every node against the table of ops, and gathers all that is
//! not supported.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    ElementType, Port,
    constants::field,
    functions::{Functions, Named},
    graph::{Attribute, Graph, Node, Slot},
    known::Known,
    ops::{self, Op},
    patterns,
    value::Value,
    wire::Message,
};
use crate::{Result, Scalar};

const NEWEST_OPSET: i64 = 27;
/// As deep as a file can nest them without functions.
const MAX_GRAPHS: usize = 22;

/// The types of attributes by their numbers: the letter in the table of ops, and the field.
const ATTRIBUTE_TYPES: [(char, u64); 8] =
    [('f', 2), ('i', 3), ('s', 4), ('t', 5), ('g', 6), ('F', 7), ('I', 8), ('S', 9)];

pub(super) enum Source<'a> {
    /// With its name if it is an initializer of the main graph.
    Stored(&'a Message, Option<String>),
    Listed(Value),
}

#[derive(Default)]
pub(super) struct Importer<'a> {
    pub opset: i64,
    pub slots: usize,
    pub constants: Vec<(Slot, Source<'a>)>,
    /// Inputs that steer an op, or are statistics. They are no weights.
    pub settings: FxHashSet<Slot>,
    pub unsupported: BTreeSet<String>,
    functions: Functions<'a>,
    open_graphs: usize,
    /// The names of each graph that is open, outermost first.
    scopes: Vec<FxHashMap<String, Slot>>,
}

fn is_standard(domain: &str) -> bool {
    ["", "ai.onnx"].contains(&domain)
}

fn op_name(node: &Message) -> String {
    let (name, domain) = (node.text(4), node.text(7));
    if is_standard(&domain) { name } else { format!("{domain}.{name}") }
}

fn type_letter(attribute: &Message) -> char {
    let found = match attribute.int(20) {
        0 => ATTRIBUTE_TYPES.iter().find(|(_, field)| attribute.has(*field)),
        stated @ 1..=8 => ATTRIBUTE_TYPES.get(stated as usize - 1),
        _ => None,
    };
    found.map_or('?', |(letter, _)| *letter)
}

impl<'a> Importer<'a> {
    pub fn new(model: &'a Message) -> Self {
        // A model that only calls its own functions may leave the opset to them.
        let mut opsets = model.messages(8).chain(model.messages(25).flat_map(|it| it.messages(9)));
        let opset = opsets.find(|it| is_standard(&it.text(1))).map_or(1, |it| it.int(2));
        let too_new = format!("opset {opset}, which is newer than {NEWEST_OPSET}");
        let unsupported = (opset > NEWEST_OPSET).then_some(too_new).into_iter().collect();
        Self { opset, unsupported, functions: Functions::of(model), ..Self::default() }
    }

    fn refuse<T>(&mut self, what: String) -> Option<T> {
        self.unsupported.insert(what);
        None
    }

    fn define(&mut self, name: String) -> Slot {
        self.scopes.last_mut().expect("a graph is open").insert(name, self.slots);
        self.slots += 1;
        self.slots - 1
    }

    fn find(&self, name: &str) -> Result<Slot> {
        let slot = self.scopes.iter().rev().find_map(|it| it.get(name));
        slot.copied().ok_or_else(|| refusal!("the value {name:?} is used before any node makes it"))
    }

    fn store(&mut self, slot: Slot, tensor: &'a Message, name: Option<String>) {
        if let Err(kind) = ElementType::numbered(tensor.int(field::TYPE)) {
            self.unsupported.insert(format!("the type {kind}"));
        } else if tensor.has(field::SEGMENT) {
            self.unsupported.insert("tensors in segments".into());
        }
        self.constants.push((slot, Source::Stored(tensor, name)));
    }

    pub fn port(&mut self, port: &Message) -> Option<Port> {
        match Port::read(port) {
            Ok(port) => Some(port),
            Err(kind) => self.refuse(format!("the type {kind}")),
        }
    }

    /// The inputs of the main graph, but for those that an initializer fills.
    pub fn open_inputs(graph: &Message) -> impl Iterator<Item = &Message> {
        let filled: FxHashSet<_> = graph.messages(5).map(|it| it.text(field::NAME)).collect();
        graph.messages(11).filter(move |it| !filled.contains(&it.text(1)))
    }

    pub fn graph(&mut self, graph: &'a Message) -> Result<Graph> {
        let (first, is_main) = (self.slots, self.scopes.is_empty());
        self.scopes.push(FxHashMap::default());
        self.open_graphs += 1;
        ensure!(self.open_graphs <= MAX_GRAPHS, "its graphs lie more than {MAX_GRAPHS} deep");
        if graph.has(15) {
            self.unsupported.insert("sparse initializers".into());
        }
        for tensor in graph.messages(5) {
            let (name, slot) = (tensor.text(field::NAME), self.define(tensor.text(field::NAME)));
            self.store(slot, tensor, is_main.then_some(name));
        }
        let inputs = Self::open_inputs(graph).map(|it| self.define(it.text(1))).collect();
        let mut nodes = Vec::new();
        graph.messages(1).try_for_each(|it| self.add(it, &mut nodes))?;
        let outputs =
            graph.messages(12).map(|it| self.find(&it.text(1))).collect::<Result<Vec<_>>>()?;
        self.scopes.pop();
        self.open_graphs -= 1;

        patterns::find(&mut nodes, self.opset);
        let mut used: FxHashSet<_> = outputs.iter().copied().collect();
        for node in nodes.iter_mut().rev() {
            node.last_uses =
                node.slots().into_iter().filter(|&it| used.insert(it) && it >= first).collect();
        }
        let captured = used.into_iter().filter(|&it| it < first).collect();
        let output_ports = graph.messages(12).map(|it| Port::read(it).ok()).collect();
        Ok(Graph { inputs, outputs, output_ports, nodes, first, captured })
    }

    fn op(&mut self, node: &Message) -> Option<&'static Op> {
        let name = op_name(node);
        match ops::find(&name) {
            Some(op) if op.since <= self.opset => Some(op),
            Some(op) => self.refuse(format!("the op {name} before opset {}", op.since)),
            None => self.refuse(format!("the op {name}")),
        }
    }

    fn add(&mut self, node: &'a Message, nodes: &mut Vec<Node>) -> Result<()> {
        match self.functions.called_by(node).filter(|_| ops::find(&op_name(node)).is_none()) {
            Some(function) => self.write_out(function, node, nodes),
            None => self.node(node).map(|it| nodes.extend(it)),
        }
    }

    fn write_out(
        &mut self,
        function: &'a Message,
        call: &'a Message,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let inputs = self.inputs(call)?;
        let fits = inputs.len() <= function.texts(4).count()
            && call.texts(2).count() <= function.texts(5).count();
        ensure!(fits, "a call of the function {} has too many inputs or outputs", function.text(1));
        self.functions.enter(function, call, |at| inputs.get(at).is_some_and(Option::is_some))?;
        // It sees nothing but its inputs.
        let given = function.texts(4).zip(inputs).filter_map(|(name, slot)| Some((name, slot?)));
        let around = std::mem::replace(&mut self.scopes, vec![given.collect()]);
        function.messages(7).try_for_each(|it| self.add(it, nodes))?;
        let outputs = function.texts(5).map(|it| self.find(&it)).collect::<Result<Vec<_>>>()?;
        self.scopes = around;
        self.functions.leave();
        self.scopes.last_mut().expect("a graph is open").extend(call.texts(2).zip(outputs));
        Ok(())
    }

    fn inputs(&self, node: &Message) -> Result<Vec<Option<Slot>>> {
        let slot = |name: String| {
            (!self.functions.is_omitted(&name)).then(|| self.find(&name)).transpose()
        };
        match node.texts(1).map(slot).collect() {
            // What is missing may be something that was refused.
            Err(_) if !self.unsupported.is_empty() => Ok(Vec::new()),
            inputs => inputs,
        }
    }

    fn node(&mut self, node: &'a Message) -> Result<Option<Node>> {
        if node.text(4) == "Constant" && is_standard(&node.text(7)) {
            return self.constant(node).map(|()| None);
        }
        let op = self.op(node);
        let (mut inputs, mut attributes) = (self.inputs(node)?, BTreeMap::new());
        for attribute in self.functions.attributes(node)? {
            if let Some(value) = self.attribute(op, &attribute, &mut inputs)? {
                attributes.insert(attribute.0, value);
            }
        }
        let outputs = node.texts(2).map(|it| (!it.is_empty()).then(|| self.define(it))).collect();
        let Some(op) = op.filter(|_| self.unsupported.is_empty()) else { return Ok(None) };

        let name = node.texts(3).chain(node.texts(2)).find(|it| !it.is_empty()).unwrap_or_default();
        let attributes = attributes.into_iter().collect();
        let (shortcuts, last_uses, prepared) = Default::default();
        let node = Node { op, name, attributes, inputs, outputs, shortcuts, last_uses, prepared };
        op.check(&node).map_err(|it| node.blame(it))?;
        let settings = node.inputs.iter().enumerate().filter(|&(at, _)| op.is_setting(at));
        self.settings.extend(settings.filter_map(|(_, slot)| *slot));
        Ok(Some(node))
    }

    fn constant(&mut self, node: &'a Message) -> Result<()> {
        let (slot, attributes) = (self.define(node.text(2)), self.functions.attributes(node)?);
        let [(ref kind, attribute)] = attributes[..] else {
            return Err(refusal!("the constant {:?} must have one attribute", node.text(2)));
        };
        let floats =
            |field| attribute.floats(field).into_iter().map(Scalar::from).collect::<Vec<_>>();
        let (element, numbers) = match (&**kind, attribute.message(5)) {
            ("value", Some(tensor)) => {
                self.store(slot, tensor, None);
                return Ok(());
            }
            ("value_float", _) => (ElementType::F32, vec![floats(2).pop().unwrap_or(0.0.into())]),
            ("value_floats", _) => (ElementType::F32, floats(7)),
            ("value_int", _) => (ElementType::I64, vec![attribute.int(3).into()]),
            ("value_ints", _) => {
                (ElementType::I64, attribute.ints(8).into_iter().map(Into::into).collect())
            }
            (name, _) => {
                self.unsupported.insert(format!("the attribute {name} of Constant"));
                return Ok(());
            }
        };
        let shape = if kind.ends_with('s') { vec![numbers.len()] } else { Vec::new() };
        self.constants
            .push((slot, Source::Listed(Value::known(element, Known::new(&shape, numbers)))));
        Ok(())
    }

    /// The graphs of an op that is refused are searched too.
    fn attribute(
        &mut self,
        op: Option<&Op>,
        &(ref name, attribute): &Named<'a>,
        inputs: &mut Vec<Option<Slot>>,
    ) -> Result<Option<Attribute>> {
        let graph = attribute.message(6).map(|it| self.graph(it)).transpose()?;
        let (Some(op), letter) = (op, type_letter(attribute)) else {
            return Ok(None);
        };
        let mut refuse =
            |value: &str| self.refuse(format!("the attribute {name}{value} of {}", op.name));
        let Some(rule) = op.attribute(name) else { return Ok(refuse("")) };
        let words = match letter {
            'i' => vec![attribute.int(3).to_string()],
            's' => vec![attribute.text(4)],
            _ => attribute.texts(9).collect(),
        };
        if let Some(word) = words.iter().find(|it| !rule.allows(it)) {
            return Ok(refuse(&format!("={word}")));
        }
        Ok(match (rule.letter, letter, attribute.message(5)) {
            ('e', 'i', _) if attribute.int(3) == 0 => None,
            ('e', 'i', _) => match ElementType::numbered(attribute.int(3)) {
                Ok(element) => Some(Attribute::Element(element)),
                Err(kind) => self.refuse(format!("the type {kind}")),
            },
            ('i', 'i', _) => Some(Attribute::Int(attribute.int(3))),
            ('f', 'f', _) => {
                Some(Attribute::Float(attribute.floats(2).pop().unwrap_or(0.0).into()))
            }
            ('s', 's', _) => Some(Attribute::Text(attribute.text(4))),
            ('I', 'I', _) => Some(Attribute::Ints(attribute.ints(8))),
            ('S', 'S', _) => Some(Attribute::Texts(words)),
            ('g', 'g', _) => graph.map(Attribute::Graph),
            ('t', 't', Some(tensor)) => {
                inputs.push(Some(self.slots));
                self.store(self.slots, tensor, None);
                self.slots += 1;
                None
            }
            _ => refuse(", with that type,"),
        })
    }
}
