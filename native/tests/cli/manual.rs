//! The commands in the manual.

use coracle_tests::{
    harness::{Outcome, Suite},
    manual,
};

use crate::coracle;

pub fn register(suite: &mut Suite) {
    suite.add(&[], its_commands_are_understood);
    suite.add(&[], its_examples_and_scripts_exist);
}

/// As a shell would cut them.
fn words(line: &str) -> Vec<&str> {
    let parts = line.split('"').enumerate();
    parts
        .flat_map(|(at, it)| if at % 2 == 1 { vec![it] } else { it.split_whitespace().collect() })
        .collect()
}

/// Each gets as far as its model or its device, which is not there.
fn its_commands_are_understood() -> Outcome {
    let (folder, mut count) = (tempfile::tempdir()?, 0);
    let mut lines = manual::commands().into_iter();
    while let Some(line) = lines.next() {
        if let ["cat", ">", file, "<<'END'"] = words(&line)[..] {
            let text: Vec<_> = lines.by_ref().take_while(|it| it != "END").collect();
            std::fs::write(folder.path().join(file), text.join("\n"))?;
        }
        let line =
            line.replace("$resume", "--resume").replace("cargo run --release -- ", "coracle ");
        let Some(call) = words(&line).split(|it| *it == "coracle").nth(1).map(<[_]>::to_vec) else {
            continue;
        };
        // A synopsis has brackets.
        let mut call: Vec<_> = call.into_iter().take_while(|it| !it.starts_with('[')).collect();
        if call == ["check"] {
            call.extend(["--device", "gpu:99"]);
        }
        let mut run = coracle(&call);
        run.command.current_dir(folder.path());
        let (code, _, stderr) = run.output()?;
        assert_eq!(code, Some(1), "{line}: {stderr}");
        count += 1;
    }
    assert!(count > 10);
    Ok(())
}

fn its_examples_and_scripts_exist() -> Outcome {
    let examples = manual::text("examples/Cargo.toml");
    for line in manual::commands() {
        for pair in words(&line).windows(2) {
            match pair[0] {
                "--example" => {
                    assert!(examples.contains(&format!("name = \"{}\"", pair[1])), "{line}")
                }
                "python" => assert!(manual::root().join(pair[1]).is_file(), "{line}"),
                _ => {}
            }
        }
    }
    Ok(())
}
