//! From arguments to an open device and a loaded model.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, anyhow};
use coracle::{
    BlockFormat, Device, DeviceKind, ErrorKind,
    models::{Conversation, LanguageModel, Message, Sampling, Tokenizer},
};
use coracle_native::{
    CacheFolder, Folder, Hub, LocalModel, SpillFile, Wait, native_options, write_atomically,
};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    arguments::{Generation, Placement},
    output::note,
};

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

/// Opens the device for a command, and adds to an error the flag that would mend it.
pub fn on_device(placement: &Placement, command: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    let device = open(placement)?;
    let save_profile = || match (&placement.profile, device.finish_profile().wait()) {
        (Some(path), Some(trace)) => write_atomically(path, trace.as_bytes()),
        _ => Ok(()),
    };
    if placement.profile.is_some() {
        // A path that cannot be written should fail before the work, and not after it.
        device.start_profile().wait();
        save_profile()?;
        device.start_profile().wait();
    }
    let outcome = command(&device).and(save_profile().map_err(Into::into));
    let flag = if device.info().kind == DeviceKind::Cpu { "--host-memory" } else { "--gpu-memory" };
    outcome.map_err(|error| match error.downcast_ref().map(coracle::Error::kind) {
        Some(ErrorKind::Budget { sufficient, .. }) => anyhow!("{error}: pass {flag} {sufficient}"),
        Some(ErrorKind::OutOfMemory(_)) => anyhow!("{error} (see {flag})"),
        _ => error,
    })
}

fn open(placement: &Placement) -> Result<Device> {
    let mut options = native_options(placement.device).gpu_memory(placement.gpu_memory);
    if let Some(budget) = placement.host_memory {
        options = options.host_memory(budget);
    }
    if let Some(folder) = &placement.spill_dir {
        options = options.spill(Arc::new(SpillFile::in_folder(folder)?));
    }
    if placement.no_autotune {
        options = options.autotune(false);
    }
    let device = Device::open(options).wait()?;
    device.set_matmul_precision(placement.precision);
    let budget = match (placement.gpu_memory, device.info().kind) {
        (None, _) => String::new(),
        (Some(_), DeviceKind::Cpu) => "; --gpu-memory has no effect there".into(),
        (Some(budget), _) => format!(", within {budget}"),
    };
    note(format!("running on {}{budget}", device.info()));
    Ok(device)
}

/// What `generate` and `chat` work with.
pub struct Loaded {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub conversation: Conversation,
}

pub fn load(arguments: &Generation, device: &Device) -> Result<Loaded> {
    let seed = arguments.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
    let sampling = Sampling::with_temperature(arguments.temperature, seed)?
        .top_k(arguments.top_k.unwrap_or(0))
        .top_p(arguments.top_p.unwrap_or(1.0))?;
    if arguments.temperature == 0.0 && (arguments.top_k.is_some() || arguments.top_p.is_some()) {
        note("--top-k and --top-p have no effect without --temperature");
    }

    let folder = quantised(hub().open(&arguments.model)?, arguments.quantize)?;
    let mut model = LanguageModel::load(&folder, device).wait()?;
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
    Ok(Loaded { model, tokenizer, sampling, conversation })
}
