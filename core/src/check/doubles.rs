//! f64, whose functions are made of the driver's arithmetic.

use super::case::{Case, Data, Sample, dot};
use crate::{Device, Result, Tensor};

pub(super) fn cases() -> Vec<Case> {
    [Case::new("f64 functions", functions), Case::new("f64 product", product)]
        .map(|it| Case { needs_f64: true, ..it })
        .into()
}

/// Thirds, which take all bits.
fn thirds(shape: &[usize], seed: u64, device: &Device) -> Result<(Data, Tensor)> {
    let mut data = Data::random(shape, seed);
    data.values.iter_mut().for_each(|it| *it /= 3.0);
    let tensor = Tensor::from_slice(&data, shape, device)?;
    Ok((data, tensor))
}

/// Results are judged in f32, so this magnifies their errors. One of 2e-13 then fails.
fn magnified(result: &Tensor, wanted: Vec<f64>) -> Result<Sample> {
    let errors = result.sub(Tensor::from_vec(wanted, result.shape(), result.device())?)?;
    Sample::of(errors.mul(1e8)?.add(1)?, vec![1.0; result.numel()])
}

fn functions(device: &Device) -> Result<Sample> {
    let (data, x) = thirds(&[500], 1, device)?;
    let result = x.exp()?.add(x.mul(40)?.sin()?)?.add(x.add(1)?.log()?)?.div(x.add(2)?.sqrt()?)?;
    let wanted = |&x: &f64| (x.exp() + (x * 40.0).sin() + (x + 1.0).ln()) / (x + 2.0).sqrt();
    magnified(&result, data.iter().map(wanted).collect())
}

fn product(device: &Device) -> Result<Sample> {
    let ((left, a), (right, b)) = (thirds(&[70, 37], 2, device)?, thirds(&[67, 37], 3, device)?);
    let wanted = left.rows().flat_map(|row| right.rows().map(|column| dot(row, column)));
    magnified(&a.matmul(&b.t()?)?, wanted.collect())
}
