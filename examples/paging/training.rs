//! The training runs that are measured.

use std::time::Instant;

use anyhow::Result;
use coracle::{
    Device, DeviceChoice, DeviceOptions, Tensor,
    nn::{Layer, Module},
    optim::{Optimizer, Sgd},
};
use coracle_native::Wait;

use crate::{network::UNet, resnet, volumes};

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// On batches of so many images, of so many pixels a side.
    ResNet { batch: usize, side: usize },
    /// On one volume of so many voxels a side.
    UNet { side: usize },
}

pub struct Training {
    pub device: Device,
    /// It makes the batches.
    loader: Device,
    work: Work,
    network: Box<dyn Layer>,
    optimizer: Optimizer,
}

pub struct Step {
    pub loss: f32,
    pub seconds: f64,
    /// What paging moved, in both directions.
    pub traffic: u64,
}

impl Training {
    /// It is the same run on any device.
    pub fn new(work: Work, device: Device) -> Result<Self> {
        device.manual_seed(1);
        let network: Box<dyn Layer> = match work {
            Work::ResNet { .. } => Box::new(resnet::resnet18(&device)?),
            Work::UNet { .. } => Box::new(UNet::new(&device)?),
        };
        let optimizer = Optimizer::new(network.parameters(), Sgd::new(0.01).momentum(0.9))?;
        let loader = Device::open_cpu(&DeviceOptions::new(DeviceChoice::Cpu));
        Ok(Self { device, loader, work, network, optimizer })
    }

    pub fn step(&mut self) -> Result<Step> {
        let (device, cpu) = (&self.device, &self.loader);
        let batch = match self.work {
            Work::ResNet { batch, side } => [
                Tensor::randn([batch, 3, side, side], cpu)?,
                Tensor::randint(0, resnet::CLASSES as i32, batch, cpu)?,
            ],
            Work::UNet { side } => volumes::scan(side, cpu)?,
        };
        let [inputs, classes] =
            batch.map(|it| it.to(device).and_then(|it| it.eval().wait().map(|()| it)));
        let (before, started) = (device.stats(), Instant::now());
        let loss = self.network.forward(&inputs?)?.cross_entropy(&classes?)?;
        loss.backward()?;
        self.optimizer.step_and_zero_grad().wait()?;
        let (loss, after) = (loss.item().wait()?, device.stats());
        let traffic = after.paged_in + after.paged_out - before.paged_in - before.paged_out;
        Ok(Step { loss, seconds: started.elapsed().as_secs_f64(), traffic })
    }
}
