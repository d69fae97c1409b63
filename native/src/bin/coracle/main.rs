//! The `coracle` command. Results go to stdout, and progress and logs to stderr.

mod arguments;
mod bench;
mod chat;
mod embed;
mod generate;
mod output;
mod reply;
mod setup;
mod synthetic;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use coracle::Device;
use coracle_native::Wait;
use serde_json::json;

use crate::{
    arguments::{Arguments, Command},
    output::{device_json, note, print_line},
};

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = setup::logging().and_then(|()| match &arguments.command {
        Command::Devices => devices(arguments.json),
        Command::Download { model } => download(model, arguments.json),
        Command::Generate(generate) => generate::run(generate, arguments.json),
        Command::Chat(chat) => chat::run(chat, arguments.json),
        Command::Embed(embed) => embed::run(embed, arguments.json),
        Command::Bench(bench) => bench::run(bench, arguments.json),
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // The reader has all that it wants, as with `| head`.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    match error.downcast_ref().map(coracle::Error::kind) {
        Some(coracle::ErrorKind::Budget { sufficient, .. }) => {
            note(format!("error: {error}: pass --gpu-memory {sufficient}"))
        }
        Some(coracle::ErrorKind::OutOfMemory(_)) => {
            note(format!("error: {error} (see --gpu-memory)"))
        }
        _ => note(format!("error: {error:#}")),
    }
    ExitCode::FAILURE
}

fn devices(json: bool) -> Result<()> {
    let devices = Device::list().wait();
    if json {
        return print_line(
            json!({ "devices": devices.iter().map(device_json).collect::<Vec<_>>() }),
        );
    }
    devices.iter().try_for_each(|device| match device.driver.as_str() {
        "" => print_line(device),
        driver => print_line(format!("{device} ({driver})")),
    })
}

fn download(model: &str, json: bool) -> Result<()> {
    let folder = setup::hub().download(model)?;
    let path = folder.path().display().to_string();
    if json { print_line(json!({ "model": model, "path": path })) } else { print_line(path) }
}
