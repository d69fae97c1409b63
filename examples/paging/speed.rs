//! The speed and the traffic of one training step, against the budget.

use anyhow::{Context, Result, ensure};
use coracle::{ByteSize, Device, DeviceChoice};
use coracle_native::{Wait, native_options};
use serde_json::Value;

use crate::training::{Training, Work};

const SHARES: [f64; 5] = [1.0, 0.75, 0.5, 0.25, 0.125];
/// What copies reach on PCIe 4.0 x16, whose raw rate is 31.5 GB/s.
const PCIE_4_BYTES_PER_SECOND: f64 = 25e9;

pub struct Point {
    /// Of the memory that the step wants.
    pub share: f64,
    pub budget: ByteSize,
    pub seconds: f64,
    /// The bytes that the pager moved, the least that any could, and what LRU would.
    pub traffic: [u64; 3],
}

/// The peak of warm steps with no more kept for reuse than they need.
fn wanted_memory(training: &mut Training) -> Result<u64> {
    training.step()?;
    training.step()?;
    // The buffers for transfers shrink with the budget.
    training.device.set_budget(ByteSize(training.device.stats().peak)).wait()?;
    training.device.release_memory(None);
    training.device.reset_peaks().wait();
    ensure!(training.step()?.traffic == 0, "it does not fit this GPU unpaged; lower --batch");
    Ok(training.device.stats().peak)
}

/// The bounds that a profile of one step gives for its plans.
fn bounds(training: &mut Training) -> Result<[u64; 2]> {
    training.device.start_profile().wait();
    training.step()?;
    let trace: Value =
        serde_json::from_str(&training.device.finish_profile().wait().unwrap_or_default())?;
    let events = trace["traceEvents"].as_array().context("the profile has no events")?;
    Ok(["least_traffic", "lru_traffic"]
        .map(|key| events.iter().filter_map(|it| it["args"][key].as_u64()).sum()))
}

pub fn measure(work: Work, choice: DeviceChoice, repeats: u32) -> Result<Vec<Point>> {
    let start = |budget| {
        Training::new(work, Device::open(native_options(choice).gpu_memory(budget)).wait()?)
    };
    let mut runs = vec![start(None)?];
    let wanted = wanted_memory(&mut runs[0])?;
    println!("{work:?} on {} wants {}", runs[0].device.info(), ByteSize(wanted));
    let budgets = SHARES.map(|share| ByteSize((wanted as f64 * share) as u64));
    for budget in &budgets[1..] {
        let mut training = start(Some(*budget))?;
        // The first two steps compile.
        (0..2).try_for_each(|_| training.step().map(drop))?;
        runs.push(training);
    }

    // The budgets take turns, so that a machine whose speed drifts treats them alike.
    let mut steps: Vec<Vec<_>> = runs.iter().map(|_| Vec::new()).collect();
    for _ in 0..repeats {
        for (training, steps) in runs.iter_mut().zip(&mut steps) {
            steps.push(training.step()?);
        }
    }
    let point = |(at, training)| {
        let steps: &mut Vec<crate::training::Step> = &mut steps[at];
        steps.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let (median, [least, lru]) = (&steps[steps.len() / 2], bounds(training)?);
        let traffic = [median.traffic, least, lru];
        Ok(Point { share: SHARES[at], budget: budgets[at], seconds: median.seconds, traffic })
    };
    runs.iter_mut().enumerate().map(point).collect()
}

pub fn print(points: &[Point]) {
    println!("| Budget | Share | Step | Speed | Moved | Lower bound | LRU | On PCIe 4 |");
    println!("|---|---|---|---|---|---|---|---|");
    for Point { share, budget, seconds, traffic } in points {
        let (speed, [moved, least, lru]) =
            (100.0 * points[0].seconds / seconds, traffic.map(ByteSize));
        let on_bus = 1e3 * moved.0 as f64 / PCIE_4_BYTES_PER_SECOND;
        println!(
            "| {budget} | {}% | {seconds:.2} s | {speed:.0}% | {moved} | {least} | {lru} | {on_bus:.0} ms |",
            100.0 * share
        );
    }
}
