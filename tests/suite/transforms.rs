//! `vmap` against a loop, and the derivatives of functions against their formulas.

use coracle::{
    AttentionOptions, ByteSize, ConvOptions, CustomOp, DType, Device, DeviceChoice, PoolOptions,
    Result, Tensor,
    autograd::{GradcheckOptions, grad, gradcheck, hessian, jacobian, jvp, no_grad, vjp},
    compile, fft, linalg,
    nn::{BatchNorm, Layer, Linear},
    vmap,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, vmap_equals_a_loop);
    suite.add_on(Setup::BOTH, vmap_nests_and_compiles);
    suite.add_on(Setup::BOTH, derivatives);
    suite.add_on_both(a_batch_costs_no_more_dispatches);
    suite.add(&[], gradcheck_finds_a_wrong_gradient);
    suite.add(&[], bad_arguments);
}

fn random(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    Array::random(shape, seed).on(device)
}

fn vmap_equals_a_loop(device: &Device) -> Outcome {
    // The second argument is the same for all examples.
    type Function = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let functions: [(&str, Function); 16] = [
        ("elementwise", |x, w| x.mul(w)?.tanh()?.add(x.select(0, 1)?)),
        ("unused", |_, w| w.exp()),
        ("reductions", |x, _| x.sum(0, true)?.mul(x.amax(1, true)?)?.add(x.mean((), false)?)),
        ("products", |x, w| w.matmul(x)?.matmul(&x.t()?)?.matmul(&w.select(0, 0)?)),
        ("moves", |x, w| Tensor::cat(&[x.t()?.flatten(0, 1)?.flip(0)?, w.select(1, 2)?], 0)),
        ("pad", |x, _| x.pad([1, 2], coracle::PadMode::Reflect)?.tril(1)),
        ("softmax", |x, w| x.softmax(0)?.layer_norm(4, Some(&w.select(0, 0)?), None, 1e-5)),
        ("order", |x, _| x.sort(1, false)?.0.cumsum(0)),
        ("lookup", |x, w| {
            x.argmax(1, false)?.embedding(w)?.mul(x.index_select(0, &w.argmin(0, false)?)?)
        }),
        ("scatter", |x, w| w.scatter_add(1, &x.argsort(1, false)?, x)),
        ("convolution", |x, w| {
            let image = x.reshape([1, 1, 4, 4])?;
            image
                .conv2d(&w.reshape([4, 1, 2, 2])?, None, &ConvOptions::default())?
                .max_pool2d(&PoolOptions::new(2))
        }),
        ("attention", |x, w| x.scaled_dot_product_attention(w, x, &AttentionOptions::causal())),
        ("loss", |x, w| x.cross_entropy(&w.argmax(1, false)?)),
        ("solve", |x, w| linalg::solve(&x.add(Tensor::eye(4, x.dtype(), x.device())?.mul(4)?)?, w)),
        ("fft", |x, _| fft::rfft(x, None, 0, fft::Norm::Ortho)?.view_as_real()),
        ("gradient", |x, w| Ok(vjp(|it| x.matmul(&it[0])?.sin(), &[w], x)?.1.remove(0))),
    ];
    let (x, w) =
        (random(&[3, 4, 4], 1, device)?.with_grad()?, random(&[4, 4], 2, device)?.with_grad()?);
    for (name, function) in functions {
        let [batched] = vmap(|[x]| Ok([function(&x, &w)?]), [x.clone()])
            .map_err(|it| format!("{name}: {it}"))?;
        let each = x.unbind(0)?.iter().map(|x| function(x, &w)).collect::<Result<Vec<_>>>()?;
        let with_grads = |result: Tensor| {
            let loss =
                result.sin()?.sum((), false)?.add(x.sum((), false)?)?.add(w.sum((), false)?)?;
            Result::<_>::Ok([grad(&loss, &[&x, &w])?, vec![result]].concat())
        };
        for (got, want) in with_grads(batched)?.iter().zip(with_grads(Tensor::stack(&each, 0)?)?) {
            Array::read(&want)?.assert_is(got, 1e-5, name);
        }
    }
    Ok(())
}

fn vmap_nests_and_compiles(device: &Device) -> Outcome {
    let (a, b) = (random(&[3, 4], 1, device)?, random(&[5, 4], 2, device)?);
    let pairs =
        |a: &Tensor| vmap(|[row]| vmap(|[other]| Ok([row.dot(&other)?]), [b.clone()]), [a.clone()]);
    let want = Array::read(&a.matmul(&b.t()?)?)?;
    want.assert_is(&pairs(&a)?[0], 1e-6, "nested");
    let mut compiled = compile(|inputs| pairs(&inputs[0]).map(Vec::from));
    compiled.call(&[&a.zeros_like()]).wait()?;
    want.assert_is(&compiled.call(&[&a]).wait()?[0], 1e-6, "compiled");

    let [drawn] = vmap(|[row]| Ok([row.rand_like()?]), [a.clone()])?;
    let mut numbers = drawn.to_vec::<f32>().wait()?;
    numbers.sort_by(f32::total_cmp);
    assert!(numbers.is_sorted_by(|a, b| a < b), "each example has its own random numbers");
    assert_eq!(pairs(&a.narrow(0, 0, 0)?)?[0].shape(), [0, 5]);
    Ok(())
}

fn derivatives(device: &Device) -> Outcome {
    let (a, x, v) =
        (random(&[3, 4], 1, device)?, random(&[4], 2, device)?, random(&[4], 3, device)?);
    let function = |x: &Tensor| a.mv(x)?.sin();
    let all = a.mv(&x)?.cos()?.unsqueeze(1)?.mul(&a)?;
    Array::read(&all)?.assert_is(&jacobian(function, &x)?, 1e-6, "jacobian");
    let (result, slope) = no_grad(|| jvp(|it| function(&it[0]), &[&x], &[&v]))?;
    assert!(!result.requires_grad() && !slope.requires_grad());
    Array::read(&function(&x)?)?.assert_is(&result, 0.0, "the result");
    Array::read(&all.mv(&v)?)?.assert_is(&slope, 1e-6, "jvp");

    let sum = |x: &Tensor| function(x)?.sum(0, false);
    let second = a.t()?.mul(function(&x)?.neg()?)?.matmul(&a)?;
    Array::read(&second)?.assert_is(&hessian(sum, &x)?, 1e-6, "hessian");
    let (_, curvature) = jvp(|it| Ok(jvp(|it| sum(&it[0]), &[&it[0]], &[&v])?.1), &[&x], &[&v])?;
    Array::read(&second.mv(&v)?.dot(&v)?)?.assert_is(&curvature, 1e-5, "jvp of jvp");
    Array::from_fn(&[4, 4], |_| 0.0).assert_is(&hessian(|x| x.sum(0, false), &x)?, 0.0, "linear");
    // An inner derivative must not see how the outer variable depends on the same number.
    let confusing = jacobian(|x| x.mul(jacobian(|y| x.add(y), x)?), &x.select(0, 0)?)?;
    assert_eq!(confusing.item::<f32>().wait()?, 1.0);
    Ok(())
}

fn a_batch_costs_no_more_dispatches(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(8)));
    let layer = Linear::new(8, 8, &device)?;
    let dispatches = |count: usize| {
        let (x, before) = (random(&[count, 8], 1, &device)?, device.stats().dispatches);
        let [all] = no_grad(|| vmap(|[x]| Ok([jacobian(|x| layer.forward(x)?.tanh(), &x)?]), [x]))?;
        all.eval().wait().map(|()| device.stats().dispatches - before)
    };
    dispatches(2)?;
    assert!(dispatches(300)? <= dispatches(3)? + 1);
    Ok(())
}

fn gradcheck_finds_a_wrong_gradient() -> Outcome {
    let square = |factor: f64| {
        let op = CustomOp::new("square", "fn element(index: u32) -> f32 { return x(0u) * x(0u); }");
        let op = op.input("x", DType::F32, 0).cpu(|item, result: &mut [f32]| {
            result[0] = item.input::<f32>(0)?[0].powi(2);
            Ok(())
        });
        op.gradient(move |given| Ok(vec![Some(given.grad.mul(&given.inputs[0])?.mul(factor)?)]))
    };
    let x = Tensor::from_slice(&[0f32, 1.0], 2, &Device::cpu())?;
    let check = |op: CustomOp| {
        gradcheck(|it| op.apply(&[&it[0]]), &[&x], GradcheckOptions::default()).wait()
    };
    check(square(2.0))?;
    assert_refused(check(square(2.1)), &["element 1 of the result", "2.09"]);
    Ok(())
}

fn bad_arguments() -> Outcome {
    let device = Device::cpu();
    let x = random(&[3, 4, 2], 1, &device)?;
    assert_refused(
        vmap(|[a, b]| Ok([a.add(b)?]), [x.clone(), x.narrow(0, 0, 2)?]),
        &["vmap", "first sizes"],
    );
    let norm = BatchNorm::new(2, &device)?;
    assert_refused(vmap(|[a]| Ok([norm.forward(&a)?]), [x.clone()]), &["vmap", "buffer"]);
    assert_refused(vmap(|[a]| a.to_vec::<f32>().wait().map(|_| [a]), [x.clone()]), &["trac"]);
    assert_refused(jacobian(Tensor::neg, &Tensor::arange(3, &device)?), &["jacobian", "floats"]);
    assert_refused(jvp(|it| it[0].neg(), &[&x], &[]), &["jvp", "tangents"]);
    Ok(())
}
