//! Runs the tokens that the sequences of a batch lack, in one pool.

use super::{
    LanguageModel, Pass,
    cache::{CHUNK, Lane},
    pool::{Lease, Memory, PAGE, Pages},
};
use crate::{Result, Tensor, eval};

/// The prompt and the reply so far of one generator.
pub(super) struct Sequence<'a> {
    pub tokens: &'a [u32],
    pub prompt_len: usize,
    /// The length at which its reply stops.
    pub stop_at: usize,
}

/// The logits after each sequence's last token, as [sequences, vocabulary], and where their keys and values now are.
pub(super) async fn catch_up(
    model: &LanguageModel,
    sequences: &[Sequence<'_>],
    mut memories: Vec<Option<Memory>>,
) -> Result<(Tensor, Lease, Vec<Pages>)> {
    for (memory, sequence) in memories.iter_mut().zip(sequences) {
        memory.iter_mut().try_for_each(|it| it.rewind(usize::MAX, sequence.tokens.len()))?;
    }
    let (mut lease, mut all) = Lease::of(memories, model).await?;
    // Only now is it known what each has, since its pool may have been lost.
    for (sequence, pages) in sequences.iter().zip(&mut all) {
        pages.rewind(usize::MAX, sequence.tokens.len());
        if model.has_invocation() && pages.len() < sequence.prompt_len {
            let mut cache = pages.copied_from(&lease.stored, model).await?;
            cache.rewind(sequence.tokens.len())?;
            model.run_up_to_invocation(sequence.prompt(), &mut cache).await?;
            *pages = lease.take_in(cache).await?;
        }
    }
    for (at, sequence) in sequences.iter().enumerate() {
        if sequence.tokens.len() > all[at].len() + 1 {
            share_prefix(model, sequences, &mut lease, &mut all, at)?;
        }
        lease.extend(&mut all[at], sequence.tokens.len());
    }
    // Each reply gets room for another page, or for another eighth if it is long.
    let spare = |it: &Sequence<'_>| {
        let len = it.tokens.len();
        (len + PAGE.max(len / 8)).min(it.stop_at).div_ceil(PAGE) - len.div_ceil(PAGE)
    };
    lease.grow(Lane::Whole, sequences.iter().map(spare).sum()).await?;

    let is_decoding = |(it, pages): (&Sequence<'_>, &Pages)| {
        it.tokens.len() == pages.len() + 1 && it.tokens.len() > it.prompt_len
    };
    let logits = if model.replays(&lease.stored) && sequences.iter().zip(&all).all(is_decoding) {
        let ids = sequences.iter().map(|it| it.tokens[it.tokens.len() - 1].cast_signed()).collect();
        let tokens = Tensor::from_vec(ids, [1, all.len()], model.device())?;
        let visit = lease.visit(all.iter_mut().map(|it| (it, 1)).collect(), model.device()).await?;
        model.architecture.decode_pages(tokens, &mut lease.stored, visit).await?
    } else {
        let logits = model
            .architecture
            .logits(&last_states(model, sequences, &mut lease, &mut all).await?)?;
        lease.stored.eval_states_with(&logits).await?;
        logits
    };
    Ok((logits, lease, all))
}

impl Sequence<'_> {
    fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }
}

/// Gives one sequence the pages of the others that start like it. Those before it run first, so all their pages count.
fn share_prefix(
    model: &LanguageModel,
    sequences: &[Sequence<'_>],
    lease: &mut Lease,
    all: &mut [Pages],
    at: usize,
) -> Result<()> {
    let own = &sequences[at];
    for (other_at, other) in sequences.iter().enumerate() {
        let Ok([pages, others]) = all.get_disjoint_mut([at, other_at]) else { continue };
        let known = if other_at < at { other.tokens } else { &other.tokens[..others.len()] };
        // The last token always runs, for its logits.
        let alike = known
            .iter()
            .zip(&own.tokens[..own.tokens.len() - 1])
            .take_while(|(a, b)| a == b)
            .count();
        lease.share(pages, others, alike.min(model.adapted_alike(other.prompt(), own.prompt())?));
    }
    Ok(())
}

/// Runs the new tokens in their order, a chunk at a time, and gives the last hidden state of each sequence.
async fn last_states(
    model: &LanguageModel,
    sequences: &[Sequence<'_>],
    lease: &mut Lease,
    all: &mut [Pages],
) -> Result<Tensor> {
    let (chunk, device) = (model.prompt_chunk_len().max(CHUNK * all.len()), model.device());
    let (mut states, mut done) = (Vec::new(), 0);
    loop {
        let (mut ids, mut lasts, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for (sequence, pages) in sequences.iter().zip(&mut *all).skip(done) {
            let new = &sequence.tokens[pages.len()..];
            let count @ 1.. = new.len().min(chunk - ids.len()) else { break };
            ids.extend(new[..count].iter().map(|token| token.cast_signed()));
            lasts.extend((count == new.len()).then_some(ids.len() as i32 - 1));
            taken.push((pages, count));
        }
        let visit = lease.visit(taken, device).await?;
        let (tokens, experts) = (
            Tensor::from_slice(&ids, [1, ids.len()], device)?,
            model.expert_use(Some(&lease.stored)),
        );
        let pass = Pass::visiting(&mut lease.stored, &visit, experts);
        let lasts = Tensor::from_slice(&lasts, lasts.len(), device)?;
        states.push(
            pass.run(&**model.architecture, &tokens, model.block_devices())?
                .select(0, 0)?
                .index_select(0, &lasts)?,
        );
        done += lasts.numel();
        if done == all.len() {
            return Tensor::cat(&states, 0);
        }
        eval(&lease.stored.tensors().chain(states.last()).collect::<Vec<_>>()).await?;
    }
}
