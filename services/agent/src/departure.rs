//! How the agent is told to leave, and what then becomes of its jobs.

use std::io;

use nix::{sys::signal::Signal, unistd::getpid};
use outrigger_worker::Departure;
use tokio::signal::unix::{self, SignalKind, signal};

use crate::systemd;

/// From a keeper to the program that has passed its trial.
pub const HAND_BACK: Signal = Signal::SIGUSR2;

pub struct Signals([unix::Signal; 3]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        let listen = |which: Signal| signal(SignalKind::from_raw(which as i32));
        Ok(Self([listen(Signal::SIGINT)?, listen(Signal::SIGTERM)?, listen(HAND_BACK)?]))
    }

    /// SIGTERM comes as SIGINT where no job could outlive the agent, so that each still gets its time to end.
    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hand_back] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::SIGINT,
            _ = terminate.recv() => if getpid().as_raw() == 1 || systemd::kills_all_of_own_unit() { Signal::SIGINT } else { Signal::SIGTERM },
            _ = hand_back.recv() => HAND_BACK,
        }
    }

    pub async fn departure(&mut self) -> Departure {
        match self.next().await {
            Signal::SIGINT => Departure::Stop,
            Signal::SIGTERM => Departure::Restart,
            _ => Departure::Upgrade,
        }
    }
}
