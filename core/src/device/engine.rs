//! One eval, from tracing the graph to storing its results, with programs cached in between.

use std::{collections::hash_map::Entry, sync::Arc};

use rustc_hash::FxHashMap;

use crate::{
    Result, Stats,
    executor::{Compiled, Executor},
    graph::{Graph, Node, Trace},
    program::{Target, lower},
    sort::sort_by_number,
};

/// When there are more, the half that was used longest ago is dropped.
const MAX_PROGRAMS: usize = 256;

pub(super) struct Engine {
    pub executor: Box<dyn Executor>,
    target: Target,
    /// Each with the number of the eval that last used it.
    programs: FxHashMap<Graph, (Compiled, u64)>,
    evals: u64,
    programs_built: u64,
    dispatches: u64,
}

impl Engine {
    pub fn new(executor: Box<dyn Executor>, target: Target) -> Self {
        let programs = FxHashMap::default();
        Self { executor, target, programs, evals: 0, programs_built: 0, dispatches: 0 }
    }

    pub fn stats(&self) -> Stats {
        Stats {
            programs_built: self.programs_built,
            dispatches: self.dispatches,
            ..self.executor.stats()
        }
    }

    pub async fn eval(&mut self, roots: &[&Arc<Node>]) -> Result<()> {
        let (graph, trace) = Trace::of(roots)?;
        if graph.nodes.iter().all(|node| node.op().is_none() || node.is_generated()) {
            return Ok(());
        }
        self.evals += 1;
        self.forget_old_programs();
        let (compiled, last_used) = match self.programs.entry(graph) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let program = lower(entry.key(), self.target)?;
                tracing::debug!(target: "coracle::program", "\n{program}");
                self.programs_built += 1;
                entry.insert((Compiled::new(program), 0))
            }
        };
        *last_used = self.evals;

        let buffers = self.executor.run(compiled, &trace).await?;
        self.dispatches += compiled.program.dispatches.len() as u64;
        for &(node, buffer) in &compiled.program.outputs {
            trace.settle(node, buffers[buffer].clone().expect("an output is resident"));
        }
        Ok(())
    }

    fn forget_old_programs(&mut self) {
        if self.programs.len() > MAX_PROGRAMS {
            let mut uses: Vec<u64> = self.programs.values().map(|&(_, used)| used).collect();
            sort_by_number(&mut uses, |&used| used);
            let median = uses[MAX_PROGRAMS / 2];
            self.programs.retain(|_, (_, used)| *used >= median);
        }
    }
}
