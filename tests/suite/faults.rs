//! Failed allocations, lost devices and full disks give the right answer or a clear error.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use coracle::{
    BoxFuture, ByteSize, ByteSource, Checkpoint, Device, DeviceChoice, Error, ErrorKind, Fault,
    Result, Spill, Tensor, compile,
    nn::{Layer, Module, Parameter},
    optim::{Optimizer, Sgd},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{budgeted, gpu, open},
    harness::{Need, Outcome, Suite, assert_mentions, assert_refused},
    tiny::Tiny,
};

use crate::{
    memory::{Mlp, assert_close},
    models::{greedy, load, steps, tokens_of},
    paging::within,
};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(any_allocation_may_fail);
    suite.add_on_both(the_budget_falls_to_the_memory_that_there_is);
    suite.add_on_both(a_full_disk_is_an_error_and_the_checkpoint_resumes);
    suite.add_on_both(a_failed_step_changes_nothing_or_asks_for_the_checkpoint);
    suite.add(&[], a_step_that_fails_on_its_second_device_asks_for_the_checkpoint);
    suite.add(&[Need::Gpu], what_has_a_copy_outlives_the_device);
    suite.add(&[Need::Gpu], generation_goes_on_after_a_loss);
    suite.add(&[Need::Gpu], a_loss_during_training_gives_no_wrong_number);
}

fn any_allocation_may_fail(choice: DeviceChoice) -> Outcome {
    let (want, budget) = (Mlp::unpaged_losses(2, 2)?, ByteSize::mib(8));
    let device = open(budgeted(choice, budget));
    for failing in 0.. {
        device.set_budget(budget).wait()?;
        device.release_memory(None);
        device.inject(Fault::AllocationAfter(failing)).wait();
        assert_close(&Mlp::new(2, &device)?.losses(2)?, &want);
        if device.stats().budget == Some(budget.0) {
            assert!(failing > 20, "there were only {failing} allocations");
            break;
        }
    }
    Ok(())
}

fn the_budget_falls_to_the_memory_that_there_is(choice: DeviceChoice) -> Outcome {
    let (want, device) = (Mlp::unpaged_losses(8, 4)?, open(budgeted(choice, ByteSize::mib(4096))));
    let mut mlp = Mlp::new(8, &device)?;
    device.inject(Fault::Memory(ByteSize::mib(3))).wait();
    assert_close(&mlp.losses(2)?, &want[..2]);
    let lowered = device.stats().budget;
    assert!(lowered < Some(5 << 20));

    device.evict_idle().wait()?;
    device.inject(Fault::Memory(ByteSize(0))).wait();
    let loss = mlp.backward()?;
    let error = mlp.optimizer.step_and_zero_grad().wait().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::OutOfMemory(_)), "{error}");
    assert_eq!(device.stats().budget, lowered);
    device.inject(Fault::Memory(ByteSize::mib(3))).wait();
    mlp.optimizer.step_and_zero_grad().wait()?;
    assert_close(&[loss.item().wait()?, mlp.step()?], &want[2..]);
    Ok(())
}

/// It takes so many more writes.
struct Disk(AtomicI64);

impl Spill for Disk {
    fn store(&self, bytes: Vec<u8>) -> BoxFuture<'_, Result<Arc<dyn ByteSource>>> {
        let is_full = self.0.fetch_sub(1, Ordering::Relaxed) <= 0;
        Box::pin(async move {
            if is_full {
                Err(Error::file("disk", "no space left"))
            } else {
                Ok(Arc::new(bytes) as _)
            }
        })
    }
}

/// Trains for two steps, and goes on with a fault in each round. What comes out is right, and after
/// an error the checkpoint of step two leads to the right loss again. Returns the errors.
pub fn with_faults(
    device: &Device,
    rounds: u64,
    set_fault: &dyn Fn(Option<u64>),
) -> Outcome<Vec<Error>> {
    let (want, mut mlp, mut errors) =
        (Mlp::unpaged_losses(8, 4)?, Mlp::new(8, device)?, Vec::new());
    mlp.losses(2)?;
    let saved = Arc::new(Checkpoint::of_training(&mlp.layers, &mlp.optimizer)?.to_bytes().wait()?);
    for round in 0..rounds {
        set_fault(Some(round));
        let outcome = mlp.losses(2);
        set_fault(None);
        match outcome {
            Ok(losses) => assert_close(&losses, &want[2..]),
            Err(error) => errors.push(error),
        }
        mlp.optimizer.zero_grad();
        Checkpoint::open(saved.clone(), device).wait()?.resume(&mlp.layers, &mut mlp.optimizer)?;
    }
    assert_close(&mlp.losses(2)?, &want[2..]);
    Ok(errors)
}

fn a_full_disk_is_an_error_and_the_checkpoint_resumes(choice: DeviceChoice) -> Outcome {
    let disk = Arc::new(Disk(i64::MAX.into()));
    let device =
        open(budgeted(choice, ByteSize::mib(3)).host_memory(ByteSize::mib(2)).spill(disk.clone()));
    let writes = |round: Option<u64>| {
        disk.0.store(round.map_or(i64::MAX, |it| it as i64 * 9), Ordering::Relaxed)
    };
    let errors = with_faults(&device, 8, &writes)?;
    assert!(errors.len() > 4);
    errors.iter().for_each(|error| assert_mentions(&error.to_string(), &["no space left"]));
    Ok(())
}

fn a_failed_step_changes_nothing_or_asks_for_the_checkpoint(choice: DeviceChoice) -> Outcome {
    let (want, disk) = (Mlp::unpaged_losses(2, 3)?, Arc::new(Disk(i64::MAX.into())));
    let options = budgeted(choice, ByteSize::mib(3)).host_memory(ByteSize::mib(2));
    let device = open(options.spill(disk.clone()));
    // How many failures were harmless, and how many were not.
    let mut failures = [0, 0];
    for (writes, is_compiled) in [0, 20].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let Mlp { layers, mut optimizer, batch } = Mlp::new(2, &device)?;
        let gather = |inputs: &[Tensor]| {
            let loss = layers.forward(&inputs[0])?.sub(&inputs[0])?.square()?.mean((), false)?;
            loss.backward().map(|()| vec![loss])
        };
        let mut compiled = compile(gather);
        let mut step = |optimizer: &mut Optimizer| {
            optimizer.zero_grad();
            let loss = if is_compiled {
                compiled.step(optimizer, &[&batch]).wait()?
            } else {
                let loss = gather(std::slice::from_ref(&batch))?;
                optimizer.step_and_zero_grad().wait().map(|()| loss)?
            };
            loss[0].item::<f32>().wait()
        };
        step(&mut optimizer)?;
        // The next step has to push it off the device, before it overwrites anything.
        let ballast = Array::random(&[1 << 18], 1).on(&device)?.exp()?;
        ballast.eval().wait()?;
        disk.0.store(writes, Ordering::Relaxed);
        let error = step(&mut optimizer).unwrap_err();
        disk.0.store(i64::MAX, Ordering::Relaxed);
        assert_mentions(&error.to_string(), &["no space left"]);
        let is_lost = matches!(error.kind(), ErrorKind::Lost(_));
        failures[usize::from(is_lost)] += 1;
        if is_lost {
            assert_mentions(
                &error.to_string(),
                &["parameters are lost", "resume from a checkpoint"],
            );
            assert_refused(step(&mut optimizer), &["resume from a checkpoint"]);
        } else {
            assert_eq!(optimizer.steps(), 1);
            assert_close(&[step(&mut optimizer)?, step(&mut optimizer)?], &want[1..]);
        }
    }
    assert_eq!(failures, [2, 2]);
    Ok(())
}

fn a_step_that_fails_on_its_second_device_asks_for_the_checkpoint() -> Outcome {
    let devices = [(); 2].map(|()| open(coracle::DeviceOptions::new(DeviceChoice::Cpu)));
    for failing in 0..2 {
        let weight = |device| Parameter::new(Tensor::from_slice(&[5f32], (), device)?);
        let weights = [weight(&devices[0])?, weight(&devices[1])?];
        let mut optimizer = Optimizer::new(weights.parameters(), Sgd::new(1.0))?;
        weights.iter().try_for_each(|it| it.tensor().mul(2)?.backward())?;
        devices[failing].release_memory(None);
        devices[failing].inject(Fault::Memory(ByteSize(0))).wait();
        let error = optimizer.step_and_zero_grad().wait().unwrap_err();
        devices[failing].inject(Fault::Memory(ByteSize::mib(1))).wait();
        assert_eq!(error.to_string().contains("resume from a checkpoint"), failing == 1, "{error}");
        if failing == 0 {
            optimizer.step_and_zero_grad().wait()?;
        }
        // In neither case is one of them a step ahead.
        for weight in weights {
            assert_eq!((weight.tensor().item::<f32>().wait()?, optimizer.steps()), (3.0, 1));
        }
    }
    Ok(())
}

fn a_loss_during_training_gives_no_wrong_number() -> Outcome {
    for (mib, spacing) in [(3, 23), (64, 1)] {
        let device = within(ByteSize::mib(mib));
        let lose = |round: Option<u64>| {
            device.inject(Fault::LossAfter(round.map_or(1 << 40, |it| it * spacing))).wait()
        };
        let errors = with_faults(&device, 4, &lose)?;
        assert!(errors.iter().all(|it| matches!(it.kind(), ErrorKind::Lost(_))), "{errors:?}");
        assert!(!errors.is_empty() && device.stats().recoveries == 4, "{:?}", device.stats());
    }
    Ok(())
}

fn what_has_a_copy_outlives_the_device() -> Outcome {
    let (device, values) = (open(gpu()), Array::random(&[1000], 1));
    let source = values.on(&device)?;
    let (evicted, pinned) = (source.mul(2)?, source.mul(4)?);
    coracle::eval(&[&evicted, &pinned]).wait()?;
    device.evict_idle().wait()?;
    pinned.pin().wait()?;
    let resident = evicted.add(&source)?;
    resident.eval().wait()?;

    device.inject(Fault::LossAfter(0)).wait();
    let error = resident.to_bytes().wait().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Lost(_)), "{error}");
    assert_refused(resident.add(1)?.eval().wait(), &["gone", "lost"]);
    let all = Tensor::stack(&[&source, &evicted, &pinned], 0)?.sum(0, false)?;
    values.map(|it| 7.0 * it).assert_is(&all, 0.0, "on the new device");
    assert_eq!((device.stats().recoveries, pinned.resident_bytes()), (1, 4000));
    Ok(())
}

fn generation_goes_on_after_a_loss() -> Outcome {
    let (tiny, prompt) = (Tiny::large(), [5, 4000, 77, 2050, 9]);
    let want = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 6)?);
    for (mib, submits) in [(5, [3, 9, 14]), (64, [0, 4, 7])] {
        let device = within(ByteSize::mib(mib));
        let model = load(&tiny, &device)?;
        for (after, losses) in submits.into_iter().zip(1..) {
            device.inject(Fault::LossAfter(after)).wait();
            assert_eq!(tokens_of(&steps(&mut greedy(&model), &prompt, 6)?), want);
            assert_eq!(device.stats().recoveries, losses);
        }
    }
    Ok(())
}
