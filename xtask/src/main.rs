//! `cargo xtask`: sets up a machine, and runs the checks.

mod bench;
mod cluster;
mod cross;
mod dist;
mod docs;
mod examples;
mod failed;
mod layers;
mod lint;
mod methods;
mod packages;
mod python;
mod shell;
mod skipped;
mod test;
mod tools;
mod validation;
mod web;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use crate::web::Build;

const USAGE: &str = "usage: cargo xtask test [--full] [--only STAGE,...]
       cargo xtask lint
       cargo xtask dist
       cargo xtask docs
       cargo xtask conformance FILE [--device D] [--only TEXT]
       cargo xtask bench [--rounds N] [--only TEXT]
       cargo xtask amd-stats
       cargo xtask web [--quick | --serve [PORT] | --bench [--rounds N] [--only TEXT]]";

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["test"] => test::run_all(false, None),
        ["test", "--full"] => test::run_all(true, None),
        ["test", "--only", stages] => test::run_all(false, Some(stages)),
        ["test", "--full", "--only", stages] => test::run_all(true, Some(stages)),
        ["lint"] => lint::run_alone(),
        ["dist"] => dist::release(),
        ["docs"] => docs::build(false),
        ["conformance", ..] => shell::run_quietly(test::conformance().args(&arguments[1..])),
        ["bench", ..] => bench::run_all(&arguments[1..]),
        ["amd-stats"] => shell::run_quietly(&mut test::amd_stats()?),
        ["web"] => web::build(Build::Small).and_then(|()| web::print_sizes().map(drop)),
        ["web", "--quick"] => web::build(Build::Quick),
        ["web", "--serve"] => web::build(Build::Small).and_then(|()| web::serve(8000)),
        ["web", "--serve", port] => {
            let port = port.parse().context("the port is a number below 65536")?;
            web::build(Build::Small).and_then(|()| web::serve(port))
        }
        ["web", "--bench", ..] => {
            web::build(Build::Small).and_then(|()| web::benchmark(&arguments[2..]))
        }
        _ => bail!(USAGE),
    }
}
