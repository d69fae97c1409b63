//! Makes blocks of 256 elements, whose parts have scales that are quantised in turn.
//!
//! Each part tries a few spacings of its levels, and fits the best by least squares. Large values count more,
//! since a model suffers more from their errors.

use std::array::from_fn;

use super::{extreme, inverse, put_factor};

/// The nearest whole number from 0 to `top`.
fn nearest(value: f32, top: f32) -> f32 {
    // Adding this drops the fraction. It takes no call, so the loops become SIMD.
    const WHOLE: f32 = (1 << 23) as f32;
    value.clamp(0.0, top) + WHOLE - WHOLE
}

fn sum<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let lanes: [f32; 8] = from_fn(|lane| (0..N / 8).map(|at| term(at * 8 + lane)).sum());
    lanes.iter().sum()
}

/// Values that share a scale, with how much the error of each counts.
struct Part<'a, const N: usize> {
    values: &'a [f32; N],
    weights: [f32; N],
    top: f32,
}

/// The levels `scale * code + offset`.
#[derive(Clone, Copy)]
struct Levels {
    scale: f32,
    offset: f32,
}

impl<'a, const N: usize> Part<'a, N> {
    fn new(values: &'a [f32; N], top: f32) -> Self {
        let usual = inverse((sum::<N>(|at| values[at] * values[at]) / N as f32).sqrt());
        Self { values, weights: values.map(|it| 1.0 + it.abs() * usual), top }
    }

    fn codes(&self, Levels { scale, offset }: Levels) -> [f32; N] {
        let factor = inverse(scale);
        self.values.map(|it| nearest((it - offset) * factor, self.top))
    }

    fn weighted(&self, term: impl Fn(usize) -> f32) -> f32 {
        sum::<N>(|at| self.weights[at] * term(at))
    }

    /// The choice whose levels come closest.
    fn best<T: Copy>(&self, choices: impl Iterator<Item = T>, levels: impl Fn(T) -> Levels) -> T {
        let error = |it: Levels| {
            let codes = self.codes(it);
            self.weighted(|at| (it.scale * codes[at] + it.offset - self.values[at]).powi(2))
        };
        let rated = choices.map(|it| (error(levels(it)), it));
        rated.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are choices").1
    }

    /// Its best levels, of which the lowest is not positive.
    fn with_offset(&self) -> Levels {
        let low = self.values.iter().fold(0f32, |a, &b| a.min(b));
        let span = self.values.iter().fold(low, |a, &b| a.max(b)) - low;
        let (total, mean) = (self.weighted(|_| 1.0), self.weighted(|at| self.values[at]));
        let fitted = |step: i8| {
            let tried = Levels { scale: span / (self.top + f32::from(step) / 5.0), offset: low };
            let codes = self.codes(tried);
            let [sum, squares, products] =
                [&[1.0; N], &codes, self.values].map(|it| self.weighted(|at| codes[at] * it[at]));
            let spread = total * squares - sum * sum;
            let offset = ((squares * mean - sum * products) / spread).min(0.0);
            let scale = (products - offset * sum) / squares;
            if spread > 0.0 && scale > 0.0 { Levels { scale, offset } } else { tried }
        };
        self.best((-5..=7).map(fitted), |it| it)
    }

    fn around(&self, scale: f32) -> Levels {
        Levels { scale, offset: -scale * (self.top + 1.0) / 2.0 }
    }

    /// Its best scale for levels around zero.
    fn without_offset(&self) -> f32 {
        let (zero, extreme) = ((self.top + 1.0) / 2.0, extreme(self.values));
        let fitted = |step: i8| {
            let steps = self
                .codes(self.around(-extreme / (zero + f32::from(step) / 5.0)))
                .map(|it| it - zero);
            self.weighted(|at| steps[at] * self.values[at])
                * inverse(self.weighted(|at| steps[at] * steps[at]))
        };
        self.best((-6..=6).map(fitted), |it| self.around(it))
    }
}

/// The two whole numbers on either side, within bounds.
fn neighbours(value: f32, low: f32, high: f32) -> impl Iterator<Item = f32> + Clone {
    [value.floor(), value.ceil()].map(|it| it.clamp(low, high)).into_iter()
}

pub(super) fn q4_k(values: &[f32], block: &mut [u8]) -> bool {
    let parts: [_; 8] = from_fn(|run| Part::<32>::new(&values.as_chunks().0[run], 15.0));
    let wanted = parts.each_ref().map(Part::with_offset);
    let factor = put_factor(extreme(&wanted.map(|it| it.scale)) / 63.0, block);
    let drop = put_factor(extreme(&wanted.map(|it| it.offset)).abs() / 63.0, &mut block[2..]);
    let levels =
        |[scale, offset]: [f32; 2]| Levels { scale: factor * scale, offset: -drop * offset };
    for (run, (part, wanted)) in parts.iter().zip(wanted).enumerate() {
        let offsets = neighbours(-wanted.offset * inverse(drop), 0.0, 63.0);
        let scales = neighbours(wanted.scale * inverse(factor), 0.0, 63.0);
        let chosen =
            part.best(scales.flat_map(|scale| offsets.clone().map(move |it| [scale, it])), levels);
        for (which, code) in chosen.map(|it| it as u8).into_iter().enumerate() {
            block[4 + 4 * which + run % 4] |= if run < 4 { code } else { code >> 4 << 6 };
            block[12 + run % 4] |= if run < 4 { 0 } else { (code & 15) << (4 * which) };
        }
        for (byte, code) in block[16 + run / 2 * 32..].iter_mut().zip(part.codes(levels(chosen))) {
            *byte |= (code as u8) << (run % 2 * 4);
        }
    }
    factor.is_finite() && drop.is_finite()
}

pub(super) fn q6_k(values: &[f32], block: &mut [u8]) -> bool {
    let parts: [_; 16] = from_fn(|half| Part::<16>::new(&values.as_chunks().0[half], 63.0));
    let wanted = parts.each_ref().map(Part::without_offset);
    let factor = put_factor(extreme(&wanted) / -128.0, &mut block[208..]);
    for (half, (part, wanted)) in parts.iter().zip(wanted).enumerate() {
        let levels = |scale: f32| part.around(factor * scale);
        let scale = part.best(neighbours(wanted * inverse(factor), -128.0, 127.0), levels);
        block[192 + half] = (scale as i8).cast_unsigned();
        let (run, first) = (half / 2, half % 2 * 16);
        for (at, code) in (first..).zip(part.codes(levels(scale)).map(|it| it as u8)) {
            block[run / 4 * 64 + run % 2 * 32 + at] |= (code & 15) << (run / 2 % 2 * 4);
            block[128 + run / 4 * 32 + at] |= code >> 4 << (run % 4 * 2);
        }
    }
    factor.is_finite()
}
