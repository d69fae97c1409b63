//! The pages that one sequence has in a pool.

use std::{ops::Range, sync::Arc};

use futures::lock::Mutex;

use super::{PAGE, Page, Pool};
use crate::{
    Result,
    models::{
        KvCache, LanguageModel,
        cache::{CHUNK, Lane, Plan, SLACK, Slots},
    },
};

#[derive(Clone, Debug)]
pub struct Pages {
    pub(super) pool: Arc<Mutex<Pool>>,
    pub(super) plan: Arc<Plan>,
    /// For each lane. The windows lack those before their start, and a state has one.
    pub(super) lists: [Vec<Option<Page>>; 3],
    pub(super) len: usize,
    pub(super) window_start: usize,
    pub(super) is_long: bool,
}

/// Where a generator has its keys and values.
#[derive(Debug)]
pub enum Memory {
    Own(KvCache),
    Pooled(Pages),
}

impl Memory {
    pub fn len(&self) -> usize {
        match self {
            Self::Own(cache) => cache.len(),
            Self::Pooled(pages) => pages.len,
        }
    }

    /// The same for a second sequence. A page of recurrent state cannot serve two.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn shared(&self) -> Option<Self> {
        match self {
            Self::Own(cache) => Some(Self::Own(cache.shared())),
            Self::Pooled(pages) => {
                (!pages.plan.has(Lane::State)).then(|| Self::Pooled(pages.clone()))
            }
        }
    }

    /// Keeps at most `len` tokens, of those that are of use to a sequence of `total`.
    pub fn rewind(&mut self, len: usize, total: usize) -> Result<()> {
        match self {
            Self::Own(cache) => {
                cache.truncate(len);
                cache.rewind(total)?;
            }
            Self::Pooled(pages) => pages.rewind(len, total),
        }
        Ok(())
    }

    /// A cache of its own. It is empty if the pool was lost in a step of others.
    pub async fn into_own(memory: Option<Self>, model: &LanguageModel) -> Result<KvCache> {
        let pages = match memory {
            Some(Self::Own(cache)) => return Ok(cache),
            Some(Self::Pooled(pages)) => pages,
            None => return model.new_cache(1),
        };
        match &pages.pool.lock().await.stored {
            Some(stored) => pages.copied_from(stored, model).await,
            None => model.new_cache(1),
        }
    }
}

impl Pages {
    pub fn len(&self) -> usize {
        self.len
    }

    /// A page that others share is kept whole or not at all.
    pub fn rewind(&mut self, len: usize, total: usize) {
        let mut len = self.len.min(len);
        let is_shared = |list: &Vec<Option<Page>>| matches!(list.get(len / PAGE), Some(Some(it)) if Arc::strong_count(it) > 2);
        if self.lists[..2].iter().any(is_shared) {
            len -= len % PAGE;
        }
        let can_go_on = (self.is_long == self.plan.is_long(total)
            && self.plan.window_start(len) >= self.window_start)
            && (len == self.len || !self.plan.has(Lane::State));
        (self.len, self.window_start) = if can_go_on { (len, self.window_start) } else { (0, 0) };
        self.is_long = self.plan.is_long(total);
        self.lists[..2].iter_mut().for_each(|it| it.truncate(self.len.div_ceil(PAGE)));
    }

    /// Gives up the pages that the windows have left behind.
    pub(super) fn slide(&mut self) {
        let left = self.plan.window_start(self.len).saturating_sub(SLACK) / PAGE;
        self.lists[Lane::Window as usize].iter_mut().take(left).for_each(|it| *it = None);
        self.window_start = self.window_start.max(left * PAGE);
    }

    /// The places in a lane's list that a sequence needs up to `end`, if it has `len` tokens already.
    pub(super) fn needed(&self, lane: Lane, len: usize, end: usize) -> Range<usize> {
        match lane {
            _ if !self.plan.has(lane) => 0..0,
            Lane::Whole => 0..end.div_ceil(PAGE),
            Lane::Window => self.plan.window_start(len) / PAGE..end.div_ceil(PAGE),
            Lane::State => 0..1,
        }
    }

    pub(super) fn page(&self, lane: Lane, at: usize) -> i32 {
        self.lists[lane as usize].get(at).and_then(Option::as_deref).copied().unwrap_or(0)
    }

    pub(super) fn slot(&self, lane: Lane, position: usize) -> i32 {
        self.page(lane, position / PAGE) * PAGE as i32 + (position % PAGE) as i32
    }

    /// Those of its tokens, with the last repeated up to a multiple of `unit`.
    pub(super) fn slots(&self, unit: usize) -> Slots {
        let of = |lane, start: usize| {
            let count = (self.len - start).max(1).next_multiple_of(unit);
            (start..start + count).map(|at| self.slot(lane, at.min(self.len - 1))).collect()
        };
        let lists = [
            of(Lane::Whole, 0),
            of(Lane::Window, self.window_start),
            vec![self.page(Lane::State, 0)],
        ];
        Slots { lists, len: self.len, window_start: self.window_start, is_long: self.is_long }
    }

    /// A cache with its tokens, from the tensors of its pool.
    pub async fn copied_from(&self, stored: &KvCache, model: &LanguageModel) -> Result<KvCache> {
        if self.len == 0 { model.new_cache(1) } else { stored.gathered(self.slots(CHUNK)).await }
    }
}
