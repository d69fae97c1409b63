//! A self-test of a device: every kernel candidate against plain f64 loops, the faults that drivers
//! are known for, and the error of each [`MatmulPrecision`](crate::MatmulPrecision).
//!
//! ```
//! use coracle::{DeviceChoice, DeviceOptions, check::Check};
//!
//! # pollster::block_on(async {
//! let check = Check::new(DeviceOptions::new(DeviceChoice::Cpu)).only("softmax");
//! let report = check.run(|line| println!("{line}")).await?;
//! assert_eq!(report.failed, 0, "{report}");
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```

mod attention;
mod case;
mod doubles;
mod drivers;
mod geometric;
#[cfg(feature = "faults")]
mod listing;
mod precision;
mod products;
mod report;
mod rows;
mod windows;

pub use report::{Finding, PrecisionRow, Report, Verdict};

use self::case::{Case, Sample};
use crate::{
    Device, DeviceKind, DeviceOptions, ErrorKind, KernelStyle, Result, base::require,
    executor::Taken,
};

/// The settings of a self-test. It opens devices of its own, so that a fault harms no other.
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    options: DeviceOptions,
    only: String,
}

struct Session<'a, F> {
    options: DeviceOptions,
    device: Device,
    report: Report,
    on_line: &'a mut F,
}

impl Check {
    /// A software adapter runs both families of kernels, unless the options name one.
    pub fn new(options: DeviceOptions) -> Self {
        Self { options: options.autotune(false), only: String::new() }
    }

    /// Keeps to the checks whose name holds this text.
    pub fn only(self, text: &str) -> Self {
        Self { only: text.into(), ..self }
    }

    /// Takes about a minute, and passes on each line of the report as it is known. A check that
    /// fails is in the report, and is no error.
    pub async fn run(self, mut on_line: impl FnMut(&str)) -> Result<Report> {
        let Self { options, only } = self;
        let is_wanted = |name: &str| name.contains(only.trim());
        let mut cases: Vec<Case> = [
            rows::cases,
            products::cases,
            attention::cases,
            windows::cases,
            geometric::cases,
            doubles::cases,
            drivers::cases,
        ]
        .iter()
        .flat_map(|list| list())
        .collect();
        cases.retain(|case| is_wanted(&case.name));
        let wants_precision = is_wanted(precision::NAME) || only.starts_with(precision::NAME);
        require!(
            !cases.is_empty() || is_wanted(drivers::NAME) || wants_precision,
            "check",
            "no check has \"{only}\" in its name"
        );

        let device = Device::open(options.clone()).await?;
        let info = device.info().clone();
        let options = DeviceOptions { choice: info.id, ..options };
        let report = Report::new(&info, &mut on_line);
        let mut session = Session { options, device, report, on_line: &mut on_line };
        let families: &[_] = match (info.kind, session.options.kernels) {
            (DeviceKind::SoftwareGpu, None) => {
                &[Some(KernelStyle::Software), Some(KernelStyle::Hardware)]
            }
            _ => &[None],
        };
        for &family in families {
            if let Some(style) = family {
                session.options.kernels = Some(style);
                session.reopen().await?;
                session.say(&format!("\n{style:?} kernels:"));
            }
            let has_f64 = crate::base::HAS_F64 && session.device.target().has_f64;
            for case in cases.iter().filter(|it| has_f64 || !it.needs_f64) {
                session.all_candidates(case).await?;
            }
        }
        if is_wanted(drivers::NAME) && info.kind != DeviceKind::Cpu {
            session.probe_driver().await?;
        }
        if wants_precision {
            session.measure_precision().await?;
        }
        let Report { passed, failed, .. } = session.report;
        session.say(&format!("\n{passed} passed, {failed} failed"));
        session.report.stats = session.device.stats();
        Ok(session.report)
    }
}

impl<F: FnMut(&str)> Session<'_, F> {
    fn say(&mut self, line: &str) {
        self.report.say(line, self.on_line);
    }

    fn record(&mut self, name: &str, kernels: String, verdict: Verdict, detail: String) {
        self.report.record(Finding { name: name.into(), kernels, verdict, detail }, self.on_line);
    }

    async fn reopen(&mut self) -> Result<()> {
        self.device.destroy();
        self.device = Device::open(self.options.clone()).await?;
        Ok(())
    }

    /// Runs a sample with every dispatch on its candidate at a place, and says which those were.
    async fn with_candidate(
        &mut self,
        place: usize,
        sample: impl FnOnce(&Device) -> Result<Sample>,
    ) -> Result<(Result<[Vec<f64>; 2]>, Vec<Taken>)> {
        // In a reused buffer, the last candidate's results would hide what this one leaves out.
        self.device.release_memory(None);
        self.device.force_candidate(place).await;
        let values = async { sample(&self.device)?.values().await }.await;
        let taken = self.device.force_candidate(0).await;
        if values.as_ref().is_err_and(|it| matches!(it.kind(), ErrorKind::Device(_))) {
            self.reopen().await?;
        }
        Ok((values, taken))
    }

    async fn all_candidates(&mut self, case: &Case) -> Result<()> {
        let budget = self.device.stats().budget.unwrap_or(u64::MAX);
        if let Some(small) = case.budget {
            self.device.set_budget(small).await?;
        }
        let (mut place, mut places) = (0, 1);
        while place < places {
            self.device.set_matmul_precision(case.precision);
            let (values, taken) = self.with_candidate(place, &case.sample).await?;
            let (verdict, detail) = match values {
                Ok([got, wanted]) => case::compare(&got, &wanted, case.tolerance),
                Err(error) => (Verdict::Failed, error.to_string()),
            };
            self.record(&case.name, names(&taken, place), verdict, detail);
            place += 1;
            if case.tries_all {
                places = taken.iter().fold(places, |most, it| most.max(it.among));
            }
        }
        match case.budget {
            Some(_) => self.device.set_budget(crate::ByteSize(budget)).await,
            None => Ok(()),
        }
    }
}

/// The kernels that are new at a place, each once.
fn names(taken: &[Taken], place: usize) -> String {
    let mut names: Vec<&str> = Vec::new();
    for Taken { name, .. } in taken.iter().filter(|it| it.among > place) {
        names.extend((!names.contains(&name.as_str())).then_some(name.as_str()));
    }
    names.join(", ")
}
