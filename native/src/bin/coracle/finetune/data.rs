//! From a file of text or chats to batches of tokens.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coracle::{
    Device, Tensor,
    data::{DataLoader, Dataset},
    models::{LanguageModel, Message, Tokenizer},
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{
    output::note,
    text::{Line, read_lines},
};

/// The target that counts for nothing.
const IGNORED: i32 = -100;

/// Tokens, each with whether it is to be predicted from those before it.
#[derive(Clone)]
pub struct Example(Vec<(u32, bool)>);

impl Example {
    pub fn targets(&self) -> usize {
        self.0.iter().skip(1).filter(|(_, is_target)| *is_target).count()
    }
}

pub struct Examples {
    all: Vec<Example>,
    /// The number of inputs in the longest. Every batch is padded to it, so all share one program.
    pub width: usize,
}

impl Dataset for Examples {
    type Batch = Example;

    fn len(&self) -> usize {
        self.all.len()
    }

    fn batch(&self, indices: &[usize]) -> coracle::Result<Example> {
        Ok(self.all[indices[0]].clone())
    }
}

fn is_jsonl(file: &Path, first: &Line) -> bool {
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    ["jsonl", "ndjson", "json"].iter().any(|it| extension == *it)
        || first
            .text
            .trim_start()
            .strip_prefix('{')
            .is_some_and(|it| it.trim_start().starts_with('"'))
}

/// Cuts a text so that each token but the first is a target once.
fn windows(tokens: &[u32], seq_len: usize) -> impl Iterator<Item = Example> {
    (1..tokens.len()).step_by(seq_len).map(move |first| {
        Example(
            tokens[first - 1..tokens.len().min(first + seq_len)]
                .iter()
                .map(|&it| (it, true))
                .collect(),
        )
    })
}

fn message(value: &Value) -> Result<Message> {
    let content = value["content"].as_str().context("its \"content\" must be a string")?;
    match value["role"].as_str() {
        Some("system") => Ok(Message::system(content)),
        Some("user") => Ok(Message::user(content)),
        Some("assistant") => Ok(Message::assistant(content)),
        _ => bail!("its \"role\" is {}, and must be system, user or assistant", value["role"]),
    }
}

fn parse(
    line: &str,
    tokenizer: &Tokenizer,
    end: Option<u32>,
    seq_len: usize,
) -> Result<Vec<Example>> {
    let record: Value = match serde_json::from_str(line) {
        Ok(record) => record,
        Err(error) => {
            // Its own count of lines starts afresh with each of ours.
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            bail!("this is not JSON ({cause}); each line must hold one whole object");
        }
    };
    if let (Some(text), None) = (record["text"].as_str(), record.get("messages")) {
        let tokens: Vec<_> = tokenizer.encode_long(text)?.into_iter().chain(end).collect();
        return Ok(windows(&tokens, seq_len).collect());
    }
    let listed = record["messages"]
        .as_array()
        .context("it needs a list \"messages\", or a string \"text\"")?;
    let messages =
        (1..).zip(listed).map(|(at, it)| message(it).with_context(|| format!("message {at}")));
    let messages = messages.collect::<Result<Vec<_>>>()?;
    ensure!(
        messages.iter().any(|it| it.role == "assistant"),
        "it has no assistant's message to learn from"
    );
    Ok(vec![Example(tokenizer.encode_chat_for_training(&messages)?)])
}

impl Examples {
    pub fn read(
        file: &Path,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        seq_len: usize,
    ) -> Result<Self> {
        let (lines, mut all) = (read_lines(file)?, Vec::new());
        if lines.first().is_some_and(|first| is_jsonl(file, first)) {
            for line in &lines {
                let examples =
                    parse(&line.text, tokenizer, model.end_tokens().first().copied(), seq_len);
                all.extend(examples.with_context(|| line.place(file))?);
            }
        } else {
            let text: String = lines.iter().flat_map(|line| [&line.text, "\n"]).collect();
            all.extend(windows(&tokenizer.encode_long(&text)?, seq_len));
        }

        let (count, cut) = (all.len(), all.iter().filter(|it| it.0.len() > seq_len + 1).count());
        all.iter_mut().for_each(|example| example.0.truncate(seq_len + 1));
        all.retain(|example| example.targets() > 0);
        let Some(width) = all.iter().map(|example| example.0.len() - 1).max() else {
            let remedy = if cut > 0 {
                "no reply starts within --seq-len; raise that"
            } else {
                "it is too short"
            };
            bail!("{} has nothing to train on: {remedy}", file.display());
        };
        if cut > 0 {
            let dropped = count - all.len();
            note(format!(
                "{cut} of {count} chats are cut to --seq-len {seq_len}; {dropped} lose their replies, and are left out"
            ));
        }
        Ok(Self { all, width })
    }

    /// Tells apart the data of two runs.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for &(token, is_target) in self.all.iter().flat_map(|example| &example.0) {
            hash.update((token << 1 | u32::from(is_target)).to_le_bytes());
        }
        format!("{:x}", hash.finalize())
    }

    /// Epoch after epoch, each in an order of its own, less the first `skipped` examples.
    pub fn stream(
        self,
        seed: u64,
        skipped: usize,
    ) -> Result<impl Iterator<Item = coracle::Result<Example>>> {
        let (len, loader) = (self.len(), DataLoader::new(self, 1)?.shuffle(seed).prefetch(0));
        let epoch = move |epoch: usize| {
            loader.epoch_from(epoch as u64, skipped.saturating_sub(epoch * len))
        };
        Ok((skipped / len..).flat_map(epoch))
    }
}

/// The inputs and the targets, as [examples, width].
pub fn tensors(examples: &[Example], width: usize, device: &Device) -> Result<[Tensor; 2]> {
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    for (row, Example(tokens)) in examples.iter().enumerate() {
        for pair in tokens.windows(2) {
            inputs.push(pair[0].0.cast_signed());
            targets.push(if pair[1].1 { pair[1].0.cast_signed() } else { IGNORED });
        }
        inputs.resize((row + 1) * width, 0);
        targets.resize((row + 1) * width, IGNORED);
    }
    let shape = [examples.len(), width];
    Ok([Tensor::from_vec(inputs, shape, device)?, Tensor::from_vec(targets, shape, device)?])
}
