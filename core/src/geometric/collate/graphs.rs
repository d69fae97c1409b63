//! Graphs as named tensors.

use std::collections::BTreeMap;

use crate::{Result, Tensor};

/// Tensors by name.
pub type Fields = BTreeMap<String, Tensor>;

/// A graph, or a batch of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Graph {
    /// Each has a row for every node.
    pub nodes: Fields,
    /// `index` is [2, edges], and each other has a row for every edge.
    pub edges: Fields,
    /// Those of the whole graph, such as its label.
    pub globals: Fields,
}

/// A graph whose nodes and edges have types, each with fields like those of a [`Graph`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TypedGraph {
    /// Each type counts its nodes from 0.
    pub nodes: BTreeMap<String, Fields>,
    /// By the source's type, the edge's name and the target's type.
    pub edges: BTreeMap<[String; 3], Fields>,
    /// Those of the whole graph.
    pub globals: Fields,
}

impl Graph {
    /// With the nodes' field `x` and the edges' `index`.
    pub fn new(x: &Tensor, edge_index: &Tensor) -> Self {
        let one = |name: &str, value: &Tensor| Fields::from([(name.into(), value.clone())]);
        Self { nodes: one("x", x), edges: one("index", edge_index), globals: Fields::new() }
    }
}

impl TypedGraph {
    pub(super) fn of_plain(graph: &Graph) -> Self {
        let Graph { nodes, edges, globals } = graph.clone();
        let edges = (!edges.is_empty()).then(|| (Default::default(), edges));
        Self { nodes: [(String::new(), nodes)].into(), edges: edges.into_iter().collect(), globals }
    }

    pub(super) fn into_plain(self) -> Graph {
        Graph {
            nodes: self.nodes.into_values().flatten().collect(),
            edges: self.edges.into_values().flatten().collect(),
            globals: self.globals,
        }
    }

    pub(super) fn globals_as_rows(&self) -> Result<Fields> {
        self.globals.iter().map(|(name, it)| Ok((name.clone(), it.unsqueeze(0)?))).collect()
    }
}
