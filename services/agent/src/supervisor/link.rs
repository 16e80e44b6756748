//! What an agent and a supervisor say to each other. Secrets pass here, and never touch a disk.
//!
//! A supervisor outlives its agent, so the two may be of different releases. Only a `Launch` always comes from the
//! supervisor's own program. The other messages may gain fields; any other change needs a new [`VERSION`].

use bytes::{BufMut, Bytes, BytesMut};
use outrigger_proto::v1::{End, Output};
use prost::{Enumeration, Message};
use tokio::net::unix::OwnedReadHalf;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

/// The name of each supervisor's socket starts with it.
pub const VERSION: &str = "1";
/// How often an agent tells of output that is safe. A supervisor can hold much more.
pub const SAFE_STEP_BYTES: u64 = 32 * 1024;

/// A field that is zero changes nothing.
#[derive(Message)]
pub struct Order {
    /// With this the supervisor forgets its last job.
    #[prost(message, optional, tag = 1)]
    pub launch: Option<Launch>,
    /// When the lease runs out, on `CLOCK_BOOTTIME`.
    #[prost(uint64)]
    pub deadline_ms: u64,
    #[prost(enumeration = "Stop")]
    pub stop: i32,
    /// The supervisor may forget the output before this offset.
    #[prost(uint64)]
    pub safe_through: u64,
    /// For a job that waits for its inputs: empty if it is to start, and else why it has failed.
    #[prost(string, optional)]
    pub prepared: Option<String>,
    /// A line for the job's stderr.
    #[prost(string)]
    pub remark: String,
}

/// Why a job is told to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Stop {
    None = 0,
    Cancelled = 1,
    TimedOut = 2,
    Shutdown = 3,
    /// No agent has come for it.
    Orphaned = 4,
}

impl From<Stop> for Order {
    fn from(stop: Stop) -> Self {
        Self { stop: stop.into(), ..Self::default() }
    }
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
    /// From SIGTERM to SIGKILL, if not the usual.
    #[prost(uint64)]
    pub stop_timeout_ms: u64,
    /// These two are no limit if they are zero.
    #[prost(uint64)]
    pub timeout_ms: u64,
    #[prost(uint64)]
    pub output_limit: u64,
    /// What the next agent is told the job is. It may reach a disk. A job with none ends with its agent, and its output is not masked.
    #[prost(bytes = "vec")]
    pub tag: Vec<u8>,
    /// How long it goes on with no agent.
    #[prost(uint64)]
    pub orphan_timeout_ms: u64,
    /// The identity of a process that it does not outlive, if any.
    #[prost(string)]
    pub ends_with: String,
    /// It starts only once it is `prepared`. So an agent that dies while it fetches the inputs loses no attempt.
    #[prost(bool)]
    pub waits: bool,
    /// The folder in which it may leave artifacts, if it has one. They must be on the disk before its end is.
    #[prost(bytes = "vec")]
    pub artifacts: Vec<u8>,
    /// The file in which it may write outputs, if it is a step.
    #[prost(bytes = "vec")]
    pub output_file: Vec<u8>,
}

#[derive(Message)]
pub struct Variable {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(bytes = "vec")]
    pub value: Vec<u8>,
    #[prost(bool)]
    pub is_secret: bool,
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

/// From a supervisor. One whose job has ended with no agent there leaves all three parts in a file, and exits.
#[derive(Message)]
pub struct News {
    /// The first message to an agent that has connected has this alone.
    #[prost(message, optional, tag = 1)]
    pub greeting: Option<Greeting>,
    /// They have no fence. A new agent gets all that is not known to be safe.
    #[prost(message, repeated)]
    pub output: Vec<Output>,
    /// It comes after, or with, the last output.
    #[prost(message, optional)]
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Message)]
pub struct Greeting {
    #[prost(bytes = "vec", tag = 1)]
    pub tag: Vec<u8>,
    #[prost(uint64)]
    pub deadline_ms: u64,
    #[prost(uint64)]
    pub age_ms: u64,
    #[prost(bool)]
    pub has_ended: bool,
    /// It has not been `prepared` yet.
    #[prost(bool)]
    pub is_waiting: bool,
}

#[derive(Clone, Message)]
pub struct Outcome {
    /// It has no fence. Its exit code is as a shell would give it.
    #[prost(message, required, tag = 1)]
    pub end: End,
    /// If not, the supervisor takes no other job.
    #[prost(bool)]
    pub left_nothing: bool,
    /// The command had ended before it was told to.
    #[prost(bool)]
    pub ended_unasked: bool,
    #[prost(uint64)]
    pub ran_for_ms: u64,
    /// None of them is to be stored, or named in an error.
    #[prost(bool)]
    pub withholds_artifacts: bool,
}

pub type Frames = FramedRead<OwnedReadHalf, LengthDelimitedCodec>;

pub fn frames(socket: OwnedReadHalf) -> Frames {
    // An engine's order holds its source and its bindings.
    LengthDelimitedCodec::builder().max_frame_length(2 * outrigger_orders::envelope::MAX_UNPACKED).new_read(socket)
}

/// A message after its length, in four bytes with the most significant first.
pub fn framed(message: &impl Message) -> Bytes {
    let mut frame = BytesMut::with_capacity(4 + message.encoded_len());
    frame.put_u32(message.encoded_len() as u32);
    message.encode(&mut frame).expect("the buffer grows");
    frame.freeze()
}

/// Nothing, once the other process has gone. It is safe to cancel.
pub async fn receive<M: Message + Default>(frames: &mut Frames) -> Option<M> {
    M::decode(futures::StreamExt::next(frames).await?.ok()?).ok()
}
