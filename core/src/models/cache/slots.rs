//! A cache as a pool, whose slots the sequences of a batch share out.

use super::{KvCache, Lane, halves};
use crate::{Device, Result, Tensor, eval};

/// Where a pool has what one sequence remembers.
pub(in crate::models) struct Slots {
    /// For each lane: those of its tokens in order, or the one of its state.
    pub lists: [Vec<i32>; 3],
    pub len: usize,
    /// The position of the first token that is listed for the windows.
    pub window_start: usize,
    pub is_long: bool,
}

impl KvCache {
    /// For keys [2, slots]: where each tensor has those of these slots, and their values. For states, the slots.
    pub(in crate::models) fn rows_of(
        &self,
        lane: Lane,
        slots: &[i32],
        device: &Device,
    ) -> Result<Tensor> {
        if lane == Lane::State {
            return Tensor::from_slice(slots, slots.len(), device);
        }
        let capacity = self.capacity(lane) as i32;
        let of_values = slots.iter().map(|it| it + capacity);
        Tensor::from_vec(slots.iter().copied().chain(of_values).collect(), [2, slots.len()], device)
    }

    /// Like [`store`](Self::store), to the [rows](Self::rows_of) of some slots.
    pub(in crate::models) fn store_at(
        &mut self,
        part: usize,
        rows: &Tensor,
        new: [&Tensor; 2],
    ) -> Result<()> {
        let stored = &mut self.tensors[part];
        for half in [1, 0] {
            let (rows, new) = (rows.select(0, half as isize)?, new[half].squeeze(0)?);
            *stored = stored.squeeze(0)?.with_rows(&rows, &new)?.unsqueeze(0)?;
        }
        Ok(())
    }

    /// A new cache with a copy of these slots. Those past its length are room.
    pub(in crate::models) async fn gathered(&self, slots: Slots) -> Result<Self> {
        let mut tensors = Vec::new();
        for (tensor, part) in self.tensors.iter().zip(&self.plan.parts) {
            let rows =
                self.rows_of(part.lane, &slots.lists[part.lane as usize], tensor.device())?;
            tensors.push(
                tensor.index_select((part.lane != Lane::State).into(), &rows.flatten(0, -1)?)?,
            );
        }
        eval(&tensors.iter().collect::<Vec<_>>()).await?;
        let Slots { len, window_start, is_long, .. } = slots;
        Ok(Self { len, state_len: len, window_start, is_long, ..Self::of(&self.plan, tensors) })
    }

    /// Moves what another cache remembers to these slots.
    pub(in crate::models) async fn scatter(&mut self, slots: Slots, other: Self) -> Result<()> {
        for (at, tensor) in other.tensors.into_iter().enumerate() {
            let (lane, tensor) = (self.plan.parts[at].lane, tensor.to(self.tensors[at].device())?);
            let list = &slots.lists[lane as usize];
            let rows = self.rows_of(lane, list, tensor.device())?;
            if lane == Lane::State {
                self.tensors[at] = self.tensors[at].with_rows(&rows, &tensor)?;
                continue;
            }
            let first =
                if lane == Lane::Window { slots.window_start - other.window_start } else { 0 };
            let [keys, values] =
                halves(&tensor)?.map(|it| it.narrow(1, first as isize, list.len()));
            self.store_at(at, &rows, [&keys?, &values?])?;
        }
        eval(&self.tensors.iter().collect::<Vec<_>>()).await
    }
}
