//! How far each precision is from f64, and whether its errors lean to one side.

use std::sync::Arc;

use super::{
    PrecisionRow, Session, Verdict,
    case::{Data, Sample, noise},
    names,
    products::{by_stored_rows, row_products},
};
use crate::{BlockFormat, DType, Device, MatmulPrecision, Result, Tensor, f16};

pub(super) const NAME: &str = "precision";

const SIDE: usize = 128;
const DEPTH: usize = 32;
/// Each with the bits of mantissa that it promises.
const MODES: [(MatmulPrecision, i32); 3] =
    [(MatmulPrecision::Highest, 23), (MatmulPrecision::High, 10), (MatmulPrecision::Medium, 7)];
/// The bits of an f32 that TF32 lacks.
const DROPPED: u32 = (1 << 13) - 1;

/// All are positive, so that rounding down shows as a bias.
fn factor(seed: u64, round: fn(u32) -> u32) -> Data {
    let uniform = noise(seed).map(|it| (it >> 8) as f32 / (1 << 24) as f32);
    let values = uniform.map(|it| f32::from_bits(round(it.to_bits())).into());
    Data { shape: vec![SIDE, DEPTH], values: values.take(SIDE * DEPTH).collect() }
}

fn row(mode: &str, got: &[f64], exact: &[f64]) -> PrecisionRow {
    let errors = got.iter().zip(exact).map(|(got, exact)| got - exact);
    let largest_error = errors.clone().map(f64::abs).max_by(f64::total_cmp).unwrap_or_default();
    PrecisionRow { mode: mode.into(), largest_error, bias: errors.sum::<f64>() / got.len() as f64 }
}

fn simulated(mode: &str, round: fn(u32) -> u32, exact: &[f64]) -> PrecisionRow {
    let (a, b) = (factor(1, round), factor(2, round));
    let in_f32 = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a * b) as f32).sum::<f32>();
    let got = a.rows().flat_map(|a| b.rows().map(move |b| in_f32(a, b).into()));
    row(mode, &got.collect::<Vec<_>>(), exact)
}

/// Three rows of `a` by weights like `b` in Q8_0, which is where `medium` rounds to bytes. That kernel
/// takes no short product, so zeros follow each row.
fn by_bytes(a: &Data, b: &Data, on: &Device) -> Result<Sample> {
    let padded = |row: &[f64]| [row, &[0.0; DEPTH]].concat();
    let x = Data { shape: vec![3, 2 * DEPTH], values: a.rows().take(3).flat_map(padded).collect() };
    let steps = b.iter().map(|it| (it * 128.0).floor() / 128.0);
    let weights = Data { shape: b.shape.clone(), values: steps.collect() };
    let block = |row: &[f64]| {
        let scale = f16::from_f32(1.0 / 128.0).to_le_bytes();
        scale
            .into_iter()
            .chain(row.iter().map(|it| (it * 128.0) as u8))
            .collect::<Vec<_>>()
            .repeat(2)
    };
    let blocks = Arc::new(weights.rows().flat_map(block).collect::<Vec<_>>());
    let dtype = DType::Quantised(BlockFormat::Q8_0);
    let stored = Tensor::from_source(blocks, 0, [SIDE, 2 * DEPTH], dtype, on)?;
    Sample::of(x.on(on)?.linear(&stored, None)?, row_products(&x, &weights))
}

impl<F: FnMut(&str)> Session<'_, F> {
    pub(super) async fn measure_precision(&mut self) -> Result<()> {
        let (a, b) = (factor(1, |bits| bits), factor(2, |bits| bits));
        let exact: Vec<f64> = row_products(&a, &b).collect();
        let largest = exact.iter().copied().fold(0.0, f64::max);
        self.say(&format!("\nA product of depth {DEPTH}, of numbers in [0, 1), against f64:"));
        for (mode, bits) in MODES {
            // Two factors may each be rounded down, and so may every partial sum.
            let allowed = largest * (2.0 * 2f64.powi(-bits) + DEPTH as f64 * 2f64.powi(-23));
            let (mut place, mut places, mut worst) = (0, 1, None::<(PrecisionRow, String)>);
            let name = format!("{NAME} {mode}");
            // After every candidate of the plain product comes the default of the quantised one.
            while place < places + usize::from(mode == MatmulPrecision::Medium) {
                self.device.set_matmul_precision(mode);
                let sample = |on: &Device| match place < places {
                    true => Sample::of(by_stored_rows(&a, &b, on)?, exact.clone()),
                    false => by_bytes(&a, &b, on),
                };
                let (values, taken) = self.with_candidate(place % places, sample).await?;
                let kernels = names(&taken, place % places);
                match values.map(|[got, exact]| row(&mode.to_string(), &got, &exact)) {
                    Ok(row) => {
                        let is_worse = |it: &(PrecisionRow, _)| {
                            row.largest_error.total_cmp(&it.0.largest_error).is_gt()
                        };
                        if worst.as_ref().is_none_or(is_worse) {
                            worst = Some((row, kernels));
                        }
                    }
                    Err(error) => self.record(&name, kernels, Verdict::Failed, error.to_string()),
                }
                if place == 0 {
                    places = taken.iter().map(|it| it.among).max().unwrap_or(1);
                }
                place += 1;
            }
            if let Some((row, kernels)) = worst {
                let verdict =
                    if row.largest_error <= allowed { Verdict::Passed } else { Verdict::Failed };
                self.record_row(&name, kernels, verdict, row);
            }
        }
        let to_nearest = |bits: u32| (bits + DROPPED / 2 + (bits >> 13 & 1)) & !DROPPED;
        for row in [
            simulated("TF32, round to nearest", to_nearest, &exact),
            simulated("TF32, round down", |bits| bits & !DROPPED, &exact),
        ] {
            self.record_row(&row.mode.clone(), "simulated".into(), Verdict::Note, row);
        }
        Ok(())
    }

    fn record_row(&mut self, name: &str, kernels: String, verdict: Verdict, row: PrecisionRow) {
        let detail = format!("largest error {:.1e}, bias {:+.1e} ", row.largest_error, row.bias);
        self.record(name, kernels, verdict, detail);
        self.report.precision.push(row);
    }
}
