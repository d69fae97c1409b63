//! The part that knows no platform.

use std::{sync::Arc, time::Duration};

use coracle::{
    ByteSize, ByteSource, Checkpoint, Device, DeviceOptions, Reduction, Result, Tensor, compile,
    nn::{Layer, Linear, Module},
    optim::{Adam, Optimizer},
};

const WIDTH: usize = 448;
const STEPS: usize = 10;
/// The weights, their gradients and Adam's state take three times this.
const BUDGET: ByteSize = ByteSize::mib(2);

#[derive(Module)]
struct Network {
    layers: Vec<Linear>,
}

impl Network {
    fn new(device: &Device) -> Result<Self> {
        let sizes = [1, WIDTH, WIDTH, WIDTH, 1];
        let layers = sizes.windows(2).map(|pair| Linear::new(pair[0], pair[1], device));
        Ok(Self { layers: layers.collect::<Result<_>>()? })
    }
}

impl Layer for Network {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let first = self.layers[0].forward(x)?;
        self.layers[1..].iter().try_fold(first, |x, layer| layer.forward(&x.tanh()?))
    }
}

/// Goes on from a checkpoint if there is one, and gives the next.
pub async fn train(
    options: DeviceOptions,
    saved: Option<Arc<dyn ByteSource>>,
    say: impl Fn(&str),
) -> Result<Vec<u8>> {
    let device = Device::open(options).await?;
    device.set_budget(BUDGET).await?;
    device.reset_peaks().await;
    // A page is drawn between the slices.
    device.set_time_slice(Duration::from_millis(30));
    say(&device.info().to_string());

    let network = Network::new(&device)?;
    let mut optimizer = Optimizer::new(network.parameters(), Adam::new(2e-4))?;
    if let Some(saved) = saved {
        // This reads the header. The pager reads each tensor when it is needed.
        Checkpoint::open(saved, &device).await?.resume(&network, &mut optimizer)?;
    }

    let x = Tensor::linspace(-3.0, 3.0, 16, &device)?.unsqueeze(1)?;
    let mut train = compile(|_| {
        let loss = network.forward(&x)?.mse_loss(&x.sin()?, Reduction::Mean)?;
        loss.backward()?;
        Ok(vec![loss])
    })
    .with_state(&network);
    for _ in 0..STEPS {
        let loss = train.step(&mut optimizer, &[]).await?.remove(0);
        say(&format!("step {}: loss {:.5}", optimizer.steps(), loss.item::<f32>().await?));
    }
    let stats = device.stats();
    say(&format!("peak {}, paged in {}", ByteSize(stats.peak), ByteSize(stats.paged_in)));
    Checkpoint::of_training(&network, &optimizer)?.to_bytes().await
}
