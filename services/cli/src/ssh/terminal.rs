//! The person's own terminal.

use std::io;

use russh::Pty;
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex as Code, Termios};

/// Columns and rows, or zeros with no terminal.
pub fn size() -> (u32, u32) {
    let size = termios::tcgetwinsize(io::stdin()).or_else(|_| termios::tcgetwinsize(io::stdout()));
    size.map_or((0, 0), |size| (size.ws_col.into(), size.ws_row.into()))
}

/// Until it is dropped, every key goes to the machine as it is.
pub struct Raw(Termios);

impl Raw {
    pub fn begin() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }

    /// Those that differ between terminals.
    pub fn modes(&self) -> Vec<(Pty, u32)> {
        let keys = [
            (Pty::VINTR, Code::VINTR),
            (Pty::VERASE, Code::VERASE),
            (Pty::VKILL, Code::VKILL),
            (Pty::VSUSP, Code::VSUSP),
        ];
        let keys = keys.map(|(mode, code)| (mode, self.0.special_codes[code].into()));
        keys.into_iter().chain([(Pty::IXON, self.0.input_modes.contains(InputModes::IXON).into())]).collect()
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// As in ssh, `~.` at the start of a line leaves, and `~~` there is one `~`.
#[derive(Clone, Copy, Default)]
pub enum Escape {
    #[default]
    LineStart,
    Tilde,
    Within,
}

impl Escape {
    /// The keys to pass on, or nothing if the person leaves.
    pub fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut keys = Vec::new();
        for key in typed {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => return None,
                (Self::Tilde, other) if *other != b'~' => keys.push(b'~'),
                _ => {}
            }
            keys.push(*key);
            *self = if b"\r\n".contains(key) { Self::LineStart } else { Self::Within };
        }
        Some(keys)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_leave() {
        for (typed, sent) in [("cd ~.\r", Some("cd ~.\r")), ("~/x", Some("~/x")), ("~~.", Some("~.")), ("a\r~.", None)]
        {
            let mut escape = super::Escape::default();
            let keys: Option<Vec<_>> = typed.as_bytes().chunks(1).map(|key| escape.filter(key)).collect();
            assert_eq!(keys.map(|keys| keys.concat()).as_deref(), sent.map(str::as_bytes), "{typed}");
        }
    }
}
