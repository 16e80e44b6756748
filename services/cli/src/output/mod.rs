//! Printing: data on stdout, and everything else on stderr.

pub mod relay;
pub mod style;

use std::{
    fmt::Display,
    io::{self, Write},
};

use clap::{Args, ValueEnum};
use jiff::Timestamp;
pub use outrigger_model::columns::{self, age};
use serde::Serialize;

#[derive(Args)]
pub struct Output {
    /// How to print.
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "table", ignore_case = true)]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

impl Output {
    pub fn is_table(&self) -> bool {
        self.format == Format::Table
    }
    /// Prints `data`, or for a table whatever `text` gives.
    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let text = match self.format {
            Format::Table => text(),
            Format::Json => json(data)?,
            Format::Yaml => yaml(data)?,
        };
        Ok(print(text)?)
    }
}

/// JSON may hold DEL and the C1 controls as they are, and a terminal acts on those.
pub fn escaped(json: String) -> String {
    let is_raw_control = |letter: char| letter.is_control() && letter >= '\x7f';
    if !json.contains(is_raw_control) {
        return json;
    }
    json.chars().map(|c| if is_raw_control(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

pub fn json(data: &impl Serialize) -> anyhow::Result<String> {
    Ok(escaped(serde_json::to_string_pretty(data)?) + "\n")
}

pub fn yaml(data: &impl Serialize) -> anyhow::Result<String> {
    Ok(serde_saphyr::to_string(data)?)
}

/// Unlike `print!`, it gives an error on a closed pipe.
pub fn print(data: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(data.as_ref()).and_then(|()| stdout.flush())
}

/// A line on stderr. It may hold what a user or a machine wrote.
pub fn note(line: impl Display) {
    let lines: Vec<_> = line.to_string().lines().map(plain).collect();
    let mut text = lines.join("\n");
    for (word, style) in [("error:", style::BAD), ("warning:", style::WARNING)] {
        if text.starts_with(word) && style::has_colour(&io::stderr()) {
            text.replace_range(..word.len(), &style::paint(style.bold(), word));
        }
    }
    let _ = writeln!(io::stderr(), "{text}");
}

/// Shows control characters, so that they cannot act on a terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Rows as aligned columns.
pub fn table<R: AsRef<[String]>>(rows: impl IntoIterator<Item = R>) -> String {
    align(rows.into_iter().map(|row| row.as_ref().iter().map(|cell| plain(cell)).collect()))
}

fn align(rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut writer = tabwriter::TabWriter::new(Vec::new()).padding(3).ansi(true);
    for row in rows {
        let _ = writeln!(writer, "{}", row.join("\t"));
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default())
        .lines()
        .flat_map(|line| [line.trim_end(), "\n"])
        .collect()
}

/// The same, under a line of headings. With no row it is empty, and stderr says so.
pub fn listing<R: AsRef<[String]>>(what: &str, headings: &str, rows: impl IntoIterator<Item = R>) -> String {
    listing_under(what, &headings.split(' ').map(str::to_owned).collect::<Vec<_>>(), rows)
}

/// The same, for headings that may have spaces, or that a cluster wrote.
pub fn listing_under<R: AsRef<[String]>>(what: &str, headings: &[String], rows: impl IntoIterator<Item = R>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.as_ref().to_vec()).collect();
    if rows.is_empty() {
        note(format_args!("No {what} found."));
        return String::new();
    }
    let has_colour = style::has_colour(&io::stdout());
    let paint = |style, text: &str| if has_colour { style::paint(style, text) } else { text.to_owned() };
    let cell = |(heading, text): (&String, String)| match heading.as_str() {
        "PHASE" | "STATE" | "RESULT" | "WORKER" | "NODE" => paint(style::of_state(&text), &plain(&text)),
        _ => plain(&text),
    };
    let rows = rows.into_iter().map(|row| headings.iter().zip(row).map(cell).collect());
    align([headings.iter().map(|heading| paint(style::HEADING, &plain(heading))).collect()].into_iter().chain(rows))
}

pub fn timestamp(wire: Option<outrigger_proto::time::Timestamp>) -> Option<Timestamp> {
    outrigger_proto::time::from_wire(wire)?.try_into().ok()
}

/// A path as a word of a command that is to be pasted.
pub fn quoted_path(path: &std::path::Path) -> anyhow::Result<String> {
    Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned())
}

/// This program, for a config file. A link on the PATH lasts through upgrades, and the file that it leads to may not.
pub fn lasting_program() -> io::Result<std::path::PathBuf> {
    let (own, dirs) = (std::env::current_exe()?, std::env::var_os("PATH").unwrap_or_default());
    let link = std::env::split_paths(&dirs)
        .map(|dir| dir.join("outrigger"))
        .find(|path| path.is_absolute() && path.canonicalize().is_ok_and(|real| real == own));
    Ok(link.unwrap_or(own))
}

/// This program as the first word of such a command.
pub fn own_command() -> anyhow::Result<String> {
    let own = std::env::current_exe()?;
    let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .find_map(|dir| dir.join("outrigger").canonicalize().ok());
    if on_path.as_ref() == Some(&own) { Ok("outrigger".into()) } else { quoted_path(&own) }
}
