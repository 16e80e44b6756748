//! One shell, command or subsystem, from its request to its end.

use std::{
    future::pending, os::unix::process::ExitStatusExt, pin::pin, process::ExitStatus, sync::Arc, time::Duration,
};

use bytes::BytesMut;
use futures::future::OptionFuture;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use outrigger_proto::v1::{End, end::Outcome};
use parking_lot::Mutex;
use russh::{
    Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig,
    server::{Handle, Msg},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    sync::mpsc,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    cast::Cast,
    client::Login,
    process::{PIPE_BYTES, Process, Program, Wish},
    records::Record,
    terminal::Size,
};
use crate::supervisor::{ending, tree};

/// The number of the stream, as RFC 4254 has it.
const STDERR: u32 = 1;
/// What ssh itself exits with when it fails.
const FAILURE: u32 = 255;
/// From SIGHUP to SIGKILL, for a session that was stopped.
const GRACE: Duration = Duration::from_millis(500);
/// The edge cuts a client off as soon as its token or its machine is revoked, which the machine hears within this time.
const VERDICT: Duration = Duration::from_secs(2);
const TERMINAL_READ_BYTES: usize = 16 * 1024;
/// More than a terminal can hold. Once its shell has exited, what others go on writing to it does not keep it open.
const LAST_OUTPUT_BYTES: usize = 256 * 1024;

#[derive(Clone, Copy)]
pub enum Event {
    Resize(Size),
    Signal(Signal),
}

pub fn signal_of(signal: &Sig) -> Option<Signal> {
    Some(match signal {
        Sig::ABRT => Signal::SIGABRT,
        Sig::ALRM => Signal::SIGALRM,
        Sig::FPE => Signal::SIGFPE,
        Sig::HUP => Signal::SIGHUP,
        Sig::ILL => Signal::SIGILL,
        Sig::INT => Signal::SIGINT,
        Sig::KILL => Signal::SIGKILL,
        Sig::PIPE => Signal::SIGPIPE,
        Sig::QUIT => Signal::SIGQUIT,
        Sig::SEGV => Signal::SIGSEGV,
        Sig::TERM => Signal::SIGTERM,
        Sig::USR1 => Signal::SIGUSR1,
        Sig::Custom(name) => format!("SIG{name}").parse().ok()?,
    })
}

enum Ending {
    Exited(ExitStatus),
    ClientLeft,
    Stopped(String),
}

struct Session<'a> {
    login: &'a Login,
    record: &'a Record,
    writer: &'a ChannelWriteHalf<Msg>,
    cast: Option<Mutex<Cast>>,
}

/// A line of ours, among the session's own. A client that reads nothing must not hold up the end.
async fn say(writer: &ChannelWriteHalf<Msg>, has_terminal: bool, line: &str) {
    let line = format!("outrigger: {line}{}", if has_terminal { "\r\n" } else { "\n" });
    let _ = timeout(GRACE, writer.extended_data_bytes(STDERR, line)).await;
}

/// Closes stdin only when the client says that it has ended, so that no program takes a part of its input for the whole.
async fn feed(mut reader: ChannelReadHalf, stdin: &mut Option<pipe::Sender>, has_terminal: bool) {
    while let Some(message) = reader.wait().await {
        match (message, &mut *stdin) {
            (ChannelMsg::Data { data }, Some(open)) => match open.write_all(&data).await {
                Ok(()) => {}
                Err(_) => *stdin = None,
            },
            (ChannelMsg::Eof, _) if !has_terminal => *stdin = None,
            _ => {}
        }
    }
}

/// Gives nothing if the client has gone.
async fn pass_on(pipe: &mut pipe::Receiver, writer: &ChannelWriteHalf<Msg>, stream: Option<u32>) -> Option<()> {
    let mut buffer = BytesMut::with_capacity(4096);
    while let Ok(bytes @ 1..) = pipe.read_buf(&mut buffer).await {
        match stream {
            Some(stream) => writer.extended_data_bytes(stream, buffer.split()).await.ok()?,
            None => writer.data_bytes(buffer.split()).await.ok()?,
        }
        buffer.reserve((4 * bytes).clamp(4096, PIPE_BYTES));
    }
    Some(())
}

impl Session<'_> {
    /// Nothing is shown that has not been recorded.
    async fn show(&self, master: &mut pipe::Receiver, cast: &Mutex<Cast>, exited: &CancellationToken) -> Option<()> {
        let (mut buffer, mut left) = (vec![0; TERMINAL_READ_BYTES], LAST_OUTPUT_BYTES);
        loop {
            self.record.room().await;
            let read = tokio::select! {
                biased;
                // Unlike a poll, a read waits for what the kernel still has on its way.
                () = exited.cancelled() => rustix::io::read(&*master, &mut buffer[..left.min(TERMINAL_READ_BYTES)]).ok().inspect(|bytes| left -= bytes),
                read = master.read(&mut buffer) => read.ok(),
            };
            let Some(bytes @ 1..) = read else { return Some(()) };
            self.record.append(cast.lock().output(&buffer[..bytes]));
            self.writer.data_bytes(buffer[..bytes].to_vec()).await.ok()?;
        }
    }

    async fn attend(&self, process: Process, reader: ChannelReadHalf, mut events: mpsc::Receiver<Event>) -> Ending {
        let Process { mut child, stdin, mut stdout, mut stderr, master } = process;
        let (group, mut stdin) = (Pid::from_raw(child.id().expect("it has not been reaped") as i32), Some(stdin));
        let (exited, mut notices) = (CancellationToken::new(), self.login.server.notices.subscribe());
        let ending = {
            let output = async {
                match &self.cast {
                    Some(cast) => self.show(&mut stdout, cast, &exited).await,
                    None => {
                        let errors =
                            OptionFuture::from(stderr.as_mut().map(|pipe| pass_on(pipe, self.writer, Some(STDERR))));
                        tokio::join!(pass_on(&mut stdout, self.writer, None), errors).0
                    }
                }
                .ok_or(())?;
                let _ = self.writer.eof().await;
                Ok(())
            };
            let exit = async { child.wait().await.inspect(|_| exited.cancel()).map_err(drop) };
            let mut work = pin!(async { tokio::try_join!(output, exit) });
            let mut input = pin!(async {
                feed(reader, &mut stdin, self.cast.is_some()).await;
                pending::<()>().await
            });
            loop {
                tokio::select! {
                    ended = &mut work => break ended.map_or(Ending::ClientLeft, |((), status)| Ending::Exited(status)),
                    why = self.record.stopped() => break Ending::Stopped(why),
                    event = events.recv() => match (event, master.as_ref().zip(self.cast.as_ref())) {
                        (None, _) => break Ending::ClientLeft,
                        (Some(Event::Signal(signal)), _) if !exited.is_cancelled() => _ = killpg(group, signal),
                        (Some(Event::Resize(size)), Some((master, cast))) => {
                            let _ = size.apply(master);
                            self.record.append(cast.lock().resize(size));
                        }
                        _ => {}
                    },
                    Ok(()) = notices.changed(), if self.cast.is_some() => {
                        let notice = notices.borrow().clone();
                        say(self.writer, true, &notice).await;
                    }
                    () = &mut input => {}
                }
            }
        };
        if !matches!(ending, Ending::Exited(_)) {
            [Signal::SIGHUP, Signal::SIGCONT].into_iter().for_each(|signal| _ = killpg(group, signal));
            // A terminal hangs up when it is closed. Pipes stay open meanwhile, as a mere end of input would pass for a whole one.
            if master.is_some() {
                drop((stdin.take(), stdout, master));
            }
            let status = timeout(GRACE, child.wait()).await;
            let why = match (ending, status) {
                (Ending::Stopped(why), _) => why,
                // Many clients leave as soon as they have all that they want, a moment before the program has exited.
                (_, Ok(Ok(status))) if status.success() => return Ending::Exited(status),
                _ => match timeout(VERDICT, self.record.stopped()).await {
                    Ok(why) => why,
                    Err(_) => return Ending::ClientLeft,
                },
            };
            tree::kill_session(group.as_raw()).await;
            return Ending::Stopped(why);
        }
        ending
    }
}

async fn conclude(login: &Login, handle: &Handle, writer: &ChannelWriteHalf<Msg>, wish: &Wish, how: Ending) -> End {
    match how {
        Ending::ClientLeft => ending(Outcome::Cancelled, None, "its client left, or its connection broke"),
        Ending::Stopped(why) => {
            say(writer, wish.terminal.is_some(), &format!("the session was ended: {why}")).await;
            // With no status, a client takes it for a broken connection, and `cp` tries again.
            if !login.server.records.is_closed() {
                let _ = timeout(GRACE, writer.exit_status(FAILURE)).await;
            }
            ending(Outcome::Cancelled, None, why)
        }
        Ending::Exited(status) => match status.signal().map(Signal::try_from) {
            Some(Ok(signal)) => {
                let name = Sig::Custom(signal.as_str().trim_start_matches("SIG").into());
                let _ = handle
                    .exit_signal_request(writer.id(), name, status.core_dumped(), String::new(), String::new())
                    .await;
                ending(Outcome::Failed, Some(128 + signal as i32), format!("it was killed by {signal}"))
            }
            _ => {
                let code = status.code().unwrap_or(FAILURE as i32);
                let _ = writer.exit_status(code as u32).await;
                // A person's shell exits with the code of their last command, which says nothing of the session.
                let is_well = code == 0 || (wish.terminal.is_some() && matches!(wish.program, Program::Shell));
                let reason = if is_well { String::new() } else { format!("it exited with code {code}") };
                ending(if is_well { Outcome::Succeeded } else { Outcome::Failed }, Some(code), reason)
            }
        },
    }
}

pub async fn run(login: Arc<Login>, handle: Handle, channel: Channel<Msg>, wish: Wish, events: mpsc::Receiver<Event>) {
    let ((reader, writer), _busy) = (channel.split(), login.busy.subscribe());
    let serve = async {
        let record = login.begin(wish.kind(), wish.detail()).await?;
        let cast = wish.terminal.as_ref().map(Cast::begin).map(|(cast, header)| {
            record.append(header);
            Mutex::new(cast)
        });
        if cast.is_some() {
            say(&writer, true, &format!("what this terminal shows is recorded, as run {}", record.run)).await;
        }
        let own = [("OUTRIGGER_RUN", record.run.clone()), ("OUTRIGGER_MACHINE", login.server.machine.name())];
        let process = wish.start(login.account(), &login.server.words, own).map_err(|error| {
            let why = format!("its process cannot be started in {}: {error}", login.account().home().display());
            record.finish(ending(Outcome::Failed, None, &why));
            why
        })?;
        let ending =
            Session { login: &login, record: &record, writer: &writer, cast }.attend(process, reader, events).await;
        if let Ending::Stopped(why) = &ending {
            login.expelled.send_replace(Some(why.clone()));
        }
        record.finish(conclude(&login, &handle, &writer, &wish, ending).await);
        Ok::<_, String>(())
    };
    if let Err(why) = serve.await {
        say(&writer, wish.terminal.is_some(), &format!("the session was refused: {why}")).await;
    }
    let _ = writer.close().await;
}
