//! Passing on what a job wrote. A pipe gets every byte; a terminal gets text and colour, and nothing else that acts on it.

use std::io::{self, IsTerminal, Write};

use anstyle_parse::{Params, Parser, Perform};

use super::print;

/// One of the CLI's own two streams.
pub struct Relay {
    write: fn(&[u8]) -> io::Result<()>,
    /// For a terminal. An escape may come in several pieces.
    parser: Option<Parser>,
}

impl Relay {
    pub fn stdout() -> Self {
        Self { write: |data| print(data), parser: io::stdout().is_terminal().then(Parser::default) }
    }

    pub fn stderr() -> Self {
        Self { write: |data| io::stderr().write_all(data), parser: io::stderr().is_terminal().then(Parser::default) }
    }

    pub fn pass(&mut self, data: &[u8]) -> io::Result<()> {
        let Some(parser) = &mut self.parser else { return (self.write)(data) };
        let mut kept = Kept::default();
        data.iter().for_each(|byte| parser.advance(&mut kept, *byte));
        (self.write)(kept.0.as_bytes())
    }
}

#[derive(Default)]
struct Kept(String);

impl Perform for Kept {
    fn print(&mut self, letter: char) {
        self.0.extend(Some(letter).filter(|letter| !letter.is_control()));
    }

    fn execute(&mut self, byte: u8) {
        self.0.extend(b"\n\r\t\x08".contains(&byte).then_some(char::from(byte)));
    }

    /// Colours, and the erasing of a line that progress bars need.
    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], is_cut: bool, action: u8) {
        if b"mK".contains(&action) && intermediates.is_empty() && !is_cut {
            let joined = |parts: &[u16]| parts.iter().map(u16::to_string).collect::<Vec<_>>().join(":");
            self.0 +=
                &format!("\x1b[{}{}", parameters.iter().map(joined).collect::<Vec<_>>().join(";"), char::from(action));
        }
    }
}
