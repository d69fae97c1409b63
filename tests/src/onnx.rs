//! Writes small ONNX files, and reads the cases that `onnx_cases.py` prints.

use std::{collections::BTreeMap, ffi::OsStr, path::PathBuf, process::Command, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use coracle::{
    BoxFuture, ByteSource, DType, Device, Error, Result, Tensor, formats::Files, onnx::Model,
};
use coracle_native::{Folder, Wait};
use serde_json::Value;

use crate::{
    array::Array,
    harness::{Outcome, onnx_python},
};

/// The numbers of types.
pub const FLOAT: i64 = 1;
/// See [`FLOAT`].
pub const INT64: i64 = 7;

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Proto(pub Vec<u8>);

impl Proto {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    /// Adds a field that is an integer.
    #[must_use]
    pub fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value.cast_unsigned())
    }

    /// Adds a field that is text or a message.
    #[must_use]
    pub fn with(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut longer = self.varint(field << 3 | 2).varint(bytes.as_ref().len() as u64);
        longer.0.extend(bytes.as_ref());
        longer
    }

    /// Gives a node an attribute that is an integer.
    #[must_use]
    pub fn attribute(self, name: &str, value: i64) -> Self {
        self.with(5, Self::default().with(1, name).int(20, 2).int(3, value))
    }
}

impl AsRef<[u8]> for Proto {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// From a line like `y z = Split x sizes`.
pub fn node(line: &str) -> Proto {
    let (outputs, rest) = line.split_once(" = ").expect("a node has outputs");
    let mut words = rest.split(' ');
    let node = Proto::default().with(4, words.next().expect("it has an op"));
    outputs
        .split(' ')
        .fold(words.fold(node, |it, name| it.with(1, name)), |it, name| it.with(2, name))
}

/// A tensor with no data yet.
pub fn tensor(name: &str, element: i64, shape: &[i64]) -> Proto {
    shape.iter().fold(Proto::default().with(8, name).int(2, element), |it, &size| it.int(1, size))
}

/// A tensor of floats.
pub fn floats(name: &str, array: &Array) -> Proto {
    let shape: Vec<_> = array.shape.iter().map(|&it| it as i64).collect();
    let bytes: Vec<_> = array.values.iter().flat_map(|&it| (it as f32).to_le_bytes()).collect();
    tensor(name, FLOAT, &shape).with(9, bytes)
}

/// An input or output of any shape.
pub fn port(name: &str, element: i64) -> Proto {
    Proto::default()
        .with(1, name)
        .with(2, Proto::default().with(1, Proto::default().int(1, element)))
}

/// A graph.
pub fn graph(
    inputs: &[Proto],
    initializers: &[Proto],
    nodes: &[Proto],
    outputs: &[Proto],
) -> Proto {
    let parts = [(1, nodes), (5, initializers), (11, inputs), (12, outputs)];
    let all = parts.into_iter().flat_map(|(field, list)| list.iter().map(move |it| (field, it)));
    all.fold(Proto::default(), |graph, (field, it)| graph.with(field, it))
}

/// The file of a graph.
pub fn model(opset: i64, graph: &Proto) -> Vec<u8> {
    Proto::default().int(1, 10).with(7, graph).with(8, Proto::default().int(2, opset)).0
}

/// Files by their paths.
pub struct InMemory(pub BTreeMap<String, Arc<dyn ByteSource>>);

impl Files for InMemory {
    fn name(&self) -> &str {
        "memory"
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(std::future::ready(Ok(self.0.get(file).cloned())))
    }
}

/// A model that is one file.
pub fn load(file: Vec<u8>, device: &Device) -> Result<Model> {
    let files = InMemory([("model.onnx".into(), Arc::new(file) as _)].into());
    Model::load(&files, "model.onnx", device).wait()
}

/// A model with inputs, and the right outputs.
pub struct Case {
    /// Its name.
    pub name: String,
    /// The model's file.
    pub path: PathBuf,
    /// By their names. Only a sequence has other than one array.
    pub inputs: BTreeMap<String, Vec<Array>>,
    /// In order, with the items of a sequence in its place.
    pub outputs: Vec<Array>,
    /// The same without rounding errors, if those of the recorded ones exceed the tolerance.
    pub exact: Vec<Array>,
    /// Only their shapes count.
    pub is_random: bool,
}

fn array(json: &Value) -> Array {
    let bytes = BASE64_STANDARD
        .decode(json["values"].as_str().expect("it has values"))
        .expect("they are base64");
    let shape = serde_json::from_value(json["shape"].clone()).expect("it has a shape");
    Array { shape, values: bytes.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it)).collect() }
}

fn arrays(json: &Value) -> Vec<Array> {
    json.as_array().into_iter().flatten().map(array).collect()
}

impl Case {
    /// Those that the script prints with these arguments.
    pub fn all(arguments: &[&OsStr]) -> Outcome<Vec<Self>> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/onnx_cases.py");
        let output = Command::new(onnx_python()).arg(script).args(arguments).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let parse = |line: &str| {
            let json: Value = serde_json::from_str(line)?;
            let inputs = json["inputs"].as_object().into_iter().flatten();
            Ok(Self {
                name: json["name"].as_str().unwrap_or_default().into(),
                path: json["path"].as_str().unwrap_or_default().into(),
                inputs: inputs.map(|(name, it)| (name.clone(), arrays(it))).collect(),
                outputs: arrays(&json["outputs"]),
                exact: arrays(&json["exact"]),
                is_random: json["is_random"] == true,
            })
        };
        String::from_utf8(output.stdout)?.lines().map(parse).collect()
    }

    /// Its model.
    pub fn load(&self, device: &Device) -> Result<Model> {
        let (folder, name) = (self.path.parent(), self.path.file_name());
        let (folder, name) = folder.zip(name).expect("it is a file");
        Model::load(&Folder::new(folder), &name.to_string_lossy(), device).wait()
    }

    /// The outputs. With `hides_inputs` the host does not have the inputs, so nothing is folded.
    pub fn run(&self, model: &Model, hides_inputs: bool, device: &Device) -> Result<Vec<Tensor>> {
        let mut lists = Vec::new();
        for port in model.inputs() {
            let missing = || Error::invalid("case", format!("it lacks {port}"));
            let (arrays, dtype) =
                (self.inputs.get(&port.name).ok_or_else(missing)?, port.element.dtype());
            let is_hidden = hides_inputs && matches!(dtype, DType::I32 | DType::I64);
            let tensor = |array: &Array| {
                let tensor = array.tensor(dtype, device)?;
                if is_hidden { tensor.add(0) } else { Ok(tensor) }
            };
            lists.push(arrays.iter().map(tensor).collect::<Result<Vec<_>>>()?);
        }
        let inputs: Vec<_> =
            model.inputs().iter().zip(&lists).map(|(it, list)| (&*it.name, &list[..])).collect();
        let outputs = model.run_lists(&inputs).wait()?;
        for (list, port) in outputs.iter().zip(model.outputs()) {
            assert!(
                list.iter().all(|it| it.dtype() == port.element.dtype()),
                "{list:?} is no {port}"
            );
        }
        Ok(outputs.concat())
    }
}
