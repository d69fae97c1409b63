//! Prints the microseconds that a warm call of a deep, narrow network takes, with its input from
//! the host and its result read back. `bench/pytorch_bridge.py` times the same one from Python.

use std::time::Instant;

use coracle::{Device, Result, Tensor, compile, nn::*};
use coracle_native::{Wait, native_options};

const CALLS: usize = 500;
const WIDTH: usize = 16;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [device, depth] = &arguments[..] else { panic!("usage: coracle-warm-call DEVICE DEPTH") };
    let device = Device::open(native_options(device.parse()?)).wait()?;
    let depth = depth.parse().expect("the depth is a number");
    let layers =
        (0..depth).map(|_| Linear::new(WIDTH, WIDTH, &device)).collect::<Result<Vec<_>>>()?;
    layers.requires_grad_(false);
    let forward = |inputs: &[Tensor]| {
        Ok(vec![layers.iter().try_fold(inputs[0].clone(), |x, layer| layer.forward(&x)?.relu())?])
    };
    let mut compiled = compile(forward).with_state(&layers);
    let mut call = |_| {
        let started = Instant::now();
        let x = Tensor::from_vec(vec![1f32; WIDTH], [1, WIDTH], &device)?;
        compiled.call(&[&x]).wait()?[0].to_vec::<f32>().wait()?;
        Ok(started.elapsed())
    };
    let mut times = (0..CALLS).map(&mut call).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("{}", times[CALLS / 2].as_secs_f64() * 1e6);
    Ok(())
}
