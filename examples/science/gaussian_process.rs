//! Fits a Gaussian process to noisy samples by L-BFGS, in f64, and plots what it predicts.
//!
//!     cargo run --release --example gaussian_process

mod plot;

use std::{f64::consts::TAU, path::PathBuf};

use clap::Parser;
use coracle::{
    DType, Device, DeviceChoice, Result, Tensor,
    linalg::{Triangle, cholesky, cholesky_solve, solve_triangular},
    nn::Parameter,
    optim::{Lbfgs, LbfgsOptions},
};
use coracle_native::{Wait, native_options, write_atomically};
use plot::Style;

const SAMPLES: usize = 60;
const NOISE: f64 = 0.1;

#[derive(Parser)]
struct Arguments {
    /// auto, cpu, gpu or gpu:N. A GPU has f64 only on Vulkan.
    #[arg(long, default_value = "cpu")]
    device: DeviceChoice,
    /// Where the plot goes.
    #[arg(long, default_value = "gaussian_process.svg")]
    out: PathBuf,
}

fn truth(x: &Tensor) -> Result<Tensor> {
    x.sin()?.add(x.mul(2.3)?.cos()?.mul(0.5)?)
}

/// Its points are columns.
struct Process {
    x: Tensor,
    y: Tensor,
    /// The logarithms of its length scale, its amplitude and its noise, which so stay positive.
    settings: Parameter,
}

impl Process {
    fn setting(&self, at: isize) -> Result<Tensor> {
        self.settings.tensor().select(0, at)?.exp()
    }

    /// Between the samples and other points.
    fn covariance(&self, other: &Tensor) -> Result<Tensor> {
        let distances = self.x.sub(other.t()?)?.div(self.setting(0)?)?;
        distances.square()?.mul(-0.5)?.exp()?.mul(self.setting(1)?.square()?)
    }

    /// The Cholesky factor of the samples' covariance, and the weight of each sample in a prediction.
    fn solve(&self) -> Result<(Tensor, Tensor)> {
        let noise =
            Tensor::eye(SAMPLES, DType::F64, self.x.device())?.mul(self.setting(2)?.square()?)?;
        let lower = cholesky(&self.covariance(&self.x)?.add(noise)?)?;
        let weights = cholesky_solve(&self.y, &lower)?;
        Ok((lower, weights))
    }

    /// The negative logarithm of the marginal likelihood, for each sample.
    fn loss(&self) -> Result<Tensor> {
        let (lower, weights) = self.solve()?;
        let misfit = self.y.mul(weights)?.mean((), false)?.add(TAU.ln())?.div(2)?;
        misfit.add(lower.diag(0)?.log()?.mean((), false)?)
    }

    /// The mean and the standard deviation.
    fn predict(&self, points: &Tensor) -> Result<(Tensor, Tensor)> {
        let ((lower, weights), cross) = (self.solve()?, self.covariance(points)?);
        let explained =
            solve_triangular(&lower, &cross, Triangle::Lower)?.square()?.sum(0, true)?;
        Ok((cross.t()?.matmul(&weights)?, self.setting(1)?.square()?.sub(explained.t()?)?.sqrt()?))
    }
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let device = Device::open(native_options(arguments.device)).wait()?;
    let x = Tensor::rand([SAMPLES, 1], &device)?.to_dtype(DType::F64)?.mul(10)?.sub(5)?;
    let y = truth(&x)?.add(x.randn_like()?.mul(NOISE)?)?;
    let process =
        Process { x, y, settings: Parameter::new(Tensor::zeros(3, DType::F64, &device)?)? };

    let options = LbfgsOptions::default().strong_wolfe(true).max_iter(50);
    let with_gradient = || process.loss().and_then(|loss| loss.backward().map(|()| loss));
    let before = Lbfgs::new([process.settings.clone()], options)?.step(with_gradient).wait()?;
    println!("the loss fell from {before:.3} to {:.3}", process.loss()?.item::<f64>().wait()?);
    let settings = process.settings.tensor().detach().exp()?;
    println!("length scale, amplitude and noise: {}", settings.to_text().wait()?);

    let points = Tensor::linspace(-6.0, 6.0, 241, &device)?.to_dtype(DType::F64)?.unsqueeze(1)?;
    let (mean, deviation) = process.predict(&points)?;
    let [below, above] = [-2, 2].map(|it| mean.add(deviation.mul(it)?));
    let series = [
        ("samples", Style::Dots, "black", [&process.x, &process.y]),
        ("truth", Style::Dashes, "chocolate", [&points, &truth(&points)?]),
        ("mean", Style::Line, "midnightblue", [&points, &mean]),
        ("two deviations", Style::Dashes, "steelblue", [&points, &below?]),
        ("", Style::Dashes, "steelblue", [&points, &above?]),
    ];
    write_atomically(&arguments.out, plot::svg("A Gaussian process", &series)?.as_bytes())?;

    let error = process
        .predict(&process.x)?
        .0
        .sub(truth(&process.x)?)?
        .square()?
        .mean((), false)?
        .sqrt()?;
    let error: f64 = error.item().wait()?;
    println!(
        "wrote {}; its mean is {error:.3} from the truth, where the samples are {NOISE} from it",
        arguments.out.display()
    );
    anyhow::ensure!(error < 0.75 * NOISE, "it should be closer than the samples");
    Ok(())
}
