//! f64 against Rust's own.

use std::sync::Arc;

use coracle::{
    ByteSize, ConvOptions, DType, Device, DeviceChoice, Result, Tensor, bf16, f16,
    formats::{SafeTensors, read_npy, write_npy},
    nn::Parameter,
    optim::{Adam, Optimizer},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, functions);
    suite.add_on(Setup::BOTH, casts);
    suite.add(&[], a_setting_in_f32_means_its_decimal);
    suite.add_on(Setup::ALL, no_op_rounds_to_f32);
    suite.add_on(Setup::BOTH, training_keeps_all_bits);
    suite.add_on_both(under_a_budget);
    suite.add(&[], files_keep_all_bits);
}

/// Edges, and numbers of every size with all their bits in use.
fn samples() -> Vec<f64> {
    let edges = [
        0.0,
        0.5,
        1.0,
        1.5,
        2.0,
        2.5,
        3.0,
        1e-300,
        1e300,
        709.0,
        745.0,
        1e22,
        f64::MAX,
        f64::INFINITY,
    ];
    let mut random = Random(1);
    let others = (0..60).map(|at| (random.bits() >> 11) as f64 * 2f64.powi(at / 2 - 70));
    edges.into_iter().chain(others).flat_map(|it| [it, -it]).chain([f64::NAN]).collect()
}

fn vector(values: &[f64], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, values.len(), device)
}

fn functions(device: &Device) -> Outcome {
    type Row = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>, fn(f64, f64) -> f64);
    macro_rules! rows {
        ($($ours:ident $theirs:ident),*; $($row:expr,)*) => {
            &[$((stringify!($ours), |a, _| a.$ours(), |a, _| a.$theirs()),)* $($row,)*]
        };
    }
    let rows: &[Row] = rows! {
        exp exp, expm1 exp_m1, log ln, log1p ln_1p, log2 log2, sqrt sqrt, sin sin, cos cos, tan tan, asin asin, acos acos,
        atan atan, sinh sinh, cosh cosh, tanh tanh, floor floor, ceil ceil, trunc trunc, round round_ties_even, abs abs;
        ("sigmoid", |a, _| a.sigmoid(), |a, _| 1.0 / (1.0 + (-a).exp())),
        ("add", |a, b| a.add(b), |a, b| a + b),
        ("div", |a, b| a.div(b), |a, b| a / b),
        ("pow", |a, b| a.pow(b), f64::powf),
        ("atan2", |a, b| a.atan2(b), f64::atan2),
        ("fmod", |a, b| a.fmod(b), |a, b| a % b),
        ("lt", |a, b| a.lt(b), |a, b| f64::from(a < b)),
        ("maximum", |a, b| a.maximum(b), |a, b| if a > b || a.is_nan() { a } else { b }),
    };
    let samples = samples();
    let (left, right): (Vec<_>, Vec<_>) =
        samples.iter().flat_map(|&a| samples.iter().map(move |&b| (a, b))).unzip();
    let (a, b, mut failures) = (vector(&left, device)?, vector(&right, device)?, Vec::new());
    for (name, ours, theirs) in rows {
        let got = Array::read(&ours(&a, &b)?)?.values;
        let is_wrong = |&at: &usize| {
            let (got, want) = (got[at], theirs(left[at], right[at]));
            // The error of a power grows with the logarithm of its result.
            let relative = 1e-15 * if *name == "pow" { 2.0 + want.abs().ln().abs() } else { 2.0 };
            let is_close =
                want.is_finite() && (got - want).abs() <= relative * want.abs() + f64::MIN_POSITIVE;
            !(is_close || got == want || (got.is_nan() && want.is_nan()))
        };
        let describe = |at: usize| {
            format!(
                "{name}({:e}, {:e}) is {:e}, not {:e}",
                left[at],
                right[at],
                got[at],
                theirs(left[at], right[at])
            )
        };
        failures.extend((0..got.len()).find(is_wrong).map(describe));
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn casts(device: &Device) -> Outcome {
    let ties =
        [1.0 + 2f64.powi(-24), 1.0 + 3.0 * 2f64.powi(-24), 1.0 + 2f64.powi(-24) + 2f64.powi(-52)];
    let values = [samples(), ties.into()].concat();
    let (x, array) = (vector(&values, device)?, Array { shape: vec![values.len()], values });
    let cast = |dtype| x.to_dtype(dtype)?.to_dtype(DType::F64);
    array.map(|it| (it as f32).into()).assert_is(&cast(DType::F32)?, 0.0, "f32");
    array.map(|it| f16::from_f32(it as f32).into()).assert_is(&cast(DType::F16)?, 0.0, "f16");
    array.map(|it| bf16::from_f32(it as f32).into()).assert_is(&cast(DType::BF16)?, 0.0, "bf16");
    array.map(|it| (it != 0.0).into()).assert_is(&cast(DType::Bool)?, 0.0, "bool");
    let whole = [-(2f64.powi(53) - 1.0), 2f64.powi(62), -2.5, 4e9];
    assert_eq!(
        vector(&whole, device)?.to_dtype(DType::I64)?.to_vec::<i64>().wait()?,
        whole.map(|it| it as i64)
    );
    assert_eq!(Tensor::ones((), DType::F64, device)?.mul(0.1)?.item::<f64>().wait()?, 0.1);
    Ok(())
}

/// A change of 1e-10 is lost in f32. Each op must show it, as its gradient foretells.
fn no_op_rounds_to_f32(device: &Device) -> Outcome {
    type Function = fn(&Tensor) -> Result<Tensor>;
    let functions: [(&str, Function); 13] = [
        ("matmul", |x| x.matmul(&x.transpose(-1, -2)?)),
        ("softmax", |x| x.softmax(-1)),
        ("cumsum", |x| x.cumsum(1)),
        ("std", |x| x.std(1, 1.0, true)),
        ("sort", |x| Ok(x.sort(-1, true)?.0)),
        ("gelu", Tensor::gelu),
        ("lgamma", |x| x.add(2)?.lgamma()),
        ("layer_norm", |x| x.layer_norm(5, None, None, 1e-5)),
        ("conv1d", |x| x.conv1d(&x.narrow(2, 0, 3)?, None, &ConvOptions::default().padding(1))),
        ("max_pool1d", |x| x.max_pool1d(&coracle::PoolOptions::new(2))),
        ("attention", |x| {
            x.scaled_dot_product_attention(x, x, &coracle::AttentionOptions::causal())
        }),
        ("cross_entropy", |x| {
            x.flatten(0, 1)?.cross_entropy(&Tensor::arange(6, x.device())?.remainder(5)?)
        }),
        ("index_add", |x| x.index_add(1, &Tensor::zeros(3, DType::I32, x.device())?, x)),
    ];
    let x =
        Array::random(&[2, 3, 5], 1).map(|it| it / 3.0).tensor(DType::F64, device)?.with_grad()?;
    let step = Array::random(&[2, 3, 5], 2).tensor(DType::F64, device)?.mul(1e-10)?;
    for (name, function) in functions {
        let loss = |x: &Tensor| function(x)?.sin()?.sum((), false);
        let foretold: f64 = coracle::autograd::grad(&loss(&x)?, &[&x])?[0]
            .mul(&step)?
            .sum((), false)?
            .item()
            .wait()?;
        let change: f64 = loss(&x.add(&step)?)?.sub(loss(&x)?)?.item().wait()?;
        assert!(
            (change - foretold).abs() < 3e-14 && change.abs() > 1e-13,
            "{name}: {change:e}, not {foretold:e}"
        );
    }
    Ok(())
}

fn a_setting_in_f32_means_its_decimal() -> Outcome {
    let x = vector(&[1.0, -1.0], &Device::cpu())?;
    let normed = x.layer_norm(2, None, None, 0.1)?.to_vec::<f64>().wait()?;
    assert!((normed[0] - 1.1f64.sqrt().recip()).abs() < 1e-15);
    let tokens = x.reshape([1, 2, 1])?;
    let mixed = tokens.scaled_dot_product_attention(
        &tokens,
        &tokens,
        &coracle::AttentionOptions::default().scale(0.3),
    )?;
    assert!((mixed.to_vec::<f64>().wait()?[0] - 0.3f64.tanh()).abs() < 1e-15);
    Ok(())
}

fn training_keeps_all_bits(device: &Device) -> Outcome {
    let weight = Parameter::new(vector(&[1.0], device)?)?;
    let mut optimizer = Optimizer::new([weight.clone()], Adam::new(1e-12))?;
    for _ in 0..3 {
        weight.tensor().sum((), false)?.backward()?;
        optimizer.step_and_zero_grad().wait()?;
    }
    assert!((weight.tensor().item::<f64>().wait()? - (1.0 - 3e-12)).abs() < 1e-15);
    Ok(())
}

fn under_a_budget(choice: DeviceChoice) -> Outcome {
    let (budget, array) = (ByteSize::mib(3), Array::random(&[700, 20], 3).map(|it| it / 3.0));
    let device = open(budgeted(choice, budget));
    let x = array.tensor(DType::F64, &device)?;
    let want = Array::from_fn(&[700], |at| {
        let products = |other: usize| {
            (0..20).map(|it| array.at(&[at[0], it]) * array.at(&[other, it])).sum::<f64>()
        };
        (0..700).map(products).sum()
    });
    want.assert_is(&x.matmul(&x.t()?)?.sum(1, false)?, 1e-13, "products");
    assert!(device.stats().peak <= budget.0);
    Ok(())
}

fn files_keep_all_bits() -> Outcome {
    let device = Device::cpu();
    let doubles = vector(&samples(), &device)?;
    let complex = Array::random(&[3, 2], 1).on(&device)?.view_as_complex()?;
    for tensor in [doubles, complex] {
        let file = SafeTensors::serialize(&[("x", &tensor)], &Default::default()).wait()?;
        let loaded = SafeTensors::open(Arc::new(file)).wait()?.load("x", &device).wait()?;
        for back in [loaded, read_npy(&write_npy(&tensor).wait()?, &device).wait()?] {
            assert_eq!(
                (back.dtype(), back.to_bytes().wait()?),
                (tensor.dtype(), tensor.to_bytes().wait()?)
            );
        }
    }
    Ok(())
}
