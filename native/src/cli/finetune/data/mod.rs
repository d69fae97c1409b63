//! From a file of text or chats to batches of tokens.

mod json;
mod layout;
mod packing;
mod records;
mod rows;
mod source;
mod table;
pub mod version_1;

use anyhow::{Result, bail, ensure};
use coracle::{
    Device, Tensor,
    data::{DataLoader, Dataset},
    models::{LanguageModel, Tokenizer},
};
use sha2::{Digest, Sha256};

pub use self::{
    layout::{Layouts, PARTS},
    source::Source,
};
use crate::cli::output::note;

/// The target that counts for nothing.
const IGNORED: i32 = -100;

/// One row of a batch.
#[derive(Clone)]
pub struct Example {
    /// Each with whether it is to be predicted from those before it.
    pub tokens: Vec<(u32, bool)>,
    /// Where each sequence begins, if it is packed.
    starts: Vec<usize>,
}

impl Example {
    fn new(tokens: Vec<(u32, bool)>) -> Self {
        Self { tokens, starts: Vec::new() }
    }

    pub fn targets(&self) -> usize {
        self.tokens.iter().skip(1).filter(|(_, is_target)| *is_target).count()
    }

    fn hash_into(&self, hash: &mut Sha256) {
        for &(token, is_target) in &self.tokens {
            hash.update((token << 1 | u32::from(is_target)).to_le_bytes());
        }
    }
}

pub struct Examples {
    pub all: Vec<Example>,
    pub has_chats: bool,
    /// How many were longer than `--seq-len`.
    pub cut: usize,
    /// How many are left out, since they have nothing to learn, and how many of those for being cut.
    pub empty: usize,
    cut_to_nothing: usize,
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
        Example::new(
            tokens[first - 1..tokens.len().min(first + seq_len)]
                .iter()
                .map(|&it| (it, true))
                .collect(),
        )
    })
}

/// Turns files into examples for one model.
pub struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    /// It follows each text.
    end: Option<u32>,
    layouts: Layouts<'a>,
    seq_len: usize,
}

impl<'a> Reader<'a> {
    pub fn new(
        model: &LanguageModel,
        tokenizer: &'a Tokenizer,
        layouts: Layouts<'a>,
        seq_len: usize,
    ) -> Self {
        let end = model.end_tokens().first().copied().or(tokenizer.end_token());
        // `generate` gives such a model its prompt as it is, too.
        let layouts =
            Layouts { is_raw: layouts.is_raw || !tokenizer.has_chat_template(), ..layouts };
        Self { tokenizer, end, layouts, seq_len }
    }

    pub fn read(&self, source: &Source) -> Result<Examples> {
        let (all, has_chats) = match source.has_records(&self.layouts) {
            true => self.read_records(source)?,
            false => {
                (windows(&self.tokenizer.encode_long(&source.text)?, self.seq_len).collect(), false)
            }
        };
        Ok(Examples::new(all, has_chats, self.seq_len))
    }
}

impl Examples {
    fn new(mut all: Vec<Example>, has_chats: bool, seq_len: usize) -> Self {
        let (count, cut) =
            (all.len(), all.iter().filter(|it| it.tokens.len() > seq_len + 1).count());
        let useful = all.iter().filter(|it| it.targets() > 0).count();
        all.iter_mut().for_each(|example| example.tokens.truncate(seq_len + 1));
        all.retain(|example| example.targets() > 0);
        Self { cut, empty: count - all.len(), cut_to_nothing: useful - all.len(), all, has_chats }
    }

    /// The number of inputs in the longest. Every batch is padded to it, so all share one program.
    pub fn width(&self) -> usize {
        self.all.iter().map(|example| example.tokens.len() - 1).max().unwrap_or(0)
    }

    /// Fails if nothing is left to train on, and says what was cut or left out.
    pub fn report(&self, source: &Source, seq_len: usize) -> Result<()> {
        let (Self { cut, empty, cut_to_nothing, .. }, name) = (self, &source.name);
        if self.all.is_empty() {
            let cause = match (cut_to_nothing, empty) {
                (0, 0) => "it is too short",
                (0, _) => "its records have no assistant's message, completion or text",
                _ => "no reply starts within --seq-len; raise that",
            };
            bail!("{name} has nothing to train on: {cause}");
        }
        let count = self.all.len() + empty;
        if *cut > 0 {
            note(format!(
                "{name}: {cut} of {count} examples are cut to --seq-len {seq_len}; {cut_to_nothing} lose their replies, and are left out"
            ));
        }
        if empty > cut_to_nothing {
            note(format!(
                "{name}: {} of {count} examples have nothing to learn, and are left out",
                empty - cut_to_nothing
            ));
        }
        Ok(())
    }

    /// Takes out a share of them, by their hashes, so that copies of an example stay together.
    pub fn set_aside(&mut self, share: f64, seed: u64) -> Result<Self> {
        let key = |example: &Example| {
            let mut hash = Sha256::new_with_prefix(seed.to_le_bytes());
            example.hash_into(&mut hash);
            hash.finalize()
        };
        let mut keys: Vec<_> = self.all.iter().map(key).collect();
        keys.sort_unstable();
        let last = keys[((share * keys.len() as f64).round() as usize).max(1) - 1];
        let all = self.all.extract_if(.., |it| key(it) <= last).collect();
        ensure!(!self.all.is_empty(), "--validation-share {share} leaves no example to train on");
        Ok(Self { all, ..*self })
    }

    pub fn pack(&mut self, seq_len: usize) {
        let count = self.all.len();
        self.all = packing::pack(std::mem::take(&mut self.all), seq_len + 1);
        note(format!("{count} examples are packed into {} rows", self.all.len()));
    }

    /// Whether replies hold a token more often than they could end with it.
    pub fn use_within_replies(&self, token: u32) -> bool {
        let runs = self.all.iter().flat_map(|it| it.tokens.split(|it| !it.1));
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
        self.all.iter().for_each(|example| example.hash_into(&mut hash));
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

/// The inputs and the targets, as [examples, width]. If they are packed, each input's place in its sequence follows.
pub fn tensors(examples: &[Example], width: usize, device: &Device) -> Result<Vec<Tensor>> {
    let (mut inputs, mut targets, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (row, Example { tokens, starts }) in examples.iter().enumerate() {
        for (at, pair) in tokens.windows(2).enumerate() {
            inputs.push(pair[0].0.cast_signed());
            targets.push(if pair[1].1 { pair[1].0.cast_signed() } else { IGNORED });
            places.push(if starts.contains(&at) {
                0
            } else {
                places.last().map_or(0, |it| it + 1)
            });
        }
        inputs.resize((row + 1) * width, 0);
        targets.resize((row + 1) * width, IGNORED);
        places.resize((row + 1) * width, 0);
    }
    let is_packed = examples.iter().any(|it| !it.starts.is_empty());
    let all = [inputs, targets].into_iter().chain(is_packed.then_some(places));
    Ok(all
        .map(|it| Tensor::from_vec(it, [examples.len(), width], device))
        .collect::<Result<_, _>>()?)
}
