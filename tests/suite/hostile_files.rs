//! Files that are damaged at random, or past a limit, give an error: no panic, and no large allocation.

use std::{
    collections::BTreeMap,
    io::{Cursor, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use coracle::{
    DType, Device, Result, Tensor,
    formats::{Gguf, Npz, SafeTensors, read_idx, read_npy, write_npy},
};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    harness::{Need, Outcome, Suite, assert_refused},
    onnx::{self, FLOAT, INT64, Proto, floats, graph, model, node, port, tensor},
};
use serde_json::json;

use crate::{allocator::peak_of, onnx_cases::NODE_TESTS};

const MAX_BYTES: usize = 16 << 20;

pub fn register(suite: &mut Suite) {
    suite.add(&[], damaged_files);
    suite.add(&[Need::Onnx], damaged_node_tests);
    suite.add(&[], past_the_limits);
}

/// `CORACLE_FUZZ` multiplies them, for a longer search.
fn rounds(usual: u64) -> u64 {
    usual * std::env::var("CORACLE_FUZZ").map_or(1, |it| it.parse().expect("it is a number"))
}

fn damage(file: &[u8], random: &mut Random) -> Vec<u8> {
    let mut file = file.to_vec();
    for _ in 0..=random.below(2) {
        let (at, len) = (random.below(file.len() + 1), file.len());
        let end = len.min(at + 1 + random.below(8));
        let large = [u64::MAX, 1 << 31, 1 << 32, 1 << 62, 0][random.below(5)];
        match random.below(8) {
            0 => drop(file.drain(at..end)),
            1 => file.truncate(at),
            2 => drop(file.splice(at..at, large.to_string().into_bytes())),
            3 => file[at..end].copy_from_slice(&large.to_le_bytes()[..end - at]),
            4 if at < len => file[at] ^= 1 << random.below(8),
            5 if at < len => file[at] = random.bits() as u8,
            _ if at < len => file[at] = random.below(10) as u8,
            _ => {}
        }
    }
    file
}

/// What is large is lazy, and is left so.
fn touch(tensor: Result<Tensor>) -> Result<()> {
    tensor.and_then(|it| {
        if it.numel() < 100_000 {
            it.to_dtype(DType::F32)?.to_bytes().wait().map(drop)
        } else {
            Ok(())
        }
    })
}

fn read(format: &str, file: Vec<u8>) -> Result<()> {
    let device = &Device::cpu();
    match format {
        "safetensors" => {
            let file = SafeTensors::open(Arc::new(file)).wait()?;
            file.names().try_for_each(|it| touch(file.load(it, device).wait()))
        }
        "gguf" => {
            let file = Gguf::open(Arc::new(file)).wait()?;
            file.names().try_for_each(|it| touch(file.load(it, device)))
        }
        "npz" => {
            let file = Npz::read(&file, device).wait()?;
            file.names().try_for_each(|it| touch(file.get(it)))
        }
        "npy" => touch(read_npy(&file, device).wait()),
        "idx" => touch(read_idx(&file, device).wait()),
        _ => {
            let x = Tensor::ones([2, 32], DType::F32, device)?;
            onnx::load(file, device)?
                .run(&[("x", &x)])
                .wait()?
                .into_iter()
                .try_for_each(|it| touch(Ok(it)))
        }
    }
}

fn sound_files() -> Outcome<Vec<(&'static str, Vec<u8>)>> {
    let (array, device) = (Array::random(&[2, 32], 0), Device::cpu());
    let (matrix, ints) = (array.on(&device)?, Tensor::arange(3, &device)?);
    let safetensors =
        SafeTensors::serialize(&[("a", &ints), ("b", &ints.gt(1)?)], &BTreeMap::new()).wait()?;
    let (mut gguf, metadata) =
        (Vec::new(), json!({ "general.alignment": 4, "words": [["a"], ["b"]], "x": 0.5 }));
    let tensors = [("a", &matrix, DType::Quantised("q4_0".parse()?)), ("b", &ints, DType::I32)];
    let metadata = metadata.as_object().ok_or("it is an object")?;
    let mut append = |bytes: &[u8]| {
        gguf.extend(bytes);
        Ok(())
    };
    Gguf::write(&tensors, metadata, &mut append).wait()?;
    let (npy, mut npz) =
        (write_npy(&ints.unsqueeze(0)?).wait()?, zip::ZipWriter::new(Cursor::new(Vec::new())));
    npz.start_file("a.npy", zip::write::SimpleFileOptions::default())?;
    npz.write_all(&npy)?;
    let idx = vec![0, 0, 0x0b, 2, 0, 0, 0, 1, 0, 0, 0, 2, 1, 2, 3, 4];
    let initializers =
        [floats("w", &Array::random(&[1], 0)), tensor("s", INT64, &[2]).with(7, [8, 8])];
    let nodes =
        [node("a = Add x w"), node("b = Reshape a s"), node("y = Concat b b").attribute("axis", 1)];
    let onnx = model(17, &graph(&[port("x", FLOAT)], &initializers, &nodes, &[port("y", FLOAT)]));
    let npz = npz.finish()?.into_inner();
    Ok(vec![
        ("safetensors", safetensors),
        ("gguf", gguf),
        ("npy", npy),
        ("npz", npz),
        ("idx", idx),
        ("onnx", onnx),
    ])
}

/// Counts the files that were read, and keeps the seeds of those that did harm.
#[derive(Default)]
struct Tally {
    read: u64,
    harmful: Vec<String>,
}

impl Tally {
    fn attempt(
        &mut self,
        name: &str,
        file: &[u8],
        seed: u64,
        read: impl FnOnce(Vec<u8>) -> Result<()>,
    ) {
        let damaged = damage(file, &mut Random(seed));
        match peak_of(|| catch_unwind(AssertUnwindSafe(|| read(damaged)))) {
            (Err(_), _) => self.harmful.push(format!("{name}, seed {seed}: a panic")),
            (_, bytes @ MAX_BYTES..) => {
                self.harmful.push(format!("{name}, seed {seed}: {bytes} bytes"))
            }
            (Ok(outcome), _) => self.read += u64::from(outcome.is_ok()),
        }
    }
}

fn damaged_files() -> Outcome {
    for (format, file) in sound_files()? {
        read(format, file.clone())?;
        let (mut tally, count) = (Tally::default(), rounds(3000));
        (0..count).for_each(|seed| tally.attempt(format, &file, seed, |it| read(format, it)));
        assert_eq!(tally.harmful, [""; 0]);
        assert!((1..count).contains(&tally.read), "{} of the {format} files were read", tally.read);
    }
    Ok(())
}

/// Between them they have every op and attribute.
fn damaged_node_tests() -> Outcome {
    let (device, mut tally) = (Device::cpu(), Tally::default());
    let is_small = |it: &&onnx::Case| {
        it.inputs.values().flatten().chain(&it.outputs).all(|it| it.values.len() < 5000)
    };
    for (at, case) in
        (0..).zip(NODE_TESTS.iter().filter(is_small).filter(|it| it.load(&device).is_ok()))
    {
        let file = std::fs::read(&case.path)?;
        for seed in (at << 32..).take(rounds(20) as usize) {
            tally.attempt(&case.name, &file, seed, |it| {
                case.run(&onnx::load(it, &device)?, false, &device)?
                    .into_iter()
                    .try_for_each(|it| touch(Ok(it)))
            });
        }
    }
    assert_eq!(tally.harmful, [""; 0]);
    assert!(tally.read > 1000);
    Ok(())
}

fn past_the_limits() -> Outcome {
    let safetensors =
        |json: String| [&(json.len() as u64).to_le_bytes()[..], json.as_bytes()].concat();
    let with_rank = |rank| {
        format!(r#"{{"a":{{"dtype":"U8","shape":[{}0],"data_offsets":[0,0]}}}}"#, "1,".repeat(rank))
    };
    let npy = |header: &str| {
        [&b"\x93NUMPY\x02\0"[..], &(header.len() as u32).to_le_bytes(), header.as_bytes()].concat()
    };
    let gguf = |tensors: u64, rest: &[u8]| {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &1u64.to_le_bytes(), rest].concat()
    };
    let list = [&9u32.to_le_bytes()[..], &1u64.to_le_bytes()].concat();
    let wrap = |inner: Proto, _| {
        Proto::default().with(1, Proto::default().with(5, Proto::default().with(6, inner)))
    };
    let holding = |tensor: Proto| model(17, &graph(&[], &[tensor], &[], &[]));
    let long_shape = graph(
        &[port("x", FLOAT)],
        &[tensor("one", INT64, &[1]).int(7, 1), tensor("many", INT64, &[1]).int(7, 1 << 30)],
        &[node("shape = Expand one many"), node("y = Reshape x shape")],
        &[port("y", FLOAT)],
    );
    let cases = [
        ("onnx", model(17, &long_shape), "a setting has the shape"),
        ("safetensors", u64::MAX.to_le_bytes().into(), "header"),
        ("safetensors", safetensors(with_rank(32)), "32 dimensions"),
        ("safetensors", safetensors(with_rank(5_000_000)), "values in its header"),
        ("safetensors", safetensors(format!("{{\"a\":{}", "[".repeat(100_000))), "recursion limit"),
        ("gguf", gguf(1 << 21, &[]), "tensors"),
        ("gguf", gguf(0, &u64::MAX.to_le_bytes()), "header"),
        ("gguf", gguf(0, &[&[0; 8][..], &9u32.to_le_bytes(), &list.repeat(9)].concat()), "nest"),
        ("npy", npy(&" ".repeat(70_000)), "bytes in its header"),
        (
            "npy",
            npy(&format!("{{'descr':'<f4','fortran_order':False,'shape':({})}}", "1,".repeat(33))),
            "32 dimensions",
        ),
        ("idx", [&[0, 0, 8, 2][..], &[0xff; 8]].concat(), "limit"),
        ("onnx", model(17, &(0..1000).fold(Proto::default(), wrap)), "nesting"),
        ("onnx", model(17, &Proto(Proto::default().with(10, "").0.repeat(3_000_000))), "fields"),
        ("onnx", holding(tensor("w", FLOAT, &[1; 33])), "33 dimensions"),
        ("onnx", holding(tensor("w", INT64, &[1 << 30]).int(7, 1)), "bytes"),
        ("onnx", holding(tensor("w", FLOAT, &[1 << 40, 1 << 40])), "elements"),
    ];
    for (format, file, cause) in cases {
        let (outcome, bytes) = peak_of(|| read(format, file));
        assert_refused(outcome, &[cause]);
        assert!(bytes < 1 << 20, "{format}, {cause}: {bytes} bytes");
    }
    Ok(())
}
