//! The precision of products, and training in 16 bits.

use coracle::{
    DType, Device, MatmulPrecision, Reduction, Result, Tensor, autocast,
    nn::{Layer, Linear, Module, Parameter},
    optim::{AdamW, GradScaler, Optimizer, Sgd},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, open},
    harness::{Outcome, Suite, assert_refused},
};

use crate::matmul::product;

pub fn register(suite: &mut Suite) {
    for &setup in Setup::FUSED {
        let name = format!("precision::each_level_keeps_its_bits::{}", setup.name());
        let options = setup.options().webgpu_default_limits(false);
        suite.add_named(name, setup.needs(), move || each_level_keeps_its_bits(&open(options)));
    }
    suite.add(&[], autocast_sets_the_dtypes);
    suite.add_on(&Setup::FUSED[..2], training_in_16_bits_follows_f32);
    suite.add(&[], scaling_saves_small_gradients_and_skips_overflows);
}

fn each_level_keeps_its_bits(device: &Device) -> Outcome {
    let mut random = Random(1);
    let mut full = |shape: &[usize]| {
        Array::from_fn(shape, |_| f64::from(random.bits() as i32 as f32) / 2f64.powi(31))
    };
    // Large enough that matrix units are the default.
    let (a, b) = (full(&[512, 16]), full(&[16, 512]));
    let (wanted, magnitudes) = (product(&a, &b), product(&a.map(f64::abs), &b.map(f64::abs)));
    for (name, bits) in [("auto", 20), ("highest", 20), ("high", 10), ("medium", 7)] {
        device.set_matmul_precision(name.parse()?);
        let got = a.on(device)?.matmul(&b.on(device)?)?;
        // What counts is the setting at the call.
        device.set_matmul_precision(MatmulPrecision::Medium);
        let errors =
            Array::read(&got)?.values.into_iter().zip(&wanted.values).map(|(a, b)| (a - b).abs());
        let worst =
            errors.zip(&magnitudes.values).map(|(error, size)| error / size).fold(0.0, f64::max);
        assert!(worst < 0.5f64.powi(bits), "{name}: {worst}");
    }
    device.set_matmul_precision(MatmulPrecision::High);
    let [huge, tiny] =
        [(&a, 120), (&b, -100)].map(|(it, power)| it.map(|x| x * 2f64.powi(power)).on(device));
    wanted.assert_is(&huge?.matmul(&tiny?)?.mul(0.5f64.powi(20))?, 4e-3, "far beyond f16");
    assert_eq!(MatmulPrecision::default(), MatmulPrecision::Auto);
    assert_refused("low".parse::<MatmulPrecision>(), &["low", "medium"]);
    Ok(())
}

fn autocast_sets_the_dtypes() -> Outcome {
    let x = Array::random(&[1, 4, 4, 4], 1).on(&Device::cpu())?;
    let dtypes = || -> Result<_> {
        let y =
            x.linear(&x.select(0, 0)?.select(0, 0)?, Some(&x.flatten(0, -1)?.narrow(0, 0, 4)?))?;
        let others = [
            x.conv2d(&x, None, &Default::default())?,
            y.softmax(1)?,
            y.mse_loss(&y, Reduction::Sum)?,
            x.exp()?,
        ];
        Ok([y].iter().chain(&others).map(|it| it.dtype().name()).collect::<Vec<_>>())
    };
    assert_eq!(autocast(DType::BF16, dtypes)?, ["bf16", "bf16", "f32", "f32", "f32"]);
    assert_eq!(autocast(DType::F16, || autocast(DType::F32, dtypes))?, ["f32"; 5]);
    assert_refused(autocast(DType::I32, dtypes), &["autocast", "i32"]);
    assert_eq!(dtypes()?, ["f32"; 5]);
    Ok(())
}

fn training_in_16_bits_follows_f32(device: &Device) -> Outcome {
    let x = Array::random(&[32, 8], 1).on(device)?;
    let train = |dtype| -> Outcome<Vec<f32>> {
        let layers = [Linear::new(8, 16, device)?, Linear::new(16, 8, device)?];
        let parameters: Vec<_> = layers.iter().flat_map(Module::parameters).collect();
        for (seed, parameter) in (2..).zip(&parameters) {
            parameter
                .set(&Array::random(parameter.tensor().shape(), seed).on(device)?.mul(0.3)?)?;
        }
        let (mut optimizer, mut losses) =
            (Optimizer::new(parameters.clone(), AdamW::new(2e-2))?, Vec::new());
        let mut scaler = GradScaler::new(1024.0, 0)?;
        for _ in 0..30 {
            let loss = autocast(dtype, || {
                layers[1].forward(&layers[0].forward(&x)?.tanh()?)?.mse_loss(&x, Reduction::Mean)
            })?;
            scaler.scale(&loss)?.backward()?;
            assert!(scaler.step(&mut optimizer).wait()?);
            assert!(parameters.iter().all(|it| it.grad().unwrap().dtype() == DType::F32));
            optimizer.zero_grad();
            losses.push(loss.item().wait()?);
        }
        Ok(losses)
    };
    let exact = train(DType::F32)?;
    assert!(exact[29] < exact[0] / 10.0);
    for (dtype, tolerance) in [(DType::F16, 5e-3), (DType::BF16, 4e-2)] {
        let mixed = train(dtype)?;
        let is_close = mixed.iter().zip(&exact).all(|(a, b)| (a - b).abs() < tolerance * b);
        assert!(is_close && mixed != exact, "{dtype}: {mixed:?}, not {exact:?}");
    }
    Ok(())
}

fn scaling_saves_small_gradients_and_skips_overflows() -> Outcome {
    let device = Device::cpu();
    let step = |scaler: &mut GradScaler, slope: f64| -> Outcome<(bool, f32)> {
        let weight = Parameter::new(Tensor::zeros([1, 1], DType::F32, &device)?)?;
        let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(1.0))?;
        let y = autocast(DType::F16, || weight.tensor().ones_like().matmul(&weight.tensor()))?;
        scaler.scale(&y.to_dtype(DType::F32)?.mul(slope)?)?.backward()?;
        scaler.unscale(&optimizer)?;
        assert_refused(scaler.unscale(&optimizer), &["one optimizer"]);
        Ok((scaler.step(&mut optimizer).wait()?, weight.tensor().item().wait()?))
    };
    let (tiny, mut scaler) = (0.5f64.powi(30), GradScaler::default());
    assert_eq!(step(&mut GradScaler::new(1.0, 0)?, tiny)?, (true, 0.0));
    assert_eq!(step(&mut scaler, tiny)?, (true, -tiny as f32));
    assert_eq!((step(&mut scaler, 1.0)?, scaler.state()), ((false, 0.0), (32_768.0, 0)));
    assert_eq!((step(&mut scaler, 1.0)?, scaler.state()), ((true, -1.0), (32_768.0, 1)));
    let mut ripe = GradScaler::new(8.0, 1999)?;
    assert_eq!((step(&mut ripe, 1.0)?, ripe.state()), ((true, -1.0), (16.0, 0)));
    assert_refused(GradScaler::new(0.0, 0), &["positive"]);
    Ok(())
}
