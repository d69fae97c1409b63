//! Long sums against f64. Each input has a large mean, at which a running f32 total drifts.

use coracle::{
    AttentionOptions, ByteSize, Device, DeviceChoice, DeviceOptions, PoolOptions, Result, Tensor,
    geometric::{Aggregation, Segments},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite},
};

/// Four steps of an f32, at most. PyTorch's sums are within one or two.
const SUM: f64 = 4.0 * f32::EPSILON as f64;

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, sums_and_variances);
    suite.add_on(Setup::FUSED, norms);
    suite.add_on(Setup::BOTH, scans_windows_and_scatters);
    suite.add_on(Setup::FUSED, long_products);
    suite.add_on(Setup::FUSED, wide_products_and_attention);
    suite.add_on_both(in_many_tiles);
    let hardware = Setup::GpuHardware;
    suite.add_named("sums::every_candidate".into(), hardware.needs(), move || {
        every_candidate(&open(hardware.options().webgpu_default_limits(false)))
    });
}

/// Noise with a spread of about 1, in numbers that f32 holds.
fn around(mean: f64, shape: &[usize]) -> Array {
    let mut random = Random(7);
    Array::from_fn(shape, |_| f64::from((mean + random.below(1 << 20) as f64 / 3e5) as f32))
}

/// Every addition of it rounds the same way.
fn tenths(shape: &[usize]) -> Array {
    Array::from_fn(shape, |_| 0.1f32.into())
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64]) -> f64 {
    let centre = mean(values);
    mean(&values.iter().map(|it| (it - centre).powi(2)).collect::<Vec<_>>())
}

/// A statistic along the middle of three dimensions.
fn along_middle(x: &Array, statistic: impl Fn(&[f64]) -> f64) -> Array {
    Array::from_fn(&[x.shape[0], x.shape[2]], |at| {
        statistic(&(0..x.shape[1]).map(|step| x.at(&[at[0], step, at[1]])).collect::<Vec<_>>())
    })
}

#[track_caller]
fn assert_within(wanted: &Array, got: Result<Tensor>, relative: f64, case: &str) -> Outcome {
    assert_eq!(wanted.mismatch(&Array::read(&got?)?, 0.0, relative), None, "{case}");
    Ok(())
}

fn check_statistics(shape: [usize; 3], device: &Device) -> Outcome {
    for x in [around(1e5, &shape), around(-3e6, &shape), tenths(&shape)] {
        let (tensor, case) = (x.on(device)?, format!("{shape:?} near {}", x.values[0]));
        assert_within(&along_middle(&x, |it| it.iter().sum()), tensor.sum(1, false), SUM, &case)?;
        assert_within(&along_middle(&x, mean), tensor.mean(1, false), SUM, &case)?;
        along_middle(&x, variance).assert_is(&tensor.var(1, 0.0, false)?, 1e-6, &case);
    }
    Ok(())
}

fn sums_and_variances(device: &Device) -> Outcome {
    let shapes = [[1, 500_003, 1], [1, 150_000, 3], [70, 16_000, 1], [1, 9_000, 70]];
    shapes.into_iter().try_for_each(|shape| check_statistics(shape, device))?;

    // Neither the first element nor any other stands for the rest.
    let mut x = around(0.0, &[1, 100_000, 1]);
    x.values[0] = 1e7;
    assert_within(&along_middle(&x, variance), x.on(device)?.var(1, 0.0, false), 1e-6, "an outlier")
}

fn in_many_tiles(choice: DeviceChoice) -> Outcome {
    let options: DeviceOptions = budgeted(choice, ByteSize::mib(32));
    let (device, x) = (open(options.tiles_of(128.try_into()?)), tenths(&[1, 128 * 600, 1]));
    assert_within(
        &along_middle(&x, |it| it.iter().sum()),
        x.on(&device)?.sum(1, false),
        SUM,
        "tiles",
    )
}

fn standardised(x: &Array, len: usize) -> Array {
    let row = |row: &[f64]| {
        let (centre, spread) = (mean(row), (variance(row) + 1e-5).sqrt());
        row.iter().map(|it| (it - centre) / spread).collect::<Vec<_>>()
    };
    Array { shape: x.shape.clone(), values: x.values.chunks(len).flat_map(row).collect() }
}

/// Two steps of an f32 near 100,000, by which a mean may be off.
const NORM: f64 = 2.0 / 128.0;

fn check_rows(len: usize, device: &Device) -> Outcome {
    let x = around(1e5, &[5, len]);
    let got = Array::read(&x.on(device)?.layer_norm(len, None, None, 1e-5)?)?;
    assert_eq!(standardised(&x, len).mismatch(&got, NORM, 0.0), None, "rows of {len}");

    let level = tenths(&[5, len]).on(device)?;
    let all = |value: f64| Array::from_fn(&[5, len], |_| value);
    all(0.0).assert_is(&level.mul(1e6)?.layer_norm(len, None, None, 1e-5)?, 1e-3, len);
    assert_within(&all(1.0), level.rms_norm(len, None, 0.0), SUM, "rms_norm")?;
    let scores = Array::from_fn(&[5, len], |at| if at[1] == 0 { 0.0 } else { -2.25 });
    let total = 1.0 + (len - 1) as f64 * (-2.25f64).exp();
    assert_within(
        &scores.map(|it| it.exp() / total),
        scores.on(device)?.softmax(1),
        2.0 * SUM,
        "softmax",
    )
}

fn norms(device: &Device) -> Outcome {
    [1000, 16_000, 40_000].into_iter().try_for_each(|len| check_rows(len, device))?;

    let x = around(1e5, &[1, 3, 90_000]);
    let (wanted, tensor) = (standardised(&x, 90_000), x.on(device)?);
    let (by_batch, stats) = tensor.transpose(0, 2)?.batch_norm_train(None, None, 1e-5)?;
    for got in [by_batch.transpose(0, 2)?, tensor.group_norm(3, None, None, 1e-5)?] {
        assert_eq!(wanted.mismatch(&Array::read(&got)?, NORM / 2.0, 0.0), None);
    }
    let unbiased = x.values.chunks(90_000).map(|it| variance(it) * 90_000.0 / 89_999.0).collect();
    assert_within(
        &Array { shape: vec![3], values: unbiased },
        Ok(stats.var),
        1e-6,
        "running variance",
    )
}

fn every_candidate(device: &Device) -> Outcome {
    let (mut place, mut count) = (0, 1);
    while place < count {
        device.use_candidate(place).wait();
        check_statistics([600, 2000, 1], device)?;
        check_statistics([1, 4000, 16], device)?;
        check_rows(16_000, device)?;
        place += 1;
        count = count.max(device.use_candidate(place).wait());
    }
    assert!(count >= 3);
    Ok(())
}

fn scans_windows_and_scatters(device: &Device) -> Outcome {
    const LEN: usize = 120 * 120 * 16;
    let (x, tenth) = (tenths(&[LEN]).on(device)?, f64::from(0.1f32));
    let running = Array::from_fn(&[LEN], |at| (at[0] + 1) as f64 * tenth);
    assert_within(&running, x.cumsum(0), 2.0 * SUM, "cumsum")?;

    let pooled = x.reshape([1, 1, 480, 480])?.avg_pool2d(&PoolOptions::new(120));
    assert_within(&tenths(&[1, 1, 4, 4]), pooled, SUM, "avg_pool2d")?;

    let (index, total) =
        (Tensor::from_vec(vec![0; LEN], LEN, device)?, tenths(&[1]).map(|it| it * LEN as f64));
    let added = x.narrow(0, 0, 1)?.zeros_like().index_add(0, &index, &x);
    assert_within(&total, added, 2.0 * SUM, "index_add")?;
    assert_within(
        &total,
        Segments::new(&index, 1)?.reduce(&x, Aggregation::Sum),
        2.0 * SUM,
        "a segment",
    )
}

/// A matrix product sums in runs, in PyTorch too, whose error on these inputs is about 1e-5.
fn long_products(device: &Device) -> Outcome {
    for [rows, depth, columns] in
        [[1, 1_000_003, 1], [1, 70_001, 5], [6, 100_000, 8], [40, 9001, 4]]
    {
        let (a, b) = (tenths(&[rows, depth]).map(|_| 1.0), tenths(&[depth, columns]));
        let wanted = tenths(&[rows, columns]).map(|it| it * depth as f64);
        assert_within(
            &wanted,
            a.on(device)?.matmul(&b.on(device)?),
            1e-5,
            &format!("depth {depth}"),
        )?;
    }
    Ok(())
}

fn wide_products_and_attention(device: &Device) -> Outcome {
    const DEPTH: usize = 16_384;
    let values = around(1e5, &[1, DEPTH, 132]);
    let (means, tensor) = (along_middle(&values, mean), values.on(device)?);
    let rows =
        |count: usize, width: usize| Array::from_fn(&[1, count, width], |at| means.values[at[2]]);
    let weights = Array::from_fn(&[132, DEPTH], |_| 1.0 / DEPTH as f64).on(device)?;
    assert_within(&rows(132, 132), weights.matmul(&tensor), 3e-6, "matmul")?;

    let (query, value) = (tenths(&[1, 256, 8]).on(device)?, tensor.narrow(2, 0, 8)?);
    let attended = query.scaled_dot_product_attention(
        &value.zeros_like(),
        &value,
        &AttentionOptions::default(),
    );
    assert_within(&rows(256, 8), attended, 3e-6, "attention")
}
