//! Runs a file of cases that PyTorch computed, through coracle's public API.

mod arguments;
mod case;
mod fft;
mod layers;
mod linalg;
mod more;
mod ops;

use std::{
    fs,
    io::Read,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
};

use clap::Parser;
use coracle::{Device, DeviceChoice, DeviceOptions, KernelStyle};
use coracle_native::{Wait, native_options};
use coracle_tests::harness::Outcome;
use serde_json::Value;

/// Checks ops and their gradients against recorded answers. Each case runs twice: as given, and with
/// every input as a strided view.
#[derive(Parser)]
#[command(name = "cargo xtask conformance")]
struct Options {
    /// One case a line, as JSON; it may be gzipped
    file: PathBuf,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Run only the cases whose id holds this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Run only every Nth case
    #[arg(long, value_name = "N", default_value = "1")]
    every: std::num::NonZeroUsize,
    /// Use the kernels for hardware GPUs on any adapter
    #[arg(long)]
    hardware_kernels: bool,
    /// Split every op into tiles of at most so many elements, as a tiny budget would
    #[arg(long, value_name = "N")]
    tiles_of: Option<std::num::NonZeroU32>,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn read_cases(options: &Options) -> Outcome<Vec<Value>> {
    let (bytes, mut text) = (fs::read(&options.file)?, String::new());
    match bytes[..] {
        [0x1f, 0x8b, ..] => {
            flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_string(&mut text)?
        }
        _ => (&bytes[..]).read_to_string(&mut text)?,
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    let parse = |(line, number)| {
        serde_json::from_str(line).map_err(|error| format!("line {number}: {error}"))
    };
    let mut cases = lines.map(parse).collect::<Result<Vec<Value>, _>>()?;
    cases.retain(|case| case["id"].as_str().unwrap_or_default().contains(&options.only));
    Ok(cases.into_iter().step_by(options.every.get()).collect())
}

fn run(options: &Options) -> Outcome<bool> {
    let cases =
        read_cases(options).map_err(|error| format!("{}: {error}", options.file.display()))?;
    let settings = native_options(options.device);
    let settings =
        if options.hardware_kernels { settings.kernels(KernelStyle::Hardware) } else { settings };
    let settings = options.tiles_of.into_iter().fold(settings, DeviceOptions::tiles_of);
    // Nearly all the time goes into compiling shaders, which a device does on one thread.
    let workers = std::thread::available_parallelism()?.get().min(4);
    let devices = (0..workers)
        .map(|_| Device::open(settings.clone().autotune(false)).wait())
        .collect::<Result<Vec<_>, _>>()?;
    eprintln!("running on {}", devices[0].info());

    // Neighbours share shaders, so a worker takes many at a time.
    let (batches, next, passed) =
        (cases.chunks(24).collect::<Vec<_>>(), AtomicUsize::new(0), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for device in &devices {
            scope.spawn(|| {
                while let Some(batch) = batches.get(next.fetch_add(1, Ordering::Relaxed)) {
                    passed.fetch_add(
                        batch.iter().filter(|case| passes(case, device)).count(),
                        Ordering::Relaxed,
                    );
                }
            });
        }
    });
    let passed = passed.into_inner();
    println!("passed {passed} of {}", cases.len());
    Ok(passed == cases.len() && passed > 0)
}

fn passes(case: &Value, device: &Device) -> bool {
    [(false, ""), (true, " (strided)")].into_iter().all(|(strided, label)| {
        let outcome = catch_unwind(AssertUnwindSafe(|| case::check(case, strided, device)));
        let outcome = outcome.unwrap_or_else(|_| Err("it panicked".into()));
        outcome
            .inspect_err(|error| println!("{}{label}: {error}", case["id"].as_str().unwrap_or("?")))
            .is_ok()
    })
}
