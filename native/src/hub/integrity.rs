//! Whether a cached file is what the hub has.

use std::{
    fs::{self, File},
    io::{self, BufReader, Write},
    path::Path,
};

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// The tag of a large file is its SHA-256, and that of a small one its id in Git. Any other tag says
/// nothing of the contents.
pub(super) fn matches(path: &Path, etag: &str) -> bool {
    let digest = match etag.len() {
        _ if !etag.chars().all(|c| c.is_ascii_hexdigit()) => return true,
        64 => digest_of(path, Sha256::new()),
        40 => fs::metadata(path)
            .and_then(|it| digest_of(path, Sha1::new_with_prefix(format!("blob {}\0", it.len())))),
        _ => return true,
    };
    digest.is_ok_and(|it| it.eq_ignore_ascii_case(etag))
}

fn digest_of(path: &Path, mut hasher: impl Digest + Write) -> io::Result<String> {
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

pub(super) fn is_text(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "json" || it == "jinja" || it == "txt")
}

/// Whether a text file of a snapshot is as a crash leaves it: empty, zeroed or cut short. One that
/// merely differs from the hub's may have been edited on purpose, and weights take too long to hash
/// at every start.
fn is_damaged(path: &Path) -> bool {
    if !is_text(path) {
        return false;
    }
    // A link is named after the file's hash.
    let is_as_sent = fs::read_link(path)
        .is_ok_and(|blob| matches(path, &blob.file_name().unwrap_or_default().to_string_lossy()));
    if is_as_sent {
        return false;
    }
    let bytes = fs::read(path).unwrap_or_default();
    let ends_early =
        || serde_json::from_slice::<serde_json::Value>(&bytes).is_err_and(|it| it.is_eof());
    // Without a link, an empty file may be what the hub has.
    let is_lost = bytes.contains(&0) || (bytes.is_empty() && path.is_symlink());
    is_lost || (path.extension().is_some_and(|it| it == "json") && ends_early())
}

pub(super) fn is_sound(path: &Path) -> bool {
    path.is_file() && !is_damaged(path)
}
