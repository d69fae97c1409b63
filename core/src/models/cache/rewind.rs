//! Going back to an earlier token. A recurrent state cannot forget, and a window has forgotten too much. So a cache marks
//! the start and the end of the last prompt, where the next one of a chat differs from it.

use super::{KvCache, Lane};
use crate::{Result, Tensor};

#[derive(Clone, Debug)]
pub(super) struct Mark {
    len: usize,
    /// It was made before a pass of several tokens.
    starts_prompt: bool,
    states: Vec<Tensor>,
    /// The start and the tensors of the windows, once the cache's own have slid past the mark.
    windows: Option<(usize, Vec<Tensor>)>,
}

impl KvCache {
    /// A second cache on the same tensors, which the first write to either copies.
    #[cfg(not(target_arch = "wasm32"))]
    pub(in crate::models) fn shared(&self) -> Self {
        let (plan, tensors, marks) = (self.plan.clone(), self.tensors.clone(), self.marks.clone());
        Self {
            plan,
            tensors,
            marks,
            history: self.history.clone(),
            traced_places: Vec::new(),
            ..*self
        }
    }

    /// Before a pass of so many tokens.
    pub(super) fn mark(&mut self, count: usize) {
        let starts_prompt = count > 1;
        if starts_prompt {
            self.marks.clear();
        }
        if self.plan.is_forgetful()
            && (starts_prompt || self.marks.last().is_some_and(|it| it.starts_prompt))
        {
            let states = self.lane(Lane::State).cloned().collect();
            self.marks.push(Mark { len: self.len, starts_prompt, states, windows: None });
        }
    }

    /// Before the windows slide to this start.
    pub(super) fn leave_windows_to_marks(&mut self, start: usize) {
        let old = (self.window_start, self.lane(Lane::Window).cloned().collect::<Vec<_>>());
        for mark in
            self.marks.iter_mut().filter(|it| it.len > 0 && self.plan.window_start(it.len) < start)
        {
            mark.windows.get_or_insert_with(|| old.clone());
        }
    }

    /// Goes back as far as it must to go on from there, to a sequence of `total` tokens.
    pub(in crate::models) fn rewind(&mut self, total: usize) -> Result<()> {
        let is_long = self.plan.is_long(total);
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.len = 0;
        }
        self.marks.retain(|it| (1..=self.len).contains(&it.len));
        let can_go_on = self.plan.window_start(self.len) >= self.window_start
            && (self.state_len == self.len || !self.plan.has(Lane::State));
        if can_go_on {
            return Ok(());
        }
        let (len, states, windows) = match self.marks.last() {
            Some(mark) => (mark.len, mark.states.clone(), mark.windows.clone()),
            None => {
                (0, self.lane(Lane::State).map(Tensor::zeros_like).collect(), Some((0, Vec::new())))
            }
        };
        (self.len, self.state_len) = (len, len);
        self.replace(Lane::State, states)?;
        let Some((start, windows)) = windows else { return Ok(()) };
        self.window_start = start;
        self.replace(Lane::Window, windows)
    }

    fn replace(&mut self, lane: Lane, new: Vec<Tensor>) -> Result<()> {
        let own = self.tensors.iter_mut().zip(&self.plan.parts).filter(|it| it.1.lane == lane);
        own.zip(new).try_for_each(|((own, _), new)| new.to(own.device()).map(|it| *own = it))
    }
}
