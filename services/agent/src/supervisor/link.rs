//! What an agent and its supervisor say to each other, over a pair of sockets. Secrets pass here, and never touch a disk.

use std::{io, os::unix::net};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

#[derive(Message)]
pub struct Order {
    /// Only in the first for each job.
    #[prost(message, optional, tag = 1)]
    pub launch: Option<Launch>,
    /// When the lease runs out, on `CLOCK_BOOTTIME`.
    #[prost(uint64)]
    pub deadline_ms: u64,
    #[prost(bool)]
    pub terminate: bool,
}

#[derive(Message)]
pub struct Launch {
    #[prost(string, repeated, tag = 1)]
    pub argv: Vec<String>,
    /// Text for a file, whose path becomes the last argument.
    #[prost(string, optional)]
    pub script: Option<String>,
    #[prost(message, repeated)]
    pub env: Vec<Variable>,
    #[prost(bytes = "vec")]
    pub dir: Vec<u8>,
    /// Absent for the agent's own.
    #[prost(message, optional)]
    pub user: Option<User>,
    /// Its soft limit.
    #[prost(uint64)]
    pub open_files: u64,
    /// If not zero, whatever ends the job first sends SIGTERM to its first process alone, and then waits this long.
    #[prost(uint64)]
    pub grace_ms: u64,
}

#[derive(Message)]
pub struct Variable {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(bytes = "vec")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct User {
    #[prost(uint32, tag = 1)]
    pub uid: u32,
    #[prost(uint32)]
    pub gid: u32,
    #[prost(uint32, repeated)]
    pub groups: Vec<u32>,
}

#[derive(Message)]
pub struct Outcome {
    /// As a shell would give it.
    #[prost(int32, tag = 1)]
    pub exit_code: i32,
    #[prost(string)]
    pub reason: String,
    /// It was killed because its lease ran out.
    #[prost(bool)]
    pub lost: bool,
    /// If not, the supervisor takes no other job.
    #[prost(bool)]
    pub left_nothing: bool,
    /// The command had ended before it was told to.
    #[prost(bool)]
    pub ended_unasked: bool,
    /// The processes that outlived such a command, and were killed.
    #[prost(string)]
    pub left_behind: String,
}

pub struct Link(Framed<UnixStream, LengthDelimitedCodec>);

impl Link {
    pub fn new(socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // An engine's order holds its source and its bindings.
        let mut frames = LengthDelimitedCodec::builder();
        frames.max_frame_length(2 * outrigger_orders::envelope::MAX_UNPACKED);
        Ok(Self(frames.new_framed(UnixStream::from_std(socket)?)))
    }

    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.0.send(Bytes::from(message.encode_to_vec())).await
    }

    /// It fails once the other process has gone. It is safe to cancel.
    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        Ok(M::decode(self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??)?)
    }
}
