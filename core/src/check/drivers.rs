//! The faults that drivers are known for. Bare WGSL shows whether this one has each, which is only
//! noted. That coracle's own ops are right in spite of it is checked.

use super::{
    Session, Verdict,
    case::{Case, Data, Sample},
};
use crate::{CustomOp, DType, Device, Result, Tensor, f16};

pub(super) const NAME: &str = "driver";

const TURNS: f64 = 100_000.0;
const LARGE_ANGLE: f64 = 1e5;

/// The inputs are read at run time, so that no compiler knows them.
const PROBES: &str = "
fn element(index: u32) -> f32 {
    switch index {
        case 0u: {
            var turns = 0.0;
            for (var turn = 0u; turn < u32(x(0u)); turn++) {
                turns += x(1u);
            }
            return turns;
        }
        case 1u: { let large = x(2u); return (large + x(1u)) - large; }
        case 2u: { let nan = x(3u); return f32(nan != nan); }
        case 3u: { return tanh(x(4u)); }
        case 4u: { return sin(x(5u)); }
        case 5u: { return x(6u) * x(2u); }
        default: { return unpack2x16float(u32(x(1u))).x; }
    }
}";
const INPUTS: [f64; 7] = [TURNS, 1.0, 1e8, f64::NAN, 100.0, LARGE_ANGLE, 1e-40];

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("driver: a long sum", |on| {
            let ones = Data::list(&vec![1.0; TURNS as usize]).on(on)?;
            Ok(Sample(vec![ones.sum((), false)?, ones.matmul(&ones)?], vec![TURNS; 2]))
        })
        .defaults_only(),
        Case::new("driver: tanh of large numbers", |on| {
            let x = Data::list(&[45.0, -100.0, 1e4, 3e38, f64::NEG_INFINITY]);
            Sample::of(x.on(on)?.tanh()?, x.iter().map(|it| it.tanh()))
        }),
        Case::new("driver: sin of large numbers", |on| {
            let x = Data::list(&[100.0, -4096.5, LARGE_ANGLE, 1e9, 2f64.powi(100)]);
            Sample::of(x.on(on)?.sin()?, x.iter().map(|it| it.sin()))
        }),
        Case::new("driver: NaN in functions", |on| {
            let x = Data::list(&[f64::NAN, -1.0, 2.0]).on(on)?;
            let wanted = [1.0, 0.0, 0.0, f64::NAN, 0.0, 2.0];
            Ok(Sample(vec![x.isnan()?, x.relu()?], wanted.into()))
        }),
        Case::new("driver: NaN in a maximum", |on| {
            let mut x = Data { shape: vec![2, 600], values: vec![1.0; 1200] };
            x.values[333] = f64::NAN;
            Sample::of(x.on(on)?.amax(1, false)?, [f64::NAN, 1.0])
        }),
        Case::new("driver: infinities under fast-math", infinities),
        Case::new("driver: subnormal f16", subnormal_halves),
        Case::new("driver: masks under fast-math", masked_softmax).defaults_only(),
    ]
}

/// A compiler that assumes that all is finite may answer without looking.
fn infinities(on: &Device) -> Result<Sample> {
    let data = Data::list(&[f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 3e38, -1.0, 0.0]);
    let x = || data.on(on)?.mul(2);
    let results = vec![
        x()?.isinf()?,
        x()?.isfinite()?,
        x()?.lt(0)?,
        x()?.ge(0)?,
        x()?.to_dtype(DType::Bool)?,
    ];
    let tests: [fn(f32) -> bool; 5] =
        [f32::is_infinite, f32::is_finite, |it| it < 0.0, |it| it >= 0.0, |it| it != 0.0];
    let wanted =
        tests.iter().flat_map(|test| data.iter().map(|&it| f64::from(test(it as f32 * 2.0))));
    Ok(Sample(results, wanted.collect()))
}

/// One at a time, and four at a time as the factors of a product.
fn subnormal_halves(on: &Device) -> Result<Sample> {
    let halves: Vec<_> = (0..512).map(|at| f16::from_bits((at % 2) << 15 | (2 * at))).collect();
    let values = || halves.iter().map(|it| it.to_f64());
    let (x, eye) = (Tensor::from_slice(&halves, [64, 8], on)?, Tensor::eye(8, DType::F32, on)?);
    Ok(Sample(vec![x.clone(), x.matmul(&eye)?], values().chain(values()).collect()))
}

/// A compiler that assumes there are no infinities, or reorders sums, loses the rest of the row.
fn masked_softmax(on: &Device) -> Result<Sample> {
    let mut x = Data::random(&[3, 600], 1);
    for (at, value) in x.values.iter_mut().enumerate().filter(|(at, _)| at % 200 != 7) {
        *value = [f64::NEG_INFINITY, -1e10, f32::MIN.into()][at / 600];
    }
    Sample::of(x.on(on)?.softmax(1)?, x.rows().flat_map(super::case::softmax))
}

impl<F: FnMut(&str)> Session<'_, F> {
    pub(super) async fn probe_driver(&mut self) -> Result<()> {
        let probes = [
            ("a loop of 100,000 turns", TURNS, "it ends long loops early"),
            ("(1e8 + 1) - 1e8", 0.0, "fast-math reorders sums"),
            ("NaN != NaN", 1.0, "fast-math assumes that there is no NaN"),
            ("tanh(100)", 1.0, "its tanh overflows"),
            ("sin(1e5)", LARGE_ANGLE.sin(), "its sin is for small angles"),
            ("1e-40 * 1e8", 1e-32, "it flushes subnormal numbers to zero"),
            ("unpack2x16float(1)", 2f64.powi(-24), "it flushes subnormal f16 to zero"),
        ];
        let op = CustomOp::new("probes", PROBES).input("x", DType::F32, 1).shape(|_| Ok(vec![7]));
        let sample = |on: &Device| Sample::of(op.apply(&[&Data::list(&INPUTS).on(on)?])?, []);
        self.say("\nBare WGSL on this driver, as a custom op would meet it:");
        let [results, _] = match self.with_candidate(0, sample).await?.0 {
            Ok(values) => values,
            Err(error) => {
                self.record(NAME, String::new(), Verdict::Failed, error.to_string());
                return Ok(());
            }
        };
        for ((name, wanted, fault), got) in probes.into_iter().zip(results) {
            let detail = match (got - wanted).abs() <= 1e-3 * wanted.abs() {
                true => "as it should be".into(),
                false => format!("{}: {fault}", got as f32),
            };
            self.record(name, String::new(), Verdict::Note, detail);
        }
        Ok(())
    }
}
