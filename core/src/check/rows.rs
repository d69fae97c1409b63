//! Checks of the kernels that work on elements or rows.

use super::case::{Case, Data, Sample, dot, noise, softmax};
use crate::{DType, Device, Result, Tensor, autograd::grad, bf16, f16};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("functions", functions),
        Case::new("vector loads", |on| {
            let [a, b] = [1, 2].map(|seed| Data::random(&[1 << 16], seed));
            Sample::of(a.on(on)?.mul(b.on(on)?)?, a.iter().zip(&*b).map(|(a, b)| a * b))
        }),
        Case::new("16-bit floats", |on| {
            let x = Data::random(&[999], 1);
            let third = |dtype| x.on(on)?.mul(1365.0 / 4096.0)?.to_dtype(dtype);
            let results = vec![third(DType::F16)?, third(DType::BF16)?];
            let thirds = || x.iter().map(|it| it * 1365.0 / 4096.0);
            let halves = thirds().map(|it| f16::from_f64(it).to_f64());
            // Held here as they are, so that they are stored in 16 bits.
            results.iter().for_each(|it| it.node().keep_unfused());
            Ok(Sample(
                results,
                halves.chain(thirds().map(|it| bf16::from_f64(it).to_f64())).collect(),
            ))
        }),
        Case::new("transpose", |on| {
            let x = Data::random(&[45, 70], 1);
            let wanted = (0..x.len()).map(|at| x[at % 45 * 70 + at / 45]);
            Sample::of(x.on(on)?.transpose(0, 1)?, wanted)
        }),
        Case::new("sums of rows", |on| {
            let x = Data::random(&[5, 600], 1);
            Sample::of(x.on(on)?.sum(1, false)?, x.rows().map(|row| row.iter().sum()))
        }),
        Case::new("maxima of columns", |on| {
            let x = Data::random(&[40, 50], 1);
            let highest = |column: usize| x.rows().map(|row| row[column]).fold(-1.0, f64::max);
            Sample::of(x.on(on)?.amax(0, false)?, (0..50).map(highest))
        }),
        Case::new("layer norm", |on| {
            let x = Data::random(&[3, 600], 1);
            Sample::of(
                x.on(on)?.layer_norm(600, None, None, 1e-5)?,
                x.rows().flat_map(standardised),
            )
        }),
        Case::new("rms norm, short rows", |on| {
            let x = Data::random(&[5, 12], 1);
            let scaled = |row: &[f64]| {
                let size = (dot(row, row) / 12.0 + 1e-5).sqrt();
                row.iter().map(|it| it / size).collect::<Vec<_>>()
            };
            Sample::of(x.on(on)?.rms_norm(12, None, 1e-5)?, x.rows().flat_map(scaled))
        }),
        Case::new("softmax, short rows", |on| {
            let x = Data::random(&[5, 12], 1);
            Sample::of(x.on(on)?.softmax(1)?, x.rows().flat_map(softmax))
        }),
        Case::new("softmax", |on| {
            let mut x = Data::random(&[3, 600], 1);
            x.values.iter_mut().for_each(|it| *it *= 8.0);
            Sample::of(x.on(on)?.softmax(1)?, x.rows().flat_map(softmax))
        }),
        Case::new("gather", |on| {
            let (x, rows) = (Data::random(&[9, 7], 1), [8, 0, 3, 3]);
            let picked = Tensor::from_slice(&rows, 4, on)?.embedding(&x.on(on)?)?;
            Sample::of(picked, rows.iter().flat_map(|&row| x[row as usize * 7..][..7].to_vec()))
        }),
        Case::new("scan", |on| {
            let x = Data::random(&[700], 1);
            Sample::of(x.on(on)?.cumsum(0)?, (1..=700).map(|end| x[..end].iter().sum()))
        }),
        Case::new("sort and search", |on| sort_and_search(100, on)),
        Case::new("long sort", |on| sort_and_search(2500, on)),
        Case::new("top-k", |on| {
            let x = Data::random(&[5000], 1);
            let mut order: Vec<usize> = (0..x.len()).collect();
            order.sort_by(|&a, &b| x[b].total_cmp(&x[a]));
            Sample::of(x.on(on)?.topk(50, 0, true)?.1, order[..50].iter().map(|&it| it as f64))
        }),
        #[cfg(feature = "models")]
        Case::new("top-p", |on| {
            Sample::of(
                Data::list(&[1.0, 3.0, 0.0, 5.0, 3.0]).on(on)?.nucleus(0.6)?,
                [0.0, 1.0, 0.0, 1.0, 0.0],
            )
        }),
        Case::new("gradient of a layer norm", norm_gradient),
        Case::new("64-bit integers", long_integers),
    ]
}

fn functions(on: &Device) -> Result<Sample> {
    let data = Data::random(&[500], 1);
    let x = data.on(on)?.mul(3)?;
    let size = x.abs()?.add(0.5)?;
    let terms = [x.sin()?, x.cos()?, x.tanh()?, x.erf()?, x.sigmoid()?, size.log()?, size.sqrt()?];
    let sum = terms.iter().try_fold(x.exp()?.div(size)?, |sum, term| sum.add(term))?;
    let wanted = data.iter().map(|it| {
        let (x, size) = (3.0 * it, 3.0 * it.abs() + 0.5);
        let bounded = x.sin() + x.cos() + x.tanh() + libm::erf(x) + 1.0 / (1.0 + (-x).exp());
        x.exp() / size + bounded + size.ln() + size.sqrt()
    });
    Sample::of(sum, wanted)
}

/// Each result is compared on the device, since a float would round it.
fn long_integers(on: &Device) -> Result<Sample> {
    let halves = noise(1).zip(noise(2)).zip((0..64).cycle());
    let values: Vec<i64> = halves
        .map(|((high, low), shift)| (i64::from(high) << 32 | i64::from(low)) >> shift)
        .take(640)
        .collect();
    let term = |(a, b): (&i64, &i64)| a.wrapping_mul(*b) ^ a.checked_div(*b).unwrap_or(0);
    let terms = values.iter().zip(values.iter().rev()).map(term);
    let wanted = terms.fold(0, i64::wrapping_add);
    let (a, b) =
        (Tensor::from_slice(&values, 640, on)?, Tensor::from_slice(&values, 640, on)?.flip(0)?);
    let sum = a.mul(&b)?.bitwise_xor(a.div_trunc(&b)?)?.sum((), false)?;
    Sample::of(sum.eq(wanted)?, [1.0])
}

fn standardised(row: &[f64]) -> Vec<f64> {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    let centred: Vec<f64> = row.iter().map(|it| it - mean).collect();
    let spread = (dot(&centred, &centred) / row.len() as f64 + 1e-5).sqrt();
    centred.iter().map(|it| it / spread).collect()
}

fn norm_gradient(on: &Device) -> Result<Sample> {
    let (x, pulls) = (Data::random(&[3, 600], 1), Data::random(&[3, 600], 2));
    let leaf = x.on(on)?.with_grad()?;
    let loss = leaf.layer_norm(600, None, None, 1e-5)?.mul(pulls.on(on)?)?.sum((), false)?;
    let wanted = x.rows().zip(pulls.rows()).flat_map(|(row, pulls)| {
        let results = standardised(row);
        let (mean, trend) = (pulls.iter().sum::<f64>() / 600.0, dot(pulls, &results) / 600.0);
        let scale = dot(&results, &results) / dot(&results, row);
        results
            .into_iter()
            .zip(pulls)
            .map(move |(result, pull)| (pull - mean - result * trend) * scale)
    });
    Sample::of(grad(&loss, &[&leaf])?.remove(0), wanted)
}

fn sort_and_search(len: usize, on: &Device) -> Result<Sample> {
    let (x, sought) = (Data::random(&[len], 1), Data::random(&[30], 2));
    let mut wanted = x.values.clone();
    wanted.sort_by(f64::total_cmp);
    wanted.extend(sought.iter().map(|value| x.iter().filter(|&it| it < value).count() as f64));
    let (sorted, _) = x.on(on)?.sort(0, false)?;
    let places = sorted.searchsorted(&sought.on(on)?, false)?;
    Ok(Sample(vec![sorted, places], wanted))
}
