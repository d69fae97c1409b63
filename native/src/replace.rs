//! Gives a file the name of another.
//!
//! Elsewhere a rename does that. Windows refuses it while the old file is mapped, as a loaded
//! checkpoint is, or while a virus scanner has either open. It does let a mapped file be renamed.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

const ASIDE: &str = ".coracle-replaced-";

pub(crate) fn replace(new: &Path, path: &Path) -> io::Result<()> {
    match cfg!(windows) {
        true => replace_held(new, path, &|from, to| fs::rename(from, to)),
        false => fs::rename(new, path),
    }
}

/// Beside `ERROR_ACCESS_DENIED`, these are `ERROR_SHARING_VIOLATION` and `ERROR_USER_MAPPED_FILE`.
fn is_held(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied || matches!(error.raw_os_error(), Some(32 | 1224))
}

fn replace_held(
    new: &Path,
    path: &Path,
    rename: &dyn Fn(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    let patiently = |from: &Path, to: &Path| {
        [10, 40, 200].into_iter().fold(rename(from, to), |outcome, pause| match outcome {
            Err(error) if is_held(&error) => {
                std::thread::sleep(Duration::from_millis(pause));
                rename(from, to)
            }
            outcome => outcome,
        })
    };
    let aside = |number: usize| {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("{ASIDE}{number}"));
        PathBuf::from(name)
    };
    let is_writable =
        || fs::metadata(path).is_ok_and(|it| it.is_file() && !it.permissions().readonly());
    match patiently(new, path) {
        Err(error) if is_held(&error) && is_writable() => {
            let aside = aside((0..).take_while(|&it| aside(it).exists()).count());
            // After a crash between these two, the old contents are whole under that name.
            patiently(path, &aside)?;
            patiently(new, path).inspect_err(|_| drop(rename(&aside, path)))?;
        }
        outcome => outcome?,
    }
    // One that is still mapped stays until a later save.
    let prefix = format!("{}{ASIDE}", path.file_name().unwrap_or_default().display());
    for entry in
        fs::read_dir(Path::new(".").join(path).with_file_name("")).into_iter().flatten().flatten()
    {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names and contents in the folder afterwards, if a rename fails as `refuses` says.
    fn after(refuses: impl Fn(&Path, &Path) -> bool) -> (bool, Vec<String>) {
        let folder = tempfile::tempdir().unwrap();
        let [new, path] = ["draft", "file"].map(|it| folder.path().join(it));
        fs::write(&new, "new").and_then(|()| fs::write(&path, "old")).unwrap();
        let rename = |from: &Path, to: &Path| match refuses(from, to) {
            true => Err(ErrorKind::PermissionDenied.into()),
            false => fs::rename(from, to),
        };
        let is_done = replace_held(&new, &path, &rename).is_ok();
        let describe = |it: fs::DirEntry| {
            format!("{}: {}", it.file_name().display(), fs::read_to_string(it.path()).unwrap())
        };
        let mut files: Vec<_> = fs::read_dir(&folder).unwrap().flatten().map(describe).collect();
        files.sort();
        (is_done, files)
    }

    #[test]
    fn a_file_that_cannot_be_removed_keeps_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["draft", "file.coracle-replaced-0", "file.coracle-replaced-5"] {
            fs::write(path(name), "").unwrap();
        }
        fs::create_dir(path("file.coracle-replaced-1")).unwrap();
        replace_held(&path("draft"), &path("file"), &|from, to| fs::rename(from, to)).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_held_file_is_replaced_or_left_whole() {
        let replaced = (true, vec!["file: new".into()]);
        let (scans, unchanged) =
            (std::cell::Cell::new(0), vec!["draft: new".into(), "file: old".into()]);
        assert_eq!(after(|_, _| scans.replace(scans.get() + 1) < 2), replaced);
        assert_eq!(after(|_, to| to.exists()), replaced);
        assert_eq!(after(|from, _| from.ends_with("draft")), (false, unchanged.clone()));
        assert_eq!(after(|_, _| true), (false, unchanged));
    }
}
