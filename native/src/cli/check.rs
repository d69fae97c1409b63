//! `coracle check`

use crate::{Wait, native_options};
use anyhow::{Result, ensure};
use coracle::{DeviceChoice, DeviceKind, check::Check};

use crate::cli::{
    arguments,
    output::{note, print_json, print_line},
};

pub fn run(arguments: &arguments::Check, json: bool) -> Result<()> {
    let options = native_options(arguments.device).gpu_memory(arguments.gpu_memory);
    #[cfg(feature = "faults")]
    let options = match std::env::var("CORACLE_PLANT").unwrap_or_default().split_once(" => ") {
        Some((right, wrong)) => options.plant(right, wrong),
        None => options,
    };
    // With the reader gone, the exit status still tells.
    let show = |line: &str| if json { note(line) } else { drop(print_line(line)) };
    let report = Check::new(options).only(&arguments.only).run(show).wait()?;
    if arguments.device == DeviceChoice::Auto && report.device.kind == DeviceKind::Cpu {
        note(
            "no hardware GPU was found, so that was the CPU; --device gpu takes a software adapter too",
        );
    }
    if json {
        print_json(serde_json::to_value(&report)?, &report.device, &report.stats, 0)?;
    }
    ensure!(
        report.failed == 0,
        "{} checks failed; please report all of this output",
        report.failed
    );
    Ok(())
}
