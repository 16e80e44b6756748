//! What all four services share: config, logs, probes, admission, owned tasks and an ordered stop.
//! This crate is not public.

pub mod config;
pub mod grpc;

mod accept;
mod admission;
mod connection_limit;
mod credentials;
mod gather;
mod guard;
mod handoff;
mod intake;
mod lifecycle;
mod listener;
mod metrics;
mod peek;
mod probes;
mod process;
mod rates;
mod refusals;
mod reload;
mod router;
mod streams;
mod tasks;
mod throttle;
mod web_tls;

/// For the fuzzer.
pub mod parsers {
    pub use crate::{peek::proxy_header, router::opening};
}

pub use admission::{Admission, CallPermit, Evidence, Readiness, Unavailable};
pub use credentials::Credentials;
pub use lifecycle::{Lifecycle, run};
pub use listener::{Caller, Listener};
pub use metrics::{Counted, Labels, Metrics};
pub use process::{Arguments, allow_all_files, exit, run_main};
pub use rates::RateLimit;
pub use refusals::Attribution;
pub use reload::Reloading;
pub use router::route;
pub use streams::{StreamLimit, StreamPermit};
pub use tasks::{Pace, Tasks};
pub use throttle::Throttle;
pub use web_tls::WebTls;
