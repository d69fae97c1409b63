//! One step of training.

use anyhow::{Result, ensure};
use coracle::{
    DType, Device, Tensor, autocast, autograd::no_grad, models::Finetuning, nn::Module,
    optim::GradScaler,
};
use coracle_native::{
    Wait,
    distributed::{DataParallel, World},
};

use super::data::{self, Example};

pub struct Trainer<'a> {
    pub world: &'a World,
    pub tuning: Finetuning,
    pub optimizer: DataParallel<'a>,
    /// Where the model takes its tokens.
    pub device: Device,
    pub micro_batch: usize,
    pub width: usize,
    /// That of the matrix products.
    pub dtype: DType,
    pub scaler: Option<GradScaler>,
}

impl Trainer<'_> {
    /// How many have been taken, in this run and those that it resumes.
    pub fn steps(&self) -> usize {
        self.optimizer.optimizer().steps() as usize
    }

    fn share_of(&self, examples: &[Example]) -> Vec<Example> {
        examples.iter().skip(self.world.rank()).step_by(self.world.size()).cloned().collect()
    }

    /// Returns the mean loss of the batch's targets, however it is cut between ranks and into
    /// micro-batches.
    pub fn step(&mut self, batch: &[Example]) -> Result<f32> {
        let own = self.share_of(batch);
        let targets = own.iter().map(Example::targets).sum();
        loop {
            let (earlier, last) = self.gather_gradients(&own, targets)?;
            let was_taken = match &mut self.scaler {
                Some(scaler) => self.optimizer.step_if(targets, |it| scaler.approves(it).wait())?,
                None => self.optimizer.step(targets).map(|()| true)?,
            };
            let loss =
                self.world.mean((earlier + last.item::<f32>().wait()?).into(), targets) as f32;
            if was_taken || !loss.is_finite() {
                return Ok(loss);
            }
            // The same batch is tried with a smaller scale, so that no step is lost.
            let scale = self.scaler.as_ref().map_or(0.0, |it| it.state().0);
            ensure!(scale >= 1.0, "the gradients overflow f16; pass --mixed-precision bf16");
        }
    }

    /// Gives the loss of all micro-batches but the last, and that of the last, which is left for the
    /// step to run.
    fn gather_gradients(&mut self, examples: &[Example], targets: usize) -> Result<(f32, Tensor)> {
        let (mut earlier, mut last) = (0.0, Tensor::from_slice(&[0f32], (), &self.device)?);
        // A rank with no example takes part in the step too.
        self.scaled(&last)?;
        for part in examples.chunks(self.micro_batch) {
            earlier += last.item::<f32>().wait()?;
            let [inputs, wanted] = data::tensors(part, self.width, &self.device)?;
            last =
                autocast(self.dtype, || self.tuning.loss(&inputs, &wanted))?.div(targets as f64)?;
            self.scaled(&last)?.backward()?;
        }
        Ok((earlier, last))
    }

    fn scaled(&mut self, loss: &Tensor) -> coracle::Result<Tensor> {
        self.scaler.as_mut().map_or_else(|| Ok(loss.clone()), |it| it.scale(loss))
    }

    /// The mean loss of some examples, without a step. Each rank takes so many at a time.
    pub fn evaluate(&self, examples: &[Example], at_once: usize) -> Result<f32> {
        let (own, mut sum) = (self.share_of(examples), 0.0);
        for part in own.chunks(at_once.min(self.micro_batch)) {
            let [inputs, wanted] = data::tensors(part, self.width, &self.device)?;
            let loss = no_grad(|| autocast(self.dtype, || self.tuning.loss(&inputs, &wanted)))?;
            sum += f64::from(loss.item::<f32>().wait()?);
        }
        let targets = own.iter().map(Example::targets).sum();
        Ok(self.world.mean(sum / targets as f64, targets) as f32)
    }

    /// The largest magnitude among the trained weights. It is infinite if one is not finite.
    pub fn largest_weight(&self) -> Result<f32> {
        let each = self.tuning.state_dict().into_values().map(|it| {
            let sizes = it.abs()?.masked_fill(&it.isnan()?, f64::INFINITY)?;
            sizes.amax((), false)?.to(&self.device)
        });
        let all = Tensor::stack(&each.collect::<Result<Vec<_>, _>>()?, 0)?;
        Ok(all.amax((), false)?.item().wait()?)
    }
}
