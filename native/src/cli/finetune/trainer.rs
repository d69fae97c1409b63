//! One step of training.

use std::rc::Rc;

use crate::{
    Wait,
    distributed::{DataParallel, World},
};
use anyhow::{Result, ensure};
use coracle::{
    Compiled, DType, Device, DeviceKind, Reading, Tensor, autocast,
    autograd::no_grad,
    compile,
    models::{Finetuning, LanguageModel},
    nn::Module,
    optim::{GradScaler, clip_grad_norm},
};

use super::data::{self, Example};

/// From the examples of one call and the number of the whole batch's targets to its share of the loss. It adds
/// to the gradients.
type Backward = Compiled<Box<dyn FnMut(&[Tensor]) -> coracle::Result<Vec<Tensor>>>>;

/// The sum over the targets of what [`data::tensors`] gives.
fn loss_of(tuning: &Finetuning, batch: &[Tensor], micro_batch: usize) -> coracle::Result<Tensor> {
    match batch.get(2) {
        Some(places) => tuning.packed_loss(&batch[0], &batch[1], places),
        None => tuning.loss_in_parts(&batch[0], &batch[1], micro_batch),
    }
}

fn clip(tuning: &Finetuning, max_norm: Option<f64>) -> coracle::Result<()> {
    max_norm.map_or(Ok(()), |it| clip_grad_norm(&tuning.parameters(), it).map(drop))
}

/// One for the calls of a step but the last, and one for the last, which clips the gradients.
pub fn compiled_backward(
    tuning: &Rc<Finetuning>,
    dtype: DType,
    micro_batch: usize,
    max_norm: Option<f64>,
) -> [Backward; 2] {
    [None, max_norm].map(|max_norm| {
        let own = tuning.clone();
        let backward: Backward = compile(Box::new(move |inputs: &[Tensor]| {
            let (batch, targets) = inputs.split_at(inputs.len() - 1);
            let loss = autocast(dtype, || loss_of(&own, batch, micro_batch))?.div(&targets[0])?;
            loss.backward()?;
            clip(&own, max_norm)?;
            Ok(vec![loss])
        }));
        backward.with_state(&**tuning)
    })
}

/// A program grows with the micro-batches in it.
const MAX_ABREAST: usize = 32;

/// Where the weights and their gradients do not fit a GPU, one program has many micro-batches, so that they share each upload.
pub fn examples_per_call(model: &LanguageModel, tuning: &Finetuning, micro_batch: usize) -> usize {
    let trained: Vec<_> = tuning.parameters().iter().map(|it| it.tensor()).collect();
    let is_too_small = |device: &Device| {
        let bytes =
            |it: &Tensor| if it.device() == device { it.dtype().bytes(it.numel()) } else { 0 };
        let [frozen, trained] =
            [model.weights().values().map(bytes).sum::<u64>(), trained.iter().map(bytes).sum()];
        device.info().kind != DeviceKind::Cpu
            && device.stats().budget.is_some_and(|it| frozen.max(2 * trained) > it)
    };
    if model.block_devices().iter().any(is_too_small) {
        micro_batch.saturating_mul(MAX_ABREAST)
    } else {
        micro_batch
    }
}

/// The mean loss of a batch's targets, however it is cut between ranks and into micro-batches.
pub enum Loss {
    Known(f32),
    /// The share of each call. The GPU may still be working on them.
    Coming(Vec<Reading>),
}

impl Loss {
    pub fn wait(self) -> coracle::Result<f32> {
        match self {
            Self::Known(loss) => Ok(loss),
            Self::Coming(shares) => shares.into_iter().map(|it| it.item::<f32>().wait()).sum(),
        }
    }
}

pub struct Trainer<'a> {
    pub world: &'a World,
    pub tuning: Rc<Finetuning>,
    /// There is none where the host has a part in each step: it sends gradients to other ranks while
    /// the backward pass runs, copies between devices, or tries a smaller scale for the loss.
    pub backward: Option<[Backward; 2]>,
    pub optimizer: DataParallel<'a>,
    /// Where the model takes its tokens.
    pub device: Device,
    pub micro_batch: usize,
    /// The examples in one program, which is [one or more micro-batches](examples_per_call).
    pub per_call: usize,
    pub width: usize,
    /// That of the matrix products.
    pub dtype: DType,
    pub scaler: Option<GradScaler>,
    pub max_grad_norm: Option<f64>,
}

impl Trainer<'_> {
    /// How many have been taken, in this run and those that it resumes.
    pub fn steps(&self) -> usize {
        self.optimizer.optimizer().steps() as usize
    }

    fn share_of(&self, examples: &[Example]) -> Vec<Example> {
        examples.iter().skip(self.world.rank()).step_by(self.world.size()).cloned().collect()
    }

    pub fn step(&mut self, batch: &[Example]) -> Result<Loss> {
        let Some([backward, closing]) = &mut self.backward else {
            return self.step_with_host(batch).map(Loss::Known);
        };
        let targets = batch.iter().map(Example::targets).sum();
        let (mut parts, mut shares) = (batch.chunks(self.per_call).peekable(), Vec::new());
        while let Some(part) = parts.next() {
            let inputs = data::tensors(part, self.width, &self.device)?;
            let scalars = [(targets as f64).into()];
            let results = match parts.peek() {
                Some(_) => backward.call_with(inputs, &scalars).wait()?,
                None => self.optimizer.step_with(closing, inputs, &scalars, targets)?,
            };
            shares.push(results[0].read_later().wait()?);
        }
        Ok(Loss::Coming(shares))
    }

    fn step_with_host(&mut self, batch: &[Example]) -> Result<f32> {
        let own = self.share_of(batch);
        let targets = own.iter().map(Example::targets).sum();
        loop {
            let (earlier, last) = self.gather_gradients(&own, targets)?;
            let was_taken = match (&mut self.scaler, self.max_grad_norm) {
                (None, None) => self.optimizer.step(targets).map(|()| true)?,
                (scaler, max_norm) => self.optimizer.step_if(targets, |optimizer| {
                    let is_finite =
                        scaler.as_mut().map_or(Ok(true), |it| it.approves(optimizer).wait())?;
                    clip(&self.tuning, max_norm.filter(|_| is_finite)).map(|()| is_finite)
                })?,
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

    /// Gives the loss of all calls but the last, and that of the last, which is left for the
    /// step to run.
    fn gather_gradients(&mut self, examples: &[Example], targets: usize) -> Result<(f32, Tensor)> {
        let (mut earlier, mut last) = (0.0, Tensor::from_slice(&[0f32], (), &self.device)?);
        // A rank with no example takes part in the step too.
        self.scaled(&last)?;
        for part in examples.chunks(self.per_call) {
            earlier += last.item::<f32>().wait()?;
            let batch = data::tensors(part, self.width, &self.device)?;
            last = autocast(self.dtype, || loss_of(&self.tuning, &batch, self.micro_batch))?
                .div(targets as f64)?;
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
        let width = examples.iter().map(|it| it.tokens.len() - 1).fold(self.width, usize::max);
        self.tuning.eval();
        for part in own.chunks(at_once.min(self.micro_batch)) {
            let batch = data::tensors(part, width, &self.device)?;
            let loss =
                no_grad(|| autocast(self.dtype, || loss_of(&self.tuning, &batch, part.len())))?;
            sum += f64::from(loss.item::<f32>().wait()?);
        }
        self.tuning.train();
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
