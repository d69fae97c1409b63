//! Adds an op of its own, the Snake activation `x + sin²(a x) / a`, and learns its frequency.
//!
//!     cargo run --release --example custom_op [auto|cpu|gpu|gpu:N]

use coracle::{
    CustomGradient, CustomOp, DType, Device, DeviceOptions, Reduction, Result, Tensor, compile,
    nn::Parameter,
    optim::{Adam, Optimizer},
};
use coracle_native::Wait;

const WGSL: &str = "
fn element(index: u32) -> f32 {
    let wave = sin(a(0) * x(index));
    return x(index) + wave * wave / a(0);
}";

/// An item is a row of `x`, and the one frequency of that row.
fn snake() -> CustomOp {
    CustomOp::new("snake", WGSL)
        .input("x", DType::F32, 1)
        .input("a", DType::F32, 0)
        .gradient(gradient)
        .cpu(|item, result: &mut [f32]| {
            let (row, a) = (item.input::<f32>(0)?, item.input::<f32>(1)?[0]);
            result.iter_mut().zip(row).for_each(|(y, x)| *y = x + (a * x).sin().powi(2) / a);
            Ok(())
        })
}

fn gradient(given: &CustomGradient<'_>) -> Result<Vec<Option<Tensor>>> {
    let (x, a) = (&given.inputs[0], &given.inputs[1].unsqueeze(-1)?);
    let slope = (2.0 * a * x).sin()?;
    let by_a = (x * &slope - (given.result - x)) / a;
    Ok(vec![Some(given.grad * (slope + 1.0)), Some((given.grad * by_a).sum(-1, false)?)])
}

fn main() -> Result<()> {
    let choice = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let device = Device::open(DeviceOptions::new(choice)).wait()?;
    let (snake, hidden) = (snake(), [0.7f32, 1.4]);
    let x = Tensor::linspace(-2.0, 2.0, 64, &device)?;
    let y = snake.apply(&[&x, &Tensor::from_slice(&hidden, [2], &device)?])?;

    let a = Parameter::new(Tensor::from_slice(&[1f32, 1.], [2], &device)?)?;
    let mut optimizer = Optimizer::new(vec![a.clone()], Adam::new(0.02))?;
    let mut train = compile(|_| {
        snake.apply(&[&x, &a.tensor()])?.mse_loss(&y, Reduction::Mean)?.backward()?;
        Ok(vec![])
    });
    for _ in 0..150 {
        train.step(&mut optimizer, &[]).wait()?;
    }
    let found = a.tensor().to_vec::<f32>().wait()?;
    println!("the frequencies are {hidden:?}, and it found {found:.3?}");
    assert!(found.iter().zip(hidden).all(|(found, hidden)| (found - hidden).abs() < 0.01));
    Ok(())
}
