//! Fits a small network to a noisy sine.
//!
//!     cargo run --release --example regression [auto|cpu|gpu|gpu:N]

use coracle::{
    Device, DeviceOptions, Reduction, Result, Tensor, compile,
    nn::{Layer, Linear, Module},
    optim::{Adam, Optimizer, Schedule},
};
use coracle_native::Wait;

const STEPS: u64 = 500;
const NOISE: f64 = 0.1;

#[derive(Module)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Layer for Network {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.output.forward(&self.hidden.forward(x)?.tanh()?)
    }
}

fn main() -> Result<()> {
    let choice = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let device = Device::open(DeviceOptions::new(choice)).wait()?;
    let x = Tensor::linspace(-3.0, 3.0, 256, &device)?.unsqueeze(1)?;
    let y = x.sin()? + NOISE * Tensor::randn(x.shape(), &device)?;

    let network =
        Network { hidden: Linear::new(1, 32, &device)?, output: Linear::new(32, 1, &device)? };
    let mut optimizer = Optimizer::new(network.parameters(), Adam::new(0.02))?
        .with_schedule(Schedule::cosine(STEPS, 0.0));
    let mut train = compile(|inputs| {
        let loss = network.forward(&inputs[0])?.mse_loss(&inputs[1], Reduction::Mean)?;
        loss.backward()?;
        Ok(vec![loss])
    })
    .with_state(&network);
    for step in 0..STEPS {
        let results = train.step(&mut optimizer, &[&x, &y]).wait()?;
        if step % 100 == 0 {
            println!("step {step:>3}: loss {:.4}", results[0].item::<f32>().wait()?);
        }
    }

    let error =
        network.forward(&x)?.mse_loss(&x.sin()?, Reduction::Mean)?.sqrt()?.item::<f32>().wait()?;
    println!("it is {error:.3} from the sine, where the data is {NOISE} from it");
    assert!(f64::from(error) < NOISE / 2.0);
    Ok(())
}
