//! A network in training, with all that a checkpoint saves.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use coracle::{
    Checkpoint, Compiled, Device, Reading, Tensor, compile,
    nn::{Layer, Module},
    optim::{AdamW, Optimizer, Schedule},
};
use coracle_native::{
    Wait,
    distributed::{DataParallel, ParallelOptions, World},
    load_checkpoint, save_checkpoint, write_atomically,
};

use crate::{Options, network::Network, plot};

const CHECKPOINT: &str = "checkpoint.safetensors";
const WEIGHTS: &str = "weights.safetensors";
const PLOT: &str = "loss.svg";

/// From images and labels to their loss. It leaves the gradients.
type Backward = Compiled<Box<dyn FnMut(&[Tensor]) -> coracle::Result<Vec<Tensor>>>>;

/// A step that the GPU may still be working on.
pub struct Submitted {
    step: u64,
    /// A rank with no example has none.
    loss: Option<Reading>,
    examples: usize,
}

pub struct Run<'a> {
    pub network: Rc<Network>,
    backward: Backward,
    pub seed: u64,
    world: &'a World,
    optimizer: DataParallel<'a>,
    batch_size: usize,
    losses: Vec<f32>,
    /// The step of the checkpoint.
    saved: u64,
    folder: PathBuf,
}

/// The weights, and two checkpoints with AdamW's state, are small enough to try.
fn check_room(network: &Network, folder: &Path) -> Result<()> {
    let weights: usize = network.parameters().iter().map(|it| 4 * it.tensor().numel()).sum();
    let trial = folder.join(format!(".room-{}", std::process::id()));
    write_atomically(&trial, &vec![1; 8 * weights]).context("there is no room for checkpoints")?;
    Ok(std::fs::remove_file(trial)?)
}

impl<'a> Run<'a> {
    pub fn start(
        options: &Options,
        total_steps: u64,
        world: &'a World,
        device: &Device,
    ) -> Result<Self> {
        let Options { mut seed, batch_size, .. } = *options;
        device.manual_seed(seed);
        let network = Network::new(device)?;
        let mut optimizer = Optimizer::new(network.parameters(), AdamW::new(1e-3))?
            .with_schedule(Schedule::cosine(total_steps, 0.1));
        let (path, mut losses) = (options.out.join(CHECKPOINT), Vec::new());
        if options.resume {
            let checkpoint =
                load_checkpoint(&path, device).context("there is nothing to resume")?;
            checkpoint.resume(&network, &mut optimizer)?;
            let note =
                |key| checkpoint.note(key).context("the checkpoint is not from this example");
            let before: usize = note("batch size")?.parse()?;
            ensure!(before == batch_size, "the run had --batch-size {before}; resume it with that");
            seed = note("seed")?.parse()?;
            losses =
                note("losses")?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        } else {
            ensure!(
                !path.exists(),
                "{} holds an earlier run; pass --resume, or another --out",
                path.display()
            );
            for file in [WEIGHTS, PLOT].map(|it| options.out.join(it)) {
                ensure!(!file.exists(), "{} is there already; pass another --out", file.display());
            }
        }
        if world.rank() == 0 {
            check_room(&network, &options.out)?;
        }
        let saved = optimizer.steps();
        let optimizer = DataParallel::new(world, &network, optimizer, ParallelOptions::default())?;
        let network = Rc::new(network);
        let own = network.clone();
        let backward: Backward = compile(Box::new(move |inputs: &[Tensor]| {
            let loss = own.forward(&inputs[0])?.cross_entropy(&inputs[1])?;
            loss.backward()?;
            Ok(vec![loss])
        }));
        Ok(Self {
            backward: backward.with_state(&*network),
            network,
            seed,
            world,
            optimizer,
            batch_size,
            losses,
            saved,
            folder: options.out.clone(),
        })
    }

    pub fn steps(&self) -> u64 {
        self.optimizer.optimizer().steps()
    }

    /// For the message of a step that failed.
    pub fn way_back(&self) -> String {
        let path = self.folder.join(CHECKPOINT);
        match self.saved {
            0 => "a step failed before the first checkpoint".into(),
            step => {
                format!("a step failed; --resume goes on from step {step}, in {}", path.display())
            }
        }
    }

    /// Takes this rank's share of a batch.
    pub fn submit(&mut self, batch: [Tensor; 2]) -> Result<Submitted> {
        let examples = batch[1].numel();
        let loss = if examples == 0 {
            self.optimizer.step(0).map(|()| None)?
        } else {
            let results =
                self.optimizer.step_with(&mut self.backward, batch.into(), &[], examples)?;
            Some(results[0].read_later().wait()?)
        };
        Ok(Submitted { step: self.steps(), loss, examples })
    }

    /// Waits for a step, and gives its number and the loss of the whole batch.
    pub fn finish(&mut self, Submitted { step, loss, examples }: Submitted) -> Result<(u64, f32)> {
        let own: f32 = loss.map_or(Ok(0.0), |it| it.item().wait())?;
        let loss = self.world.mean(own.into(), examples) as f32;
        ensure!(loss.is_finite(), "its loss is {loss}");
        self.losses.push(loss);
        Ok((step, loss))
    }

    /// Every rank calls it, and rank 0 writes.
    pub fn save(&mut self) -> Result<()> {
        for tensor in self.network.state_dict().values().filter(|it| it.dtype().is_float()) {
            let is_finite: bool = tensor.isfinite()?.all((), false)?.item().wait()?;
            ensure!(is_finite, "{}: it left weights that are not finite", self.way_back());
        }
        self.saved = self.steps();
        let Some(checkpoint) = self.optimizer.checkpoint(&*self.network)? else { return Ok(()) };
        let losses: String = self.losses.iter().map(|loss| format!("{loss} ")).collect();
        let checkpoint = checkpoint
            .with_note("seed", self.seed)
            .with_note("batch size", self.batch_size)
            .with_note("losses", losses);
        save_checkpoint(self.folder.join(CHECKPOINT), &checkpoint)?;
        save_checkpoint(self.folder.join(WEIGHTS), &Checkpoint::of(&*self.network))?;
        Ok(write_atomically(self.folder.join(PLOT), plot::svg(&self.losses).as_bytes())?)
    }
}
