//! The running results of reductions and scans. They take 64 bits whatever the lane, so that a
//! long sum of f32 is rounded only once.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use crate::{
    base::{
        HAS_COMPLEX, IS_NATIVE, Lane,
        function::{Number, c64, elements},
    },
    executor::cpu::simd::{fold, vectorised},
    ir::graph::Fold,
};

/// Calls a function with one more argument: the closure that does a fold in 64 bits.
macro_rules! for_fold {
    ($totals:expr, $function:ident($($argument:expr),*)) => {
        match ($totals.lane, $totals.fold) {
            (Lane::F32 | Lane::F64, Fold::Sum) => $function($($argument,)* |a: f64, b| a + b),
            (Lane::F32 | Lane::F64, Fold::Product) => $function($($argument,)* |a: f64, b| a * b),
            (Lane::F32 | Lane::F64, Fold::Max) => $function($($argument,)* maximum),
            (Lane::F32 | Lane::F64, Fold::Min) => $function($($argument,)* |a: f64, b| -maximum(-a, -b)),
            (Lane::C64, Fold::Sum) if HAS_COMPLEX => $function($($argument,)* |a: c64, b| a + b),
            (Lane::C64, _) if HAS_COMPLEX => $function($($argument,)* |a: c64, b| a * b),
            (_, Fold::Sum) => $function($($argument,)* i64::wrapping_add),
            (_, Fold::Product) => $function($($argument,)* i64::wrapping_mul),
            (_, Fold::Max) => $function($($argument,)* i64::max),
            (_, Fold::Min) => $function($($argument,)* i64::min),
        }
    };
}

/// It passes a NaN on.
#[inline(always)]
pub(super) fn maximum(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

/// One total for each column of some rows. The `u64`s hold the bits of either type.
pub(super) struct Totals {
    fold: Fold,
    lane: Lane,
    identity: u64,
    totals: Vec<u64>,
    /// The rows that were last taken in.
    rows: Vec<u64>,
    /// What was last given out.
    words: Vec<u32>,
}

impl Totals {
    pub fn new(fold: Fold, lane: Lane) -> Self {
        let mut rows = Vec::new();
        widen(lane, &cast::<_, [u32; 2]>(fold.identity(lane))[..lane.words()], &mut rows);
        Self { fold, lane, identity: rows[0], totals: Vec::new(), rows, words: Vec::new() }
    }

    /// Makes them `count` totals of nothing.
    pub fn restart(&mut self, count: usize) {
        self.totals.clear();
        self.totals.resize(count, self.identity);
    }

    /// Takes in equally many rows for each group of `width` totals, one group after another.
    pub fn add(&mut self, rows: &[u32], width: usize) {
        let extreme;
        let rows = match (self.lane, self.fold, self.totals.len()) {
            (Lane::F32, Fold::Max | Fold::Min, 1) if IS_NATIVE => {
                extreme = [extreme_of(rows, self.fold == Fold::Min)];
                &extreme
            }
            _ => rows,
        };
        widen(self.lane, rows, &mut self.rows);
        for_fold!(self, add_rows(&mut self.totals, &self.rows, width, self.identity));
    }

    /// As elements of the lane.
    pub fn results(&mut self) -> &[u32] {
        narrow(self.lane, &self.totals, &mut self.words)
    }

    /// Takes in some rows, and gives the totals after each. One starts afresh where `restarts` says
    /// so of an element's place among the rows.
    pub fn scan(&mut self, rows: &[u32], restarts: &dyn Fn(usize) -> bool) -> &[u32] {
        widen(self.lane, rows, &mut self.rows);
        for_fold!(self, scan_rows(&mut self.totals, &mut self.rows, restarts));
        narrow(self.lane, &self.rows, &mut self.words)
    }
}

/// The bits of the largest or the smallest float. Integers compare faster, and a NaN becomes the largest of them.
fn extreme_of(floats: &[u32], is_smallest: bool) -> u32 {
    let sign = u32::from(is_smallest) << 31;
    // It orders the bits as their floats are, and is its own inverse.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let largest = vectorised(
        #[inline(always)]
        || {
            let mut largest = i32::MIN;
            for &bits in floats {
                let if_nan = (0x7f80_0000 - (bits.cast_signed() & i32::MAX)) >> 31 ^ i32::MIN;
                largest = largest.max(ordered((bits ^ sign).cast_signed()).max(if_nan));
            }
            largest
        },
    );
    ordered(largest).cast_unsigned() ^ sign
}

fn add_rows<T: Pod>(
    totals: &mut [u64],
    rows: &[u64],
    width: usize,
    identity: u64,
    combine: impl Fn(T, T) -> T + Copy,
) {
    let (group_len, rows) = (rows.len() / totals.len() * width, cast_slice::<_, T>(rows));
    let groups = cast_slice_mut::<_, T>(totals).chunks_mut(width).zip(rows.chunks(group_len));
    vectorised(
        #[inline(always)]
        || {
            for (totals, rows) in groups {
                if let [total] = totals {
                    *total = combine(*total, fold(rows, cast(identity), combine));
                    continue;
                }
                for row in rows.chunks(width) {
                    totals.iter_mut().zip(row).for_each(|(sum, &it)| *sum = combine(*sum, it));
                }
            }
        },
    );
}

fn scan_rows<T: Pod>(
    totals: &mut [u64],
    rows: &mut [u64],
    restarts: &dyn Fn(usize) -> bool,
    combine: impl Fn(T, T) -> T,
) {
    let columns = (0..totals.len()).cycle();
    for (at, (value, column)) in rows.iter_mut().zip(columns).enumerate() {
        if !restarts(at) {
            *value = cast(combine(cast(totals[column]), cast(*value)));
        }
        totals[column] = *value;
    }
}

fn widen(lane: Lane, words: &[u32], out: &mut Vec<u64>) {
    #[inline(always)]
    fn each<T: Number, Wide: Pod + From<T>>(words: &[u32], out: &mut [u64]) {
        for (out, &words) in out.iter_mut().zip(elements::<T>(words)) {
            *out = cast(Wide::from(cast(words)));
        }
    }
    out.resize(words.len() / lane.words(), 0);
    vectorised(
        #[inline(always)]
        || match lane {
            Lane::F32 => each::<f32, f64>(words, out),
            Lane::I32 => each::<i32, i64>(words, out),
            Lane::U32 => each::<u32, i64>(words, out),
            Lane::I64 | Lane::F64 | Lane::C64 => each::<i64, i64>(words, out),
        },
    );
}

fn narrow<'a>(lane: Lane, totals: &[u64], out: &'a mut Vec<u32>) -> &'a [u32] {
    out.clear();
    match lane {
        Lane::F32 => out.extend(totals.iter().map(|&it| (f64::from_bits(it) as f32).to_bits())),
        Lane::I32 | Lane::U32 => out.extend(totals.iter().map(|&it| it as u32)),
        Lane::I64 | Lane::F64 | Lane::C64 => out.extend_from_slice(cast_slice(totals)),
    }
    out
}
