//! Threads that share parameters, buffers, tapes and devices lose nothing of each other's work.

use std::{
    collections::BTreeSet,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use coracle::{
    ByteSize, DType, Device, DeviceChoice, DeviceOptions, ErrorKind, Result, Tensor, autocast,
    autograd::{Backward, no_grad},
    compile, for_loop,
    nn::{BatchNorm, Layer, Module, Parameter},
    optim::{Optimizer, Sgd, clip_grad_value},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{budgeted, open},
    harness::{Outcome, Suite},
};
use rayon::prelude::*;

pub fn register(suite: &mut Suite) {
    suite.add_on_both(every_backward_pass_counts);
    suite.add_on_both(steps_take_every_gradient_once);
    suite.add_on_both(compiled_functions_share_a_model);
    suite.add_on_both(a_batch_norm_counts_every_batch);
    suite.add_on_both(a_bad_index_fails_its_own_thread_alone);
    suite.add(&[], a_trace_is_seen_by_its_own_thread_alone);
    suite.add(&[], passes_through_one_loop_keep_their_gradients_apart);
    suite.add(&[], modes_and_draws_belong_to_one_thread);
    suite.add(&[], stored_bytes_stay_within_the_budget);
    suite.add(&[], every_thread_of_rayon_may_wait_for_the_cpu);
}

const THREADS: usize = 4;

/// Gives each thread its number. They start together.
fn on_threads<T: Send>(work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let (start, work) = (&Barrier::new(THREADS), &work);
    thread::scope(|scope| {
        let spawn = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        threads.into_iter().map(|it| it.join().expect("no thread panics")).collect()
    })
}

fn cpu() -> Device {
    open(DeviceOptions::new(DeviceChoice::Cpu))
}

fn number(value: f32, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&[value], (), device)
}

fn read(tensor: &Tensor) -> Result<f32> {
    tensor.to_dtype(DType::F32)?.item().wait()
}

fn grad_of(parameter: &Parameter) -> Result<f32> {
    parameter.grad().map_or(Ok(0.0), |it| read(&it))
}

fn every_backward_pass_counts(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let weights = [Parameter::new(number(1.0, &device)?)?, Parameter::new(number(2.0, &device)?)?];
    let rounds = if choice == DeviceChoice::Cpu { 2000 } else { 100 };
    on_threads(|thread| {
        (0..rounds).try_for_each(|round| {
            let loss = weights[0].tensor().mul(weights[1].tensor())?;
            loss.backward()?;
            if thread == 0 {
                clip_grad_value(&weights, 1e9)?;
            }
            if thread == 1 && round % 50 == 0 {
                assert_eq!(read(&loss)?, 2.0);
            }
            Ok(())
        })
    })?;
    let passes = (THREADS * rounds) as f32;
    assert_eq!([grad_of(&weights[0])?, grad_of(&weights[1])?], [2.0 * passes, passes]);
    Ok(())
}

/// Each thread has an optimizer of its own, and all have the same parameters.
fn steps_take_every_gradient_once(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let weights = [Parameter::new(number(0.0, &device)?)?, Parameter::new(number(0.0, &device)?)?];
    on_threads(|_| {
        let mut optimizer = Optimizer::new(weights.clone(), Sgd::new(1.0))?;
        (0..100).try_for_each(|_| {
            weights[0].tensor().sub(weights[1].tensor())?.backward()?;
            optimizer.step_and_zero_grad().wait()?;
            let state = weights.state_dict();
            assert_eq!(read(&state["0"].add(&state["1"])?)?, 0.0, "it shows half a step");
            Ok(())
        })
    })?;
    assert_eq!([read(&weights[0].tensor())?, read(&weights[1].tensor())?], [-400.0, 400.0]);
    Ok(())
}

/// One thread steps, two gather gradients and are traced again and again, and one is not compiled.
fn compiled_functions_share_a_model(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let weight = Parameter::new(number(0.0, &device)?)?;
    let gather = |inputs: &[Tensor]| {
        weight.tensor().mul(inputs[0].amax((), false)?)?.backward().map(|()| Vec::new())
    };
    on_threads(|thread| {
        let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(1.0))?;
        let mut compiled = compile(gather).with_state(&weight);
        (0..60).try_for_each(|round| {
            let ones = Tensor::ones(1 + round % 6, DType::F32, &device)?;
            match thread {
                0 => compiled.step(&mut optimizer, &[&ones]).wait().map(drop),
                1 | 2 => compiled.call(&[&ones]).wait().map(drop),
                _ => gather(&[ones]).and_then(|_| grad_of(&weight)).map(drop),
            }
        })
    })?;
    assert_eq!(grad_of(&weight)? - read(&weight.tensor())?, 240.0);
    Ok(())
}

fn a_batch_norm_counts_every_batch(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let norm = BatchNorm::new(1, &device)?.momentum(0.001);
    let batch = Tensor::from_slice(&[99f32, 101.], [2, 1], &device)?;
    on_threads(|thread| {
        let mut compiled = compile(|it| Ok(vec![norm.forward(&it[0])?])).with_state(&norm);
        let keep = |[x]: [Tensor; 1]| norm.forward(&x).map(|_| [x]);
        (0..100).try_for_each(|_| match thread {
            0 => compiled.call(&[&batch]).wait().map(drop),
            1 => for_loop(1, keep, [batch.clone()]).map(drop),
            2 => norm.forward(&batch)?.eval().wait(),
            _ => norm.forward(&batch).map(drop),
        })
    })?;
    let state = norm.state_dict();
    assert_eq!(read(&state["num_batches_tracked"])?, 400.0);
    // One batch fewer would give 0.07 less.
    let (mean, wanted) = (read(&state["running_mean"])?, 100.0 * (1.0 - 0.999f32.powi(400)));
    assert!((mean - wanted).abs() < 0.01, "{mean} is not {wanted}");
    Ok(())
}

fn a_bad_index_fails_its_own_thread_alone(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    on_threads(|thread| {
        for _ in 0..30 {
            let table = Tensor::from_slice(&[5f32, 6.], 2, &device)?.with_grad()?;
            // It is computed, so only a kernel can check it.
            let row = Tensor::from_slice(&[thread as i32], 1, &device)?.mul(1)?;
            let loss = table.index_select(0, &row)?.sum((), false)?;
            // Any thread's next eval takes this along.
            loss.backward()?;
            match read(&loss).map_err(|it| it.kind().clone()) {
                Ok(value) => assert_eq!((value, thread < 2), (5.0 + thread as f32, true)),
                Err(ErrorKind::Index { index, .. }) => assert_eq!(index, thread as i64),
                Err(other) => return Err(other.into()),
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn a_trace_is_seen_by_its_own_thread_alone() -> Outcome {
    let device = cpu();
    let (norm, batch) =
        (BatchNorm::new(1, &device)?, Tensor::from_slice(&[1f32, 3.], [2, 1], &device)?);
    let train = |x: &Tensor| norm.forward(x)?.sum((), false)?.backward();
    let train_elsewhere = || {
        let train_and_read = || train(&batch).and_then(|()| grad_of(&norm.bias));
        thread::scope(|scope| scope.spawn(train_and_read).join().expect("it does not panic"))
    };
    let mut compiled = compile(|inputs| {
        train(&inputs[0])?;
        assert_eq!(train_elsewhere()?, 2.0);
        Ok(Vec::new())
    })
    .with_state(&norm);
    compiled.call(&[&batch]).wait()?;
    assert_eq!(grad_of(&norm.bias)?, 4.0);

    let body = |[x]: [Tensor; 1]| {
        let y = norm.forward(&x)?;
        assert_eq!(train_elsewhere()?, 6.0);
        Ok([y])
    };
    for_loop(3, body, [batch.clone()])?;
    assert_eq!(read(&norm.state_dict()["num_batches_tracked"])?, 6.0);
    Ok(())
}

fn passes_through_one_loop_keep_their_gradients_apart() -> Outcome {
    let device = cpu();
    let x = number(1.0, &device)?.with_grad()?;
    let [a, b] = for_loop(3, |[a, b]| Ok([a.mul(2)?, b.mul(3)?]), [x.clone(), x.clone()])?;
    on_threads(|thread| {
        let weight = number(thread as f32 + 1.0, &device)?;
        let pass =
            |_| Backward::weighted(&[(&a, &weight), (&b, &weight)])?.retain_graph().grad(&[&x]);
        let grads = (0..1000).map(pass).collect::<Result<Vec<_>>>()?;
        for grad in grads {
            assert_eq!(read(&grad[0])?, (8.0 + 27.0) * (thread as f32 + 1.0));
        }
        Ok(())
    })?;
    Ok(())
}

fn modes_and_draws_belong_to_one_thread() -> Outcome {
    let (device, all_within) = (cpu(), Barrier::new(THREADS));
    let x = Tensor::ones([2, 2], DType::F32, &device)?.with_grad()?;
    let draws = on_threads(|thread| {
        let product = || {
            all_within.wait();
            let product = x.matmul(&x);
            all_within.wait();
            product
        };
        let product = match thread {
            0 => no_grad(product),
            1 => autocast(DType::F16, product),
            _ => product(),
        }?;
        assert_eq!(
            (product.requires_grad(), product.dtype() == DType::F16),
            (thread != 0, thread == 1)
        );
        (0..50).map(|_| Tensor::rand(4, &device)?.to_bytes().wait()).collect::<Result<Vec<_>>>()
    })?;
    assert_eq!(BTreeSet::from_iter(draws.concat()).len(), 200);
    assert_eq!(device.rng_state().draws, 200);
    Ok(())
}

fn stored_bytes_stay_within_the_budget() -> Outcome {
    // A quarter of it has room for one.
    let device = open(budgeted(DeviceChoice::Cpu, ByteSize(4 * 64)));
    on_threads(|_| (0..2000).try_for_each(|_| device.store(vec![0; 64]).wait().map(drop)))?;
    assert_eq!((device.stats().host.peak, device.stats().host.in_use), (64, 0));
    Ok(())
}

fn every_thread_of_rayon_may_wait_for_the_cpu() -> Outcome {
    let (device, right) = (cpu(), AtomicUsize::new(0));
    let ones = Array::random(&[512, 512], 1).map(|_| 1.0).on(&device)?;
    let work = |factor: i32| -> Result<()> {
        let sum = read(&ones.mul(factor)?.sum((), false)?)?;
        right.fetch_add(usize::from(sum == (factor << 18) as f32), SeqCst);
        Ok(())
    };
    thread::scope(|scope| {
        let outside = scope.spawn(|| (0..32).try_for_each(work));
        (0..32).into_par_iter().with_max_len(1).try_for_each(work)?;
        outside.join().expect("it does not panic")
    })?;
    assert_eq!(right.into_inner(), 64);
    Ok(())
}
