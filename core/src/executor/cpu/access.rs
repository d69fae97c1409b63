//! Moves elements between buffers of any dtype and stride, and dense runs of their lanes' words.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice_mut};
use half::{bf16, f16};

use super::{
    blocks,
    region::Region,
    simd::{Float, vectorised},
};
use crate::{
    DType,
    base::{
        HAS_COMPLEX, HAS_F64, IS_NATIVE, Lane,
        function::{c64, elements, elements_mut},
    },
    ir::{graph::Dims, program::View},
};

/// Elements that are `stride` apart from `address` on.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub address: usize,
    pub stride: isize,
}

impl Run {
    #[inline(always)]
    pub fn at(self, step: usize) -> usize {
        self.address.wrapping_add_signed(step as isize * self.stride)
    }
}

/// Calls `visit` for each run among the elements `indices` of a view, with its place in them.
#[inline(always)]
pub(super) fn for_each_run(
    view: &View,
    arguments: &[u32],
    indices: Range<usize>,
    mut visit: impl FnMut(Run, Range<usize>),
) {
    let mut address = view.offset.resolve(arguments) as usize;
    let Some((&(size, stride), outer)) = view.runs.split_last() else {
        return visit(Run { address, stride: 0 }, 0..indices.len());
    };
    let (mut first, mut rest) = (indices.start % size, indices.start / size);
    let mut positions: Dims = smallvec::smallvec![0; outer.len()];
    for (position, &(size, stride)) in positions.iter_mut().zip(outer).rev() {
        (*position, rest) = (rest % size, rest / size);
        address = Run { address, stride }.at(*position);
    }
    let mut done = 0;
    while done < indices.len() {
        let end = indices.len().min(done + size - first);
        visit(Run { address: Run { address, stride }.at(first), stride }, done..end);
        (first, done) = (0, end);
        // Counts up like an odometer, which needs no division.
        for (position, &(size, stride)) in positions.iter_mut().zip(outer).rev() {
            *position += 1;
            address = address.wrapping_add_signed(stride);
            if *position < size {
                break;
            }
            *position = 0;
            address = address.wrapping_add_signed(-stride * size as isize);
        }
    }
}

#[inline(always)]
pub(super) fn read_run(region: Region<'_>, dtype: DType, run: Run, out: &mut [u32]) {
    #[inline(always)]
    fn read<T: Pod, L: Pod>(
        region: Region<'_>,
        run: Run,
        out: &mut [u32],
        decode: impl Fn(T) -> L,
    ) {
        let out: &mut [L] = cast_slice_mut(out);
        match run.stride {
            0 => out.fill(decode(region.slice(run.address, 1)[0])),
            1 => {
                let values = region.slice(run.address, out.len());
                out.iter_mut().zip(values).for_each(|(out, &value)| *out = decode(value));
            }
            _ => {
                for (step, out) in out.iter_mut().enumerate() {
                    *out = decode(region.slice(run.at(step), 1)[0]);
                }
            }
        }
    }
    match dtype {
        DType::F32 | DType::I32 | DType::U32 => read(region, run, out, |word: u32| word),
        DType::I64 | DType::F64 | DType::C64 => read(region, run, out, |words: [u32; 2]| words),
        DType::F16 => read(region, run, out, |value: f16| value.widen().to_bits()),
        DType::BF16 => read(region, run, out, |value: bf16| value.widen().to_bits()),
        DType::U8 => read(region, run, out, |byte: u8| u32::from(byte)),
        DType::Bool => read(region, run, out, |byte: u8| u32::from(byte != 0)),
        DType::Quantised(_) => {
            dtype.blocks().into_iter().for_each(|it| blocks::read(region, it, run, out))
        }
    }
}

/// The values are ones that `dtype` can hold.
///
/// # Safety
///
/// No other thread may touch these elements meanwhile.
#[inline(always)]
pub(super) unsafe fn write_run(region: Region<'_>, dtype: DType, run: Run, values: &[u32]) {
    macro_rules! write {
        ($values:expr, $encode:expr) => {
            if run.stride == 1 {
                // SAFETY: the caller has these elements to itself.
                let out = unsafe { region.slice_mut(run.address, $values.len()) };
                out.iter_mut().zip($values).for_each(|(out, &value)| *out = $encode(value));
            } else {
                for (step, &value) in $values.iter().enumerate() {
                    // SAFETY: as above.
                    let out = unsafe { region.slice_mut(run.at(step), 1) };
                    out[0] = $encode(value);
                }
            }
        };
    }
    match dtype {
        DType::F32 | DType::I32 | DType::U32 => write!(values, |word: u32| word),
        DType::I64 | DType::F64 | DType::C64 => {
            write!(elements::<i64>(values), |words: [u32; 2]| words)
        }
        DType::F16 => write!(values, |word| f16::from_f32(cast(word))),
        DType::BF16 => write!(values, |word| (word >> 16) as u16),
        DType::U8 | DType::Bool => write!(values, |word| word as u8),
        DType::Quantised(_) => unreachable!("no op gives blocks"),
    }
}

/// `value as i32`, which x86 would do one element at a time.
#[inline(always)]
fn truncated(value: f32) -> i32 {
    const LIMIT: f32 = 2_147_483_648.0;
    let is_inside = value.abs() < LIMIT;
    // SAFETY: it is finite, and fits.
    let inside = unsafe { (if is_inside { value } else { 0.0 }).to_int_unchecked::<i32>() };
    inside | if value >= LIMIT { i32::MAX } else { 0 } | if value <= -LIMIT { i32::MIN } else { 0 }
}

/// Converts lanes to values that `to` can hold.
pub(super) fn convert(from: Lane, to: DType, values: &[u32], out: &mut [u32]) {
    macro_rules! each {
        ($type:ty) => {
            match to {
                DType::F32 => each!($type => f32, |value| value as f32),
                DType::F16 => each!($type => f32, |value| f16::from_f32(value as f32).widen()),
                DType::BF16 => each!($type => f32, |value| bf16::from_f32(value as f32).widen()),
                DType::I32 => each!($type => i32, |value| value as i32),
                DType::I64 => each!($type => i64, |value| value as i64),
                DType::U32 => each!($type => u32, |value| value as u32),
                DType::U8 => each!($type => i32, |value| value as i32 & 0xff),
                DType::Bool => each!($type => i32, |value| i32::from(value != <$type>::default())),
                DType::F64 if HAS_F64 => each!($type => f64, |value| value as f64),
                DType::C64 if HAS_COMPLEX => each!($type => c64, |value| c64::from(value as f32)),
                _ => unreachable!("the tensor API refuses other casts"),
            }
        };
        ($type:ty => $lane:ty, |$value:ident| $converted:expr) => {
            for (out, &words) in elements_mut::<$lane>(out).iter_mut().zip(elements::<$type>(values)) {
                let $value: $type = cast(words);
                *out = cast::<$lane, _>($converted);
            }
        };
    }
    vectorised(
        #[inline(always)]
        || match from {
            Lane::F32 if IS_NATIVE && to == DType::I32 => {
                each!(f32 => i32, |value| truncated(value))
            }
            Lane::F32 if IS_NATIVE && to == DType::U8 => {
                each!(f32 => i32, |value| truncated(value) & 0xff)
            }
            Lane::F32 => each!(f32),
            Lane::I32 => each!(i32),
            Lane::U32 => each!(u32),
            Lane::I64 => each!(i64),
            Lane::F64 if HAS_F64 => each!(f64),
            // Without the feature it is only ever cast to f32, and a complex number always is.
            Lane::F64 => each!(f64 => f32, |value| value as f32),
            Lane::C64 if to == DType::Bool => {
                each!(c64 => i32, |value| i32::from(value != c64::ZERO))
            }
            Lane::C64 => each!(c64 => f32, |value| value.re),
        },
    );
}

/// The words of some elements of a lane.
pub(super) fn words_of(elements: Range<usize>, lane: Lane) -> Range<usize> {
    elements.start * lane.words()..elements.end * lane.words()
}
