//! How long a link may be silent. Its other waits follow from that.

use std::time::Duration;

/// A connection that has answered nothing for this long counts as dead.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts(Duration);

impl Default for Timeouts {
    fn default() -> Self {
        Self(Self::USUAL)
    }
}

impl Timeouts {
    pub const USUAL: Duration = Duration::from_secs(30);

    pub fn new(timeout: Duration) -> Result<Self, &'static str> {
        let is_sane = (Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&timeout);
        if is_sane { Ok(Self(timeout)) } else { Err("it must be from 1s to 1h") }
    }

    pub fn get(self) -> Duration {
        self.0
    }

    /// The silence after which a ping is sent, and also the time that its answer may take.
    pub fn ping(self) -> Duration {
        self.0 / 2
    }

    pub(crate) fn connect(self) -> Duration {
        self.0.min(Duration::from_secs(10))
    }

    /// The longest wait between two tries of a machine at a service.
    pub fn longest_backoff(self) -> Duration {
        self.0.min(Self::USUAL) / 6
    }
}
