//! Data-parallel training over MPI, with one process for each GPU. It needs the cargo feature `mpi`.
//! Without a launcher the same program runs as the only rank, in any build.
//!
//! ```
//! use coracle::{Device, DeviceChoice, Reduction, Tensor, data::*, nn::*, optim::*};
//! use coracle_native::{Wait, distributed::{self, DataParallel, ParallelOptions}};
//!
//! distributed::run(|world| {
//!     let device = Device::open(world.options(DeviceChoice::Auto)).wait()?;
//!     let x = Tensor::randn([100, 4], &device)?;
//!     let data = TensorDataset::new([&x, &x.sum(1, true)?]).wait()?;
//!     let loader = DataLoader::new(data, 32)?.shard(world.rank(), world.size())?;
//!
//!     let model = Linear::new(4, 1, &device)?;
//!     let optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-2))?;
//!     let mut optimizer = DataParallel::new(world, &model, optimizer, ParallelOptions::default())?;
//!     for batch in loader.epoch(0) {
//!         let [x, y] = batch?;
//!         model.forward(&x)?.mse_loss(&y, Reduction::Mean)?.backward()?;
//!         optimizer.step(x.size(0)?)?;
//!     }
//!     Ok::<(), coracle::Error>(())
//! })?;
//! # Ok::<(), coracle::Error>(())
//! ```

mod buckets;
mod collectives;
mod data_parallel;
mod launcher;
#[cfg_attr(not(feature = "mpi"), path = "no_link.rs")]
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod state;
mod world;

pub use collectives::ReduceOp;
use coracle::Error;
pub use data_parallel::{DataParallel, ParallelOptions, Traffic};
pub use world::World;

/// Joins the other processes that mpirun or srun started, and runs `work`. Call it once, from `main`.
///
/// If `work` fails or panics, the others are not waited for, and the whole job is aborted when this
/// process exits. So report the error, and exit. A build without MPI refuses to be one of several.
pub fn run<T, E: From<Error>>(work: impl FnOnce(&World) -> Result<T, E>) -> Result<T, E> {
    let world = World::join()?;
    let result = work(&world)?;
    world.leave();
    Ok(result)
}
