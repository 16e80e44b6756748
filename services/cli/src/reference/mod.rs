//! `reference`, which writes the pages of `docs/reference`; and `completions`.

mod commands;
mod fields;

use clap::{Args, CommandFactory, ValueEnum};

use crate::{Cli, output::print};

/// Prints a page of the reference, from the same definitions that the program runs on.
#[derive(Args)]
pub struct Reference {
    page: Page,
}

#[derive(Clone, Copy, ValueEnum)]
enum Page {
    Cli,
    Config,
    Kinds,
    Openapi,
    Schema,
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| {
        let cells = cells.iter().map(|cell| cell.replace('|', "\\|").replace('\n', " "));
        format!("| {} |\n", cells.collect::<Vec<_>>().join(" | "))
    };
    let head = format!("\n| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    [head].into_iter().chain(rows.into_iter().map(line)).collect()
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}

impl Reference {
    pub fn execute(self) -> anyhow::Result<()> {
        let (title, body) = match self.page {
            Page::Cli => ("Commands", commands::page(&Cli::command())),
            Page::Config => ("The services' settings", fields::settings()?),
            Page::Kinds => ("Kinds", fields::kinds()),
            Page::Openapi => return Ok(print(format!("{:#}\n", outrigger_control::openapi()))?),
            Page::Schema => return Ok(print(format!("{:#}\n", outrigger_manifest::schema()))?),
        };
        Ok(print(format!("<!-- Written by scripts/docs, from the code. -->\n\n# {title}\n{body}"))?)
    }
}

/// Prints a script that has a shell complete commands and flags.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  source <(outrigger completions bash)\n  outrigger completions fish > ~/.config/fish/completions/outrigger.fish"
)]
pub struct Completions {
    /// Your shell.
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn execute(self) -> anyhow::Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "outrigger", &mut script);
        Ok(print(script)?)
    }
}
