//! The network.

use coracle::{
    ConvOptions, Device, PoolOptions, Result, Tensor,
    nn::{BatchNorm, Conv2d, Layer, Linear, Module},
};

#[derive(Module)]
struct Block {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Block {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let conv = Conv2d::new(inputs, outputs, 3, &ConvOptions::default().padding(1), device)?;
        Ok(Self { conv, norm: BatchNorm::new(outputs, device)? })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward(&self.conv.forward(x)?)?.relu()?.max_pool2d(&PoolOptions::new(2))
    }
}

/// From pixels [N, 28, 28] between 0 and 255 to the logits of ten classes.
#[derive(Module)]
pub struct Network {
    blocks: [Block; 2],
    classifier: Linear,
}

impl Network {
    pub fn new(device: &Device) -> Result<Self> {
        let blocks = [Block::new(1, 16, device)?, Block::new(16, 32, device)?];
        Ok(Self { blocks, classifier: Linear::new(32 * 7 * 7, 10, device)? })
    }
}

impl Layer for Network {
    fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let x = pixels.unsqueeze(1)?.div(255)?;
        let features = self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?;
        self.classifier.forward(&features.flatten(1, -1)?)
    }
}
