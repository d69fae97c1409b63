//! NumPy's files. An .npy is a header, which is a Python dictionary, and the elements. An .npz is a
//! zip archive of those.

use std::{
    collections::BTreeMap,
    io::{Cursor, Read},
};

use super::{
    MAX_RANK, MAX_TENSORS, damaged,
    limits::MAX_UNPACKED_BYTES,
    numbers::{Kind, NATIVE, Stored},
    past_limit,
};
use crate::{ByteSource, DType, Device, Error, Result, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself reads no more than 10,000.
const MAX_HEADER_BYTES: usize = 1 << 16;
const KINDS: [(char, Kind); 5] = [
    ('b', Kind::Bool),
    ('i', Kind::Signed),
    ('u', Kind::Unsigned),
    ('f', Kind::Float),
    ('c', Kind::Complex),
];

/// Reads an .npy file, in either byte order and either element order.
///
/// `u64` becomes `i64`, and the short integers that coracle lacks
/// become `i32`. A number out of that range is an error. So are `complex128`, text, dates, records and pickled objects.
pub async fn read_npy(source: &dyn ByteSource, device: &Device) -> Result<Tensor> {
    parse(source.name(), &source.read_exact(0..source.size()).await?, device)
}

fn parse(name: &str, bytes: &[u8], device: &Device) -> Result<Tensor> {
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u16::from_le_bytes([*a, *b]).into(), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        Some([version @ (0 | 4..), ..]) => {
            return Err(Error::file(
                name,
                format!("version {version} of the .npy format is not supported"),
            ));
        }
        Some(_) => return Err(damaged(name, "its header is truncated")),
        None if bytes.starts_with(b"PK") => {
            return Err(Error::file(name, "it is a zip archive; open it as an .npz"));
        }
        None => return Err(Error::file(name, "it is not an .npy file; write it with numpy.save")),
    };
    if length as usize > MAX_HEADER_BYTES {
        return Err(past_limit(name, MAX_HEADER_BYTES, "bytes in its header"));
    }
    let (header, data) = rest
        .split_at_checked(length as usize)
        .ok_or_else(|| damaged(name, "its header is truncated"))?;
    let header: String =
        String::from_utf8_lossy(header).replace('"', "'").split_whitespace().collect();
    let corrupt = || damaged(name, "its header is corrupt");
    let field = |key: &str| {
        header.split_once(&format!("'{key}':")).map(|(_, value)| value).ok_or_else(corrupt)
    };

    let descr = field("descr")?
        .strip_prefix('\'')
        .and_then(|it| it.split('\'').next())
        .unwrap_or("a record");
    let stored = stored_as(descr).map_err(|kind| {
        Error::file(
            name,
            format!("it holds {kind} ({descr}), which a tensor cannot; convert it with astype"),
        )
    })?;
    let sizes =
        field("shape")?.strip_prefix('(').and_then(|it| it.split_once(')')).ok_or_else(corrupt)?.0;
    // Python 2 wrote long integers with an L.
    let sizes = sizes
        .split_terminator(',')
        .map(|size| size.trim_end_matches('L').parse().map_err(|_| corrupt()));
    let mut shape = sizes.collect::<Result<Vec<usize>>>()?;
    if shape.len() > MAX_RANK {
        return Err(past_limit(name, MAX_RANK, "dimensions"));
    }
    let is_big_endian = descr.starts_with('>');
    match field("fortran_order")? {
        order if order.starts_with("False") => {
            stored.whole_file(name, data, &shape, is_big_endian, device)
        }
        order if order.starts_with("True") => {
            shape.reverse();
            stored
                .whole_file(name, data, &shape, is_big_endian, device)?
                .permute((0..shape.len()).rev().collect::<Vec<_>>())
        }
        _ => Err(corrupt()),
    }
}

/// The error is what the type is called.
fn stored_as(descr: &str) -> Result<Stored, &'static str> {
    let mut code = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    let (letter, size) = (code.next().unwrap_or_default(), code.as_str().parse().unwrap_or(0));
    match (KINDS.iter().find(|(it, _)| *it == letter).map(|&(_, kind)| kind), size) {
        (Some(kind @ Kind::Bool), 1)
        | (Some(kind @ (Kind::Signed | Kind::Unsigned)), 1 | 2 | 4 | 8)
        | (Some(kind @ Kind::Complex), 8)
        | (Some(kind @ Kind::Float), 2 | 4 | 8) => Ok(Stored(kind, size)),
        _ => Err(match letter {
            'c' => "complex numbers wider than complex64",
            'f' => "long doubles",
            'O' => "pickled objects",
            'S' | 'U' => "text",
            'M' | 'm' => "dates or durations",
            'a' | 'V' => "structured or opaque data",
            _ => "an unknown type",
        }),
    }
}

/// The bytes of an .npy file. NumPy has no `bf16` or blocks, so those are written as `f32`.
pub async fn write_npy(tensor: &Tensor) -> Result<Vec<u8>> {
    let is_lacking = matches!(tensor.dtype(), DType::BF16 | DType::Quantised(_));
    let tensor = if is_lacking { tensor.to_dtype(DType::F32)? } else { tensor.clone() };
    let (Stored(kind, size), _) =
        NATIVE.iter().find(|(_, dtype)| *dtype == tensor.dtype()).expect("the others are listed");
    let (letter, _) = KINDS.iter().find(|(_, it)| it == kind).expect("bf16 was converted");
    Ok([npy_header(*letter, *size, tensor.shape())?, tensor.to_bytes().await?].concat())
}

/// All that an .npy file has before its little-endian elements, for types that tensors lack. NumPy's
/// `int16` has the letter `i` and the size 2.
pub fn npy_header(letter: char, size: usize, shape: &[usize]) -> Result<Vec<u8>> {
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let mut header =
        format!("{{'descr': '<{letter}{size}', 'fortran_order': False, 'shape': ({sizes}), }}")
            .into_bytes();
    // The data starts at a multiple of 64, after ten bytes and the header.
    header.resize((header.len() + 11).next_multiple_of(64) - 11, b' ');
    header.push(b'\n');
    let length = u16::try_from(header.len())
        .map_err(|_| Error::invalid("write_npy", "it has too many dimensions"))?;
    Ok([MAGIC, &[1, 0], &length.to_le_bytes(), &header].concat())
}

/// The arrays of an .npz file, compressed or not.
#[derive(Debug)]
pub struct Npz {
    name: String,
    /// An array that cannot be a tensor matters only to whoever asks for it.
    arrays: BTreeMap<String, Result<Tensor>>,
}

impl Npz {
    /// Reads all of it.
    pub async fn read(source: &dyn ByteSource, device: &Device) -> Result<Self> {
        let (name, bytes) = (source.name(), source.read_exact(0..source.size()).await?);
        if !bytes.starts_with(b"PK") {
            return Err(Error::file(name, "it is not an .npz file; write it with numpy.savez"));
        }
        let archive = zip::ZipArchive::new(Cursor::new(&bytes[..]));
        let mut archive = archive
            .map_err(|error| damaged(name, format!("it is truncated or corrupt: {error}")))?;
        if archive.len() > MAX_TENSORS {
            return Err(past_limit(name, MAX_TENSORS, "arrays"));
        }
        let mut arrays = BTreeMap::new();
        for member in archive.file_names().map(String::from).collect::<Vec<_>>() {
            let Some(key) = member.strip_suffix(".npy") else { continue };
            let (label, mut data) = (format!("{name}, array {key}"), Vec::new());
            let unpack = |file: zip::read::ZipFile<'_, _>| match file.size() {
                size @ ..=MAX_UNPACKED_BYTES => {
                    file.take(size + 1).read_to_end(&mut data).map_err(|it| damaged(&label, it))
                }
                _ => Err(past_limit(&label, MAX_UNPACKED_BYTES as usize, "bytes")),
            };
            let read = archive.by_name(&member).map_err(|it| damaged(&label, it)).and_then(unpack);
            let array = read.and_then(|_| parse(&label, &data, device));
            arrays.insert(key.into(), array);
        }
        Ok(Self { name: name.into(), arrays })
    }

    /// The arrays' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arrays.keys().map(String::as_str)
    }

    /// One array, as [`read_npy`] gives it.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let missing = || {
            Error::file(
                &self.name,
                format!("it has no array {name}, only {:?}", self.arrays.keys()),
            )
        };
        self.arrays.get(name).ok_or_else(missing)?.clone()
    }
}
