//! Trains a 3D U-Net to segment volumes whose activations do not fit the GPU's budget.
//!
//!     cargo run --release --example unet -- --device gpu --gpu-memory 64MiB --side 64

mod network;
mod volumes;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use coracle::{
    ByteSize, DType, Device, DeviceChoice, compile,
    nn::{Layer, Module},
    optim::{Adam, Optimizer},
};
use coracle_native::{Wait, native_options};

use crate::network::UNet;

/// Trains a 3D U-Net on made-up scans, within a memory budget.
#[derive(Parser)]
struct Options {
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most GPU memory to use
    #[arg(long, default_value = "64MiB")]
    gpu_memory: ByteSize,
    /// The most host memory for tensors; the rest spills to a file
    #[arg(long)]
    host_memory: Option<ByteSize>,
    /// The voxels along each side of a volume, a multiple of 4
    #[arg(long, default_value_t = 64)]
    side: usize,
    /// Each takes one new volume
    #[arg(long, default_value_t = 30)]
    steps: usize,
}

fn main() -> Result<()> {
    let Options { device, gpu_memory, host_memory, side, steps } = Options::parse();
    ensure!(side > 0 && side.is_multiple_of(4), "--side is {side}, and must be a multiple of 4");
    let mut options = native_options(device).gpu_memory(gpu_memory);
    if let Some(budget) = host_memory {
        options = options.host_memory(budget);
    }
    let device = Device::open(options).wait()?;
    eprintln!("running on {}", device.info());

    let network = UNet::new(&device)?;
    let mut optimizer = Optimizer::new(network.parameters(), Adam::new(1e-2))?;
    let mut train = compile(|_| {
        let [volume, classes] = volumes::scan(side, &device)?;
        let loss = network.forward(&volume)?.cross_entropy(&classes)?;
        loss.backward()?;
        Ok(vec![loss])
    })
    .with_state(&network);
    for step in 1..=steps {
        let (before, started) = (device.stats(), Instant::now());
        let loss = train.step(&mut optimizer, &[]).wait()?[0].item::<f32>().wait()?;
        if let (1, Some(line)) = (step, device.stats().paging_since(&before)) {
            eprintln!("{line}");
        }
        println!("step {step}: loss {loss:.4}, {:.1} s", started.elapsed().as_secs_f64());
    }

    let [volume, classes] = volumes::scan(side, &device)?;
    let is_right = network.forward(&volume)?.argmax(1, false)?.eq(&classes)?;
    let accuracy = is_right.to_dtype(DType::F32)?.mean((), false)?.item::<f32>().wait()?;
    println!(
        "peak memory {}; voxels right in a new volume: {:.1}%",
        ByteSize(device.stats().peak),
        100.0 * accuracy
    );
    Ok(())
}
