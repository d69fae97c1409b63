//! What a self-test found, as data and as text.

use std::{env::consts, fmt};

use serde::Serialize;

use crate::{DeviceInfo, Stats};

/// The results of a self-test. It prints as text for a bug report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What was tested.
    #[serde(skip)]
    pub device: DeviceInfo,
    /// Those of the device that was opened last.
    #[serde(skip)]
    pub stats: Stats,
    /// How many checks passed.
    pub passed: usize,
    /// How many failed.
    pub failed: usize,
    /// Each check, and each note on the driver.
    pub findings: Vec<Finding>,
    /// The errors of a matrix product at each precision, and with simulated TF32.
    pub precision: Vec<PrecisionRow>,
    #[serde(skip)]
    text: String,
}

/// One line of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was computed.
    pub name: String,
    /// The GPU kernels that did it.
    pub kernels: String,
    /// How it went.
    pub verdict: Verdict,
    /// The largest error, or what went wrong.
    pub detail: String,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// coracle's result is right.
    Passed,
    /// It is wrong, or there is none.
    Failed,
    /// A fact about the driver, which is not counted. It matters to the WGSL of custom ops.
    Note,
}

/// The errors of one product against f64. Its factors are uniform in [0, 1), and its depth is 32.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PrecisionRow {
    /// `highest`, `high`, `medium`, or a simulation's name.
    pub mode: String,
    /// That of the least exact kernel which the mode allows.
    pub largest_error: f64,
    /// That kernel's mean signed error.
    pub bias: f64,
}

impl Report {
    pub(super) fn new(device: &DeviceInfo, on_line: &mut dyn FnMut(&str)) -> Self {
        let system = if consts::OS.is_empty() { "web" } else { consts::OS };
        let mut report = Self {
            device: device.clone(),
            stats: Stats::default(),
            passed: 0,
            failed: 0,
            findings: Vec::new(),
            precision: Vec::new(),
            text: String::new(),
        };
        let version = env!("CARGO_PKG_VERSION");
        report.say(&format!("coracle {version} on {system} {}", consts::ARCH), on_line);
        report.say(format!("{device} {}", device.driver).trim_end(), on_line);
        report
    }

    pub(super) fn say(&mut self, line: &str, on_line: &mut dyn FnMut(&str)) {
        self.text += line;
        self.text.push('\n');
        on_line(line);
    }

    pub(super) fn record(&mut self, finding: Finding, on_line: &mut dyn FnMut(&str)) {
        let Finding { name, kernels, verdict, detail } = &finding;
        self.passed += usize::from(*verdict == Verdict::Passed);
        self.failed += usize::from(*verdict == Verdict::Failed);
        let mark = ["ok", "FAILED", "note"][*verdict as usize];
        self.say(format!("{mark:<7}{name:<36}{detail:<15} {kernels}").trim_end(), on_line);
        self.findings.push(finding);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
