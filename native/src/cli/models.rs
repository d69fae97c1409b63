//! `coracle models`

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{
    CacheFolder, Hub, QuantisedCopy,
    cli::output::{note, print_line},
};

pub fn run(to_remove: Option<&str>, json: bool) -> Result<()> {
    let hub = Hub::from_env();
    let copies = CacheFolder::from_env().map(|it| it.quantised_copies()).unwrap_or_default();
    let Some(model) = to_remove else { return list(&hub, &copies, json) };
    let bytes = remove(&hub, model, &copies)?;
    match json {
        true => print_line(json!({ "removed": model, "bytes": bytes })),
        false => print_line(format!("removed {model} from the cache: {}", HumanBytes(bytes))),
    }
}

fn is_from(copy: &QuantisedCopy, place: &Path) -> bool {
    copy.origin.as_ref().is_some_and(|it| it.starts_with(place))
}

fn list(hub: &Hub, copies: &[QuantisedCopy], json: bool) -> Result<()> {
    let models = hub.cached();
    let name_of = |copy: &QuantisedCopy| {
        let model =
            models.iter().find(|it| it.path.canonicalize().is_ok_and(|it| is_from(copy, &it)));
        model.map_or_else(
            || copy.origin.as_ref().unwrap_or(&copy.path).display().to_string(),
            |it| it.id.clone(),
        )
    };
    if json {
        let models = models.iter().map(|it| json!({ "model": it.id, "revisions": it.revisions, "bytes": it.bytes, "path": it.path.to_string_lossy() }));
        let copies = copies.iter().map(|it| json!({ "model": name_of(it), "format": it.format, "bytes": it.bytes, "path": it.path.to_string_lossy() }));
        return print_line(
            json!({ "models": models.collect::<Value>(), "quantised": copies.collect::<Value>() }),
        );
    }
    let revisions =
        |all: &[String]| all.iter().map(|it| format!("@{it:.10}")).collect::<Vec<_>>().join(" ");
    let mut rows: Vec<_> =
        models.iter().map(|it| (it.id.clone(), it.bytes, revisions(&it.revisions))).collect();
    rows.extend(
        copies.iter().map(|it| (name_of(it), it.bytes, format!("quantised to {}", it.format))),
    );
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    let width = rows.iter().map(|it| it.0.chars().count()).max().unwrap_or(0);
    for (name, bytes, remark) in &rows {
        print_line(format!("{name:width$}  {:>11}  {remark}", HumanBytes(*bytes).to_string()))?;
    }
    note(format!("the cache holds {} of models", HumanBytes(rows.iter().map(|it| it.1).sum())));
    Ok(())
}

/// Gives the bytes that are freed. A model outside the cache loses its quantised copies, and is not touched.
fn remove(hub: &Hub, model: &str, copies: &[QuantisedCopy]) -> Result<u64> {
    let own_path = Path::new(model).canonicalize().unwrap_or_else(|_| model.into());
    let is_named = |it: &&QuantisedCopy| {
        it.origin.as_ref() == Some(&own_path)
            || it.path.canonicalize().is_ok_and(|it| it == own_path)
    };
    let mut doomed: Vec<_> = copies.iter().filter(is_named).collect();
    let mut bytes = 0;
    if doomed.is_empty() {
        ensure!(
            !own_path.exists(),
            "{model} is your own, and has no copy in the cache; nothing was removed"
        );
        let has_origin = |it: &&QuantisedCopy| it.origin.as_ref().is_some_and(|it| it.exists());
        doomed = copies.iter().filter(has_origin).collect();
        bytes = hub.remove(model)?;
        doomed.retain(|it| !has_origin(it));
    }
    for copy in doomed {
        fs::remove_file(&copy.path)
            .with_context(|| format!("cannot remove {}", copy.path.display()))?;
        bytes += copy.bytes;
    }
    Ok(bytes)
}
