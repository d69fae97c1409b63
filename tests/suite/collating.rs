//! Batches of graphs with a fixed size.

use coracle::{
    Device, DeviceChoice, DeviceOptions, Result, Tensor,
    autograd::grad,
    compile,
    geometric::{Aggregation, Collater, Edges, Fields, GcnConv, Graph, TypedGraph, global_pool},
    nn::{Module, Parameter},
    optim::{Adam, Optimizer},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], plain_graphs_are_joined_padded_and_trimmed);
    suite.add(&[], each_type_has_its_own_counts);
    suite.add(&[], what_does_not_fit_is_refused);
    suite.add_on(Setup::BOTH, padding_changes_no_loss_and_no_gradient);
    suite.add_on_both(an_epoch_compiles_one_program);
}

fn ints(values: &[i32], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape, &Device::cpu()).unwrap()
}

#[track_caller]
fn assert_fields(fields: &Fields, wanted: &[(&str, &[i32])]) {
    let read = |it: &Tensor| Array::read(it).unwrap().values.iter().map(|&it| it as i32).collect();
    let got: Vec<(&str, Vec<i32>)> =
        fields.iter().map(|(name, it)| (name.as_str(), read(it))).collect();
    assert_eq!(got, wanted.iter().map(|(name, it)| (*name, it.to_vec())).collect::<Vec<_>>());
}

fn two_graphs() -> [Graph; 2] {
    [(&[1, 2][..], &[0, 1][..], 7), (&[3, 4, 5], &[2, 0, 0, 1], 8)].map(|(x, index, label)| {
        let mut graph = Graph::new(&ints(x, &[x.len()]), &ints(index, &[2, index.len() / 2]));
        graph.edges.insert("weight".into(), ints(&x[..index.len() / 2], &[index.len() / 2]));
        graph.globals.insert("y".into(), ints(&[label], &[]));
        graph
    })
}

fn plain_graphs_are_joined_padded_and_trimmed() -> Outcome {
    let batch = Collater::new(4, 7, 6).collate(&two_graphs()).wait()?;
    let (owners, mask) = ([0, 0, 1, 1, 1, 2, 2], [1, 1, 1, 1, 1, 0, 0]);
    assert_fields(
        &batch.nodes,
        &[("batch", &owners), ("mask", &mask), ("x", &[1, 2, 3, 4, 5, 0, 0])],
    );
    let index = [0, 4, 2, 5, 6, 5, 1, 2, 3, 5, 6, 5];
    assert_fields(
        &batch.edges,
        &[("index", &index), ("mask", &[1, 1, 1, 0, 0, 0]), ("weight", &[1, 3, 4, 0, 0, 0])],
    );
    assert_fields(&batch.globals, &[("mask", &[1, 1, 0, 0]), ("y", &[7, 8, 0, 0])]);

    let exact = Collater::new(2, 5, 3).trim(true).collate(&two_graphs()).wait()?;
    assert_fields(&exact.globals, &[("mask", &[1, 1]), ("y", &[7, 8])]);
    let trimmed = Collater::new(3, 5, 4).trim(true).collate(&two_graphs()).wait()?;
    assert_fields(
        &trimmed.edges,
        &[("index", &[0, 2, 4, 4, 1, 3, 4, 4]), ("mask", &[1, 1, 0, 0]), ("weight", &[1, 4, 0, 0])],
    );
    let trimmed = Collater::new(2, 4, 1).trim(true).collate(&two_graphs()).wait()?;
    assert_fields(
        &trimmed.nodes,
        &[("batch", &[0, 0, 1, 1]), ("mask", &[1, 1, 0, 0]), ("x", &[1, 2, 0, 0])],
    );
    assert_fields(&trimmed.globals, &[("mask", &[1, 0]), ("y", &[7, 0])]);
    let trimmed = Collater::new(3, 3, 4).trim(true).collate(&two_graphs()).wait()?;
    assert_fields(&trimmed.globals, &[("mask", &[1, 0, 0]), ("y", &[7, 0, 0])]);
    assert_refused(Collater::new(1, 9, 9).trim(true).collate(&two_graphs()).wait(), &["no graph"]);
    Ok(())
}

fn each_type_has_its_own_counts() -> Outcome {
    const WRITES: [&str; 3] = ["author", "writes", "paper"];
    let graph = |authors: &[i32], papers: &[i32], index: &[i32]| {
        let one = |name: &str, values, shape: &[usize]| {
            Fields::from([(name.into(), ints(values, shape))])
        };
        let nodes = [("author", authors), ("paper", papers)]
            .map(|(name, x)| (name.into(), one("x", x, &[x.len()])));
        let edges = [(WRITES.map(Into::into), one("index", index, &[2, index.len() / 2]))];
        let mut graph = TypedGraph::default();
        (graph.nodes, graph.edges) = (nodes.into(), edges.into());
        graph
    };
    let graphs = [graph(&[1], &[2, 3], &[0, 1]), graph(&[], &[4], &[]), graph(&[5], &[6], &[0, 0])];
    let batch = Collater::new(4, 3, 9)
        .nodes_of("paper", 5)
        .edges_of(WRITES, 3)
        .collate_typed(&graphs)
        .wait()?;
    assert_fields(
        &batch.nodes["author"],
        &[("batch", &[0, 2, 3]), ("mask", &[1, 1, 0]), ("x", &[1, 5, 0])],
    );
    assert_eq!(batch.nodes["paper"]["batch"].to_vec::<i32>().wait()?, [0, 0, 1, 2, 3]);
    assert_fields(
        &batch.edges[&WRITES.map(Into::into)],
        &[("index", &[0, 1, 2, 1, 3, 4]), ("mask", &[1, 1, 0])],
    );
    assert_refused(
        Collater::new(4, 3, 9).collate_typed(&graphs).wait(),
        &["4 nodes of type paper exceed 3"],
    );
    assert_refused(
        Collater::new(4, 9, 9).nodes_of("papers", 5).collate_typed(&graphs).wait(),
        &["papers"],
    );
    Ok(())
}

fn what_does_not_fit_is_refused() -> Outcome {
    for ([graphs, nodes, edges], words) in [
        ([1, 9, 9], "2 graphs exceed 1"),
        ([3, 4, 9], "5 nodes exceed 4"),
        ([3, 9, 2], "3 edges exceed 2"),
        ([2, 9, 9], "no dummy graph"),
        ([3, 5, 9], "none for padding edges"),
    ] {
        assert_refused(
            Collater::new(graphs, nodes, edges).collate(&two_graphs()).wait(),
            &["too large", words],
        );
    }
    let with = |change: fn(&mut Graph) -> Option<Tensor>| {
        let mut graphs = two_graphs();
        change(&mut graphs[0]);
        Collater::new(3, 9, 9).collate(&graphs).wait()
    };
    // In the batch that node would exist, but in the next graph.
    assert_refused(
        with(|it| it.edges.insert("index".into(), ints(&[0, 2], &[2, 1]))),
        &["node 2", "missing"],
    );
    assert_refused(
        with(|it| it.nodes.insert("x".into(), ints(&[1, 2], &[2, 1]))),
        &["the field x"],
    );
    assert_refused(with(|it| it.edges.insert("weight".into(), ints(&[1, 2], &[2]))), &["one size"]);
    assert_refused(with(|it| it.globals.remove("y")), &["names of their fields"]);
    assert_refused(Collater::new(3, 9, 9).collate(&[]).wait(), &["empty"]);
    Ok(())
}

fn random_graph(seed: u64, device: &Device) -> Graph {
    let mut random = Random(seed);
    let (nodes, edges) = (1 + random.below(9), random.below(15));
    let index = (0..2 * edges).map(|_| random.below(nodes) as i32).collect();
    let index = Tensor::from_vec(index, [2, edges], device).unwrap();
    let mut graph = Graph::new(&Array::random(&[nodes, 5], seed).on(device).unwrap(), &index);
    graph.globals.insert("y".into(), Tensor::from_slice(&[seed as i32 % 5], (), device).unwrap());
    graph
}

fn inputs(batch: &Graph) -> [Tensor; 5] {
    let Graph { nodes, edges, globals, .. } = batch;
    [&nodes["x"], &edges["index"], &nodes["batch"], &globals["y"], &globals["mask"]]
        .map(Tensor::clone)
}

fn loss(layers: &[GcnConv; 2], inputs: &[Tensor]) -> Result<Tensor> {
    let [x, index, batch, labels, mask] = inputs else { unreachable!() };
    let edges = Edges::new(index, x.size(0)?)?;
    let x =
        layers[1].forward(&layers[0].forward(x, &edges, None)?.add(1)?.relu()?, &edges, None)?;
    global_pool(&x, batch, labels.numel(), Aggregation::Mean)?
        .cross_entropy(&mask.where_cond(labels, -100)?)
}

fn padding_changes_no_loss_and_no_gradient(device: &Device) -> Outcome {
    let layers = [GcnConv::new(5, 5, device)?, GcnConv::new(5, 5, device)?];
    let graphs: Vec<_> = (0..4).map(|seed| random_graph(seed, device)).collect();
    let with_grads = |loss: Tensor| {
        let leaves: Vec<_> = layers.parameters().iter().map(Parameter::tensor).collect();
        grad(&loss, &leaves.iter().collect::<Vec<_>>()).map(|grads| [vec![loss], grads].concat())
    };
    let padded =
        with_grads(loss(&layers, &inputs(&Collater::new(7, 50, 80).collate(&graphs).wait()?))?)?;
    // Each graph by itself, with no collater.
    let mut sum = Tensor::from_slice(&[0f32], (), device)?;
    for Graph { nodes, edges, globals, .. } in &graphs {
        let (batch, label) = (vec![0; nodes["x"].size(0)?], globals["y"].reshape(1)?);
        let batch = Tensor::from_slice(&batch, batch.len(), device)?;
        sum = sum.add(loss(
            &layers,
            &[nodes["x"].clone(), edges["index"].clone(), batch, label.clone(), label.ge(0)?],
        )?)?;
    }
    for (got, wanted) in padded.iter().zip(with_grads(sum.div(4)?)?) {
        Array::read(&wanted)?.assert_is(got, 1e-6, got);
    }
    Ok(())
}

fn an_epoch_compiles_one_program(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let layers = [GcnConv::new(5, 5, &device)?, GcnConv::new(5, 5, &device)?];
    let graphs: Vec<_> = (0..22).map(|seed| random_graph(seed, &device)).collect();
    let mut optimizer = Optimizer::new(layers.parameters(), Adam::new(0.02))?;
    let mut train = compile(|inputs| {
        let loss = loss(&layers, inputs)?;
        loss.backward()?;
        Ok(vec![loss])
    });
    let mut epoch = || {
        let losses = graphs.chunks(4).map(|graphs| {
            let inputs = inputs(&Collater::new(7, 50, 80).collate(graphs).wait()?);
            train.step(&mut optimizer, &inputs.each_ref()).wait()?[0].item::<f32>().wait()
        });
        losses.sum::<Result<f32>>()
    };
    let first = epoch()?;
    // One more made the first values of the parameters and of the optimizer's state.
    assert_eq!(device.stats().programs_built, 2);
    assert!(epoch()? < first);
    assert_eq!((device.stats().programs_built, train.compilations()), (2, 1));
    Ok(())
}
