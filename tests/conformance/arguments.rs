//! A case's arguments. It notes which were read, so that an unknown one fails the case.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use coracle::{Complex32, DType, Device, Element, Operand, Scalar, Tensor};
use coracle_tests::{array::Array, harness::Outcome};
use serde_json::{Map, Value};

/// The two parts of a complex number are a last dimension of the array.
pub fn decode(json: &Value) -> Outcome<(Array, DType)> {
    let bytes = STANDARD.decode(json["data"].as_str().ok_or("a tensor has no data")?)?;
    let words = bytes.as_chunks::<4>().0.iter();
    let (values, dtype): (Vec<f64>, _) = match json["dtype"].as_str() {
        Some("f32") => (words.map(|&it| f32::from_le_bytes(it).into()).collect(), DType::F32),
        Some("f64") => {
            (bytes.as_chunks().0.iter().map(|&it| f64::from_le_bytes(it)).collect(), DType::F64)
        }
        Some("c64") => (words.map(|&it| f32::from_le_bytes(it).into()).collect(), DType::C64),
        Some("i32") => (words.map(|&it| i32::from_le_bytes(it).into()).collect(), DType::I32),
        Some("bool") => (bytes.iter().map(|&it| it.into()).collect(), DType::Bool),
        _ => return Err(format!("the dtype {} is unknown", json["dtype"]).into()),
    };
    let mut shape: Vec<usize> = serde_json::from_value(json["shape"].clone())?;
    shape.extend(dtype.is_complex().then_some(2));
    Ok((Array { shape, values }, dtype))
}

/// The shape and elements of a tensor that is `i64`, which an [`Array`] would round.
pub fn longs(json: &Value) -> Outcome<Option<(Vec<usize>, Vec<i64>)>> {
    let Some(data) = json["data"].as_str().filter(|_| json["dtype"] == "i64") else {
        return Ok(None);
    };
    let bytes = STANDARD.decode(data)?;
    let values = bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it)).collect();
    Ok(Some((serde_json::from_value(json["shape"].clone())?, values)))
}

pub struct Arguments<'a> {
    given: &'a Map<String, Value>,
    /// By name; the third of a list is `name.2`.
    tensors: BTreeMap<String, Tensor>,
    used: RefCell<BTreeSet<String>>,
    strided: bool,
    pub device: &'a Device,
}

impl<'a> Arguments<'a> {
    pub fn new(
        given: &'a Value,
        gradients: &Map<String, Value>,
        strided: bool,
        device: &'a Device,
    ) -> Outcome<Self> {
        let given = given.as_object().ok_or("args is not an object")?;
        let mut arguments =
            Self { given, tensors: BTreeMap::new(), used: RefCell::default(), strided, device };
        for (name, value) in given {
            let items = value
                .as_array()
                .into_iter()
                .flatten()
                .enumerate()
                .map(|(at, it)| (format!("{name}.{at}"), it));
            for (name, json) in
                items.chain([(name.clone(), value)]).filter(|(_, it)| it["dtype"].is_string())
            {
                let tensor = arguments.tensor_from(json)?;
                let tensor =
                    if gradients.contains_key(&name) { tensor.with_grad()? } else { tensor };
                arguments.tensors.insert(name, tensor);
            }
        }
        Ok(arguments)
    }

    pub fn tensor_from(&self, json: &Value) -> Outcome<Tensor> {
        if let Some((shape, values)) = longs(json)? {
            return self.stored(&shape, &values, 1);
        }
        let (array, dtype) = decode(json)?;
        if dtype.is_complex() {
            let number = |it: &[f64]| Complex32::new(it[0] as f32, it[1] as f32);
            let values: Vec<_> = array.values.chunks(2).map(number).collect();
            return self.stored(&array.shape[..array.shape.len() - 1], &values, f32::NAN.into());
        }
        Ok(if self.strided {
            array.strided(dtype, self.device)?
        } else {
            array.tensor(dtype, self.device)?
        })
    }

    /// For elements that an [`Array`] cannot hold. A strided view has `gap` between them.
    fn stored<T: Element>(&self, shape: &[usize], values: &[T], gap: T) -> Outcome<Tensor> {
        let places =
            Array { shape: shape.into(), values: (0..values.len()).map(|it| it as f64).collect() };
        let store = |places: Array| {
            let value = |&at: &f64| values.get(at as usize).copied().unwrap_or(gap);
            Tensor::from_vec(places.values.iter().map(value).collect(), places.shape, self.device)
        };
        Ok(if self.strided { places.strided_by(f64::MAX, store) } else { store(places) }?)
    }

    pub fn leaf(&self, name: &str) -> Outcome<&Tensor> {
        Ok(self.tensors.get(name).ok_or(format!("{name} is not a tensor"))?)
    }

    pub fn check_all_were_used(&self) -> Outcome {
        match self.given.keys().find(|name| !self.used.borrow().contains(*name)) {
            Some(name) => Err(format!("the argument {name} is unknown").into()),
            None => Ok(()),
        }
    }

    /// `None` if it is missing or null.
    pub fn value(&self, name: &str) -> Option<&Value> {
        self.used.borrow_mut().insert(name.into());
        self.given.get(name).filter(|value| !value.is_null())
    }

    pub fn is_tensor(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn tensor(&self, name: &str) -> Outcome<&Tensor> {
        self.value(name);
        self.leaf(name)
    }

    pub fn optional(&self, name: &str) -> Outcome<Option<&Tensor>> {
        self.value(name).map(|_| self.leaf(name)).transpose()
    }

    pub fn tensors(&self, name: &str) -> Outcome<Vec<&Tensor>> {
        let count = self
            .value(name)
            .and_then(Value::as_array)
            .ok_or(format!("{name} is not a list"))?
            .len();
        (0..count).map(|at| self.leaf(&format!("{name}.{at}"))).collect()
    }

    /// A plain number, or a tensor with one element.
    pub fn number(&self, name: &str) -> Outcome<Option<Scalar>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        Ok(Some(match value {
            Value::Bool(truth) => Scalar::Bool(*truth),
            Value::Number(number) => number
                .as_i64()
                .map_or(Scalar::Float(number.as_f64().unwrap_or_default()), Scalar::Int),
            _ if self.is_tensor(name) => match decode(value)? {
                (array, DType::I32) if array.values.len() == 1 => {
                    Scalar::Int(array.values[0] as i64)
                }
                (array, _) if array.values.len() == 1 => Scalar::Float(array.values[0]),
                _ => return Err(format!("{name} is not a single number").into()),
            },
            _ => Scalar::Float(
                value["float"].as_str().ok_or(format!("{name} is not a number"))?.parse()?,
            ),
        }))
    }

    pub fn operand(&self, name: &str) -> Outcome<Operand<'_>> {
        if self.is_tensor(name) {
            Ok(self.tensor(name)?.into())
        } else {
            Ok(self.number(name)?.ok_or(format!("{name} is missing"))?.into())
        }
    }

    /// A tensor, or a plain number as one with no dimension.
    pub fn as_tensor(&self, name: &str) -> Outcome<Tensor> {
        if self.is_tensor(name) {
            return self.tensor(name).cloned();
        }
        let number = self.number(name)?.ok_or(format!("{name} is missing"))?;
        let dtype = match number {
            Scalar::Bool(_) => DType::Bool,
            Scalar::Int(it) if i32::try_from(it).is_ok() => DType::I32,
            Scalar::Int(_) => DType::I64,
            Scalar::Float(_) => DType::F32,
        };
        Ok(Tensor::full((), number, dtype, self.device)?)
    }

    pub fn maybe_float(&self, name: &str) -> Outcome<Option<f64>> {
        Ok(self.number(name)?.map(|number| match number {
            Scalar::Bool(truth) => truth.into(),
            Scalar::Int(value) => value as f64,
            Scalar::Float(value) => value,
        }))
    }

    pub fn float(&self, name: &str, default: f64) -> Outcome<f64> {
        Ok(self.maybe_float(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Outcome<bool> {
        Ok(self.float(name, default.into())? != 0.0)
    }

    pub fn maybe_int<T: TryFrom<i64>>(&self, name: &str) -> Outcome<Option<T>> {
        match self.number(name)? {
            None => Ok(None),
            Some(Scalar::Int(value)) => {
                Ok(Some(T::try_from(value).map_err(|_| format!("{name} cannot be {value}"))?))
            }
            Some(_) => Err(format!("{name} is not an integer").into()),
        }
    }

    pub fn int<T: TryFrom<i64>>(&self, name: &str, default: impl Into<Option<T>>) -> Outcome<T> {
        Ok(self.maybe_int(name)?.or(default.into()).ok_or(format!("{name} is missing"))?)
    }

    /// One integer or a list, which is empty if it is missing. A null in it is -1.
    pub fn ints(&self, name: &str) -> Outcome<Vec<i64>> {
        let value = self.value(name);
        let items = value
            .and_then(Value::as_array)
            .map_or_else(|| value.into_iter().collect::<Vec<_>>(), |it| it.iter().collect());
        let int = |it: &Value| {
            it.as_i64().or(it.is_null().then_some(-1)).ok_or(format!("{name} holds {it}"))
        };
        Ok(items.into_iter().map(int).collect::<Result<_, _>>()?)
    }

    pub fn ints_or(&self, name: &str, default: &[i64]) -> Outcome<Vec<i64>> {
        Ok(Some(self.ints(name)?).filter(|it| !it.is_empty()).unwrap_or_else(|| default.into()))
    }

    /// The meaning of one of some words, of which the first is the default.
    pub fn choice<T: Copy>(&self, name: &str, words: &[(&str, T)]) -> Outcome<T> {
        let Some(given) = self.value(name) else { return Ok(words[0].1) };
        Ok(words
            .iter()
            .find(|(word, _)| given == word)
            .ok_or(format!("{name} cannot be {given}"))?
            .1)
    }
}
