//! Work that nobody has asked for yet, which the next eval takes along.

use std::sync::{Arc, Mutex};

use super::{engine::Engine, recovery::Work};
use crate::{ErrorKind, Result, Shareable, base::lock, device::Node};

pub(crate) trait Deferred: Shareable {
    /// `None` if nothing wants it any more.
    fn node(&self) -> Option<Arc<Node>>;

    /// Whether it has a value to go back to, should it meet a bad index.
    fn can_roll_back(&self) -> bool {
        false
    }

    fn roll_back(&self) {}
}

impl<F: Fn() -> Option<Arc<Node>> + Shareable> Deferred for F {
    fn node(&self) -> Option<Arc<Node>> {
        self()
    }
}

pub(super) type Backlog = Mutex<Vec<Box<dyn Deferred>>>;

/// What an eval has taken. If that is cancelled or dropped, it is left for the next.
struct Taken<'a>(Vec<Box<dyn Deferred>>, &'a Backlog);

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        lock(self.1).append(&mut self.0);
    }
}

impl Engine {
    pub async fn eval_with_deferred(&mut self, roots: &[&Arc<Node>]) -> Result<()> {
        let status = self.status.clone();
        let mut taken = Taken(std::mem::take(&mut *lock(&status.deferred)), &status.deferred);
        let outcome = self.eval_along(roots, &taken.0).await;
        if !outcome.as_ref().is_err_and(|it| matches!(it.kind(), ErrorKind::Cancelled)) {
            taken.0.clear();
        }
        outcome
    }

    async fn eval_along(
        &mut self,
        roots: &[&Arc<Node>],
        deferred: &[Box<dyn Deferred>],
    ) -> Result<()> {
        let nodes: Vec<Arc<Node>> = deferred.iter().filter_map(|work| work.node()).collect();
        let all: Vec<_> = roots.iter().copied().chain(&nodes).collect();
        let Err(error) = self.perform(Work::Eval(&all)).await else { return Ok(()) };
        if nodes.is_empty() || matches!(error.kind(), ErrorKind::Cancelled) {
            return Err(error);
        }
        for work in deferred.iter().filter(|work| work.can_roll_back()) {
            let Some(node) = work.node() else { continue };
            if self.perform(Work::Eval(&[&node])).await.is_err_and(|it| it.is_due_to_data()) {
                work.roll_back();
            }
        }
        // A fault in work that was only taken along is for whoever reads that work.
        match self.perform(Work::Eval(roots)).await {
            Err(later) if matches!(later.kind(), ErrorKind::Lost(_)) => Err(error),
            outcome => outcome.map(drop),
        }
    }
}
