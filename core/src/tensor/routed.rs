//! Sends rows to experts whose weights are paged by use.
//!
//! The choices are read back, and only then is the work built, from the weights of the chosen experts alone. Each of those is a
//! value of its own, so the device's eviction is the cache: it keeps those that are chosen most.

use std::sync::Arc;

use super::{Tensor, autocast::autocast, tape::with_recording};
use crate::{
    BoxFuture, DType, Device, Result, Shareable,
    autograd::Backward,
    device::{Errand, NodeView},
    storage::{Shard, Value},
};

/// One eval takes at most this share of the budget, so that it pushes little out of the cache.
const STAGES_IN_BUDGET: u64 = 16;

/// Functions of rows, of which data chooses some.
pub(crate) trait Choices: Shareable {
    fn count(&self) -> usize;

    /// The tensors that only this one reads.
    fn weights(&self, choice: usize) -> Vec<&Tensor>;

    /// From [rows, width] to the same shape, on the device of the rows.
    fn apply(&self, choice: usize, rows: &Tensor) -> Result<Tensor>;
}

/// Another device, and the most rows for which it computes a choice sooner than that could be uploaded.
pub(crate) type Helper = Option<(Device, usize)>;

struct Routed {
    choices: Arc<dyn Choices>,
    helper: Helper,
    device: Device,
}

/// A choice, with the places in the index that have it.
struct Visit {
    choice: usize,
    places: Vec<i32>,
}

impl Tensor {
    /// From these rows [sources, width] to [sources, choices, width], through what `index` [sources, choices] names. That is i32
    /// and in range. Only the rows get a gradient, and it has none in turn.
    pub(crate) fn routed(
        &self,
        index: &Self,
        choices: Arc<dyn Choices>,
        helper: Helper,
    ) -> Result<Self> {
        let errand = Arc::new(Routed { choices, helper, device: self.device().clone() });
        let (rows, index) = (self.detach().widened()?, index.copy()?);
        let result = errand.clone().of(&[&rows, &index]);
        Ok(result.record(&[self], move |grad, _| {
            errand.clone().of(&[&rows, &index, &grad.widened()?]).sum(1, false)
        }))
    }
}

impl Errand for Routed {
    fn run<'a>(&'a self, sources: &'a [NodeView]) -> BoxFuture<'a, Result<Arc<Value>>> {
        Box::pin(async move {
            let shown =
                |it: &NodeView| Tensor::showing(it.node.clone(), it.layout.clone(), &self.device);
            let result = self.compute(&sources.iter().map(shown).collect::<Vec<_>>()).await?;
            result.node().evaluated()
        })
    }
}

async fn eval(tensors: &[Tensor]) -> Result<()> {
    let Some(first) = tensors.first() else { return Ok(()) };
    first.device().eval_apart(tensors.iter().map(|it| it.node().clone()).collect()).await
}

impl Routed {
    /// The operands are the rows and the index, and for the backward pass the gradient of the result.
    fn of(self: Arc<Self>, operands: &[&Tensor]) -> Tensor {
        let (device, shape) =
            (self.device.clone(), [operands[1].shape(), &operands[0].shape()[1..]].concat());
        let sources = operands.iter().map(|it| it.0.view.clone()).collect();
        let node = device.expect_errand(self, sources, shape.iter().product());
        Tensor::showing(node, crate::ir::graph::Layout::dense(&shape), &device)
    }

    async fn compute(&self, operands: &[Tensor]) -> Result<Tensor> {
        eval(operands).await?;
        let index = self.device.download(&operands[1].node().evaluated()?.shards).await?;
        operands[1].node().check_doubt()?;
        let (mut visits, (now, room)) = (self.visits(&index), self.device.runs_and_room().await);
        for shard in visits.iter().flat_map(|it| self.shards(it.choice)) {
            shard.copies().note_choice(now);
        }
        // Those that are on the device go first, before a miss can push them out.
        visits.sort_by_cached_key(|it| u128::from(!self.is_resident(it.choice)));
        let (own, helped): (Vec<_>, Vec<_>) =
            visits.iter().partition(|it| !self.is_left_to_helper(it, now, room));
        let mut sent = Vec::new();
        if let Some((helper, _)) = self.helper.as_ref().filter(|_| !helped.is_empty()) {
            sent = operands.iter().map(|it| it.to(helper)).collect::<Result<_>>()?;
            eval(&sent).await?;
        }

        let (mut results, mut unevaluated, mut bytes) = (Vec::new(), 0, 0);
        let most = self.device.stats().budget.map_or(u64::MAX, |it| it / STAGES_IN_BUDGET);
        for visit in &own {
            let size = self.bytes(visit.choice)
                + 8 * DType::F32.bytes(visit.places.len() * operands[0].shape()[1]);
            if bytes + size > most {
                eval(&results[std::mem::replace(&mut unevaluated, results.len())..]).await?;
                bytes = 0;
            }
            bytes += size;
            results.push(self.work(visit, operands)?);
        }
        if !helped.is_empty() {
            // The helper works while the device does.
            eval(&results[unevaluated..]).await?;
            let each = helped.iter().map(|it| self.work(it, &sent)).collect::<Result<Vec<_>>>()?;
            results.push(Tensor::cat(&each, 0)?.to(&self.device)?);
        }

        let mut rows = vec![0; operands[1].numel()];
        for (row, &place) in own.iter().chain(&helped).flat_map(|it| &it.places).enumerate() {
            rows[place as usize] = row as i32;
        }
        let rows = Tensor::from_vec(rows, [operands[1].numel(), 1], &self.device)?;
        let result = [Tensor::cat(&std::mem::take(&mut results), 0)?.pick(0, &rows)?];
        eval(&result).await?;
        Ok(result[0].clone())
    }

    fn visits(&self, index: &[u8]) -> Vec<Visit> {
        let mut all: Vec<_> =
            (0..self.choices.count()).map(|choice| Visit { choice, places: Vec::new() }).collect();
        for (place, bytes) in index.as_chunks().0.iter().enumerate() {
            all[u32::from_le_bytes(*bytes) as usize].places.push(place as i32);
        }
        all.retain(|it| !it.places.is_empty());
        all
    }

    /// The results of one visit, or their gradients.
    fn work(&self, visit: &Visit, operands: &[Tensor]) -> Result<Tensor> {
        let (x, choices) = (&operands[0], operands[1].shape()[1] as i32);
        let rows_of = |all: &Tensor, each: i32| {
            let rows: Vec<_> = visit.places.iter().map(|it| it / each).collect();
            all.pick(0, &Tensor::from_slice(&rows, [rows.len(), 1], x.device())?)
        };
        let rows = if x.shape()[0] == 1 && visit.places.len() == 1 {
            x.clone()
        } else {
            rows_of(x, choices)?
        };
        // This runs within some later read, whose settings are not those of the call.
        let apply = |rows: &Tensor| autocast(DType::F32, || self.choices.apply(visit.choice, rows));
        let Some(grad) = operands.get(2) else { return with_recording(false, || apply(&rows)) };
        let rows = rows.with_grad()?;
        let result = with_recording(true, || apply(&rows))?;
        let grad = rows_of(&grad.flatten(0, 1)?, 1)?;
        autocast(DType::F32, || {
            Ok(Backward::weighted(&[(&result, &grad)])?.grad(&[&rows])?.remove(0))
        })
    }

    fn shards(&self, choice: usize) -> Vec<Arc<Shard>> {
        let values = self.choices.weights(choice).into_iter().filter_map(|it| it.node().value());
        values.flat_map(|it| it.shards.clone()).collect()
    }

    fn bytes(&self, choice: usize) -> u64 {
        self.shards(choice).iter().map(|it| it.bytes).sum()
    }

    fn is_resident(&self, choice: usize) -> bool {
        self.shards(choice).iter().all(|it| it.resident().is_some())
    }

    /// A miss is uploaded all the same if there is room, or if it is chosen twice as often as one that is kept.
    fn is_left_to_helper(&self, Visit { choice, places }: &Visit, now: u64, room: u64) -> bool {
        if self.helper.as_ref().is_none_or(|it| places.len() > it.1) || self.is_resident(*choice) {
            return false;
        }
        // One that is no longer chosen loses its standing.
        let interval = |choice| {
            self.shards(choice)
                .first()
                .and_then(|it| it.copies().demand)
                .map_or(0, |it| u64::from(it.interval).max(now.saturating_sub(it.last)))
        };
        let own = interval(*choice);
        self.bytes(*choice) > room
            && !(0..self.choices.count()).any(|it| interval(it) / 2 > own && self.is_resident(it))
    }
}
