//! ResNet-18.

use coracle::{
    ConvOptions, Device, PoolOptions, Result, Tensor,
    nn::{BatchNorm, Conv2d, Layer, Linear, Module, Sequential},
};

pub const CLASSES: usize = 1000;

fn conv(
    [inputs, outputs]: [usize; 2],
    size: usize,
    stride: usize,
    device: &Device,
) -> Result<Sequential> {
    let options = ConvOptions::default().stride(stride).padding(size / 2);
    let conv = Conv2d::new(inputs, outputs, size, &options, device)?.without_bias();
    Ok(Sequential::new().then(conv).then(BatchNorm::new(outputs, device)?))
}

#[derive(Module)]
struct Block {
    first: Sequential,
    second: Sequential,
    shortcut: Sequential,
}

impl Block {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let stride = outputs / inputs;
        Ok(Self {
            first: conv([inputs, outputs], 3, stride, device)?,
            second: conv([outputs, outputs], 3, 1, device)?,
            shortcut: if stride > 1 {
                conv([inputs, outputs], 1, stride, device)?
            } else {
                Sequential::new()
            },
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.second.forward(&self.first.forward(x)?.relu()?)?.add(self.shortcut.forward(x)?)?.relu()
    }
}

pub fn resnet18(device: &Device) -> Result<Sequential> {
    let mut layers = conv([3, 64], 7, 2, device)?
        .then_apply(|x| x.relu()?.max_pool2d(&PoolOptions::new(3).stride(2).padding(1)));
    for pair in [64, 64, 64, 128, 128, 256, 256, 512, 512].windows(2) {
        layers = layers.then(Block::new(pair[0], pair[1], device)?);
    }
    Ok(layers.then_apply(|x| x.mean([2, 3], false)).then(Linear::new(512, CLASSES, device)?))
}
