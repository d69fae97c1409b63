//! `coracle finetune`

mod data;
mod folder;

use std::time::Instant;

use anyhow::{Result, ensure};
use coracle::{
    DType, Device, Tensor, autocast,
    models::{Finetuning, LanguageModel, Tokenizer},
    nn::Module,
    optim::{AdamW, GradScaler, Optimizer},
};
use coracle_native::{SummaryWriter, Wait};
use indicatif::HumanDuration;
use serde_json::json;

use self::{
    data::{Example, Examples},
    folder::RunFolder,
};
use crate::{
    arguments::Finetune,
    output::{note, note_paging, print_line, print_result},
    setup,
};

struct Trainer {
    tuning: Finetuning,
    optimizer: Optimizer,
    micro_batch: usize,
    width: usize,
    /// That of the matrix products.
    dtype: DType,
    scaler: Option<GradScaler>,
}

impl Trainer {
    /// Returns the mean loss of the batch's targets, however it is cut into micro-batches.
    fn step(&mut self, batch: &[Example], device: &Device) -> Result<f32> {
        loop {
            let loss = self.pass(batch, device)?;
            let Some(scaler) = self.scaler.as_mut().filter(|_| loss.is_finite()) else {
                return Ok(loss);
            };
            let was_taken = scaler.step(&mut self.optimizer).wait()?;
            self.optimizer.zero_grad();
            if was_taken {
                return Ok(loss);
            }
            // The same batch is tried with a smaller scale, so that no step is lost.
            ensure!(
                scaler.state().0 >= 1.0,
                "the gradients overflow f16; pass --mixed-precision bf16"
            );
        }
    }

    /// Gathers the gradients, and without a scaler takes the step along with the last of them.
    fn pass(&mut self, batch: &[Example], device: &Device) -> Result<f32> {
        let (targets, mut loss) = (batch.iter().map(Example::targets).sum::<usize>(), 0.0);
        let mut parts = batch.chunks(self.micro_batch).peekable();
        while let Some(part) = parts.next() {
            let [inputs, wanted] = data::tensors(part, self.width, device)?;
            let share =
                autocast(self.dtype, || self.tuning.loss(&inputs, &wanted))?.div(targets as f64)?;
            self.scaler.as_mut().map_or(Ok(share.clone()), |it| it.scale(&share))?.backward()?;
            if parts.peek().is_none() && self.scaler.is_none() {
                self.optimizer.step_and_zero_grad().wait()?;
            }
            loss += share.item::<f32>().wait()?;
        }
        Ok(loss)
    }

    /// The loss shows a step that diverged only at the next one, too late for a good checkpoint.
    fn check_is_finite(&self, step: usize) -> Result<()> {
        let each = self.tuning.state_dict().into_values().map(|it| it.isfinite()?.all((), false));
        let all = Tensor::stack(&each.collect::<Result<Vec<_>, _>>()?, 0)?.all((), false)?;
        ensure!(
            all.item::<bool>().wait()?,
            "step {step} left weights that are not finite; lower --lr"
        );
        Ok(())
    }
}

pub fn run(arguments: &Finetune, device: &Device, json: bool) -> Result<()> {
    let mut base = setup::hub().open(&arguments.model)?;
    let (mut model, tokenizer) =
        (LanguageModel::load(&base, device).wait()?, Tokenizer::load(&base).wait()?);
    let mut folder = RunFolder::open(&arguments.out, arguments.resume, device)?;
    let batch_size = folder.setting("--batch-size", arguments.batch_size, 4)?;
    let seq_len = folder.setting("--seq-len", arguments.seq_len, model.context_len().min(256))?;
    let seed = folder.setting("--seed", arguments.seed, 0)?;
    let rank = folder.setting("--lora-rank", arguments.lora_rank, 0)?;
    folder.setting("a model with the hash", Some(folder::fingerprint(&model)?), String::new())?;
    let format =
        folder.setting("--quantize", arguments.quantize.map(|it| it.to_string()), String::new())?;
    if !format.is_empty() {
        ensure!(rank > 0, "quantised weights cannot be trained; pass --lora-rank with --quantize");
        base = setup::quantised(base, Some(format.parse()?))?;
        model = LanguageModel::load(&base, device).wait()?;
    }
    let mixed =
        folder.setting("--mixed-precision", arguments.mixed_precision.clone(), String::new())?;
    let dtype =
        [DType::F16, DType::BF16].into_iter().find(|it| it.name() == mixed).unwrap_or(DType::F32);
    let scaler = (dtype == DType::F16).then(|| folder.scaler()).transpose()?;
    let context = model.context_len();
    ensure!(
        seq_len <= context,
        "--seq-len is {seq_len}, but the model's context holds {context} tokens"
    );
    let examples = Examples::read(&arguments.data, &model, &tokenizer, seq_len)?;
    folder.setting("data with the hash", Some(examples.fingerprint()), String::new())?;

    device.manual_seed(seed);
    let (tuning, usual_lr) = match rank {
        0 => (Finetuning::full(&model).wait()?, 5e-5),
        _ => (Finetuning::lora(&model, rank)?, 2e-4),
    };
    let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(usual_lr))?;
    folder.resume(&tuning, &mut optimizer)?;
    arguments.lr.map_or(Ok(()), |lr| optimizer.set_lr(0, lr))?;
    let (done, last) = (optimizer.steps() as usize, arguments.steps);
    ensure!(done <= last, "the run has taken {done} steps already; pass more --steps");
    let trained: usize = tuning.parameters().iter().map(|it| it.tensor().numel()).sum();
    note(format!("training {trained} parameters, from step {done} to {last}"));

    let mut log = SummaryWriter::new(arguments.out.join("logs"))?;
    log.purge_from(done as u64 + 1)?;
    let micro_batch = arguments.micro_batch.unwrap_or(batch_size);
    let mut trainer =
        Trainer { tuning, optimizer, micro_batch, width: examples.width, dtype, scaler };
    let mut stream = examples.stream(seed, done * batch_size)?;
    let (mut losses, mut uploaded_last_step, started) = (Vec::new(), 0, Instant::now());
    for step in done + 1..=last {
        let batch = stream.by_ref().take(batch_size).collect::<Result<Vec<_>, _>>()?;
        let (before, step_started) = (device.stats(), Instant::now());
        let loss = trainer.step(&batch, device)?;
        let (after, seconds) = (device.stats(), step_started.elapsed().as_secs_f32());
        ensure!(loss.is_finite(), "the loss of step {step} is {loss}; lower --lr");
        losses.push(loss);
        uploaded_last_step = after.uploaded - before.uploaded;
        // The first step of a run has no optimizer state to move yet.
        if step > 1 || last == 1 {
            note_paging(&before, &after);
        }
        let left =
            HumanDuration(started.elapsed().mul_f64((last - step) as f64 / losses.len() as f64));
        note(format!("step {step}/{last}: loss {loss:.4}, {seconds:.2} s, {left} left"));
        log.add_scalar("train/loss", loss, step as u64)?;
        log.add_scalar("train/seconds", seconds, step as u64)?;
        if step % arguments.checkpoint_every == 0 || step == last {
            trainer.check_is_finite(step)?;
            folder.save_checkpoint(&trainer.tuning, &trainer.optimizer, trainer.scaler.as_ref())?;
            if step < last {
                folder.export(&trainer.tuning, &arguments.model, &base)?;
            }
        }
    }
    folder.export(&trainer.tuning, &arguments.model, &base)?;
    let out = arguments.out.display().to_string();
    if json {
        print_result(
            json!({ "losses": losses, "steps": last, "out": out }),
            device,
            uploaded_last_step,
        )
    } else {
        print_line(out)
    }
}
