//! From a file of text or chats to batches of tokens.

mod records;
mod source;
mod table;
pub mod version_1;

use anyhow::{Result, bail};
use coracle::{
    Device, Tensor,
    data::{DataLoader, Dataset},
    models::{LanguageModel, Tokenizer},
};
use sha2::{Digest, Sha256};

pub use self::source::Source;
use crate::cli::output::note;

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
    pub has_chats: bool,
    /// How many chats are longer than `--seq-len`, and how many lose their replies by that.
    cut: (usize, usize),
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

impl Examples {
    fn new(mut all: Vec<Example>, has_chats: bool, seq_len: usize) -> Self {
        let (count, cut) = (all.len(), all.iter().filter(|it| it.0.len() > seq_len + 1).count());
        all.iter_mut().for_each(|example| example.0.truncate(seq_len + 1));
        all.retain(|example| example.targets() > 0);
        let width = all.iter().map(|example| example.0.len() - 1).max().unwrap_or(0);
        Self { cut: (cut, count - all.len()), all, width, has_chats }
    }

    pub fn read(
        source: &Source,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        seq_len: usize,
    ) -> Result<Self> {
        let (all, has_chats) = if source.is_json() {
            let end = model.end_tokens().first().copied().or(tokenizer.end_token());
            records::read(source, tokenizer, end, seq_len)?
        } else {
            source.refuse_table()?;
            (windows(&tokenizer.encode_long(&source.text)?, seq_len).collect(), false)
        };
        Ok(Self::new(all, has_chats, seq_len))
    }

    /// Fails if nothing is left to train on, and says what was cut.
    pub fn report(&self, source: &Source, seq_len: usize) -> Result<()> {
        let (cut, dropped) = self.cut;
        if self.all.is_empty() {
            let remedy = match cut {
                0 => "it is too short",
                _ => "no reply starts within --seq-len; raise that",
            };
            bail!("{} has nothing to train on: {remedy}", source.name);
        }
        if cut > 0 {
            let count = self.all.len() + dropped;
            note(format!(
                "{cut} of {count} chats are cut to --seq-len {seq_len}; {dropped} lose their replies, and are left out"
            ));
        }
        Ok(())
    }

    /// Whether replies hold a token more often than they could end with it.
    pub fn use_within_replies(&self, token: u32) -> bool {
        let runs = self.all.iter().flat_map(|it| it.0.split(|it| !it.1));
        let counts =
            runs.filter(|it| !it.is_empty()).map(|it| it.iter().filter(|it| it.0 == token));
        let (replies, uses) = counts.fold((0, 0), |sum, it| (sum.0 + 1, sum.1 + it.count()));
        uses > replies
    }

    /// Some from all over the data, with about so many targets if `most` examples have that many.
    pub fn sample(&self, targets: usize, most: usize) -> Vec<Example> {
        let mean = self.all.iter().map(Example::targets).sum::<usize>().div_ceil(self.all.len());
        let count = targets.div_ceil(mean).min(most).min(self.all.len());
        (0..count).map(|at| self.all[at * self.all.len() / count].clone()).collect()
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
