//! Writing results and notes. Unlike `println!`, nothing here panics on a closed pipe.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Result;
use coracle::{Device, DeviceInfo, Stats, TierStats};
use serde_json::{Value, json};

pub fn print_line(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// Shows a model's text at once. A terminal would obey its control characters.
pub fn print_text(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { &without_controls(text) } else { text };
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// For every rank but the first: from now on only errors are shown.
pub fn keep_quiet() {
    IS_QUIET.store(true, Relaxed);
}

pub fn note(message: impl Display) {
    if !IS_QUIET.load(Relaxed) {
        complain(message);
    }
}

/// A line on stderr, in one write, since ranks share it. It may quote names from a model's files.
pub fn complain(message: impl Display) {
    let _ = io::stderr().write_all((without_controls(&message.to_string()) + "\n").as_bytes());
}

/// Says once that paging is on, with the cost of the first step that pages.
pub fn note_paging(before: &Stats, after: &Stats) {
    static SAID: Once = Once::new();
    after.paging_since(before).into_iter().for_each(|line| SAID.call_once(|| note(line)));
}

fn without_controls(text: &str) -> String {
    text.chars().filter(|&c| !c.is_control() || c == '\n' || c == '\t').collect()
}

pub fn device_json(info: &DeviceInfo) -> Value {
    json!({
        "id": info.id.to_string(),
        "name": info.name,
        "backend": info.backend,
        "kind": info.kind.to_string(),
        "driver": info.driver,
    })
}

/// Prints `result` with the keys that every command which computes has.
pub fn print_result(result: Value, device: &Device, uploaded_last_step: u64) -> Result<()> {
    print_json(result, device.info(), &device.stats(), uploaded_last_step)
}

pub fn print_json(
    mut result: Value,
    info: &DeviceInfo,
    stats: &Stats,
    uploaded_last_step: u64,
) -> Result<()> {
    result["device"] = device_json(info);
    result["memory"] = memory_json(stats);
    result["memory"]["uploaded_last_step"] = uploaded_last_step.into();
    print_line(result)
}

pub fn memory_json(stats: &Stats) -> Value {
    let tier = |it: TierStats| json!({ "budget": it.budget, "peak": it.peak, "written": it.written, "read": it.read });
    json!({
        "budget": stats.budget,
        "peak": stats.peak,
        "uploaded": stats.uploaded,
        "downloaded": stats.downloaded,
        "direct": stats.direct,
        "paged_in": stats.paged_in,
        "paged_out": stats.paged_out,
        "host": tier(stats.host),
        "spill": tier(stats.spill),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_escape_sequence() {
        assert_eq!(super::without_controls("a\x1b]0;title\x07\u{9b}2J\r\n\té"), "a]0;title2J\n\té");
    }
}
