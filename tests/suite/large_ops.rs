//! The parallel ops at sizes that take several stages, and functions at awkward values, against
//! plain loops.

use coracle::{ConvOptions, DType, Device, PoolOptions, Result, Tensor, autograd::grad};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(&Setup::FUSED[..2], a_row_of_a_million_is_scanned_sorted_and_scattered);
    suite.add_on(Setup::FUSED, convolution_over_many_tiles);
    suite.add_on(Setup::FUSED, a_window_past_any_loop_cap);
    suite.add_on(Setup::FUSED, functions_at_awkward_values);
    suite.add(&[], resizing_picks_what_pytorch_picks);
    suite.add_on(Setup::FUSED, every_bad_index_is_an_error);
}

fn a_row_of_a_million_is_scanned_sorted_and_scattered(device: &Device) -> Outcome {
    const COUNT: usize = 1_000_003;
    let mut random = Random(1);
    let keys: Vec<i32> = (0..COUNT).map(|_| random.below(5).min(3) as i32).collect();
    let tensor = Tensor::from_slice(&keys, COUNT, device)?;
    let sums = keys.iter().scan(0, |sum, key| {
        *sum += key;
        Some(*sum)
    });
    assert!(tensor.cumsum(0)?.to_vec::<i32>().wait()?.into_iter().eq(sums));
    let mut order: Vec<i32> = (0..COUNT as i32).collect();
    order.sort_by_key(|&at| -keys[at as usize]);
    assert!(tensor.argsort(0, true)?.to_vec::<i32>().wait()? == order);

    let weights = Array::random(&[COUNT], 2).map(|it| it / 3.0 + 1.0);
    let mut want = Array::from_fn(&[5], |_| 0.0);
    keys.iter().zip(&weights.values).for_each(|(&key, weight)| want.values[key as usize] += weight);
    let binned = || tensor.bincount(Some(&weights.on(device)?), 5).wait();
    want.assert_is(&binned()?, 1e-5, "bincount");
    assert_eq!(binned()?.to_bytes().wait()?, binned()?.to_bytes().wait()?);
    Ok(())
}

fn convolution_over_many_tiles(device: &Device) -> Outcome {
    // The weight's gradient sums over more positions than one dispatch may take.
    for (shape, filters, groups, stride) in
        [([2, 2, 190, 181], 5, 1, 1), ([3, 40, 9, 11], 36, 1, 2), ([2, 6, 37, 20], 6, 6, 1)]
    {
        let [count, channels, height, width] = shape;
        let (x, w) =
            (Array::random(&shape, 1), Array::random(&[filters, channels / groups, 3, 3], 2));
        let weights =
            Array::random(&[count, filters, height.div_ceil(stride), width.div_ceil(stride)], 3);
        let (mut of_x, mut of_w) = (x.map(|_| 0.0), w.map(|_| 0.0));
        let want = Array::from_fn(&weights.shape, |at| {
            let (mut sum, weight, taps) = (0.0, weights.at(at), channels / groups * 9);
            for tap in 0..taps {
                let channel = at[1] / (filters / groups) * (channels / groups) + tap / 9;
                let [row, column] = [at[2] * stride + tap / 3 % 3, at[3] * stride + tap % 3]
                    .map(|it| it.wrapping_sub(1));
                if row < height && column < width {
                    let (pixel, tap) = (
                        ((at[0] * channels + channel) * height + row) * width + column,
                        at[1] * taps + tap,
                    );
                    sum += x.values[pixel] * w.values[tap];
                    of_x.values[pixel] += weight * w.values[tap];
                    of_w.values[tap] += weight * x.values[pixel];
                }
            }
            sum
        });
        let (x, w) = (x.on(device)?.with_grad()?, w.on(device)?.with_grad()?);
        let y =
            x.conv2d(&w, None, &ConvOptions::default().padding(1).stride(stride).groups(groups))?;
        let grads = grad(&(&y * weights.on(device)?).sum((), false)?, &[&x, &w])?;
        for (want, got) in [(want, &y), (of_x, &grads[0]), (of_w, &grads[1])] {
            want.assert_is(got, 1e-5, shape);
        }
    }
    Ok(())
}

fn a_window_past_any_loop_cap(device: &Device) -> Outcome {
    let x = Array::from_fn(&[1, 300, 300], |at| if at[1..] == [299, 298] { 90_001.0 } else { 1.0 })
        .on(device)?;
    assert!((x.avg_pool2d(&PoolOptions::new(300))?.item::<f32>().wait()? - 2.0).abs() < 1e-6);
    assert_eq!(x.max_pool2d_with_indices(&PoolOptions::new(300))?.1.item::<i32>().wait()?, 89_998);
    Ok(())
}

fn functions_at_awkward_values(device: &Device) -> Outcome {
    type Case = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>, fn(f64, f64) -> f64);
    let cases: [Case; 14] = [
        ("sin", |a, _| a.sin(), |a, _| a.sin()),
        ("cos", |a, _| a.cos(), |a, _| a.cos()),
        ("expm1", |a, _| a.expm1(), |a, _| a.exp_m1()),
        ("log1p", |a, _| a.log1p(), |a, _| a.ln_1p()),
        ("log", |a, _| a.log(), |a, _| a.ln()),
        ("asin", |a, _| a.asin(), |a, _| a.asin()),
        ("sinh", |a, _| a.sinh(), |a, _| a.sinh()),
        ("asinh", |a, _| a.asinh(), |a, _| a.asinh()),
        ("acosh", |a, _| a.acosh(), |a, _| a.acosh()),
        ("atan2", |a, b| a.atan2(b), f64::atan2),
        ("hypot", |a, b| a.hypot(b), f64::hypot),
        ("pow", |a, b| a.pow(b), f64::powf),
        ("fmod", |a, b| a.fmod(b), |a, b| a % b),
        ("div_trunc", |a, b| a.div_trunc(b), |a, b| f64::from(a as f32 / b as f32).trunc()),
    ];
    let sizes =
        [0.0, 1e-6, 0.3, 1.0, 2.5, 3.0, 6.0, 21.0, 1000.0, 1.234e9, 7e13, f32::INFINITY, f32::NAN];
    let values: Vec<f64> = sizes.into_iter().flat_map(|it| [it, -it]).map(f64::from).collect();
    let [a, b] = [0, 1].map(|side| Array::from_fn(&[values.len(); 2], |at| values[at[side]]));
    for (name, ours, exact) in cases {
        let want = Array::from_fn(&a.shape, |at| f64::from(exact(a.at(at), b.at(at)) as f32));
        let mismatch =
            want.mismatch(&Array::read(&ours(&a.on(device)?, &b.on(device)?)?)?, 1e-8, 2e-5);
        assert_eq!(mismatch, None, "{name} of {values:?}");
    }

    let (a, b) = (
        Tensor::from_slice(&[i32::MIN, -7, 7, 7], 4, device)?,
        Tensor::from_slice(&[-1, 2, -2, 0], 4, device)?,
    );
    assert_eq!(a.floor_divide(&b)?.to_vec::<i32>().wait()?, [i32::MIN, -4, -4, 0]);
    assert_eq!(a.remainder(&b)?.to_vec::<i32>().wait()?, [0, 1, -1, 0]);
    assert_refused(a.floor_divide(0), &["zero"]);
    Ok(())
}

fn every_bad_index_is_an_error(device: &Device) -> Outcome {
    let x = Tensor::ones([3, 3], DType::F32, device)?;
    let ops: [fn(&Tensor, &Tensor) -> Result<Tensor>; 8] = [
        |x, index| x.gather(0, &index.unsqueeze(0)?),
        |x, index| x.take_along_dim(&index.unsqueeze(0)?, 0),
        |x, index| x.i(index),
        |x, index| x.scatter(0, &index.unsqueeze(0)?, 2.0),
        |x, index| x.scatter_add(1, &index.unsqueeze(0)?, x),
        |x, index| x.index_add(0, index, x),
        |x, index| x.cross_entropy(index),
        |_, index| index.one_hot(3),
    ];
    for (op, bad) in ops.into_iter().flat_map(|op| [3, -4, i32::MAX].map(|bad| (op, bad))) {
        let index = Tensor::from_slice(&[0, bad, 1], 3, device)?;
        assert_refused(op(&x, &index), &[&format!("index {bad}"), "size 3"]);
        assert_refused(
            op(&x, &(&index + 0))?.to_bytes().wait(),
            &[&format!("index {bad}"), "size 3"],
        );
    }
    Ok(())
}

fn resizing_picks_what_pytorch_picks() -> Outcome {
    use coracle::{Interpolation::*, Resize};
    let row = Tensor::from_slice(&[1f32, 2., 4.], [1, 1, 3], &Device::cpu())?;
    for (x, factor, mode, want) in [
        (row.clone(), 1.1, Nearest, &[1., 1., 2.][..]),
        (row.unsqueeze(2)?, 2.1, Nearest, &[1., 1., 2., 2., 4., 4.]),
        (row.clone(), 0.7, NearestExact, &[1., 4.]),
        (row.clone(), 0.7, Area, &[1.5, 3.]),
    ] {
        let got = x.interpolate(&Resize::by(&[factor]), mode)?.to_vec::<f32>().wait()?;
        assert_eq!(&got[..want.len()], want, "{mode:?} by {factor}");
    }
    Ok(())
}
