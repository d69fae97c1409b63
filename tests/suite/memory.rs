//! Training under a budget, the tiers below the device, and the controls of memory.

use std::sync::Arc;

use coracle::{
    ByteSize, Device, DeviceChoice, DeviceKind, DeviceOptions, Result, Stats, Tensor,
    autograd::checkpoint,
    nn::{Layer, Linear, Module, Sequential},
    optim::{AdamW, Optimizer},
};
use coracle_native::{SpillFile, Wait};
use coracle_tests::{
    array::{Array, Random},
    devices::{budgeted, gpu, open},
    harness::{Need, Outcome, Suite, assert_refused},
};
use serde_json::Value;

use crate::paging::{assert_kept_its_budget, within};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(training_gives_the_unpaged_losses);
    suite.add_on_both(a_checkpoint_saves_memory_and_changes_nothing);
    suite.add_on_both(a_cheap_activation_is_computed_again);
    suite.add_on_both(a_step_that_is_refused_changes_nothing);
    suite.add_on_both(changing_sizes_stay_within_the_budget);
    suite.add_on_both(pins_evictions_and_budgets);
    suite.add(&[Need::Gpu], gradients_that_are_cleared_never_leave_the_device);
    suite.add(&[Need::Gpu], what_the_host_cannot_hold_is_spilled);
    suite.add(&[Need::Gpu], the_default_budget_leaves_headroom);
    suite.add(&[Need::Gpu], a_profile_has_every_kernel_and_byte);
}

/// 2 MiB of weights, with thrice that of gradients and optimizer state.
pub struct Mlp {
    pub layers: Sequential,
    pub optimizer: Optimizer,
    pub batch: Tensor,
}

impl Mlp {
    pub const WEIGHT_BYTES: u64 = 8 * 4 * 256 * 257;

    pub fn new(rows: usize, device: &Device) -> Result<Self> {
        device.manual_seed(7);
        let mut layers = Sequential::new();
        for _ in 0..8 {
            layers = layers.then(Linear::new(256, 256, device)?).then_apply(Tensor::gelu);
        }
        let optimizer = Optimizer::new(layers.parameters(), AdamW::new(1e-3))?;
        Ok(Self { layers, optimizer, batch: Array::random(&[rows, 256], 1).on(device)? })
    }

    pub fn backward(&self) -> Result<Tensor> {
        let loss = self.layers.forward(&self.batch)?.sub(&self.batch)?.square()?.mean((), false)?;
        loss.backward().map(|()| loss)
    }

    pub fn step(&mut self) -> Result<f32> {
        let loss = self.backward()?;
        self.optimizer.step_and_zero_grad().wait()?;
        loss.item().wait()
    }

    pub fn losses(&mut self, count: usize) -> Result<Vec<f32>> {
        (0..count).map(|_| self.step()).collect()
    }

    pub fn unpaged_losses(rows: usize, count: usize) -> Result<Vec<f32>> {
        Self::new(rows, &open(DeviceOptions::new(DeviceChoice::Cpu)))?.losses(count)
    }
}

#[track_caller]
pub fn assert_close(got: &[f32], want: &[f32]) {
    let is_close = |(got, want): (&f32, &f32)| (got - want).abs() <= 1e-5 * want.abs();
    assert!(
        got.len() == want.len() && got.iter().zip(want).all(is_close),
        "{got:?} is not {want:?}"
    );
}

/// What a count grows by during some work.
fn growth<T>(
    device: &Device,
    count: fn(&Stats) -> u64,
    work: impl FnOnce() -> Result<T>,
) -> Result<u64> {
    let before = count(&device.stats());
    work().map(|_| count(&device.stats()) - before)
}

fn training_gives_the_unpaged_losses(choice: DeviceChoice) -> Outcome {
    let want = Mlp::unpaged_losses(300, 5)?;
    for mib in [2, 7] {
        let device = open(budgeted(choice, ByteSize::mib(mib)));
        let mut mlp = Mlp::new(300, &device)?;
        assert_close(&mlp.losses(4)?, &want[..4]);
        let before = device.stats();
        assert_close(&[mlp.step()?], &want[4..]);
        let after = device.stats();
        assert_eq!(
            (after.programs_built, after.buffers_created),
            (before.programs_built, before.buffers_created)
        );
        assert!(after.paging_since(&before).is_some_and(|line| line.contains("paging is on")));
        assert_kept_its_budget(&device);
    }
    Ok(())
}

fn gradients_that_are_cleared_never_leave_the_device() -> Outcome {
    let device = within(ByteSize::mib(5));
    let mut mlp = Mlp::new(8, &device)?;
    mlp.losses(3)?;
    let moved = growth(&device, |it| it.paged_out, || mlp.step())?;
    assert!(moved < 3 * Mlp::WEIGHT_BYTES - ByteSize::mib(1).0, "{moved}");
    // A pass that changes nothing writes nothing back, once the last step's results have left.
    let evaluate = || mlp.layers.forward(&mlp.batch)?.sum((), false)?.item::<f32>().wait();
    evaluate()?;
    assert_eq!(growth(&device, |it| it.paged_out, evaluate)?, 0);
    Ok(())
}

fn a_checkpoint_saves_memory_and_changes_nothing(choice: DeviceChoice) -> Outcome {
    let run = |checkpoints: bool, reads_first: bool| {
        let device = open(DeviceOptions::new(choice));
        let overhead = device.stats().allocated;
        device.manual_seed(1);
        let (input, weight) = (
            Array::random(&[2048, 32], 1).on(&device)?,
            Array::random(&[32, 32], 2).on(&device)?.with_grad()?,
        );
        let block = |x: &Tensor| {
            (0..6).try_fold(x.clone(), |x, _| x.matmul(&weight)?.div(4)?.tanh()?.dropout(0.1))
        };
        let mut x = input;
        for _ in 0..6 {
            [x] = if checkpoints { checkpoint(|| Ok([block(&x)?]))? } else { [block(&x)?] };
        }
        let loss = x.square()?.mean((), false)?;
        if reads_first {
            loss.eval().wait()?;
        }
        loss.backward()?;
        let grad = Array::read(&weight.grad().expect("it has one"))?;
        Result::<_>::Ok((grad, device.stats().peak - overhead))
    };
    for reads_first in [false, true] {
        let ((want, plain), (got, less)) = (run(false, reads_first)?, run(true, reads_first)?);
        assert_eq!(want.mismatch(&got, 1e-9, 1e-4), None);
        assert!(less < plain / 2, "{less} of {plain}");
    }
    Ok(())
}

fn a_cheap_activation_is_computed_again(choice: DeviceChoice) -> Outcome {
    let run = |device: &Device| {
        let x = Array::random(&[256, 256], 1).on(device)?.add(0)?;
        x.eval().wait()?;
        // Sixteen cheap tensors, each needed early and again late.
        let scaled = (0..16).map(|at| x.mul(at)?.sin()).collect::<Result<Vec<_>>>()?;
        let sums = scaled.iter().map(|it| it.sum(0, false)).collect::<Result<Vec<_>>>()?;
        let mut total = Tensor::stack(&sums, 0)?.mean(0, true)?;
        for it in scaled {
            total = total.matmul(&it)?.tanh()?;
        }
        Result::<_>::Ok((Array::read(&total)?, device.stats()))
    };
    let (want, unpaged) = run(&open(DeviceOptions::new(choice)))?;
    let device = open(budgeted(choice, ByteSize::mib(5)));
    device.set_budget(ByteSize(device.stats().allocated + (33 << 17))).wait()?;
    let (got, paged) = run(&device)?;
    assert_eq!(want.mismatch(&got, 1e-5, 0.0), None);
    assert!(paged.dispatches > unpaged.dispatches && paged.paged_out == 0, "{paged:?}");
    Ok(())
}

fn a_step_that_is_refused_changes_nothing(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(16)));
    let mut mlp = Mlp::new(8, &device)?;
    let mut losses = mlp.losses(2)?;
    device.set_budget(ByteSize(1000)).wait()?;
    let loss = mlp.backward()?;
    assert_refused(mlp.optimizer.step_and_zero_grad().wait(), &["too small"]);
    device.set_budget(ByteSize::mib(16)).wait()?;
    mlp.optimizer.step_and_zero_grad().wait()?;
    losses.push(loss.item().wait()?);
    losses.extend(mlp.losses(2)?);
    assert_close(&losses, &Mlp::unpaged_losses(8, 5)?);
    Ok(())
}

fn changing_sizes_stay_within_the_budget(choice: DeviceChoice) -> Outcome {
    let (device, mut random, mut held) =
        (open(budgeted(choice, ByteSize::mib(4))), Random(1), Vec::new());
    for round in 0..200 {
        let len = 1 + random.below(400_000);
        let tensor = Tensor::arange(len, &device)?.add(round)?;
        tensor.eval().wait()?;
        held.push((tensor, len as i32 - 1 + round));
        if held.len() > 8 {
            let (tensor, last) = held.swap_remove(random.below(9));
            assert_eq!(tensor.select(0, -1)?.item::<i32>().wait()?, last);
        }
    }
    assert_kept_its_budget(&device);
    drop(held);
    let stats = device.stats();
    assert_eq!((stats.in_use, stats.host.in_use, stats.spill.in_use), (0, 0, 0));
    Ok(())
}

fn pins_evictions_and_budgets(choice: DeviceChoice) -> Outcome {
    const MIB: u64 = 1 << 20;
    let device = open(budgeted(choice, ByteSize::mib(32)));
    let off_device = || (device.stats().host.in_use + device.stats().spill.in_use) / MIB;
    let made = |value: i32| Tensor::arange(1 << 18, &device)?.remainder(2)?.add(value);
    let (pinned, loose) = (made(1)?, (2..10).map(made).collect::<Result<Vec<_>>>()?);
    pinned.pin().wait()?;
    coracle::eval(&loose.iter().collect::<Vec<_>>()).wait()?;

    device.set_budget(ByteSize::mib(5)).wait()?;
    assert!(device.stats().allocated <= 5 * MIB && device.stats().peak >= 9 * MIB);
    device.reset_peaks().wait();
    let sum = loose.iter().try_fold(pinned.clone(), |sum, it| sum.add(it))?;
    assert_eq!(sum.amax((), false)?.item::<i32>().wait()?, 45 + 9);
    assert!(device.stats().peak <= 5 * MIB);
    drop(sum);

    device.evict_idle().wait()?;
    assert_eq!((pinned.resident_bytes(), device.stats().in_use, off_device()), (MIB, MIB, 8));
    assert_refused(device.set_budget(ByteSize(MIB / 2)).wait(), &["too small for pin", "1MiB"]);
    assert_refused(Tensor::cat(&loose, 0)?.pin().wait(), &["too small for pin", "9MiB"]);
    pinned.unpin();
    device.evict_idle().wait()?;
    assert_eq!((device.stats().in_use, off_device()), (0, 9));
    loose[3].pin().wait()?;
    assert_eq!(loose[3].resident_bytes(), MIB);
    assert_eq!(loose[3].to_vec::<i32>().wait()?[..3], [5, 6, 5]);

    drop(loose);
    device.reset_peaks().wait();
    assert_eq!(device.stats().host.peak + device.stats().spill.peak, MIB);
    Ok(())
}

fn what_the_host_cannot_hold_is_spilled() -> Outcome {
    let options = budgeted(DeviceChoice::Gpu(0), ByteSize::mib(3)).host_memory(ByteSize::mib(2));
    assert_refused(
        Mlp::new(8, &open(options.clone()))?.losses(2),
        &["host's memory budget", "spill"],
    );

    let folder = tempfile::tempdir()?;
    let device = open(options.spill(Arc::new(SpillFile::in_folder(folder.path())?)));
    let mut mlp = Mlp::new(8, &device)?;
    assert_close(&mlp.losses(3)?, &Mlp::unpaged_losses(8, 3)?);
    let Stats { host, spill, .. } = device.stats();
    assert!((1 << 20..=2 << 20).contains(&host.peak) && spill.in_use > 2 << 20 && spill.read > 0);
    assert_eq!(std::fs::read_dir(folder.path())?.count(), 0);
    Ok(())
}

fn the_default_budget_leaves_headroom() -> Outcome {
    use DeviceKind::{DiscreteGpu, IntegratedGpu};
    for (free, kind, host, want) in [
        (20_000, DiscreteGpu, None, 18_000),
        (2048, DiscreteGpu, Some(100), 1536),
        (300, DiscreteGpu, None, 150),
        (16_000, IntegratedGpu, None, 8000),
        (16_000, IntegratedGpu, Some(1000), 500),
    ] {
        let options =
            gpu().reported_memory(ByteSize::mib(free), kind).host_memory(host.map(ByteSize::mib));
        assert_eq!(open(options.clone()).stats().budget, Some(want << 20));
        assert_eq!(open(options.gpu_memory(ByteSize::mib(64))).stats().budget, Some(64 << 20));
    }
    assert!(open(gpu()).stats().budget >= Some(16 << 20));
    let device = open(gpu().reported_memory(ByteSize::mib(8), DiscreteGpu).audit_allocator(true));
    assert_close(&Mlp::new(8, &device)?.losses(2)?, &Mlp::unpaged_losses(8, 2)?);
    assert_kept_its_budget(&device);
    Ok(())
}

fn a_profile_has_every_kernel_and_byte() -> Outcome {
    let device = within(ByteSize::mib(5));
    let mut mlp = Mlp::new(8, &device)?;
    let mut losses = mlp.losses(3)?;
    let before = device.stats();
    device.start_profile().wait();
    losses.push(mlp.step()?);
    let trace: Value = serde_json::from_str(&device.finish_profile().wait().ok_or("no profile")?)?;
    let (events, after) = (trace["traceEvents"].as_array().ok_or("no events")?, device.stats());
    let sum = |names: &[&str], key: &str| -> u64 {
        events
            .iter()
            .filter(|it| names.iter().any(|name| it["name"] == *name))
            .filter_map(|it| it["args"][key].as_u64())
            .sum()
    };
    let kernels = events.iter().filter(|it| it["args"]["kernel"].is_string() && it["dur"].is_f64());
    assert_eq!(kernels.count() as u64, after.dispatches - before.dispatches);
    assert_eq!(sum(&["upload", "make resident"], "bytes"), after.uploaded - before.uploaded);
    assert_eq!(sum(&["download"], "bytes"), after.paged_out - before.paged_out);
    assert!(sum(&["resident bytes"], "device") > 0);
    let moved = after.paged_in + after.paged_out - before.paged_in - before.paged_out;
    let [least, lru] = ["least_traffic", "lru_traffic"].map(|key| sum(&["plan"], key));
    assert_eq!(moved, sum(&["plan"], "uploads") + sum(&["plan"], "downloads"));
    // The bound is for a pager that only moves data. This one has the host do the updates.
    assert!(0 < moved && moved < least && least < lru, "{moved} {least} {lru}");
    assert_close(&losses, &Mlp::unpaged_losses(8, 4)?);
    Ok(())
}
