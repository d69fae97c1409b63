//! Joins graphs into batches of one fixed size, so that one program serves them all.

mod columns;
mod graphs;

use std::collections::BTreeMap;

use self::columns::{common_rows, padded_fields};
pub use self::graphs::{Fields, Graph, TypedGraph};
use super::checks;
use crate::{Device, Element, Error, Result, Tensor, base::require, storage::no_room};

const OP: &str = "collate";

/// Pads batches to set counts of graphs, nodes and edges. It works on the host, and compiles nothing.
///
/// A batch has the fields of its graphs, joined and padded with zeros; those of whole graphs are
/// stacked. Nodes, edges and globals gain a bool `mask` of the real ones, and nodes their `batch`
/// vector. Padding nodes belong to the first dummy graph, and padding edges join padding nodes. So a
/// batch that needs padding must leave room for that graph, and for such a node.
#[derive(Clone, Debug)]
#[must_use]
pub struct Collater {
    graphs: usize,
    nodes: usize,
    edges: usize,
    nodes_by_type: BTreeMap<String, usize>,
    edges_by_type: BTreeMap<[String; 3], usize>,
    trims: bool,
}

/// Where the nodes of one type go.
struct Placed {
    /// For each graph: how many it has, where they start, and how many are kept.
    graphs: Vec<[usize; 3]>,
    real: usize,
    room: usize,
}

fn too_large(what: std::fmt::Arguments<'_>) -> Error {
    Error::invalid(
        OP,
        format!("the batch is too large: {what}; raise the counts, or turn trimming on"),
    )
}

/// For messages. A plain graph's one type has no name.
fn of_type(names: &[String]) -> String {
    if names.iter().all(String::is_empty) {
        String::new()
    } else {
        format!(" of type {}", names.join(" "))
    }
}

/// The first elements that fill a shape.
fn filled<T: Element>(
    shape: &[usize],
    elements: impl Iterator<Item = T>,
    device: &Device,
) -> Result<Tensor> {
    let (mut list, len) = (Vec::new(), shape.iter().product());
    list.try_reserve_exact(len).map_err(|_| no_room(T::DTYPE.bytes(len)))?;
    list.extend(elements.take(len));
    Tensor::from_vec(list, shape, device)
}

fn mask(real: usize, room: usize, device: &Device) -> Result<Tensor> {
    filled(&[room], (0..).map(|it| it < real), device)
}

fn add(fields: &mut Fields, name: &str, value: Tensor) -> Result<()> {
    let is_new = fields.insert(name.into(), value).is_none();
    require!(is_new, OP, "a graph has a field named {name}, which the batch needs for its own");
    Ok(())
}

impl Collater {
    /// With so many nodes and edges of each type.
    pub fn new(graphs: usize, nodes: usize, edges: usize) -> Self {
        let (nodes_by_type, edges_by_type) = Default::default();
        Self { graphs, nodes, edges, nodes_by_type, edges_by_type, trims: false }
    }

    /// Another count for one type of node.
    pub fn nodes_of(mut self, node_type: &str, count: usize) -> Self {
        self.nodes_by_type.insert(node_type.into(), count);
        self
    }

    /// Another count for one type of edge: its source's type, its name and its target's type.
    pub fn edges_of(mut self, edge_type: [&str; 3], count: usize) -> Self {
        self.edges_by_type.insert(edge_type.map(Into::into), count);
        self
    }

    /// Too large a batch then loses its last graphs, nodes and edges, and is no error. It keeps one place
    /// for a graph, and one for a node of each type, for the padding.
    pub fn trim(self, trims: bool) -> Self {
        Self { trims, ..self }
    }

    /// The graphs must have the same fields.
    pub async fn collate(&self, graphs: &[Graph]) -> Result<Graph> {
        let typed: Vec<_> = graphs.iter().map(TypedGraph::of_plain).collect();
        Ok(self.collate_typed(&typed).await?.into_plain())
    }

    /// The graphs must have the same types and fields, though they may have no rows in some.
    pub async fn collate_typed(&self, graphs: &[TypedGraph]) -> Result<TypedGraph> {
        match self.clone().trim(false).join(graphs).await {
            Err(_) if self.trims => self.join(graphs).await,
            whole => whole,
        }
    }

    async fn join(&self, graphs: &[TypedGraph]) -> Result<TypedGraph> {
        let (first, device) = self.check(graphs)?;
        let is_over = graphs.len() > self.graphs && !self.trims;
        if is_over {
            return Err(too_large(format_args!("{} graphs exceed {}", graphs.len(), self.graphs)));
        }
        let (mut count, mut placed) = (self.kept(graphs.len(), self.graphs), BTreeMap::new());
        let nodes_of = |name: &String| graphs.iter().map(|it| &it.nodes[name]).collect::<Vec<_>>();
        for name in first.nodes.keys() {
            placed.insert(name, self.place(name, &nodes_of(name), count)?);
        }
        // A graph that lost all its nodes is not in the batch.
        let total =
            |graph: usize, at: usize| placed.values().map(|it| it.graphs[graph][at]).sum::<usize>();
        while count > 0 && total(count - 1, 2) == 0 && total(count - 1, 0) > 0 {
            count -= 1;
        }
        require!(count > 0, OP, "trimming would leave no graph; raise the counts");
        let mut batch = TypedGraph::default();
        for (&name, place) in &placed {
            batch
                .nodes
                .insert(name.clone(), Self::nodes(&nodes_of(name), place, count, device).await?);
        }
        for names in first.edges.keys() {
            let stores: Vec<_> = graphs.iter().map(|it| &it.edges[names]).collect();
            let ends = [&placed[&names[0]], &placed[&names[2]]];
            batch.edges.insert(names.clone(), self.edges(names, &stores, ends, device).await?);
        }
        let stores = graphs.iter().map(TypedGraph::globals_as_rows).collect::<Result<Vec<_>>>()?;
        let rows: Vec<_> =
            (0..graphs.len()).map(|it| if it < count { vec![0] } else { vec![] }).collect();
        batch.globals =
            padded_fields(&stores.iter().collect::<Vec<_>>(), &rows, self.graphs).await?;
        add(&mut batch.globals, "mask", mask(count, self.graphs, device)?)?;
        Ok(batch)
    }

    /// The first graph, and its device.
    fn check<'a>(&self, graphs: &'a [TypedGraph]) -> Result<(&'a TypedGraph, &'a Device)> {
        let first =
            graphs.first().ok_or_else(|| Error::invalid(OP, "the list of graphs is empty"))?;
        let any = first.nodes.values().flat_map(Fields::values).next();
        let any = any.ok_or_else(|| Error::invalid(OP, "a graph needs a field of its nodes"))?;
        let have_same_types = |it: &TypedGraph| {
            it.nodes.keys().eq(first.nodes.keys()) && it.edges.keys().eq(first.edges.keys())
        };
        require!(graphs.iter().all(have_same_types), OP, "the graphs differ in their types");
        let ends = first.edges.keys().flat_map(|[source, _, target]| [source, target]);
        for name in ends.chain(self.nodes_by_type.keys()) {
            require!(first.nodes.contains_key(name), OP, "the graphs have no nodes of type {name}");
        }
        for names in self.edges_by_type.keys() {
            require!(
                first.edges.contains_key(names),
                OP,
                "the graphs have no edges{}",
                of_type(names)
            );
        }
        let counts = self.nodes_by_type.values().chain(self.edges_by_type.values());
        let most =
            counts.fold(self.graphs.max(self.nodes).max(self.edges), |most, &it| most.max(it));
        checks::count(OP, "places", most)?;
        Ok((first, any.device()))
    }

    /// How many of some graphs or nodes stay.
    fn kept(&self, count: usize, room: usize) -> usize {
        if self.trims { count.min(room.saturating_sub(1)) } else { count }
    }

    /// Only the first `graphs` of the stores are in the batch.
    fn place(&self, name: &String, stores: &[&Fields], graphs: usize) -> Result<Placed> {
        let (room, label) = (
            *self.nodes_by_type.get(name).unwrap_or(&self.nodes),
            of_type(std::slice::from_ref(name)),
        );
        let mut placed = Placed { graphs: Vec::new(), real: 0, room };
        for (graph, fields) in stores.iter().enumerate() {
            let count = common_rows(fields.values(), &format!("nodes{label}"))?;
            let kept =
                if graph < graphs { self.kept(placed.real + count, room) - placed.real } else { 0 };
            placed.graphs.push([count, placed.real, kept]);
            placed.real += kept;
        }
        match placed.real {
            real if real > room => {
                Err(too_large(format_args!("{real} nodes{label} exceed {room}")))
            }
            real if real < room && graphs == self.graphs => {
                Err(too_large(format_args!("{graphs} graphs leave no dummy graph for the padding")))
            }
            _ => Ok(placed),
        }
    }

    async fn nodes(
        stores: &[&Fields],
        placed: &Placed,
        dummy: usize,
        device: &Device,
    ) -> Result<Fields> {
        let rows: Vec<Vec<usize>> = placed.graphs.iter().map(|it| (0..it[2]).collect()).collect();
        let mut fields = padded_fields(stores, &rows, placed.room).await?;
        let owners = rows.iter().zip(0..).flat_map(|(rows, graph)| rows.iter().map(move |_| graph));
        let batch = owners.chain(std::iter::repeat(dummy as i32));
        add(&mut fields, "batch", filled(&[placed.room], batch, device)?)?;
        add(&mut fields, "mask", mask(placed.real, placed.room, device)?)?;
        Ok(fields)
    }

    async fn edges(
        &self,
        names: &[String; 3],
        stores: &[&Fields],
        ends: [&Placed; 2],
        device: &Device,
    ) -> Result<Fields> {
        let (room, label) = (*self.edges_by_type.get(names).unwrap_or(&self.edges), of_type(names));
        let (mut index, mut rows, mut others) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
        for (graph, &fields) in stores.iter().enumerate() {
            let mut fields = fields.clone();
            let lacking =
                || Error::invalid(OP, format!("the edges{label} have no field named index"));
            let own = checks::edge_shape(OP, &fields.remove("index").ok_or_else(lacking)?)?;
            let count =
                common_rows(fields.values().chain([&own.select(0, 0)?]), &format!("edges{label}"))?;
            let (own, [source, target]) =
                (own.to_vec::<i32>().await?, ends.map(|it| it.graphs[graph]));
            let mut kept = Vec::new();
            for edge in 0..count {
                let pair = [own[edge], own[count + edge]];
                checks::edge(OP, edge, pair, [source[0], target[0]])?;
                let are_kept = (pair[0] as usize) < source[2] && (pair[1] as usize) < target[2];
                if are_kept && !(self.trims && index[0].len() == room) {
                    index[0].push(pair[0] + source[1] as i32);
                    index[1].push(pair[1] + target[1] as i32);
                    kept.push(edge);
                }
            }
            rows.push(kept);
            others.push(fields);
        }
        let real = index[0].len();
        if real > room {
            return Err(too_large(format_args!("{real} edges{label} exceed {room}")));
        }
        if let Some(full) = ends.iter().find(|it| real < room && it.real == it.room) {
            return Err(too_large(format_args!(
                "{} nodes leave none for padding edges{label}",
                full.real
            )));
        }
        // The padding nodes take turns, since one with all the edges could overflow.
        let index = index.into_iter().zip(ends).flat_map(|(row, end)| {
            row.into_iter().chain((end.real as i32..end.room as i32).cycle()).take(room)
        });
        let mut fields = padded_fields(&others.iter().collect::<Vec<_>>(), &rows, room).await?;
        add(&mut fields, "index", filled(&[2, room], index, device)?)?;
        add(&mut fields, "mask", mask(real, room, device)?)?;
        Ok(fields)
    }
}
