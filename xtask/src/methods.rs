//! Keeps the methods of `Tensor`, those of the JS API and the manual's table of them the same.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};

use crate::web::has_row;

const MANUAL: &str = "docs/ops.md";

/// The names in the tables of a text.
fn listed(text: &str) -> BTreeSet<&str> {
    let rows = text.lines().filter(|it| it.starts_with('|'));
    rows.flat_map(|it| it.split('`').skip(1).step_by(2)).collect()
}

/// It reads the methods from `cargo doc`'s page, which sees through macros.
pub fn check() -> Result<()> {
    let page = fs::read_to_string("target/doc/coracle/struct.Tensor.html")?;
    let own = page.split("id=\"trait-implementations\"").next().context("the page is empty")?;
    let methods: BTreeSet<_> =
        own.split("id=\"method.").skip(1).filter_map(|it| it.split('"').next()).collect();

    let manual = fs::read_to_string(MANUAL)?;
    let all = listed(&manual);
    let (missing, stale) = (&methods - &all, &all - &methods);
    ensure!(
        missing.is_empty() && stale.is_empty(),
        "{MANUAL} lacks {missing:?}, and must lose {stale:?}"
    );

    let (in_both, _) = manual.split_once("## Where JS differs").context("a heading is gone")?;
    let unbound: Vec<_> = listed(in_both).into_iter().filter(|it| !has_row(it)).collect();
    ensure!(unbound.is_empty(), "JS lacks {unbound:?}; add rows to wasm/src/bindings/table.rs");
    Ok(())
}
