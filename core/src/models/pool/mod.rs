//! What the sequences of a batch remember, in pages. One dispatch then attends for all of them, and sequences
//! that start alike share those pages. A recurrent state is a page of its own kind.

mod pages;

use std::{ops::Range, sync::Arc};

use futures::lock::{Mutex, OwnedMutexGuard};

pub(super) use self::pages::{Memory, Pages};
use super::{
    KvCache, LanguageModel,
    cache::{CHUNK, Lane},
};
use crate::{Device, Result, Tensor};

/// The tokens in a page.
pub(super) const PAGE: usize = 64;

/// The number of a page. The pool holds it, and so does each sequence that uses it.
type Page = Arc<i32>;

#[derive(Debug, Default)]
pub(super) struct Pool {
    /// Laid out as one long sequence. It is taken out during a step, so that one which fails leaves none.
    stored: Option<KvCache>,
    /// For each lane.
    pages: [Vec<Page>; 3],
}

/// What a pass needs to know of the sequences whose new tokens lie end to end in it. All are on the host.
pub(super) struct Visit {
    /// That of each token.
    pub positions: Tensor,
    /// For each lane that the model has: the [rows](KvCache::rows_of) where the new keys or states go.
    pub rows: [Option<Tensor>; 3],
    /// For each lane of keys that it has: [sequences, pages].
    pub tables: [Option<Tensor>; 2],
    /// The new tokens of each sequence.
    pub counts: Vec<usize>,
    /// Whether each token's sequence is past the switch of the ropes. Without it, its position says so.
    pub are_long: Option<Tensor>,
}

/// A pool, for the time of one step.
pub(super) struct Lease {
    pool: Arc<Mutex<Pool>>,
    guard: OwnedMutexGuard<Pool>,
    pub stored: KvCache,
    free: [Vec<Page>; 3],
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
        let mut lease = Self { pool, guard, stored, free: Default::default() };
        Lane::ALL.into_iter().for_each(|lane| lease.find_free(lane));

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

    fn find_free(&mut self, lane: Lane) {
        let (all, free) = (&self.guard.pages[lane as usize], &mut self.free[lane as usize]);
        free.clear();
        free.extend(all.iter().rev().filter(|it| Arc::strong_count(it) == 1).cloned());
    }

    /// Moves the tokens of a cache to new pages.
    pub async fn take_in(&mut self, cache: KvCache) -> Result<Pages> {
        let (plan, len) = (cache.plan.clone(), cache.len());
        // A window of one token needs none of them, and a tensor cannot be empty.
        let window_start =
            plan.window_start(len).min(len.saturating_sub(1)).max(cache.window_start());
        let (pool, lists, is_long) = (self.pool.clone(), Default::default(), cache.is_long());
        let mut pages = Pages { pool, plan, lists, len, window_start, is_long };
        if len > 0 {
            for lane in cache.plan.lanes() {
                let needed = pages.needed(lane, len - 1, len);
                self.fill(&mut pages, lane, needed);
                self.grow(lane, 0).await?;
            }
            self.stored.scatter(pages.slots(1), cache).await?;
        }
        Ok(pages)
    }

    fn new_page(&mut self, lane: Lane) -> Page {
        let all = &mut self.guard.pages[lane as usize];
        all.push(Arc::new(all.len() as i32));
        all[all.len() - 1].clone()
    }

    /// Gives a sequence the pages that it lacks at these places. The pool must then [`grow`](Self::grow).
    fn fill(&mut self, pages: &mut Pages, lane: Lane, places: Range<usize>) {
        let list = &mut pages.lists[lane as usize];
        list.resize(list.len().max(places.end), None);
        for page in list[places].iter_mut().filter(|it| it.is_none()) {
            *page = Some(self.free[lane as usize].pop().unwrap_or_else(|| self.new_page(lane)));
        }
    }

    /// Gives it those for so many tokens, in the lane that keeps them all.
    pub fn extend(&mut self, pages: &mut Pages, tokens: usize) {
        self.fill(pages, Lane::Whole, pages.needed(Lane::Whole, pages.len, tokens));
    }

    /// Has a sequence take the whole pages among another's first `tokens` in place of its own, if that gets it further.
    pub fn share(&mut self, own: &mut Pages, other: &mut Pages, tokens: usize) {
        let len = tokens / PAGE * PAGE;
        let has_window = other.plan.window_start(len) >= other.window_start;
        if len <= own.len
            || !has_window
            || own.is_long != other.is_long
            || own.plan.has(Lane::State)
        {
            return;
        }
        for lane in [Lane::Whole, Lane::Window] {
            // The other may be yet to write them.
            let needed = other.needed(lane, len, len);
            self.fill(other, lane, needed.clone());
            let (list, shared) =
                (&mut own.lists[lane as usize], &other.lists[lane as usize][needed.clone()]);
            *list = std::iter::repeat_n(None, needed.start).chain(shared.iter().cloned()).collect();
        }
        (own.len, own.window_start) = (len, own.plan.window_start(len));
    }

    /// Makes room for the pages that were given out. That copies all, and calls for a new program, so it then adds `spare` more.
    pub async fn grow(&mut self, lane: Lane, spare: usize) -> Result<()> {
        let (size, capacity) =
            (if lane == Lane::State { 1 } else { PAGE }, self.stored.capacity(lane));
        if self.guard.pages[lane as usize].len() * size > capacity {
            (0..spare).for_each(|_| drop(self.new_page(lane)));
            self.stored
                .resize(lane, 0..capacity, self.guard.pages[lane as usize].len() * size)
                .await?;
        }
        Ok(())
    }

    /// Each sequence gets so many new tokens, and counts them from now on. It has its pages in the lane that keeps all.
    pub async fn visit(
        &mut self,
        mut sequences: Vec<(&mut Pages, usize)>,
        device: &Device,
    ) -> Result<Visit> {
        let plan = self.stored.plan.clone();
        for lane in plan.lanes().filter(|&it| it != Lane::Whole) {
            sequences.iter_mut().for_each(|it| it.0.slide());
            self.find_free(lane);
            for (pages, count) in &mut sequences {
                self.fill(pages, lane, pages.needed(lane, pages.len, pages.len + *count));
            }
            let spare = if lane == Lane::Window {
                sequences.len() + self.guard.pages[lane as usize].len() / 8
            } else {
                0
            };
            self.grow(lane, spare).await?;
        }
        let new = || {
            sequences.iter().flat_map(|(pages, count)| {
                (pages.len..pages.len + count).map(move |at| (&**pages, at))
            })
        };
        // The table widens in steps, since each width has a program.
        let longest =
            sequences.iter().map(|(pages, count)| pages.len + count).max().unwrap_or_default();
        let width = longest.next_multiple_of(CHUNK) / PAGE;
        let (mut rows, mut tables) = ([const { None }; 3], [const { None }; 2]);
        for lane in plan.lanes() {
            let slots: Vec<_> = match lane {
                Lane::State => sequences.iter().map(|it| it.0.page(lane, 0)).collect(),
                _ => new().map(|(pages, at)| pages.slot(lane, at)).collect(),
            };
            rows[lane as usize] = Some(self.stored.rows_of(lane, &slots, device)?);
            if let Some(table) = tables.get_mut(lane as usize) {
                let pages =
                    sequences.iter().flat_map(|it| (0..width).map(|at| it.0.page(lane, at)));
                *table = Some(Tensor::from_vec(pages.collect(), [sequences.len(), width], device)?);
            }
        }
        let count = new().count();
        let positions = Tensor::from_vec(new().map(|it| it.1 as i32).collect(), count, device)?;
        let are_long = plan
            .switch
            .map(|_| Tensor::from_vec(new().map(|it| it.0.is_long).collect(), count, device));
        let counts = sequences.iter().map(|it| it.1).collect();
        sequences.into_iter().for_each(|(pages, count)| pages.len += count);
        Ok(Visit { positions, rows, tables, counts, are_long: are_long.transpose()? })
    }

    /// Ends a step that went well.
    pub fn give_back(mut self) {
        self.guard.stored = Some(self.stored);
    }
}
