//! The stable code that every error carries, as the `reason` of a `google.rpc.ErrorInfo`.

use std::{collections::HashMap, time::Duration};

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

const DOMAIN: &str = "outrigger.dev";

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $text:literal, $code:ident;)*) => {
        /// Why a call failed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason { $($(#[$doc])* $variant,)* }

        impl Reason {
            /// Those that this version knows.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The code as it travels.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            fn code(self) -> Code {
                match self { $(Self::$variant => Code::$code,)* }
            }

            /// The reason that an error carries, if it is one that this version knows.
            pub fn of(status: &Status) -> Option<Self> {
                match status.get_details_error_info()?.reason.as_str() {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    /// The request is wrong, and sending it again will not help.
    Invalid = "INVALID", InvalidArgument;
    /// The label selector cannot be read.
    SelectorInvalid = "SELECTOR_INVALID", InvalidArgument;
    /// The cursor is not one that Outrigger made.
    CursorInvalid = "CURSOR_INVALID", InvalidArgument;
    /// The cursor is older than the feed. List again.
    CursorExpired = "CURSOR_EXPIRED", OutOfRange;
    /// The cursor belongs to another project or to a history that a restore replaced. List again.
    CursorForeign = "CURSOR_FOREIGN", OutOfRange;
    /// What the request names does not exist.
    NotFound = "NOT_FOUND", NotFound;
    /// The name matches in several clusters or namespaces.
    Ambiguous = "AMBIGUOUS", FailedPrecondition;
    /// The name is taken.
    AlreadyExists = "ALREADY_EXISTS", AlreadyExists;
    /// The given revision is stale.
    Conflict = "CONFLICT", Aborted;
    /// The idempotency key started a run with another spec.
    IdempotencyKeyReused = "IDEMPOTENCY_KEY_REUSED", InvalidArgument;
    /// The resource is in a state that forbids this.
    Refused = "REFUSED", FailedPrecondition;
    /// No valid credential was shown.
    Unauthenticated = "UNAUTHENTICATED", Unauthenticated;
    /// The machine was revoked, and is to stop its work.
    Revoked = "REVOKED", Unauthenticated;
    /// The token is held since a restore. It works again if an owner confirms that.
    Held = "HELD", Unauthenticated;
    /// The credential does not allow this.
    Forbidden = "FORBIDDEN", PermissionDenied;
    /// The caller is over a limit. A `google.rpc.RetryInfo` says when to try again.
    TooManyRequests = "TOO_MANY_REQUESTS", ResourceExhausted;
    /// A newer session of the same machine replaced this one.
    Superseded = "SUPERSEDED", Aborted;
    /// The service has not finished starting.
    Starting = "STARTING", Unavailable;
    /// The service is stopping. Another replica may answer.
    Stopping = "STOPPING", Unavailable;
    /// The service cannot reach a writable PostgreSQL.
    DatabaseUnavailable = "DATABASE_UNAVAILABLE", Unavailable;
    /// The database's version, schema or grants are not what the service needs.
    DatabaseUnfit = "DATABASE_UNFIT", Unavailable;
    /// The service needs control for this call, and cannot reach it.
    ControlUnavailable = "CONTROL_UNAVAILABLE", Unavailable;
    /// Control needs another service for this call, and cannot reach it.
    ServiceUnavailable = "SERVICE_UNAVAILABLE", Unavailable;
    /// The machine's node is not connected, or did not answer.
    NodeUnreachable = "NODE_UNREACHABLE", FailedPrecondition;
    /// A fault of the service. Its log has the cause.
    Internal = "INTERNAL", Internal;
}

impl Reason {
    /// An error with this reason.
    pub fn status(self, message: impl Into<String>) -> Status {
        self.with_fields(message, [])
    }

    /// An error with this reason, and a `google.rpc.BadRequest` of `(field, what is wrong with it)`.
    pub fn with_fields(self, message: impl Into<String>, fields: impl IntoIterator<Item = (String, String)>) -> Status {
        let mut details = ErrorDetails::with_error_info(self.as_str(), DOMAIN, HashMap::new());
        for (field, description) in fields {
            details.add_bad_request_violation(field, description);
        }
        Status::with_error_details(self.code(), message, details)
    }
}

/// The `(field, what is wrong with it)` pairs of an error.
pub fn field_violations(status: &Status) -> Vec<(String, String)> {
    let violations = status.get_details_bad_request().map(|request| request.field_violations).unwrap_or_default();
    violations.into_iter().map(|FieldViolation { field, description, .. }| (field, description)).collect()
}

/// A refusal for [`Reason::TooManyRequests`], which says when to try again.
pub fn retry_later(why: impl std::fmt::Display, after: Duration) -> Status {
    let (reason, seconds) = (Reason::TooManyRequests, after.as_secs_f64().ceil().max(1.0) as u64);
    let mut details = ErrorDetails::with_error_info(reason.as_str(), DOMAIN, HashMap::new());
    details.set_retry_info(Some(Duration::from_secs(seconds)));
    Status::with_error_details(reason.code(), format!("{why}; try again in {seconds}s"), details)
}

/// When an error says to try again.
pub fn retry_after(status: &Status) -> Option<Duration> {
    status.get_details_retry_info()?.retry_delay
}
