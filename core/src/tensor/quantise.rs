//! Makes blocks, with the roundings that llama.cpp has, so that the bytes are the same.

use std::sync::Arc;

use half::f16;

use crate::{
    BlockFormat, DType, Result, Tensor,
    base::{quantised::RUN, require},
};

impl Tensor {
    /// The nearest values in `Q8_0` or `Q4_0` blocks, which lie along the last dimension. It reads
    /// the tensor, and no gradient flows through it.
    pub async fn quantize(&self, format: BlockFormat) -> Result<Self> {
        const OP: &str = "quantize";
        let encode = match format {
            BlockFormat::Q8_0 => Some(q8_0 as fn(&[f32; RUN], &mut [u8]) -> f32),
            BlockFormat::Q4_0 => Some(q4_0 as _),
            _ => None,
        };
        let only_read = || format!("{format} can only be read; choose q8_0 or q4_0");
        let encode = encode.ok_or_else(|| crate::Error::invalid(OP, only_read()))?;
        require!(
            self.dtype().is_float() && self.shape().last().is_some_and(|it| it % RUN == 0),
            OP,
            "it takes floats whose last size is a multiple of {RUN}, not {self:?}"
        );
        let values = self.detach().to_dtype(DType::F32)?.to_vec::<f32>().await?;
        let mut bytes = vec![0; values.len() / RUN * format.block_bytes()];
        for (run, block) in values.as_chunks().0.iter().zip(bytes.chunks_mut(format.block_bytes()))
        {
            let scale = f16::from_f32(encode(run, &mut block[2..]));
            require!(
                scale.is_finite() && run.iter().all(|it| it.is_finite()),
                OP,
                "some of its values are too large for {format}, or not finite"
            );
            block[..2].copy_from_slice(&scale.to_le_bytes());
        }
        Self::from_source(Arc::new(bytes), 0, self.shape(), DType::Quantised(format), self.device())
    }
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// Writes the codes, and returns the scale.
fn q8_0(run: &[f32; RUN], codes: &mut [u8]) -> f32 {
    let scale = run.iter().fold(0f32, |most, it| most.max(it.abs())) / 127.0;
    let factor = inverse(scale);
    for (code, value) in codes.iter_mut().zip(run) {
        *code = ((value * factor).round() as i8).cast_unsigned();
    }
    scale
}

/// The value of the largest magnitude gets code 0, the one with no mirror image.
fn q4_0(run: &[f32; RUN], codes: &mut [u8]) -> f32 {
    let scale =
        run.iter().fold(0f32, |most, &it| if it.abs() > most.abs() { it } else { most }) / -8.0;
    let factor = inverse(scale);
    let code = |at: usize| ((run[at] * factor + 8.5) as u8).min(15);
    codes.iter_mut().enumerate().for_each(|(at, pair)| *pair = code(at) | code(at + 16) << 4);
    scale
}
