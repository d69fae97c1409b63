//! The random generator.

use coracle::{DType, Device, Result, RngState, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], draws_have_their_distributions);
    suite.add(&[Need::Gpu], every_device_gives_the_same_stream);
    suite.add(&[], ranges_and_identities);
    suite.add(&[], a_borrowed_stream_leaves_the_devices_as_it_was);
}

const COUNT: usize = 40_000;

fn draws(seed: u64, device: &Device) -> Result<Vec<Array>> {
    device.manual_seed(seed);
    let (weights, ones) =
        (Tensor::from_slice(&[1f32, 0., 3.], 3, device)?, Tensor::ones(COUNT, DType::F32, device)?);
    let draws = [
        Tensor::randn(COUNT, device)?,
        Tensor::rand(COUNT, device)?,
        (&ones * 0.25).bernoulli()?,
        ones.dropout(0.5)?,
        Tensor::randint(-1, 2, COUNT, device)?,
        Tensor::randint(0, 3 << 29, COUNT, device)?.fmod(3)?,
        weights.multinomial(COUNT, true).wait()?,
        weights.expand([COUNT, 3])?.multinomial(2, false).wait()?.select(1, 0)?,
        Tensor::randperm(COUNT, device)?,
    ];
    draws.iter().map(Array::read).collect()
}

fn draws_have_their_distributions() -> Outcome {
    let device = open(Setup::Cpu.options());
    let all = draws(1, &device)?;
    let moments = [
        (0.0, 1.0),
        (0.5, 1.0 / 12.0),
        (0.25, 3.0 / 16.0),
        (1.0, 1.0),
        (0.0, 2.0 / 3.0),
        (1.0, 2.0 / 3.0),
        (1.5, 0.75),
        (1.5, 0.75),
    ];
    for (at, (Array { values, .. }, (mean, variance))) in all.iter().zip(moments).enumerate() {
        let average = |lag: usize| {
            values.iter().zip(&values[lag..]).map(|(a, b)| (a - mean) * (b - mean)).sum::<f64>()
                / COUNT as f64
                / variance
        };
        let shift = (values.iter().sum::<f64>() / COUNT as f64 - mean) / f64::sqrt(variance);
        assert!(
            shift.abs() < 0.02 && (average(0) - 1.0).abs() < 0.03 && average(1).abs() < 0.02,
            "draw {at}"
        );
    }
    assert!(!all[6].values.contains(&1.0) && !all[7].values.contains(&1.0));
    let mut order = all[8].values.clone();
    assert!(order.windows(2).filter(|it| it[0] < it[1]).count().abs_diff(COUNT / 2) < 300);
    order.sort_by(f64::total_cmp);
    assert!(order.into_iter().eq((0..COUNT).map(|it| it as f64)));

    assert!(draws(1, &device)? == all && draws(2, &device)?.iter().zip(&all).all(|(a, b)| a != b));
    let weights = Tensor::from_slice(&[1f32, 0.], 2, &device)?;
    assert_refused(weights.multinomial(2, false).wait(), &["2 above zero"]);
    assert_refused((weights - 0.5).multinomial(1, true).wait(), &["not negative"]);
    Ok(())
}

fn every_device_gives_the_same_stream() -> Outcome {
    let (want, got) =
        (draws(5, &open(Setup::Cpu.options()))?, draws(5, &open(Setup::GpuHardware.options()))?);
    assert_eq!(want[0].mismatch(&got[0], 2e-6, 2e-6), None);
    assert!(want[1..] == got[1..]);
    Ok(())
}

fn ranges_and_identities() -> Outcome {
    let device = Device::cpu();
    assert_eq!(Tensor::arange_by(5, -1, -2, &device)?.to_vec::<i32>().wait()?, [5, 3, 1]);
    assert_eq!(
        Tensor::arange_by(0.0, 1.0, 0.25, &device)?.to_vec::<f32>().wait()?,
        [0.0, 0.25, 0.5, 0.75]
    );
    assert_eq!(Tensor::linspace(1.0, 2.0, 3, &device)?.to_vec::<f32>().wait()?, [1.0, 1.5, 2.0]);
    assert_eq!(Tensor::eye(2, DType::U8, &device)?.to_vec::<u8>().wait()?, [1, 0, 0, 1]);
    assert_refused(Tensor::arange_by(0, 1, 0, &device), &["do not lead"]);
    Ok(())
}

fn a_borrowed_stream_leaves_the_devices_as_it_was() -> Outcome {
    let device = open(Setup::Cpu.options());
    let draw = || Tensor::rand(4, &device);
    device.manual_seed(7);
    let (want, before) = (Array::read(&draw()?)?, device.rng_state());
    let again = device.with_rng_state(RngState { seed: 7, draws: 0 }, draw)?;
    want.assert_is(&again, 0.0, "the draw");
    device.with_rng_state(RngState { seed: 8, draws: 5 }, draw)?;
    assert_eq!(device.rng_state(), before);
    Ok(())
}
