//! 64-bit integers against Rust's own, and the reading of values as other types.

use coracle::{
    ByteSize, CustomOp, DType, Device, DeviceChoice, Result, Tensor, bf16, compile, f16,
    formats::{SafeTensors, read_npy, write_npy},
    nn::Buffer,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Random,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, functions);
    suite.add_on(Setup::BOTH, casts);
    suite.add_on(Setup::ALL, sums_products_and_scans_are_exact);
    suite.add_on(Setup::BOTH, order_and_movement);
    suite.add_on_both(indices_never_wrap);
    suite.add_on_both(under_a_budget);
    suite.add(&[], a_value_is_read_as_any_type_that_holds_it);
    suite.add(&[], files_keep_all_bits);
}

/// The edges of both words, and numbers of every size.
fn samples(random: usize) -> Vec<i64> {
    let powers = [0, 1, 5, 6, 24, 31, 32, 53, 62].map(|it| 1i64 << it);
    let edges = powers.iter().flat_map(|&it| [it - 1, it, it + 1, -it]).chain([i64::MIN, i64::MAX]);
    let mut bits = Random(3);
    edges.chain((0..random).map(|at| bits.bits().cast_signed() >> (at % 64))).collect()
}

fn vector(values: &[i64], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, values.len(), device)
}

#[track_caller]
fn longs(tensor: Result<Tensor>) -> Vec<i64> {
    let tensor = tensor.unwrap();
    assert_eq!(tensor.dtype(), DType::I64);
    tensor.to_vec().wait().unwrap()
}

fn functions(device: &Device) -> Outcome {
    type Row = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>, fn(i128, i128) -> i128);
    fn floor(a: i128, b: i128) -> i128 {
        if b == 0 { 0 } else { a / b - i128::from(a % b != 0 && (a < 0) != (b < 0)) }
    }
    fn count(b: i128) -> u32 {
        if (0..64).contains(&b) { b as u32 } else { 64 }
    }
    let rows: &[Row] = &[
        ("add", |a, b| a.add(b), |a, b| a + b),
        ("sub", |a, b| a.sub(b), |a, b| a - b),
        ("mul", |a, b| a.mul(b), |a, b| a * b),
        ("div_trunc", |a, b| a.div_trunc(b), |a, b| a.checked_div(b).unwrap_or(0)),
        ("fmod", |a, b| a.fmod(b), |a, b| a.checked_rem(b).unwrap_or(0)),
        ("floor_divide", |a, b| a.floor_divide(b), floor),
        ("remainder", |a, b| a.remainder(b), |a, b| if b == 0 { 0 } else { a - floor(a, b) * b }),
        ("pow", |a, b| a.pow(b.bitwise_and(127)?), |a, b| a.wrapping_pow((b & 127) as u32)),
        (
            "negative pow",
            |a, b| a.pow(b.bitwise_or(-2)?),
            |a, b| if a.abs() == 1 { a.pow((b & 1) as u32) } else { 0 },
        ),
        ("shl", |a, b| a.bitwise_left_shift(b), |a, b| a << count(b)),
        ("shr", |a, b| a.bitwise_right_shift(b), |a, b| a >> count(b)),
        (
            "extremes",
            |a, b| a.maximum(b)?.bitwise_xor(a.minimum(b)?.relu()?),
            |a, b| a.max(b) ^ a.min(b).max(0),
        ),
        (
            "signs",
            |a, b| a.abs()?.mul(b.sign()?)?.neg()?.bitwise_not(),
            |a, b| !-(a.abs() * b.signum()),
        ),
        (
            "order",
            |a, b| a.lt(b)?.where_cond(a, a.ge(b)?.to_dtype(DType::I64)?.add(a.eq(b)?)?),
            |a, b| if a < b { a } else { 1 + i128::from(a == b) },
        ),
        ("a number", |a, _| a.add(i64::MAX - 2), |a, _| a + i128::from(i64::MAX - 2)),
    ];
    let values = samples(128);
    let pairs: Vec<_> = values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).collect();
    let b = vector(&values, device)?.expand([values.len(); 2])?;
    for (name, op, wanted) in rows {
        for (got, &(a, b)) in longs(op(&b.transpose(0, 1)?, &b)).into_iter().zip(&pairs) {
            assert_eq!(got, wanted(a.into(), b.into()) as i64, "{name} of {a} and {b}");
        }
    }
    Ok(())
}

fn casts(device: &Device) -> Outcome {
    // Ties between two floats, and their neighbours.
    let ties = [1, 3].iter().flat_map(|odd| [-1, 0, 1].map(|it| (1i64 << 60) + (odd << 36) + it));
    let values: Vec<_> = samples(500).into_iter().chain(ties).collect();
    let x = vector(&values, device)?;
    macro_rules! assert_cast {
        ($($dtype:ident as $type:ty: $cast:expr),*) => {$(
            let wanted: Vec<$type> = values.iter().copied().map($cast).collect();
            assert_eq!(wanted, x.to_dtype(DType::$dtype)?.to_vec::<$type>().wait()?);
        )*};
    }
    assert_cast!(F32 as f32: |it| it as f32, I32 as i32: |it| it as i32, U32 as u32: |it| it as u32, U8 as u8: |it| it as u8);
    assert_cast!(Bool as bool: |it| it != 0, BF16 as bf16: |it| bf16::from_f32(it as f32));

    let odd = [0.99, -2.5, 1e-40, 1e19, -1e19, f32::INFINITY, f32::NAN];
    let floats: Vec<_> = values.iter().map(|&it| it as f32 * 0.75).chain(odd).collect();
    let wanted: Vec<_> = floats.iter().map(|&it| it as i64).collect();
    assert_eq!(longs(Tensor::from_vec(floats, wanted.len(), device)?.to_dtype(DType::I64)), wanted);

    let (signed, unsigned) =
        (Tensor::from_slice(&[-2], 1, device)?, Tensor::from_slice(&[u32::MAX], 1, device)?);
    assert_eq!(longs(signed.mul(unsigned)), [-2 * i64::from(u32::MAX)]);
    assert_eq!(
        longs(Tensor::arange_by(1i64 << 60, (1 << 60) + 7, 3, device)),
        [0, 3, 6].map(|it| (1 << 60) + it)
    );
    Ok(())
}

fn sums_products_and_scans_are_exact(device: &Device) -> Outcome {
    let values: Vec<i32> = (0..3 * 40_000).map(|at| i32::MAX - at).collect();
    let x = Tensor::from_slice(&values, [40_000, 3], device)?;
    let mut running: Vec<i64> = values.iter().map(|&it| it.into()).collect();
    (3..running.len()).for_each(|at| running[at] += running[at - 3]);
    let totals = &running[running.len() - 3..];
    assert_eq!(longs(x.cumsum(0)), running);
    assert_eq!(longs(x.sum(0, false)), totals);
    assert_eq!(longs(x.to_dtype(DType::U32)?.sum((), false)), [totals.iter().sum::<i64>()]);
    assert_eq!(longs(x.cumsum(0)?.neg()?.amin(0, false)?.neg()), totals);
    assert_eq!(longs(x.count_nonzero(())?.mul(100_000)), [12_000_000_000]);

    let factors = Tensor::arange_by(1, 21, 1, device)?.to_dtype(DType::U8)?;
    let factorials: Vec<i64> = (1..=20).map(|last| (1..=last).product()).collect();
    assert_eq!(longs(factors.cumprod(0)), factorials);
    assert_eq!(longs(factors.prod((), false)), factorials[19..]);
    assert_eq!(longs(factors.narrow(0, 0, 0)?.prod((), false)), [1]);
    let row = vector(&[1 << 40, 3], device)?;
    assert_eq!(longs(row.matmul(&vector(&[5, 7], device)?)), [(5 << 40) + 21]);
    Ok(())
}

fn order_and_movement(device: &Device) -> Outcome {
    let values = [samples(70), samples(3)].concat();
    let (x, len) = (vector(&values, device)?, values.len());
    let mut order: Vec<usize> = (0..len).collect();
    order.sort_by_key(|&at| std::cmp::Reverse(values[at]));
    let (falling, places) = x.sort(0, true)?;
    assert_eq!(
        places.to_vec::<i64>().wait()?,
        order.iter().map(|&it| it as i64).collect::<Vec<_>>()
    );
    assert_eq!(longs(Ok(falling.clone())), order.iter().map(|&at| values[at]).collect::<Vec<_>>());
    assert_eq!(x.argmax(0, false)?.item::<i32>().wait()? as usize, order[0]);
    for right in [false, true] {
        let before = |a: &i64| values.iter().filter(|&b| b < a || (right && b == a)).count() as i32;
        let found = falling.flip(0)?.searchsorted(&x, right)?.to_vec::<i32>().wait()?;
        assert_eq!(found, values.iter().map(before).collect::<Vec<_>>());
    }

    let (base, index) = (vector(&[1 << 50, 1], device)?, vector(&[1, 1, 0], device)?);
    let added = base.scatter_add(0, &index, &vector(&[1 << 32, 1 << 33, -1], device)?);
    assert_eq!(longs(added), [(1 << 50) - 1, (3 << 32) + 1]);
    let joined = Tensor::cat(&[base.clone(), Tensor::from_slice(&[-5], 1, device)?], 0);
    assert_eq!(longs(joined), [1 << 50, 1, -5]);
    let unique = vector(&[1 << 32, 0, 1 << 32], device)?.unique().wait()?;
    assert_eq!(longs(Ok(unique.values)), [0, 1 << 32]);
    let weights = Tensor::from_slice(&[(1 << 24) + 1; 3], 3, device)?;
    assert_eq!(longs(index.bincount(Some(&weights), 0).wait()), [(1 << 24) + 1, (2 << 24) + 2]);
    let (a, b) =
        (vector(&[1 << 60, 5, i64::MIN], device)?, vector(&[(1 << 60) + 2, 6, i64::MAX], device)?);
    assert_eq!(a.isclose(&b, 0.0, 1.0, false)?.to_vec::<bool>().wait()?, [false, true, false]);
    Ok(())
}

fn indices_never_wrap(choice: DeviceChoice) -> Outcome {
    let device = &open(budgeted(choice, ByteSize::mib(64)));
    let table = Tensor::from_slice(&[10f32, 20., 30.], [3, 1], device)?;
    let (good, bad) = (vector(&[2, 0], device)?, vector(&[2, 1 << 32], device)?);
    for index in [good.clone(), good.add(0)?] {
        assert_eq!(index.embedding(&table)?.to_vec::<f32>().wait()?, [30., 10.]);
    }
    assert_refused(bad.embedding(&table), &["4294967296", "out of range"]);
    assert_refused(bad.add(0)?.embedding(&table)?.to_vec::<f32>().wait(), &["out of range"]);
    let last = Tensor::from_slice(&[u32::MAX], 1, device)?.add(0)?;
    assert_refused(table.i(&last)?.to_vec::<f32>().wait(), &["out of range"]);
    assert_refused(Buffer::new(good.to_dtype(DType::I32)?).set(&bad), &["4294967296"]);
    let before = device.stats().uploaded;
    let wide = table.expand([3, 100_000])?.gather(0, &good.unsqueeze(1)?.expand([2, 100_000])?)?;
    assert_eq!(wide.mean(1, false)?.round()?.to_vec::<f32>().wait()?, [30., 10.]);
    assert!(device.stats().uploaded - before < 1000, "the index is written out");
    let mut lookup = compile(move |it: &[Tensor]| Ok(vec![it[0].embedding(&it[1])?]));
    assert_eq!(lookup.call(&[&good, &table]).wait()?[0].to_vec::<f32>().wait()?, [30., 10.]);
    assert_refused(lookup.call(&[&bad, &table]).wait(), &["out of range"]);
    assert_refused(bad.bincount(None, 0).wait(), &["4294967296"]);
    // Its low word is the target that counts for nothing.
    let target = vector(&[0, 0, (1 << 32) - 100], device)?.add(0)?;
    assert_refused(table.cross_entropy(&target)?.item::<f32>().wait(), &["out of range"]);

    let op = CustomOp::new("same", "fn element(index: u32) -> f32 { return f32(x(0u)); }");
    let op = op.input("x", DType::I32, 0).cpu(|_, _: &mut [f32]| Ok(()));
    op.apply(&[&good])?;
    assert_refused(op.apply(&[&bad]), &["4294967296"]);
    assert_refused(op.apply(&[&good.add(0)?]), &["i64", "cast it"]);
    Ok(())
}

fn under_a_budget(choice: DeviceChoice) -> Outcome {
    let (budget, len) = (ByteSize::mib(6), 1_000_000);
    let device = open(budgeted(choice, budget));
    let values: Vec<i64> = (0..len).map(|at| at << 20).collect();
    let sums = longs(vector(&values, &device)?.flip(0)?.mul(3)?.cumsum(0));
    let wanted = values.iter().rev().scan(0, |sum, it| {
        *sum += 3 * it;
        Some(*sum)
    });
    assert!(sums.into_iter().eq(wanted));
    assert!(device.stats().peak <= budget.0);
    Ok(())
}

fn a_value_is_read_as_any_type_that_holds_it() -> Outcome {
    let device = Device::cpu();
    let x = vector(&[1, 0, 255], &device)?;
    assert_eq!(x.gt(0)?.sum((), false)?.item::<i32>().wait()?, 2);
    assert_eq!(x.to_vec::<u8>().wait()?, [1, 0, 255]);
    assert_eq!(x.to_vec::<f16>().wait()?, [1., 0., 255.].map(f16::from_f32));
    assert_eq!(x.div(1)?.to_dtype(DType::BF16)?.to_vec::<i64>().wait()?, [1, 0, 255]);
    assert!(Tensor::from_slice(&[f16::NAN], 1, &device)?.item::<f32>().wait()?.is_nan());

    assert_refused(x.mul(1i64 << 31)?.to_vec::<i32>().wait(), &["2147483648", "i32"]);
    assert_refused(x.neg()?.to_vec::<u32>().wait(), &["-1", "u32"]);
    assert_refused(x.to_vec::<bool>().wait(), &["255", "bool"]);
    assert_refused(x.div(2)?.to_vec::<i64>().wait(), &["0.5", "i64"]);
    assert_refused(x.div(0)?.narrow(0, 1, 1)?.to_vec::<bool>().wait(), &["NaN"]);
    for inexact in [(1 << 24) + 1, (1 << 60) + 1, i64::MAX] {
        assert_refused(vector(&[inexact], &device)?.item::<f32>().wait(), &["f32"]);
    }
    Ok(())
}

fn files_keep_all_bits() -> Outcome {
    let (device, values) = (Device::cpu(), samples(10));
    let x = vector(&values, &device)?;
    assert_eq!(longs(read_npy(&write_npy(&x).wait()?, &device).wait()), values);
    let bytes = SafeTensors::serialize(&[("x", &x)], &Default::default()).wait()?;
    let file = SafeTensors::open(std::sync::Arc::new(bytes)).wait()?;
    assert_eq!(longs(file.load("x", &device).wait()?.add(0)), values);
    Ok(())
}
