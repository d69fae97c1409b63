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
    models::{Finetuning, LanguageModel, Tokenizer, Version1Tokenizer},
    nn::Module,
    optim::{AdamW, Optimizer},
};

use super::{
    HEALTH, Run,
    best::Best,
    data::{Examples, Source, version_1},
    folder::{self, CHECKPOINT, RunFolder},
    health::Health,
    results::{Ending, Results},
    room,
    trainer::{Trainer, compiled_backward, examples_per_call},
};
use crate::cli::{arguments::Finetune, devices::Devices, input, output::note, setup};

const DATA: &str = "data with the hash";
/// The note of the time that the chat template shows throughout the run.
const TIME: &str = "template time";

fn dtype_named(name: &str) -> DType {
    [DType::F16, DType::BF16].into_iter().find(|it| it.name() == name).unwrap_or(DType::F32)
}

impl<'a> Run<'a> {
    pub fn prepare(
        arguments: &'a Finetune,
        world: &'a World,
        devices: &mut Devices<'_>,
    ) -> Result<Self> {
        let (device, last) = (devices.first().clone(), arguments.steps);
        let Finetune { checkpoint_every: every, lr, out, .. } = arguments;
        let (lr, out) = (lr.map_or("unset".into(), |it| it.to_string()), out.display());
        let flags = format!("--steps {last}\n--checkpoint-every {every}\n--lr {lr}\n--out {out}");
        world.agree("their settings", &flags)?;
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
        let seq_len =
            folder.setting("--seq-len", arguments.seq_len, model.context_len().min(256))?;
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
        let examples = read_data(arguments, files, &model, seq_len, &mut folder, world)?;
        let ending = ending(&examples, &base, &model);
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
        let (tuning, usual_lr) = match rank {
            0 => (Finetuning::full(&model).wait()?, 5e-5),
            _ => (Finetuning::lora(&model, rank)?, 2e-4),
        };
        let mut optimizer = Optimizer::new(tuning.parameters(), AdamW::new(usual_lr))?;
        folder.resume(&tuning, &mut optimizer)?;
        arguments.lr.map_or(Ok(()), |lr| optimizer.set_lr(0, lr))?;
        let options = ParallelOptions::default()
            .gradient_dtype(dtype_named(
                arguments.compress_gradients.as_deref().unwrap_or_default(),
            ))
            .shard_state(arguments.shard_optimizer);
        let optimizer = DataParallel::new(world, &tuning, optimizer, options)?;

        let done = optimizer.optimizer().steps() as usize;
        ensure!(done <= last, "the run has taken {done} steps already; pass more --steps");
        let files = old_gguf.as_ref().map_or(&base as &dyn Files, |it| it);
        let mut results =
            Results::new(&arguments.out, folder.hash(), &tuning, (&arguments.model, files))?;
        ending.into_iter().try_for_each(|it| results.end_replies_at(it, files))?;
        let best = Best::new(&arguments.out, folder.hash(), arguments.resume && world.rank() == 0);
        if world.rank() == 0 {
            match arguments.resume {
                true => results.take_over(done, folder.version == 1)?,
                false => results.check_folder_is_free()?,
            }
            room::check(arguments, done, &tuning, &results, &best)?;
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
        let (micro_batch, width) = (arguments.micro_batch.unwrap_or(batch_size), examples.width);
        let device = model.device().clone();
        let is_alone = world.size() == 1 && model.block_devices().iter().all(|it| *it == device);
        let per_call = examples_per_call(&model, &tuning, micro_batch);
        let tuning = Rc::new(tuning);
        let backward =
            (is_alone && scaler.is_none()).then(|| compiled_backward(&tuning, dtype, micro_batch));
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
        };
        let examples = Box::new(examples.stream(seed, done * batch_size)?);
        Ok(Self { arguments, folder, results, trainer, health, best, examples, batch_size })
    }
}

fn read_data(
    arguments: &Finetune,
    base: &dyn Files,
    model: &LanguageModel,
    seq_len: usize,
    folder: &mut RunFolder<'_>,
    world: &World,
) -> Result<Examples> {
    // mpirun gives its first rank a pipe, whether or not it has anything for it.
    if world.size() == 1 {
        let uses = input::is_named_by(&arguments.data).into();
        input::account_for(uses, "pass --data - to train on it")?;
    }
    let (source, saved_time) = (Source::read(&arguments.data)?, folder.saved::<i64>(TIME)?);
    ensure!(
        !source.text.is_empty() || world.rank() == 0,
        "{} is empty on this rank; mpirun gives standard input to the first alone, so name a file",
        source.name
    );
    let (examples, time) = if folder.version == 1 {
        let tokenizer = Version1Tokenizer::load(base).wait()?;
        let (path, hash) = (arguments.out.join(CHECKPOINT), folder.saved::<String>(DATA)?);
        let run = (path.as_path(), hash.as_deref().unwrap_or_default(), saved_time);
        version_1::read_as_it_was(&source, &tokenizer, seq_len, run)?
    } else {
        let tokenizer = Tokenizer::load(base).wait()?;
        let own_time = saved_time.or(tokenizer.template_time());
        let of_first_rank = world.mean(own_time.unwrap_or(0) as f64, (world.rank() == 0).into());
        let time = own_time.map(|_| of_first_rank as i64);
        let tokenizer = time.into_iter().fold(tokenizer, Tokenizer::with_template_time);
        (Examples::read(&source, model, &tokenizer, seq_len)?, time)
    };
    examples.report(&source, seq_len)?;
    folder.setting(DATA, Some(examples.fingerprint()), String::new())?;
    time.filter(|_| examples.has_chats).into_iter().for_each(|time| folder.keep(TIME, time));
    Ok(examples)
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
