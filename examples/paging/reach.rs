//! How far past the largest work that fits a budget training still goes.

use anyhow::{Context, Result, ensure};
use coracle::{ByteSize, Device, DeviceChoice, DeviceOptions};
use coracle_native::{Wait, native_options};

use crate::training::{Training, Work};

pub fn check(choice: DeviceChoice, budget: ByteSize, side: usize) -> Result<()> {
    let device = Device::open(native_options(choice).gpu_memory(budget)).wait()?;
    println!("{}, within {budget}", device.info());

    let resnet = |batch| Work::ResNet { batch, side };
    let batch = largest_unpaged(&device, &resnet)?;
    println!("ResNet-18 fits unpaged up to a batch of {batch}");
    train(resnet(12 * batch), &device)?;

    let unet = |quarter: usize| Work::UNet { side: 4 * quarter };
    let quarter = largest_unpaged(&device, &unet)?;
    println!("the U-Net fits unpaged up to {} voxels a side", 4 * quarter);
    train(unet((quarter as f64 * 6f64.cbrt()).ceil() as usize), &device)
}

/// The largest size at which two steps move nothing.
fn largest_unpaged(device: &Device, work: &dyn Fn(usize) -> Work) -> Result<usize> {
    let (mut fits, mut pages) = (0, None);
    while pages != Some(fits + 1) {
        let size = pages.map_or(fits + 1 + fits / 2, |pages: usize| pages.midpoint(fits));
        let mut training = Training::new(work(size), device.clone())?;
        match training.step()?.traffic == 0 && training.step()?.traffic == 0 {
            true => fits = size,
            false => pages = Some(size),
        }
    }
    Some(fits).filter(|&it| it > 0).context("nothing fits unpaged; raise the budget")
}

/// Two steps, whose losses must be those of the CPU device with no budget.
fn train(work: Work, device: &Device) -> Result<()> {
    let cpu = Device::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu));
    let (mut paged, mut unpaged) =
        (Training::new(work, device.clone())?, Training::new(work, cpu)?);
    for _ in 0..2 {
        let (step, want) = (paged.step()?, unpaged.step()?.loss);
        let (loss, seconds, moved) = (step.loss, step.seconds, ByteSize(step.traffic));
        println!("  {work:?}: loss {loss:.5} (unpaged {want:.5}), {seconds:.1} s, {moved} moved");
        ensure!((loss - want).abs() <= 1e-4 * want, "paging changed the loss");
    }
    let stats = device.stats();
    ensure!(Some(stats.peak) <= stats.budget, "the peak of {} passed the budget", stats.peak);
    Ok(())
}
