//! `coracle run`

use std::{fs, path::Path};

use coracle::{Device, Tensor};
use coracle_native::{load_npy, save_npy};
use coracle_tests::{
    array::Array,
    harness::{Outcome, Suite, assert_mentions},
    onnx::{FLOAT, Proto, graph, model, node, port},
};

use crate::{Run, coracle};

/// ONNX's numbers for types, and NumPy's names.
const TYPES: [(i64, &str); 13] = [
    (1, "f4"),
    (2, "u1"),
    (3, "i1"),
    (4, "u2"),
    (5, "i2"),
    (6, "i4"),
    (7, "i8"),
    (9, "b1"),
    (10, "f2"),
    (11, "f8"),
    (12, "u4"),
    (13, "u8"),
    (16, "f4"),
];

pub fn register(suite: &mut Suite) {
    suite.add(&[], outputs_have_their_declared_types);
    suite.add(&[], a_sequence_is_a_file_for_each_item);
    suite.add(&[], an_f64_array_is_cast_with_a_message);
    suite.add(&[], failures_name_their_cause_and_write_nothing);
}

fn run(folder: &Path, file: &[u8], input: &str) -> Outcome<Run> {
    fs::write(folder.join("model.onnx"), file)?;
    save_npy(
        folder.join("a=b.npy"),
        &Tensor::from_slice(&[0f32, 1., 100.], [1, 3], &Device::cpu())?,
    )?;
    let mut run =
        coracle(&["run", "model.onnx", "--input", input, "--out", "out", "--device", "cpu"]);
    run.command.current_dir(folder);
    Ok(run)
}

fn outputs_have_their_declared_types() -> Outcome {
    let folder = tempfile::tempdir()?;
    let nodes =
        TYPES.map(|(number, _)| node(&format!("../{number} = Cast x=y")).attribute("to", number));
    let outputs = TYPES.map(|(number, _)| port(&format!("../{number}"), number));
    let file = model(17, &graph(&[port("x=y", FLOAT)], &[], &nodes, &outputs));
    let result = run(folder.path(), &file, "x=y=a=b.npy")?.args(&["--repeats", "2"]).json()?;
    assert_eq!(result["outputs"][6]["dtype"], "int64");
    assert_eq!(result["seconds"].as_array().map(Vec::len), Some(2));
    assert_eq!(result["device"]["id"], "cpu");
    for (at, (_, name)) in TYPES.iter().enumerate() {
        let path = folder.path().join(format!("out/{at}.npy"));
        assert_mentions(&String::from_utf8_lossy(&fs::read(&path)?), &[&format!("'<{name}'")]);
        let want = Array {
            shape: vec![1, 3],
            values: vec![0., 1., if *name == "b1" { 1. } else { 100. }],
        };
        want.assert_is(&load_npy(path, &Device::cpu())?, 0.0, name);
    }
    Ok(())
}

fn a_sequence_is_a_file_for_each_item() -> Outcome {
    let (folder, new) = (tempfile::tempdir()?, Proto::default);
    let of_floats = new().with(4, new().with(1, new().with(1, new().int(1, FLOAT))));
    let [x, y] = ["x", "y"].map(|name| new().with(1, name).with(2, &of_floats));
    let nodes = ["all = ConcatFromSequence x", "y = SplitToSequence all"]
        .map(|it| node(it).attribute("axis", 0));
    let twice = run(folder.path(), &model(17, &graph(&[x], &[], &nodes, &[y])), "x=a=b.npy")?;
    let result = twice.args(&["--input", "x=a=b.npy"]).json()?;
    assert_eq!(result["outputs"].as_array().map(Vec::len), Some(2));
    let second = load_npy(folder.path().join("out/0.1.npy"), &Device::cpu())?;
    assert_eq!(Array::read(&second)?.values, [0., 1., 100.]);
    Ok(())
}

fn an_f64_array_is_cast_with_a_message() -> Outcome {
    let folder = tempfile::tempdir()?;
    let header = "{'descr': '<f8', 'fortran_order': False, 'shape': (1,), }\n";
    let start = [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()];
    fs::write(
        folder.path().join("wide.npy"),
        [&start.concat()[..], &0.1f64.to_le_bytes()].concat(),
    )?;
    let file =
        model(17, &graph(&[port("x", FLOAT)], &[], &[node("y = Relu x")], &[port("y", FLOAT)]));
    let (_, messages) = run(folder.path(), &file, "x=wide.npy")?.succeeds()?;
    assert_mentions(&messages, &["input x", "f64", "rounded to float"]);
    let result = load_npy(folder.path().join("out/0.npy"), &Device::cpu())?;
    assert_eq!(Array::read(&result)?.values, [f64::from(0.1f32)]);
    Ok(())
}

fn failures_name_their_cause_and_write_nothing() -> Outcome {
    let folder = tempfile::tempdir()?;
    let of = |lines: [&str; 2]| {
        model(17, &graph(&[port("x", FLOAT)], &[], &lines.map(node), &[port("y", FLOAT)]))
    };
    let (folder, sound) = (folder.path(), of(["a = Relu x", "y = Neg a"]));
    run(folder, &of(["a = MaxUnpool x", "y = Fold a"]), "x=a=b.npy")?
        .fails_with(&["op MaxUnpool", "op Fold"])?;
    run(folder, &of(["a = Relu x", "y = MatMul a a"]), "x=a=b.npy")?
        .fails_with(&["MatMul", "[1, 3]"])?;
    run(folder, &sound[..20], "x=a=b.npy")?.fails_with(&["model.onnx", "truncated"])?;
    run(folder, &sound, "z=a=b.npy")?.fails_with(&["x: float"])?;
    run(folder, &sound, "x=gone.npy")?.fails_with(&["gone.npy"])?;
    run(folder, &sound, "x")?.fails_with(&["NAME=FILE"])?;
    coracle(&["run", "gone.onnx", "--out", "out"]).fails_with(&["gone.onnx"])?;
    assert!(!folder.join("out").exists());
    assert_mentions(&run(folder, &sound, "x=a=b.npy")?.succeeds()?.0, &["0.npy: y, float [1, 3]"]);
    Ok(())
}
