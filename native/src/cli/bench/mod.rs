//! `coracle bench`. Each figure is the median of timed runs that follow untimed ones, and each run
//! ends when the device has finished. Compiling and tuning shaders is left out.

mod kernels;
mod models;
mod synthetic;

use std::time::Instant;

use crate::Wait;
use anyhow::Result;
use coracle::{Device, DeviceKind, ErrorKind, models::LanguageModel};
use serde_json::{Map, json};

use crate::cli::{
    arguments::Bench,
    output::{note, print_line, print_result},
    reply::setup_time,
    setup,
};

const MIN_RUN_SECONDS: f64 = 0.03;

struct Report<'a> {
    arguments: &'a Bench,
    device: Device,
    json: bool,
    results: Map<String, serde_json::Value>,
    uploaded_last_step: u64,
}

pub fn run(arguments: &Bench, device: &Device, json: bool) -> Result<()> {
    let (results, uploaded_last_step) = (Map::new(), 0);
    let mut report =
        Report { arguments, device: device.clone(), json, results, uploaded_last_step };
    let (info, version) = (device.info(), env!("CARGO_PKG_VERSION"));
    let (system, processor) = (std::env::consts::OS, std::env::consts::ARCH);
    report.heading(
        format!("coracle {version} on {system} {processor}; {info} {}", info.driver).trim_end(),
    )?;
    if info.kind == DeviceKind::SoftwareGpu {
        report.heading("This is a software adapter: its figures say little about a real GPU.")?;
    }
    if let Some(name) = &arguments.model {
        let files = setup::quantised(setup::hub().open(name)?, arguments.quantize)?;
        report.heading(name)?;
        report.generation(&LanguageModel::load(&files, device).wait()?)?;
    } else {
        // The model comes first, so that its first token finds no shader compiled.
        for measure in [
            Report::plain_model,
            Report::quantised_model,
            Report::paged_model,
            Report::training,
            Report::arithmetic,
            Report::bandwidth,
            Report::overheads,
            Report::transfers,
        ] {
            measure(&mut report).or_else(|error| {
                match error.downcast_ref().map(coracle::Error::kind) {
                    Some(ErrorKind::Budget { .. }) if !report.results.is_empty() => {
                        note(format!("the rest of this part is left out: {error}"));
                        Ok(())
                    }
                    _ => Err(error),
                }
            })?;
        }
    }
    if json {
        print_result(report.results.into(), device, report.uploaded_last_step)?;
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Report<'_> {
    /// Larger work would take minutes on anything else.
    fn is_real_gpu(&self) -> bool {
        self.device.info().kind < DeviceKind::SoftwareGpu
    }

    fn heading(&self, text: &str) -> Result<()> {
        if self.json { Ok(()) } else { print_line(text) }
    }

    fn record(&mut self, key: &str, label: &str, value: f64, unit: &str) -> Result<()> {
        self.results.insert(key.into(), json!(value));
        self.heading(&format!("  {label:<44}{value:>10.1} {unit}"))
    }

    fn time<T>(&self, work: impl FnOnce() -> coracle::Result<T>) -> Result<f64> {
        let (before, started) = (setup_time(&self.device.stats()), Instant::now());
        work()?;
        let elapsed = started.elapsed();
        Ok(elapsed.saturating_sub(setup_time(&self.device.stats()) - before).as_secs_f64())
    }

    /// For one call of `work`, in runs of `calls`.
    fn seconds_in_runs_of(
        &self,
        calls: usize,
        repeats: usize,
        work: &mut dyn FnMut() -> coracle::Result<()>,
    ) -> Result<f64> {
        let mut run = || {
            let all = || {
                (0..calls).try_for_each(|_| work()).and_then(|()| self.device.synchronize().wait())
            };
            Ok(self.time(all)? / calls as f64)
        };
        run()?;
        Ok(median((0..repeats).map(|_| run()).collect::<Result<_>>()?))
    }

    /// Short work is repeated within a run, so that the wait at its end counts for little.
    fn seconds(&self, mut work: impl FnMut() -> coracle::Result<()>) -> Result<f64> {
        let calls = MIN_RUN_SECONDS / self.seconds_in_runs_of(1, 1, &mut work)?;
        self.seconds_in_runs_of(calls.ceil() as usize, self.arguments.repeats, &mut work)
    }
}
