//! Colour and progress. A pipe gets neither, and `NO_COLOR` turns colour off.

use std::time::Duration;

use anstream::{AutoStream, ColorChoice, stream::RawStream};
use clap::builder::styling::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BUSY: Style = AnsiColor::Cyan.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

pub fn has_colour(stream: &impl RawStream) -> bool {
    AutoStream::choice(stream) != ColorChoice::Never
}

pub fn paint(style: Style, text: &str) -> String {
    format!("{style}{text}{style:#}")
}

/// For a word that names a state.
pub fn of_state(word: &str) -> Style {
    match word {
        "Succeeded" | "Online" | "Ready" | "Applied" | "ready" | "ok" | "delivered" => GOOD,
        "Running" | "Syncing" | "Reconverging" => BUSY,
        "Queued" | "Pending" | "Planned" | "Drifted" | "Degraded" | "unavailable" => WARNING,
        "Failed" | "TimedOut" | "Lost" | "Offline" | "Revoked" | "stopped" | "refused" => BAD,
        _ => Style::new(),
    }
}

/// Shows on stderr that work goes on, until it is dropped.
pub fn spinner(what: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})").expect("a sound template");
    let spinner = ProgressBar::new_spinner().with_style(style).with_message(what).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}
