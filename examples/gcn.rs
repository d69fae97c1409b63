//! Classifies the papers of Cora with a two-layer GCN. docs/graphs.md shows how to export the data.
//!
//!     cargo run --release --example gcn -- --data cora.npz

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use coracle::{
    ByteSize, DType, Device, DeviceChoice, Tensor, compile,
    geometric::{Edges, GcnConv},
    nn::{Dropout, Layer, Module},
    optim::{Adam, Optimizer},
};
use coracle_native::{Wait, load_npz, native_options};

/// Trains a GCN on a citation graph, and prints its test accuracy last.
#[derive(Parser)]
struct Options {
    /// An .npz with x, y, edge_index, and the node ids train, val and test
    #[arg(long)]
    data: PathBuf,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most GPU memory to use
    #[arg(long)]
    gpu_memory: Option<ByteSize>,
    /// Each is one step on the whole graph
    #[arg(long, default_value_t = 200)]
    epochs: u32,
    /// That of the first run
    #[arg(long, default_value_t = 0)]
    seed: u32,
    /// How many seeds to average over
    #[arg(long, default_value_t = 1)]
    runs: u32,
}

const HIDDEN: usize = 16;

#[derive(Module)]
struct Gcn {
    conv1: GcnConv,
    conv2: GcnConv,
    dropout: Dropout,
}

impl Gcn {
    fn forward(&self, x: &Tensor, edges: &Edges) -> coracle::Result<Tensor> {
        let hidden = self.conv1.forward(&self.dropout.forward(x)?, edges, None)?.relu()?;
        self.conv2.forward(&self.dropout.forward(&hidden)?, edges, None)
    }
}

fn main() -> Result<()> {
    let Options { data, device, gpu_memory, epochs, seed, runs } = Options::parse();
    ensure!(epochs > 0 && runs > 0, "--epochs and --runs must be at least 1");
    let options =
        gpu_memory.into_iter().fold(native_options(device), |it, size| it.gpu_memory(size));
    let device = Device::open(options).wait()?;
    eprintln!("running on {}", device.info());

    let data = load_npz(data, &device)?;
    let x = data.get("x")?.to_dtype(DType::F32)?.normalize(1.0, 1, 1e-12)?;
    let (labels, train) = (data.get("y")?, data.get("train")?);
    ensure!(labels.shape() == [x.size(0)?], "y must have a label for each row of x");
    let (edges, train_labels) =
        (Edges::new(&data.get("edge_index")?, x.size(0)?)?, labels.index_select(0, &train)?);
    let classes = labels.amax((), false)?.item::<i32>().wait()?.max(0) as usize + 1;

    let mut total = 0.0;
    for seed in (u64::from(seed)..).take(runs as usize) {
        device.manual_seed(seed);
        let (conv1, conv2) =
            (GcnConv::new(x.size(1)?, HIDDEN, &device)?, GcnConv::new(HIDDEN, classes, &device)?);
        let model = Gcn { conv1, conv2, dropout: Dropout::new(0.5) };
        let mut optimizer = Optimizer::new(model.parameters(), Adam::new(0.01).weight_decay(5e-4))?;
        let mut epoch = compile(|_| {
            let loss =
                model.forward(&x, &edges)?.index_select(0, &train)?.cross_entropy(&train_labels)?;
            loss.backward()?;
            Ok(vec![loss])
        })
        .with_state(&model);

        let (started, mut last) = (Instant::now(), Vec::new());
        for _ in 0..epochs {
            last = epoch.step(&mut optimizer, &[]).wait()?;
        }
        let loss: f32 = last[0].item().wait()?;
        let each = started.elapsed().saturating_sub(epoch.compile_time()) / epochs;
        eprintln!(
            "compiled in {:.2?}; {:.2} ms an epoch",
            epoch.compile_time(),
            each.as_secs_f64() * 1e3
        );

        model.eval();
        let is_right = model.forward(&x, &edges)?.argmax(1, false)?.eq(&labels)?.mul(100.0)?;
        let accuracy =
            |ids| is_right.index_select(0, &data.get(ids)?)?.mean((), false)?.item::<f32>().wait();
        let (validation, test) = (accuracy("val")?, accuracy("test")?);
        println!("seed {seed}: loss {loss:.4}, validation {validation:.1}%, test {test:.1}%");
        total += test;
    }
    println!("test accuracy: {:.2}%", total / runs as f32);
    Ok(())
}
