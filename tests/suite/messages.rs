//! Segments, message passing and graph layers, against plain loops and dense matrices.

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    autograd::{Backward, grad},
    geometric::{Aggregation, Edges, GcnConv, PointConv, Segments, global_pool},
    nn::{Layer, Linear, Module, Sequential},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, segments_match_dense_masks);
    suite.add_on(Setup::BOTH, propagation_matches_a_dense_matrix);
    suite.add_on(Setup::BOTH, layers_match_their_formulas);
    suite.add_on(Setup::BOTH, hubs_have_no_long_loops);
    suite.add_on(Setup::BOTH, bad_indices_are_refused);
    suite.add_on_both(no_tensor_has_a_row_for_each_edge);
    suite.add_on_both(a_budget_changes_no_sum);
}

const ALL: [Aggregation; 3] = [Aggregation::Sum, Aggregation::Mean, Aggregation::Max];

fn indices(seed: u64, len: usize, below: usize) -> Vec<i32> {
    let mut random = Random(seed);
    (0..len).map(|_| random.below(below) as i32).collect()
}

fn leaf(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Array::random(shape, seed).on(device)?.with_grad()
}

/// Compares a result and its gradients with those that ordinary ops give on the CPU.
#[track_caller]
pub fn assert_same(got: &Tensor, wanted: &Tensor, leaves: &[&Tensor], case: &str) {
    let check = || -> Result<()> {
        let weights = Array::random(wanted.shape(), 9);
        let of = |it: &Tensor| {
            Backward::weighted(&[(it, &weights.on(it.device())?)])?.retain_graph().grad(leaves)
        };
        let (got, wanted) =
            ([vec![got.clone()], of(got)?].concat(), [vec![wanted.clone()], of(wanted)?].concat());
        for (at, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
            Array::read(wanted)?.assert_is(got, 2e-5, (case, at));
        }
        Ok(())
    };
    check().unwrap_or_else(|error| panic!("{case}: {error}"));
}

/// [groups, items, 1], on the CPU.
fn members(index: &[i32], groups: usize) -> Result<Tensor> {
    Array::from_fn(&[groups, index.len(), 1], |at| f64::from(index[at[1]] == at[0] as i32))
        .tensor(DType::Bool, &Device::cpu())
}

fn reduced(members: &Tensor, items: &Tensor, how: Aggregation) -> Result<Tensor> {
    let (sums, counts) = (members.where_cond(items, 0)?.sum(1, false)?, members.sum(1, false)?);
    match how {
        Aggregation::Sum => Ok(sums),
        Aggregation::Mean => sums.div(counts.maximum(1)?),
        _ => counts.gt(0)?.where_cond(members.where_cond(items, -9)?.amax(1, false)?, 0),
    }
}

fn softmax(members: &Tensor, items: &Tensor) -> Result<Tensor> {
    members.where_cond(members.where_cond(items, -1e9)?.softmax(1)?, 0)?.sum(0, false)
}

fn segments_match_dense_masks(device: &Device) -> Outcome {
    // The second has whole blocks in one segment, and all have empty segments and ties.
    for (len, used, count) in [(40, 9, 12), (1500, 2, 3)] {
        let (mut index, x) = (indices(1, len, used), leaf(&[len, 5], 2, &Device::cpu())?);
        let (segments, own) =
            (Segments::new(&Tensor::from_slice(&index, len, device)?, count)?, x.to(device)?);
        for how in ALL {
            let wanted = reduced(&members(&index, count)?, &x, how)?;
            assert_same(&segments.reduce(&own, how)?, &wanted, &[&x], &format!("{how:?} of {len}"));
        }
        let (got, wanted) = (
            segments.softmax(&own.mul(4)?.add(200)?)?,
            softmax(&members(&index, count)?, &x.mul(4)?)?,
        );
        assert_same(&got, &wanted, &[&x], "softmax");
        index.sort();
        let pooled = global_pool(&own, &Tensor::from_slice(&index, len, device)?, count, ALL[1])?;
        assert_same(&pooled, &reduced(&members(&index, count)?, &x, ALL[1])?, &[&x], "pool");
    }
    let none = Segments::new(&Tensor::zeros(0, DType::I32, device)?, 2)?;
    let largest = none.reduce(&Tensor::zeros([0, 2, 3], DType::F16, device)?, ALL[2])?;
    assert_eq!(largest.dtype(), DType::F16);
    Array::from_fn(&[2, 2, 3], |_| 0.0).assert_is(&largest, 0.0, "no rows");
    Ok(())
}

/// With loops, repeats and padding.
fn random_edges(count: usize, [sources, targets]: [usize; 2]) -> [Vec<i32>; 2] {
    let mut ends = [indices(3, count, sources), indices(4, count, targets - 1)];
    ends.iter_mut().for_each(|it| it.iter_mut().step_by(7).for_each(|it| *it = -1));
    ends
}

fn edge_index(ends: &[Vec<i32>; 2], device: &Device) -> Result<Tensor> {
    Tensor::from_vec(ends.concat(), [2, ends[0].len()], device)
}

fn rows_at(x: &Tensor, index: &[i32]) -> Result<Tensor> {
    members(index, x.size(0)?)?.where_cond(x.unsqueeze(1)?, 0)?.sum(0, false)
}

fn propagation_matches_a_dense_matrix(device: &Device) -> Outcome {
    let (ends, cpu) = (random_edges(60, [11, 8]), Device::cpu());
    let (edges, to) =
        (Edges::between(&edge_index(&ends, device)?.add(0)?, 11, 8)?, members(&ends[1], 8)?);
    let (x, weights) = (leaf(&[11, 5], 1, &cpu)?, leaf(&[60], 2, &cpu)?);
    let (own_x, own_weights, rows) = (x.to(device)?, weights.to(device)?, rows_at(&x, &ends[0])?);
    let messages = rows.mul(weights.unsqueeze(1)?)?;
    for how in ALL {
        let (got, case) = (edges.propagate(&own_x, Some(&own_weights), how)?, format!("{how:?}"));
        assert_same(&got, &reduced(&to, &messages, how)?, &[&x, &weights], &case);
    }
    assert_same(
        &edges.propagate(&own_x, None, ALL[0])?,
        &reduced(&to, &rows, ALL[0])?,
        &[&x],
        "plain",
    );
    assert_same(
        &edges.softmax(&edges.at_sources(&own_x)?)?,
        &softmax(&to, &rows)?,
        &[&x],
        "softmax",
    );

    let slope = |sums: Tensor| {
        Backward::of(&sums.square()?.sum((), false)?)?
            .create_graph()
            .grad(&[&weights])
            .map(|it| it[0].clone())
    };
    let got = slope(edges.propagate(&own_x, Some(&own_weights), ALL[0])?)?;
    assert_same(&got, &slope(reduced(&to, &messages, ALL[0])?)?, &[&x, &weights], "second order");
    Ok(())
}

fn layers_match_their_formulas(device: &Device) -> Outcome {
    let (ends, cpu) = (random_edges(60, [9, 9]), Device::cpu());
    let (edges, layer) = (Edges::new(&edge_index(&ends, device)?, 9)?, GcnConv::new(5, 5, device)?);
    assert_eq!(layer.state_dict().keys().collect::<Vec<_>>(), ["bias", "lin.weight"]);
    layer.bias.as_ref().unwrap().set(&Tensor::ones(5, DType::F32, device)?)?;
    let (x, raw, eye) =
        (leaf(&[9, 5], 1, &cpu)?, leaf(&[60], 2, &cpu)?, Tensor::eye(9, DType::Bool, &cpu)?);
    let [from, to] =
        [0, 1].map(|it| members(&ends[it], 9).unwrap().squeeze(2).unwrap().mul(1.0).unwrap());
    let matrix = |weights: &Tensor| to.mul(weights)?.matmul(&from.transpose(0, 1)?);
    let convolved = |matrix: Tensor| {
        let scales = matrix.sum(1, true)?.rsqrt()?;
        let h = x.linear(&layer.lin.weight.tensor().to(&cpu)?, None)?;
        matrix.matmul(&h.mul(&scales)?)?.mul(scales)?.add(1)
    };
    let wanted = convolved(eye.where_cond(1, matrix(&raw.ones_like())?)?)?;
    let weight = layer.lin.weight.tensor();
    assert_same(&layer.forward(&x.to(device)?, &edges, None)?, &wanted, &[&x, &weight], "GCN");
    let (weights, weighted) = (raw.exp()?, matrix(&raw.exp()?)?);
    let wanted = convolved(eye.logical_and(&weighted.eq(0)?)?.where_cond(1, weighted)?)?;
    let got = layer.forward(&x.to(device)?, &edges, Some(&weights.to(device)?))?;
    assert_same(&got, &wanted, &[&x, &raw], "weighted GCN");

    let (linear, points) = (Linear::new(10, 5, device)?, leaf(&[9, 5], 3, &cpu)?);
    let offsets = rows_at(&points, &ends[0])?.sub(rows_at(&points, &ends[1])?)?;
    let messages =
        linear.forward(&Tensor::cat(&[rows_at(&x, &ends[0])?, offsets], 1)?.to(device)?)?;
    let wanted = reduced(&members(&ends[1], 9)?, &messages.to(&cpu)?, Aggregation::Max)?.neg()?;
    let layer =
        PointConv::new(Sequential::new().then(linear), Sequential::new().then_apply(Tensor::neg));
    let own = points.to(device)?;
    assert_same(
        &layer.forward(Some(&x.to(device)?), &own, &own, &edges)?,
        &wanted,
        &[&x, &points],
        "PointConv",
    );
    Ok(())
}

fn hubs_have_no_long_loops(device: &Device) -> Outcome {
    let batch = Tensor::from_vec([vec![0; 100], vec![1; 200_000]].concat(), 200_100, device)?;
    let sums = global_pool(&Tensor::ones(200_100, DType::F32, device)?, &batch, 2, ALL[0])?;
    assert_eq!(sums.to_vec::<f32>().wait()?, [100., 200_000.]);
    Ok(())
}

fn bad_indices_are_refused(device: &Device) -> Outcome {
    let x = Array::random(&[3, 5], 1).on(device)?;
    for ends in [[0, 1, 2, 3], [0, -1, 2, 1], [-2, 0, -2, 0]] {
        let index = Tensor::from_slice(&ends, [2, 2], device)?;
        assert_refused(Edges::new(&index, 3), &["edge", "missing"]);
        let edges = Edges::new(&index.add(0)?, 3)?;
        assert_refused(edges.propagate(&x, None, ALL[0])?.eval().wait(), &["edge", "missing"]);
        assert_refused(edges.at_targets(&x)?.eval().wait(), &["edge", "missing"]);
    }
    let index = Tensor::from_slice(&[1, 0, 2], 3, device)?;
    assert_refused(Segments::new(&index, 2), &["no segment 2"]);
    assert_refused(
        Segments::new(&index.add(0)?, 2)?.reduce(&x, ALL[0])?.eval().wait(),
        &["out of range"],
    );
    assert_refused(global_pool(&x, &index, 3, ALL[0]), &["not sorted"]);
    assert_refused(Edges::new(&index, 3), &["[2, edges]"]);
    let edges = Edges::between(&index.expand([2, 3])?, 4, 3)?;
    assert_refused(edges.propagate(&x, None, ALL[0]), &["4 rows"]);
    assert_refused(edges.propagate_normalized(&x, None), &["sources must be its targets"]);
    Ok(())
}

/// The sums, and their gradients for the rows and the weights.
fn propagated(device: &Device, nodes: usize, count: usize, width: usize) -> Result<Vec<Array>> {
    let edges = Edges::new(&edge_index(&random_edges(count, [nodes; 2]), device)?, nodes)?;
    let (x, weights) = (leaf(&[nodes, width], 1, device)?, leaf(&[count], 2, device)?);
    let sums = edges.propagate(&x, Some(&weights), Aggregation::Sum)?;
    let mut results = grad(&sums.mul(x.detach())?.sum((), false)?, &[&x, &weights])?;
    results.push(sums);
    results.iter().map(Array::read).collect()
}

fn no_tensor_has_a_row_for_each_edge(choice: DeviceChoice) -> Outcome {
    let (device, count, width) = (open(DeviceOptions::new(choice)), 20_000, 256);
    let before = device.stats().peak;
    propagated(&device, 200, count, width)?;
    assert!(device.stats().peak - before < DType::F32.bytes(count * width) / 5);
    Ok(())
}

fn a_budget_changes_no_sum(choice: DeviceChoice) -> Outcome {
    let budget = ByteSize::mib(2);
    let (device, cpu) = (open(budgeted(choice, budget)), Setup::Cpu.shared());
    // The first has more features than the budget has room for, and the second more edges.
    for (nodes, count, width) in [(3000, 900, 100), (40, 150_000, 3)] {
        let wanted = propagated(&cpu, nodes, count, width)?;
        for (wanted, got) in wanted.iter().zip(propagated(&device, nodes, count, width)?) {
            assert_eq!(wanted.mismatch(&got, 1e-4, 1e-5), None, "{nodes} nodes");
        }
    }
    let largest = |on: &Device| {
        let segments = Segments::new(&Tensor::from_vec(indices(1, 6000, 50), 6000, on)?, 60)?;
        segments.reduce(&Array::random(&[6000, 100], 2).on(on)?.sub(2)?, Aggregation::Max)
    };
    Array::read(&largest(&cpu)?)?.assert_is(&largest(&device)?, 0.0, "maxima");
    assert!(device.stats().peak <= budget.0);
    Ok(())
}
