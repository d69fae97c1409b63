//! A physics-informed network. It learns how a damped spring moves from the equation alone, with no samples.
//!
//!     cargo run --release --example oscillator

mod plot;

use std::path::PathBuf;

use clap::Parser;
use coracle::{
    Device, DeviceChoice, Result, Tensor,
    autograd::jvp,
    compile,
    nn::{Layer, Linear, Module},
    optim::{Adam, Optimizer, Schedule},
};
use coracle_native::{Wait, native_options, write_atomically};
use plot::Style;

/// The equation is x'' + 2 DAMPING x' + FREQUENCY² x = 0, from rest at x = 1, for times from 0 to 1.
const DAMPING: f64 = 2.0;
const FREQUENCY: f64 = 12.0;
const STEPS: u64 = 3000;

#[derive(Parser)]
struct Arguments {
    /// auto, cpu, gpu or gpu:N.
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Where the plot goes.
    #[arg(long, default_value = "oscillator.svg")]
    out: PathBuf,
}

#[derive(Module)]
struct Spring {
    hidden: [Linear; 2],
    output: Linear,
}

impl Spring {
    /// In this form it meets the initial conditions, whatever its weights are.
    fn position(&self, times: &Tensor) -> Result<Tensor> {
        let spread = times.sub(0.5)?.mul(FREQUENCY)?;
        let features = self.hidden.iter().try_fold(spread, |x, layer| layer.forward(&x)?.sin())?;
        self.output.forward(&features)?.mul(times.mul(FREQUENCY)?.tanh()?.square()?)?.add(1)
    }

    /// How far it is from the equation. Each row depends on its own time alone, so one `jvp` gives all slopes.
    fn residual(&self, times: &Tensor) -> Result<Tensor> {
        let ones = times.ones_like();
        let velocity =
            |times: &[Tensor]| Ok(jvp(|it| self.position(&it[0]), &[&times[0]], &[&ones])?.1);
        let (velocity, acceleration) = jvp(velocity, &[times], &[&ones])?;
        acceleration
            .add(velocity.mul(2.0 * DAMPING)?)?
            .div(FREQUENCY.powi(2))?
            .add(self.position(times)?)
    }
}

fn solution(times: &Tensor) -> Result<Tensor> {
    let frequency = (FREQUENCY.powi(2) - DAMPING.powi(2)).sqrt();
    let angles = times.mul(frequency)?;
    angles.cos()?.add(angles.sin()?.mul(DAMPING / frequency)?)?.mul(times.mul(-DAMPING)?.exp()?)
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let device = Device::open(native_options(arguments.device)).wait()?;
    let hidden = [Linear::new(1, 32, &device)?, Linear::new(32, 32, &device)?];
    let spring = Spring { hidden, output: Linear::new(32, 1, &device)? };
    let mut optimizer = Optimizer::new(spring.parameters(), Adam::new(0.01))?
        .with_schedule(Schedule::cosine(STEPS, 0.0));
    let times = Tensor::linspace(0.0, 1.0, 64, &device)?.unsqueeze(1)?;
    let mut train = compile(|inputs| {
        let loss = spring.residual(&inputs[0])?.square()?.mean((), false)?;
        loss.backward().map(|()| vec![loss])
    })
    .with_state(&spring);
    for step in 0..STEPS {
        let results = train.step(&mut optimizer, &[&times]).wait()?;
        if step % 500 == 0 {
            println!(
                "step {step:>4}: the mean squared residual is {:.1e}",
                results[0].item::<f32>().wait()?
            );
        }
    }

    let fine = Tensor::linspace(0.0, 1.0, 200, &device)?.unsqueeze(1)?;
    let learned = spring.position(&fine)?;
    let series = [
        ("network", Style::Line, "midnightblue", [&fine, &learned]),
        ("exact solution", Style::Dots, "chocolate", [&times, &solution(&times)?]),
    ];
    write_atomically(
        &arguments.out,
        plot::svg("A damped spring, learned from its equation", &series)?.as_bytes(),
    )?;

    let error: f64 = learned.sub(solution(&fine)?)?.abs()?.max()?.item().wait()?;
    println!("wrote {}; it is at most {error:.4} from the exact solution", arguments.out.display());
    anyhow::ensure!(error < 0.01, "it should be within 0.01");
    Ok(())
}
