//! Ops that users write in WGSL.

use coracle::{
    ByteSize, CustomOp, DType, Device, DeviceChoice, DeviceKind, DeviceOptions, Error, ErrorKind,
    Tensor, autograd::grad,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, gpu, open},
    harness::{Need, Outcome, Suite, assert_mentions, assert_refused},
};

/// It marks WGSL that is wrong.
pub const ON_PURPOSE: &str = "// wrong on purpose";

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, items_are_broadcast_and_may_be_any_view);
    suite.add_on(Setup::FUSED, gradients_are_those_of_the_same_built_in_ops);
    suite.add_on(Setup::FUSED, a_workgroup_shares_memory);
    suite.add_on_both(it_is_cached_whatever_the_lengths);
    suite.add_on_both(it_is_paged);
    suite.add(&[Need::Gpu], a_mistake_has_its_line_and_column);
    suite.add(&[Need::Gpu], its_names_are_its_own);
    suite.add(&[Need::Gpu], inputs_may_be_named_like_built_in_functions);
    suite.add(&[], a_failure_of_the_cpu_version_loses_no_tensor);
    suite.add(&[], what_cannot_work_is_refused);
}

/// Each row's dot products with every row of a matrix.
fn products() -> CustomOp {
    let wgsl = "fn element(index: u32) -> f32 {
        var sum = 0.0;
        for (var at = 0u; at < row_len(); at++) { sum += row(at) * matrix(index * matrix_size(1) + at); }
        return sum;
    }";
    CustomOp::new("products", wgsl)
        .input("row", DType::F32, 1)
        .input("matrix", DType::F32, 2)
        .shape(|items| match items[0][0] == items[1][1] {
            true => Ok(vec![items[1][0]]),
            false => Err(Error::invalid("products", "the lengths differ")),
        })
        .cpu(|item, result: &mut [f32]| {
            let (row, matrix) = (item.input::<f32>(0)?, item.input::<f32>(1)?);
            for (sum, line) in result.iter_mut().zip(matrix.chunks(item.shape(1)[1])) {
                *sum = row.iter().zip(line).map(|(a, b)| a * b).sum();
            }
            Ok(())
        })
        .gradient(|given| {
            let (grad, row) = (given.grad.unsqueeze(-1)?, given.inputs[0].unsqueeze(-2)?);
            Ok(vec![Some(grad.mul(&given.inputs[1])?.sum(-2, false)?), Some(grad.mul(row)?)])
        })
}

fn built_in(row: &Tensor, matrix: &Tensor) -> coracle::Result<Tensor> {
    matrix.mul(row.unsqueeze(-2)?)?.sum(-1, false)
}

fn items_are_broadcast_and_may_be_any_view(device: &Device) -> Outcome {
    let (rows, matrices) = (Array::random(&[3, 1, 5], 1), Array::random(&[4, 7, 5], 2));
    let dot = |at: &[usize]| {
        (0..5).map(|k| rows.at(&[at[0], 0, k]) * matrices.at(&[at[1], at[2], k])).sum()
    };
    let (wanted, op) = (Array::from_fn(&[3, 4, 7], dot), products());
    let strided = [rows.strided(DType::F16, device)?, matrices.strided(DType::F32, device)?];
    wanted.assert_is(&op.apply(&[&strided[0], &strided[1]])?, 1e-6, "strided");
    // Between ops that would fuse, and from a part of a tensor.
    let padded = Tensor::cat(&[rows.on(device)?.mul(9)?, rows.on(device)?.mul(2)?], 0)?;
    let result = op.apply(&[&padded.narrow(0, 3, 3)?, &matrices.on(device)?])?.mul(0.5)?;
    wanted.assert_is(&result, 1e-6, "between others");
    let none = op.apply(&[&strided[0].narrow(0, 0, 0)?, &strided[1]])?;
    assert_eq!((none.shape(), none.to_vec::<f32>().wait()?.len()), (&[0, 4, 7][..], 0));
    Ok(())
}

fn gradients_are_those_of_the_same_built_in_ops(device: &Device) -> Outcome {
    let row = Array::random(&[3, 5], 1).on(device)?.with_grad()?;
    let matrix = Array::random(&[7, 5], 2).on(device)?.with_grad()?;
    let of = |result: Tensor| grad(&result.square()?.sum((), false)?, &[&row, &matrix]);
    let (got, wanted) = (of(products().apply(&[&row, &matrix])?)?, of(built_in(&row, &matrix)?)?);
    for (got, wanted) in got.iter().zip(&wanted) {
        Array::read(wanted)?.assert_is(got, 1e-5, got);
    }
    Ok(())
}

fn a_workgroup_shares_memory(device: &Device) -> Outcome {
    let wgsl = "var<workgroup> counts: array<atomic<u32>, 4>;
    fn item(thread: u32) {
        for (var at = thread; at < ids_len(); at += 32u) { atomicAdd(&counts[ids(at)], 1u); }
        workgroupBarrier();
        if thread < 4 { store(thread, atomicLoad(&counts[thread])); }
    }";
    let op = CustomOp::new("histogram", wgsl)
        .input("ids", DType::I32, 1)
        .dtype(DType::U32)
        .workgroup(32);
    let op = op.shape(|_| Ok(vec![4])).cpu(|item, counts: &mut [u32]| {
        item.input::<i32>(0)?.iter().for_each(|&id| counts[id as usize] += 1);
        Ok(())
    });
    let ids =
        Array::from_fn(&[2, 100], |at| (at[1] % (2 + at[0])) as f64).tensor(DType::U8, device)?;
    assert_eq!(op.apply(&[&ids])?.to_vec::<u32>().wait()?, [50, 50, 0, 0, 34, 33, 33, 0]);
    Ok(())
}

fn it_is_cached_whatever_the_lengths(choice: DeviceChoice) -> Outcome {
    let (device, op) = (open(DeviceOptions::new(choice)), products());
    let run = |op: &CustomOp, depth| {
        let [row, matrix] =
            [3, 7].map(|rows| Array::random(&[rows, depth], 1).on(&device).unwrap());
        op.apply(&[&row, &matrix])?.eval().wait()?;
        let stats = device.stats();
        Outcome::Ok((stats.programs_built, stats.pipelines_built))
    };
    let (programs, pipelines) = run(&op, 5)?;
    assert_eq!(run(&op.clone(), 5)?, (programs, pipelines));
    assert_eq!(run(&op, 9)?, (programs + 1, pipelines));
    assert_eq!(run(&products(), 5)?.1, pipelines);
    Ok(())
}

fn it_is_paged(choice: DeviceChoice) -> Outcome {
    let budget = ByteSize::mib(2);
    let (device, cpu) = (open(budgeted(choice, budget)), Setup::Cpu.shared());
    let (rows, matrix) = (Array::random(&[2, 6000, 64], 1), Array::random(&[48, 64], 2));
    let result = products().apply(&[&rows.on(&device)?.neg()?, &matrix.on(&device)?])?;
    Array::read(&rows.on(&cpu)?.neg()?.linear(&matrix.on(&cpu)?, None)?)?
        .assert_is(&result, 1e-5, "paged");
    assert!(device.stats().peak <= budget.0 && 4 * result.numel() as u64 > budget.0);

    // An item cannot be split.
    let [row, matrix] =
        [1, 9000].map(|rows| Array::random(&[rows, 64], 1).on(&device).unwrap().neg().unwrap());
    let error = products().apply(&[&row, &matrix])?.eval().wait().unwrap_err();
    let ErrorKind::Budget { sufficient, .. } = error.kind() else { panic!("{error}") };
    device.set_budget(*sufficient).wait()?;
    Ok(products().apply(&[&row, &matrix])?.eval().wait()?)
}

fn a_mistake_has_its_line_and_column() -> Outcome {
    let device = open(gpu());
    let x = Tensor::from_slice(&[1f32, 2.], [2], &device)?;
    for (wgsl, place, words) in [
        ("fn element(index: u32) -> f32 {\n  /* é */ return y(index);\n}", (3, 18), "`y`"),
        ("fn element(index: u32) -> f32 {\n  let a = 1.0\n  return a;\n}", (4, 3), "expected `;`"),
        ("fn element(index: u32) -> f32 {\n\n  return x(index) + index;\n}", (4, 10), "f32"),
        ("fn element(index: u32) -> f32 {\n  return 1.0;", (3, 14), "ends too early"),
        ("\nfn elemnt(index: u32) -> f32 { return 1.0; }", (1, 1), "must define `fn element"),
        ("\nfn element(index: u32) -> i32 { return 1; }", (3, 1), "-> f32"),
    ] {
        let op = CustomOp::new("mine", format!("{ON_PURPOSE}\n{wgsl}")).input("x", DType::F32, 0);
        let error = op.apply(&[&x])?.eval().wait().unwrap_err();
        let ErrorKind::Shader { line, column, .. } = *error.kind() else {
            panic!("{wgsl}: {error}")
        };
        assert_eq!((line, column), place, "{wgsl}: {error}");
        assert_mentions(
            &error.to_string(),
            &["mine", &format!("line {line}, column {column}"), words],
        );
        assert_eq!(x.mul(2)?.to_vec::<f32>().wait()?, [2., 4.]);
    }
    Ok(())
}

/// They do not clash with those of the code around it, and a read past an item gives 0.
fn its_names_are_its_own() -> Outcome {
    let wgsl = "struct Params { step: u32 }
    fn load(params: Params, at: u32) -> f32 { return buffer0(at + params.step); }
    fn element(index: u32) -> f32 { return load(Params(1), index) + 10 * f32(buffer0_size(7)); }";
    let x = Tensor::from_slice(&[1f32, 2., 3., 4.], [2, 2], &Setup::GpuHardware.shared())?;
    let result = CustomOp::new("next", wgsl).input("buffer0", DType::F32, 1).apply(&[&x])?;
    assert_eq!(result.to_vec::<f32>().wait()?, [12., 10., 14., 10.]);
    Ok(())
}

fn what_cannot_work_is_refused() -> Outcome {
    let device = Setup::Cpu.shared();
    assert_eq!(device.info().kind, DeviceKind::Cpu);
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device).unwrap();
    let (row, matrix) = (ones(&[3, 5]), ones(&[7, 5]));
    assert_refused(products().apply(&[&row]), &["products", "2 inputs, not 1"]);
    assert_refused(products().apply(&[&row, &ones(&[5])]), &["matrix needs 2 dimensions"]);
    assert_refused(products().apply(&[&row, &ones(&[7, 4])]), &["the lengths differ"]);
    assert_refused(products().apply(&[&row, &ones(&[2, 7, 5])]), &["products", "[3]", "[2]"]);
    assert_refused(
        products().shape(|_| Ok(vec![1 << 40, 1 << 40])).apply(&[&row, &matrix]),
        &["custom op"],
    );
    assert_refused(products().dtype(DType::I32).apply(&[&row, &matrix]), &["writes f32, not i32"]);
    assert_refused(products().workgroup(257).apply(&[&row, &matrix]), &["1 to 256"]);
    let bare = |name: &str, dtype| CustomOp::new("bare", "").input(name, dtype, 0);
    assert_refused(bare("x", DType::F32).apply(&[&row]), &["bare", "no CPU version"]);
    assert_refused(bare("x y", DType::F32).apply(&[&row]), &["cannot be named"]);
    assert_refused(bare("x", DType::F16).apply(&[&row]), &["f32, i32, u32, f64 or c64"]);

    let failing = bare("x", DType::F32).cpu(|item, _: &mut [f32]| item.input::<i32>(0).map(drop));
    assert_refused(failing.apply(&[&row])?.eval().wait(), &["no i32 input"]);
    let leaf = row.with_grad()?;
    assert_refused(failing.apply(&[&leaf])?.sum((), false)?.backward(), &["no gradient"]);
    let wrong = products().gradient(|given| Ok(vec![Some(given.grad.clone()), None]));
    assert_refused(
        wrong.apply(&[&leaf, &matrix])?.sum((), false)?.backward(),
        &["gradient of row"],
    );
    Ok(())
}

fn inputs_may_be_named_like_built_in_functions() -> Outcome {
    let wgsl =
        "fn element(index: u32) -> f32 { return max(index) - min(index) + f32(min_size(0)); }";
    let named =
        |name| CustomOp::new("span", wgsl).input("min", DType::F32, 1).input(name, DType::F32, 1);
    let x = Tensor::from_slice(&[1f32, 5.], 2, &Setup::GpuSoftware.shared())?;
    assert_eq!(named("max").apply(&[&x, &x.mul(2)?])?.to_vec::<f32>().wait()?, [3., 7.]);
    for taken in ["min_len", "store", "element"] {
        assert_refused(named(taken).apply(&[&x, &x]), &["cannot be named", taken]);
    }
    Ok(())
}

fn a_failure_of_the_cpu_version_loses_no_tensor() -> Outcome {
    let failing = CustomOp::new("failing", "")
        .input("x", DType::F32, 0)
        .cpu(|_, _: &mut [f32]| Err(Error::invalid("failing", "it gives up")));
    let x = Tensor::arange(4, &open(Setup::Cpu.options()))?.mul(1.0)?;
    x.eval().wait()?;
    let y = x.mul(2)?;
    drop(x);
    assert_refused(failing.apply(&[&y])?.eval().wait(), &["gives up"]);
    assert_eq!(y.to_vec::<f32>().wait()?, [0., 2., 4., 6.]);
    Ok(())
}
