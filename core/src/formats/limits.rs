//! What no real file comes near, and where a file may point. `docs/files.md` lists all the limits.

use crate::{Error, base::MIB};

/// The most dimensions of a tensor in a file. NumPy's limit was the same for long.
pub const MAX_RANK: usize = 32;
/// The most tensors in a file. The largest mixtures of experts have about 200,000.
pub const MAX_TENSORS: usize = 1 << 20;
/// For a JSON file or a template. The largest tokenizers have about 35 MB.
pub(super) const MAX_TEXT_BYTES: u64 = 256 * MIB;

/// For an array that is compressed, and so may claim any size.
#[cfg(feature = "arrays")]
pub(super) const MAX_UNPACKED_BYTES: u64 = u32::MAX as u64;

/// The error for a file that has more than `limit` of `what`, such as "dimensions".
pub fn past_limit(name: &str, limit: usize, what: &str) -> Error {
    Error::file(name, format!("it is past the limit of {limit} {what}"))
}

/// Whether a path that a file holds names something in or below that file's folder, on any system.
pub fn stays_inside(path: &str) -> bool {
    let is_name =
        |it: &str| !it.is_empty() && !it.starts_with('.') && !it.contains(['\\', ':', '\0']);
    path.split('/').all(is_name)
}
