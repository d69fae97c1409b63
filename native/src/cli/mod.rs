//! The `coracle` command. Results go to stdout, and progress and logs to stderr.

mod arguments;
mod bench;
mod chat;
mod check;
mod decoding;
mod devices;
mod embed;
mod export;
mod finetune;
mod generate;
mod info;
mod input;
mod messages;
mod models;
mod output;
mod overflow;
mod rates;
mod reply;
mod rerank;
mod run;
mod serve;
mod setup;
mod text;

use std::{ffi::OsString, io};

use crate::{Wait, distributed::World};
use anyhow::Result;
use clap::Parser;
use coracle::Device;
use serde_json::json;

pub use self::setup::{progress_bar, start_logging};

use crate::cli::{
    arguments::{Arguments, Command},
    devices::{on_device, on_devices},
    output::{complain, device_json, note, print_line},
};

/// Runs a command line, whose first word names the program, and returns its exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Arguments::parse_from(words);
    let outcome = start_logging().and_then(|()| run(&arguments.command, arguments.json));
    let Err(error) = outcome else { return 0 };
    // The reader has all that it wants, as with `| head`.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return 0;
    }
    if let Some(stopped) = error.downcast_ref::<finetune::Stopped>() {
        note(stopped);
        return stopped.status();
    }
    complain(format!("error: {error:#}"));
    1
}

fn run(command: &Command, json: bool) -> Result<()> {
    match command {
        Command::Devices => devices(json),
        Command::Download { model, file } => download(model, file, json),
        Command::Info(it) => {
            on_devices(&it.device, &World::alone(), |devices| info::run(it, devices, json))
        }
        Command::Generate(it) => on_devices(&it.generation.device, &World::alone(), |devices| {
            generate::run(it, devices, json)
        }),
        Command::Chat(it) => on_devices(&it.generation.device, &World::alone(), |devices| {
            chat::run(it, devices, json)
        }),
        Command::Serve(it) => on_devices(&it.generation.device, &World::alone(), |devices| {
            serve::run(it, devices, json)
        }),
        Command::Models { remove } => models::run(remove.as_deref(), json),
        Command::Export(it) => on_device(&it.device, |device| export::run(it, device, json)),
        Command::Embed(it) => on_device(&it.device, |device| embed::run(it, device, json)),
        Command::Rerank(it) => on_device(&it.device, |device| rerank::run(it, device, json)),
        Command::Finetune(it) => finetune::run(it, json),
        Command::Run(it) => on_device(&it.device, |device| run::run(it, device, json)),
        Command::Check(it) => check::run(it, json),
        Command::Bench(it) => on_device(&it.device, |device| bench::run(it, device, json)),
    }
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

fn download(model: &str, files: &[String], json: bool) -> Result<()> {
    let path = match files.iter().map(String::as_str).collect::<Vec<_>>() {
        files if files.is_empty() => setup::hub().download_any(model)?.display().to_string(),
        files => setup::hub().download_files(model, &files)?.path().display().to_string(),
    };
    if json { print_line(json!({ "model": model, "path": path })) } else { print_line(path) }
}
