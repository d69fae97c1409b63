//! From the arguments to a run that is ready for its next step. All that can be refused is refused
//! here, before any training.

use std::path::Path;
use std::rc::Rc;

use crate::{
    LocalModel, Wait,
    distributed::{DataParallel, ParallelOptions, World},
};
use anyhow::{Result, ensure};
use coracle::{
    DType,
    formats::Files,
    models::{Finetuning, LanguageModel, Tokenizer},
    nn::Module,
    optim::Optimizer,
};

use super::{
    Finetune, HEALTH, Run, USUAL_SEQ_LEN,
    best::Best,
    data::{Examples, version_1},
    folder::{self, RunFolder},
    health::Health,
    reading::read_data,
    recipe::Recipe,
    results::{Ending, Results},
    room,
    trainer::{Trainer, compiled_backward, examples_per_call},
    validation::Validation,
};
use crate::cli::{
    devices::Devices,
    output::note,
    setup::{self, dtype_named},
};

const USUAL_CHECKPOINT_STEPS: usize = 100;
/// Short epochs share a checkpoint, so that a run has no more than about so many of them.
const MOST_EPOCHS_SAVED: usize = 20;

/// The last step, and the steps between checkpoints, where an epoch has so many.
fn steps_of(arguments: &Finetune, epoch: f64, is_validated: bool) -> [usize; 2] {
    // A count that is whole but for rounding gets no further step.
    let in_epochs = |count: f64| ((count * epoch - 1e-9).ceil() as usize).max(1);
    let last = arguments.steps.unwrap_or_else(|| in_epochs(arguments.epochs.unwrap_or(1.0)));
    let short =
        if is_validated { in_epochs(1.0).max(last / MOST_EPOCHS_SAVED) } else { usize::MAX };
    [last, arguments.checkpoint_every.unwrap_or(short.min(USUAL_CHECKPOINT_STEPS))]
}

impl<'a> Run<'a> {
    pub fn prepare(
        arguments: &'a Finetune,
        world: &'a World,
        devices: &mut Devices<'_>,
    ) -> Result<Self> {
        let (device, out) = (devices.first().clone(), arguments.out.display());
        let lr = arguments.lr.map_or("unset".into(), |it| it.to_string());
        world.agree("their settings", &format!("--lr {lr}\n--out {out}"))?;
        let mut base = world.rank_zero_first(|| setup::hub().open(&arguments.model))?;
        let mut model = LanguageModel::load(&base, &device).wait()?;
        let mut folder = RunFolder::open(&arguments.out, arguments.resume, world, &device)?;
        folder.setting(
            "a model with the hash",
            Some(folder::fingerprint(&model)?),
            String::new(),
        )?;
        let places = [Path::new(&arguments.model), &arguments.out].map(|it| it.canonicalize().ok());
        ensure!(
            places[0].is_none() || places[0] != places[1],
            "{out} is the model's own folder; pass another --out"
        );
        let batch_size = folder.setting("--batch-size", arguments.batch_size, 4)?;
        let seq_len = folder.setting(
            "--seq-len",
            arguments.seq_len,
            model.context_len().min(USUAL_SEQ_LEN),
        )?;
        let seed = folder.setting("--seed", arguments.seed, 0)?;
        let rank = folder.setting("--lora-rank", arguments.lora_rank, 0)?;
        let format = folder.setting(
            "--quantize",
            arguments.quantize.map(|it| it.to_string()),
            String::new(),
        )?;
        let context = model.context_len();
        ensure!(
            seq_len <= context,
            "--seq-len is {seq_len}, but the model's context holds {context} tokens"
        );
        ensure!(
            format.is_empty() || rank > 0,
            "quantised weights cannot be trained; pass --lora-rank with --quantize"
        );
        let mixed = folder.setting(
            "--mixed-precision",
            arguments.mixed_precision.clone(),
            String::new(),
        )?;
        let dtype = dtype_named(&mixed);
        let scaler = (dtype == DType::F16).then(|| folder.scaler()).transpose()?;
        let old_gguf = if folder.version == 1 { version_1::gguf(&base)? } else { None };
        let files = old_gguf.as_ref().map_or(&base as &dyn Files, |it| it);
        let recipe = Recipe::of(arguments, rank, &mut folder)?;
        let (mut examples, held_out) =
            read_data(arguments, (files, &model), (seq_len, seed), &mut folder, world)?;
        let ending = ending(&examples, &base, &model);
        if recipe.packs {
            examples.pack(seq_len);
        }
        let validation = held_out.map(|it| Validation::new(it.all));
        let [last, every] = steps_of(
            arguments,
            examples.all.len() as f64 / batch_size as f64,
            validation.is_some(),
        );
        world.agree("their settings", &format!("--steps {last}\n--checkpoint-every {every}"))?;
        let health =
            Health::new(&examples, batch_size.div_ceil(world.size()), folder.saved(HEALTH)?);

        if !format.is_empty() {
            base = world.rank_zero_first(|| setup::quantised(base, Some(format.parse()?)))?;
            model = LanguageModel::load(&base, &device).wait()?;
        }
        let model = devices.place(model, |model, all| match rank {
            0 => model.split_for_training(all),
            _ => model.split(all, 0),
        })?;
        model.device().manual_seed(seed);
        let tuning = match &recipe.lora {
            None => Finetuning::full(&model).wait()?,
            Some(lora) => Finetuning::lora_with(&model, lora)?,
        };
        ensure!(
            !recipe.packs || tuning.can_pack(),
            "the model's recurrent layers would mix packed examples; leave out --pack"
        );
        let mut optimizer = Optimizer::new(tuning.parameters(), recipe.rule())?
            .with_schedule(recipe.schedule(last));
        folder.resume(&tuning, &mut optimizer)?;
        arguments.lr.map_or(Ok(()), |lr| optimizer.set_lr(0, lr))?;
        let options = ParallelOptions::default()
            .gradient_dtype(dtype_named(
                arguments.compress_gradients.as_deref().unwrap_or_default(),
            ))
            .shard_state(arguments.shard_optimizer);
        let optimizer = DataParallel::new(world, &tuning, optimizer, options)?;

        let done = optimizer.optimizer().steps() as usize;
        ensure!(
            done <= last,
            "the run has taken {done} steps already; pass more --steps or --epochs"
        );
        let files = old_gguf.as_ref().map_or(&base as &dyn Files, |it| it);
        let mut results = Results::new(
            &arguments.out,
            folder.hash(),
            &tuning,
            (base_name(&arguments.model), files),
        )?;
        ending.into_iter().try_for_each(|it| results.end_replies_at(it, files))?;
        let best = Best::new(
            &arguments.out,
            folder.hash(),
            arguments.resume && world.rank() == 0,
            validation.is_some(),
        );
        if world.rank() == 0 {
            match arguments.resume {
                true => results.take_over(done, folder.version == 1)?,
                false => results.check_folder_is_free()?,
            }
            room::check(&arguments.out, [done, last, every], &tuning, &results, &best)?;
        }
        let trained: usize = tuning.parameters().iter().map(|it| it.tensor().numel()).sum();
        let ranks =
            if world.size() > 1 { format!(" on {} ranks", world.size()) } else { String::new() };
        note(format!("training {trained} parameters{ranks}, from step {done} to {last}"));
        if batch_size < world.size() {
            note(format!(
                "--batch-size {batch_size} is that of all ranks together, so some get no example"
            ));
        }
        let (micro_batch, width) = (arguments.micro_batch.unwrap_or(batch_size), examples.width());
        let device = model.device().clone();
        let is_alone = world.size() == 1 && model.block_devices().iter().all(|it| *it == device);
        let per_call = if recipe.packs {
            micro_batch
        } else {
            examples_per_call(&model, &tuning, micro_batch)
        };
        let tuning = Rc::new(tuning);
        let backward = (is_alone && scaler.is_none())
            .then(|| compiled_backward(&tuning, dtype, micro_batch, recipe.max_grad_norm));
        let trainer = Trainer {
            world,
            tuning,
            backward,
            optimizer,
            device,
            micro_batch,
            per_call,
            width,
            dtype,
            scaler,
            max_grad_norm: recipe.max_grad_norm,
        };
        let examples = Box::new(examples.stream(seed, done * batch_size)?);
        Ok(Self {
            arguments,
            folder,
            results,
            trainer,
            health,
            best,
            examples,
            batch_size,
            validation,
            last_step: last,
            checkpoint_every: every,
        })
    }
}

/// PEFT takes no revision within the name of an adapter's base.
fn base_name(model: &str) -> &str {
    model.split_once('@').filter(|_| !Path::new(model).exists()).map_or(model, |it| it.0)
}

/// What must end the tuned model's replies, unless it ends the base's. It learns to end them as its
/// chat template does, and a base that was not made for chats would go on past that.
fn ending(examples: &Examples, base: &LocalModel, model: &LanguageModel) -> Option<Ending> {
    let tokenizer = examples.has_chats.then(|| Tokenizer::load(base).wait().ok())??;
    let (known, mark) = (model.end_tokens(), tokenizer.turn_end().unwrap_or_default());
    match tokenizer.turn_end_token() {
        Some(token) if known.contains(&token) => None,
        Some(token) if !examples.use_within_replies(token) => Some(Ending::Token(token)),
        None if !mark.trim().is_empty() => Some(Ending::Text(mark.trim_end().into())),
        _ => {
            note("the chat template has no mark of its own to end a turn, so replies may run on");
            None
        }
    }
}
