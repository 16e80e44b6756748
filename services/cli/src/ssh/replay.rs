//! `replay`.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anstyle_parse::{Params, Parser, Perform};
use anyhow::{Context, ensure};
use clap::Args;
use futures::TryStreamExt;
use outrigger_client::{
    Kind, LogEvent,
    kinds::{RunStatus, Stdout},
};
use outrigger_model::ssh;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::Instant,
};

use crate::{
    Exit, Scope,
    commands::name_of,
    output::{note, print},
};

/// A longer pause is cut to this many seconds.
const LONGEST_PAUSE: f64 = 2.0;
/// An agent writes less than 100 KiB in one.
const MAX_LINE_BYTES: usize = 1024 * 1024;
/// Plain colours, a cursor, wrapping, and the whole screen to scroll in, with the cursor kept where it is.
const RESET: &str = "\x1b[m\x1b[?25h\x1b[?7h\x1b(B\x0f\x1b7\x1b[r\x1b8";

/// Plays what a terminal over ssh has shown, with pauses cut to 2 seconds. Into a pipe or a file it writes the text at once.
/// It takes an owner, or a role that may get recordings. `outrigger logs RUN` exports it, for asciinema.
#[derive(Args)]
#[command(
    after_help = "Example:\n  outrigger get runs -l outrigger.dev/ssh=terminal\n  outrigger replay ssh-7f3k --speed 4"
)]
pub struct Replay {
    /// The session's run.
    #[arg(value_parser = name_of(Kind::Run))]
    run: String,
    /// How many times as fast.
    #[arg(long, default_value = "1", value_parser = speed)]
    speed: f64,
    /// Goes on with a session that has not ended.
    #[arg(short, long)]
    follow: bool,
    /// Accepts a recording whose end may be missing. Without it, that one is played, and the exit code is 1.
    #[arg(long)]
    lossy: bool,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|speed| (0.1..=1000.0).contains(speed)).ok_or("give a number from 0.1 to 1000")
}

/// Gives the lines that `data` ends, and keeps what follows them in `unread`.
fn whole_lines(unread: &mut Vec<u8>, data: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (ended, rest) = data.split_at(data.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
    let mut lines = if ended.is_empty() { Vec::new() } else { std::mem::take(unread) };
    lines.extend_from_slice(ended);
    unread.extend_from_slice(rest);
    ensure!(unread.len() <= MAX_LINE_BYTES, "a line of it is longer than the limit of 1 MiB");
    Ok(lines)
}

/// Keeps what draws. The rest of what a session wrote could set the viewer's clipboard, or have their terminal type an answer.
#[derive(Default)]
struct Drawing {
    is_terminal: bool,
    is_on_second_screen: bool,
    kept: String,
}

impl Perform for Drawing {
    fn print(&mut self, letter: char) {
        self.kept.extend(Some(letter).filter(|letter| !letter.is_control()));
    }

    fn execute(&mut self, byte: u8) {
        let kept: &[u8] = if self.is_terminal { b"\n\r\t\x08\x0e\x0f" } else { b"\n\t" };
        self.kept.extend(kept.contains(&byte).then_some(char::from(byte)));
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], is_cut: bool, action: u8) {
        let joined = |parts: &[u16]| parts.iter().map(u16::to_string).collect::<Vec<_>>().join(":");
        let numbers: Vec<_> = parameters.iter().map(joined).collect();
        match (intermediates, action) {
            _ if is_cut => {}
            // A program that fills the screen moves to each line.
            ([], b'H') if !self.is_terminal && !self.kept.ends_with('\n') => self.kept.push('\n'),
            _ if !self.is_terminal => {}
            ([], _) if b"@ABCDEFGHJKLMPSTXZ`bdfmrsu".contains(&action) => {
                self.kept += &format!("\x1b[{}{}", numbers.join(";"), char::from(action));
            }
            (b"?", b'h' | b'l') => {
                for mode in numbers.iter().filter(|mode| ["7", "25", "1049"].contains(&mode.as_str())) {
                    self.is_on_second_screen = if mode == "1049" { action == b'h' } else { self.is_on_second_screen };
                    self.kept += &format!("\x1b[?{mode}{}", char::from(action));
                }
            }
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, byte: u8) {
        if self.is_terminal
            && matches!((intermediates, byte), ([], b'7' | b'8' | b'D' | b'E' | b'M') | (b"(" | b")", b'0' | b'B'))
        {
            self.kept.extend([0x1b].iter().chain(intermediates).chain([&byte]).map(|byte| char::from(*byte)));
        }
    }
}

impl Replay {
    async fn play(&self, scope: &Scope, drawing: &mut Drawing) -> anyhow::Result<RunStatus> {
        let mut events = scope.client_for(Kind::Run, &self.run).await?.logs(&self.run, self.follow);
        let (mut parser, mut unread, mut has_header) = (Parser::<anstyle_parse::Utf8Parser>::new(), Vec::new(), false);
        let (mut last, mut due) = (0.0, Instant::now());
        let is_none = || format!("run {} is not an ssh session with a terminal, so it has no recording", self.run);
        loop {
            let lines = match events.try_next().await?.context("the recording broke off")? {
                LogEvent::Stdout(data) => whole_lines(&mut unread, &data)
                    .with_context(|| if has_header { "the recording is damaged".into() } else { is_none() })?,
                LogEvent::Ended(run) => {
                    ensure!(run.spec["handler"] == ssh::HANDLER && run.spec["input"]["kind"] == "terminal", is_none());
                    return Ok(run.status_as()?);
                }
                _ => continue,
            };
            for line in lines.split_inclusive(|byte| *byte == b'\n') {
                if !std::mem::replace(&mut has_header, true) {
                    ensure!(line.starts_with(b"{\"version\":2"), is_none());
                    continue;
                }
                let (time, code, text): (f64, String, String) =
                    serde_json::from_slice(line).context("the recording is damaged")?;
                if drawing.is_terminal {
                    due += Duration::from_secs_f64(
                        (time - std::mem::replace(&mut last, time)).clamp(0.0, LONGEST_PAUSE) / self.speed,
                    );
                    tokio::time::sleep_until(due).await;
                }
                text.bytes().filter(|_| code == "o").for_each(|byte| parser.advance(drawing, byte));
                print(std::mem::take(&mut drawing.kept))?;
            }
        }
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let mut drawing = Drawing { is_terminal: io::stdout().is_terminal(), ..Drawing::default() };
        let mut interrupts = signal(SignalKind::interrupt())?;
        let played = tokio::select! {
            played = self.play(scope, &mut drawing) => played,
            _ = interrupts.recv() => Err(Exit(130).into()),
        };
        if drawing.is_terminal {
            print([if drawing.is_on_second_screen { "\x1b[?1049l" } else { "" }, RESET].concat())?;
        }
        let RunStatus { phase, stdout, reason, .. } = played?;
        match stdout {
            Some(Stdout::Removed) => anyhow::bail!("run {} has no recording any more: {reason}", self.run),
            Some(Stdout::Whole) => {}
            _ if !phase.is_final() => {
                note(format_args!("\nThe session goes on; `outrigger replay -f {}` follows it.", self.run))
            }
            _ if self.lossy => {}
            _ => anyhow::bail!("the end of the recording may be missing: {reason}; --lossy accepts that"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_may_come_in_pieces_but_not_without_end() {
        let mut unread = Vec::new();
        for (data, lines) in [("a", ""), ("b\nc\nd", "ab\nc\n"), ("\n", "d\n")] {
            assert_eq!(whole_lines(&mut unread, data.as_bytes()).unwrap(), lines.as_bytes());
        }
        assert!(whole_lines(&mut unread, &vec![b'x'; MAX_LINE_BYTES]).unwrap().is_empty());
        assert!(whole_lines(&mut unread, b"x").unwrap_err().to_string().contains("limit of 1 MiB"));
    }

    #[test]
    fn a_recording_can_draw_on_a_terminal_and_do_nothing_else_to_it() {
        let recorded = "\x1b[1;31mé\x1b[2;3H\x1b]52;c;aGk=\x07\x1b[6n\x1b[c\x1bP$qm\x1b\\\x1b[21t\x05\x1bZ\x1b[?1000;1049h\x1b[>4;2mb\r\n";
        for (is_terminal, expected) in [(true, "\x1b[1;31mé\x1b[2;3H\x1b[?1049hb\r\n"), (false, "é\nb\n")] {
            let (mut parser, mut drawing) =
                (Parser::<anstyle_parse::Utf8Parser>::new(), Drawing { is_terminal, ..Drawing::default() });
            recorded.bytes().for_each(|byte| parser.advance(&mut drawing, byte));
            assert_eq!(drawing.kept, expected);
        }
    }
}
