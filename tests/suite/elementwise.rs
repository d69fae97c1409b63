//! Scalar functions, dtypes and broadcasting.

use coracle::{DType, Device, Result, Tensor, autograd::grad, bf16, f16};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    harness::{Outcome, Suite},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], casts_and_extremes_at_the_edges_on_the_cpu);
    suite.add_on(Setup::FUSED, long_runs_with_and_without_vectors);
    suite.add_on(Setup::FUSED, unary_functions);
    suite.add_on(Setup::FUSED, slopes_of_unary_functions);
    suite.add_on(Setup::BOTH, poles_at_whole_numbers);
    suite.add_on(Setup::ALL, broadcasting_and_comparisons);
    suite.add_on(Setup::FUSED, narrow_dtypes_at_odd_lengths);
    suite.add_on(Setup::FUSED, casts_round_to_nearest_even);
    suite.add_on(Setup::ALL, empty_and_0d_tensors);
    suite.add_on(Setup::FUSED, more_inputs_than_bindings);
    suite.add(&[], types_promote_as_in_pytorch);
}

pub const DTYPES: [DType; 7] =
    [DType::F32, DType::F16, DType::BF16, DType::I32, DType::U32, DType::U8, DType::Bool];

/// A name, the op, and the exact function.
type Case = (&'static str, fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);

/// A shader compiler reasons about the range of what was an integer.
fn poles_at_whole_numbers(device: &Device) -> Outcome {
    let cases: [Case; 8] = [
        ("log", Tensor::log, f64::ln),
        ("log2", Tensor::log2, f64::log2),
        ("log10", Tensor::log10, f64::log10),
        ("log1p", Tensor::log1p, f64::ln_1p),
        ("reciprocal", Tensor::reciprocal, f64::recip),
        ("rsqrt", Tensor::rsqrt, |x| x.sqrt().recip()),
        ("atanh", Tensor::atanh, f64::atanh),
        ("pow", |x| x.pow(-1.5), |x| x.powf(-1.5)),
    ];
    let whole = Array::from_fn(&[4], |at| at[0] as f64 - 1.0);
    for (name, op, exact) in cases {
        let fused = || op(&whole.tensor(DType::I32, device)?.to_dtype(DType::F32)?);
        let (size, is_negative) = (fused()?.abs()?, fused()?.lt(0)?);
        whole.map(|it| exact(it).abs()).assert_is(&size, 1e-5, name);
        whole.map(|it| f64::from(exact(it) < 0.0)).assert_is(&is_negative, 0.0, name);
    }
    Ok(())
}

const UNARY_FUNCTIONS: &[Case] = &[
    ("neg", Tensor::neg, |x| -x),
    ("relu", Tensor::relu, |x| x.max(0.0)),
    ("exp", |x| x.minimum(9)?.exp(), |x| x.min(9.0).exp()),
    ("log", |x| x.abs()?.add(0.5)?.log(), |x| (x.abs() + 0.5).ln()),
    ("sqrt", |x| x.abs()?.sqrt(), |x| x.abs().sqrt()),
    ("rsqrt", |x| x.square()?.add(1)?.rsqrt(), |x| (x * x + 1.0).powf(-0.5)),
    ("tanh", Tensor::tanh, f64::tanh),
    ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    ("silu", Tensor::silu, |x| x / (1.0 + (-x).exp())),
    ("gelu_tanh", Tensor::gelu_tanh, |x| {
        x * (1.0 + (0.797_884_560_803 * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
    }),
];

fn unary_functions(device: &Device) -> Outcome {
    let mut x = Array::random(&[1031], 1).map(|it| 8.0 * it);
    x.values[..4].copy_from_slice(&[0.0, 1e-4, 500.0, -500.0]);
    for &(name, ours, exact) in UNARY_FUNCTIONS {
        x.map(exact).assert_is(&ours(&x.on(device)?)?, 3e-6, name);
    }
    Ok(())
}

fn slopes_of_unary_functions(device: &Device) -> Outcome {
    const STEP: f64 = 1e-6;
    // None is zero, where some have a kink.
    let x = Array::from_fn(&[64], |at| (at[0] as f64 - 31.5) / 8.0);
    for &(name, ours, exact) in UNARY_FUNCTIONS {
        let leaf = x.on(device)?.with_grad()?;
        let slopes = grad(&ours(&leaf)?.sum((), false)?, &[&leaf])?;
        let wanted = x.map(|it| (exact(it + STEP) - exact(it - STEP)) / (2.0 * STEP));
        wanted.assert_is(&slopes[0], 1e-5, name);
    }
    Ok(())
}

fn broadcasting_and_comparisons(device: &Device) -> Outcome {
    let (a, b) = (Array::random(&[3, 1, 5], 1), Array::random(&[4, 1], 2));
    let want = Array::from_fn(&[3, 4, 5], |at| {
        let (a, b) = (a.at(&[at[0], 0, at[2]]), b.at(&[at[1], 0]));
        if a > b { a / (b + 3.0) } else { 2.0 - a * b }
    });
    let (a, b) = (a.on(device)?, b.on(device)?);
    want.assert_is(&a.gt(&b)?.where_cond(&a / (&b + 3), 2 - &a * &b)?, 1e-6, "where");
    Ok(())
}

fn narrow_dtypes_at_odd_lengths(device: &Device) -> Outcome {
    for dtype in DTYPES {
        for length in [1, 7, 1027] {
            let limit = if dtype == DType::Bool { 2 } else { 200 };
            let mut random = Random(length as u64);
            let x = Array::from_fn(&[3, length], |_| random.below(limit) as f64);
            let turned = Array::from_fn(&[length, 3], |at| x.at(&[at[1], at[0]]));
            turned.assert_is(&x.tensor(dtype, device)?.transpose(0, 1)?, 0.0, (dtype, length));
            x.assert_is(&x.on(device)?.to_dtype(dtype)?, 0.0, (dtype, length));
        }
    }
    Ok(())
}

fn casts_round_to_nearest_even(device: &Device) -> Outcome {
    let mut random = Random(5);
    // Few low bits make for many ties. The exponents span f16's subnormals and its overflow.
    let bits = |_| (random.bits() as u32 & 0x807f_f000) | (95 + random.below(52) as u32) << 23;
    let mut values: Vec<f32> = (0..4001).map(bits).map(f32::from_bits).collect();
    values.extend([0.0, 65504.0, 65519.0, 65520.0, f32::INFINITY, f32::NAN]);
    let x =
        Array { shape: vec![values.len()], values: values.into_iter().map(f64::from).collect() };
    let cast = |dtype| x.on(device)?.to_dtype(dtype);
    x.map(|it| f16::from_f64(it).into()).assert_is(&cast(DType::F16)?, 0.0, "f16");
    x.map(|it| bf16::from_f64(it).into()).assert_is(&cast(DType::BF16)?, 0.0, "bf16");
    x.map(|it| f64::from(it != 0.0)).assert_is(&cast(DType::Bool)?, 0.0, "bool");
    Ok(())
}

fn empty_and_0d_tensors(device: &Device) -> Outcome {
    let empty = Tensor::from_slice::<f32>(&[], [0, 3], device)?;
    let number = Tensor::from_slice(&[2f32], (), device)?;
    assert_eq!(Array::read(&(&empty + &number).exp()?)?.shape, [0, 3]);
    assert_eq!(empty.sum(0, false)?.to_vec::<f32>().wait()?, [0.0; 3]);
    assert_eq!((&number * 3).sum((), false)?.item::<f32>().wait()?, 6.0);
    Ok(())
}

fn more_inputs_than_bindings(device: &Device) -> Outcome {
    let terms = (0..40).map(|term| Tensor::from_slice(&[term, 1], 2, device));
    let sum = terms.reduce(|sum, term| sum?.add(term?)).unwrap()?;
    assert_eq!(sum.to_vec::<i32>().wait()?, [780, 40]);
    Ok(())
}

fn types_promote_as_in_pytorch() -> Outcome {
    use DType::{BF16, Bool, F16, F32, I32, U8};
    let of = |dtype| Tensor::ones(2, dtype, &Device::cpu());
    for (a, b, want) in [(F16, BF16, F32), (I32, F16, F16), (U8, I32, I32), (Bool, U8, U8)] {
        assert_eq!(of(a)?.add(of(b)?)?.dtype(), want, "{a} + {b}");
    }
    assert_eq!(of(F16)?.mul(of(F32)?.select(0, 0)?)?.dtype(), F16);
    assert_eq!(of(U8)?.add(1)?.dtype(), U8);
    assert_eq!(of(I32)?.add(0.5)?.dtype(), F32);
    assert_eq!(of(I32)?.div(2)?.dtype(), F32);
    Ok(())
}

fn long_runs_with_and_without_vectors(device: &Device) -> Outcome {
    let stored = Array::random(&[70_016], 1);
    for (start, len) in [(0, 70_016), (8, 70_004), (2, 70_004), (4, 70_001)] {
        let x = stored.on(device)?.narrow(0, start, len)?;
        let kept = x.mul(3)?.add(Tensor::arange(len, device)?.remainder(5)?)?;
        let floored = kept.floor()?.to_dtype(DType::I32)?;
        floored.eval().wait()?;
        let want = Array::from_fn(&[len], |at| {
            3.0 * stored.at(&[start as usize + at[0]]) + (at[0] % 5) as f64
        });
        want.assert_is(&kept, 1e-5, (start, len));
        Array::read(&kept)?.map(f64::floor).assert_is(&floored, 0.0, (start, len));
        // Nothing else refers to it now, so this is done in place.
        let doubled = kept.mul(2)?;
        drop(kept);
        want.map(|it| 2.0 * it).assert_is(&doubled, 1e-5, (start, len));
    }
    Ok(())
}

fn casts_and_extremes_at_the_edges_on_the_cpu() -> Outcome {
    let device = Device::cpu();
    let edges =
        [0.0, 0.9, 255.5, 300.0, 2_147_483_520.0, 2_147_483_648.0, 1e30, f32::INFINITY, f32::NAN];
    let values = edges.map(|it| [it, -it]).concat().repeat(4);
    let x = Tensor::from_slice(&values, values.len(), &device)?;
    assert!(
        x.to_dtype(DType::I32)?
            .to_vec::<i32>()
            .wait()?
            .into_iter()
            .eq(values.iter().map(|&it| it as i32))
    );
    for len in 1..=18 {
        let [ours, theirs] = [x.narrow(0, 0, len)?, x.narrow(0, 0, len)?.to_dtype(DType::F64)?];
        Array::read(&theirs.max()?)?.assert_is(&ours.max()?, 0.0, len);
        Array::read(&theirs.min()?)?.assert_is(&ours.min()?, 0.0, len);
    }
    Ok(())
}
