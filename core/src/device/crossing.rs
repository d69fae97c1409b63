//! Copies from one device to another. They go through the host, shard by shard, before the eval that
//! needs them. So do errands, which are work whose form depends on data.

use std::sync::Arc;

use super::{Device, recovery::Work};
use crate::{
    BoxFuture, Result,
    base::lock,
    device::{Node, NodeView, lazy::Crossing},
    storage::{Home, Shard, Value},
};

/// A device has one only once something is sent to it. So the others never search their graphs, and
/// a program that sends nothing does not link this file.
pub(super) type Receiver = for<'a> fn(&'a Device, &'a [&'a Arc<Node>]) -> BoxFuture<'a, Result<()>>;

impl Device {
    /// A node on this device that will hold what `source` does.
    pub(crate) fn expect(&self, source: &NodeView, from: &Self) -> Arc<Node> {
        self.0.receiver.get_or_init(|| receive);
        let crossing = Crossing {
            sources: vec![source.clone()],
            from: from.clone(),
            to: self.clone(),
            errand: None,
        };
        Node::awaiting(crossing, source.node.dtype, source.node.len)
    }
}

#[cfg(feature = "models")]
impl Device {
    /// A node of so many f32 that an errand will make.
    pub(crate) fn expect_errand(
        &self,
        errand: Arc<dyn super::Errand>,
        sources: Vec<NodeView>,
        len: usize,
    ) -> Arc<Node> {
        self.0.receiver.get_or_init(|| receive);
        let crossing =
            Crossing { sources, from: self.clone(), to: self.clone(), errand: Some(errand) };
        Node::awaiting(crossing, crate::DType::F32, len)
    }

    /// The eval for an errand. It takes no deferred work along, since that may wait for this very errand.
    pub(crate) async fn eval_apart(&self, roots: Vec<Arc<Node>>) -> Result<()> {
        copy_all(&Vec::from_iter(&roots), &mut Vec::new()).await?;
        self.submit(|engine| {
            Box::pin(async move { engine.perform(Work::Eval(&Vec::from_iter(&roots))).await })
        })
        .await
        .map(drop)
    }

    /// How many runs it has begun, and the bytes that it can take before it has to evict.
    pub(crate) async fn runs_and_room(&self) -> (u64, u64) {
        self.in_turn(|engine| (engine.runner.runs, engine.runner.room())).await
    }
}

/// Makes the copies that an eval of `roots` needs, and those of the work that it takes along.
fn receive<'a>(device: &'a Device, roots: &'a [&'a Arc<Node>]) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let mut senders = Vec::new();
        copy_all(roots, &mut senders).await?;
        let deferred: Vec<_> =
            lock(&device.0.status.deferred).iter().filter_map(|it| it.node()).collect();
        // A fault in work that is only taken along is for whoever reads that work.
        let _ = copy_all(&deferred.iter().collect::<Vec<_>>(), &mut senders).await;
        drop(deferred);
        // Gradients would pile up unevaluated on a device whose results are only ever sent on.
        for sender in senders.iter().filter(|&it| it != device) {
            let _ = sender.eval(&[]).await;
        }
        Ok(())
    })
}

async fn copy_all(roots: &[&Arc<Node>], senders: &mut Vec<Device>) -> Result<()> {
    for node in Node::crossings_behind(roots) {
        let Some(crossing) = node.crossing() else { continue };
        let outcome = match &crossing.errand {
            Some(errand) => errand.run(&crossing.sources).await,
            None => {
                copy(&crossing.sources[0].node, &crossing.from, &crossing.to).await.map(Arc::new)
            }
        };
        crossing.to.in_turn(move |_| settle(&node, outcome)).await?;
        senders.extend((!senders.contains(&crossing.from)).then(|| crossing.from.clone()));
    }
    Ok(())
}

/// It waits for its turn, since another thread may have made the same copy, and be running on it.
fn settle(node: &Node, copied: Result<Arc<Value>>) -> Result<()> {
    match copied {
        _ if node.crossing().is_none() => {}
        Ok(value) => node.share_value(value),
        Err(error) => {
            if error.is_due_to_data() {
                node.set_error(error.clone());
            }
            return Err(error);
        }
    }
    Ok(())
}

async fn copy(source: &Arc<Node>, from: &Device, to: &Device) -> Result<Value> {
    // It takes no deferred work along, since that may wait for this very copy.
    let root = source.clone();
    from.submit(|engine| Box::pin(async move { engine.perform(Work::Eval(&[&root])).await }))
        .await?;
    if source.doubt.is_some() {
        from.await_verdicts().await?;
        // Its readers get the error from the copy. That of another call is left for the next read.
        source.check_doubt().inspect_err(|_| _ = from.tell())?;
    }
    let (value, mut shards) = (source.evaluated()?, Vec::new());
    for shard in &value.shards {
        let home = match shard.home() {
            Some(home) => home,
            None => {
                let bytes = from.download(std::slice::from_ref(shard)).await?;
                Home { source: to.store(bytes).await?, offset: 0 }
            }
        };
        shards.push(Shard::new(shard.bytes, Some(home)));
    }
    let source = if let [whole] = &shards[..] { whole.home() } else { None };
    Ok(Value { source, cuts: value.cuts.clone(), shards, ..*value })
}
