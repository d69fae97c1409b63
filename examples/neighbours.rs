//! Times `knn` and `radius` on clouds of two sizes, within a budget.
//!
//!     cargo run --release --example neighbours -- gpu

use std::{f64::consts::PI, time::Instant};

use coracle::{
    ByteSize, Device, DeviceChoice, Result, Tensor,
    geometric::{SearchOptions, knn, radius},
};
use coracle_native::{Wait, native_options};

const BUDGET: ByteSize = ByteSize::mib(64);
const SIZES: [usize; 2] = [10_000, 100_000];
const NEIGHBOURS: usize = 16;
const ROUNDS: usize = 7;

/// The milliseconds from points on the device to their compact pairs there.
fn time(points: &Tensor, by_radius: bool) -> Result<f64> {
    // A ball of this size holds so many of the points on average.
    let r = (0.75 * NEIGHBOURS as f64 / PI / points.size(0)? as f64).cbrt();
    let (options, started) = (SearchOptions::default(), Instant::now());
    let pairs = if by_radius {
        radius(points, points, r, &options)?
    } else {
        knn(points, points, NEIGHBOURS, &options)?
    };
    pairs.compact().wait()?.eval().wait()?;
    points.device().synchronize().wait()?;
    Ok(started.elapsed().as_secs_f64() * 1e3)
}

fn main() -> Result<()> {
    let choice = std::env::args().nth(1).map_or(Ok(DeviceChoice::Auto), |it| it.parse())?;
    let options = native_options(choice).gpu_memory(BUDGET).host_memory(BUDGET);
    let device = Device::open(options.autotune(false)).wait()?;
    eprintln!("running on {}", device.info());
    let clouds = [Tensor::rand([SIZES[0], 3], &device)?, Tensor::rand([SIZES[1], 3], &device)?];
    for (name, by_radius) in [("knn", false), ("radius", true)] {
        let mut times = [Vec::new(), Vec::new()];
        // The first round compiles, and is left out.
        for round in 0..=ROUNDS {
            for (cloud, times) in clouds.iter().zip(&mut times) {
                times.extend(Some(time(cloud, by_radius)?).filter(|_| round > 0));
            }
        }
        for (size, times) in SIZES.iter().zip(&mut times) {
            times.sort_by(f64::total_cmp);
            println!(
                "{name}, {size} points: {:.1} ms ({:.1} to {:.1})",
                times[ROUNDS / 2],
                times[0],
                times[ROUNDS - 1]
            );
        }
        println!("{name}: {:.1} times as long", times[1][ROUNDS / 2] / times[0][ROUNDS / 2]);
    }
    println!("peak memory {}", ByteSize(device.stats().peak));
    Ok(())
}
