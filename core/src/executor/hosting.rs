//! The dispatches that a plan leaves to the host.
//!
//! They go in batches. The host does one while the GPU works towards the next, so neither waits for the other.

use std::sync::Arc;

use super::{Binding, Delivery, Runner, cpu, runner::Run};
use crate::{
    ByteSource, Result,
    base::MIB,
    ir::{
        plan::Step,
        program::{BufferId, Source},
    },
    storage::{Extent, Home},
};

/// The results of a batch. Their old values are held too, until it is done.
const BATCH_BYTES: u64 = 32 * MIB;

enum Task {
    /// With the memory for each of its results, where that is within the GPU's reach.
    Dispatch(usize, Vec<Option<Extent>>),
    Discard(BufferId),
}

#[derive(Default)]
pub(super) struct HostWork {
    open: Vec<Task>,
    open_bytes: u64,
    /// The batch before. Once the delivery comes, its operands are there, and the GPU is done with its results' memory.
    sent: Option<(Vec<Task>, Delivery)>,
}

impl Runner {
    pub(super) async fn leave_to_host(&mut self, step: &Step, run: &mut Run<'_>) -> Result<()> {
        let task = match *step {
            Step::OnHost(at) => {
                let sizes: Vec<_> = run.result_sizes(at).collect();
                run.host_work.open_bytes += sizes.iter().sum::<u64>();
                Task::Dispatch(at, sizes.into_iter().map(|it| self.extent(it, false)).collect())
            }
            Step::Discard(buffer) => Task::Discard(buffer),
            _ => unreachable!("the device takes the other steps"),
        };
        run.host_work.open.push(task);
        let most = self.tiers.stats()[0].budget.map_or(BATCH_BYTES, |it| BATCH_BYTES.min(it / 32));
        match self.profile {
            Some(_) => self.finish_host_work(run).await,
            None if run.host_work.open_bytes >= most => self.next_batch(run).await,
            None => Ok(()),
        }
    }

    pub(super) async fn finish_host_work(&mut self, run: &mut Run<'_>) -> Result<()> {
        while !run.host_work.open.is_empty() || run.host_work.sent.is_some() {
            self.next_batch(run).await?;
        }
        Ok(())
    }

    /// Sends off what the open batch waits for, and does the batch before.
    async fn next_batch(&mut self, run: &mut Run<'_>) -> Result<()> {
        let HostWork { open, sent, .. } = std::mem::take(&mut run.host_work);
        if let Some(bus) = self.executor.bus().filter(|_| !open.is_empty()) {
            run.host_work.sent = Some((open, bus.fence().await?));
        }
        let Some((tasks, fence)) = sent else { return Ok(()) };
        fence.arrival().await?;
        for task in tasks {
            match task {
                Task::Dispatch(at, results) => self.dispatch_on_host(at, results, run).await?,
                Task::Discard(buffer) => drop(self.home_of(buffer, run).await?.take()),
            }
        }
        Ok(())
    }

    async fn dispatch_on_host(
        &mut self,
        at: usize,
        results: Vec<Option<Extent>>,
        run: &mut Run<'_>,
    ) -> Result<()> {
        let original = &run.compiled.program.dispatches[at];
        let (mut dispatch, reads, mut bindings) = (original.clone(), original.reads(), Vec::new());
        for &buffer in &reads {
            let home = self
                .home_of(buffer, run)
                .await?
                .clone()
                .expect("the plan stores what the host reads");
            // What the host has made itself lacks the buffer's padding.
            let bytes = run.bytes(buffer).min(home.source.size() - home.offset);
            bindings.push(Binding::AtHome(in_memory(home, bytes).await?, bytes));
        }
        for instruction in &mut dispatch.epilogue.expr.instructions {
            if let Source::Load(access) = &mut instruction.source {
                access.buffer = reads.partition_point(|&it| it < access.buffer);
            }
        }
        let mut written = Vec::new();
        for ((store, extent), bytes) in
            dispatch.epilogue.stores.iter_mut().zip(results).zip(run.result_sizes(at))
        {
            let extent = Arc::new(extent.map_or_else(|| Extent::apart(bytes), Ok)?);
            written.push((std::mem::replace(&mut store.to.buffer, bindings.len()), extent.clone()));
            bindings.push(Binding::Fresh(extent));
        }
        cpu::run_alone(&dispatch, &bindings, &run.operands.arguments)?;
        for binding in bindings {
            if let Binding::AtHome(home, _) = binding {
                home.source.check_unchanged()?;
            }
        }
        // The old values make room for the new.
        written.iter().for_each(|(buffer, _)| run.homes[*buffer] = None);
        for (buffer, extent) in written {
            run.homes[buffer] = Some(match extent.is_within_reach() {
                true => self.tiers.hold_reserved(extent),
                false => self.hold(extent.read(0..extent.size()).await?.into_owned()).await?,
            });
        }
        Ok(())
    }
}

impl Run<'_> {
    fn result_sizes(&self, dispatch: usize) -> impl Iterator<Item = u64> {
        let stores = self.compiled.program.dispatches[dispatch].epilogue.stores.iter();
        stores.map(|it| it.to.dtype.bytes(it.to.view.runs.iter().map(|run| run.0).product()))
    }
}

/// The same bytes, where kernels can read them.
async fn in_memory(home: Home, bytes: u64) -> Result<Home> {
    if home.mapped().is_some_and(|it| it.as_ptr().cast::<u64>().is_aligned()) {
        return Ok(home);
    }
    let copy = Extent::apart(bytes)?;
    let data = home.read(0..bytes).await?;
    // SAFETY: nothing else knows of the copy yet.
    unsafe { &mut *copy.as_ptr() }.copy_from_slice(&data);
    home.source.check_unchanged()?;
    Ok(Home { source: Arc::new(copy), offset: 0 })
}
