//! The host runs ahead of the GPU: reads as tickets, warm steps that are replays, and late errors.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, ErrorKind, Fault, Result, Stats, Tensor,
    compile,
    models::{Finetuning, Generator, Sampling},
    nn::{BatchNorm, Buffer, Embedding, Layer, Linear, Module, Sequential},
    optim::{AdamW, Optimizer, Rule, Schedule, Sgd},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, gpu, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};

use crate::models::{greedy, load, steps, tokens_of};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(reads_may_wait_in_any_number_and_order);
    suite.add_on_both(an_error_from_an_eval_names_its_op_and_line);
    suite.add(&[Need::Gpu], a_read_that_waits_holds_up_no_work);
    suite.add(&[Need::Gpu], a_decode_step_is_a_replay_and_is_submitted_ahead);
    suite.add(&[Need::Gpu], the_constants_of_a_replay_are_not_taken_for_idle);
    suite.add(&[Need::Gpu], running_ahead_changes_no_reply);
    suite.add(&[Need::Gpu], a_training_step_is_a_replay_and_waits_for_no_loss);
    suite.add(&[Need::Gpu], a_late_error_voids_its_step_and_those_behind_it);
    suite.add(&[Need::Gpu], a_late_error_reaches_whatever_comes_next);
    suite.add(&[Need::Gpu], a_late_error_harms_no_buffer_and_no_other_copy);
    suite.add(&[Need::Gpu], late_checks_outlast_the_loss_of_the_device);
}

/// What a future gives without waiting for anything.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => panic!("it waits"),
    }
}

/// All that a replay does without.
fn built(it: &Stats) -> [u64; 5] {
    [it.ops_built, it.programs_built, it.pipelines_built, it.buffers_created, it.bind_groups_built]
}

fn the_constants_of_a_replay_are_not_taken_for_idle() -> Outcome {
    let device = open(gpu().gpu_memory(ByteSize::mib(8)));
    let large = |seed| -> Outcome<Tensor> {
        let tensor = Array::random(&[1 << 16], seed).on(&device)?.neg()?;
        tensor.eval().wait()?;
        Ok(tensor)
    };
    let (weights, x) = (large(1)?, Tensor::from_vec(vec![2f32], 1, &device)?);
    let mut step = compile(|inputs| Ok(vec![weights.narrow(0, 0, 1)?.mul(&inputs[0])?]));
    let mut run = |calls| (0..calls).try_for_each(|_| step.call(&[&x]).wait().map(drop));
    run(4)?;
    let idle = large(2)?;
    run(300)?;
    let mut others = Vec::new();
    while idle.resident_bytes() > 0 {
        assert!(weights.resident_bytes() > 0);
        others.push(Tensor::full(1 << 14, 1, DType::F32, &device)?.neg()?);
        others[others.len() - 1].eval().wait()?;
    }
    Ok(())
}

fn reads_may_wait_in_any_number_and_order(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let mut x = Tensor::arange(3, &device)?.to_dtype(DType::U8)?;
    let mut reads = Vec::new();
    for step in 0..20u8 {
        reads.push((step, x.read_later().wait()?));
        drop(x.read_later().wait()?);
        x = x.add(1)?;
    }
    let large = Tensor::arange(5000, &device)?.mul(2)?.read_later().wait()?;
    for (step, read) in reads.into_iter().rev() {
        assert_eq!(read.to_vec::<i64>().wait()?, [0, 1, 2].map(|it| it + i64::from(step)));
    }
    assert!(large.to_vec::<i32>().wait()?.into_iter().eq((0..10_000).step_by(2)));
    assert_refused(x.read_later().wait()?.item::<u8>().wait(), &["one element"]);
    Ok(())
}

fn an_error_from_an_eval_names_its_op_and_line(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let (table, ids) = (Embedding::new(7, 3, &device)?, Tensor::arange(2, &device)?.add(3)?);
    let logits = table.forward(&ids)?;
    let (loss, line) = (logits.cross_entropy(&ids)?, line!());
    let error = loss.item::<f32>().wait().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Index { size: 3, .. }));
    let place = format!("in cross_entropy, called at {}:{line}:", file!());
    assert!(
        error.to_string().contains(&place) && !error.to_string().contains("embedding"),
        "{error}"
    );

    let (rows, line) = (table.forward(&ids.add(4)?)?, line!());
    assert_refused(rows.eval().wait(), &[&format!("in embedding, called at {}:{line}:", file!())]);
    Ok(())
}

fn a_read_that_waits_holds_up_no_work() -> Outcome {
    let device = open(gpu());
    let x = Tensor::arange(4, &device)?.mul(3)?;
    let mut add = compile(|it| Ok(vec![it[0].add(1)?]));
    add.call(&[&x]).wait()?;
    device.synchronize().wait()?;
    let read = at_once(x.read_later())?;
    let submits = device.stats().submits;
    let later = at_once(add.call(&[&x]))?;
    assert_eq!(device.stats().submits, submits + 1);
    assert_eq!(later[0].to_vec::<i32>().wait()?, [1, 4, 7, 10]);
    assert_eq!(read.to_vec::<i32>().wait()?, [0, 3, 6, 9]);
    Ok(())
}

fn a_decode_step_is_a_replay_and_is_submitted_ahead() -> Outcome {
    for name in ["llama3", "gpt2"] {
        let device = open(gpu());
        let model = load(&Tiny::named(name), &device)?;
        let mut generator = Generator::new(model, Sampling::with_temperature(0.8, 3)?.top_k(5));
        generator.start(&[1, 2, 3], 14)?;
        let mut each = Vec::new();
        while !generator.is_done() {
            let (before, mut token) = (device.stats(), pin!(generator.next_token()));
            // One poll takes it up to its first wait, which is for the token.
            let polled = token.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let waiting = device.stats();
            if let Poll::Ready(token) = polled { token } else { token.wait() }?;
            each.push([before, waiting, device.stats()]);
        }
        let dispatches = |[before, _, after]: &[Stats; 3]| after.dispatches - before.dispatches;
        // The last token only has to be chosen, as its step was run with the token before.
        let (last, warm) = each[6..].split_last().unwrap();
        assert!(warm.len() == 7 && dispatches(&warm[0]) > dispatches(last) + 10, "{name}");
        for step @ [before, waiting, after] in warm {
            assert_eq!(built(before), built(after), "{name}");
            assert_eq!((waiting.dispatches, waiting.submits), (after.dispatches, after.submits));
            assert_eq!(dispatches(step), dispatches(&warm[0]));
            // The position goes up, and the token and the flag come down.
            assert_eq!(after.uploaded - before.uploaded, 4);
            assert_eq!(after.downloaded - before.downloaded, 12);
        }
    }
    Ok(())
}

fn running_ahead_changes_no_reply() -> Outcome {
    let replies = |setup: Setup| -> Outcome<_> {
        let model = load(&Tiny::named("qwen3"), &open(setup.options()))?;
        let (mut both, mut prompt) = ([greedy(&model), greedy(&model)], vec![1, 2, 3]);
        let (mut seen, mut cached) = (Vec::new(), Vec::new());
        // Each reply is broken off while a step is ahead, and is gone on with in another way.
        for turn in 0..3 {
            cached.push(both[0].start(&prompt, 20)?);
            for _ in 0..4 {
                prompt.extend(both[0].next_token().wait()?);
            }
            match turn {
                0 => prompt.push(5),
                1 => prompt.truncate(prompt.len() - 2),
                _ => _ = both[1].start(&[4, 4], 20)?,
            }
        }
        for _ in 0..2 {
            seen.extend(Generator::next_tokens(&mut both).wait()?.into_iter().flatten());
            both[0].set_sampling(Sampling::with_temperature(1.0, 9)?);
            (0..3).try_for_each(|_| both[0].next_token().wait().map(|it| seen.extend(it)))?;
        }
        seen.extend(tokens_of(&steps(&mut both[1], &prompt, 3)?));
        // The step that ran ahead is kept too, where the next prompt has its token.
        assert_eq!(cached, [0, if setup == Setup::Cpu { 6 } else { 7 }, 9]);
        Ok((prompt, seen))
    };
    assert_eq!(replies(Setup::GpuSoftware)?, replies(Setup::Cpu)?);
    Ok(())
}

fn a_training_step_is_a_replay_and_waits_for_no_loss() -> Outcome {
    let device = open(gpu());
    let tuning = Finetuning::lora(&load(&Tiny::named("llama3"), &device)?, 2)?;
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(0.01))?;
    let mut train = compile(|it| {
        // The GPU computes these targets, so it has to check them too.
        let loss = tuning.loss(&it[0], &it[0].add(1)?)?.div(&it[1])?;
        loss.backward().map(|()| vec![loss])
    })
    .with_state(&tuning);
    let (mut running, mut losses) = (None, Vec::new());
    for step in 0..10 {
        let tokens = Tensor::from_slice(&[1, 2, 3, 4], [1, 4], &device)?;
        let (before, count) = (device.stats(), [(4.0 + f64::from(step) / 100.0).into()]);
        let loss = train.step_with(&mut optimizer, vec![tokens], &count).wait()?.remove(0);
        let after = device.stats();
        assert!(after.submits > before.submits && after.downloaded == before.downloaded);
        assert!(step < 7 || built(&before) == built(&after), "{before:?} {after:?}");
        if let Some(earlier) = running.replace(at_once(loss.read_later())?) {
            losses.push(earlier.item::<f32>().wait()?);
        }
    }
    assert!(losses.is_sorted_by(|a, b| a > b) && train.compilations() == 1, "{losses:?}");
    Ok(())
}

fn network(device: &Device) -> Result<Sequential> {
    device.manual_seed(1);
    Ok(Sequential::new()
        .then(Embedding::new(5, 4, device)?)
        .then(BatchNorm::new(4, device)?)
        .then(Linear::new(4, 3, device)?))
}

/// Classes that the GPU computes. The last is `class`.
fn classes(class: i32, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&[0, 1, 2, class], 4, device)?.add(0)
}

fn a_late_error_voids_its_step_and_those_behind_it() -> Outcome {
    let device = open(gpu());
    let trained = |rule: Rule, bursts: &[&[i32]]| -> Outcome<_> {
        let (model, ids) = (network(&device)?, Tensor::from_slice(&[4, 0, 1, 3], 4, &device)?);
        let mut optimizer =
            Optimizer::new(model.parameters(), rule)?.with_schedule(Schedule::cosine(5, 0.1));
        let line = line!() + 2;
        let mut train = compile(|it| {
            let loss = model.forward(&ids)?.cross_entropy(&it[0])?;
            loss.backward().map(|()| vec![loss])
        })
        .with_state(&model);
        for burst in bursts {
            let mut losses = Vec::new();
            for &class in *burst {
                losses.extend(train.step(&mut optimizer, &[&classes(class, &device)?]).wait()?);
            }
            let good = burst.iter().take_while(|it| (0..3).contains(*it)).count();
            for (at, loss) in losses.iter().enumerate().rev() {
                match loss.mul(2)?.item::<f32>().wait() {
                    outcome if at < good => assert!(outcome? > 0.0),
                    outcome => {
                        let index = format!("index {} is out of range", burst[good]);
                        let place = format!("cross_entropy, called at {}:{line}:", file!());
                        assert_refused(outcome, &[&index, &place]);
                    }
                }
            }
        }
        let state = optimizer.state();
        let steps: Vec<_> = state.parameters.iter().map(|it| it.steps).collect();
        let moments = state.parameters.into_iter().flat_map(|it| it.tensors).map(|it| it.1);
        let tensors = model.state_dict().into_values().chain(moments).map(|it| Array::read(&it));
        Ok((optimizer.steps(), steps, tensors.collect::<Result<Vec<_>>>()?))
    };
    for rule in [AdamW::new(0.1).into(), Sgd::new(0.1).momentum(0.9).dampening(0.5).into()] {
        let with_errors = trained(rule, &[&[3, 0], &[1, 2, -7, 0, 9], &[0, 4]])?;
        assert_eq!(with_errors.0, 3);
        assert_eq!(with_errors, trained(rule, &[&[1, 2, 0]])?);
    }
    Ok(())
}

fn a_late_error_reaches_whatever_comes_next() -> Outcome {
    let device = open(gpu());
    let (model, other) = (network(&device)?, Tensor::arange(2, &device)?.add(1)?);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1))?;
    let mut gather = compile(|it| {
        let rows = model.forward(&it[0])?;
        rows.square()?.sum((), false)?.backward().map(|()| vec![rows])
    })
    .with_state(&model);
    let mut count =
        compile(|_| model.forward(&Tensor::from_slice(&[0, 1], 2, &device)?).map(|_| vec![]))
            .with_state(&model);
    let state = || model.state_dict().values().map(Array::read).collect::<Result<Vec<_>>>();
    let before = state()?;
    for next in 0..7 {
        let rows = gather.call(&[&classes(5, &device)?]).wait()?.remove(0);
        let outcome = match next {
            0 => other.to_vec::<i32>().wait().map(drop),
            1 => device.synchronize().wait(),
            2 => optimizer.step().wait(),
            3 => count.call(&[]).wait().map(drop),
            4 => rows.to(&Device::cpu())?.to_bytes().wait().map(drop),
            5 => rows.to_wgpu_buffer().wait().map(drop),
            _ => (0..64).try_for_each(|_| gather.call(&[&classes(0, &device)?]).wait().map(drop)),
        };
        assert_refused(outcome, &["index 5 is out of range", "embedding"]);
        // It is told once, but the call's own results stay worthless.
        assert!(other.to_vec::<i32>().wait()? == [1, 2] && state()? == before, "{next}");
        assert_refused(rows.exp()?.eval().wait(), &["index 5"]);
        assert_refused(compile(|it| Ok(vec![it[0].neg()?])).call(&[&rows]).wait(), &["index 5"]);
    }
    for grad in model.parameters().iter().filter_map(|it| it.grad()) {
        assert_eq!(grad.abs()?.amax((), false)?.item::<f32>().wait()?, 0.);
    }
    Ok(())
}

fn a_late_error_harms_no_buffer_and_no_other_copy() -> Outcome {
    let device = open(gpu());
    let table = Tensor::from_slice(&[1, 10, 100], 3, &device)?;
    let mut pick = compile(|it| Ok(vec![table.index_select(0, &it[0])?.sum((), false)?]));
    let total = Buffer::new(Tensor::zeros((), DType::I64, &device)?);
    let mut add = |class| {
        let sum = pick.call(&[&classes(class, &device)?]).wait()?.remove(0);
        total.set(&total.tensor().add(&sum)?)?;
        total.tensor().eval().wait().map(|()| sum)
    };
    let sums = [0, 1, 3, 2].map(&mut add);
    let [Ok(_), Ok(good), Ok(_), Ok(_)] = &sums else { panic!("{sums:?}") };
    assert_eq!(good.to(&Device::cpu())?.item::<i64>().wait()?, 121);
    assert_refused(device.synchronize().wait(), &["index 3"]);
    add(2)?;
    assert_eq!(total.tensor().item::<i64>().wait()?, 112 + 121 + 211);
    Ok(())
}

fn late_checks_outlast_the_loss_of_the_device() -> Outcome {
    let device = open(gpu());
    let table = Tensor::from_slice(&[10, 11, 12], 3, &device)?;
    let mut pick = compile(|it| Ok(vec![table.index_select(0, &it[0])?]));
    let mut picked =
        |class| pick.call(&[&classes(class, &device)?]).wait()?[0].to_vec::<i32>().wait();
    for submits in 0..3 {
        picked(0)?;
        device.inject(Fault::LossAfter(submits)).wait();
        for _ in 0..2 {
            match picked(1) {
                Ok(rows) => assert_eq!(rows, [10, 11, 12, 11]),
                Err(error) => assert!(matches!(error.kind(), ErrorKind::Lost(_)), "{error}"),
            }
        }
        assert_eq!((picked(2)?, device.stats().recoveries), (vec![10, 11, 12, 12], submits + 1));
        assert_refused(picked(3), &["index 3"]);
    }
    Ok(())
}
