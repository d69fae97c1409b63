//! The keys and values of a batch of sequences, in pages. One dispatch then attends for all of them, and sequences
//! that start alike share those pages.

use std::sync::Arc;

use futures::lock::{Mutex, OwnedMutexGuard};

use super::{KvCache, LanguageModel, cache::CHUNK};
use crate::{Device, Result, Tensor};

/// The tokens in a page.
pub(super) const PAGE: usize = 64;

/// The number of a page. The pool holds it, and so does each sequence that uses it.
type Page = Arc<i32>;

#[derive(Debug, Default)]
pub(super) struct Pool {
    /// Laid out as one long sequence. It is taken out during a step, so that one which fails leaves none.
    stored: Option<KvCache>,
    pages: Vec<Page>,
}

/// One sequence in a pool.
#[derive(Debug)]
pub(super) struct Pages {
    pool: Arc<Mutex<Pool>>,
    list: Vec<Page>,
    len: usize,
}

/// Where a generator has its keys and values.
#[derive(Debug)]
pub(super) enum Memory {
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

    /// Keeps at most `len` tokens. A page that others share is kept whole or not at all.
    pub fn truncate(&mut self, len: usize) {
        match self {
            Self::Own(cache) => cache.truncate(len),
            Self::Pooled(pages) => {
                pages.len = pages.len.min(len);
                if pages.list.get(pages.len / PAGE).is_some_and(|it| Arc::strong_count(it) > 2) {
                    pages.len -= pages.len % PAGE;
                }
                pages.list.truncate(pages.len.div_ceil(PAGE));
            }
        }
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

    fn slot(&self, position: usize) -> i32 {
        *self.list[position / PAGE] * PAGE as i32 + (position % PAGE) as i32
    }

    /// A cache with its tokens, from the tensors of its pool.
    pub async fn copied_from(&self, stored: &KvCache, model: &LanguageModel) -> Result<KvCache> {
        let Some(last) = self.len.checked_sub(1) else { return model.new_cache(1) };
        // The room past its last token may hold anything.
        let slots = (0..self.len.next_multiple_of(CHUNK)).map(|at| self.slot(at.min(last)));
        stored.gathered(&slots.collect::<Vec<_>>(), self.len).await
    }

    /// Takes the whole pages among another's first `tokens` in place of its own, if that gets it further.
    pub fn share(&mut self, other: &Self, tokens: usize) {
        if tokens / PAGE * PAGE > self.len {
            self.list = other.list[..tokens / PAGE].to_vec();
            self.len = self.list.len() * PAGE;
        }
    }
}

/// What a pass needs to know of the sequences whose new tokens lie end to end in it. All are on the host.
pub(super) struct Visit {
    /// That of each token.
    pub positions: Tensor,
    /// [2, tokens]: the rows of a layer where each token's key goes, and its value.
    pub rows: Tensor,
    /// [sequences, pages]
    pub table: Tensor,
    /// The new tokens of each sequence.
    pub counts: Vec<usize>,
}

/// A pool, for the time of one step.
pub(super) struct Lease {
    pool: Arc<Mutex<Pool>>,
    guard: OwnedMutexGuard<Pool>,
    pub stored: KvCache,
    free: Vec<Page>,
}

impl Lease {
    /// Brings the sequences into one pool: that of the first which has one.
    pub async fn of(
        memories: Vec<Option<Memory>>,
        model: &LanguageModel,
    ) -> Result<(Self, Vec<Pages>)> {
        let pool_of = |it: &Option<Memory>| match it {
            Some(Memory::Pooled(pages)) => Some(pages.pool.clone()),
            _ => None,
        };
        let mut pool = memories.iter().find_map(pool_of).unwrap_or_default();
        // Those of other pools leave them first, since two steps that each held one pool could wait for each other.
        let mut arrivals = Vec::new();
        for memory in memories {
            arrivals.push(match pool_of(&memory) {
                Some(other) if !Arc::ptr_eq(&other, &pool) => {
                    Some(Memory::Own(Memory::into_own(memory, model).await?))
                }
                _ => memory,
            });
        }
        let mut guard = pool.clone().lock_owned().await;
        if guard.stored.is_none() {
            pool = Arc::default();
            guard = pool.clone().lock_owned().await;
        }
        let stored = guard.stored.take().map_or_else(|| model.new_cache(1), Ok)?;
        let free =
            guard.pages.iter().rev().filter(|it| Arc::strong_count(it) == 1).cloned().collect();
        let mut lease = Self { pool, guard, stored, free };

        let mut all = Vec::new();
        for memory in arrivals {
            all.push(match memory {
                Some(Memory::Pooled(pages)) if Arc::ptr_eq(&pages.pool, &lease.pool) => pages,
                Some(Memory::Own(cache)) => lease.take_in(cache).await?,
                _ => lease.take_in(model.new_cache(1)?).await?,
            });
        }
        Ok((lease, all))
    }

    /// Moves the tokens of a cache to new pages.
    pub async fn take_in(&mut self, cache: KvCache) -> Result<Pages> {
        let mut pages = Pages { pool: self.pool.clone(), list: Vec::new(), len: cache.len() };
        if !cache.is_empty() {
            self.extend(&mut pages, cache.len());
            self.grow(0).await?;
            let slots: Vec<_> = (0..pages.len).map(|at| pages.slot(at)).collect();
            self.stored.scatter(&slots, cache).await?;
        }
        Ok(pages)
    }

    fn new_page(&mut self) -> Page {
        let page = Arc::new(self.guard.pages.len() as i32);
        self.guard.pages.push(page.clone());
        page
    }

    /// Gives a sequence the pages for so many tokens. The pool must then [`grow`](Self::grow).
    pub fn extend(&mut self, pages: &mut Pages, tokens: usize) {
        while pages.list.len() * PAGE < tokens {
            pages.list.push(self.free.pop().unwrap_or_else(|| self.new_page()));
        }
    }

    /// Makes room for the pages that were given out. That copies all, and calls for a new program, so it then adds `spare` more.
    pub async fn grow(&mut self, spare: usize) -> Result<()> {
        if self.guard.pages.len() * PAGE > self.stored.capacity() {
            (0..spare).for_each(|_| drop(self.new_page()));
            self.stored.reserve(self.guard.pages.len() * PAGE).await?;
            self.stored.advance(self.stored.capacity() - self.stored.len());
        }
        Ok(())
    }

    /// Each sequence gets so many new tokens, and counts them from now on.
    pub fn visit(&self, sequences: Vec<(&mut Pages, usize)>, device: &Device) -> Result<Visit> {
        // The table widens in steps, since each width has a program.
        let longest = sequences.iter().map(|it| it.0.list.len()).max().unwrap_or_default();
        let width = longest.next_multiple_of(CHUNK / PAGE);
        let (mut positions, mut slots, mut table, mut counts) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (pages, count) in sequences {
            let new = pages.len..pages.len + count;
            positions.extend(new.clone().map(|it| it as i32));
            slots.extend(new.map(|it| pages.slot(it)));
            table.extend((0..width).map(|at| pages.list.get(at).map_or(0, |it| **it)));
            counts.push(count);
            pages.len += count;
        }
        Ok(Visit {
            rows: self.stored.rows_of(&slots, device)?,
            positions: Tensor::from_vec(positions, slots.len(), device)?,
            table: Tensor::from_vec(table, [counts.len(), width], device)?,
            counts,
        })
    }

    /// Ends a step that went well.
    pub fn give_back(mut self) {
        self.guard.stored = Some(self.stored);
    }
}
