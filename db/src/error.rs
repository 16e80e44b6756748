//! What can go wrong with a query, and what a caller is told of it.

use std::error::Error as _;

use outrigger_proto::Reason;
use outrigger_runtime::Unavailable;
use tokio_postgres::error::SqlState;
use tonic::Status;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The call may or may not have committed.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// Its disk is full or failing, or its memory is. Nothing was written.
    #[error("the database cannot write: {0}")]
    CannotWrite(String),
    /// It answers, but is not set up as Outrigger needs.
    #[error("the database cannot be used: {0}")]
    Unfit(String),
    #[error("too many writes are waiting for the database")]
    Overloaded,
    #[error("project {0} does not exist")]
    NoProject(String),
    /// A hook has refused a deletion. The kind knows why.
    #[error("it is still in use")]
    InUse,
    /// It names the value, and never quotes it.
    #[error("{0} is stored in a form that this release cannot read")]
    Unreadable(String),
    /// It gave up waiting for a lock, and nothing was written.
    #[error("a query failed: {0}")]
    Locked(String),
    /// Two applies have claimed it at once.
    #[error("a host or a port of this provider is taken, by one that was applied at the same time")]
    Taken,
    #[error("text may not hold a zero byte")]
    ZeroByte,
    #[error("a query failed: {0}")]
    Query(String),
}

impl Error {
    /// As a reason not to admit requests.
    pub fn to_unavailable(&self) -> Unavailable {
        match self {
            Self::CannotWrite(_) => Unavailable::new(Reason::DatabaseUnavailable, self.to_string()),
            Self::Unfit(_) => Unavailable::new(Reason::DatabaseUnfit, self.to_string()),
            // The cause may name the server's address, or a role.
            _ => Unavailable {
                detail: Some(self.to_string()),
                ..Unavailable::new(Reason::DatabaseUnavailable, "the database is unavailable")
            },
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(server) = error.as_db_error() else {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            let is_ours = error.to_string().contains("serializing");
            return if is_ours {
                Self::Query(format!("{error}{cause}"))
            } else {
                Self::Unavailable(format!("{error}{cause}"))
            };
        };
        // Only the message is kept: an error's detail may quote the row.
        let (code, message) = (server.code(), server.message().to_owned());
        match code {
            &SqlState::NO_DATA_FOUND => Self::NoProject(message),
            &SqlState::OBJECT_IN_USE => Self::InUse,
            &SqlState::LOCK_NOT_AVAILABLE | &SqlState::T_R_DEADLOCK_DETECTED => Self::Locked(message),
            &SqlState::UNIQUE_VIOLATION if server.table() == Some("claims") => Self::Taken,
            &SqlState::CHARACTER_NOT_IN_REPERTOIRE | &SqlState::UNTRANSLATABLE_CHARACTER => Self::ZeroByte,
            &SqlState::READ_ONLY_SQL_TRANSACTION | &SqlState::INVALID_CATALOG_NAME => Self::Unavailable(message),
            &SqlState::DISK_FULL | &SqlState::OUT_OF_MEMORY | &SqlState::IO_ERROR => Self::CannotWrite(message),
            // Connection, authorisation, resources, operator intervention, and I/O.
            _ if ["08", "28", "53", "57", "58"].contains(&&code.code()[..2]) => Self::Unavailable(message),
            _ => Self::Query(format!("{message} ({})", code.code())),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable(_) | Error::CannotWrite(_) | Error::Unfit(_) => error.to_unavailable().status(),
            Error::Overloaded => outrigger_proto::retry_later(error, std::time::Duration::from_secs(1)),
            Error::Locked(_) => {
                outrigger_proto::retry_later("the database was busy", std::time::Duration::from_secs(1))
            }
            Error::NoProject(_) => Reason::NotFound.status(error.to_string()),
            Error::InUse => Reason::Refused.status(error.to_string()),
            Error::Unreadable(_) => {
                tracing::error!(%error, "a call failed");
                Reason::Internal.status(error.to_string())
            }
            Error::ZeroByte | Error::Taken => Reason::Invalid.status(error.to_string()),
            Error::Query(_) => {
                tracing::error!(%error, "a call failed");
                Reason::Internal.status("the service failed; its log has the cause")
            }
        }
    }
}
