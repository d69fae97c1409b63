//! `cargo xtask docs`: builds the manual as a site, with the references for Rust, JS and Python.

use std::{collections::BTreeSet, env, fs, path::Path};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::{
    python,
    shell::{cargo, command, root, run},
    tools::{self, NPM, WASM},
    web::{self, Build},
};

const PAGES: &str = "docs";
const SITE: &str = "target/manual";

/// The default features of `coracle-native` bring in the rest of the public API.
const NATIVE_CRATES: &str = "-p coracle -p coracle-native -p coracle-dense -p coracle-derive \
    -p coracle-shaders --features coracle/ndarray,coracle-native/mpi";

/// The references are read from builds of the npm package and of the wheel. With `is_optimised`
/// those are the builds that `cargo xtask test --full` has already made, and otherwise quick ones.
pub fn build(is_optimised: bool) -> Result<()> {
    env::set_current_dir(root())?;
    tools::rust()?;
    check_summary()?;
    // mdBook empties the site's folder, so it comes first.
    run(&mut command(tools::mdbook()?, &format!("build {PAGES}")))?;
    let references = root().join(SITE).join("api");
    write_rust_reference(&references)?;
    write_js_reference(&references.join("js"), is_optimised)?;
    write_python_reference(&references.join("python"), is_optimised)?;
    check_links()?;
    println!("The manual starts at {SITE}/index.html.");
    Ok(())
}

/// The file names of the Markdown pages, without their extension.
fn pages() -> Result<Vec<String>> {
    let files = fs::read_dir(PAGES)?.flatten().map(|it| it.file_name());
    let names = files.filter_map(|it| Some(it.to_str()?.strip_suffix(".md")?.to_owned()));
    Ok(names.filter(|it| it != "SUMMARY").collect())
}

/// mdBook silently leaves out a page that the summary does not list.
fn check_summary() -> Result<()> {
    let summary = fs::read_to_string(Path::new(PAGES).join("SUMMARY.md"))?;
    let mut missing = pages()?;
    missing.retain(|page| !summary.contains(&format!("]({page}.md)")));
    ensure!(missing.is_empty(), "{PAGES}/SUMMARY.md lacks the pages {missing:?}");
    Ok(())
}

fn write_rust_reference(references: &Path) -> Result<()> {
    rustdoc(NATIVE_CRATES, "target/doc", &references.join("rust"))?;
    // This crate is empty on every other target.
    let browser = format!("-p coracle-wasm --target {WASM}");
    rustdoc(&browser, &format!("target/{WASM}/doc"), &references.join("rust-wasm"))
}

/// `written` is the folder into which cargo puts the pages of this selection.
fn rustdoc(selection: &str, written: &str, out: &Path) -> Result<()> {
    // An earlier run may have left the pages of crates that are not published.
    let _ = fs::remove_dir_all(written);
    run(&mut cargo(&format!("doc --locked --no-deps --target-dir target {selection}")))?;
    for entry in WalkDir::new(written) {
        let entry = entry?;
        let copy = out.join(entry.path().strip_prefix(written)?);
        match entry.file_type().is_dir() {
            true => fs::create_dir_all(copy)?,
            false => fs::copy(entry.path(), copy).map(drop)?,
        }
    }
    Ok(())
}

fn write_js_reference(out: &Path, is_optimised: bool) -> Result<()> {
    const TYPEDOC: &str = "wasm/reference";
    web::build(if is_optimised { Build::Small } else { Build::Quick })?;
    tools::node_modules(TYPEDOC)?;
    run(command(NPM, "exec --no -- typedoc --out").arg(out).current_dir(TYPEDOC))
}

fn write_python_reference(out: &Path, is_optimised: bool) -> Result<()> {
    let python = tools::pytorch()?;
    let package = python::build(&python, if is_optimised { "release" } else { "dev" })?;
    let path = env::join_paths([package, tools::pdoc(&python)?])?;
    run(command(&python, "python/reference/write.py").arg(out).env("PYTHONPATH", path))
}

/// The pages link to each reference, so this also finds a reference that was not written.
fn check_links() -> Result<()> {
    let mut broken = BTreeSet::new();
    for page in pages()? {
        let file = format!("{page}.html");
        let html = fs::read_to_string(Path::new(SITE).join(&file))?;
        let links = links_in(&html).with_context(|| format!("{file} has no <main>"))?;
        let dead = links.into_iter().filter(|link| !leads_somewhere(&file, link));
        broken.extend(dead.map(|link| format!("{page}.md: {link}")));
    }
    ensure!(broken.is_empty(), "these links lead nowhere in {SITE}: {broken:#?}");
    Ok(())
}

/// The links of a page's own text that stay within the site.
fn links_in(html: &str) -> Option<Vec<&str>> {
    let text = html.split_once("<main>")?.1.split_once("</main>")?.0;
    let links = text.split("href=\"").skip(1).filter_map(|it| it.split('"').next());
    Some(links.filter(|it| !it.contains("://")).collect())
}

fn leads_somewhere(page: &str, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = Path::new(SITE).join(if file.is_empty() { page } else { file });
    let has_heading = |html: String| html.contains(&format!("id=\"{heading}\""));
    target.is_file() && (heading.is_empty() || fs::read_to_string(target).is_ok_and(has_heading))
}

#[cfg(test)]
mod tests {
    use super::links_in;

    #[test]
    fn only_the_local_links_of_the_text_are_checked() {
        let html = r##"<a href="menu.html"></a><main><a href="#top"></a>
            <a href="https://example.com/"></a><a href="ops.html#shapes"></a></main>"##;
        assert_eq!(links_in(html), Some(vec!["#top", "ops.html#shapes"]));
        assert_eq!(links_in("<body></body>"), None);
    }
}
