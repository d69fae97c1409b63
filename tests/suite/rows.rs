//! Reductions and norms against plain loops.

use coracle::{DType, Device, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Outcome, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, reductions_along_a_middle_dimension);
    suite.add_on(Setup::FUSED, rows_of_a_million);
    suite.add_on(Setup::ALL, argmax_takes_the_first_tie_or_nan);
    suite.add_on(Setup::ALL, norms);
    suite.add_on(Setup::ALL, f16_does_not_overflow_inside_a_sum);
}

fn reductions_along_a_middle_dimension(device: &Device) -> Outcome {
    for shape in [[3, 5, 1], [2, 100, 1], [2, 3000, 1], [2, 70, 3], [1, 1500, 9], [2, 3, 1100]] {
        let x = Array::random(&shape, 1);
        let folded = |combine: fn(f64, f64) -> f64| {
            Array::from_fn(&[shape[0], shape[2]], |at| {
                (0..shape[1]).map(|step| x.at(&[at[0], step, at[1]])).reduce(combine).unwrap()
            })
        };
        let tensor = x.on(device)?;
        folded(|a, b| a + b).assert_is(&tensor.sum(1, false)?, 0.0, shape);
        folded(f64::max).assert_is(&tensor.amax(1, false)?, 0.0, shape);
        folded(f64::min).assert_is(&tensor.amin(-2, false)?, 0.0, shape);
        let total: f64 = x.values.iter().sum();
        let swapped = tensor.transpose(0, 2)?.sum([0, 2], true)?.sum((), false)?;
        Array::from_fn(&[], |_| total).assert_is(&swapped, 0.0, shape);
    }
    Ok(())
}

fn rows_of_a_million(device: &Device) -> Outcome {
    let x = Array::from_fn(&[2, 1_000_003], |at| if at[1] == 999_999 { 3.0 } else { 1.0 });
    let tensor = x.on(device)?;
    Array::from_fn(&[2], |_| 1_000_005.0).assert_is(&tensor.sum(1, false)?, 0.0, "sum");
    Array::from_fn(&[2], |_| 999_999.0).assert_is(&tensor.argmax(1, false)?, 0.0, "argmax");
    let scale = (1_000_003f64 / 1_000_011.0).sqrt();
    x.map(|it| it * scale).assert_is(&tensor.rms_norm(1_000_003, None, 0.0)?, 1e-6, "norm");
    Ok(())
}

fn argmax_takes_the_first_tie_or_nan(device: &Device) -> Outcome {
    const LOW: f32 = f32::NEG_INFINITY;
    let rows = [[1., 7., 7., 0.], [9., f32::NAN, 2., f32::NAN], [LOW; 4]];
    let tensor = Tensor::from_slice(rows.as_flattened(), [3, 4], device)?;
    assert_eq!(tensor.argmax(1, false)?.to_vec::<i32>().wait()?, [1, 1, 0]);
    assert_eq!(tensor.argmin(1, false)?.to_vec::<i32>().wait()?, [3, 1, 0]);
    Ok(())
}

fn norms(device: &Device) -> Outcome {
    for shape in [[1, 1], [11, 7], [3, 100], [2, 576], [2, 4100]] {
        // The large mean would cancel in a variance that is taken in one pass.
        let x = Array::random(&shape, 1).map(|it| it + 100.0);
        let [weight, bias] = [2, 3].map(|seed| Array::random(&shape[1..], seed));
        let normalised = |centered: bool| {
            let moments: Vec<_> = (x.values.chunks(shape[1]))
                .map(|row| {
                    let mean = f64::from(centered) * row.iter().sum::<f64>() / row.len() as f64;
                    let squares: f64 = row.iter().map(|it| (it - mean).powi(2)).sum();
                    (mean, (squares / row.len() as f64 + 1e-3).sqrt())
                })
                .collect();
            Array::from_fn(&shape, |at| {
                let (mean, spread) = moments[at[0]];
                (x.at(at) - mean) / spread * weight.at(&at[1..])
                    + f64::from(centered) * bias.at(&at[1..])
            })
        };
        let (x, gain) = (x.on(device)?, weight.tensor(DType::BF16, device)?);
        normalised(false).assert_is(&x.rms_norm(shape[1], Some(&gain), 1e-3)?, 1e-5, shape);
        let centered = x.layer_norm(shape[1], Some(&gain), Some(&bias.on(device)?), 1e-3)?;
        normalised(true).assert_is(&centered, 2e-4, shape);
    }
    Ok(())
}

fn f16_does_not_overflow_inside_a_sum(device: &Device) -> Outcome {
    let pair = Array { shape: vec![2], values: vec![800.0, -800.0] };
    let normalised = pair.tensor(DType::F16, device)?.layer_norm(2, None, None, 1e-5)?;
    pair.map(f64::signum).assert_is(&normalised, 0.0, "layer_norm");
    let ones = Array::from_fn(&[512, 512], |_| 1.0).tensor(DType::F16, device)?;
    Array::from_fn(&[], |_| 1.0).assert_is(&ones.mean((), false)?, 0.0, "mean");
    Ok(())
}
