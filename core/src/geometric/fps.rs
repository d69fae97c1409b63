//! Farthest point sampling.

use super::{Picks, checks, launch, runs_of};
use crate::{
    DType, Error, Result, Tensor,
    base::{Site, require},
    ir::graph::{Farthest, Geometric},
};

const OP: &str = "fps";
/// The steps in which the threads of an example agree on a pick.
const AGREEMENT: usize = 16;

/// The settings of [`fps`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FpsOptions {
    batch: Option<Tensor>,
    examples: Option<usize>,
    random_start: bool,
}

impl FpsOptions {
    /// Samples each example by itself.
    pub fn batch(self, batch: &Tensor) -> Self {
        Self { batch: Some(batch.clone()), ..self }
    }

    /// How many there are. It is needed unless the batch vector came from the host as `i32`, outside `compile`.
    pub fn examples(self, count: usize) -> Self {
        Self { examples: Some(count), ..self }
    }

    /// Draws each example's first pick from the device's generator, in place of its first point.
    pub fn random_start(self, random_start: bool) -> Self {
        Self { random_start, ..self }
    }

    /// How many examples there are, and the most points that one can have.
    fn extent(&self, points: usize) -> Result<[usize; 2]> {
        let Some(batch) = &self.batch else { return Ok([1, points]) };
        let known = batch.host_integers().or((points == 0).then(Vec::new));
        let highest = known.as_ref().map(|it| it.iter().fold(0, |most, &it| it.max(most)));
        let highest = highest.map(|it| it.min(i32::MAX.into()) as usize);
        let examples = self.examples.or(highest.map(|it| it + 1)).ok_or_else(|| {
            Error::invalid(OP, "the host cannot see this batch vector; give the number of examples")
        })?;
        let largest = known.and_then(|it| it.chunk_by(i64::eq).map(<[_]>::len).max());
        Ok([examples, largest.unwrap_or(points)])
    }
}

/// Picks `ceil(n * ratio)` of each example's `n` points, each the farthest from those before it. Ties
/// go to the lower index, and no point is picked twice. The product is in f32, as in torch_cluster.
///
/// In the padded form, up to one -1 for each example follows all the picks.
#[track_caller]
pub fn fps(x: &Tensor, ratio: f64, options: &FpsOptions) -> Result<Picks> {
    let _site = Site::enter("fps");
    let (points, device) = (checks::points(OP, x)?.contiguous()?, x.device());
    let (count, dims) = (points.shape()[0], points.shape()[1]);
    let (is_share, ratio) = (ratio > 0.0 && ratio <= 1.0, ratio as f32);
    require!(is_share, OP, "the ratio is {}, and must be above 0 and at most 1", ratio);
    let [examples, largest] = options.extent(count)?;
    let batch = options.batch.as_ref().map(|it| checks::batch_vector(OP, it, count, examples));
    let (batch, numbers) = (batch.transpose()?, Tensor::arange(examples, device)?);
    if count == 0 || examples == 0 {
        require!(count == 0, OP, "{count} points cannot belong to no example");
        return Ok(Picks { indices: Tensor::zeros(0, DType::I32, device)?, is_by_point: false });
    }
    let [first, end] = match batch {
        Some(batch) => runs_of(&numbers, &batch)?,
        None => [numbers.zeros_like(), numbers.full_like(count as i64)?],
    };
    let sizes = end.sub(&first)?;
    let picks = sizes.mul(ratio)?.ceil()?.to_dtype(DType::I32)?.minimum(&sizes)?;
    let picks_among = |points: usize| ((points as f32 * ratio).ceil() as usize).min(points);
    let capacity = match examples {
        1 => picks_among(count),
        // Each example rounds up, from a product that was rounded too.
        _ => count.min((count as f64 * f64::from(ratio) * (1.0 + 1e-6)) as usize + examples),
    };
    let start = match options.random_start {
        true => Tensor::rand(examples, device)?.mul(&sizes)?.to_dtype(DType::I32)?,
        false => sizes.zeros_like(),
    };

    // Half of a thread's steps are left for copying the state.
    let steps = device.target().max_thread_steps / 2;
    let steps_a_pick = (largest / Farthest::THREADS + 1).saturating_mul(dims + 2) + AGREEMENT;
    require!(
        steps_a_pick <= steps,
        OP,
        "this device cannot loop over {largest} points; use the cpu"
    );
    let (stages, per_stage) = match i32::try_from(steps) {
        Ok(limit) if device.info().kind != crate::DeviceKind::Cpu => {
            let rounds = sizes.div_trunc(Farthest::THREADS as i64)?.add(1)?;
            let own = rounds.mul(dims as i64 + 2)?.add(AGREEMENT as i64)?;
            (
                picks_among(largest).div_ceil(steps / steps_a_pick),
                own.full_like(limit)?.div_trunc(own)?,
            )
        }
        _ => (1, picks.clone()),
    };
    let (ends, start) = (picks.running_count()?, start.minimum(sizes.sub(1)?)?.add(&first)?);
    let plan = Tensor::stack(&[first, sizes, ends.sub(&picks)?, picks, start, per_stage], 1)?;
    let run = |stage, earlier: Option<&Tensor>| {
        let kernel = Geometric::Farthest(Farthest { dims, points: count, examples, stage });
        let operands: Vec<_> = [&points, &plan].into_iter().chain(earlier).collect();
        launch(OP, kernel, &operands, &[count + capacity], DType::I32)
            .inspect(|it| it.node().keep_unfused())
    };
    let state = (1..stages).try_fold(run(0, None)?, |state, stage| run(stage, Some(&state)))?;
    let is_picked = Tensor::arange(capacity, device)?.lt(ends.select(0, -1)?)?;
    let indices = is_picked.where_cond(state.narrow(0, count as isize, capacity)?, -1)?;
    Ok(Picks { indices, is_by_point: false })
}
