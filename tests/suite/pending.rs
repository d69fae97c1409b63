//! A future that is left pending, or is dropped, holds up no other work and loses nothing.

use std::{
    borrow::Cow,
    future::{pending, poll_fn},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use coracle::{
    BoxFuture, ByteSize, ByteSource, CustomOp, DType, Device, DeviceChoice, DeviceOptions, Fault,
    Result, Spill, Tensor, compile,
    nn::{Layer, Linear, Module, Parameter},
    optim::{AdamW, Optimizer, Sgd},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{budgeted, gpu, open},
    harness::{Need, Outcome, Suite},
};

use crate::memory::assert_close;

pub fn register(suite: &mut Suite) {
    suite.add_on_both(no_call_that_is_left_or_dropped_holds_up_the_next);
    suite.add_on_both(a_step_may_be_left_or_dropped_at_any_time);
    suite.add_on_both(a_compiled_step_may_be_left_or_dropped_at_any_time);
    suite.add_on_both(what_was_built_on_a_dropped_call_goes_on_without_it);
    suite.add_on_both(dropping_a_read_from_a_silent_source_frees_the_device);
    suite.add(&[Need::Gpu], reads_across_devices_may_be_left_pending);
    suite.add(&[Need::Gpu], another_call_recovers_for_a_pending_read);
    suite.add(&[Need::Gpu], reads_may_be_left_while_kernels_are_tuned);
    suite.add(&[], a_panic_is_for_the_call_that_caused_it);
    suite.add(&[], a_device_with_unfinished_work_is_freed);
}

/// Polls it until it has yielded so many times, and gives its outcome if it ends before that.
fn after_yields<F: Future + ?Sized>(mut work: Pin<&mut F>, mut yields: usize) -> Option<F::Output> {
    poll_fn(|task| {
        // The last poll is a frame's, whose waker does nothing.
        let frame = &mut Context::from_waker(Waker::noop());
        yields -= 1;
        match if yields == 0 { work.as_mut().poll(frame) } else { work.as_mut().poll(task) } {
            Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
            Poll::Pending if yields == 0 => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        }
    })
    .wait()
}

/// A deadlock fails the test, in place of hanging it.
fn without_deadlock(test: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(test().map_err(|error| error.to_string())));
    Ok(outcome.recv_timeout(Duration::from_secs(900))??)
}

/// It yields at every write, as a browser's storage does.
struct SlowDisk;

impl Spill for SlowDisk {
    fn store(&self, bytes: Vec<u8>) -> BoxFuture<'_, Result<Arc<dyn ByteSource>>> {
        let (mut bytes, mut has_yielded) = (Some(bytes), false);
        Box::pin(poll_fn(move |task| {
            if std::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(Ok(Arc::new(bytes.take().unwrap_or_default()) as _));
            }
            task.waker().wake_by_ref();
            Poll::Pending
        }))
    }
}

/// It yields after every kernel, pages and spills.
fn cramped(choice: DeviceChoice) -> Device {
    let budget = ByteSize::mib(2);
    let device = open(budgeted(choice, budget).host_memory(budget).spill(Arc::new(SlowDisk)));
    device.set_time_slice(Duration::ZERO);
    device
}

fn assert_still_works(device: &Device) -> Result<()> {
    let product = Tensor::from_slice(&[2f32], (), device)?.mul(3)?;
    assert_eq!(product.item::<f32>().wait()?, 6.0);
    Ok(())
}

/// Ones, at the end of some products that have not run yet.
fn slow_ones(side: usize, device: &Device) -> Result<Tensor> {
    let ones = Tensor::from_vec(vec![1f32; side * side], [side, side], device)?;
    (0..4).try_fold(ones.clone(), |x, _| x.matmul(&ones)?.div(side as f64))
}

fn assert_ones(values: Vec<f32>) {
    assert!(!values.is_empty() && values.iter().all(|&it| it == 1.0));
}

fn no_call_that_is_left_or_dropped_holds_up_the_next(choice: DeviceChoice) -> Outcome {
    type Call = for<'a> fn(&'a Tensor) -> BoxFuture<'a, Result<()>>;
    let calls: [Call; 6] = [
        |x| Box::pin(async { x.to_vec().await.map(assert_ones) }),
        |x| Box::pin(x.pin()),
        |x| Box::pin(async { x.eval().await.and(x.device().synchronize().await) }),
        |x| Box::pin(async { x.eval().await.and(x.device().evict_idle().await) }),
        |x| Box::pin(async { x.eval().await.and(x.device().set_budget(ByteSize::mib(40)).await) }),
        |x| match x.device().wgpu() {
            Some(_) => Box::pin(async { x.to_wgpu_buffer().await.map(drop) }),
            None => Box::pin(x.eval()),
        },
    ];
    without_deadlock(move || {
        let device = cramped(choice);
        for (call, drops) in calls.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            for yields in 1.. {
                device.set_budget(ByteSize::mib(2)).wait()?;
                let ones = slow_ones(128, &device)?;
                let mut work = call(&ones);
                if let Some(outcome) = after_yields(work.as_mut(), yields) {
                    assert!(outcome.is_ok() && yields > 3, "{outcome:?} after {yields}");
                    break;
                }
                let work = (!drops).then_some(work);
                assert_still_works(&device)?;
                work.map_or(Ok(()), Wait::wait)?;
                assert_ones(ones.to_vec().wait()?);
            }
        }
        Ok(())
    })
}

/// With its gradients and moments it takes 3 MiB.
struct Training {
    layers: [Linear; 3],
    batch: Tensor,
}

impl Training {
    fn new(device: &Device) -> Result<(Self, Optimizer)> {
        device.manual_seed(3);
        let linear = || Linear::new(256, 256, device);
        let layers = [linear()?, linear()?, linear()?];
        let optimizer = Optimizer::new(layers.parameters(), AdamW::new(1e-4))?;
        Ok((Self { layers, batch: Array::random(&[2, 256], 1).on(device)? }, optimizer))
    }

    fn backward(&self, batch: &Tensor) -> Result<Tensor> {
        let result = self.layers.iter().try_fold(batch.clone(), |x, it| it.forward(&x)?.tanh())?;
        let loss = result.sub(batch)?.square()?.mean((), false)?;
        loss.backward().map(|()| loss)
    }

    fn loss(&self) -> Result<f32> {
        let loss = self.backward(&self.batch)?.detach();
        self.layers.parameters().iter().for_each(Parameter::zero_grad);
        loss.item().wait()
    }

    /// The loss after so many steps that nothing disturbs.
    fn loss_after(steps: u64) -> Result<f32> {
        let (training, mut optimizer) = Self::new(&open(DeviceOptions::new(DeviceChoice::Cpu)))?;
        for _ in 0..steps {
            training.backward(&training.batch)?;
            optimizer.step_and_zero_grad().wait()?;
        }
        training.loss()
    }
}

/// Disturbs steps ever later, until one ends before that. `step` says whether it did.
fn disturb_steps(
    training: &Training,
    optimizer: &mut Optimizer,
    mut step: impl FnMut(&mut Optimizer, usize, bool) -> Result<bool>,
) -> Outcome {
    const MAX_ROUNDS: usize = 30;
    // How many dropped steps were undone, and how many were taken.
    let mut dropped = [0, 0];
    // How often a step waits for a GPU depends on the machine's load, so one round may miss its last part.
    for _ in 0..MAX_ROUNDS {
        let mut yields = 1;
        while !step(optimizer, yields, false)? {
            let before = optimizer.steps();
            let has_ended = step(optimizer, yields, true)?;
            dropped[(optimizer.steps() - before) as usize] += usize::from(!has_ended);
            yields += 1 + yields / 8;
        }
        if dropped[0] > 1 && dropped[1] > 1 {
            break;
        }
    }
    assert!(dropped[0] > 1 && dropped[1] > 1, "{dropped:?}");
    let steps = optimizer.steps();
    assert!(optimizer.state().parameters.iter().all(|it| it.steps == steps));
    assert_close(&[training.loss()?], &[Training::loss_after(steps)?]);
    assert!(training.batch.device().stats().spill.written > 0);
    Ok(())
}

/// Says whether it ended undisturbed.
fn disturb<T>(
    work: impl Future<Output = Result<T>>,
    (yields, drops): (usize, bool),
    device: &Device,
) -> Result<bool> {
    let mut work = Box::pin(work);
    if let Some(outcome) = after_yields(work.as_mut(), yields) {
        return outcome.map(|_| true);
    }
    let work = (!drops).then_some(work);
    assert_still_works(device)?;
    work.map_or(Ok(false), |it| it.wait().map(|_| false))
}

fn a_step_may_be_left_or_dropped_at_any_time(choice: DeviceChoice) -> Outcome {
    without_deadlock(move || {
        let device = cramped(choice);
        let (training, mut optimizer) = Training::new(&device)?;
        let mut gathered_for = None;
        disturb_steps(&training, &mut optimizer, |optimizer, yields, drops| {
            // A step that was undone has given its gradients back.
            if gathered_for.replace(optimizer.steps()) != Some(optimizer.steps()) {
                training.backward(&training.batch)?;
            }
            disturb(optimizer.step_and_zero_grad(), (yields, drops), &device)
        })
    })
}

fn a_compiled_step_may_be_left_or_dropped_at_any_time(choice: DeviceChoice) -> Outcome {
    without_deadlock(move || {
        let device = cramped(choice);
        let (training, mut optimizer) = Training::new(&device)?;
        let mut compiled = compile(|inputs| Ok(vec![training.backward(&inputs[0])?]));
        disturb_steps(&training, &mut optimizer, |optimizer, yields, drops| {
            disturb(compiled.step(optimizer, &[&training.batch]), (yields, drops), &device)
        })
    })
}

fn what_was_built_on_a_dropped_call_goes_on_without_it(choice: DeviceChoice) -> Outcome {
    let device = cramped(choice);
    let weight = Parameter::new(Tensor::from_slice(&[1f32], (), &device)?)?;
    let gather = |_: &[Tensor]| {
        let one = slow_ones(128, &device)?.amax((), false)?;
        weight.tensor().mul(one)?.mul(100)?.backward().map(|()| Vec::new())
    };
    let mut compiled = compile(gather).with_state(&weight);
    weight.tensor().mul(1)?.backward()?;
    compiled.call(&[]).wait()?;

    let (before, mut call) = (weight.grad(), Box::pin(compiled.call(&[])));
    assert!(after_yields(call.as_mut(), 2).is_none());
    weight.tensor().mul(10)?.backward()?;
    drop(call);
    let read = |grad: Option<Tensor>| grad.expect("it has one").item::<f32>().wait();
    assert_eq!([read(before)?, read(weight.grad())?], [101.0, 111.0]);
    Ok(())
}

struct Silent;

impl ByteSource for Silent {
    fn name(&self) -> &str {
        "a server that never answers"
    }

    fn size(&self) -> u64 {
        4
    }

    fn read(&self, _: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(pending())
    }
}

fn dropping_a_read_from_a_silent_source_frees_the_device(choice: DeviceChoice) -> Outcome {
    without_deadlock(move || {
        let device = open(DeviceOptions::new(choice));
        let sum = Tensor::from_source(Arc::new(Silent), 0, 1, DType::F32, &device)?.add(1)?;
        let mut read = Box::pin(sum.to_bytes());
        assert!(after_yields(read.as_mut(), 1).is_none());
        let ones = slow_ones(8, &device)?;
        let mut behind = Box::pin(ones.to_vec());
        assert!(after_yields(behind.as_mut(), 1).is_none());
        drop(read);
        Ok(behind.wait().map(assert_ones)?)
    })
}

fn reads_across_devices_may_be_left_pending() -> Outcome {
    without_deadlock(|| {
        let devices = [cramped(DeviceChoice::Cpu), cramped(DeviceChoice::Gpu(0))];
        let across = |from: usize| {
            let there = slow_ones(64, &devices[from])?.to(&devices[1 - from])?;
            there.square()?.to(&devices[from])?.square()
        };
        for (yields, drops) in (1..16).flat_map(|it| [(it, false), (it, true)]) {
            let (first, second) = (across(0)?, across(1)?);
            let mut read = Box::pin(first.to_vec());
            let early = after_yields(read.as_mut(), yields);
            let read = (early.is_none() && !drops).then_some(read);
            assert_ones(second.to_vec().wait()?);
            assert_ones(first.to_vec().wait()?);
            early.or(read.map(Wait::wait)).transpose()?.into_iter().for_each(assert_ones);
        }
        Ok(())
    })
}

fn another_call_recovers_for_a_pending_read() -> Outcome {
    without_deadlock(|| {
        let device = cramped(DeviceChoice::Gpu(0));
        for (submits, losses) in [(0, 1), (2, 2)] {
            let ones = slow_ones(256, &device)?;
            device.inject(Fault::LossAfter(submits)).wait();
            assert!(!disturb(ones.eval(), (1, false), &device)?);
            assert_ones(ones.to_vec().wait()?);
            assert_eq!(device.stats().recoveries, losses);
        }
        Ok(())
    })
}

fn reads_may_be_left_while_kernels_are_tuned() -> Outcome {
    without_deadlock(|| {
        let device = Device::open(gpu().autotune(true)).wait()?;
        for round in 0.. {
            let ones = slow_ones(64, &device)?;
            disturb(ones.to_bytes(), (1 + round % 5, round % 2 == 0), &device)?;
            assert_ones(ones.to_vec().wait()?);
            if device.stats().kernels_tuned > 0 {
                break;
            }
            assert!(round < 1000, "nothing was tuned");
        }
        Ok(())
    })
}

fn a_panic_is_for_the_call_that_caused_it() -> Outcome {
    let device = cramped(DeviceChoice::Cpu);
    let faulty = CustomOp::new("faulty", "").input("x", DType::F32, 2);
    let faulty = faulty.cpu(|_, _: &mut [f32]| std::panic::resume_unwind(Box::new("a bug")));
    let result = faulty.apply(&[&slow_ones(64, &device)?])?;
    let mut read = Box::pin(result.to_bytes());
    assert!(after_yields(read.as_mut(), 1).is_none());
    assert_still_works(&device)?;
    let panic = catch_unwind(AssertUnwindSafe(|| read.wait())).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"a bug"));
    Ok(assert_still_works(&device)?)
}

fn a_device_with_unfinished_work_is_freed() -> Outcome {
    let disk = Arc::new(SlowDisk);
    let device = open(DeviceOptions::new(DeviceChoice::Cpu).spill(disk.clone()));
    let weight = Parameter::new(slow_ones(8, &device)?)?;
    weight.tensor().eval().wait()?;
    weight.set_grad(Some(&Array::random(&[8, 8], 1).on(&device)?))?;
    let mut optimizer = Optimizer::new([weight], Sgd::new(1.0))?;
    device.set_time_slice(Duration::ZERO);
    assert!(after_yields(Box::pin(optimizer.step()).as_mut(), 1).is_none());
    assert_eq!(optimizer.steps(), 1, "it had begun to overwrite the weight");
    drop((optimizer, device));
    assert_eq!(Arc::strong_count(&disk), 1);
    Ok(())
}
