//! Made-up scans: an organ with a lesion in it, under noise as strong as their contrast.

use coracle::{DType, Device, Result, Tensor};

/// A volume [1, 1, side, side, side], and the class of each voxel: background, organ or lesion. It
/// draws from the device's generator.
pub fn scan(side: usize, device: &Device) -> Result<[Tensor; 2]> {
    let places = Tensor::linspace(-1.0, 1.0, side, device)?;
    let ball = |spread: f64, radius: f64| {
        let mut squares = Tensor::zeros((), DType::F32, device)?;
        for shape in [[side, 1, 1], [1, side, 1], [1, 1, side]] {
            let centre = Tensor::rand((), device)?.sub(0.5)?.mul(spread)?;
            squares = squares.add(places.reshape(shape)?.sub(centre)?.square()?)?;
        }
        squares.lt(radius * radius)
    };
    let classes =
        ball(0.6, 0.4)?.where_cond(2, ball(0.3, 0.8)?.to_dtype(DType::I32)?)?.unsqueeze(0)?;
    let volume = Tensor::randn(classes.shape(), device)?.add(&classes)?.unsqueeze(1)?;
    Ok([volume, classes])
}
