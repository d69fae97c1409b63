//! Times the candidates of one dispatch, just before it runs. They work on its real inputs and write
//! to its real outputs, so a trial takes nothing from the memory budget.

use std::time::Duration;

use half::{bf16, f16};
use web_time::Instant;

use super::{
    Gpu,
    kernels::{Candidate, candidates, shader_for},
    launch::Launch,
    tuner::class_of,
};
use crate::{
    DType, MatmulPrecision, Result,
    base::MIB,
    executor::{Binding, Pace},
    ir::{
        graph::Word,
        program::{Access, Dispatch, Kernel, Store},
    },
};

/// Larger results take too long to read back and compare.
const MAX_RESULT_BYTES: u64 = 64 * MIB;
/// A kernel is repeated for about so long, so that the wait for it counts for little.
const SAMPLE: Duration = Duration::from_millis(2);
/// A candidate must beat the default by this factor, which is above the noise.
const MARGIN: f64 = 1.05;

fn bytes_of(access: &Access) -> u64 {
    access.dtype.bytes(access.view.runs.iter().map(|run| run.0).product())
}

/// Whether it can run many times with the same effect, which can be read back.
pub(super) fn is_repeatable(dispatch: &Dispatch) -> bool {
    let reads = dispatch.reads();
    dispatch.epilogue.stores.iter().all(|store @ Store { to, .. }| {
        store.shift().is_none()
            && (to.view.is_dense()
                && to.view.offset == Word::from(0)
                && !reads.contains(&to.buffer))
            && (bytes_of(to).is_multiple_of(4) && bytes_of(to) <= MAX_RESULT_BYTES)
    })
}

fn floats(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f32> + Clone {
    let size = if dtype.is_complex() { 4 } else { dtype.size() };
    bytes.chunks(size).map(move |bytes| match dtype {
        DType::F64 => bytemuck::pod_read_unaligned::<f64>(bytes) as f32,
        DType::F16 => f16::from_bits(bytemuck::pod_read_unaligned(bytes)).to_f32(),
        DType::BF16 => bf16::from_bits(bytemuck::pod_read_unaligned(bytes)).to_f32(),
        _ => bytemuck::pod_read_unaligned(bytes),
    })
}

/// A wrong kernel could well give NaN too, or all zeros.
fn is_telling(results: &[u8], dtype: DType) -> bool {
    results.iter().any(|&it| it != 0)
        && !(dtype.is_inexact() && floats(results, dtype).any(f32::is_nan))
}

/// Floats may differ by a share of the largest of them, and other elements not at all.
fn agree(wanted: &[u8], got: &[u8], dtype: DType, tolerance: f32) -> bool {
    if wanted == got || !dtype.is_inexact() {
        return wanted == got;
    }
    let [wanted, got] = [wanted, got].map(|it| floats(it, dtype));
    let largest = wanted.clone().map(f32::abs).filter(|it| it.is_finite()).fold(0.0, f32::max);
    let allowed = largest * if dtype.size() >= 4 { tolerance } else { tolerance.max(1e-2) };
    wanted.zip(got).all(|(a, b)| a == b || (a - b).abs() <= allowed)
}

struct Trial<'a> {
    gpu: &'a mut Gpu,
    dispatch: &'a Dispatch,
    buffers: &'a [Binding],
    arguments: &'a [u32],
}

impl Gpu {
    pub(super) async fn try_candidates(
        &mut self,
        dispatch: &Dispatch,
        default: &Launch,
        (buffers, arguments): (&[Binding], &[u32]),
    ) -> Result<()> {
        self.wait_until_idle().await?;
        let (started, compile_time) = (Instant::now(), self.pipelines.compile_time);
        let all = candidates(dispatch, &self.abilities);
        let deadline = started + self.tuner.time_left();
        let mut trial = Trial { gpu: self, dispatch, buffers, arguments };
        let best = trial.fastest(default, &all, deadline).await;
        self.pipelines.compile_time = compile_time;
        let class = class_of(dispatch, &all);
        self.tuner.trial_of(class.clone()).mark_done();
        if let Ok(Some(best)) = best {
            self.tuner.record(class, best);
            // Launches that were built with the default are good as long as it wins.
            self.generation += u64::from(best != all[0]);
        }
        self.tuner.time += started.elapsed();
        best.map(drop)
    }
}

impl Trial<'_> {
    /// `None` if the time ran out, or these inputs cannot show whether a candidate is right.
    async fn fastest(
        &mut self,
        default: &Launch,
        all: &[Candidate],
        deadline: Instant,
    ) -> Result<Option<Candidate>> {
        let wanted = self.results(default).await?;
        let dtypes = self.dispatch.epilogue.stores.iter().map(|it| it.to.dtype);
        if !wanted.iter().zip(dtypes).all(|(results, dtype)| is_telling(results, dtype)) {
            return Ok(None);
        }
        let mut best = (all[0], self.seconds(default, f64::INFINITY).await? / MARGIN);
        let is_exact = match &self.dispatch.kernel {
            Kernel::Matmul(it) => it.precision == MatmulPrecision::Highest,
            Kernel::Joint(all) => all[0].0.precision == MatmulPrecision::Highest,
            Kernel::Attention(it) => it.narrowed.is_none(),
            Kernel::AttentionBackward(it) => !it.pass.is_narrowed,
            _ => true,
        };
        let tolerance = if is_exact { 1e-4 } else { 2e-2 };
        for &candidate in &all[1..] {
            if Instant::now() > deadline {
                return Ok(None);
            }
            let Some(launch) = self.compile(candidate).await else { continue };
            let got = self.results(&launch).await?;
            let mut stores = self.dispatch.epilogue.stores.iter().zip(wanted.iter().zip(&got));
            if !stores.all(|(store, (wanted, got))| agree(wanted, got, store.to.dtype, tolerance)) {
                let name = self.dispatch.name();
                tracing::info!(target: "coracle::tuning", "{name} by {candidate:?} gives other results");
                continue;
            }
            let seconds = self.seconds(&launch, best.1).await?;
            best = if seconds < best.1 { (candidate, seconds) } else { best };
        }
        // The default may have been timed while something else had the GPU.
        let is_confirmed =
            best.0 == all[0] || best.1 * MARGIN < self.seconds(default, f64::INFINITY).await?;
        Ok(Some(if is_confirmed { best.0 } else { all[0] }))
    }

    /// A candidate that the driver refuses is passed over, and does the device no harm.
    async fn compile(&mut self, candidate: Candidate) -> Option<Launch> {
        let Gpu { pipelines, context, abilities, .. } = &mut *self.gpu;
        let shader = shader_for(self.dispatch, candidate, abilities).ok()?;
        let pipeline = pipelines.try_get(context, &shader.variant, &shader.writable).await.ok()?;
        let launch = Launch::new(pipeline, shader, self.dispatch.effort());
        #[cfg(feature = "faults")]
        let launch = if self.gpu.spoils_candidates { launch.spoilt() } else { launch };
        Some(launch)
    }

    /// The outputs are filled with NaN first, so that an element which is left out shows.
    async fn results(&mut self, launch: &Launch) -> Result<Vec<Vec<u8>>> {
        let outputs = self.dispatch.epilogue.stores.iter().map(|store| &store.to);
        let buffer = |to: &Access| self.buffers[to.buffer].lease().on_gpu();
        for to in outputs.clone() {
            let poison = vec![0xff; bytes_of(to) as usize];
            self.gpu.queue.upload(&self.gpu.context, &poison, buffer(to), 0).await?;
        }
        self.gpu.launch(launch, (self.buffers, self.arguments), Pace::default()).await?;
        let mut results = Vec::new();
        for to in outputs {
            self.gpu.queue.download(&self.gpu.context, buffer(to), bytes_of(to)).await?;
            results.extend(self.gpu.queue.collect(&self.gpu.context, true).await?);
        }
        Ok(results)
    }

    /// The best of a few samples. It gives up on one that is far from `to_beat`.
    async fn seconds(&mut self, launch: &Launch, to_beat: f64) -> Result<f64> {
        let (mut repeats, mut best) = (1, f64::INFINITY);
        for _ in 0..4 {
            let started = Instant::now();
            for _ in 0..repeats {
                self.gpu.launch(launch, (self.buffers, self.arguments), Pace::default()).await?;
            }
            self.gpu.wait_until_idle().await?;
            let took = started.elapsed();
            best = best.min(took.as_secs_f64() / f64::from(repeats));
            if took > 50 * SAMPLE || (took > SAMPLE && best > 2.0 * to_beat) {
                break;
            }
            repeats = ((SAMPLE.as_secs_f64() / best) as u32).clamp(1, 100);
        }
        Ok(best)
    }
}
