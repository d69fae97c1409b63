//! `cond` and `for_loop`, against Rust's own branches and loops.

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    autograd::{Backward, grad},
    cond, for_loop,
    nn::{BatchNorm, Buffer, Layer, LayerNorm, Linear, Module, Parameter, Sequential},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

use crate::messages::assert_same;

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, the_other_branch_has_no_effect);
    suite.add_on_both(a_branch_is_decided_on_the_device);
    suite.add_on_both(a_loop_may_hold_norms_and_dropout);
    suite.add_on_both(a_loop_is_paged);
    suite.add(&[], they_nest_and_have_second_derivatives);
    suite.add(&[], mistakes_are_refused);
}

fn floats(values: &[f32], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, values.len(), device)
}

fn the_other_branch_has_no_effect(device: &Device) -> Outcome {
    let (weight, count) =
        (Parameter::new(floats(&[2., 3.], device)?)?, Buffer::new(floats(&[0.], device)?));
    for (values, wanted) in
        [([4., 16.], [4., 12., 0.5, 0.375, 2., 4.]), ([-1., 0.], [-2., 0., 2., 3., -1., 0.])]
    {
        let (x, w) = (floats(&values, device)?.with_grad()?, weight.tensor());
        // Where x is negative, this gives NaN and infinite slopes, and reads at a bad index.
        let roots = || {
            count.set(&count.tensor().add(1)?)?;
            let places = x.le(0)?.mul(9)?.add(Tensor::arange(2, device)?)?;
            Ok([x.sqrt()?.mul(w.index_select(0, &places)?)?])
        };
        let [y] = cond(&x.gt(0)?.all((), false)?, roots, || Ok([x.mul(&w)?]))?;
        let grads = grad(&y.sum((), false)?, &[&x, &w])?;
        assert_eq!(Tensor::cat(&[&y, &grads[0], &grads[1]], 0)?.to_vec::<f32>().wait()?, wanted);
        assert_eq!(count.tensor().item::<f32>().wait()?, 1.0);
    }
    let (table, bad) = (floats(&[1.], device)?, Tensor::arange(2, device)?);
    let [y] = cond(&table, || Ok([table.index_select(0, &bad)?]), || Ok([table.repeat(2)?]))?;
    assert_refused(y.eval().wait(), &["index 1 is out of range"]);
    Ok(())
}

fn a_branch_is_decided_on_the_device(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let results = [3., -3.].map(|value| {
        let x = floats(&[value], &device).unwrap();
        let [y] = cond(&x.gt(0).unwrap(), || Ok([x.mul(2)?]), || Ok([x.square()?])).unwrap();
        y.eval().wait().map(|()| y).unwrap()
    });
    assert_eq!((device.stats().downloaded, device.stats().programs_built), (0, 1));
    assert_eq!(results.map(|it| it.item::<f32>().wait().unwrap()), [6., 9.]);
    Ok(())
}

/// The result of some iterations, all gradients, and the buffers afterwards.
fn iterated(device: &Device, shape: [usize; 2], is_traced: bool) -> Result<Vec<Array>> {
    device.manual_seed(3);
    let width = shape[1];
    let block = Sequential::new()
        .then(Linear::new(width, width, device)?.without_bias())
        .then(BatchNorm::new(width, device)?)
        .then_apply(|x| x.tanh()?.dropout(0.25))
        .then(LayerNorm::new(width, device)?);
    let (x, mut calls) = (Array::random(&shape, 1).on(device)?.with_grad()?, 0);
    let mut body = |[x, step]: [Tensor; 2]| {
        calls += 1;
        Ok([x.add(block.forward(&x)?.div(&step)?)?, step.add(1)?])
    };
    let start = [x.clone(), Tensor::ones((), DType::I32, device)?];
    let [y, steps] = match is_traced {
        true => for_loop(3, body, start)?,
        false => (0..3).try_fold(start, |carried, _| body(carried))?,
    };
    assert_eq!(calls, if is_traced { 1 } else { 3 });
    y.sin()?.mean((), false)?.mul(8)?.backward()?;
    let grads =
        block.parameters().into_iter().map(|it| it.grad()).chain([x.grad()]).map(Option::unwrap);
    let all = [y, steps].into_iter().chain(grads).chain(block.state_dict().into_values());
    all.map(|it| Array::read(&it)).collect()
}

#[track_caller]
fn assert_all_close(wanted: &[Array], got: &[Array]) {
    assert_eq!(wanted.len(), got.len());
    for (at, (wanted, got)) in wanted.iter().zip(got).enumerate() {
        assert_eq!(wanted.mismatch(got, 2e-5, 2e-5), None, "result {at}");
    }
}

fn a_loop_may_hold_norms_and_dropout(choice: DeviceChoice) -> Outcome {
    let wanted = iterated(&open(Setup::Cpu.options()), [6, 8], false)?;
    assert_all_close(&wanted, &iterated(&open(DeviceOptions::new(choice)), [6, 8], true)?);
    Ok(())
}

fn a_loop_is_paged(choice: DeviceChoice) -> Outcome {
    let (budget, wanted) =
        (ByteSize::mib(2), iterated(&open(Setup::Cpu.options()), [2048, 32], false)?);
    let device = open(budgeted(choice, budget));
    assert_all_close(&wanted, &iterated(&device, [2048, 32], true)?);
    assert!(device.stats().peak <= budget.0 && device.stats().paged_out > 0);
    Ok(())
}

fn they_nest_and_have_second_derivatives() -> Outcome {
    let device = Device::cpu();
    let (x, w) =
        (floats(&[1.5, 0.25], &device)?.with_grad()?, floats(&[0.5, 0.75], &device)?.with_grad()?);
    // It depends on another tensor that the loop uses, whose gradient must not count it twice.
    let shift = w.square()?;
    let shrink = |x: &Tensor| x.log1p()?.sub(&shift);
    let grow = |x: &Tensor| x.mul(x)?.add(&w);
    let body = |[x]: [Tensor; 1]| {
        let twice = || for_loop(2, |[x]| Ok([grow(&x)?]), [x.clone()]);
        cond(&x.amin((), false)?.gt(0)?, || Ok([shrink(&x)?]), twice)
    };
    let [got] = for_loop(4, body, [x.clone()])?;
    let mut wanted = x.clone();
    for _ in 0..4 {
        let is_positive = wanted.amin((), false)?.item::<f32>().wait()? > 0.0;
        wanted = if is_positive { shrink(&wanted)? } else { grow(&grow(&wanted)?)? };
    }
    assert_same(&got, &wanted, &[&x, &w], "nested");
    let slope = |y: &Tensor| {
        Backward::of(&y.sum((), false)?)?.create_graph().grad(&[&w]).map(|it| it[0].clone())
    };
    assert_same(&slope(&got)?, &slope(&wanted)?, &[&x, &w], "second order");

    let [same, unused] = for_loop(0, |[a, b]| Ok([a.neg()?, b]), [x.clone(), w.clone()])?;
    assert_eq!(same.add(unused)?.to_vec::<f32>().wait()?, [2., 1.]);
    let [_, b] = for_loop(3, |[a, b]| Ok([a.sqrt()?, b.mul(2)?]), [x.neg()?, w.clone()])?;
    b.sum((), false)?.backward()?;
    assert!(x.grad().is_none() && w.grad().unwrap().to_vec::<f32>().wait()? == [8., 8.]);
    let [many] =
        for_loop(20_000, |[n]| Ok([n.add(1)?]), [Tensor::zeros((), DType::I32, &device)?])?;
    assert_eq!(many.item::<i32>().wait()?, 20_000);
    Ok(())
}

fn mistakes_are_refused() -> Outcome {
    let x = floats(&[1., 2.], &Device::cpu())?;
    let (yes, same) = (x.sum((), false)?, || Ok([x.clone()]));
    assert_refused(cond(&x, same, same), &["predicate", "one element"]);
    assert_refused(cond(&yes, same, || Ok([yes.clone()])), &["cond", "agree in shapes"]);
    assert_refused(cond(&yes, same, || x.eval().wait().and(same())), &["cond", "cannot be read"]);
    let repeat = |count, body: &mut dyn FnMut(Tensor) -> Result<Tensor>| {
        for_loop(count, |[x]| Ok([body(x)?]), [x.clone()])
    };
    assert_refused(repeat(2, &mut |x| x.gt(0)), &["for_loop", "dtypes"]);
    assert_refused(repeat(usize::MAX, &mut |x| x.neg()), &["shorter loop"]);
    assert_refused(repeat(2, &mut |x| x.to(&open(Setup::Cpu.options()))), &["devices"]);
    let (parameter, buffer) = (Parameter::new(x.clone())?, Buffer::new(x.clone()));
    assert_refused(
        repeat(2, &mut |x| parameter.set(&x).and(Ok(x))),
        &["parameter", "cannot be set"],
    );
    assert_refused(repeat(2, &mut |x| buffer.set(&x.neg()?).and(x.reshape(3))), &["reshape"]);
    assert_eq!(parameter.tensor().add(buffer.tensor())?.to_vec::<f32>().wait()?, [2., 4.]);
    let backward = || parameter.tensor().sum((), false)?.backward().and(same());
    assert_refused(cond(&yes, same, backward), &["call backward on its result"]);
    assert!(parameter.grad().is_none());
    let mut escaped = None;
    repeat(2, &mut |x| Ok(escaped.insert(x.neg()?).clone()))?;
    assert_refused(escaped.unwrap().eval().wait(), &["cannot be read"]);
    Ok(())
}
