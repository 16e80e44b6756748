//! What is no resource, in the JSON that both the CLI and REST give.

mod access;
mod artifact;
mod event;
mod overview;
mod release;
mod results;

pub use access::{AuditEntry, Budget, Confirmed, Identity, JoinToken, Person, Rate, Right, SignedOut, Token, Verdict};
pub use artifact::{Artifact, Outputs};
pub use event::{Event, EventType};
pub use overview::{ClusterCount, JobResults, ProviderLoad, RunHistory, Service, Usage};
pub use release::Release;
pub use results::{Applied, DaemonLog, Outcome, Pinged, Refreshed, TestedTarget};
use schemars::JsonSchema;
use serde::Serialize;

/// A list that comes whole.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct Items<T> {
    pub items: Vec<T>,
}

impl<T, W: Into<T>> FromIterator<W> for Items<T> {
    fn from_iter<I: IntoIterator<Item = W>>(wire: I) -> Self {
        Self { items: wire.into_iter().map(Into::into).collect() }
    }
}

/// In RFC 3339.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub struct Time(#[schemars(with = "String")] pub jiff::Timestamp);

fn time(wire: Option<outrigger_proto::time::Timestamp>) -> Option<Time> {
    outrigger_proto::time::from_wire(wire)?.try_into().ok().map(Time)
}
