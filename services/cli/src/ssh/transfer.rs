//! One copy between two ends, here or on machines. It is tried again when a connection breaks.

use std::{
    future::pending,
    io,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::{Buf, BytesMut};
use indicatif::ProgressBar;
use outrigger_client::{Client, Reason};
use outrigger_copy::{Attributes, EntryKind, MAX_STEP_BYTES, Source, Step, Target, Wire};
use outrigger_dial::Backoff;
use outrigger_model::ssh::COPY_SUBSYSTEM;
use russh::{ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client::Msg};
use tokio::sync::mpsc;

use super::connection::{Connection, Login};
use crate::output::note;

/// A copy that has been cut is given up once it has got no further for this long.
const PATIENCE: Duration = Duration::from_secs(300);
const MAX_TOLD: usize = 100;

enum Failure {
    /// Another try may work.
    Cut(anyhow::Error),
    Final(anyhow::Error),
}

struct Here(mpsc::Sender<Step>, mpsc::Receiver<Step>);

impl Wire for Here {
    fn send(&mut self, step: Step) -> io::Result<()> {
        self.0.blocking_send(step).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn next(&mut self) -> io::Result<Step> {
        self.1.blocking_recv().ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

enum Outlet {
    Here(mpsc::Sender<Step>),
    Machine(ChannelWriteHalf<Msg>),
}

impl Outlet {
    /// If the end has gone, its inlet says why.
    async fn send(&self, step: Step) {
        match self {
            Self::Here(steps) => _ = steps.send(step).await,
            Self::Machine(writer) => _ = writer.data_bytes(step.framed()).await,
        }
    }
}

struct Remote {
    connection: Connection,
    reader: ChannelReadHalf,
    buffer: BytesMut,
    /// What it has written to stderr.
    said: String,
    has_exited: bool,
}

impl Remote {
    async fn next(&mut self) -> Result<Step, Failure> {
        loop {
            match (&self.buffer[..]).try_get_u32().map(|length| length as usize) {
                Ok(length) if length > MAX_STEP_BYTES => {
                    return Err(Failure::Final(anyhow!("the machine does not keep to the protocol of cp")));
                }
                Ok(length) if self.buffer.len() >= 4 + length => {
                    return Step::parse(self.buffer.split_to(4 + length).freeze().slice(4..))
                        .map_err(|error| Failure::Final(error.into()));
                }
                Ok(length) => {
                    self.buffer.reserve(4 + length - self.buffer.len() + outrigger_agent::SSH_PACKET_BYTES as usize)
                }
                Err(_) => {}
            }
            match self.reader.wait().await {
                Some(ChannelMsg::Data { data }) => self.buffer.extend_from_slice(&data),
                Some(ChannelMsg::ExtendedData { data, .. }) if self.said.len() < 4096 => {
                    self.said += &String::from_utf8_lossy(&data)
                }
                Some(ChannelMsg::ExitStatus { .. } | ChannelMsg::ExitSignal { .. }) => self.has_exited = true,
                None | Some(ChannelMsg::Close) => {
                    let why = match self.said.trim().trim_start_matches("outrigger: ") {
                        "" if self.has_exited => anyhow!("the machine's end of the copy was killed"),
                        "" => self.connection.broke(),
                        said => anyhow!("{said}"),
                    };
                    return Err(if self.has_exited { Failure::Final(why) } else { Failure::Cut(why) });
                }
                Some(_) => {}
            }
        }
    }
}

enum Inlet {
    Here(mpsc::Receiver<Step>),
    Machine(Box<Remote>, String),
}

impl Inlet {
    /// What an end says of a path gets its machine's name before it.
    async fn next(&mut self) -> Result<Step, Failure> {
        let (step, place) = match self {
            Self::Here(steps) => {
                (steps.recv().await.ok_or_else(|| Failure::Final(anyhow!("the copy has stopped")))?, "")
            }
            Self::Machine(remote, place) => (remote.next().await?, &**place),
        };
        match step {
            Step::Failed(why) => {
                let why = anyhow!("{place}{why}");
                self.ended().await;
                Err(Failure::Final(why))
            }
            Step::LeftOut(why) => Ok(Step::LeftOut(format!("{place}{why}"))),
            other => Ok(other),
        }
    }

    /// So that its session ends by itself, and not as one that was left.
    async fn ended(&mut self) {
        if let Self::Machine(remote, _) = self {
            let _ = tokio::time::timeout(Duration::from_secs(5), remote.next()).await;
        }
    }
}

async fn open(client: &Client, place: &Option<Login>, words: String, first: Step) -> Result<(Outlet, Inlet), Failure> {
    let (outlet, inlet) = match place {
        None => {
            let ((to, orders), (news, from)) = (mpsc::channel(8), mpsc::channel(8));
            std::thread::spawn(move || outrigger_copy::serve(&mut Here(news, orders)));
            (Outlet::Here(to), Inlet::Here(from))
        }
        Some(login) => {
            let connection = Connection::open(client, login).await.map_err(|error| {
                // A machine that is offline is refused too, and may come back.
                let is_final =
                    |it: &outrigger_client::Error| !it.is_transient() && it.reason() != Some(Reason::Refused);
                if error.downcast_ref().is_some_and(is_final) { Failure::Final(error) } else { Failure::Cut(error) }
            })?;
            let request = async {
                let channel = connection.handle.channel_open_session().await?;
                channel.request_subsystem(false, format!("{COPY_SUBSYSTEM} {words}")).await.map(|()| channel.split())
            };
            let (reader, writer) = request.await.map_err(|_| Failure::Cut(connection.broke()))?;
            let remote = Remote { connection, reader, buffer: BytesMut::new(), said: String::new(), has_exited: false };
            (Outlet::Machine(writer), Inlet::Machine(Box::new(remote), format!("{}:", login.machine)))
        }
    };
    outlet.send(first).await;
    Ok((outlet, inlet))
}

/// What one try has come to.
#[derive(Default)]
pub struct Tally {
    pub files: u64,
    /// Of the files that are in place, or on their way.
    pub bytes: u64,
    /// The first reasons for which something was left out.
    pub left_out: Vec<String>,
    /// The size and the time of each entry that is a file. By these, two copies of a source that has changed differ.
    pub versions: Vec<(u64, i64, u32)>,
}

fn version(attributes: &Attributes) -> (u64, i64, u32) {
    (attributes.bytes, attributes.modified_s, attributes.modified_ns)
}

impl Tally {
    fn count(&mut self, step: &Step, bar: &ProgressBar) {
        let bytes = match step {
            Step::Entry(entry) => {
                self.versions.push(if entry.kind() == EntryKind::File {
                    version(&entry.attributes)
                } else {
                    (0, 0, 0)
                });
                0
            }
            Step::Listed(()) => {
                return bar.set_length(self.versions.iter().fold(0, |sum, it| it.0.saturating_add(sum)));
            }
            Step::LeftOut(why) if self.left_out.len() < MAX_TOLD => return self.left_out.push(why.clone()),
            Step::Same(index) => self.versions.get(*index as usize).map_or(0, |it| it.0),
            Step::Begin(begin) => {
                self.versions.get_mut(begin.index as usize).into_iter().for_each(|it| *it = version(&begin.attributes));
                begin.offset
            }
            Step::Data(data) => data.len() as u64,
            _ => 0,
        };
        self.files += u64::from(matches!(step, Step::Same(_) | Step::End(_)));
        self.bytes = self.bytes.saturating_add(bytes);
        bar.set_position(self.bytes);
    }
}

#[derive(Clone)]
pub struct Transfer {
    /// Absent for this machine.
    pub from: Option<Login>,
    pub source: Source,
    pub to: Option<Login>,
    pub target: Target,
}

impl Transfer {
    async fn attempt(&mut self, client: &Client, tally: &mut Tally, bar: &ProgressBar) -> Result<(), Failure> {
        let words = |way: &str, path: &[u8]| format!("{way} {}", String::from_utf8_lossy(path));
        let ((to_sender, mut sender), (to_receiver, mut receiver)) = tokio::try_join!(
            open(client, &self.from, words("from", &self.source.path), Step::Send(self.source.clone())),
            open(client, &self.to, words("to", &self.target.path), Step::Receive(self.target.clone())),
        )?;
        let down = async {
            loop {
                let step = sender.next().await?;
                let is_last = step == Step::Sent(());
                tally.count(&step, bar);
                to_receiver.send(step).await;
                if is_last {
                    return pending::<Result<(), Failure>>().await;
                }
            }
        };
        let up = async {
            loop {
                match receiver.next().await? {
                    Step::Placed(path) => (self.target.path, self.target.is_placed) = (path, true),
                    Step::Done(()) => return Ok(()),
                    step => to_sender.send(step).await,
                }
            }
        };
        tokio::select! { ended = up => ended?, ended = down => ended? }
        tokio::join!(sender.ended(), receiver.ended());
        Ok(())
    }

    /// A first try that cannot connect is the last, so that a machine which is offline says so at once.
    pub async fn run(mut self, client: &Client, bar: &ProgressBar) -> anyhow::Result<Tally> {
        let (mut furthest, mut since, mut backoff) = (0, None::<Instant>, Backoff::up_to(Duration::from_secs(3)));
        loop {
            let mut tally = Tally::default();
            let why = match self.attempt(client, &mut tally, bar).await {
                Ok(()) => return Ok(tally),
                Err(Failure::Cut(why)) if self.target.is_placed => why,
                Err(Failure::Cut(why) | Failure::Final(why)) => return Err(why),
            };
            if since.is_none() || tally.bytes > furthest {
                (furthest, since) = (tally.bytes, Some(Instant::now()));
                backoff = Backoff::up_to(Duration::from_secs(3));
                bar.suspend(|| note(format_args!("warning: {why:#}; the copy goes on as soon as it can")));
            } else if since.is_some_and(|since| since.elapsed() > PATIENCE) {
                return Err(why.context("the copy was given up; the same command goes on from where it was"));
            }
            backoff.wait().await;
        }
    }
}
