//! Tensors that a file has in another form than the kernels read. They are converted as they are read, and never held whole.

use std::{borrow::Cow, ops::Range, sync::Arc};

use crate::{
    BlockFormat, BoxFuture, ByteSource, DType, Device, Error, Result, Shareable, Tensor, bf16,
    formats::{SafeTensors, SafeTensorsEntry},
};

/// Makes some units, from the same units of each input. It is told the number of the first.
trait Recode: Fn(u64, &[Cow<'_, [u8]>], &mut Vec<u8>) + Shareable {}
impl<F: Fn(u64, &[Cow<'_, [u8]>], &mut Vec<u8>) + Shareable> Recode for F {}

struct Input {
    source: Arc<dyn ByteSource>,
    offset: u64,
    unit_bytes: u64,
}

struct Recoded {
    inputs: Vec<Input>,
    /// A unit is one of its elements or blocks.
    dtype: DType,
    size: u64,
    recode: Box<dyn Recode>,
}

impl Recoded {
    fn tensor(
        inputs: Vec<Input>,
        recode: Box<dyn Recode>,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let size = dtype.bytes(shape.iter().product());
        Tensor::from_source(Arc::new(Self { inputs, dtype, size, recode }), 0, shape, dtype, device)
    }

    fn units(&self, range: &Range<u64>) -> Range<u64> {
        let unit = self.dtype.size() as u64;
        range.start / unit..range.end.div_ceil(unit)
    }
}

impl Input {
    fn of(entry: &SafeTensorsEntry<'_>, unit_bytes: u64) -> Self {
        Self { source: entry.source.clone(), offset: entry.offset, unit_bytes }
    }

    fn range(&self, units: &Range<u64>) -> Range<u64> {
        self.offset + units.start * self.unit_bytes..self.offset + units.end * self.unit_bytes
    }
}

impl ByteSource for Recoded {
    fn name(&self) -> &str {
        self.inputs[0].source.name()
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        Box::pin(async move {
            let (units, unit, mut parts) =
                (self.units(&range), self.dtype.size() as u64, Vec::new());
            for input in &self.inputs {
                parts.push(input.source.read_exact(input.range(&units)).await?);
            }
            let mut bytes = Vec::with_capacity(((units.end - units.start) * unit) as usize);
            (self.recode)(units.start, &parts, &mut bytes);
            bytes.drain(..(range.start % unit) as usize);
            bytes.truncate((range.end - range.start) as usize);
            Ok(bytes.into())
        })
    }

    fn will_read(&self, range: Range<u64>) {
        self.inputs.iter().for_each(|it| it.source.will_read(it.range(&self.units(&range))));
    }

    fn check_unchanged(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|it| it.source.check_unchanged())
    }
}

/// A function of each f32 that lies from this offset on.
pub(super) fn mapped(
    source: Arc<dyn ByteSource>,
    offset: u64,
    shape: &[usize],
    change: fn(f32) -> f32,
    device: &Device,
) -> Result<Tensor> {
    let recode = move |_, parts: &[Cow<'_, [u8]>], out: &mut Vec<u8>| {
        out.extend(
            parts[0]
                .as_chunks()
                .0
                .iter()
                .flat_map(|it| change(f32::from_le_bytes(*it)).to_le_bytes()),
        );
    };
    Recoded::tensor(
        vec![Input { source, offset, unit_bytes: 4 }],
        Box::new(recode),
        shape,
        DType::F32,
        device,
    )
}

/// Each nibble of a word, in a byte of its own.
fn spread(nibbles: u32) -> u64 {
    let wide = u64::from(nibbles);
    let wide = (wide | wide << 16) & 0x0000_ffff_0000_ffff;
    let wide = (wide | wide << 8) & 0x00ff_00ff_00ff_00ff;
    (wide | wide << 4) & 0x0f0f_0f0f_0f0f_0f0f
}

/// gpt-oss has the exponents apart, and neighbours in one byte. A block has the halves of a run in the halves of its bytes.
fn mxfp4(_: u64, parts: &[Cow<'_, [u8]>], out: &mut Vec<u8>) {
    for (codes, &exponent) in parts[0].as_chunks::<16>().0.iter().zip(&*parts[1]) {
        let word = |at: usize| spread(u32::from_le_bytes(codes.as_chunks().0[at]));
        let mut block = [exponent; 17];
        block[1..9].copy_from_slice(&(word(0) | word(2) << 4).to_le_bytes());
        block[9..].copy_from_slice(&(word(1) | word(3) << 4).to_le_bytes());
        out.extend_from_slice(&block);
    }
}

/// The float of 8 bits with 4 for its exponent.
fn e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let magnitude = match exponent {
        _ if byte & 127 == 127 => f32::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if byte < 128 { magnitude } else { -magnitude }
}

/// A weight that a checkpoint has packed, with the name of the tensor that has its scales. It is `None` for any other.
/// `tile` has the rows and columns that share a scale of 8-bit floats, unless the whole matrix does.
pub(super) async fn unpacked(
    file: &SafeTensors,
    name: &str,
    tile: Option<[usize; 2]>,
    device: &Device,
) -> Result<Option<(Tensor, String)>> {
    let entry = file.entry(name)?;
    let unfit = |scales: &str| {
        Error::file(
            entry.source.name(),
            format!("tensor {name} does not fit its scales in {scales}"),
        )
    };
    match (entry.dtype, entry.shape, name.strip_suffix("_blocks")) {
        ("U8", [rows @ .., runs, 16], Some(stem)) => {
            let scales = format!("{stem}_scales");
            let exponents = file.entry(&scales)?;
            if exponents.dtype != "U8" || exponents.shape != [rows, &[*runs]].concat() {
                return Err(unfit(&scales));
            }
            let (inputs, shape) = (
                vec![Input::of(&entry, 16), Input::of(&exponents, 1)],
                [rows, &[runs * 32]].concat(),
            );
            let tensor = Recoded::tensor(
                inputs,
                Box::new(mxfp4),
                &shape,
                DType::Quantised(BlockFormat::Mxfp4),
                device,
            )?;
            Ok(Some((tensor, scales)))
        }
        ("F8_E4M3", &[rows, columns @ (1..)], _)
            if file.entry(&format!("{name}_scale_inv")).is_ok() =>
        {
            let (scales, [down, across]) =
                (format!("{name}_scale_inv"), tile.unwrap_or([rows, columns]).map(|it| it.max(1)));
            let factors = file.load(&scales, &Device::cpu()).await?.to_vec::<f32>().await?;
            if factors.len() != rows.div_ceil(down) * columns.div_ceil(across)
                || entry.bytes / columns as u64 != rows as u64
            {
                return Err(unfit(&scales));
            }
            let values: Vec<_> = (0..=u8::MAX).map(e4m3).collect();
            let recode = move |first: u64, parts: &[Cow<'_, [u8]>], out: &mut Vec<u8>| {
                let (mut at, mut rest) = (first, &parts[0][..]);
                while !rest.is_empty() {
                    let (row, column) =
                        ((at / columns as u64) as usize, (at % columns as u64) as usize);
                    let (factor, run) = (
                        factors[row / down * columns.div_ceil(across) + column / across],
                        across - column % across,
                    );
                    let codes;
                    (codes, rest) = rest.split_at(run.min(columns - column).min(rest.len()));
                    out.extend(codes.iter().flat_map(|&it| {
                        bf16::from_f32(values[usize::from(it)] * factor).to_le_bytes()
                    }));
                    at += codes.len() as u64;
                }
            };
            let tensor = Recoded::tensor(
                vec![Input::of(&entry, 1)],
                Box::new(recode),
                entry.shape,
                DType::BF16,
                device,
            )?;
            Ok(Some((tensor, scales)))
        }
        _ => Ok(None),
    }
}
