//! coracle's worker for `peers.py` and `science.py`. Its argument is the device, or else it takes the best GPU.

#[path = "../protocol.rs"]
mod protocol;

use coracle::{
    AttentionOptions, ConvOptions, Device, DeviceChoice, PoolOptions, Result, Tensor,
    autograd::grad,
    fft::{Norm, fft},
    linalg,
};
use coracle_native::{Wait, native_options};
use protocol::{Input, Outcome, Work};

fn convolve(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let options = ConvOptions::default().padding(1).groups(x.size(1)? / weight.size(1)?);
    x.conv2d(weight, None, &options)
}

fn training_step(images: &Tensor, classes: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
    let weights = weights.iter().map(Tensor::with_grad).collect::<Result<Vec<_>>>()?;
    let block = |x, weight| convolve(&x, weight)?.relu()?.max_pool2d(&PoolOptions::new(2));
    let logits =
        weights[..2].iter().try_fold(images.clone(), block)?.flatten(1, 3)?.matmul(&weights[2])?;
    let loss = logits.log_softmax(1)?.mul(classes)?.sum((), false)?.neg()?;
    let grads = grad(&loss, &weights.iter().collect::<Vec<_>>())?;
    let update =
        |(weight, grad): (&Tensor, Tensor)| weight.detach().sub(grad.mul(0.01)?)?.flatten(0, -1);
    Tensor::cat(&weights.iter().zip(grads).map(update).collect::<Result<Vec<_>>>()?, 0)
}

fn compute(op: &str, inputs: &[Tensor]) -> Outcome<Tensor> {
    Ok(match (op, inputs) {
        ("matmul", [a, b]) => a.matmul(b),
        ("convolution", [x, weight]) => convolve(x, weight),
        ("attention", [q, k, v]) => {
            q.scaled_dot_product_attention(k, v, &AttentionOptions::default())
        }
        ("softmax", [x]) => x.softmax(-1),
        ("layer_norm", [x, weight, bias]) => {
            x.layer_norm(weight.shape(), Some(weight), Some(bias), 1e-5)
        }
        ("training_step", [images, classes, weights @ ..]) => {
            training_step(images, classes, weights)
        }
        // Taking a row of a result spares none of the work behind it.
        ("solve", [a, b]) => linalg::solve(a, b),
        ("cholesky", [a]) => linalg::cholesky(a)?.select(0, -1),
        ("svd", [a]) => {
            linalg::svd(a, false).and_then(|(u, s, vh)| u.select(0, -1)?.mul(s)?.matmul(&vh))
        }
        ("fft", [x]) => fft(x, None, -1, Norm::Backward)?.select(0, -1)?.view_as_real(),
        _ => return Err(format!("{op} is unknown").into()),
    }?)
}

fn prepare(op: &str, inputs: Vec<Input>, device: &Device) -> Outcome<Work> {
    let tensor = |(values, shape): Input| {
        let reals = Tensor::from_vec(values, shape, device)?;
        if op == "fft" { reals.view_as_complex() } else { Ok(reals) }
    };
    let (op, inputs) = (op.to_owned(), inputs.into_iter().map(tensor).collect::<Result<Vec<_>>>()?);
    Ok(Box::new(move || Ok(compute(&op, &inputs)?.to_vec().wait()?)))
}

fn main() -> Outcome<()> {
    let choice = std::env::args().nth(1).map_or(Ok(DeviceChoice::Gpu(0)), |it| it.parse())?;
    let device = Device::open(native_options(choice)).wait()?;
    eprintln!("coracle runs on {} ({})", device.info(), device.info().driver);
    protocol::serve(|op, inputs| prepare(op, inputs, &device))
}
