//! What each release stored gives the results that it gave then.

use std::{fs, path::Path, process::Command};

use coracle_tests::harness::{Need, Outcome, Suite, reference};
use serde_json::Value;

use crate::{coracle, finetune::assert_within};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Reference], stored_samples_give_their_results);
}

fn stored_samples_give_their_results() -> Outcome {
    let mut commands = 0;
    for entry in fs::read_dir(reference("released"))? {
        let archive = entry?.path();
        if archive.to_string_lossy().ends_with(".tar.gz") {
            commands += check(&archive)?;
        }
    }
    assert!(commands > 0, "there is no sample");
    Ok(())
}

/// Each line of an archive's wanted.jsonl has a command, and a key and a value of its result.
fn check(archive: &Path) -> Outcome<usize> {
    let folder = tempfile::tempdir()?;
    assert!(
        Command::new("tar")
            .arg("xzf")
            .arg(archive)
            .arg("-C")
            .arg(folder.path())
            .status()?
            .success()
    );
    let wanted = fs::read_to_string(folder.path().join("wanted.jsonl"))?;
    for line in wanted.lines() {
        let case: Value = serde_json::from_str(line)?;
        let (command, key) = case["command"].as_str().zip(case["key"].as_str()).ok_or(line)?;
        eprintln!("{}: {command}", archive.display());
        let mut run = coracle(&command.split_whitespace().collect::<Vec<_>>());
        run.command.current_dir(folder.path());
        let result: Value = serde_json::from_str(&run.succeeds()?.0)?;
        let numbers = |it: &Value| serde_json::from_value::<Vec<f64>>(it.clone());
        match numbers(&case["value"]) {
            // Sums may be taken in another order than they were.
            Ok(want) => assert_within(1e-4, &numbers(&result[key])?, &want),
            Err(_) => assert_eq!(result[key], case["value"]),
        }
    }
    Ok(wanted.lines().count())
}
