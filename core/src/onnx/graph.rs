//! A graph that is ready to run. Each value of a model, in whichever graph, has a slot.

use std::sync::OnceLock;

use super::{ElementType, ops::Op, patterns::Shortcut};
use crate::Tensor;

pub(super) type Slot = usize;

pub(super) enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Texts(Vec<String>),
    Element(ElementType),
    Graph(Graph),
}

pub(super) struct Node {
    pub op: &'static Op,
    /// Its name, or else that of its first output.
    pub name: String,
    pub attributes: Vec<(String, Attribute)>,
    /// A tensor among the attributes comes last.
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub shortcuts: Vec<Shortcut>,
    /// What nothing needs after it. A tensor that keeps a handle would be stored, and not fused.
    pub last_uses: Vec<Slot>,
    /// What its op has made of its weight.
    pub prepared: OnceLock<Tensor>,
}

pub(super) struct Graph {
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// As they are declared, for a loop that never runs.
    pub output_ports: Vec<Option<super::Port>>,
    pub nodes: Vec<Node>,
    /// Slots before this one belong to the graphs around it.
    pub first: Slot,
    /// Those of them that it reads.
    pub captured: Vec<Slot>,
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(it, _)| it == name).map(|(_, value)| value)
    }

    pub fn given_int(&self, name: &str) -> Option<i64> {
        if let Attribute::Int(it) = self.attribute(name)? { Some(*it) } else { None }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.given_int(name).unwrap_or(default)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn given_float(&self, name: &str) -> Option<f64> {
        if let Attribute::Float(it) = self.attribute(name)? { Some(*it) } else { None }
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.given_float(name).unwrap_or(default)
    }

    pub fn text<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        if let Some(Attribute::Text(it)) = self.attribute(name) { it } else { default }
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Ints(it) = self.attribute(name)? { Some(it) } else { None }
    }

    pub fn element(&self, name: &str) -> Option<ElementType> {
        if let Attribute::Element(it) = self.attribute(name)? { Some(*it) } else { None }
    }

    /// The op's table requires it.
    pub fn graph(&self, name: &str) -> &Graph {
        let Some(Attribute::Graph(graph)) = self.attribute(name) else {
            unreachable!("it was checked")
        };
        graph
    }

    /// Every slot that it, its shortcuts or its graphs may touch.
    pub fn slots(&self) -> Vec<Slot> {
        let mut slots: Vec<_> =
            self.inputs.iter().chain(&self.outputs).flatten().copied().collect();
        slots.extend(self.shortcuts.iter().flat_map(Shortcut::slots));
        for (_, attribute) in &self.attributes {
            if let Attribute::Graph(graph) = attribute {
                slots.extend(&graph.captured);
            }
        }
        slots
    }
}
