//! Holds the folders of core to their order.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each may import only from those before it.
const LAYERS: &str = "base storage ir compiler executor device tensor \
                      nn optim compile data formats fft linalg geometric \
                      check models onnx";

pub fn check(source: &Path) -> Result<()> {
    let layers: Vec<&str> = LAYERS.split_whitespace().collect();
    let exports = exports(&source.join("lib.rs"))?;
    let mut faults = Vec::new();
    for entry in walkdir::WalkDir::new(source).sort_by_file_name() {
        let file = entry?.into_path();
        let module = module_of(file.strip_prefix(source)?);
        if file.extension().is_none_or(|it| it != "rs") || module == ["lib"] {
            continue;
        }
        let rank = |name: &str| layers.iter().position(|it| *it == name);
        let own = rank(&module[0]).with_context(|| format!("{} is in no layer", file.display()))?;
        let mut names = Vec::new();
        names_from_root(tokens_of(&file)?, module.len(), &mut names);
        for name in names {
            let exporter = exports.iter().find(|it| it.0 == name).map(|it| &it.1);
            match rank(exporter.unwrap_or(&name)) {
                Some(theirs) if theirs <= own => {}
                _ => faults.push(format!("{} imports crate::{name}", file.display())),
            }
        }
    }
    ensure!(faults.is_empty(), "imports run against the layers:\n{}", faults.join("\n"));
    Ok(())
}

fn tokens_of(file: &Path) -> Result<Vec<TokenTree>> {
    let tokens = fs::read_to_string(file)?.parse::<TokenStream>();
    Ok(tokens.map_err(|error| anyhow!("{}: {error}", file.display()))?.into_iter().collect())
}

fn module_of(file: &Path) -> Vec<String> {
    let parts = file.with_extension("");
    parts.iter().map(|it| it.to_string_lossy().into()).filter(|it| it != "mod").collect()
}

/// Each name that the root exports, with the layer that it comes from.
fn exports(root: &Path) -> Result<Vec<(String, String)>> {
    fn add(
        tree: &syn::UseTree,
        layer: Option<&str>,
        all: &mut Vec<(String, String)>,
    ) -> Result<()> {
        match tree {
            syn::UseTree::Path(path) => {
                // Any layer may use what comes from another crate.
                let first = path.ident.to_string();
                let own = LAYERS.split_whitespace().find(|it| *it == first).unwrap_or("base");
                add(&path.tree, layer.or(Some(own)), all)?;
            }
            syn::UseTree::Group(group) => {
                group.items.iter().try_for_each(|it| add(it, layer, all))?
            }
            syn::UseTree::Name(name) => {
                all.push((name.ident.to_string(), layer.unwrap_or("base").into()));
            }
            _ => bail!("lib.rs must export each item by its own name"),
        }
        Ok(())
    }
    // `#[macro_export]` puts it there.
    let mut all = vec![("require".into(), "base".into())];
    for item in syn::parse_file(&fs::read_to_string(root)?)?.items {
        if let syn::Item::Use(import) = item {
            add(&import.tree, None, &mut all)?;
        }
    }
    Ok(all)
}

/// The first name of every path that reaches the crate's root, from a module so many levels below it.
/// It reads tokens, and so sees into macros too.
fn names_from_root(tokens: Vec<TokenTree>, depth: usize, names: &mut Vec<String>) {
    let is_word =
        |at: usize, word: &str| matches!(tokens.get(at), Some(TokenTree::Ident(it)) if it == word);
    let is_colon =
        |at: usize| matches!(tokens.get(at), Some(TokenTree::Punct(it)) if it.as_char() == ':');
    for (at, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is_word(at - 2, "mod");
            names_from_root(
                group.stream().into_iter().collect(),
                depth + usize::from(is_module),
                names,
            );
        }
        let climbs = (at..).step_by(3).take_while(|&it| is_word(it, "super")).count();
        let is_root = is_word(at, "crate") || is_word(at, "coracle");
        let rest = at + 3 * if is_root { 1 } else { climbs };
        if (is_root || climbs == depth) && is_colon(rest - 1) && is_colon(rest - 2) {
            match tokens.get(rest) {
                Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                    let items: Vec<_> = group.stream().into_iter().collect();
                    let items =
                        items.split(|it| matches!(it, TokenTree::Punct(it) if it.as_char() == ','));
                    names.extend(items.filter_map(|it| Some(it.first()?.to_string())));
                }
                name => names.extend(name.map(ToString::to_string)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    const ROOT: &str = "mod base; mod ir; mod tensor;
        pub use base::Error;
        pub use {half::f16, tensor::{Tensor, eval}};";

    /// What the check says of a small core with one more file.
    fn verdict(file: &str, text: &str) -> String {
        let source = tempfile::tempdir().unwrap();
        let sound = [("lib.rs", ROOT), ("tensor/mod.rs", "use crate::{Error, ir::Node};")];
        for (file, text) in sound.into_iter().chain([(file, text)]) {
            let path = source.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        super::check(source.path()).err().map(|it| it.to_string()).unwrap_or_default()
    }

    #[test]
    fn imports_from_the_same_or_an_earlier_layer_pass() {
        for (file, text) in [
            ("ir/mod.rs", "use crate::{Error, base::size, f16, require}; use super::base;"),
            ("ir/plan.rs", "use super::tensor; pub(in crate::ir) struct Plan;"),
            ("ir/mod.rs", "mod tests { use super::tensor; }"),
            ("ir/mod.rs", "/// See [`crate::Tensor`].\npub(crate) struct Node;"),
        ] {
            assert_eq!(verdict(file, text), "", "{text}");
        }
    }

    #[test]
    fn an_import_from_a_later_layer_is_named_however_it_is_written() {
        for (file, text, name) in [
            ("ir/mod.rs", "use crate::tensor::Tensor;", "tensor"),
            ("ir/mod.rs", "use crate::{Error, Tensor};", "Tensor"),
            ("ir/mod.rs", "use crate::*;", "*"),
            ("ir/mod.rs", "use super::tensor;", "tensor"),
            ("ir/plan.rs", "use super::super::{base, eval};", "eval"),
            ("ir/mod.rs", "mod tests { use super::super::Tensor; }", "Tensor"),
            ("ir/mod.rs", "fn run() { assert!(coracle::eval(&[])); }", "eval"),
            ("base/mod.rs", "macro_rules! node { () => { $crate::ir::Node }; }", "ir"),
        ] {
            let verdict = verdict(file, text);
            assert!(verdict.ends_with(&format!(" imports crate::{name}")), "{text}: {verdict}");
            assert_eq!(verdict.lines().count(), 2, "{text}: {verdict}");
        }
    }

    #[test]
    fn a_folder_must_be_a_layer() {
        assert!(verdict("helpers/mod.rs", "").ends_with("is in no layer"));
    }
}
