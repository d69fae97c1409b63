//! Reads the README and the pages in `docs/`.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The repository's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests lie in the repository")
}

/// The text of a file of the repository, with plain line ends.
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).expect("it can be read").replace('\r', "")
}

/// The path and the text of each.
pub fn pages() -> Vec<(PathBuf, String)> {
    let all = fs::read_dir(root().join("docs")).expect("it is there").flatten().map(|it| it.path());
    let paths = all.filter(|it| it.extension().is_some_and(|it| it == "md"));
    paths.chain([root().join("README.md")]).map(|it| (it.clone(), text(it))).collect()
}

/// The language and the code of each fenced block.
pub fn blocks() -> Vec<(String, String)> {
    let pages = pages();
    let fenced = pages.iter().flat_map(|(_, text)| text.split("```").skip(1).step_by(2));
    fenced
        .filter_map(|it| it.split_once('\n'))
        .map(|(kind, code)| (kind.into(), code.into()))
        .collect()
}

/// The lines of the indented blocks, and those of shell scripts.
pub fn commands() -> Vec<String> {
    let mut all = Vec::new();
    for (_, text) in pages() {
        for (at, part) in text.replace("\\\n", "").split("```").enumerate() {
            let lines = part.lines().filter_map(|it| match at % 2 {
                0 => it.strip_prefix("    "),
                _ => part.starts_with("bash").then_some(it),
            });
            all.extend(lines.map(String::from));
        }
    }
    all
}
