//! What the two ends say. Agents and CLIs of different releases meet here, so it only grows.

use std::{
    fs::Metadata,
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
};

use bytes::{BufMut, Bytes, BytesMut};
use prost::{Enumeration, Message, Oneof};

pub const MAX_STEP_BYTES: usize = 1024 * 1024;

#[derive(Clone, PartialEq, Oneof)]
pub enum Step {
    // From the CLI.
    #[prost(message, tag = 1)]
    Send(Source),
    #[prost(message, tag = 2)]
    Receive(Target),

    // From the sender. A directory is listed before what is in it, and the source itself first of all.
    #[prost(message, tag = 3)]
    Entry(Entry),
    #[prost(message, tag = 4)]
    Listed(()),
    /// The file with this place in the list is as the receiver has it.
    #[prost(uint32, tag = 5)]
    Same(u32),
    #[prost(message, tag = 6)]
    Begin(Begin),
    #[prost(bytes = "bytes", tag = 7)]
    Data(Bytes),
    /// With the BLAKE3 digest of the whole file.
    #[prost(bytes = "vec", tag = 8)]
    End(Vec<u8>),
    /// Something is left out, for this reason: the file that has begun, if one has.
    #[prost(string, tag = 9)]
    LeftOut(String),
    #[prost(message, tag = 10)]
    Sent(()),

    // From the receiver.
    /// The path that the source gets.
    #[prost(bytes = "vec", tag = 11)]
    Placed(Vec<u8>),
    #[prost(message, tag = 12)]
    Have(Have),
    #[prost(message, tag = 13)]
    Ready(()),
    #[prost(message, tag = 14)]
    Done(()),

    /// From either, as its last.
    #[prost(string, tag = 15)]
    Failed(String),
}

#[derive(Message)]
struct Frame {
    #[prost(oneof = "Step", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15")]
    step: Option<Step>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Source {
    #[prost(bytes = "vec", tag = 1)]
    pub path: Vec<u8>,
    #[prost(bool)]
    pub is_recursive: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Target {
    #[prost(bytes = "vec", tag = 1)]
    pub path: Vec<u8>,
    /// What the source is called if `path` is a directory. The sender has no say in that.
    #[prost(bytes = "vec")]
    pub name: Vec<u8>,
    #[prost(bool)]
    pub is_recursive: bool,
    /// `path` is what an earlier try has said in `Placed`, and that try may have made a directory there.
    #[prost(bool)]
    pub is_placed: bool,
    /// If `path` is a symbolic link to a file, that file is replaced. Otherwise the link is refused.
    #[prost(bool)]
    pub follows_link: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum EntryKind {
    File = 0,
    Directory = 1,
    Link = 2,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    /// Below the source, and so empty for the source itself.
    #[prost(bytes = "vec", tag = 1)]
    pub path: Vec<u8>,
    #[prost(enumeration = "EntryKind")]
    pub kind: i32,
    #[prost(message, required)]
    pub attributes: Attributes,
    #[prost(bytes = "vec")]
    pub link: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Attributes {
    #[prost(uint64, tag = 1)]
    pub bytes: u64,
    #[prost(uint32)]
    pub mode: u32,
    #[prost(int64)]
    pub modified_s: i64,
    #[prost(uint32)]
    pub modified_ns: u32,
    #[prost(int64)]
    pub accessed_s: i64,
}

impl From<&Metadata> for Attributes {
    fn from(it: &Metadata) -> Self {
        let (modified_s, modified_ns) = (it.mtime(), it.mtime_nsec() as u32);
        Self { bytes: it.len(), mode: it.mode(), modified_s, modified_ns, accessed_s: it.atime() }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Have {
    #[prost(uint32, tag = 1)]
    pub index: u32,
    /// The first so many, which have this digest.
    #[prost(uint64)]
    pub bytes: u64,
    #[prost(bytes = "vec")]
    pub digest: Vec<u8>,
    /// They are the target itself, and not a part that waits beside it.
    #[prost(bool)]
    pub is_in_place: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Begin {
    #[prost(uint32, tag = 1)]
    pub index: u32,
    /// Nothing, or as many bytes as the receiver has.
    #[prost(uint64)]
    pub offset: u64,
    #[prost(message, required)]
    pub attributes: Attributes,
}

impl Step {
    /// After its length, as four bytes with the most significant first.
    pub fn framed(self) -> Bytes {
        let frame = Frame { step: Some(self) };
        let mut bytes = BytesMut::with_capacity(4 + frame.encoded_len());
        bytes.put_u32(frame.encoded_len() as u32);
        frame.encode(&mut bytes).expect("the buffer grows");
        bytes.freeze()
    }

    /// Without that length.
    pub fn parse(bytes: Bytes) -> io::Result<Self> {
        Frame::decode(bytes).ok().and_then(|frame| frame.step).ok_or_else(crate::out_of_turn)
    }
}

pub trait Wire {
    fn send(&mut self, step: Step) -> io::Result<()>;
    fn next(&mut self) -> io::Result<Step>;
}

pub struct Pipes<R, W>(pub R, pub W);

impl<R: Read, W: Write> Wire for Pipes<R, W> {
    fn send(&mut self, step: Step) -> io::Result<()> {
        self.1.write_all(&step.framed())
    }

    fn next(&mut self) -> io::Result<Step> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = Some(u32::from_be_bytes(length) as usize).filter(|length| *length <= MAX_STEP_BYTES);
        let mut bytes = vec![0; length.ok_or_else(crate::out_of_turn)?];
        self.0.read_exact(&mut bytes)?;
        Step::parse(bytes.into())
    }
}
