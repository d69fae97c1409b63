//! Searches, sampling and grids, against loops over all pairs.

use std::process::Command;

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, Tensor,
    geometric::{
        Aggregation, FpsOptions, GridOptions, Pairs, SearchOptions, fps, grid_cluster, knn,
        knn_graph, nearest, radius, radius_graph,
    },
};
use coracle_native::{Wait, load_npy, save_npy};
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused, python},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, searches_match_brute_force);
    suite.add_on(Setup::BOTH, cosine_distance_and_nan);
    suite.add_on(Setup::FUSED, sampling_matches_brute_force);
    suite.add_on(Setup::BOTH, grids_match_the_formula);
    suite.add_on(Setup::BOTH, bad_input_is_refused);
    suite.add_on(&[Setup::GpuSoftware], long_loops_are_finished);
    suite.add_on_both(padded_forms_read_nothing_back);
    suite.add_on_both(a_budget_changes_no_pair);
    suite.add(&[Need::Python, Need::Gpu], it_agrees_with_scipy);
}

/// Coordinates are whole numbers, so every distance is exact and ties are real.
#[derive(Debug)]
struct Cloud {
    points: Vec<Vec<f64>>,
    dims: usize,
    batch: Vec<i32>,
}

impl Cloud {
    fn new(random: &mut Random, sizes: &[usize], dims: usize, side: usize, origin: f64) -> Self {
        let batch: Vec<_> = sizes.iter().zip(0..).flat_map(|(&size, it)| vec![it; size]).collect();
        let mut point = |_| (0..dims).map(|_| origin + random.below(side) as f64).collect();
        Self { points: batch.iter().map(&mut point).collect(), dims, batch }
    }

    fn on(&self, device: &Device) -> coracle::Result<[Tensor; 2]> {
        let (count, values) = (self.batch.len(), self.points.concat());
        let points = Array { shape: vec![count, self.dims], values }.on(device)?;
        Ok([points, Tensor::from_slice(&self.batch, count, device)?])
    }

    /// For each query, up to `k` points of its example.
    fn around(&self, queries: &Self, k: usize, radius: f64, skips_self: bool) -> Vec<Vec<i32>> {
        let around = |(own, query): (usize, &Vec<f64>)| {
            let others = (0..self.batch.len()).filter(|&it| self.batch[it] == queries.batch[own]);
            let others = others.filter(|&it| !(skips_self && it == own));
            let mut all: Vec<_> =
                others.map(|it| (square(query, &self.points[it]), it as i32)).collect();
            all.retain(|it| it.0 < radius * radius);
            all.sort_by(|a, b| a.0.total_cmp(&b.0));
            all.iter().take(k).map(|it| it.1).collect()
        };
        queries.points.iter().enumerate().map(around).collect()
    }

    fn farthest(&self, ratio: f64, starts: impl Fn(usize) -> Option<usize>) -> Vec<i32> {
        let (mut picks, mut first) = (Vec::new(), 0);
        for example in self.batch.chunk_by(i32::eq) {
            let (own, mut gaps) =
                (&self.points[first..][..example.len()], vec![f64::MAX; example.len()]);
            let mut next = starts(picks.len()).map_or(0, |it| it - first);
            for _ in 0..(own.len() as f64 * ratio).ceil() as usize {
                picks.push((first + next) as i32);
                gaps.iter_mut()
                    .zip(own)
                    .for_each(|(gap, it)| *gap = gap.min(square(it, &own[next])));
                gaps[next] = -1.0;
                next = (0..own.len()).rev().max_by(|&a, &b| gaps[a].total_cmp(&gaps[b])).unwrap();
            }
            first += own.len();
        }
        picks
    }
}

fn square(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

fn read(indices: coracle::Result<Tensor>) -> Vec<i32> {
    indices.and_then(|it| it.to_vec().wait()).unwrap()
}

#[track_caller]
fn assert_pairs(got: &Pairs, wanted: &[Vec<i32>], k: usize, is_graph: bool, case: &str) {
    let mut rows = [Vec::new(), Vec::new()];
    for (found, query) in wanted.iter().zip(0..) {
        for slot in 0..k {
            rows[usize::from(is_graph)].push(found.get(slot).map_or(-1, |_| query));
            rows[usize::from(!is_graph)].push(found.get(slot).map_or(-1, |&it| it));
        }
    }
    let mut all = rows.concat();
    assert!(read(got.padded()) == all, "padded {case}");
    all.retain(|&it| it >= 0);
    let compact = got.compact().wait().unwrap();
    assert_eq!(compact.shape(), [2, all.len() / 2], "{case}");
    assert!(read(Ok(compact)) == all, "compact {case}");
}

/// A third of the examples are empty.
fn sizes(random: &mut Random, examples: usize, most: usize) -> Vec<usize> {
    (0..examples).map(|_| if random.below(3) == 0 { 0 } else { 1 + random.below(most) }).collect()
}

fn searches_match_brute_force(device: &Device) -> Outcome {
    let cases = if *device == Setup::Cpu.shared() { 300 } else { 24 };
    for seed in 0..cases {
        let (random, case) = (&mut Random(seed as u64), format!("seed {seed}"));
        let (dims, k) = ([3, 3, 2, 7][seed % 4], [5, 40, 1, 8, 70, 0][seed / 2 % 6]);
        let (side, origin) = ([1, 3, 10, 500][random.below(4)], [0.0, -4e6, 1e7][random.below(3)]);
        let (examples, most) = (1 + random.below(4), [3, 60, 300][random.below(3)]);
        let [x, y] = [(); 2].map(|()| {
            let sizes = sizes(random, examples, most);
            Cloud::new(random, &sizes, dims, side, origin)
        });
        let ([points, mut batch], [queries, batch_y]) = (x.on(device)?, y.on(device)?);
        if seed % 5 == 0 {
            batch = batch.add(0)?;
        }
        let (r, loops) = (random.below(1 + side / 2) as f64, seed % 3 == 0);
        let (usual, far) = (SearchOptions::default(), f64::INFINITY);
        let within = if examples > 1 { usual.clone().batch(&batch) } else { usual.clone() };
        let between = if examples > 1 { within.clone().batch_y(&batch_y) } else { usual };
        let (within, capped) =
            (within.self_loops(loops), |it: &SearchOptions| it.clone().max_neighbors(k));
        for (pairs, wanted, is_graph) in [
            (knn(&points, &queries, k, &between)?, x.around(&y, k, far, false), false),
            (radius(&points, &queries, r, &capped(&between))?, x.around(&y, k, r, false), false),
            (knn_graph(&points, k, &within)?, x.around(&x, k, far, !loops), true),
            (radius_graph(&points, r, &capped(&within))?, x.around(&x, k, r, !loops), true),
        ] {
            assert_pairs(&pairs, &wanted, k, is_graph, &case);
            if seed % 6 == 0 {
                let numbers = Tensor::arange(x.batch.len(), device)?.mul(1.0)?;
                let sums = pairs
                    .edges()?
                    .propagate(&numbers, None, Aggregation::Sum)?
                    .to_dtype(DType::I32);
                assert!(
                    read(sums).into_iter().eq(wanted.iter().map(|it| it.iter().sum::<i32>())),
                    "{case}"
                );
            }
        }

        let wanted: Vec<_> =
            y.around(&x, 1, far, false).iter().map(|it| *it.first().unwrap_or(&-1)).collect();
        let found = nearest(&points, &queries, &between)?;
        assert_eq!(read(found.padded()), wanted, "{case}");
        match wanted.contains(&-1) {
            true => assert_refused(found.compact().wait(), &["no nearest"]),
            false => assert_eq!(read(found.compact().wait()), wanted, "{case}"),
        }
    }
    Ok(())
}

fn cosine_distance_and_nan(device: &Device) -> Outcome {
    // At 0, 90, 180 and 45 degrees, with no direction, and at 72 degrees.
    let x = [9e25f32, 0., 0., 2., -1., 0., 1e-25, 1e-25, 0., 0., 1., 3.];
    let (x, y) = (
        Tensor::from_slice(&x, [6, 2], device)?,
        Tensor::from_slice(&[2f32, 0.2], [1, 2], device)?,
    );
    let cosine = SearchOptions::default().cosine(true);
    assert_pairs(&knn(&x, &y, 6, &cosine)?, &[vec![0, 3, 5, 1, 4, 2]], 6, false, "cosine");
    assert_pairs(&radius(&x, &y, 0.5, &cosine)?, &[vec![0, 3]], 32, false, "cosine radius");

    let x = Tensor::from_slice(&[0., 0., f32::NAN, 1., 3., 0., 1., 0.], [4, 2], device)?;
    let wanted = [vec![3, 2], vec![], vec![3, 0], vec![0, 2]];
    assert_pairs(&knn_graph(&x, 3, &SearchOptions::default())?, &wanted, 3, true, "NaN");
    Ok(())
}

fn sampling_matches_brute_force(device: &Device) -> Outcome {
    for seed in 0..10 {
        let random = &mut Random(seed as u64);
        let (sizes, ratio) = (sizes(random, 1 + seed % 4, 400), [0.25, 1.0, 0.015625][seed % 3]);
        let cloud = Cloud::new(random, &sizes, 1 + seed % 5, [2, 40][seed % 2], 1e6);
        let [points, batch] = cloud.on(device)?;
        let options = match seed % 4 {
            0 => FpsOptions::default(),
            1 => FpsOptions::default().batch(&batch.add(0)?).examples(sizes.len()),
            _ => FpsOptions::default().batch(&batch),
        };
        let (found, wanted) = (fps(&points, ratio, &options)?, cloud.farthest(ratio, |_| None));
        assert_eq!(read(found.compact().wait()), wanted, "seed {seed}");
        let padded = read(found.padded());
        assert!(padded.starts_with(&wanted) && padded[wanted.len()..].iter().all(|&it| it == -1));

        let drawn = read(fps(&points, ratio, &options.random_start(true))?.compact().wait());
        assert_eq!(drawn, cloud.farthest(ratio, |at| Some(drawn[at] as usize)), "seed {seed}");
    }
    let line = Tensor::arange(100, device)?;
    let start =
        |_| read(fps(&line, 0.07, &FpsOptions::default().random_start(true)).unwrap().padded());
    let draws: Vec<_> = (0..8).map(start).collect();
    assert!(draws.iter().all(|it| it.len() == 7) && draws.iter().any(|it| it[0] != draws[0][0]));
    Ok(())
}

fn grids_match_the_formula(device: &Device) -> Outcome {
    let pos = Tensor::from_slice(&[0f32, 0., 11., 9., 2., 8., 2., 2., 8., 3.], [5, 2], device)?;
    let usual = GridOptions::default;
    assert_eq!(read(grid_cluster(&pos, &[5.], &usual())), [0, 5, 3, 0, 1]);
    assert_eq!(read(grid_cluster(&pos, &[5., 5.], &usual().end(&[19.]))), [0, 6, 4, 0, 1]);
    assert_eq!(read(grid_cluster(&pos, &[5.], &usual().start(&[-5., 0.]))), [1, 7, 5, 1, 2]);
    for seed in 0..4 {
        let cloud = Cloud::new(&mut Random(seed), &[70, 0, 30], 3, 100, -3e6);
        let ([points, batch], size) = (cloud.on(device)?, [3., 7., 0.5]);
        let bound = |dim: usize, pick| cloud.points.iter().map(|it| it[dim]).reduce(pick).unwrap();
        let id = |(point, &example): (&Vec<f64>, &i32)| {
            (0..3).rev().fold(example, |id, dim| {
                let cell = |at: f64| {
                    ((at - bound(dim, f64::min as fn(_, _) -> _)) / f64::from(size[dim])) as i32
                };
                id * (cell(bound(dim, f64::max)) + 1) + cell(point[dim])
            })
        };
        let wanted: Vec<_> = cloud.points.iter().zip(&cloud.batch).map(id).collect();
        assert_eq!(read(grid_cluster(&points, &size, &usual().batch(&batch))), wanted);
    }

    let ids = |corner: [f32; 2]| {
        let pos = Tensor::from_slice(&[0., 0., corner[0], corner[1]], [2, 2], device)?;
        grid_cluster(&pos, &[1.], &usual())?.to_vec::<i32>().wait()
    };
    assert_eq!(ids([65535., 32766.])?, [0, 65536 * 32767 - 1]);
    for corner in [[65535., 32767.], [1e6, 1e6], [3e9, 0.], [0., 1e30]] {
        assert_refused(ids(corner), &["overflow"]);
    }
    assert_refused(ids([f32::NAN, 1.]), &["not finite"]);
    assert_refused(grid_cluster(&pos, &[5.], &usual().end(&[9.]))?.eval().wait(), &["outside"]);
    assert_refused(grid_cluster(&pos, &[0.], &usual()), &["above 0"]);
    assert_refused(grid_cluster(&pos, &[1.; 3], &usual()), &["1 or 2"]);
    Ok(())
}

fn bad_input_is_refused(device: &Device) -> Outcome {
    let (x, usual) = (Array::random(&[4, 3], 1).on(device)?, SearchOptions::default);
    let each = |batch: &Tensor| {
        [
            knn_graph(&x, 2, &usual().batch(batch)).and_then(|it| it.padded()),
            fps(&x, 0.5, &FpsOptions::default().batch(batch).examples(2))
                .and_then(|it| it.padded()),
            grid_cluster(&x, &[1.], &GridOptions::default().batch(batch)),
        ]
    };
    for (values, words) in [([0, 1, 0, 1], "not sorted"), ([-1, 0, 0, 1], "batch vector")] {
        let batch = Tensor::from_slice(&values, 4, device)?;
        each(&batch).into_iter().for_each(|it| assert_refused(it, &[words]));
        for lazy in each(&batch.add(0)?) {
            assert_refused(lazy?.eval().wait(), &[words]);
        }
    }
    let batch = Tensor::from_slice(&[0, 0, 1, 2], 4, device)?;
    assert_refused(fps(&x, 0.5, &FpsOptions::default().batch(&batch).examples(2)), &["example 2"]);
    assert_refused(
        fps(&x, 0.5, &FpsOptions::default().batch(&batch.add(0)?)),
        &["number of examples"],
    );
    assert_refused(fps(&x, 1.5, &FpsOptions::default()), &["ratio"]);
    assert_refused(knn(&x, &x, 1, &usual().batch(&batch)), &["both x and y"]);
    assert_refused(knn_graph(&x, 1, &usual().batch(&batch.narrow(0, 0, 3)?)), &["must be [4]"]);
    assert_refused(knn(&x, &x.narrow(1, 0, 2)?, 1, &usual()), &["as many coordinates"]);
    assert_refused(knn_graph(&x, 1, &usual().max_neighbors(2)), &["max_neighbors"]);
    assert_refused(knn(&x, &x, 1, &usual().self_loops(true)), &["self_loops"]);
    assert_refused(radius_graph(&x, f64::NAN, &usual()), &["radius"]);
    assert_refused(knn_graph(&x, usize::MAX, &usual())?.padded(), &[]);
    assert_eq!(knn_graph(&x, usize::MAX, &usual())?.compact().wait()?.shape(), [2, 12]);
    Ok(())
}

/// An older lavapipe ends a thread's loops after 65,535 iterations.
fn long_loops_are_finished(device: &Device) -> Outcome {
    // Among equal points nothing is pruned, and the one that differs comes last on the curve.
    let mut line = vec![0f32; 90_000];
    line[89_999] = 1.0;
    let (x, y) =
        (Tensor::from_vec(line, 90_000, device)?, Tensor::from_slice(&[0.6f32, 0.4], 2, device)?);
    let pairs = knn(&x, &y, 2, &SearchOptions::default())?;
    assert_pairs(&pairs, &[vec![89_999, 0], vec![0, 1]], 2, false, "equal points");

    let cloud = Cloud::new(&mut Random(1), &[3000], 3, 1000, 0.0);
    let picks = fps(&cloud.on(device)?[0], 0.25, &FpsOptions::default())?;
    assert_eq!(read(picks.padded()), cloud.farthest(0.25, |_| None));
    Ok(())
}

fn padded_forms_read_nothing_back(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let [x, batch] = Cloud::new(&mut Random(1), &[50, 20], 3, 9, 0.0).on(&device)?;
    let pairs = radius_graph(&x, 3.0, &SearchOptions::default().batch(&batch))?.padded()?;
    let picks = fps(&x, 0.5, &FpsOptions::default().batch(&batch))?.padded()?;
    coracle::eval(&[&pairs, &picks]).wait()?;
    assert_eq!((device.stats().downloaded, device.stats().programs_built), (0, 1));
    Ok(())
}

fn a_budget_changes_no_pair(choice: DeviceChoice) -> Outcome {
    let (budget, random) = (ByteSize::mib(2), &mut Random(1));
    let device = open(budgeted(choice, budget));
    // The first has more points than the budget has room for, and the second more pairs.
    for (sizes, queries, k) in [([150_000, 40_000], [20, 9], 3), ([90, 200], [9000, 3000], 32)] {
        let [x, y] = [sizes, queries].map(|sizes| Cloud::new(random, &sizes, 3, 200, 1e6));
        let ([points, batch], [queries, batch_y]) = (x.on(&device)?, y.on(&device)?);
        let options = SearchOptions::default().batch(&batch).batch_y(&batch_y).max_neighbors(k);
        let pairs = radius(&points, &queries, 100.0, &options)?;
        assert_pairs(&pairs, &x.around(&y, k, 100.0, false), k, false, "paged");
    }
    let cloud = Cloud::new(random, &[6000, 5000, 7000, 6000, 5000], 3, 200, 0.0);
    let [points, batch] = cloud.on(&device)?;
    let picks = fps(&points, 0.001953125, &FpsOptions::default().batch(&batch))?;
    assert_eq!(read(picks.compact().wait()), cloud.farthest(0.001953125, |_| None));
    assert!(device.stats().peak <= budget.0);
    Ok(())
}

fn it_agrees_with_scipy() -> Outcome {
    let (folder, cpu) = (tempfile::tempdir()?, open(Setup::Cpu.options()));
    let [x, y] = [100_000, 5000].map(|count| Tensor::randn([count, 3], &cpu).unwrap());
    save_npy(folder.path().join("x.npy"), &x)?;
    save_npy(folder.path().join("y.npy"), &y)?;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/kd_tree.py");
    assert!(
        Command::new(python())
            .arg(script)
            .arg(folder.path())
            .args(["16", "0.1"])
            .status()?
            .success()
    );
    let (points, queries) = (Array::read(&x)?.values, Array::read(&y)?.values);
    for choice in [DeviceChoice::Cpu, DeviceChoice::Gpu(0)] {
        let device = open(budgeted(choice, ByteSize::mib(64)));
        let (x, y, options) = (x.to(&device)?, y.to(&device)?, SearchOptions::default());
        for (name, pairs) in [
            ("knn", knn(&x, &y, 16, &options)?),
            ("radius", radius(&x, &y, 0.1, &options.clone().max_neighbors(16))?),
        ] {
            let wanted = read(
                load_npy(folder.path().join(format!("{name}.npy")), &cpu)?.to_dtype(DType::I32),
            );
            let got = read(pairs.padded()?.select(0, 1));
            assert_eq!(got.len(), wanted.len());
            for (at, (&got, &wanted)) in got.iter().zip(&wanted).enumerate() {
                // SciPy works in f64, and so may order two points that f32 cannot tell apart.
                let distance = |it: i32| match usize::try_from(it) {
                    Ok(it) => square(&points[3 * it..][..3], &queries[at / 16 * 3..][..3]),
                    Err(_) => 0.01,
                };
                assert!((distance(got) / distance(wanted) - 1.0).abs() < 1e-6, "{name} at {at}");
            }
        }
    }
    Ok(())
}
