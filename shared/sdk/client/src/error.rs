//! What can go wrong.

use outrigger_dial::{explain, is_transient, is_transport};
use outrigger_proto::{Reason, field_violations};
use tonic::Status;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call, or a config that cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    reason: Option<Reason>,
    fields: Vec<(String, String)>,
    unreachable: bool,
    transient: bool,
    retry_after: Option<std::time::Duration>,
}

impl Error {
    pub(crate) fn config(message: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            reason: None,
            fields: Vec::new(),
            unreachable: false,
            transient: false,
            retry_after: None,
        }
    }

    pub(crate) fn unreachable(message: &str) -> Self {
        Self { unreachable: true, transient: true, ..Self::config(message) }
    }

    /// The server's stable code, if it was the server that refused.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// `(field, what is wrong with it)`, with fields such as `resources[2].spec.url`.
    pub fn fields(&self) -> &[(String, String)] {
        &self.fields
    }

    /// Whether the connection failed.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable
    }

    /// Whether the same call may work later. A write that failed so may have been stored all the same.
    pub fn is_transient(&self) -> bool {
        self.transient
    }

    /// How long the server asks the caller to wait, if it is over a limit.
    pub fn retry_after(&self) -> Option<std::time::Duration> {
        self.retry_after
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let reason = Reason::of(&status);
        let transient = is_transient(&status) || reason == Some(Reason::TooManyRequests);
        Self {
            message: explain(&status),
            reason,
            fields: field_violations(&status),
            unreachable: is_transport(&status),
            transient,
            retry_after: outrigger_proto::retry_after(&status),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::config(format!("the server sent JSON that cannot be read: {error}"))
    }
}
