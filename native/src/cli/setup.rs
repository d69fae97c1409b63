//! From arguments to a loaded model.

use std::{path::Path, sync::Mutex};

use crate::{CacheFolder, Folder, Hub, LocalModel, Progress, Wait};
use anyhow::{Context, Result, ensure};
use coracle::{
    BlockFormat, DType, Device, DeviceKind,
    models::{Conversation, Generator, LanguageModel, Message, Sampling, Speculation, Tokenizer},
};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::cli::{
    arguments::Generation, decoding::Decoding, devices::Devices, input, output::note, overflow,
    rates,
};

/// The most tokens in a reply, where neither the user nor the model's files say.
pub const USUAL_MAX_TOKENS: usize = 256;

/// Sends warnings to stderr, or what `CORACLE_LOG` asks for, with filters such as `coracle::placement=debug`.
/// A process that has a logger keeps it.
pub fn start_logging() -> Result<()> {
    let filter = std::env::var("CORACLE_LOG").ok().filter(|it| !it.is_empty());
    let filter: Targets = filter.as_deref().unwrap_or("warn").parse().context("CORACLE_LOG")?;
    let format = tracing_subscriber::fmt::layer().without_time().with_writer(std::io::stderr);
    let _ = tracing_subscriber::registry().with(format.with_filter(filter)).try_init();
    Ok(())
}

pub fn hub() -> Hub {
    Hub::from_env().on_progress(progress_bar())
}

/// Shows a download on stderr, if it is given to [`Hub::on_progress`].
pub fn progress_bar() -> impl Fn(Progress<'_>) + Send + Sync {
    let shown: Mutex<Option<ProgressBar>> = Mutex::default();
    move |progress| {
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
    }
}

pub fn quantised(model: LocalModel, format: Option<BlockFormat>) -> Result<LocalModel> {
    let Some(format) = format else { return Ok(model) };
    let cache = CacheFolder::from_env()
        .context("there is no home folder for the cache; set CORACLE_CACHE")?;
    Ok(model.quantize(format, &cache, |path| {
        note(format!("quantising to {format}, once, into {}", path.display()))
    })?)
}

/// From the value of a flag.
pub fn dtype_named(name: &str) -> DType {
    [DType::F16, DType::BF16].into_iter().find(|it| it.name() == name).unwrap_or(DType::F32)
}

/// What `generate`, `chat` and `serve` work with.
pub struct Loaded {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub conversation: Conversation,
    pub aids: Aids,
}

/// What makes a lone reply faster.
pub struct Aids {
    speculates: bool,
    draft: Option<LanguageModel>,
    /// For steps of at most so many tokens.
    split: Option<(LanguageModel, usize)>,
}

impl Aids {
    pub fn generator(&self, model: &LanguageModel, sampling: Sampling) -> Result<Generator> {
        let mut generator = Generator::new(model.clone(), sampling);
        generator.set_speculation(
            self.draft
                .clone()
                .map(Speculation::draft)
                .or_else(|| self.speculates.then(Speculation::repeats)),
        );
        if let Some((split, tokens)) = &self.split {
            generator.decode_with(split.clone(), *tokens)?;
        }
        Ok(generator)
    }
}

/// The most tokens in the reply to a prompt of this length. `given` is --max-tokens.
pub fn max_tokens(given: Option<usize>, model: &LanguageModel, prompt_len: usize) -> usize {
    given.or_else(|| model.max_reply_len(prompt_len)).unwrap_or(USUAL_MAX_TOKENS)
}

fn sampling(flags: &Decoding) -> Result<Sampling> {
    if flags.temperature == 0.0 && (flags.top_k.is_some() || flags.top_p.is_some()) {
        note("--top-k and --top-p have no effect without --temperature");
    }
    if flags.temperature == 0.0 && flags.min_p.is_some() {
        note("--min-p has no effect without --temperature");
    }
    Ok(flags.sampling()?)
}

/// A conversation that starts with --system. Some templates leave such a message out.
pub fn opening(system: Option<String>, tokenizer: &Tokenizer) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    if let Some(text) = system {
        let prompt =
            |text: &str| tokenizer.encode_chat(&[Message::system(text), Message::user("?")]);
        ensure!(
            prompt(&text)? != prompt(&format!("{text} a"))?,
            "the model's chat template has no place for --system; put that text in the prompt"
        );
        conversation.push(Message::system(text));
    }
    Ok(conversation)
}

fn load_draft(name: &str, tokenizer: &Tokenizer, device: &Device) -> Result<LanguageModel> {
    const SAMPLE: &str = "The 12345 naïve coracles,\n\tfn main() { 東京 } aren't seaworthy!";
    let files = hub().open(name)?;
    let (model, own) =
        (LanguageModel::load(&files, device).wait()?, Tokenizer::load(&files).wait()?);
    ensure!(
        own.encode(SAMPLE)? == tokenizer.encode(SAMPLE)?,
        "{name} has another tokenizer than the model, so its guesses would be wrong; choose a draft of the same family, or pass --speculate"
    );
    // A paged model would push it out on every pass.
    let bytes: u64 = model.weights().values().map(rates::bytes).sum();
    if device.info().kind != DeviceKind::Cpu
        && device.stats().budget.is_some_and(|it| bytes <= it / 2)
    {
        model.weights().values().try_for_each(|it| it.pin().wait())?;
    }
    Ok(model)
}

/// A model with its tokenizer, perhaps quantised or with an adapter.
pub fn open_model(
    name: &str,
    (format, adapter): (Option<BlockFormat>, Option<&Path>),
    device: &Device,
) -> Result<(LanguageModel, Tokenizer)> {
    let original = hub().open(name)?;
    // A path such as "." says nothing about which model it is.
    let name = match original.path().file_name() {
        Some(_) => original.path().into(),
        None => original.path().canonicalize()?,
    };
    let folder = quantised(original, format)?;
    let model = LanguageModel::load(&folder, device).wait()?;
    Ok(match adapter.map(Folder::new) {
        Some(adapter) => (
            model.known_as(&name.to_string_lossy()).with_adapter(&adapter).wait()?,
            Tokenizer::load_with_adapter(&folder, &adapter).wait()?,
        ),
        None => (model, Tokenizer::load(&folder).wait()?),
    })
}

/// `batch` is the number of replies that are made together.
pub fn load(arguments: &Generation, devices: &mut Devices<'_>, batch: usize) -> Result<Loaded> {
    let sampling = sampling(&arguments.decoding)?;
    let system = arguments.system.as_deref().map(input::text_of).transpose()?;
    let changes = (arguments.quantize, arguments.adapter.as_deref());
    let (model, mut tokenizer) = open_model(&arguments.model, changes, devices.first())?;
    if arguments.raw {
        tokenizer = tokenizer.without_chat_template();
    } else if !tokenizer.has_chat_template() {
        note(format!(
            "{} has no chat template, so it continues your text as it is",
            arguments.model
        ));
    }
    let conversation = opening(system, &tokenizer)?;
    let model = model.limit_context(arguments.context.unwrap_or(usize::MAX));
    // A longer text is still answered, with some paging.
    let reply_len = arguments.decoding.max_tokens.unwrap_or(USUAL_MAX_TOKENS);
    let tokens = reply_len.saturating_add(256).min(model.context_len()).saturating_mul(batch);
    let draft = arguments
        .draft
        .as_ref()
        .map(|it| load_draft(it, &tokenizer, devices.first()))
        .transpose()?;
    let mut aids = Aids { speculates: arguments.speculate || draft.is_some(), draft, split: None };
    let mut model = devices.place(model, |model, all| model.split(all, tokens))?;
    match devices.helper_for(&model)? {
        Some(cpu) if model.expert_bytes().is_some() => {
            if let Some(most) = overflow::tokens_for_missed_experts(&cpu, &model)? {
                model = model.with_expert_helper(&cpu, most);
                devices.add_expert_helper(cpu);
            }
        }
        Some(cpu) if batch == 1 => {
            aids.split = overflow::split_if_faster(&cpu, &model, tokens, aids.speculates)?;
            aids.split.iter().for_each(|(split, _)| devices.add_helper(cpu.clone(), split));
        }
        _ => {}
    }
    if aids.speculates && batch > 1 {
        note(
            "a batch guesses only while one of its replies is left; --batch-size 1 has every reply guess",
        );
    }
    Ok(Loaded { model, tokenizer, sampling, conversation, aids })
}
