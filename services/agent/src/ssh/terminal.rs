//! Pseudo-terminals.

use std::{io, os::fd::OwnedFd};

use russh::Pty;
use rustix::{
    pty::{self, OpenptFlags},
    termios::{self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex as Code, Termios, Winsize},
};

#[derive(Clone, Copy)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

impl Size {
    /// A client with no terminal of its own says 0, and no player takes that.
    pub fn new(columns: u32, rows: u32) -> Self {
        let or = |given: u32, usual| u16::try_from(given).ok().filter(|given| *given > 0).unwrap_or(usual);
        Self { columns: or(columns, 80), rows: or(rows, 24) }
    }

    pub fn apply(self, master: &OwnedFd) -> io::Result<()> {
        Ok(termios::tcsetwinsize(
            master,
            Winsize { ws_col: self.columns, ws_row: self.rows, ws_xpixel: 0, ws_ypixel: 0 },
        )?)
    }
}

/// As a client asks for it.
pub struct Terminal {
    /// For `TERM`.
    pub name: String,
    pub size: Size,
    modes: Vec<(Pty, u32)>,
}

fn set(termios: &mut Termios, mode: Pty, value: u32) {
    // RFC 4254 says 255 for a key that is off, and Linux 0.
    let mut key = |code| termios.special_codes[code] = u8::try_from(value).ok().filter(|key| *key != 255).unwrap_or(0);
    let is_on = value != 0;
    match mode {
        Pty::VINTR => key(Code::VINTR),
        Pty::VQUIT => key(Code::VQUIT),
        Pty::VERASE => key(Code::VERASE),
        Pty::VKILL => key(Code::VKILL),
        Pty::VEOF => key(Code::VEOF),
        Pty::VSTART => key(Code::VSTART),
        Pty::VSTOP => key(Code::VSTOP),
        Pty::VSUSP => key(Code::VSUSP),
        Pty::VWERASE => key(Code::VWERASE),
        Pty::ICRNL => termios.input_modes.set(InputModes::ICRNL, is_on),
        Pty::IXON => termios.input_modes.set(InputModes::IXON, is_on),
        Pty::IUTF8 => termios.input_modes.set(InputModes::IUTF8, is_on),
        Pty::ISIG => termios.local_modes.set(LocalModes::ISIG, is_on),
        Pty::ICANON => termios.local_modes.set(LocalModes::ICANON, is_on),
        Pty::ECHO => termios.local_modes.set(LocalModes::ECHO, is_on),
        Pty::OPOST => termios.output_modes.set(OutputModes::OPOST, is_on),
        Pty::ONLCR => termios.output_modes.set(OutputModes::ONLCR, is_on),
        _ => {}
    }
}

impl Terminal {
    pub fn new(name: &str, size: Size, modes: &[(Pty, u32)]) -> Self {
        Self { name: name.chars().filter(char::is_ascii_graphic).take(64).collect(), size, modes: modes.into() }
    }

    /// Gives the master and the slave, and the slave's path.
    pub fn open(&self) -> io::Result<(OwnedFd, OwnedFd, String)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let path = pty::ptsname(&master, Vec::new())?;
        let slave = rustix::fs::open(&path, flags.into(), rustix::fs::Mode::empty())?;
        let mut termios = termios::tcgetattr(&slave)?;
        termios.input_modes.insert(InputModes::IUTF8);
        self.modes.iter().for_each(|(mode, value)| set(&mut termios, *mode, *value));
        termios::tcsetattr(&slave, OptionalActions::Now, &termios)?;
        self.size.apply(&master)?;
        Ok((master, slave, path.to_string_lossy().into()))
    }
}
