//! How the time to compile and plan a program grows with its length.

use std::time::Instant;

use anyhow::Result;
use coracle::{ByteSize, Device, DeviceChoice, Tensor, autograd::grad};
use coracle_native::{Wait, native_options};

/// The dispatches and seconds of a forward and backward pass through a chain of tiny layers.
fn pass(layers: usize, device: &Device) -> Result<(u64, f64)> {
    let input = Tensor::rand([16, 16], device)?.with_grad()?;
    let output = (0..layers).try_fold(input.clone(), |x, _| x.matmul(&input)?.tanh())?;
    let gradient = grad(&output.sum((), false)?, &[&input])?.remove(0);
    drop(output);
    let (before, started) = (device.stats().dispatches, Instant::now());
    gradient.eval().wait()?;
    Ok((device.stats().dispatches - before, started.elapsed().as_secs_f64()))
}

/// It is the time by which a first run exceeds a replay. Half of the activations fit.
pub fn print() -> Result<()> {
    println!("| Dispatches | Planning | For each |\n|---|---|---|");
    for layers in [400, 4000, 40_000] {
        let budget = ByteSize(512 * layers as u64);
        let device = Device::open_cpu(&native_options(DeviceChoice::Cpu).host_memory(budget));
        let ((dispatches, first), (_, replay)) = (pass(layers, &device)?, pass(layers, &device)?);
        let millis = 1e3 * (first - replay);
        println!("| {dispatches} | {millis:.0} ms | {:.0} µs |", 1e3 * millis / dispatches as f64);
    }
    Ok(())
}
