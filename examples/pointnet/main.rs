//! Trains PointNet++ to tell five shapes apart. Sampling, grouping and the update are one program.
//!
//!     cargo run --release --example pointnet

mod network;
mod picture;
mod shapes;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use coracle::{
    ByteSize, Device, DeviceChoice, DeviceOptions, compile,
    nn::Module,
    optim::{Adam, Optimizer, Schedule},
};
use coracle_native::{Wait, native_options};

use crate::network::PointNet;

const BATCH_SIZE: usize = 16;

/// Trains PointNet++ on generated shapes, and prints its accuracy on new ones last.
#[derive(Parser)]
struct Options {
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most GPU memory to use
    #[arg(long)]
    gpu_memory: Option<ByteSize>,
    /// Each takes 16 new shapes
    #[arg(long, default_value_t = 500)]
    steps: u64,
    /// How many batches of new shapes to test on
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    test_batches: u16,
    /// For the weights and the shapes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The folder for pointnet.svg
    #[arg(long, default_value = "runs/pointnet")]
    out: PathBuf,
}

fn main() -> Result<()> {
    let Options { device, gpu_memory, steps, test_batches, seed, out } = Options::parse();
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let options =
        gpu_memory.into_iter().fold(native_options(device), |it, size| it.gpu_memory(size));
    let (device, source) =
        (Device::open(options).wait()?, Device::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu)));
    eprintln!("running on {}", device.info());
    device.manual_seed(seed);
    source.manual_seed(!seed);

    let model = PointNet::new(shapes::NAMES.len(), &device)?;
    let schedule = Schedule::cosine(steps, 0.0).warmup(steps / 20);
    let mut optimizer =
        Optimizer::new(model.parameters(), Adam::new(3e-3))?.with_schedule(schedule);
    let mut train = compile(|inputs| {
        let loss = model.forward(&inputs[0], BATCH_SIZE)?[0].cross_entropy(&inputs[1])?;
        loss.backward()?;
        Ok(vec![loss])
    })
    .with_state(&model);
    for step in 1..=steps {
        let batch = shapes::batch(BATCH_SIZE, &source, &device)?;
        let loss = train.step(&mut optimizer, &batch.each_ref()).wait()?;
        if step % 50 == 0 || step == steps {
            println!("step {step}: loss {:.4}", loss[0].item::<f32>().wait()?);
        }
    }
    eprintln!("compiling took {:.2?}", train.compile_time());

    let mut predict = compile(|inputs| model.forward(&inputs[0], BATCH_SIZE)).with_state(&model);
    let (path, mut right) = (out.join("pointnet.svg"), 0);
    for batch in 0..test_batches {
        let [points, labels] = shapes::batch(BATCH_SIZE, &source, &device)?;
        let results = predict.call(&[&points]).wait()?;
        let (labels, predictions) =
            (labels.to_vec::<i32>().wait()?, results[0].argmax(1, false)?.to_vec::<i32>().wait()?);
        right += labels.iter().zip(&predictions).filter(|(a, b)| a == b).count();
        if batch == 0 {
            let levels =
                [points.to_vec().wait()?, results[1].to_vec().wait()?, results[2].to_vec().wait()?];
            fs::write(&path, picture::svg(&levels, &labels, &predictions))
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("wrote {}", path.display());
        }
    }
    let count = usize::from(test_batches) * BATCH_SIZE;
    println!("accuracy on {count} held-out shapes: {:.1}%", 100.0 * right as f64 / count as f64);
    Ok(())
}
