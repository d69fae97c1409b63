//! Runs one case, and compares its outputs and gradients.

use coracle::{DType, Device, Tensor, autograd::Backward, eval};
use coracle_native::Wait;
use coracle_tests::{array::Array, harness::Outcome};
use serde_json::Value;

use crate::{
    arguments::{Arguments, decode, longs},
    ops,
};

fn list<'a>(case: &'a Value, key: &str) -> Outcome<&'a [Value]> {
    Ok(case[key].as_array().ok_or(format!("{key} is not a list"))?)
}

pub fn check(case: &Value, strided: bool, device: &Device) -> Outcome {
    let gradients = case["grad"].as_object().cloned().unwrap_or_default();
    let arguments = Arguments::new(&case["args"], &gradients, strided, device)?;
    let outputs = ops::call(case["op"].as_str().ok_or("the op is missing")?, &arguments)?;
    arguments.check_all_were_used()?;

    let wanted = list(case, "out")?;
    if outputs.len() != wanted.len() {
        return Err(format!("it gave {} outputs, not {}", outputs.len(), wanted.len()).into());
    }
    let labels = (0..).map(|at| format!("output {at}"));
    let mut checks: Vec<_> = labels.zip(outputs.iter().cloned().zip(wanted)).collect();
    if !gradients.is_empty() {
        let pairs = outputs.iter().zip(list(case, "cotangent")?).filter(|(_, it)| !it.is_null());
        let pairs = pairs.map(|(output, json)| Ok((output, arguments.tensor_from(json)?)));
        let pairs = pairs.collect::<Outcome<Vec<_>>>()?;
        let pairs: Vec<_> = pairs.iter().map(|(output, weight)| (*output, weight)).collect();
        let inputs =
            gradients.keys().map(|name| arguments.leaf(name)).collect::<Outcome<Vec<_>>>()?;
        let found = Backward::weighted(&pairs)?.grad(&inputs)?;
        let labels = gradients.keys().map(|name| format!("the gradient of {name}"));
        checks.extend(labels.zip(found.into_iter().zip(gradients.values())));
    }

    eval(&checks.iter().map(|(_, (got, _))| got).collect::<Vec<_>>()).wait()?;
    let tolerance = |key: &str| case[key].as_f64().ok_or(format!("{key} is missing"));
    for (label, (got, want)) in &checks {
        compare(got, want, [tolerance("atol")?, tolerance("rtol")?])
            .map_err(|error| format!("{label}: {error}"))?;
    }
    Ok(())
}

fn compare(got: &Tensor, want: &Value, tolerances: [f64; 2]) -> Outcome {
    if let Some(want) = longs(want)? {
        let is_long = got.dtype() == DType::I64;
        let found = (got.shape().to_vec(), got.to_vec::<i64>().wait()?);
        let mismatch = format!("it is {} {found:?}, not i64 {want:?}", got.dtype());
        return if is_long && found == want { Ok(()) } else { Err(mismatch.into()) };
    }
    let (want, dtype) = decode(want)?;
    // Outside the family of that name, a file has PyTorch's int64 as i32.
    if got.dtype() != dtype && (got.dtype(), dtype) != (DType::I64, DType::I32) {
        return Err(format!("it is {}, not {dtype}", got.dtype()).into());
    }
    let [absolute, relative] =
        if dtype.is_float() || dtype.is_complex() { tolerances } else { [0.0; 2] };
    want.mismatch(&Array::read(got)?, absolute, relative).map_or(Ok(()), |it| Err(it.into()))
}
