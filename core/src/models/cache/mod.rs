//! What a model remembers of the tokens so far.

mod plan;
mod rewind;
mod slots;

use std::sync::Arc;

use self::rewind::Mark;
pub(super) use self::{
    plan::{Lane, Plan},
    slots::Slots,
};
use crate::{AttentionOptions, DType, Device, Result, Tensor, eval};

/// The cache grows by this many tokens. Within a chunk no shape changes, so one program serves
/// every step.
pub(super) const CHUNK: usize = 256;
/// A window keeps so many more tokens than it needs, since the next prompt of a chat may differ in the last few.
pub(super) const SLACK: usize = 32;

/// What a model remembers of earlier tokens: keys and values in the [dtype for that](Device::cache_dtype), and the states of
/// recurrent blocks. It is updated in place. A block with a sliding window keeps little more than that.
#[derive(Debug)]
pub struct KvCache {
    pub(super) plan: Arc<Plan>,
    /// One for each part of the plan. Keys and values are [batch, 2 * capacity, heads, head size]: the keys, and then the
    /// values. Each tensor costs the host time at every step, so they share one. A state is [batch, ..].
    tensors: Vec<Tensor>,
    batch: usize,
    len: usize,
    /// The position of the first token in the windows.
    window_start: usize,
    /// How many tokens the states have taken in. That is more than `len` after a cut.
    state_len: usize,
    /// Its keys are those of a sequence past the plan's switch.
    is_long: bool,
    marks: Vec<Mark>,
    /// The tokens that [`forward`](super::LanguageModel::forward) has run, if they may have to run again.
    pub(super) history: Vec<Tensor>,
    /// While a decode step is traced, the scalars that stand for its [`places`](Self::places).
    traced_places: Vec<Tensor>,
}

fn capacity_of(keys: &Tensor) -> usize {
    keys.shape()[1] / 2
}

/// A block's keys and values.
fn halves(both: &Tensor) -> Result<[Tensor; 2]> {
    let capacity = capacity_of(both);
    Ok([both.narrow(1, 0, capacity)?, both.narrow(1, capacity as isize, capacity)?])
}

/// The tokens that the windows have room for, if they are to hold so many.
fn window_capacity(held: usize, has_slid: bool) -> usize {
    (held + if has_slid { SLACK } else { 0 }).next_multiple_of(CHUNK)
}

impl KvCache {
    /// `devices` has one for each block.
    pub(super) fn new(
        plan: &Arc<Plan>,
        weights: DType,
        batch: usize,
        devices: &[Device],
    ) -> Result<Self> {
        let empty = |part: &plan::Part| {
            let device = &devices[part.block];
            match part.lane {
                Lane::State => {
                    Tensor::zeros([&[batch], &part.shape[..]].concat(), DType::F32, device)
                }
                _ => Tensor::zeros(
                    [&[batch, 0], &part.shape[..]].concat(),
                    device.cache_dtype(weights),
                    device,
                ),
            }
        };
        Ok(Self { batch, ..Self::of(plan, plan.parts.iter().map(empty).collect::<Result<_>>()?) })
    }

    fn of(plan: &Arc<Plan>, tensors: Vec<Tensor>) -> Self {
        let (len, window_start, state_len, is_long, marks, history, traced_places) =
            Default::default();
        Self {
            plan: plan.clone(),
            tensors,
            batch: 1,
            len,
            window_start,
            state_len,
            is_long,
            marks,
            history,
            traced_places,
        }
    }

    /// One of the stand-ins that a compiled function gets for its tensors and its places.
    pub(super) fn traced(plan: &Arc<Plan>, tensors: &[Tensor], places: &[Tensor]) -> Self {
        Self { traced_places: places.into(), ..Self::of(plan, tensors.into()) }
    }

    fn place(&self, lane: Lane) -> usize {
        self.len - if lane == Lane::Window { self.window_start } else { 0 }
    }

    /// Where the next key goes and the next value, in each lane of keys that it has.
    pub(super) fn places(&self) -> Vec<usize> {
        let lanes = self.plan.lanes().filter(|&it| it != Lane::State);
        lanes.flat_map(|it| [self.place(it), self.capacity(it) + self.place(it)]).collect()
    }

    fn traced_places(&self, lane: Lane) -> Option<&[Tensor; 2]> {
        if lane == Lane::Whole {
            self.traced_places.first_chunk()
        } else {
            self.traced_places.last_chunk()
        }
    }

    /// Gives up its tensors, so that a call can update them in place.
    pub(super) fn take_tensors(&mut self) -> impl Iterator<Item = Tensor> {
        self.tensors.drain(..)
    }

    pub(super) fn put_tensors(&mut self, tensors: impl Iterator<Item = Tensor>) {
        self.tensors.extend(tensors);
    }

    /// How many tokens it stands for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it stands for no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens, and keeps the memory. If windows or recurrent states cannot go back so far,
    /// the next [`forward`](super::LanguageModel::forward) runs those tokens again.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The memory that it takes for each token of a sequence, until a window is full.
    pub fn bytes_per_token(&self) -> u64 {
        self.bytes_for(1) - self.bytes_for(0)
    }

    /// About the memory that it takes for a sequence of so many tokens.
    pub fn bytes_for(&self, tokens: usize) -> u64 {
        let in_window = self
            .plan
            .window
            .map_or(0, |it| window_capacity(it.saturating_add(SLACK).min(tokens), true));
        let bytes = |(part, tensor): (&plan::Part, &Tensor)| {
            let rows = [2 * tokens as u64, 2 * tokens.min(in_window) as u64, 1][part.lane as usize];
            tensor.dtype().bytes(part.shape.iter().product()).saturating_mul(rows)
        };
        self.plan.parts.iter().zip(&self.tensors).map(bytes).fold(0, u64::saturating_add)
    }

    pub(super) fn batch(&self) -> usize {
        self.batch
    }

    fn lane(&self, lane: Lane) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter().zip(&self.plan.parts).filter(move |it| it.1.lane == lane).map(|it| it.0)
    }

    /// The tokens that a lane has room for, or the sequences that have a state.
    pub(super) fn capacity(&self, lane: Lane) -> usize {
        let of = |it: &Tensor| if lane == Lane::State { it.shape()[0] } else { capacity_of(it) };
        self.lane(lane).map(of).min().unwrap_or(usize::MAX)
    }

    /// No position of the next so many tokens is as high. It seldom changes.
    pub(super) fn reach(&self, count: usize) -> usize {
        if self.plan.has(Lane::Whole) {
            self.capacity(Lane::Whole)
        } else {
            (self.len + count).next_multiple_of(CHUNK)
        }
    }

    /// Whether one more token fits as it is.
    pub(super) fn has_room(&self) -> bool {
        [Lane::Whole, Lane::Window].iter().all(|&it| self.place(it) < self.capacity(it))
            && self.plan.is_long(self.len + 1) == self.is_long
    }

    pub(super) fn window_start(&self) -> usize {
        self.window_start
    }

    pub(super) fn is_long(&self) -> bool {
        self.is_long
    }

    /// Makes room for a pass of `count` tokens, in a sequence that is to have `total`.
    pub(super) async fn reserve(&mut self, count: usize, total: usize) -> Result<()> {
        self.mark(count);
        if self.capacity(Lane::Whole) < total {
            self.resize(Lane::Whole, 0..self.len, total.next_multiple_of(CHUNK)).await?;
        }
        if self.place(Lane::Window) + count > self.capacity(Lane::Window) {
            let start =
                self.plan.window_start(self.len).saturating_sub(SLACK).max(self.window_start);
            self.leave_windows_to_marks(start);
            let kept = start - self.window_start..self.place(Lane::Window);
            // If this fails halfway, the windows are of no use.
            let len = std::mem::take(&mut self.len);
            self.resize(Lane::Window, kept, window_capacity(len + count - start, start > 0))
                .await?;
            (self.len, self.window_start) = (len, start);
        }
        Ok(())
    }

    /// Gives the tensors of a lane a new capacity, with these slots at their start.
    pub(super) async fn resize(
        &mut self,
        lane: Lane,
        kept: std::ops::Range<usize>,
        capacity: usize,
    ) -> Result<()> {
        for (tensor, _) in
            self.tensors.iter_mut().zip(&self.plan.parts).filter(|it| it.1.lane == lane)
        {
            let (dim, old) = if lane == Lane::State {
                (0, vec![tensor.clone()])
            } else {
                (1, halves(tensor)?.into())
            };
            let mut shape = tensor.shape().to_vec();
            shape[dim as usize] = old.len() * capacity;
            let mut new = Tensor::zeros(shape, tensor.dtype(), tensor.device())?;
            if !kept.is_empty() {
                for (at, half) in old.iter().enumerate() {
                    new = new.slice_scatter(
                        &half.narrow(dim, kept.start as isize, kept.len())?,
                        dim,
                        at * capacity,
                    )?;
                }
                // One tensor at a time, so that the cache is never held twice.
                new.eval().await?;
            }
            *tensor = new;
        }
        Ok(())
    }

    /// Puts each block's tensors on its device.
    pub(super) fn move_to(&mut self, devices: &[Device]) -> Result<()> {
        for (tensor, part) in self.tensors.iter_mut().zip(&self.plan.parts) {
            if *tensor.device() != devices[part.block] {
                *tensor = tensor.to(&devices[part.block])?;
            }
        }
        Ok(())
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.iter()
    }

    /// No result depends on the states that a pass leaves. Unless they are evaluated with it, they hold on to its activations.
    pub(super) async fn eval_states_with(&self, result: &Tensor) -> Result<()> {
        match self.plan.has(Lane::State) {
            true => eval(&self.tensors().chain([result]).collect::<Vec<_>>()).await,
            false => Ok(()),
        }
    }

    /// Lets each new query see the keys up to its own.
    pub(super) fn causal(&self, lane: Lane) -> AttentionOptions {
        match self.traced_places(lane) {
            Some([place, _]) => AttentionOptions::causal_at(place),
            None => AttentionOptions::causal_from(self.place(lane)),
        }
    }

    /// Stores the new keys and values of a part.
    pub(super) fn store(&mut self, part: usize, new: [&Tensor; 2]) -> Result<()> {
        let lane = self.plan.parts[part].lane;
        // The values go first, so that their product need not wait for the keys to be turned.
        for half in [1, 0] {
            let stored = &self.tensors[part];
            self.tensors[part] = match self.traced_places(lane) {
                Some(places) => stored.slice_scatter_at(new[half], 1, &places[half])?,
                None => stored.slice_scatter(
                    new[half],
                    1,
                    half * capacity_of(stored) + self.place(lane),
                )?,
            };
        }
        Ok(())
    }

    pub(super) fn keys(&self, part: usize) -> Result<[Tensor; 2]> {
        halves(&self.tensors[part])
    }

    pub(super) fn states(&mut self, block: usize) -> &mut [Tensor] {
        &mut self.tensors[self.plan.parts_of(block)]
    }

    /// Counts the tokens of a pass.
    pub(super) fn passed(&mut self, tokens: usize) {
        self.len += tokens;
        self.state_len = self.len;
    }

    /// Counts a token again that a pass has run, and that was cut off.
    pub(super) fn advance(&mut self) {
        self.len += 1;
    }
}
