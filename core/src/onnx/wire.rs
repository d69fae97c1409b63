//! Reads the protobuf messages of an ONNX file by range. The elements of tensors are only located,
//! so a file may be larger than memory. A generated decoder would need all of it at once.

use std::ops::Range;

use crate::{BoxFuture, ByteSize, ByteSource, Error, Result, formats::past_limit};

/// A model with 7 billion weights has about 200,000.
const MAX_FIELDS: usize = 1 << 21;
pub(super) const MAX_TEXT_BYTES: u64 = ByteSize::mib(32).0;
/// A graph in a node takes three levels.
const MAX_DEPTH: usize = 64;
const WINDOW_BYTES: u64 = 1 << 14;

/// Which message it is.
#[derive(Clone, Copy)]
enum Kind {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    Tensor,
    Port,
    Type,
    TensorType,
    SequenceType,
    Shape,
    /// An opset, a dimension, or a key with its value.
    Pair,
}

enum Content {
    Message(Kind),
    /// Text, or packed numbers.
    Bytes,
    Located,
    /// Descriptions and hints.
    Skipped,
}

impl Kind {
    /// What a field with a length holds.
    fn content(self, field: u64) -> Content {
        Content::Message(match (self, field) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 8) | (Self::Function, 9) | (Self::Tensor, 13) | (Self::Shape, 1) => {
                Self::Pair
            }
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Graph, 5) | (Self::Attribute, 5) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::Port,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Port, 2) | (Self::SequenceType, 1) => Self::Type,
            (Self::Type, 4) => Self::SequenceType,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 2)
            | (Self::Function, 1 | 4 | 5 | 10 | 13)
            | (Self::Node, 1..=4 | 7 | 8)
            | (Self::Attribute, 1 | 4 | 7..=9 | 21)
            | (Self::Tensor, 1 | 8)
            | (Self::Port, 1)
            | (Self::Pair, 1 | 2) => return Content::Bytes,
            (Self::Tensor, 3..=5 | 7 | 9..=11) | (Self::Graph, 15) | (Self::Type, _) => {
                return Content::Located;
            }
            _ => return Content::Skipped,
        })
    }
}

pub(super) enum Field {
    /// An integer, or the bits of a float.
    Number(u64),
    Bytes(Vec<u8>),
    Located(Range<u64>),
    Message(Message),
}

/// Fields with their numbers. One that is absent has its default.
#[derive(Default)]
pub(super) struct Message(Vec<(u64, Field)>);

/// Takes a variable-length integer off the front.
pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let taken = bytes.split_off(..len)?;
    Some(taken.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

impl Message {
    pub async fn read_model(source: &dyn ByteSource) -> Result<Self> {
        let mut reader =
            Reader { source, at: 0, window: Vec::new(), window_start: 0, fields: 0, text_bytes: 0 };
        reader.message(Kind::Model, source.size(), 0).await
    }

    pub fn fields(&self, number: u64) -> impl Iterator<Item = &Field> {
        self.0.iter().filter(move |(it, _)| *it == number).map(|(_, field)| field)
    }

    /// About the bytes that it took to read, without the elements of tensors.
    pub fn size(&self) -> u64 {
        let size = |(_, field): &(u64, Field)| match field {
            Field::Bytes(bytes) => bytes.len() as u64,
            Field::Message(inner) => inner.size(),
            Field::Number(_) | Field::Located(_) => 0,
        };
        self.0.iter().map(|it| 2 + size(it)).sum()
    }

    pub fn has(&self, number: u64) -> bool {
        self.fields(number).next().is_some()
    }

    pub fn messages(&self, number: u64) -> impl Iterator<Item = &Self> {
        self.fields(number)
            .filter_map(|it| if let Field::Message(it) = it { Some(it) } else { None })
    }

    pub fn message(&self, number: u64) -> Option<&Self> {
        self.messages(number).last()
    }

    pub fn texts(&self, number: u64) -> impl Iterator<Item = String> {
        self.fields(number).filter_map(|it| match it {
            Field::Bytes(bytes) => Some(String::from_utf8_lossy(bytes).into()),
            _ => None,
        })
    }

    pub fn text(&self, number: u64) -> String {
        self.texts(number).last().unwrap_or_default()
    }

    pub fn int(&self, number: u64) -> i64 {
        self.ints(number).pop().unwrap_or_default()
    }

    pub fn ints(&self, number: u64) -> Vec<i64> {
        let mut all = Vec::new();
        for field in self.fields(number) {
            match field {
                Field::Number(value) => all.push(value.cast_signed()),
                Field::Bytes(packed) => {
                    let mut rest = &packed[..];
                    all.extend(std::iter::from_fn(|| varint(&mut rest).map(u64::cast_signed)));
                }
                _ => {}
            }
        }
        all
    }

    pub fn floats(&self, number: u64) -> Vec<f32> {
        let mut all = Vec::new();
        for field in self.fields(number) {
            match field {
                Field::Number(bits) => all.push(f32::from_bits(*bits as u32)),
                Field::Bytes(packed) => {
                    all.extend(packed.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)));
                }
                _ => {}
            }
        }
        all
    }
}

struct Reader<'a> {
    source: &'a dyn ByteSource,
    at: u64,
    /// What was read last. A browser takes a millisecond for a read of any size.
    window: Vec<u8>,
    window_start: u64,
    fields: usize,
    text_bytes: u64,
}

impl Reader<'_> {
    fn corrupt(&self) -> Error {
        let cause = format!("it is no ONNX model, or it is truncated: see byte {}", self.at);
        Error::file(self.source.name(), cause)
    }

    /// The bytes from here to `end`, which lies within the file.
    async fn peek(&mut self, end: u64) -> Result<&[u8]> {
        if end > self.window_start + self.window.len() as u64 {
            let range = self.at..end.max(self.at + WINDOW_BYTES).min(self.source.size());
            (self.window, self.window_start) =
                (self.source.read_exact(range).await?.into(), self.at);
        }
        Ok(&self.window[(self.at - self.window_start) as usize..(end - self.window_start) as usize])
    }

    /// A field's number, its wire type, and its value or length.
    async fn head(&mut self, end: u64) -> Result<(u64, u64, u64)> {
        let mut rest = self.peek(end.min(self.at + 20)).await?;
        let offered = rest.len();
        let head = varint(&mut rest).filter(|&key| key >= 8).and_then(|key| {
            let value = match key & 7 {
                0 | 2 => varint(&mut rest)?,
                1 => u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?),
                5 => u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?).into(),
                _ => return None,
            };
            Some((key >> 3, key & 7, value))
        });
        let taken = (offered - rest.len()) as u64;
        self.at += taken;
        head.filter(|&(_, wire, len)| wire != 2 || len <= end - self.at)
            .ok_or_else(|| self.corrupt())
    }

    fn message(&mut self, kind: Kind, end: u64, depth: usize) -> BoxFuture<'_, Result<Message>> {
        Box::pin(async move {
            if depth > MAX_DEPTH {
                return Err(past_limit(self.source.name(), MAX_DEPTH, "levels of nesting"));
            }
            let mut fields = Vec::new();
            while self.at < end {
                self.fields += 1;
                if self.fields > MAX_FIELDS {
                    return Err(past_limit(self.source.name(), MAX_FIELDS, "fields"));
                }
                let (number, wire, value) = self.head(end).await?;
                if wire != 2 {
                    fields.push((number, Field::Number(value)));
                    continue;
                }
                let next = self.at + value;
                let field = match kind.content(number) {
                    Content::Message(kind) => {
                        Some(Field::Message(self.message(kind, next, depth + 1).await?))
                    }
                    Content::Bytes => Some(Field::Bytes(self.bytes(next).await?)),
                    Content::Located => Some(Field::Located(self.at..next)),
                    Content::Skipped => None,
                };
                fields.extend(field.map(|it| (number, it)));
                self.at = next;
            }
            Ok(Message(fields))
        })
    }

    async fn bytes(&mut self, end: u64) -> Result<Vec<u8>> {
        self.text_bytes += end - self.at;
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(past_limit(
                self.source.name(),
                MAX_TEXT_BYTES as usize,
                "bytes of names and lists",
            ));
        }
        Ok(self.peek(end).await?.to_vec())
    }
}
