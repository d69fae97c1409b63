//! The tensors in a model's file, or in the files beside it.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    ElementType,
    known::{Known, MAX_KNOWN},
    value::{Value, shape_of},
    wire::{Field, Message, varint},
};
use crate::{
    ByteSource, DType, Device, Error, Result, Tensor,
    formats::{Files, damaged, stays_inside},
    nn::Parameter,
};

/// What is on the host is uploaded at each use.
const MAX_KNOWN_FLOATS: usize = 16;

/// The fields of a tensor's message.
pub(super) mod field {
    pub const DIMS: u64 = 1;
    pub const TYPE: u64 = 2;
    pub const SEGMENT: u64 = 3;
    pub const FLOATS: u64 = 4;
    pub const INT32S: u64 = 5;
    pub const INT64S: u64 = 7;
    pub const NAME: u64 = 8;
    pub const RAW: u64 = 9;
    pub const DOUBLES: u64 = 10;
    pub const UINT64S: u64 = 11;
    pub const EXTERNAL: u64 = 13;
    pub const IS_EXTERNAL: u64 = 14;
}

pub(super) enum Constant {
    Fixed(Value),
    Weight(ElementType, Parameter),
    /// `int8` as unsigned bytes, which stay in the file. Each use widens them.
    Bytes(Tensor),
}

impl Constant {
    pub fn value(&self) -> Result<Value> {
        match self {
            Self::Fixed(value) => Ok(value.clone()),
            Self::Weight(element, parameter) => Value::exactly(*element, &parameter.tensor()),
            Self::Bytes(bytes) => Value::of(ElementType::I8, bytes),
        }
    }
}

pub(super) struct Loader<'a> {
    pub files: &'a dyn Files,
    /// The model's, within the files.
    pub file: &'a str,
    pub model: &'a Arc<dyn ByteSource>,
    pub device: &'a Device,
    /// Whether an input or output is a `double`. In other models that type is for the arithmetic of shapes,
    /// which the host can do for a device that has no f64.
    pub is_in_double: bool,
    pub opened: BTreeMap<String, Arc<dyn ByteSource>>,
}

/// Little-endian elements.
type Place = (Arc<dyn ByteSource>, Range<u64>);

impl Loader<'_> {
    /// Its type was checked. Floats with a dimension become a parameter if they `may_train`.
    pub async fn load(&mut self, tensor: &Message, may_train: bool) -> Result<Constant> {
        let (name, model) = (tensor.text(field::NAME), self.model.name());
        let corrupt = |cause: String| damaged(model, format!("tensor {name}: {cause}"));
        let element = ElementType::numbered(tensor.int(field::TYPE)).map_err(corrupt)?;
        let shape = shape_of(&tensor.ints(field::DIMS)).map_err(|it| corrupt(it.to_string()))?;
        let count = shape.iter().product::<usize>();
        let needed = count as u64 * element.size() as u64;
        let (source, range) = match tensor.int(field::IS_EXTERNAL) {
            0 => self.inside(tensor, element, needed).await?,
            _ => self.outside(tensor, needed).await?,
        };
        let found = range.end - range.start;
        if found != needed {
            return Err(corrupt(format!("{element} {shape:?} takes {needed} bytes, not {found}")));
        }

        let is_for_tensors =
            element.is_float() && (element != ElementType::F64 || self.is_in_double);
        let is_weight = may_train && is_for_tensors && !shape.is_empty();
        let is_known =
            !is_weight && count <= if is_for_tensors { MAX_KNOWN_FLOATS } else { MAX_KNOWN };
        let in_file =
            |dtype| Tensor::from_source(source.clone(), range.start, &shape, dtype, self.device);
        let is_converted =
            matches!(element, ElementType::I16 | ElementType::U16 | ElementType::U64);
        let tensor = if is_known || is_converted {
            let known = Known::decode(&source.read_exact(range.clone()).await?, element, &shape);
            source.check_unchanged()?;
            let too_large = || Error::file(model, format!("tensor {name} has a number past 2^63"));
            let known = known.ok_or_else(too_large)?;
            if is_known {
                return Ok(Constant::Fixed(Value::known(element, known)));
            }
            known.tensor(element, self.device)?
        } else if element == ElementType::I8 {
            return Ok(Constant::Bytes(in_file(DType::U8)?));
        } else {
            in_file(element.dtype())?
        };
        if !is_weight {
            return Ok(Constant::Fixed(Value::exactly(element, &tensor)?));
        }
        let parameter = Parameter::new(tensor)?;
        parameter.set_requires_grad(false);
        Ok(Constant::Weight(element, parameter))
    }

    async fn inside(&self, tensor: &Message, element: ElementType, needed: u64) -> Result<Place> {
        let (number, are_varints) = match element {
            _ if tensor.has(field::RAW) => (field::RAW, false),
            ElementType::F32 => (field::FLOATS, false),
            ElementType::F64 => (field::DOUBLES, false),
            ElementType::I64 => (field::INT64S, true),
            ElementType::U32 | ElementType::U64 => (field::UINT64S, true),
            _ => (field::INT32S, true),
        };
        let parts: Vec<_> = tensor.fields(number).collect();
        if let ([Field::Located(range)], false) = (&parts[..], are_varints) {
            return Ok((self.model.clone(), range.clone()));
        }
        let (mut bytes, size) = (Vec::<u8>::new(), element.size());
        for part in parts {
            match part {
                Field::Number(bits) => bytes.extend(&bits.to_le_bytes()[..size]),
                Field::Located(range) if are_varints => {
                    let mut rest = &self.model.read_exact(range.clone()).await?[..];
                    while let Some(bits) =
                        varint(&mut rest).filter(|_| bytes.len() as u64 <= needed)
                    {
                        bytes.extend(&bits.to_le_bytes()[..size]);
                    }
                }
                Field::Located(range) => {
                    bytes.extend(&*self.model.read_exact(range.clone()).await?)
                }
                _ => {}
            }
        }
        let len = bytes.len() as u64;
        Ok((Arc::new(bytes), 0..len))
    }

    async fn outside(&mut self, tensor: &Message, needed: u64) -> Result<Place> {
        let (name, model) = (tensor.text(field::NAME), self.model.name());
        let entry = |key: &str| {
            tensor.messages(field::EXTERNAL).find(|it| it.text(1) == key).map(|it| it.text(2))
        };
        let number = |key: &str, default: u64| {
            let corrupt = |_| damaged(model, format!("the {key} of tensor {name} is no number"));
            entry(key).map_or(Ok(default), |it| it.parse().map_err(corrupt))
        };
        let refuse =
            |problem: String| Error::file(model, format!("tensor {name} lies in {problem}"));
        let location = entry("location").unwrap_or_default();
        let file = location.strip_prefix("./").unwrap_or(&location);
        if !stays_inside(file) {
            let rule =
                "a path there is relative, has no \\ or :, and no part that starts with a dot";
            return Err(refuse(format!(
                "{location:?}, which is not within the model's folder; {rule}"
            )));
        }
        if !self.opened.contains_key(file) {
            let missing = || refuse(format!("{file}, which is missing; put that beside the model"));
            let folder = &self.file[..self.file.rfind('/').map_or(0, |slash| slash + 1)];
            let source = self.files.open_named_in(&format!("{folder}{file}"), self.file).await?;
            self.opened.insert(file.into(), source.ok_or_else(missing)?);
        }
        let (source, start) = (self.opened[file].clone(), number("offset", 0)?);
        let end = start.saturating_add(number("length", needed)?);
        if end > source.size() {
            return Err(damaged(source.name(), format!("it is truncated within tensor {name}")));
        }
        Ok((source, start..end))
    }
}
