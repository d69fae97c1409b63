//! Lists the devices, and multiplies two small matrices while logging where each op is placed.
//!
//!     cargo run --example smoke [auto|cpu|gpu|gpu:N]

use coracle::{Device, DeviceOptions, Result, Tensor};
use coracle_native::Wait;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

fn main() -> Result<()> {
    let placements = Targets::new().with_target("coracle::placement", Level::DEBUG);
    let log = fmt::layer().without_time().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log.with_filter(placements)).init();

    for info in Device::list().wait() {
        println!("{info}");
    }
    let choice = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let device = Device::open(DeviceOptions::new(choice)).wait()?;

    let values = [1f32, 2., 3., 4., 5., 6.];
    let a = Tensor::from_slice(&values, [2, 3], &device)?;
    let b = Tensor::from_slice(&values, [3, 2], &device)?;
    let product = a.matmul(&b)?.to_vec::<f32>().wait()?;
    println!("{:?}", product.chunks(2).collect::<Vec<_>>());
    assert_eq!(product, [22., 28., 49., 64.]);
    Ok(())
}
