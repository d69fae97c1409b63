//! Burn's worker for `peers.py`: its wgpu back end, with fusion and autotuning.

#[path = "../../protocol.rs"]
mod protocol;

use burn::tensor::{
    Device, DeviceKind, Tensor, TensorData,
    activation::{log_softmax, relu, softmax},
    module::{attention, conv2d, layer_norm, max_pool2d},
    ops::{ConvOptions, MaxPoolOptions},
};
use protocol::{Input, Outcome, Work};

fn tensor<const D: usize>((values, shape): &Input, device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.clone(), shape.clone()), device)
}

fn work<const D: usize>(compute: impl Fn() -> Tensor<D> + 'static) -> Outcome<Work> {
    Ok(Box::new(move || Ok(compute().into_data().as_slice::<f32>()?.to_vec())))
}

fn convolve(x: Tensor<4>, weight: Tensor<4>) -> Tensor<4> {
    let groups = x.dims()[1] / weight.dims()[1];
    conv2d(x, weight, None, ConvOptions::new([1, 1], [1, 1], [1, 1], groups))
}

fn matmul<const D: usize>(inputs: &[Input], device: &Device) -> Outcome<Work> {
    let [a, b] = [0, 1].map(|at| tensor::<D>(&inputs[at], device));
    work(move || a.clone().matmul(b.clone()))
}

fn training_step(inputs: &[Input], device: &Device) -> Outcome<Work> {
    let device = device.clone().autodiff();
    let [images, first, second] = [0, 2, 3].map(|at| tensor::<4>(&inputs[at], &device));
    let [classes, last] = [1, 4].map(|at| tensor::<2>(&inputs[at], &device));
    work(move || {
        let filters = [&first, &second].map(|it| it.clone().require_grad());
        let last = last.clone().require_grad();
        let features = filters.iter().fold(images.clone(), |x, filter| {
            max_pool2d(relu(convolve(x, filter.clone())), MaxPoolOptions::new([2, 2]))
        });
        let logits = features.flatten::<2>(1, 3).matmul(last.clone());
        let grads = (log_softmax(logits, 1) * classes.clone()).sum().neg().backward();
        let [first, second] = filters.map(|it| {
            let grad = it.grad(&grads).expect("the loss depends on it");
            (it.inner() - grad * 0.01).flatten::<1>(0, 3)
        });
        let grad = last.grad(&grads).expect("the loss depends on it");
        Tensor::cat(vec![first, second, (last.inner() - grad * 0.01).flatten(0, 1)], 0)
    })
}

fn prepare(op: &str, inputs: &[Input], device: &Device) -> Outcome<Work> {
    match op {
        "matmul" if inputs[0].1.len() == 3 => matmul::<3>(inputs, device),
        "matmul" => matmul::<2>(inputs, device),
        "convolution" => {
            let [x, weight] = [0, 1].map(|at| tensor(&inputs[at], device));
            work(move || convolve(x.clone(), weight.clone()))
        }
        "attention" => {
            let [q, k, v] = [0, 1, 2].map(|at| tensor(&inputs[at], device));
            work(move || attention(q.clone(), k.clone(), v.clone(), None, None, Default::default()))
        }
        "softmax" => {
            let x = tensor::<2>(&inputs[0], device);
            work(move || softmax(x.clone(), 1))
        }
        "layer_norm" => {
            let x = tensor::<2>(&inputs[0], device);
            let [weight, bias] = [1, 2].map(|at| tensor(&inputs[at], device));
            work(move || layer_norm(x.clone(), weight.clone(), Some(bias.clone()), 1e-5))
        }
        "training_step" => training_step(inputs, device),
        _ => Err(format!("{op} is unknown").into()),
    }
}

fn main() -> Outcome<()> {
    let device = Device::wgpu(DeviceKind::DefaultDevice);
    protocol::serve(|op, inputs| prepare(op, &inputs, &device))
}
