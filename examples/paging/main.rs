//! The benchmark of the pager.
//!
//!     cargo run --example paging speed --plot docs/paging.svg
//!     cargo run --example paging reach
//!     cargo run --example paging planning
//!     cargo run --release --example paging disk

mod disk;
#[path = "../unet/network.rs"]
mod network;
mod planning;
mod plot;
mod reach;
mod resnet;
mod speed;
mod training;
#[path = "../unet/volumes.rs"]
mod volumes;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use coracle::{ByteSize, DeviceChoice};

use crate::training::Work;

/// Measures what training costs under a memory budget.
#[derive(Parser)]
struct Options {
    /// gpu or gpu:N, or for the disk also cpu
    #[arg(long, global = true, default_value = "gpu")]
    device: DeviceChoice,
    /// The pixels along each side of ResNet-18's images
    #[arg(long, global = true, default_value_t = 224)]
    side: usize,
    #[command(subcommand)]
    measure: Measure,
}

#[derive(Subcommand)]
enum Measure {
    /// The speed and traffic of ResNet-18 at shares of the memory that it wants
    Speed {
        /// The images in a step
        #[arg(long, default_value_t = 8)]
        batch: usize,
        /// The timed steps at each budget; the median is reported
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
        repeats: u32,
        /// Draw the results to this SVG file
        #[arg(long)]
        plot: Option<PathBuf>,
    },
    /// Train ResNet-18 at 12 times the batch that fits unpaged, and the U-Net at 6 times the voxels
    Reach {
        /// The budget
        #[arg(long, default_value = "256MiB")]
        gpu_memory: ByteSize,
    },
    /// The time to plan programs of growing length
    Planning,
    /// A pass over weights from a cold disk, beside a plain read of their file
    Disk {
        /// A folder on that disk
        #[arg(long, default_value = ".")]
        folder: PathBuf,
        /// The size of the weights
        #[arg(long, default_value = "2GiB")]
        size: ByteSize,
    },
}

fn main() -> Result<()> {
    let Options { device, side, measure } = Options::parse();
    match measure {
        Measure::Speed { batch, repeats, plot } => {
            let points = speed::measure(Work::ResNet { batch, side }, device, repeats)?;
            speed::print(&points);
            Ok(plot.map_or(Ok(()), |file| std::fs::write(file, plot::svg(&points)))?)
        }
        Measure::Reach { gpu_memory } => reach::check(device, gpu_memory, side),
        Measure::Disk { folder, size } => disk::print(device, &folder, size),
        Measure::Planning => planning::print(),
    }
}
