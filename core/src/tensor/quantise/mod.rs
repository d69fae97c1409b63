//! Makes blocks. Those of 32 elements have the roundings of llama.cpp, so that the bytes are the same.

mod super_blocks;

use std::sync::Arc;

use half::f16;

use crate::{BlockFormat, DType, Error, Result, Tensor, base::require};

/// Writes a block of these values, and says whether its factors are finite.
type Encoder = fn(&[f32], &mut [u8]) -> bool;

const ENCODERS: [(BlockFormat, Encoder); 4] = [
    (BlockFormat::Q8_0, q8_0),
    (BlockFormat::Q4_0, q4_0),
    (BlockFormat::Q4K, super_blocks::q4_k),
    (BlockFormat::Q6K, super_blocks::q6_k),
];

impl Tensor {
    /// The nearest values in `Q8_0`, `Q6K`, `Q4K` or `Q4_0` blocks, which lie along the last dimension. It reads
    /// the tensor, and no gradient flows through it.
    pub async fn quantize(&self, format: BlockFormat) -> Result<Self> {
        const OP: &str = "quantize";
        let only_read = || format!("{format} can only be read; choose q8_0, q6_k, q4_k or q4_0");
        let encoder = ENCODERS.iter().find(|it| it.0 == format);
        let ((_, encode), len) =
            (encoder.ok_or_else(|| Error::invalid(OP, only_read()))?, format.block_len());
        require!(
            self.dtype().is_float() && self.shape().last().is_some_and(|it| it % len == 0),
            OP,
            "it takes floats whose last size is a multiple of {len}, not {self:?}"
        );
        let values = self.detach().to_dtype(DType::F32)?.to_vec::<f32>().await?;
        let mut bytes = vec![0; values.len() / len * format.block_bytes()];
        for (values, block) in values.chunks(len).zip(bytes.chunks_mut(format.block_bytes())) {
            require!(
                values.iter().all(|it| it.is_finite()) && encode(values, block),
                OP,
                "some of its values are too large for {format}, or not finite"
            );
        }
        Self::from_source(Arc::new(bytes), 0, self.shape(), DType::Quantised(format), self.device())
    }
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// Stores a factor as f16, and gives what that holds.
fn put_factor(factor: f32, place: &mut [u8]) -> f32 {
    let stored = f16::from_f32(factor);
    place[..2].copy_from_slice(&stored.to_le_bytes());
    stored.to_f32()
}

/// The value of the largest magnitude.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0f32, |most, &it| if it.abs() > most.abs() { it } else { most })
}

fn q8_0(run: &[f32], block: &mut [u8]) -> bool {
    let scale = extreme(run).abs() / 127.0;
    let factor = inverse(scale);
    for (code, value) in block[2..].iter_mut().zip(run) {
        *code = ((value * factor).round() as i8).cast_unsigned();
    }
    put_factor(scale, block).is_finite()
}

/// The extreme value gets code 0, the one with no mirror image.
fn q4_0(run: &[f32], block: &mut [u8]) -> bool {
    let scale = extreme(run) / -8.0;
    let factor = inverse(scale);
    let code = |at: usize| ((run[at] * factor + 8.5) as u8).min(15);
    block[2..].iter_mut().enumerate().for_each(|(at, pair)| *pair = code(at) | code(at + 16) << 4);
    put_factor(scale, block).is_finite()
}
