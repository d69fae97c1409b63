//! Times each step of a run, as events in the Chrome trace format, which Perfetto reads.

use std::time::Instant;

use serde_json::{Value, json};

use super::{Runner, runner::Run};
use crate::{Result, compiler::Bounds, ir::plan::Step};

/// Later events are dropped. This is about as much as Perfetto opens.
const MAX_BYTES: usize = 1 << 30;
const TRACKS: [&str; 3] = ["plans", "kernels", "transfers"];

pub(crate) struct Profile {
    start: Instant,
    /// Each is followed by a comma.
    events: String,
    /// The count of uploaded bytes at the last event.
    uploaded: u64,
}

impl Profile {
    fn push(&mut self, mut event: Value, at: Instant) {
        if self.events.len() < MAX_BYTES {
            event["ts"] = json!((at - self.start).as_secs_f64() * 1e6);
            event["pid"] = json!(1);
            self.events += &format!("{event},\n");
        }
    }

    pub fn into_json(self) -> String {
        let names = TRACKS.iter().enumerate().map(|(track, name)| {
            json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}})
                .to_string()
        });
        format!(
            "{{\"traceEvents\": [\n{}{}\n]}}\n",
            self.events,
            names.collect::<Vec<_>>().join(",\n")
        )
    }
}

impl Runner {
    pub fn start_profile(&mut self) {
        let (start, events) = (Instant::now(), String::new());
        self.profile = Some(Profile { start, events, uploaded: self.uploaded });
    }

    /// The time at which the run starts, if it is profiled.
    pub(super) fn profile_plan(&mut self, run: &Run<'_>) -> Option<Instant> {
        let room = self.limit();
        let (profile, plan) = (self.profile.as_mut()?, &run.compiled.plan);
        let Bounds { least, lru } = Bounds::of(&run.compiled.program, room);
        let args = json!({
            "bytes": plan.bytes,
            "uploads": plan.uploads,
            "downloads": plan.downloads,
            "least_traffic": least,
            "lru_traffic": lru,
        });
        profile.push(json!({"ph": "i", "name": "plan", "tid": 0, "args": args}), Instant::now());
        profile.uploaded = self.uploaded;
        Some(Instant::now())
    }

    /// Waits for a step, or with `None` for the evictions and uploads before the first.
    pub(super) async fn profile_step(
        &mut self,
        run: &Run<'_>,
        step: Option<&Step>,
        started: Option<Instant>,
    ) -> Result<()> {
        let (Some(profile), Some(started)) = (&mut self.profile, started) else { return Ok(()) };
        self.executor.synchronize().await?;
        let uploaded = self.uploaded - std::mem::replace(&mut profile.uploaded, self.uploaded);
        let (name, track, args) = match step {
            Some(&Step::Dispatch(at)) => {
                let dispatch = &run.compiled.program.dispatches[at];
                (dispatch.name(), 1, json!({"kernel": dispatch.kernel.to_string()}))
            }
            Some(Step::OnHost(_)) => ("update on the host", 1, json!({})),
            Some(&Step::Download(buffer)) => ("download", 2, json!({"bytes": run.bytes(buffer)})),
            Some(_) if uploaded == 0 => return Ok(()),
            Some(_) => ("upload", 2, json!({"bytes": uploaded})),
            None => ("make resident", 2, json!({"bytes": uploaded})),
        };
        let took = started.elapsed().as_secs_f64() * 1e6;
        profile.push(
            json!({"ph": "X", "name": name, "tid": track, "dur": took, "args": args}),
            started,
        );
        if track == 2 {
            let [host, spill] = self.tiers.stats().map(|tier| tier.in_use);
            let args = json!({"device": self.pool.leased(), "host": host, "spill": spill});
            profile
                .push(json!({"ph": "C", "name": "resident bytes", "args": args}), Instant::now());
        }
        Ok(())
    }
}
