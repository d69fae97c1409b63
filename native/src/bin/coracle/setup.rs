//! From arguments to a loaded model.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Mutex,
};

use anyhow::{Context, Result};
use coracle::{
    BlockFormat,
    models::{Conversation, LanguageModel, Message, Sampling, Tokenizer},
};
use coracle_native::{CacheFolder, Folder, Hub, LocalModel, Wait};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{arguments::Generation, devices::Devices, output::note};

/// `CORACLE_LOG` takes filters such as `coracle::placement=debug`.
pub fn logging() -> Result<()> {
    let filter = std::env::var("CORACLE_LOG").ok().filter(|it| !it.is_empty());
    let filter: Targets = filter.as_deref().unwrap_or("warn").parse().context("CORACLE_LOG")?;
    let format = tracing_subscriber::fmt::layer().without_time().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(format.with_filter(filter)).init();
    Ok(())
}

pub fn hub() -> Hub {
    let shown: Mutex<Option<ProgressBar>> = Mutex::default();
    Hub::from_env().on_progress(move |progress| {
        let Ok(mut shown) = shown.lock() else { return };
        shown.take_if(|bar| bar.message() != progress.file);
        let bar = shown.get_or_insert_with(|| {
            let template = "{msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            let bar = ProgressBar::new(progress.total).with_style(style.progress_chars("=> "));
            note(format!("downloading {} ({})", progress.file, HumanBytes(progress.total)));
            bar.with_message(progress.file.to_owned()).with_position(progress.done)
        });
        bar.set_position(progress.done);
        if progress.done == progress.total {
            bar.finish_and_clear();
        }
    })
}

pub fn quantised(model: LocalModel, format: Option<BlockFormat>) -> Result<LocalModel> {
    let Some(format) = format else { return Ok(model) };
    let cache = CacheFolder::from_env()
        .context("there is no home folder for the cache; set CORACLE_CACHE")?;
    Ok(model.quantize(format, &cache, |path| {
        note(format!("quantising to {format}, once, into {}", path.display()))
    })?)
}

/// What `generate` and `chat` work with.
pub struct Loaded {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub conversation: Conversation,
}

/// `batch` is the number of replies that are made together.
pub fn load(arguments: &Generation, devices: &mut Devices<'_>, batch: usize) -> Result<Loaded> {
    let seed = arguments.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
    let sampling = Sampling::with_temperature(arguments.temperature, seed)?
        .top_k(arguments.top_k.unwrap_or(0))
        .top_p(arguments.top_p.unwrap_or(1.0))?;
    if arguments.temperature == 0.0 && (arguments.top_k.is_some() || arguments.top_p.is_some()) {
        note("--top-k and --top-p have no effect without --temperature");
    }

    let folder = quantised(hub().open(&arguments.model)?, arguments.quantize)?;
    let mut model = LanguageModel::load(&folder, devices.first()).wait()?;
    if let Some(adapter) = &arguments.adapter {
        model = model.with_adapter(&Folder::new(adapter)).wait()?;
    }
    let mut tokenizer = Tokenizer::load(&folder).wait()?;
    if arguments.raw {
        tokenizer = tokenizer.without_chat_template();
    } else if !tokenizer.has_chat_template() {
        note(format!(
            "{} has no chat template, so it continues your text as it is",
            arguments.model
        ));
    }
    let mut conversation = Conversation::default();
    arguments.system.iter().for_each(|text| conversation.push(Message::system(text)));
    let model = model.limit_context(arguments.context.unwrap_or(usize::MAX));
    // A longer text is still answered, with some paging.
    let tokens =
        arguments.max_tokens.saturating_add(256).min(model.context_len()).saturating_mul(batch);
    devices.consider_cpu(&model, tokens, batch)?;
    let model = devices.place(model, |model, all| model.split(all, tokens))?;
    Ok(Loaded { model, tokenizer, sampling, conversation })
}
