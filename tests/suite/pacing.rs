//! Long work goes in short submits, yields between time slices, and can be cancelled.

use std::{future::poll_fn, num::NonZeroU64, pin::pin, time::Duration};

use coracle::{
    AttentionOptions, ByteSize, ConvOptions, Device, DeviceChoice, DeviceOptions, ErrorKind,
    Result, Tensor,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite},
};

use crate::memory::{Mlp, assert_close};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], a_long_dispatch_is_cut_into_submits);
    suite.add_on_both(work_yields_between_slices);
    suite.add_on_both(cancelled_work_stops_and_runs_again);
    suite.add_on_both(training_that_is_cancelled_at_any_time_goes_on_the_same);
}

/// Calls `between` with the count each time that the work yields.
fn polled<T>(work: impl Future<Output = T>, mut between: impl FnMut(usize)) -> (T, usize) {
    let (mut work, mut yields) = (pin!(work), 0);
    let each = |task: &mut std::task::Context<'_>| {
        let outcome = work.as_mut().poll(task);
        if outcome.is_pending() {
            yields += 1;
            between(yields);
        }
        outcome
    };
    (poll_fn(each).wait(), yields)
}

fn a_long_dispatch_is_cut_into_submits() -> Outcome {
    type Work = fn(&dyn Fn(&[usize]) -> Tensor) -> Result<Tensor>;
    let works: [Work; 6] = [
        |random| random(&[40, 130, 24]).matmul(&random(&[24, 270])),
        |random| random(&[1, 64]).linear(&random(&[20_000, 64]), None),
        |random| {
            random(&[16, 3, 40, 40]).conv2d(&random(&[16, 3, 3, 3]), None, &ConvOptions::default())
        },
        |random| {
            let x = random(&[24, 4, 70, 8]);
            x.scaled_dot_product_attention(&x, &x, &AttentionOptions::causal())
        },
        |random| random(&[9000, 40]).softmax(1),
        |random| random(&[700, 700]).transpose(0, 1)?.exp(),
    ];
    for setup in [Setup::GpuSoftware, Setup::GpuHardware] {
        let device = open(setup.options().submits_of(NonZeroU64::new(1000).unwrap()));
        for (case, work) in works.iter().enumerate() {
            let on = |device: &Device| work(&|shape| Array::random(shape, 1).on(device).unwrap());
            let (before, result) = (device.stats(), on(&device)?);
            result.eval().wait()?;
            let after = device.stats();
            let (submits, dispatches) =
                (after.submits - before.submits, after.dispatches - before.dispatches);
            assert!(submits > dispatches, "{setup:?} {case}: {submits} submits");
            Array::read(&on(&Setup::Cpu.shared())?)?.assert_is(&result, 2e-5, (setup, case));
        }
    }
    Ok(())
}

/// Twenty kernels of 34 MFLOP.
fn chain(device: &Device) -> Result<Tensor> {
    let weights = Array::random(&[256, 256], 1).map(|it| it / 16.0).on(device)?;
    (0..20).try_fold(weights.mul(16)?, |x, _| x.matmul(&weights)?.add(&weights))
}

fn work_yields_between_slices(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let wanted = Array::read(&chain(&device)?)?;
    let (outcome, yields) = polled(chain(&device)?.eval(), drop);
    assert!(outcome.is_ok() && yields < 10, "{yields}");

    device.set_time_slice(Duration::ZERO);
    let result = chain(&device)?;
    let (outcome, yields) = polled(result.eval(), drop);
    assert!(outcome.is_ok() && yields >= 20, "{yields}");
    wanted.assert_is(&result, 0.0, "in slices");
    Ok(())
}

fn cancelled_work_stops_and_runs_again(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let wanted = Array::read(&chain(&device)?)?;
    device.set_time_slice(Duration::ZERO);
    let result = chain(&device)?;
    let (outcome, yields) = polled(result.eval(), |yields| {
        if yields == 5 {
            device.cancel();
        }
    });
    assert!(matches!(outcome.unwrap_err().kind(), ErrorKind::Cancelled) && yields < 10, "{yields}");
    assert!(matches!(result.eval().wait().unwrap_err().kind(), ErrorKind::Cancelled));
    device.resume();
    wanted.assert_is(&result, 0.0, "after a cancellation");

    // It stops even if the device is resumed at once.
    let (outcome, _) = polled(chain(&device)?.eval(), |_| {
        device.cancel();
        device.resume();
    });
    assert!(matches!(outcome.unwrap_err().kind(), ErrorKind::Cancelled));

    // Dropping the future stops it too.
    let result = chain(&device)?;
    let mut work = Box::pin(result.eval());
    let task = &mut std::task::Context::from_waker(std::task::Waker::noop());
    assert!((0..5).all(|_| work.as_mut().poll(task).is_pending()));
    drop(work);
    wanted.assert_is(&result, 0.0, "after a drop");
    Ok(())
}

fn training_that_is_cancelled_at_any_time_goes_on_the_same(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(4)));
    device.set_time_slice(Duration::ZERO);
    let (mut mlp, mut losses, mut cancelled) = (Mlp::new(2, &device)?, Vec::new(), 0);
    for moment in [1, 3, 10, 30, 60, 100] {
        let loss = mlp.backward()?;
        let (outcome, _) = polled(mlp.optimizer.step_and_zero_grad(), |yields| {
            if yields == moment {
                device.cancel();
            }
        });
        device.resume();
        if let Err(error) = outcome {
            assert!(matches!(error.kind(), ErrorKind::Cancelled), "{error}");
            cancelled += 1;
            mlp.optimizer.step_and_zero_grad().wait()?;
        }
        losses.push(loss.item().wait()?);
    }
    assert!(cancelled >= 2, "{cancelled}");
    assert_close(&losses, &Mlp::unpaged_losses(2, 6)?);
    Ok(())
}
