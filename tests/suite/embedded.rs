//! On an app's own wgpu device, with its buffers.

use std::sync::{Arc, Mutex};

use coracle::{
    ByteSize, CustomOp, DType, Device, DeviceKind, Tensor,
    wgpu::{self, BufferUsages as Usage, util::DeviceExt},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, gpu, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

use crate::{
    app::App,
    custom_ops::ON_PURPOSE,
    memory::{Mlp, assert_close},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], buffers_go_in_and_out_with_no_copy);
    suite.add(&[Need::Gpu], the_app_keeps_its_handlers_and_its_device);
    suite.add(&[Need::Gpu], a_buffer_on_loan_is_neither_paged_nor_reused);
    suite.add(&[Need::Gpu], loans_leave_a_pin_as_the_user_set_it);
    suite.add(&[Need::Gpu], a_wrapped_buffer_is_lost_with_its_device);
    suite.add(&[Need::Gpu], buffers_and_devices_that_do_not_suit_are_refused);
    suite.add(&[Need::Gpu], unified_memory_is_written_without_staging);
}

fn buffers_go_in_and_out_with_no_copy() -> Outcome {
    let (app, device) = App::start()?;
    let own =
        app.buffer(&[1., 2., 3., 4., 99.], Usage::STORAGE | Usage::COPY_DST | Usage::COPY_SRC);
    let wrap = || Tensor::from_wgpu_buffer(&own, [2, 2], DType::F32, &device);
    let x = wrap()?;
    assert_eq!(*x.to_wgpu_buffer().wait()?, own);
    app.queue.write_buffer(&own, 0, &5f32.to_le_bytes());
    let product = x.matmul(&x)?.to_wgpu_buffer().wait()?;
    assert_eq!(app.read(&product, 4)?, [31., 18., 27., 22.]);
    let stats = device.stats();
    assert_eq!((stats.dispatches, stats.uploaded, stats.downloaded), (1, 0, 0));

    // A buffer of its own that nothing else refers to would be updated in place.
    let doubled = wrap()?.mul(2)?;
    assert_eq!(doubled.to_vec::<f32>().wait()?, [10., 4., 6., 8.]);
    assert_eq!(app.read(&*x.transpose(0, 1)?.to_wgpu_buffer().wait()?, 4)?, [5., 3., 2., 4.]);
    drop((x, doubled));
    device.release_memory(None);
    assert_eq!(app.read(&own, 5)?, [5., 2., 3., 4., 99.]);

    // Its last element lies in no whole quad.
    let values: Vec<_> = (0..=1 << 16).map(|it| it as f32).collect();
    let hardware = gpu().kernels(coracle::KernelStyle::Hardware).autotune(false);
    let hardware = Device::from_wgpu(&app.gpu, &app.queue, &hardware).wait()?;
    let long = app.buffer(&values, Usage::STORAGE);
    let long = Tensor::from_wgpu_buffer(&long, values.len(), DType::F32, &hardware)?;
    let sums = long.narrow(0, 0, 1 << 16)?.add(long.narrow(0, 1, 1 << 16)?)?;
    assert_eq!(sums.to_vec::<f32>().wait()?.last(), Some(&131_071.0));

    // It need not be one that can be copied from.
    let plain = app.buffer(&[7., 8.], Usage::STORAGE);
    assert_eq!(
        Tensor::from_wgpu_buffer(&plain, 2, DType::F32, &device)?.to_vec::<f32>().wait()?,
        [7., 8.]
    );
    Ok(())
}

fn the_app_keeps_its_handlers_and_its_device() -> Outcome {
    let app = App::with(wgpu::Limits::default())?;
    let heard = Arc::new(Mutex::new(Vec::new()));
    let (errors, losses) = (heard.clone(), heard.clone());
    app.gpu.on_uncaptured_error(Arc::new(move |_| errors.lock().unwrap().push("error")));
    app.gpu.set_device_lost_callback(move |_, _| losses.lock().unwrap().push("loss"));
    let adopt = || Device::from_wgpu(&app.gpu, &app.queue, &gpu().autotune(false)).wait();
    let device = adopt()?;
    let x = Tensor::from_slice(&[1f32, 2.], [2], &device)?;

    let wrong = CustomOp::new("wrong", format!("{ON_PURPOSE}\n?")).input("x", DType::F32, 0);
    assert_refused(wrong.apply(&[&x])?.eval().wait(), &["line 2"]);
    assert!(heard.lock().unwrap().is_empty());
    app.queue.write_buffer(&app.buffer(&[0.], Usage::STORAGE), 0, &[0; 4]);
    assert_eq!(*heard.lock().unwrap(), ["error"]);
    assert_eq!(x.mul(2)?.to_vec::<f32>().wait()?, [2., 4.]);

    device.destroy();
    assert_eq!(app.read(&app.buffer(&[3.], Usage::COPY_SRC), 1)?, [3.]);
    let device = adopt()?;
    app.gpu.destroy();
    assert!(Tensor::from_slice(&[1f32], [1], &device)?.mul(2)?.to_vec::<f32>().wait().is_err());
    let _ = app.gpu.poll(wgpu::PollType::wait_indefinitely());
    assert_eq!(*heard.lock().unwrap(), ["error", "loss"]);
    Ok(())
}

fn a_buffer_on_loan_is_neither_paged_nor_reused() -> Outcome {
    let (app, device) = App::start()?;
    device.set_budget(ByteSize::mib(3)).wait()?;
    device.reset_peaks().wait();
    let values: Vec<f32> = (0..100_000).map(|it| it as f32).collect();
    let x = Tensor::from_slice(&values, [100_000], &device)?.neg()?;
    let loan = x.to_wgpu_buffer().wait()?;
    let twice = x.mul(2)?;
    drop(x);
    twice.eval().wait()?;
    assert_close(&Mlp::new(2, &device)?.losses(2)?, &Mlp::unpaged_losses(2, 2)?);
    assert!(app.read(&loan, values.len())?.iter().zip(&values).all(|(got, value)| *got == -value));
    assert!(device.stats().paged_in > 0 && device.stats().peak <= ByteSize::mib(3).0);
    drop((loan, twice));
    assert_eq!(device.stats().in_use, 0);
    Ok(())
}

fn buffers_and_devices_that_do_not_suit_are_refused() -> Outcome {
    let (app, device) = App::start()?;
    let wrap = |usage, len: usize, on| {
        Tensor::from_wgpu_buffer(&app.buffer(&[0.; 4], usage), len, DType::F32, on)
    };
    assert_refused(wrap(Usage::VERTEX, 4, &device), &["STORAGE"]);
    assert_refused(wrap(Usage::STORAGE, 5, &device), &["at least 20", "has 16"]);
    let cpu = Setup::Cpu.shared();
    assert_refused(wrap(Usage::STORAGE, 4, &cpu), &["CPU"]);
    assert_refused(Tensor::ones(4, DType::F32, &cpu)?.to_wgpu_buffer().wait(), &["CPU"]);
    let gone = app.buffer(&[0.; 4], Usage::STORAGE);
    let x = Tensor::from_wgpu_buffer(&gone, 4, DType::F32, &device)?;
    gone.destroy();
    assert_refused(x.neg()?.to_vec::<f32>().wait(), &["destroyed"]);

    let weak = App::with(wgpu::Limits::downlevel_defaults())?;
    assert_refused(
        Device::from_wgpu(&weak.gpu, &weak.queue, &gpu()).wait(),
        &["max_storage_buffers"],
    );
    Ok(())
}

fn unified_memory_is_written_without_staging() -> Outcome {
    let data = Array::random(&[300_001], 1);
    for (kind, staged) in [(DeviceKind::IntegratedGpu, 0), (DeviceKind::DiscreteGpu, 600_002)] {
        let device = open(gpu().reported_memory(ByteSize::mib(1024), kind));
        let x = data.tensor(DType::F16, &device)?;
        data.map(|it| -it).assert_is(&x.neg()?, 0.0, kind);
        assert_eq!((device.stats().uploaded, device.stats().staged), (600_002, staged));
    }
    // The pager writes to buffers that earlier dispatches still read.
    let options = gpu().reported_memory(ByteSize::mib(1024), DeviceKind::IntegratedGpu);
    let device = open(options.gpu_memory(ByteSize::mib(6)));
    assert_close(&Mlp::new(2, &device)?.losses(3)?, &Mlp::unpaged_losses(2, 3)?);
    assert!(device.stats().staged < device.stats().paged_in / 2, "{:?}", device.stats());
    Ok(())
}

fn loans_leave_a_pin_as_the_user_set_it() -> Outcome {
    let device = open(gpu());
    let x = Tensor::rand(64, &device)?;
    let stays = || device.evict_idle().wait().map(|()| x.resident_bytes() > 0);
    let loans = [x.to_wgpu_buffer().wait()?, x.to_wgpu_buffer().wait()?];
    x.pin().wait()?;
    drop(loans);
    assert!(stays()?);
    let loan = x.to_wgpu_buffer().wait()?;
    x.unpin();
    assert!(stays()?);
    drop(loan);
    assert!(!stays()?);
    Ok(())
}

fn a_wrapped_buffer_is_lost_with_its_device() -> Outcome {
    let device = open(gpu());
    let (old, _) = device.wgpu().ok_or("it is a GPU")?;
    let wanted =
        wgpu::util::BufferInitDescriptor { label: None, contents: &[0; 16], usage: Usage::STORAGE };
    let x = Tensor::from_wgpu_buffer(&old.create_buffer_init(&wanted), 4, DType::F32, &device)?;
    device.inject(coracle::Fault::LossAfter(0)).wait();
    assert_refused(x.exp()?.to_vec::<f32>().wait(), &["is gone"]);
    assert_eq!(Tensor::arange(3, &device)?.mul(2)?.to_vec::<i32>().wait()?, [0, 2, 4]);
    Ok(())
}
