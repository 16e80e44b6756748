//! Running another program. What it says goes to the run's log, since stdout is for the reply.

use std::{
    io::{self, Read, Write},
    process::{Command, Stdio},
};

use anyhow::{Context, bail};

/// How much of the end of its stderr an error has.
const LAST_WORDS: usize = 1500;

fn finish(command: &mut Command, what: &str) -> anyhow::Result<Vec<u8>> {
    let program = command.get_program().to_string_lossy().into_owned();
    let mut child = command
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {program} on this machine"))?;
    let mut stderr = child.stderr.take().context("it has no stderr")?;
    let listener = std::thread::spawn(move || {
        let (mut said, mut buffer) = (Vec::new(), [0; 8192]);
        while let Ok(bytes @ 1..) = stderr.read(&mut buffer) {
            let _ = io::stderr().write_all(&buffer[..bytes]);
            said.extend_from_slice(&buffer[..bytes]);
            said.drain(..said.len().saturating_sub(LAST_WORDS));
        }
        said
    });
    let output = child.wait_with_output()?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    // Something that it left running may hold its stderr open.
    let _ = (0..100)
        .find(|_| listener.is_finished() || (std::thread::sleep(std::time::Duration::from_millis(10)), false).1);
    let said = if listener.is_finished() { listener.join().unwrap_or_default() } else { Vec::new() };
    match String::from_utf8_lossy(&said).trim() {
        "" => bail!("{what} failed with {}", output.status),
        said => bail!("{what} failed: {said}"),
    }
}

pub fn run(command: &mut Command, what: &str) -> anyhow::Result<()> {
    finish(command.stdout(io::stderr()), what).map(drop)
}

/// Gives its stdout, which is not logged.
pub fn read(command: &mut Command, what: &str) -> anyhow::Result<String> {
    Ok(String::from_utf8(finish(command.stdout(Stdio::piped()), what)?)?)
}
