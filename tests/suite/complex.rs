//! c64 against the crate num-complex.

use coracle::{
    Complex32, DType, Device, Result, Tensor,
    autograd::{GradcheckOptions, gradcheck},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, functions_and_their_gradients);
    suite.add_on(Setup::BOTH, sizes_do_not_overflow);
    suite.add(&[], nothing_drops_a_part_unasked);
}

fn numbers(count: usize, seed: u64, device: &Device) -> Result<Tensor> {
    Array::random(&[count, 2], seed).map(|it| it + it.signum() / 4.0).on(device)?.view_as_complex()
}

fn functions_and_their_gradients(device: &Device) -> Outcome {
    type Row = (
        &'static str,
        fn(&Tensor, &Tensor) -> Result<Tensor>,
        fn(Complex32, Complex32) -> Complex32,
    );
    let rows: &[Row] = &[
        ("sub", |a, b| a.sub(b), |a, b| a - b),
        ("mul", |a, b| a.mul(b), |a, b| a * b),
        ("div", |a, b| a.div(b), |a, b| a / b),
        ("pow", |a, b| a.pow(b), Complex32::powc),
        ("with a real", |a, b| a.mul(b.imag()?)?.add(2), |a, b| a * b.im + 2.0),
        ("exp", |a, _| a.exp(), |a, _| a.exp()),
        ("log", |a, _| a.log(), |a, _| a.ln()),
        ("sqrt", |a, _| a.sqrt(), |a, _| a.sqrt()),
        ("sin", |a, _| a.sin(), |a, _| a.sin()),
        ("cos", |a, _| a.cos(), |a, _| a.cos()),
        (
            "polar",
            |a, b| Tensor::polar(&a.abs()?, &b.angle()?),
            |a, b| Complex32::from_polar(a.norm(), b.arg()),
        ),
        (
            "where",
            |a, b| a.real()?.gt(0)?.where_cond(a.conj()?, b),
            |a, b| if a.re > 0.0 { a.conj() } else { b },
        ),
    ];
    let (a, b) = (numbers(6, 1, device)?, numbers(6, 2, device)?);
    let pairs: Vec<(Complex32, Complex32)> =
        a.to_vec().wait()?.into_iter().zip(b.to_vec().wait()?).collect();
    for (name, ours, theirs) in rows {
        let want: Vec<_> = pairs.iter().map(|&(a, b)| theirs(a, b)).collect();
        Array::read(&Tensor::from_vec(want, 6, device)?)?.assert_is(&ours(&a, &b)?, 2e-6, name);
        let few = [a.narrow(0, 0, 2)?, b.narrow(0, 0, 2)?];
        let outcome =
            gradcheck(|it| ours(&it[0], &it[1]), &few.each_ref(), GradcheckOptions::default())
                .wait();
        outcome.map_err(|it| format!("{name}: {it}"))?;
    }
    let dot: Complex32 = pairs.iter().map(|(a, b)| a * b).sum();
    for got in [a.dot(&b)?, a.mul(&b)?.sum(0, false)?, a.mul(&b)?.cumsum(0)?.select(0, -1)?] {
        assert!((got.item::<Complex32>().wait()? - dot).norm() < 1e-5);
    }
    Ok(())
}

fn sizes_do_not_overflow(device: &Device) -> Outcome {
    for scale in [1e-25, 1e25] {
        let z = Tensor::from_vec(vec![Complex32::new(3.0, -4.0) * scale], (), device)?;
        assert!((z.abs()?.item::<f32>().wait()? / scale - 5.0).abs() < 1e-5);
        assert!(
            (z.div(z.conj()?)?.item::<Complex32>().wait()? - Complex32::new(-0.28, -0.96)).norm()
                < 1e-6
        );
    }
    Ok(())
}

fn nothing_drops_a_part_unasked() -> Outcome {
    let z = numbers(3, 1, &Device::cpu())?;
    assert_refused(z.to_dtype(DType::F32), &["c64", "real"]);
    assert_refused(z.to_vec::<f32>().wait(), &["c64"]);
    assert_refused(z.with_grad()?.sum(0, false)?.backward(), &["real"]);
    assert_refused(z.mul(z.real()?.to_dtype(DType::F64)?), &["f64"]);
    let losses = [z.mse_loss(&z, coracle::Reduction::Mean), z.cosine_similarity(&z, 0, 1e-8)];
    for refused in [z.lt(0), z.relu(), z.floor(), z.max(), z.softmax(0), z.argsort(0, false)]
        .into_iter()
        .chain(losses)
    {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains("c64") || message.contains("complex"), "{message}");
    }
    Ok(())
}
