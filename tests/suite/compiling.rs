//! `compile`, against the same work without it.

use std::time::Duration;

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    autograd::checkpoint,
    compile, cond, for_loop,
    nn::{BatchNorm, Buffer, Dropout, Embedding, Layer, Linear, Module, Parameter, Sequential},
    optim::{AdamW, Optimizer, Rule, Schedule, Sgd, clip_grad_norm},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(training_is_the_same);
    suite.add_on_both(it_is_paged);
    suite.add_on_both(a_warm_step_builds_nothing_and_works_in_place);
    suite.add_on_both(buffers_and_shapes_may_change);
    suite.add_on_both(a_bad_batch_changes_nothing);
    suite.add(&[], gradients_add_up_between_steps);
    suite.add(&[], inputs_and_results_may_be_anything);
    suite.add(&[], mistakes_are_refused);
}

fn network(width: usize, device: &Device) -> Result<Sequential> {
    device.manual_seed(5);
    Ok(Sequential::new()
        .then(Embedding::new(7, width, device)?)
        .then(BatchNorm::new(width, device)?)
        .then(Dropout::new(0.25))
        .then(Linear::new(width, width, device)?)
        .then_apply(|x| checkpoint(|| Ok([x.tanh()?.dropout(0.125)?.sin()?])).map(|[x]| x))
        .then(Linear::new(width, 7, device)?))
}

fn batch(seed: usize, device: &Device) -> [Tensor; 2] {
    [3, 5].map(|factor| {
        Tensor::from_vec((0..12).map(|it| ((it * factor + seed) % 7) as i32).collect(), 12, device)
            .unwrap()
    })
}

fn backward(model: &Sequential, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let loss = model.forward(&inputs[0])?.cross_entropy(&inputs[1])?;
    loss.backward()?;
    clip_grad_norm(&model.parameters(), 0.5)?;
    Ok(vec![loss])
}

/// The losses, and all state afterwards. The steps in `compiled` are replays.
fn trained(device: &Device, width: usize, rule: Rule, compiled: &[usize]) -> Result<Vec<Array>> {
    let model = network(width, device)?;
    let mut optimizer =
        Optimizer::new(model.parameters(), rule)?.with_schedule(Schedule::cosine(6, 0.1));
    let (mut train, mut results) =
        (compile(|inputs| backward(&model, inputs)).with_state(&model), Vec::new());
    for step in 0..5 {
        let batch = batch(step, device);
        if compiled.contains(&step) {
            results.extend(train.step(&mut optimizer, &batch.each_ref()).wait()?);
        } else {
            results.extend(backward(&model, &batch)?);
            optimizer.step_and_zero_grad().wait()?;
        }
    }
    assert_eq!((train.compilations(), optimizer.steps()), (compiled.len().min(1), 5));
    results.extend(model.state_dict().into_values());
    results
        .extend(optimizer.state().parameters.into_iter().flat_map(|it| it.tensors).map(|it| it.1));
    results.iter().map(Array::read).collect()
}

fn assert_trains_alike(device: &Device, width: usize, rule: Rule) -> Outcome {
    let wanted = trained(&open(Setup::Cpu.options()), width, rule, &[])?;
    let got = trained(device, width, rule, &[0, 1, 3, 4])?;
    assert_eq!(wanted.len(), got.len());
    for (at, (wanted, got)) in wanted.iter().zip(&got).enumerate() {
        assert_eq!(wanted.mismatch(got, 1e-5, 1e-5), None, "result {at}");
    }
    Ok(())
}

fn with_momentum() -> Rule {
    Sgd::new(0.1).momentum(0.9).dampening(0.25).into()
}

fn training_is_the_same(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    assert_trains_alike(&device, 8, AdamW::new(0.01).eps(1e-4).into())?;
    assert_trains_alike(&device, 8, with_momentum())
}

fn it_is_paged(choice: DeviceChoice) -> Outcome {
    let budget = ByteSize::mib(2);
    let device = open(budgeted(choice, budget));
    assert_trains_alike(&device, 512, with_momentum())?;
    assert!(device.stats().peak <= budget.0 && device.stats().paged_out > 0);
    Ok(())
}

fn a_warm_step_builds_nothing_and_works_in_place(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let (model, mut calls) = (network(8, &device)?, 0);
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.01))?;
    let mut train = compile(|inputs| {
        calls += 1;
        backward(&model, inputs)
    })
    .with_state(&model);
    let mut step = |seed| {
        optimizer.set_lr(0, 0.01 / (1 + seed) as f64)?;
        train.step(&mut optimizer, &batch(seed, &device).each_ref()).wait()?;
        let it = device.stats();
        Outcome::Ok((
            it.programs_built,
            it.pipelines_built,
            (it.buffers_created, it.ops_built),
            it.downloaded,
            train.compile_time(),
        ))
    };
    let warm = (0..3).map(&mut step).last().unwrap()?;
    assert_eq!(step(3)?, warm);
    assert!(warm.0 == 2 && warm.3 == 0 && warm.4 > Duration::ZERO);

    // A value that someone holds is not overwritten.
    let (held, copy) = (model.state_dict(), Array::read(&model.state_dict()["3.weight"])?);
    step(4)?;
    copy.assert_is(&held["3.weight"], 0.0, "held");
    assert_ne!(copy, Array::read(&model.state_dict()["3.weight"])?);
    assert_eq!(calls, 1);

    let large = Parameter::new(Tensor::randn(1 << 20, &device)?)?;
    let mut halve =
        compile(|_| large.set(&large.tensor().mul(0.5)?).map(|()| vec![])).with_state(&large);
    let before = device.stats().peak;
    (0..3).try_for_each(|_| halve.call(&[]).wait().map(drop))?;
    assert!(device.stats().peak - before < 5 << 20);

    // So are large buffers, and gradients that add up.
    let total = Buffer::new(Tensor::zeros(1 << 20, DType::F32, &device)?);
    let mut add = compile(|_| {
        total.set(&total.tensor().add(1)?)?;
        large.tensor().square()?.sum((), false)?.backward().map(|()| vec![])
    })
    .with_state(&large)
    .with_state(&total);
    (0..2).try_for_each(|_| add.call(&[]).wait().map(drop))?;
    device.release_memory(None);
    let before = device.stats().allocated;
    (0..3).try_for_each(|_| add.call(&[]).wait().map(drop))?;
    assert!(device.stats().allocated - before < 1 << 20);
    assert_eq!(total.tensor().amin((), false)?.item::<f32>().wait()?, 5.);
    Ok(())
}

#[derive(Module)]
struct Tally {
    scale: Buffer,
    total: Buffer,
    dropout: Dropout,
}

fn buffers_and_shapes_may_change(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let number = |it: f32| Tensor::from_slice(&[it], (), &device).unwrap();
    let (scale, total) = (Buffer::new(number(1.).mul(2)?), Buffer::new(number(0.)));
    let tally = Tally { scale, total, dropout: Dropout::new(1.0) };
    let mut add = compile(|inputs| {
        let sum = tally.dropout.forward(&inputs[0])?.sum((), false)?;
        let [sum] = for_loop(2, |[it]| Ok([it.mul(tally.scale.tensor())?]), [sum])?;
        let add = || tally.total.set(&tally.total.tensor().add(&sum)?).map(|()| vec![]);
        cond(&sum.gt(0)?, add, || Ok(vec![]))?;
        Ok(vec![sum])
    })
    .with_state(&tally);
    let list = |values: &[f32]| Tensor::from_slice(values, values.len(), &device).unwrap();
    tally.eval();
    assert_eq!(add.call(&[&list(&[1., 2.])]).wait()?[0].item::<f32>().wait()?, 12.);
    let built = device.stats().programs_built;
    add.buffer("scale")?.set(&number(3.))?;
    for (values, wanted) in [([1., 1.], 18.), ([-1., 0.], -9.)] {
        assert_eq!(add.call(&[&list(&values)]).wait()?[0].item::<f32>().wait()?, wanted);
    }
    assert_eq!(add.buffer("total")?.tensor().item::<f32>().wait()?, 30.);
    assert_eq!((add.compilations(), device.stats().programs_built), (1, built));

    for (values, wanted) in [(&[1., 1., 1.][..], 27.), (&[0., 1.], 9.)] {
        assert_eq!(
            (add.call(&[&list(values)]).wait()?[0].item::<f32>().wait()?, add.compilations()),
            (wanted, 2)
        );
    }
    tally.train();
    assert_eq!(
        (add.call(&[&list(&[1., 2.])]).wait()?[0].item::<f32>().wait()?, add.compilations()),
        (0., 3)
    );
    assert_refused(add.buffer("scales"), &["scales", "total"]);
    Ok(())
}

fn a_bad_batch_changes_nothing(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let (model, [ids, labels]) = (network(8, &device)?, batch(0, &device));
    let mut optimizer = Optimizer::new(model.parameters(), with_momentum())?;
    let mut train = compile(|inputs| backward(&model, inputs)).with_state(&model);
    let state = || model.state_dict().values().map(Array::read).collect::<Result<Vec<_>>>();
    for steps in 0..2 {
        let before = state()?;
        for bad in [Tensor::from_vec(vec![7; 12], 12, &device)?, labels.add(7)?] {
            let loss = train.step(&mut optimizer, &[&ids, &bad]).wait();
            assert_refused(loss.and_then(|it| it[0].item::<f32>().wait()), &["out of range"]);
        }
        assert!(state()? == before && optimizer.steps() == steps);
        assert_eq!(optimizer.state().parameters[0].tensors.len(), steps as usize);
        train.step(&mut optimizer, &[&ids, &labels]).wait()?;
    }
    Ok(())
}

fn gradients_add_up_between_steps() -> Outcome {
    let number = |it: f32| Tensor::from_slice(&[it], (), &Device::cpu()).unwrap();
    let [weight, frozen] = [1., 2.].map(|it| Parameter::new(number(it)).unwrap());
    frozen.set_requires_grad(false);
    let both = [weight.clone(), frozen.clone()];
    let mut optimizer = Optimizer::new(both.clone(), Sgd::new(0.5).weight_decay(1.0))?;
    let mut add = compile(|it| {
        weight.tensor().mul(frozen.tensor())?.mul(&it[0])?.backward().map(|()| vec![])
    })
    .with_state(&both);
    add.call(&[&number(1.)]).wait()?;
    add.call(&[&number(2.)]).wait()?;
    assert_eq!(weight.grad().unwrap().item::<f32>().wait()?, 6.);
    add.step(&mut optimizer, &[&number(3.)]).wait()?;
    assert_eq!(
        both.map(|it| (it.tensor().item::<f32>().wait().unwrap(), it.grad().is_none())),
        [(-5.5, true), (2., true)]
    );
    Ok(())
}

fn inputs_and_results_may_be_anything() -> Outcome {
    let device = open(Setup::Cpu.options());
    let (x, empty) =
        (Array::random(&[3, 3], 1).on(&device)?, Tensor::zeros([0, 2], DType::U8, &device)?);
    let outside = x.exp()?;
    let function = |it: &[Tensor]| {
        let (sum, made) = (it[0].sub(&it[1])?.add(&x)?, Tensor::from_slice(&[4, 5], 2, &device)?);
        Ok(vec![
            sum.select(1, 2)?,
            sum.clone(),
            sum,
            it[1].clone(),
            it[2].clone(),
            outside.clone(),
            made,
            x.ones_like(),
        ])
    };
    let mut compiled = compile(function);
    for [a, b] in
        [[x.clone(), x.clone()], [x.transpose(0, 1)?, x.ones_like()], [outside.clone(), x.neg()?]]
    {
        let inputs = [a, b, empty.clone()];
        for (got, wanted) in
            compiled.call(&inputs.each_ref()).wait()?.iter().zip(function(&inputs)?)
        {
            Array::read(&wanted)?.assert_is(got, 0.0, got);
        }
    }
    assert_eq!(compiled.compilations(), 1);
    Ok(())
}

fn mistakes_are_refused() -> Outcome {
    let device = Device::cpu();
    let (x, model) = (Array::random(&[2, 2], 1).on(&device)?, Linear::new(2, 2, &device)?);
    let once = |function: &dyn Fn(&Tensor) -> Result<Tensor>| {
        compile(|it| Ok(vec![function(&it[0])?])).call(&[&x]).wait()
    };
    assert_refused(
        once(&|it| it.sum((), false)?.item::<f32>().wait().and(it.neg())),
        &["compile", "cannot be read"],
    );
    assert_refused(
        once(&|it| x.to_vec::<f32>().wait().map_or(it.neg(), |_| it.abs())),
        &["cannot be read"],
    );
    assert_refused(once(&|it| it.nonzero().wait()), &["cannot be read"]);
    assert_refused(once(&|it| model.forward(it)), &["parameter", "not in its state"]);
    let buffer = Buffer::new(x.clone());
    assert_refused(once(&|it| buffer.set(it).and(it.neg())), &["buffer", "not in its state"]);
    assert_refused(once(&|it| it.to(&open(Setup::Cpu.options()))?.to(&device)), &["devices"]);

    let (dropout, stale) = (Dropout::new(0.5), model.weight.tensor());
    assert_refused(once(&|it| dropout.forward(it)), &["training mode", "not in its state"]);
    let on_stale = compile(|it| it[0].matmul(&stale)?.sum((), false)?.backward().map(|()| vec![]));
    assert_refused(on_stale.with_state(&model).call(&[&x]).wait(), &["from outside the function"]);
    assert!(model.weight.grad().is_none());

    let mut forward = compile(|it| Ok(vec![model.forward(&it[0])?])).with_state(&model);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1))?;
    assert_refused(forward.step(&mut optimizer, &[&x]).wait(), &["call backward"]);
    assert_refused(forward.call(&[&x.with_grad()?]).wait(), &["detach"]);
    assert_refused(forward.call(&[&x.reshape(4)?]).wait(), &["[4]"]);
    assert_refused(forward.call(&[&x.to(&open(Setup::Cpu.options()))?]).wait(), &["one device"]);
    Array::read(&model.forward(&buffer.tensor())?)?.assert_is(
        &forward.call(&[&x]).wait()?[0],
        0.0,
        "afterwards",
    );
    fn is_send(_: impl Send) {}
    is_send(forward.call(&[]));
    Ok(())
}
