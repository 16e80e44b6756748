//! Requests as frames on a session's tunnels, for both the edge and the node. This crate is not public.
//!
//! Each request has its own queue and its own credit, so the loop that reads a tunnel never waits for a request,
//! and a reader that stalls holds up no other.

pub mod datagrams;
pub mod headers;

mod bare;
mod bridge;
mod exchange;
mod inbound;
mod link;
mod outlets;
mod window;

pub use bare::{Bare, Fault};
pub use bridge::{OTHER_PROTOCOL, TCP, UDP, WEBSOCKET, bridge, protocol_of};
pub use exchange::{Broken, Receiver, Seen, Sender};
pub use link::{Accepted, Link, Tunnel};
pub use outlets::{Class, Frames};

/// What each direction of a request may send before it is given more.
const INITIAL_WINDOW: usize = 64 * 1024;
/// The most that one frame's data may be.
const MAX_DATA: usize = 64 * 1024;

/// A frame's data is 64 KiB at most, and a head is not much more.
pub const MAX_FRAME_BYTES: usize = 512 * 1024;

/// The other side broke the protocol, and loses its session.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent {0}")]
pub struct Violation(&'static str);

#[cfg(test)]
mod tests;
