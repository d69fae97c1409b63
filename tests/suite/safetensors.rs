//! Reading safetensors files, whole and damaged.

use std::{borrow::Cow, ops::Range, sync::Arc};

use coracle::{BoxFuture, ByteSource, Device, Result, formats::SafeTensors};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, every_dtype_loads_from_a_source_that_is_not_mapped);
    suite.add(&[], wide_types_are_narrowed_or_refused);
    suite.add(&[], damage_is_refused);
}

/// Offers ranges alone, as a Blob does.
struct Ranged(Vec<u8>);

impl ByteSource for Ranged {
    fn name(&self) -> &str {
        "ranged"
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        self.0.read(range)
    }
}

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn load(bytes: Vec<u8>) -> Result<Array> {
    let tensors = SafeTensors::open(Arc::new(bytes)).wait()?;
    Array::read(&tensors.load("x", &Device::cpu()).wait()?.neg()?)
}

fn every_dtype_loads_from_a_source_that_is_not_mapped(device: &Device) -> Outcome {
    let want = Array::from_fn(&[3, 3], |at| f64::from(at[0] > at[1]));
    for dtype in crate::elementwise::DTYPES {
        let tensor = want.tensor(dtype, device)?;
        let bytes = SafeTensors::serialize(&[("a", &tensor), ("b", &tensor)], &[].into()).wait()?;
        let loaded = SafeTensors::open(Arc::new(Ranged(bytes))).wait()?.load("b", device).wait()?;
        assert_eq!(loaded.dtype(), dtype);
        want.assert_is(&(loaded * 1.0), 0.0, dtype);
    }
    Ok(())
}

fn wide_types_are_narrowed_or_refused() -> Outcome {
    let one = |dtype: &str, data: [u8; 8]| {
        load(file(
            &format!(r#"{{"x":{{"dtype":"{dtype}","shape":[],"data_offsets":[0,8]}}}}"#),
            &data,
        ))
    };
    assert_eq!(one("F64", 1.5f64.to_le_bytes())?.values, [-1.5]);
    assert_eq!(one("I64", (-7i64).to_le_bytes())?.values, [7.0]);
    assert_eq!(one("I64", (1i64 << 40).to_le_bytes())?.values, [-1_099_511_627_776.0]);
    assert_refused(one("U64", (1u64 << 63).to_le_bytes()), &["9223372036854775808", "i64"]);
    assert_eq!(one("F64", 1e300f64.to_le_bytes())?.values, [-1e300]);
    Ok(())
}

fn damage_is_refused() -> Outcome {
    // The header's odd length leaves the data unaligned, as older writers did.
    let header = r#"{"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}} "#;
    let whole = file(header, &2f32.to_le_bytes());
    assert_eq!(load(whole.clone())?.values, [-2.0]);
    for length in 0..whole.len() {
        assert_refused(load(whole[..length].to_vec()), &["truncated", "again"]);
    }
    for (from, to) in [("[1]", "[2]"), ("[0,4]", "[4,0]"), ("[1]", "[-1]"), ("{\"x", "[\"x")] {
        assert_refused(load(file(&header.replace(from, to), &[0; 4])), &["corrupt", "again"]);
    }
    assert_refused(load(file(header, &[0; 5])), &["follow its last tensor"]);
    assert_refused(load(b"<!DOCTYPE html>".to_vec()), &["safetensors header"]);
    assert_refused(load(b"version https://git-lfs".to_vec()), &["git lfs pull"]);
    Ok(())
}
