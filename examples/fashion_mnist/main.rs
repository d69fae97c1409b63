//! Trains a small convolutional network on Fashion-MNIST (Zalando Research, MIT licence).
//!
//!     cargo run --release --example fashion_mnist

mod dataset;
mod network;
mod plot;

use std::{path::PathBuf, process::ExitCode, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use coracle::{
    ByteSize, Checkpoint, Device, DeviceChoice, DeviceOptions, Tensor,
    autograd::no_grad,
    data::{DataLoader, Dataset},
    nn::{Layer, Module},
    optim::{AdamW, Optimizer, Schedule},
};
use coracle_native::{SummaryWriter, Wait, load_checkpoint, save_checkpoint, write_atomically};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{dataset::Images, network::Network};

const BATCH_SIZE: usize = 64;
const STEPS_PER_CHECKPOINT: u64 = 250;

/// Trains a small convolutional network on Fashion-MNIST.
#[derive(Parser)]
struct Options {
    /// A folder with the four IDX files, gzipped or not; without it they are downloaded
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Where they are downloaded from
    #[arg(long, value_name = "URL", default_value = dataset::ORIGIN)]
    mirror: String,
    /// The folder for the checkpoint, the loss plot and the TensorBoard logs
    #[arg(long, value_name = "DIR", default_value = "runs/fashion-mnist")]
    out: PathBuf,
    /// The learning rate falls to a tenth over them
    #[arg(long, default_value_t = 2)]
    epochs: u64,
    /// Stop once so many steps are taken in all
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Go on from the checkpoint in the folder
    #[arg(long)]
    resume: bool,
    /// Only measure the accuracy of these weights, such as those that the training page saves
    #[arg(long, value_name = "FILE")]
    evaluate: Option<PathBuf>,
    /// A resumed run keeps the one that it had
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The most GPU memory to use, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
}

/// What a checkpoint saves.
struct Run {
    network: Network,
    optimizer: Optimizer,
    seed: u64,
    losses: Vec<f32>,
    folder: PathBuf,
}

impl Run {
    fn start(options: &Options, total_steps: u64, device: &Device) -> Result<Self> {
        device.manual_seed(options.seed);
        let network = Network::new(device)?;
        let optimizer = Optimizer::new(network.parameters(), AdamW::new(1e-3))?
            .with_schedule(Schedule::cosine(total_steps, 0.1));
        let mut run = Self {
            network,
            optimizer,
            seed: options.seed,
            losses: Vec::new(),
            folder: options.out.clone(),
        };
        let path = run.checkpoint();
        if options.resume {
            let checkpoint =
                load_checkpoint(&path, device).context("there is nothing to resume")?;
            checkpoint.resume(&run.network, &mut run.optimizer)?;
            let note =
                |key| checkpoint.note(key).context("the checkpoint is not from this example");
            run.seed = note("seed")?.parse()?;
            run.losses =
                note("losses")?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        } else {
            ensure!(
                !path.exists(),
                "{} holds an earlier run; pass --resume, or another --out",
                path.display()
            );
        }
        Ok(run)
    }

    fn checkpoint(&self) -> PathBuf {
        self.folder.join("checkpoint.safetensors")
    }

    fn step(&mut self, [images, labels]: &[Tensor; 2]) -> Result<f32> {
        self.optimizer.zero_grad();
        let loss = self.network.forward(images)?.cross_entropy(labels)?;
        loss.backward()?;
        self.optimizer.step().wait()?;
        let loss = loss.item().wait()?;
        self.losses.push(loss);
        Ok(loss)
    }

    fn save(&self) -> Result<()> {
        let losses: String = self.losses.iter().map(|loss| format!("{loss} ")).collect();
        let checkpoint = Checkpoint::of_training(&self.network, &self.optimizer)?;
        save_checkpoint(
            self.checkpoint(),
            &checkpoint.with_note("seed", self.seed).with_note("losses", losses),
        )?;
        save_checkpoint(self.folder.join("weights.safetensors"), &Checkpoint::of(&self.network))?;
        Ok(write_atomically(self.folder.join("loss.svg"), plot::svg(&self.losses).as_bytes())?)
    }
}

fn accuracy(network: &Network, test: &DataLoader<Images>) -> Result<f32> {
    network.eval();
    let mut right = 0;
    for batch in test.epoch(0) {
        let [images, labels] = batch?;
        let guesses = no_grad(|| network.forward(&images))?.argmax(1, false)?;
        right += guesses.eq(labels)?.sum((), false)?.item::<i32>().wait()?;
    }
    network.train();
    Ok(right as f32 / test.dataset().len() as f32)
}

fn train(options: &Options) -> Result<()> {
    let device =
        Device::open(DeviceOptions::new(options.device).gpu_memory(options.gpu_memory)).wait()?;
    eprintln!("running on {}", device.info());
    let folder = options.data.clone().map_or_else(|| dataset::download(&options.mirror), Ok)?;
    let test = DataLoader::new(dataset::load(&folder, "t10k", &device)?, 250)?;
    if let Some(file) = &options.evaluate {
        let network = Network::new(&device)?;
        network.load_state_dict(&load_checkpoint(file, &device)?.state_dict())?;
        println!("test accuracy {:.2}%", 100.0 * accuracy(&network, &test)?);
        return Ok(());
    }
    let training = DataLoader::new(dataset::load(&folder, "train", &device)?, BATCH_SIZE)?;
    let per_epoch = training.batches() as u64;
    let total_steps = options.epochs.saturating_mul(per_epoch);
    let mut run = Run::start(options, total_steps, &device)?;
    let training = training.shuffle(run.seed);

    let mut log = SummaryWriter::new(options.out.join("logs"))?;
    log.purge_from(run.optimizer.steps() + 1)?;
    log.add_image("examples", &dataset::contact_sheet(test.dataset())?, 0)?;
    let end = total_steps.min(options.steps.unwrap_or(u64::MAX));
    let style = ProgressStyle::with_template("[{wide_bar}] {pos}/{len}, {eta} left, {msg}")?
        .progress_chars("=> ");
    let bar = ProgressBar::new(end).with_style(style).with_position(run.optimizer.steps());

    while run.optimizer.steps() < end {
        let (epoch, first) = (run.optimizer.steps() / per_epoch, run.optimizer.steps() % per_epoch);
        let (started, mut images) = (Instant::now(), 0);
        for batch in
            training.epoch_from(epoch, first as usize).take((end - run.optimizer.steps()) as usize)
        {
            let batch = batch?;
            let loss = run.step(&batch)?;
            images += batch[1].numel();
            log.add_scalar("loss", loss, run.optimizer.steps())?;
            bar.set_message(format!("loss {loss:.3}"));
            bar.inc(1);
            if run.optimizer.steps().is_multiple_of(STEPS_PER_CHECKPOINT) {
                run.save()?;
            }
        }
        let rate = images as f64 / started.elapsed().as_secs_f64();
        run.save()?;
        let (step, accuracy) = (run.optimizer.steps(), accuracy(&run.network, &test)?);
        log.add_scalar("test accuracy", accuracy, step)?;
        for (name, parameter) in run.network.named_parameters() {
            log.add_histogram(&name, &parameter.tensor(), step)?;
        }
        bar.suspend(|| {
            println!(
                "epoch {}, step {step}: {rate:.0} images/s, test accuracy {:.2}%",
                epoch + 1,
                100.0 * accuracy
            )
        });
    }
    bar.finish_and_clear();
    eprintln!(
        "{} has the checkpoint of step {}, the weights alone, loss.svg, and logs for TensorBoard",
        options.out.display(),
        run.optimizer.steps()
    );
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = train(&Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
