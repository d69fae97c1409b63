//! The collater. A graph crosses as a list of fields, each `[type, name, tensor]`. The type is a list
//! of no names for a global, of one for nodes, and of three for edges.

use coracle::geometric::{Collater, Fields, TypedGraph};
use js_sys::{Array, Promise};
use wasm_bindgen::prelude::*;

use super::{
    handles,
    results::{Output, promise},
};

fn items(list: &JsValue) -> Vec<JsValue> {
    list.unchecked_ref::<Array>().to_vec()
}

fn texts(list: &JsValue) -> Vec<String> {
    items(list).iter().filter_map(JsValue::as_string).collect()
}

fn number(value: &JsValue) -> usize {
    value.as_f64().unwrap_throw() as usize
}

fn graph_from(fields: &JsValue) -> TypedGraph {
    let mut graph = TypedGraph::default();
    for field in items(fields).iter().map(items) {
        let store = match &texts(&field[0])[..] {
            [name] => graph.nodes.entry(name.clone()).or_default(),
            [source, name, target] => {
                graph.edges.entry([source, name, target].map(Clone::clone)).or_default()
            }
            _ => &mut graph.globals,
        };
        store
            .insert(field[1].as_string().unwrap_throw(), handles::tensor(number(&field[2]) as u32));
    }
    graph
}

fn fields_of(graph: TypedGraph) -> Vec<JsValue> {
    let nodes = graph.nodes.into_iter().map(|(name, fields)| (vec![name], fields));
    let edges = graph.edges.into_iter().map(|(names, fields)| (names.to_vec(), fields));
    let listed = |(names, fields): (Vec<String>, Fields)| {
        fields.into_iter().map(move |(name, value)| (names.clone(), name, value).into_js())
    };
    nodes.chain(edges).chain([(Vec::new(), graph.globals)]).flat_map(listed).collect()
}

/// `counts` are those of graphs, nodes and edges, and each of `by_type` is `[type, count]`.
#[wasm_bindgen(unchecked_return_type = "Promise<[string[], string, number][]>")]
pub fn collate(graphs: &Array, counts: &[usize], by_type: &Array, trims: bool) -> Promise {
    let graphs: Vec<_> = graphs.iter().map(|it| graph_from(&it)).collect();
    let mut collater = Collater::new(counts[0], counts[1], counts[2]).trim(trims);
    for entry in by_type.iter().map(|it| items(&it)) {
        collater = match &texts(&entry[0])[..] {
            [source, name, target] => collater.edges_of([source, name, target], number(&entry[1])),
            names => collater.nodes_of(&names[0], number(&entry[1])),
        };
    }
    promise(async move { collater.collate_typed(&graphs).await.map(fields_of) })
}
