//! `ssh`, `ssh-config`, `cp` and `replay`.

mod config;
mod connection;
mod cp;
mod forwards;
mod handshake;
mod replay;
mod session;
mod terminal;
mod transfer;

pub use config::{Helper, SshConfig};
pub use cp::Cp;
pub use handshake::pinned;
pub use replay::Replay;
pub use session::Ssh;
