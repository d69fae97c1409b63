//! Sorts, selections and scans at the sizes where a GPU takes other kernels, against plain loops.

use coracle::{DType, Device, Result, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

use crate::matrix_units::kernels;

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, sorts_are_stable);
    suite.add_on(Setup::FUSED, topk_is_the_start_of_the_sort);
    suite.add_on(Setup::FUSED, scans_carry_across_parts);
    suite.add_on(Setup::FUSED, many_values_add_to_their_places);
    suite.add_on(Setup::FUSED, a_nucleus_is_the_fewest_that_reach_the_share);
    suite.add(&[], a_hardware_gpu_takes_few_passes);
}

/// Half of the values tie with many others, and the rest differ in all their bytes.
fn mixed(shape: [usize; 2], dtype: DType) -> Array {
    let mut random = Random(shape[1] as u64);
    Array::from_fn(&shape, |_| match (random.below(8), dtype) {
        (0, DType::F32) => [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0][random.below(4)],
        (..4, _) => random.below(5) as f64 - 2.0,
        (_, DType::F32) => f64::from(random.bits() as i32 as f32 / 65536.0),
        _ => f64::from(random.bits() as i32),
    })
}

/// The first `k` positions of each row in order.
fn order(array: &Array, k: usize, descending: bool) -> Vec<i32> {
    let of_row = |row: &[f64]| {
        let mut order: Vec<i32> = (0..row.len() as i32).collect();
        let key =
            |&at: &i32| if row[at as usize].is_nan() { f64::NAN } else { row[at as usize] + 0.0 };
        order.sort_by(|a, b| {
            if descending { key(b).total_cmp(&key(a)) } else { key(a).total_cmp(&key(b)) }
        });
        order.into_iter().take(k)
    };
    array.values.chunks(array.shape[1]).flat_map(of_row).collect()
}

fn sorts_are_stable(device: &Device) -> Outcome {
    for (shape, dtype, descending) in [
        ([300, 3], DType::F32, false),
        ([3, 513], DType::F32, true),
        ([2, 2048], DType::F32, false),
        ([3, 2049], DType::F32, true),
        ([1, 20_001], DType::I32, false),
    ] {
        let array = mixed(shape, dtype);
        let got = array.tensor(dtype, device)?.argsort(1, descending)?.to_vec::<i32>().wait()?;
        assert!(got == order(&array, shape[1], descending), "{shape:?}");
    }
    Ok(())
}

fn topk_is_the_start_of_the_sort(device: &Device) -> Outcome {
    for (shape, k, largest) in [
        ([3, 300], 1, true),
        ([2, 4099], 40, false),
        ([2, 50_000], 700, true),
        ([1, 9000], 2100, false),
        ([2, 300], 200, true),
    ] {
        let array = mixed(shape, DType::F32);
        let (_, got) = array.on(device)?.transpose(0, 1)?.topk(k, 0, largest)?;
        assert!(
            got.transpose(0, 1)?.to_vec::<i32>().wait()? == order(&array, k, largest),
            "{k} of {shape:?}"
        );
    }
    Ok(())
}

fn scans_carry_across_parts(device: &Device) -> Outcome {
    for (shape, dtype) in [([3, 65], DType::F32), ([2, 2049], DType::I64), ([2, 9000], DType::F32)]
    {
        let array = Array::random(&shape, 1).map(|it| it * 128.0);
        let mut wanted = array.clone();
        wanted
            .values
            .chunks_mut(shape[1])
            .for_each(|row| (1..row.len()).for_each(|at| row[at] += row[at - 1]));
        wanted.assert_is(&array.tensor(dtype, device)?.cumsum(1)?, 0.0, shape);
    }
    Ok(())
}

fn many_values_add_to_their_places(device: &Device) -> Outcome {
    for places in [2, 256, 257, 70_000] {
        let (values, mut random) = (Array::random(&[7000], 1), Random(2));
        let index: Vec<_> = (0..7000)
            .map(|at| if at % 2 == 0 { places - 1 } else { random.below(places) })
            .collect();
        let mut wanted = Array::from_fn(&[places], |_| 0.0);
        index.iter().zip(&values.values).for_each(|(&at, value)| wanted.values[at] += value);
        let index = Tensor::from_vec(index.iter().map(|&it| it as i32).collect(), 7000, device)?;
        wanted.assert_is(
            &Tensor::zeros(places, DType::F32, device)?.scatter_add(
                0,
                &index,
                &values.on(device)?,
            )?,
            0.0,
            places,
        );
    }
    Ok(())
}

fn a_nucleus_is_the_fewest_that_reach_the_share(device: &Device) -> Outcome {
    for (len, share) in [(5, 0.0), (700, 0.31), (5000, 0.9), (5000, 0.997)] {
        // Many tie, and some are zero.
        let weights = Array::random(&[3, len], len as u64).map(|it| (it + 0.75).max(0.0).powi(2));
        let mut wanted = weights.map(|_| 0.0);
        for (row, order) in order(&weights, len, true).chunks(len).enumerate() {
            let own = &weights.values[row * len..][..len];
            let mut lacking = (share * own.iter().sum::<f64>()).max(f64::MIN_POSITIVE);
            for &at in order {
                wanted.values[row * len + at as usize] = f64::from(lacking > 0.0);
                lacking -= own[at as usize];
            }
        }
        wanted.assert_is(&weights.on(device)?.nucleus(share)?, 0.0, (len, share));
    }
    assert_refused(Tensor::ones(3, DType::F32, device)?.nucleus(1.5), &["nucleus", "1.5"]);
    Ok(())
}

fn a_hardware_gpu_takes_few_passes() -> Outcome {
    let passes = |len: usize, work: fn(Tensor) -> Result<Tensor>| {
        kernels(|on| work(Tensor::from_vec(vec![1f32; len], len, on)?))
    };
    assert_eq!(passes(2000, |it| it.argsort(0, false))?, ["sort_short"]);
    assert_eq!(
        passes(128_256, |it| Ok(it.topk(50, 0, true)?.1))?,
        ["select", "select", "sort_short"]
    );
    assert_eq!(passes(2000, |it| it.cumsum(0))?, ["scan_workgroup"]);
    let long = passes(1 << 20, |it| it.argsort(0, false))?;
    assert!(
        long.iter().filter(|it| **it == "radix_pass").count() == 4 && long.len() <= 24,
        "{long:?}"
    );
    let nucleus = passes(128_256, |it| it.nucleus(0.9))?;
    assert!(!nucleus.iter().any(|it| it.contains("sort") || it.contains("radix")), "{nucleus:?}");
    Ok(())
}
