//! A network in training, with all that a checkpoint saves.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coracle::{
    Checkpoint, Device, Tensor,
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

pub struct Run<'a> {
    pub network: Network,
    pub seed: u64,
    world: &'a World,
    optimizer: DataParallel<'a>,
    batch_size: usize,
    losses: Vec<f32>,
    folder: PathBuf,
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
        }
        let optimizer = DataParallel::new(world, &network, optimizer, ParallelOptions::default())?;
        Ok(Self {
            network,
            seed,
            world,
            optimizer,
            batch_size,
            losses,
            folder: options.out.clone(),
        })
    }

    pub fn steps(&self) -> u64 {
        self.optimizer.optimizer().steps()
    }

    /// Takes this rank's share of a batch, and gives the loss of the whole.
    pub fn step(&mut self, [images, labels]: &[Tensor; 2]) -> Result<f32> {
        let count = labels.numel();
        let loss =
            (count > 0).then(|| self.network.forward(images)?.cross_entropy(labels)).transpose()?;
        loss.iter().try_for_each(Tensor::backward)?;
        self.optimizer.step(count)?;
        let own: f32 = loss.map_or(Ok(0.0), |it| it.item().wait())?;
        let loss = self.world.mean(own.into(), count) as f32;
        self.losses.push(loss);
        Ok(loss)
    }

    /// Every rank calls it, and rank 0 writes.
    pub fn save(&mut self) -> Result<()> {
        let Some(checkpoint) = self.optimizer.checkpoint(&self.network)? else { return Ok(()) };
        let losses: String = self.losses.iter().map(|loss| format!("{loss} ")).collect();
        let checkpoint = checkpoint
            .with_note("seed", self.seed)
            .with_note("batch size", self.batch_size)
            .with_note("losses", losses);
        save_checkpoint(self.folder.join(CHECKPOINT), &checkpoint)?;
        save_checkpoint(self.folder.join("weights.safetensors"), &Checkpoint::of(&self.network))?;
        Ok(write_atomically(self.folder.join("loss.svg"), plot::svg(&self.losses).as_bytes())?)
    }
}
