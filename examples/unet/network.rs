//! A 3D U-Net. Nothing in it knows about memory.

use coracle::{
    ConvOptions, Device, Interpolation, PoolOptions, Resize, Result, Tensor,
    nn::{Conv3d, GroupNorm, Layer, Module, Sequential},
};

/// The channels at each level. A volume's sides must divide by 2 for each level after the first.
const WIDTHS: [usize; 3] = [8, 16, 32];
pub const CLASSES: usize = 3;

fn block(inputs: usize, outputs: usize, device: &Device) -> Result<Sequential> {
    let same_size = ConvOptions::default().padding(1);
    [inputs, outputs].into_iter().try_fold(Sequential::new(), |layers, inputs| {
        let conv = Conv3d::new(inputs, outputs, 3, &same_size, device)?.without_bias();
        Ok(layers.then(conv).then(GroupNorm::new(4, outputs, device)?).then_apply(Tensor::relu))
    })
}

/// From volumes [N, 1, D, H, W] to the logits [N, classes, D, H, W] of each voxel.
#[derive(Module)]
pub struct UNet {
    first: Sequential,
    down: Vec<Sequential>,
    up: Vec<Sequential>,
    classifier: Conv3d,
}

impl UNet {
    pub fn new(device: &Device) -> Result<Self> {
        let levels = || WIDTHS.windows(2);
        Ok(Self {
            first: block(1, WIDTHS[0], device)?,
            down: levels().map(|it| block(it[0], it[1], device)).collect::<Result<_>>()?,
            up: levels().map(|it| block(it[0] + it[1], it[0], device)).collect::<Result<_>>()?,
            classifier: Conv3d::new(WIDTHS[0], CLASSES, 1, &ConvOptions::default(), device)?,
        })
    }
}

impl Layer for UNet {
    fn forward(&self, volumes: &Tensor) -> Result<Tensor> {
        let (mut x, mut skips) = (self.first.forward(volumes)?, Vec::new());
        for block in &self.down {
            skips.push(x.clone());
            x = block.forward(&x.max_pool3d(&PoolOptions::new(2))?)?;
        }
        for (block, skip) in self.up.iter().zip(skips).rev() {
            let larger = x.interpolate(&Resize::by(&[2.0]), Interpolation::Nearest)?;
            x = block.forward(&Tensor::cat(&[skip, larger], 1)?)?;
        }
        self.classifier.forward(&x)
    }
}
