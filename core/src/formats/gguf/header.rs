//! The header of a GGUF file: typed metadata, and then a description of each tensor.

use serde_json::{Map, Value, json};

use crate::{BlockFormat, DType, formats::MAX_TENSORS};

pub(super) const MAGIC: &[u8] = b"GGUF";
/// Real files have under a million values, nearly all in the tokenizer's lists.
const MAX_VALUES: u64 = 1 << 23;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: u32 = 8;

/// The types of tensors, by their numbers.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS \
                          IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
                          TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0";

pub(super) fn type_name(number: u32) -> String {
    let name = TYPE_NAMES.split(' ').nth(number as usize).filter(|&it| it != "-");
    name.map_or_else(|| format!("number {number}"), Into::into)
}

pub(super) fn type_number(dtype: DType) -> Option<u32> {
    Some(TYPE_NAMES.split(' ').position(|it| it.eq_ignore_ascii_case(dtype.name()))? as u32)
}

pub(super) fn dtypes() -> impl Iterator<Item = DType> {
    let blocks = BlockFormat::ALL.iter().copied().map(DType::Quantised);
    [DType::F32, DType::F16, DType::BF16, DType::I32, DType::I64].into_iter().chain(blocks)
}

pub(super) struct Description {
    pub name: String,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_number: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Description>,
    /// Without the padding after it.
    pub bytes: u64,
}

pub(super) enum Problem {
    /// The header has at least so many bytes.
    Short(u64),
    Corrupt(String),
}

type Parsed<T> = Result<T, Problem>;

struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    values_left: u64,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Parsed<&'a [u8]> {
        let end = (self.at as u64).saturating_add(count);
        let taken = usize::try_from(end).ok().and_then(|end| self.bytes.get(self.at..end));
        self.at += taken.map_or(0, <[u8]>::len);
        taken.ok_or(Problem::Short(end))
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.take(N as u64).map(|bytes| bytes.try_into().expect("it took so many"))
    }

    fn word(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Parsed<u64> {
        let count = self.long()?;
        let too_many = || Problem::Corrupt(format!("it lists over {MAX_VALUES} values"));
        self.values_left = self.values_left.checked_sub(count).ok_or_else(too_many)?;
        Ok(count)
    }

    fn text(&mut self) -> Parsed<String> {
        let len = self.long()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Parsed<Value> {
        Ok(match kind {
            0 => json!(u8::from_le_bytes(self.array()?)),
            1 => json!(i8::from_le_bytes(self.array()?)),
            2 => json!(u16::from_le_bytes(self.array()?)),
            3 => json!(i16::from_le_bytes(self.array()?)),
            4 => json!(self.word()?),
            5 => json!(self.word()?.cast_signed()),
            6 => json!(f32::from_bits(self.word()?)),
            7 => json!(self.array()? != [0]),
            8 => self.text()?.into(),
            9 if nesting < MAX_NESTING => {
                let (kind, count) = (self.word()?, self.count()?);
                (0..count).map(|_| self.value(kind, nesting + 1)).collect::<Parsed<_>>()?
            }
            9 => return Err(Problem::Corrupt("its lists nest too deeply".into())),
            10 => json!(self.long()?),
            11 => json!(self.long()?.cast_signed()),
            12 => json!(f64::from_bits(self.long()?)),
            _ => return Err(Problem::Corrupt(format!("a value has the unknown type {kind}"))),
        })
    }

    fn description(&mut self) -> Parsed<Description> {
        let (name, dimensions) = (self.text()?, self.word()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(Problem::Corrupt(format!("{name} has {dimensions} dimensions")));
        }
        let size = |_| Ok(usize::try_from(self.long()?).unwrap_or(usize::MAX));
        let mut shape = (0..dimensions).map(size).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(Description { name, shape, type_number: self.word()?, offset: self.long()? })
    }
}

impl Header {
    /// `bytes` is the start of a file, whose magic and version were checked.
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let mut cursor = Cursor { bytes, at: 8, values_left: MAX_VALUES };
        let (tensors, keys, mut metadata) = (cursor.count()?, cursor.count()?, Map::new());
        if tensors.max(keys) > MAX_TENSORS as u64 {
            return Err(Problem::Corrupt(format!("it lists over {MAX_TENSORS} tensors or keys")));
        }
        for _ in 0..keys {
            let (key, kind) = (cursor.text()?, cursor.word()?);
            metadata.insert(key, cursor.value(kind, 0)?);
        }
        let tensors = (0..tensors).map(|_| cursor.description()).collect::<Parsed<_>>()?;
        Ok(Self { metadata, tensors, bytes: cursor.at as u64 })
    }
}
