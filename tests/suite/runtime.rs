//! Laziness, caching, threads and refusals.

use coracle::{DType, Device, DeviceChoice, DeviceOptions, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(the_peak_is_measured);
    for setup in [Setup::Cpu, Setup::GpuSoftware] {
        let name = format!("runtime::memory_is_given_back::{}", setup.name());
        suite.add_named(name, setup.needs(), move || memory_is_given_back(&open(setup.options())));
    }
    suite.add(&[], views_and_chains_cost_one_dispatch);
    suite.add(&[Need::Gpu], new_lengths_and_scalars_compile_nothing);
    suite.add(&[], a_full_cache_forgets_only_the_oldest_program);
    suite.add(&[], programs_that_fail_do_not_pile_up);
    suite.add(&[], a_long_chain_overflows_no_stack);
    suite.add_on(Setup::FUSED, threads_share_a_device);
    suite.add_on(&[Setup::GpuSoftware], more_than_65535_workgroups);
    suite.add(&[], mistakes_name_the_op_and_the_shapes);
}

fn views_and_chains_cost_one_dispatch() -> Outcome {
    let device = open(Setup::Cpu.options());
    let x = Array::random(&[8, 8], 1).on(&device)?;
    let view = x.transpose(0, 1)?.narrow(0, 2, 4)?;
    let result = (view.matmul(&x)?.silu()? * 2 + &view).tanh()?;
    assert_eq!(device.stats().dispatches, 0);
    result.eval().wait()?;
    result.to_bytes().wait()?;
    assert_eq!(device.stats().dispatches, 1);
    Ok(())
}

fn new_lengths_and_scalars_compile_nothing() -> Outcome {
    let device = open(Setup::GpuHardware.options());
    for (length, scalar) in [(10, 2.0), (10, 3.0), (5000, 4.0)] {
        let x = Array::random(&[length], 1);
        x.map(|it| it * scalar).assert_is(&(x.on(&device)? * scalar), 0.0, length);
    }
    assert_eq!((device.stats().programs_built, device.stats().pipelines_built), (2, 1));
    Ok(())
}

fn a_full_cache_forgets_only_the_oldest_program() -> Outcome {
    for (products, kept) in [(1, 256), (40, 64)] {
        let device = open(Setup::Cpu.options());
        let weight = Array::random(&[2, 2], 1).on(&device)?;
        let programs_built_for = |all_rows: std::ops::RangeInclusive<usize>| {
            let before = device.stats().programs_built;
            for rows in all_rows {
                let x = Array::random(&[rows, 2], 2).on(&device)?;
                (0..products).try_fold(x, |x, _| x.matmul(&weight))?.eval().wait()?;
            }
            Outcome::Ok(device.stats().programs_built - before)
        };
        assert_eq!(programs_built_for(1..=300)?, 300);
        assert_eq!(programs_built_for(301 - kept..=300)?, 0);
        assert_eq!(programs_built_for(300 - kept..=300 - kept)?, 1);
    }
    Ok(())
}

fn programs_that_fail_do_not_pile_up() -> Outcome {
    let device = open(Setup::Cpu.options());
    let index = Tensor::arange(2, &device)?.add(1000)?;
    index.eval().wait()?;
    let programs_built_for = |all_rows: std::ops::RangeInclusive<usize>| {
        let before = device.stats().programs_built;
        for rows in all_rows {
            let picked = Array::random(&[rows, 2], 2).on(&device)?.index_select(0, &index)?;
            assert_refused(picked.to_vec::<f32>().wait(), &["index"]);
        }
        Outcome::Ok(device.stats().programs_built - before)
    };
    assert_eq!(programs_built_for(1..=300)?, 300);
    assert_eq!(programs_built_for(300..=300)?, 0);
    assert_eq!(programs_built_for(1..=1)?, 1);
    Ok(())
}

fn a_long_chain_overflows_no_stack() -> Outcome {
    let chain = || {
        Ok::<_, coracle::Error>((0..100_000).fold(Tensor::arange(1, &Device::cpu())?, |x, _| x + 1))
    };
    drop(chain()?);
    assert_eq!(chain()?.item::<i32>().wait()?, 100_000);
    Ok(())
}

fn threads_share_a_device(device: &Device) -> Outcome {
    let shared = Tensor::arange(1000, device)? * 2;
    std::thread::scope(|scope| {
        for factor in 0..4 {
            let sum = (&shared * factor).sum((), false).unwrap();
            // The future is made on one thread and run on another.
            let read = async move { sum.item::<i32>().await };
            scope.spawn(move || assert_eq!(read.wait().unwrap(), 999_000 * factor));
        }
    });
    Ok(())
}

fn more_than_65535_workgroups(device: &Device) -> Outcome {
    const COUNT: usize = 17_000_003;
    let values = (Tensor::arange(COUNT, device)? + 1).to_vec::<i32>().wait()?;
    assert!(values.into_iter().eq(1..=COUNT as i32));
    Ok(())
}

fn mistakes_name_the_op_and_the_shapes() -> Outcome {
    let of = |shape: [usize; 2]| Tensor::ones(shape, DType::F32, &Device::cpu());
    let (a, b) = (of([2, 3])?, of([4, 5])?);
    assert_refused(a.matmul(&b), &["matmul", "[2, 3]", "[4, 5]", "must be equal"]);
    assert_refused(a.add(&b), &["add", "[2, 3]", "[4, 5]", "equal or 1"]);
    assert_refused(a.reshape([4, -1]), &["reshape", "[2, 3]", "[4, -1]"]);
    assert_refused(a.sum(2, false), &["sum", "dimension 2", "[2, 3]"]);
    assert_refused(Tensor::cat(&[&a, &b], 0), &["cat", "[2, 3]", "[4, 5]"]);
    assert_refused(a.add(0.5)?.to_vec::<i32>().wait(), &["f32", "i32", "to_dtype"]);
    assert_refused(a.cross_entropy(&a.select(1, 0)?), &["[2, 3]", "[2]", "cast them to i32"]);
    assert_refused(of([1 << 20, 1 << 20]), &["more than", "elements"]);
    let elsewhere = Tensor::ones(3, DType::F32, &open(Setup::Cpu.options()))?;
    assert_refused(a.add(&elsewhere), &["add", "different devices"]);
    assert_refused(Device::open(DeviceOptions::new(DeviceChoice::Gpu(99))).wait(), &["choose"]);
    Ok(())
}

fn memory_is_given_back(device: &Device) -> Outcome {
    let held = |before: u64| (device.stats().in_use, device.stats().allocated - before);
    let (before, make) = (device.stats().allocated, |len: usize| Tensor::rand(len, device));
    let (small, large, last) = (make(256)?, make(1024)?, make(64)?);
    [&small, &large].into_iter().try_for_each(|tensor| tensor.eval().wait())?;
    assert_eq!(held(before), (5120, 5120));
    drop((small, large));
    assert_eq!(held(before), (0, 5120));
    device.release_memory(coracle::ByteSize(1));
    assert_eq!(held(before), (0, 1024));
    device.release_memory(None);
    assert_eq!(held(before), (0, 0));

    assert_eq!(last.to_vec::<f32>().wait()?.len(), 64);
    device.destroy();
    assert_refused(last.to_vec::<f32>().wait(), &["destroyed"]);
    assert_refused(device.synchronize().wait(), &["destroyed"]);
    Ok(())
}

fn the_peak_is_measured(choice: DeviceChoice) -> Outcome {
    // A compiler that dropped the work would give far more than any device can do.
    let peak = open(DeviceOptions::new(choice)).measure_peak_flops().wait()?;
    assert!((1e6..1e15).contains(&peak), "{peak}");
    Ok(())
}
