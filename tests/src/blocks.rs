//! Quantised tensors for tests.

use std::sync::Arc;

use coracle::{BlockFormat, DType, Device, Result, Tensor, f16};

use crate::array::Random;

/// Blocks of random codes, whose values are at most about `reach`.
pub fn random_blocks(format: BlockFormat, elements: usize, reach: f32, seed: u64) -> Vec<u8> {
    // The places of the f16 factors, and the largest code that each multiplies.
    let factors: &[(usize, f32)] = match format {
        BlockFormat::Q8_0 => &[(0, 128.0)],
        BlockFormat::Q4_0 => &[(0, 8.0)],
        BlockFormat::Q5_0 => &[(0, 16.0)],
        BlockFormat::Q4_1 => &[(0, 8.0), (2, -1.0)],
        BlockFormat::Q5_1 => &[(0, 16.0), (2, -1.0)],
        BlockFormat::Q4K => &[(0, 15.0 * 63.0), (2, 2.0 * 63.0)],
        BlockFormat::Q5K => &[(0, 31.0 * 63.0), (2, 2.0 * 63.0)],
        BlockFormat::Q6K => &[(208, 32.0 * 128.0)],
        BlockFormat::Q2K => &[(80, 3.0 * 15.0), (82, 2.0 * 15.0)],
        BlockFormat::Q3K => &[(108, 4.0 * 32.0)],
        BlockFormat::Iq4Nl => &[(0, 127.0)],
        BlockFormat::Iq4Xs => &[(0, 127.0 * 32.0)],
        BlockFormat::Iq3S => &[(0, 15.0 * 31.0)],
        BlockFormat::Iq3Xxs => &[(0, 62.0 * 31.0 / 4.0)],
        BlockFormat::Mxfp4 => &[],
        _ => &[(0, 43.0 * 31.0 / 8.0)],
    };
    let (mut random, size) = (Random(seed), DType::Quantised(format).bytes(elements) as usize);
    let mut bytes: Vec<u8> =
        (0..size.div_ceil(8)).flat_map(|_| random.bits().to_le_bytes()).collect();
    bytes.truncate(size);
    for block in bytes.chunks_mut(format.block_bytes()) {
        let scale = reach * (0.75 + random.value() as f32 / 4.0);
        if format == BlockFormat::Mxfp4 {
            block[0] = ((scale / 6.0).to_bits() >> 23) as u8;
        }
        for &(at, largest) in factors {
            block[at..at + 2].copy_from_slice(&f16::from_f32(scale / largest).to_le_bytes());
        }
    }
    bytes
}

/// A tensor of such blocks, with values of at most about 1.
pub fn quantised(
    format: BlockFormat,
    shape: &[usize],
    seed: u64,
    device: &Device,
) -> Result<Tensor> {
    let bytes = random_blocks(format, shape.iter().product(), 1.0, seed);
    Tensor::from_source(Arc::new(bytes), 0, shape, DType::Quantised(format), device)
}
