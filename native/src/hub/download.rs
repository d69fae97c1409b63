//! Brings one file into the cache. A broken download resumes, and only a whole, checked file gets
//! its final name.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::Path,
    time::Duration,
};

use coracle::Result;
use ureq::{Body, http::Response};

use super::{
    Progress,
    cache::{Repository, write_at},
    client::{Client, RemoteFile},
    http::{Failure, header},
    integrity,
};

/// Failures in a row that bring the file no further.
const MAX_FRUITLESS_TRIES: u32 = 3;

/// With `verify`, a file that is in the snapshot already is checked against its hash too.
pub(super) fn ensure(
    client: &Client<'_>,
    repository: &Repository,
    remote: &RemoteFile,
    verify: bool,
    report: &dyn Fn(Progress<'_>),
) -> Result<()> {
    repository.unmark(&remote.commit, &remote.name);
    let linked = repository.snapshot(&remote.commit).join(&remote.name);
    let is_in_place = || match verify {
        true => is_intact(&linked, remote),
        false if integrity::is_text(&linked) => integrity::is_sound(&linked),
        false => size_of(&linked) == Some(remote.size),
    };
    if is_in_place() {
        return Ok(());
    }
    repository.prepare(&remote.commit)?;
    let _lock = repository.lock(&remote.etag)?;
    // Another process may have brought it meanwhile.
    if is_in_place() {
        return Ok(());
    }
    let blob = repository.blob(&remote.etag);
    let is_new = !blob.exists();
    if !is_intact(&blob, remote) {
        let partial = repository.blob(&format!("{}.incomplete", remote.etag));
        // What an earlier run left may be the part that is wrong, so that earns a second try.
        let tries = if size_of(&partial).is_some() { 2 } else { 1 };
        for attempt in 1..=tries {
            complete(client, remote, &partial, report)?;
            if is_intact(&partial, remote) {
                break;
            }
            write_at(&partial, |path| fs::remove_file(path))?;
            if attempt == tries {
                return Err(client
                    .unexpected(format!("{} arrived corrupt: its hash is wrong", remote.name)));
            }
        }
        write_at(&blob, |blob| crate::replace::replace(&partial, blob))?;
    }
    repository.link(&remote.commit, &remote.name, &remote.etag, is_new)
}

fn size_of(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

fn is_intact(path: &Path, remote: &RemoteFile) -> bool {
    size_of(path) == Some(remote.size) && integrity::matches(path, &remote.etag)
}

/// Downloads until `partial` has the file's size.
fn complete(
    client: &Client<'_>,
    remote: &RemoteFile,
    partial: &Path,
    report: &dyn Fn(Progress<'_>),
) -> Result<()> {
    let mut file = write_at(partial, |path| File::options().create(true).append(true).open(path))?;
    let (mut furthest, mut fruitless) = (0, 0);
    loop {
        let have = size_of(partial).unwrap_or_default();
        if have >= remote.size {
            return write_at(partial, |_| file.sync_all());
        }
        let outcome = match client.get(remote, have) {
            Ok(response) => append(client, remote, response, (partial, &mut file), have, report),
            Err(Failure::Unreachable(error)) => Err(error),
            Err(Failure::Refused(error)) => return Err(error),
        };
        let reached = size_of(partial).unwrap_or_default();
        fruitless = if reached > furthest.max(have) { 0 } else { fruitless + 1 };
        furthest = furthest.max(reached);
        if fruitless == MAX_FRUITLESS_TRIES {
            return outcome
                .and(Err(client.unexpected(format!("{} keeps ending early", remote.name))));
        }
        std::thread::sleep(Duration::from_millis(300) * fruitless);
    }
}

/// Takes the answer to one request, for the bytes after the `have` that are on disk.
fn append(
    client: &Client<'_>,
    remote: &RemoteFile,
    response: Response<Body>,
    (partial, file): (&Path, &mut File),
    mut have: u64,
    report: &dyn Fn(Progress<'_>),
) -> Result<()> {
    let resumes = header(&response, "content-range")
        .is_some_and(|it| it.starts_with(&format!("bytes {have}-")));
    match response.status().as_u16() {
        206 if resumes => {}
        200 => {
            write_at(partial, |path| fs::write(path, ""))?;
            have = 0;
        }
        _ => {
            return Err(client.unexpected(format!(
                "it answered {} for {}",
                response.status(),
                remote.name
            )));
        }
    }
    let mut body = response.into_body().into_reader().take(remote.size - have);
    let mut buffer = vec![0; 1 << 18];
    loop {
        report(Progress { file: &remote.name, done: have, total: remote.size });
        let broke = |error| {
            client.unexpected(format!("the transfer of {} broke off ({error})", remote.name))
        };
        let count = body.read(&mut buffer).map_err(broke)?;
        if count == 0 {
            return Ok(());
        }
        write_at(partial, |_| file.write_all(&buffer[..count]))?;
        have += count as u64;
    }
}
