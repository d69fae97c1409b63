//! The programs that write the manual's site.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::installers::{conda, environment};
use crate::shell::{command, on_path, run};

pub fn mdbook() -> Result<PathBuf> {
    let from_conda = conda("mdbook", "mdbook")?.map(|it| it.join("bin/mdbook"));
    let found = from_conda.or_else(|| on_path("mdbook"));
    found.context("install micromamba, or run `cargo install mdbook`")
}

/// A folder for `PYTHONPATH`. pdoc imports what it documents, so it must run in that package's interpreter.
pub fn pdoc(python: &Path) -> Result<PathBuf> {
    const PACKAGE: &str = "pdoc==16.*";
    let install = format!("-m pip install -q --root-user-action ignore {PACKAGE} --target");
    environment("pdoc", PACKAGE, |folder| run(command(python, &install).arg(folder)))
}
