//! Graphs and point clouds. A number that picks a function is its place in a list of the TypeScript.

use coracle::{
    Result, Tensor,
    geometric::{
        self, Aggregation, Edges, FpsOptions, GridOptions, Pairs, Picks, SearchOptions, Segments,
    },
};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    handles::{get, insert, tensor},
    ops::recorded,
    results::{promise, thrown},
};
use crate::js::Thrown;

const AGGREGATIONS: [Aggregation; 3] = [Aggregation::Sum, Aggregation::Mean, Aggregation::Max];

enum Found {
    Pairs(Pairs),
    Picks(Picks),
}

fn found(outcome: Result<Found>) -> Thrown<u32> {
    outcome.map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = searchOptions)]
pub fn search_options(
    batch: Option<u32>,
    batch_y: Option<u32>,
    cosine: bool,
    self_loops: bool,
    max_neighbors: Option<usize>,
) -> u32 {
    let options = SearchOptions::default().cosine(cosine).self_loops(self_loops);
    let options = max_neighbors.into_iter().fold(options, SearchOptions::max_neighbors);
    let options = batch.map(tensor).iter().fold(options, SearchOptions::batch);
    insert(batch_y.map(tensor).iter().fold(options, SearchOptions::batch_y))
}

/// `reach` is a count or a radius.
#[wasm_bindgen]
pub fn search(function: u8, x: u32, y: u32, reach: f64, options: u32) -> Thrown<u32> {
    let (x, y, options) = (tensor(x), tensor(y), get::<SearchOptions>(options));
    found(match function {
        0 => geometric::knn(&x, &y, reach as usize, &options).map(Found::Pairs),
        1 => geometric::knn_graph(&x, reach as usize, &options).map(Found::Pairs),
        2 => geometric::radius(&x, &y, reach, &options).map(Found::Pairs),
        3 => geometric::radius_graph(&x, reach, &options).map(Found::Pairs),
        _ => geometric::nearest(&x, &y, &options).map(Found::Picks),
    })
}

#[wasm_bindgen]
pub fn fps(
    x: u32,
    ratio: f64,
    batch: Option<u32>,
    examples: Option<usize>,
    random_start: bool,
) -> Thrown<u32> {
    let options = batch.map(tensor).iter().fold(FpsOptions::default(), FpsOptions::batch);
    let options =
        examples.into_iter().fold(options, FpsOptions::examples).random_start(random_start);
    found(geometric::fps(&tensor(x), ratio, &options).map(Found::Picks))
}

#[wasm_bindgen(js_name = paddedForm)]
pub fn padded_form(found: u32) -> Thrown<u32> {
    match &*get::<Found>(found) {
        Found::Pairs(it) => it.padded(),
        Found::Picks(it) => it.padded(),
    }
    .map(insert)
    .map_err(thrown)
}

#[wasm_bindgen(js_name = compactForm, unchecked_return_type = "Promise<number>")]
pub fn compact_form(found: u32) -> Promise {
    let found = get::<Found>(found);
    promise(async move {
        match &*found {
            Found::Pairs(it) => it.compact().await,
            Found::Picks(it) => it.compact().await,
        }
    })
}

#[wasm_bindgen(js_name = edgesOfPairs)]
pub fn edges_of_pairs(pairs: u32) -> Thrown<u32> {
    let Found::Pairs(pairs) = &*get::<Found>(pairs) else {
        unreachable!("the TypeScript has a class for each")
    };
    pairs.edges().map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = gridCluster)]
pub fn grid_cluster(
    pos: u32,
    size: &[f32],
    start: Option<Vec<f32>>,
    end: Option<Vec<f32>>,
    batch: Option<u32>,
) -> Thrown<u32> {
    let options = batch.map(tensor).iter().fold(GridOptions::default(), GridOptions::batch);
    let options = start.as_deref().into_iter().fold(options, GridOptions::start);
    let options = end.as_deref().into_iter().fold(options, GridOptions::end);
    geometric::grid_cluster(&tensor(pos), size, &options).map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = newSegments)]
pub fn new_segments(index: u32, count: usize) -> Thrown<u32> {
    Segments::new(&tensor(index), count).map(insert).map_err(thrown)
}

/// With no aggregation it is the softmax.
#[wasm_bindgen(js_name = overSegments)]
pub fn over_segments(segments: u32, x: u32, how: Option<usize>, is_recording: bool) -> Thrown<u32> {
    let (segments, x) = (get::<Segments>(segments), tensor(x));
    let work =
        || how.map_or_else(|| segments.softmax(&x), |it| segments.reduce(&x, AGGREGATIONS[it]));
    recorded(is_recording, work).map(insert)
}

#[wasm_bindgen(js_name = globalPool)]
pub fn global_pool(
    x: u32,
    batch: u32,
    graphs: usize,
    how: usize,
    is_recording: bool,
) -> Thrown<u32> {
    let work = || geometric::global_pool(&tensor(x), &tensor(batch), graphs, AGGREGATIONS[how]);
    recorded(is_recording, work).map(insert)
}

#[wasm_bindgen(js_name = newEdges)]
pub fn new_edges(edge_index: u32, sources: usize, targets: usize) -> Thrown<u32> {
    Edges::between(&tensor(edge_index), sources, targets).map(insert).map_err(thrown)
}

#[wasm_bindgen(js_name = alongEdges)]
pub fn along_edges(
    method: u8,
    edges: u32,
    x: u32,
    weights: Option<u32>,
    how: usize,
    is_recording: bool,
) -> Thrown<u32> {
    let (edges, x, weights, how) =
        (get::<Edges>(edges), tensor(x), weights.map(tensor), AGGREGATIONS[how]);
    let work = || -> Result<Tensor> {
        match method {
            0 => edges.propagate(&x, weights.as_ref(), how),
            1 => edges.propagate_normalized(&x, weights.as_ref()),
            2 => edges.at_sources(&x),
            3 => edges.at_targets(&x),
            4 => edges.aggregate(&x, how),
            _ => edges.softmax(&x),
        }
    };
    recorded(is_recording, work).map(insert)
}
