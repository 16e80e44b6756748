//! `ssh`.

use std::{
    env,
    ffi::OsString,
    fs::File,
    future::pending,
    io::{self, IsTerminal},
    os::{fd::AsFd, unix::ffi::OsStringExt},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use clap::{ArgAction, Args};
use futures::{StreamExt, stream::FuturesUnordered};
use nix::sys::signal::Signal;
use outrigger_client::Kind;
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client::Msg};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{
    connection::{Connection, Login},
    forwards::Forward,
    terminal::{self, Escape, Raw},
};
use crate::{Exit, Scope, output::note};

/// As with ssh, for every failure that is not the command's own.
const FAILURE: u8 = 255;
const READ_BYTES: usize = 256 * 1024;

/// Opens a shell on a machine, or runs a command there with this one's stdin, stdout and exit code. It exits 255 if it fails
/// itself. What a terminal shows is recorded; what is typed or piped is not.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger ssh till-4\n  outrigger ssh postgres@db-1 pg_dump -Fc shop > shop.dump")]
pub struct Ssh {
    /// The user is one that the agent's --run-as names: by default, the first that you may be.
    #[arg(value_name = "[USER@]MACHINE")]
    login: Login,
    /// As with ssh, the words are joined by spaces, and the user's shell there reads them.
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
    /// Gives the command a terminal, if this has one. With -tt, even if not.
    #[arg(short = 't', action = ArgAction::Count)]
    terminal: u8,
    /// The user, as with USER@. rsync gives it like this.
    #[arg(short = 'l', value_name = "USER", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// Gives the shell no terminal.
    #[arg(short = 'T', conflicts_with = "terminal")]
    no_terminal: bool,
    /// Reads nothing from stdin.
    #[arg(short = 'n')]
    no_stdin: bool,
    /// Forwards a port of this machine's loopback to one that the agent's --allow covers.
    #[arg(short = 'L', value_name = "PORT:HOST:PORT")]
    forwards: Vec<Forward>,
    /// Only forwards.
    #[arg(short = 'N', requires = "forwards", conflicts_with_all = ["command", "terminal"])]
    no_session: bool,
}

/// Another program may have left one of our streams in the mode that does not block.
fn patiently(file: &File, ready: PollFlags, mut act: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
    loop {
        match act() {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(file, ready)], None),
            Err(Errno::INTR) => {}
            done => return Ok(done?),
        }
    }
}

/// It ends with an empty read, or with an error.
fn read_stdin() -> io::Result<mpsc::Receiver<io::Result<Bytes>>> {
    let (stdin, (reads, read)) = (File::from(io::stdin().as_fd().try_clone_to_owned()?), mpsc::channel(4));
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let bytes = patiently(&stdin, PollFlags::IN, || rustix::io::read(&stdin, &mut buffer));
            let is_last = !matches!(bytes, Ok(1..));
            if reads.blocking_send(bytes.map(|bytes| Bytes::copy_from_slice(&buffer[..bytes]))).is_err() || is_last {
                return;
            }
        }
    });
    Ok(read)
}

/// Each with whether it is for stderr.
fn write_output(mut output: mpsc::Receiver<(bool, Bytes)>) -> io::Result<()> {
    let files =
        [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?].map(File::from);
    while let Some((is_error, data)) = output.blocking_recv() {
        let (file, mut rest) = (&files[usize::from(is_error)], &data[..]);
        while !rest.is_empty() {
            rest = &rest[patiently(file, PollFlags::OUT, || rustix::io::write(file, rest))?..];
        }
    }
    Ok(())
}

/// Returns only if the person leaves, or stdin fails. The command is then never told that its input has ended.
async fn send_input(writer: &ChannelWriteHalf<Msg>, mut escape: Option<Escape>) -> anyhow::Result<u8> {
    let mut reads = read_stdin()?;
    while let Some(data) = reads.recv().await.transpose().context("cannot read stdin")?.filter(|data| !data.is_empty())
    {
        let data = match escape.as_mut().map(|escape| escape.filter(&data)) {
            Some(None) => return Ok(FAILURE),
            Some(Some(keys)) => keys.into(),
            None => data,
        };
        let _ = writer.data_bytes(data).await;
    }
    let _ = writer.eof().await;
    pending().await
}

/// Gives the command's exit code, once all that it wrote has been written here.
async fn take_output(mut reader: ChannelReadHalf, connection: &Connection) -> anyhow::Result<u8> {
    let (output, queue) = mpsc::channel(16);
    let mut writer = tokio::task::spawn_blocking(move || write_output(queue));
    let read = async {
        let (output, mut code) = (output, None);
        loop {
            match reader.wait().await {
                Some(ChannelMsg::Data { data }) => _ = output.send((false, data)).await,
                Some(ChannelMsg::ExtendedData { data, .. }) => _ = output.send((true, data)).await,
                Some(ChannelMsg::ExitStatus { exit_status }) => code = Some(exit_status.try_into().unwrap_or(FAILURE)),
                Some(ChannelMsg::ExitSignal { signal_name, .. }) => {
                    code = Some(outrigger_agent::signal_of(&signal_name).map_or(FAILURE, |signal| 128 + signal as u8));
                }
                Some(ChannelMsg::Close) => return Some(code.unwrap_or(FAILURE)),
                None => return code,
                Some(_) => {}
            }
        }
    };
    let (code, written) = tokio::select! {
        code = read => (code, (&mut writer).await?),
        written = &mut writer => (None, written?),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(128 + Signal::SIGPIPE as u8),
        written => written.context("cannot write the output").and_then(|()| code.ok_or_else(|| connection.broke())),
    }
}

impl Ssh {
    fn wants_terminal(&self) -> bool {
        let has_own = io::stdin().is_terminal() && !self.no_stdin;
        if self.terminal == 1 && !has_own {
            note("warning: it gets no terminal, since stdin is not a terminal; -tt insists");
        }
        !self.no_terminal && (self.terminal > 1 || (has_own && (self.terminal == 1 || self.command.is_empty())))
    }

    async fn attend(&self, connection: &Connection) -> anyhow::Result<u8> {
        let (mut resizes, has_terminal) = (signal(SignalKind::window_change())?, self.wants_terminal());
        let raw = (has_terminal && !self.no_stdin && io::stdin().is_terminal()).then(Raw::begin).transpose()?;
        let open = async {
            let channel = connection.handle.channel_open_session().await?;
            if has_terminal {
                let ((columns, rows), modes) = (terminal::size(), raw.as_ref().map(Raw::modes).unwrap_or_default());
                channel
                    .request_pty(false, &env::var("TERM").unwrap_or("xterm".into()), columns, rows, 0, 0, &modes)
                    .await?;
            }
            match self.command.join(" ".as_ref()).into_vec() {
                command if command.is_empty() => channel.request_shell(false).await?,
                command => channel.exec(false, command).await?,
            }
            if self.no_stdin {
                channel.eof().await?;
            }
            Ok::<_, russh::Error>(channel.split())
        };
        let (reader, writer) = open.await.map_err(|_| connection.broke())?;
        let follow_size = async {
            while resizes.recv().await.is_some() {
                let (columns, rows) = terminal::size();
                let _ = writer.window_change(columns, rows, 0, 0).await;
            }
            pending().await
        };
        tokio::select! {
            code = take_output(reader, connection) => code,
            code = send_input(&writer, raw.as_ref().map(|_| Escape::default())), if !self.no_stdin => code,
            never = follow_size, if has_terminal => never,
        }
    }

    async fn run(mut self, scope: &Scope) -> anyhow::Result<u8> {
        if let Some(user) = self.user.take() {
            anyhow::ensure!(self.login.user.is_empty() || self.login.user == user, "-l and USER@ name two users");
            self.login.user = user;
        }
        let client = scope.client_for(Kind::Machine, &self.login.machine).await?;
        let listeners = futures::future::try_join_all(self.forwards.iter().map(Forward::listen)).await?;
        let connection = Arc::new(Connection::open(&client, &self.login).await?);
        let serve = |(forward, listener): (&Forward, _)| forward.clone().serve(listener, connection.clone());
        let mut forwards: FuturesUnordered<_> = self.forwards.iter().zip(listeners).map(serve).collect();
        let only_forward = async {
            while !connection.handle.is_closed() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Err(connection.broke())
        };
        // The terminal must be put back first.
        let mut terminations = signal(SignalKind::terminate())?;
        tokio::select! {
            code = async { if self.no_session { only_forward.await } else { self.attend(&connection).await } } => code,
            Some(Err(error)) = forwards.next() => Err(error.into()),
            _ = terminations.recv() => Ok(143),
        }
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        match self.run(scope).await.inspect_err(crate::report).unwrap_or(FAILURE) {
            0 => Ok(()),
            code => Err(Exit(code).into()),
        }
    }
}
