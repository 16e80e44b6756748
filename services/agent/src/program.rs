//! Telling what a file is without running it, which a server of another architecture could not.

use anyhow::{Context, bail, ensure};

/// The architecture of an agent program, as `uname -m` says it, and its version.
pub fn identify(file: &[u8]) -> anyhow::Result<(&'static str, String)> {
    ensure!(file.starts_with(b"\x7fELF") && file.len() > 64, "it is not a Linux program; give outrigger-agent itself");
    let number =
        |at: usize, bytes: usize| file[at..at + bytes].iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let arch = match number(18, 2) {
        62 => "x86_64",
        183 => "aarch64",
        _ => bail!("it is for neither x86_64 nor aarch64"),
    };
    // The table of sections comes last.
    let end = number(40, 8).saturating_add(number(58, 2) * number(60, 2));
    ensure!(end <= file.len() as u64, "it is cut short; copy it again");
    let start = outrigger_machine::version::opening();
    let version = memchr::memmem::find(file, start.as_bytes())
        .and_then(|at| str::from_utf8(file[at + start.len()..].split(|byte| *byte == b'<').next()?).ok());
    Ok((arch, version.context("it is not an agent, or is one of 0.1.0, which cannot install itself")?.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_says_what_it_is_and_other_files_are_refused() {
        let own = std::fs::read("/proc/self/exe").unwrap();
        assert_eq!(identify(&own).unwrap(), (std::env::consts::ARCH, env!("CARGO_PKG_VERSION").into()));
        assert_eq!(outrigger_machine::version(), env!("CARGO_PKG_VERSION"));
        let other = std::fs::read("/bin/sh").unwrap();
        for (file, why) in [(&own[..own.len() - 1], "cut short"), (&other, "not an agent"), (b"!<arch>", "not a Linux")]
        {
            assert!(identify(file).unwrap_err().to_string().contains(why));
        }
    }
}
