//! Trains a small convolutional network on Fashion-MNIST (Zalando Research, MIT licence).
//!
//!     cargo run --release --example fashion_mnist
//!
//! Built with `--features mpi`, it also runs under mpirun or srun.

mod dataset;
mod network;
mod plot;
mod run;
#[path = "../../native/src/cli/finetune/signals.rs"]
mod signals;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Result};
use clap::Parser;
use coracle::{
    ByteSize, Device, DeviceChoice,
    autograd::no_grad,
    data::{DataLoader, Dataset},
    nn::{Layer, Module},
};
use coracle_native::{
    SummaryWriter, Wait,
    distributed::{self, World},
    load_checkpoint,
};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    dataset::Images,
    network::Network,
    run::{Run, Submitted},
    signals::{Listener, Signal},
};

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
    /// The images in one step, over all ranks
    #[arg(long, value_name = "B", default_value_t = 64)]
    batch_size: usize,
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

/// The progress bar and the logs, which rank 0 alone has.
struct Report {
    log: SummaryWriter,
    bar: ProgressBar,
    test: DataLoader<Images>,
}

impl Report {
    fn start(options: &Options, test: DataLoader<Images>, step: u64, end: u64) -> Result<Self> {
        let mut log = SummaryWriter::new(options.out.join("logs"))?;
        log.purge_from(step + 1)?;
        log.add_image("examples", &dataset::contact_sheet(test.dataset())?, 0)?;
        let style = ProgressStyle::with_template("[{wide_bar}] {pos}/{len}, {eta} left, {msg}")?;
        let bar = ProgressBar::new(end).with_style(style.progress_chars("=> ")).with_position(step);
        Ok(Self { log, bar, test })
    }

    fn step(&mut self, step: u64, loss: f32) -> Result<()> {
        self.bar.set_message(format!("loss {loss:.3}"));
        self.bar.inc(1);
        Ok(self.log.add_scalar("loss", loss, step)?)
    }

    fn epoch(&mut self, epoch: u64, rate: f64, run: &Run<'_>) -> Result<()> {
        let (step, accuracy) = (run.steps(), accuracy(&run.network, &self.test)?);
        self.log.add_scalar("test accuracy", accuracy, step)?;
        for (name, parameter) in run.network.named_parameters() {
            self.log.add_histogram(&name, &parameter.tensor(), step)?;
        }
        let line = format!("{rate:.0} images/s, test accuracy {:.2}%", 100.0 * accuracy);
        Ok(self
            .bar
            .suspend(|| writeln!(io::stdout(), "epoch {}, step {step}: {line}", epoch + 1))?)
    }
}

/// Gives the signal that stopped it, if it did not run to the end.
fn train(options: &Options, world: &World) -> Result<Option<Signal>> {
    let device =
        Device::open(world.options(options.device).gpu_memory(options.gpu_memory)).wait()?;
    let Options { epochs, batch_size, steps, seed, resume, .. } = options;
    world.agree("their flags", &format!("{:?}", (epochs, batch_size, steps, seed, resume)))?;
    let (is_first, ranks) = (world.rank() == 0, world.size());
    if is_first {
        let others =
            if ranks > 1 { format!(", as the first of {ranks} ranks") } else { String::new() };
        eprintln!("running on {}{others}", device.info());
    }
    let download = || world.rank_zero_first(|| dataset::download(&options.mirror));
    let folder = options.data.clone().map_or_else(download, Ok)?;
    let test = DataLoader::new(dataset::load(&folder, "t10k", &device)?, 250)?;
    if let Some(file) = &options.evaluate {
        let network = Network::new(&device)?;
        network.load_state_dict(&load_checkpoint(file, &device)?.state_dict())?;
        if is_first {
            println!("test accuracy {:.2}%", 100.0 * accuracy(&network, &test)?);
        }
        return Ok(None);
    }
    let training = DataLoader::new(dataset::load(&folder, "train", &device)?, options.batch_size)?;
    let per_epoch = training.batches() as u64;
    let total_steps = options.epochs.saturating_mul(per_epoch);
    let mut run = Run::start(options, total_steps, world, &device)?;
    let training = training.shuffle(run.seed).shard(world.rank(), ranks)?;

    let end = total_steps.min(options.steps.unwrap_or(u64::MAX));
    let mut report =
        is_first.then(|| Report::start(options, test, run.steps(), end)).transpose()?;
    let (signals, mut stop) = (Listener::start()?, None);
    let images_before = |batch: usize| training.dataset().len().min(batch * options.batch_size);

    while run.steps() < end && stop.is_none() {
        let (epoch, first) = (run.steps() / per_epoch, (run.steps() % per_epoch) as usize);
        let (started, mut next) = (Instant::now(), first);
        // The loss of a step is waited for only once the next is submitted, so the GPU never idles.
        let mut running = None;
        let mut finish = |run: &mut Run<'_>, submitted: Option<Submitted>| -> Result<()> {
            let Some(submitted) = submitted else { return Ok(()) };
            let (step, loss) = run.finish(submitted).with_context(|| run.way_back())?;
            report.iter_mut().try_for_each(|report| report.step(step, loss))
        };
        for batch in training.epoch_from(epoch, first).take((end - run.steps()) as usize) {
            let submitted = run.submit(batch?).with_context(|| run.way_back())?;
            next += 1;
            finish(&mut run, running.replace(submitted))?;
            stop = signals.heard(world);
            if stop.is_some() {
                break;
            } else if run.steps().is_multiple_of(STEPS_PER_CHECKPOINT) {
                finish(&mut run, running.take())?;
                run.save()?;
            }
        }
        finish(&mut run, running)?;
        let rate =
            (images_before(next) - images_before(first)) as f64 / started.elapsed().as_secs_f64();
        run.save()?;
        report
            .iter_mut()
            .filter(|_| stop.is_none())
            .try_for_each(|report| report.epoch(epoch, rate, &run))?;
    }
    if let Some(report) = report {
        report.bar.finish_and_clear();
        // Unlike `eprintln!`, this does not panic if the terminal has closed.
        let _ = writeln!(
            io::stderr(),
            "{} has the checkpoint of step {}, the weights alone, loss.svg, and logs for TensorBoard",
            options.out.display(),
            run.steps()
        );
    }
    Ok(stop)
}

fn main() -> ExitCode {
    let options = Options::parse();
    match distributed::run(|world| train(&options, world)) {
        Ok(None) => ExitCode::SUCCESS,
        Ok(Some(signal)) => ExitCode::from(signal.status()),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
