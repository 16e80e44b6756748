//! Logs on stderr, and traces over OTLP. This crate is not public.

#[cfg(feature = "process")]
mod export;
#[cfg(feature = "process")]
mod logs;
mod step;

#[cfg(feature = "process")]
pub use self::{
    export::{Telemetry, start},
    logs::{Log, LogFormat},
};
pub use step::{TraceStep, is_exporting, parent_in};
#[doc(hidden)]
pub use tracing;
