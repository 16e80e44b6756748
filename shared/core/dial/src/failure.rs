//! Why a machine's session with a service ended, or did not begin.

use tonic::Status;

use crate::{explain, is_transient};

#[derive(Debug)]
pub struct Failure {
    pub reason: String,
    /// The service is away or slow. Nothing says that a certificate or a key is at fault.
    pub is_outage: bool,
}

impl Failure {
    pub fn outage(reason: &str) -> Self {
        Self { reason: reason.into(), is_outage: true }
    }

    pub fn other(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), is_outage: false }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let reason = explain(&status);
        // Of a TLS error, h2 passes on only the text.
        let is_of_tls = ["certificate", "fatal alert"].iter().any(|words| reason.contains(words));
        Self { is_outage: is_transient(&status) && !is_of_tls, reason }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use rustls::{AlertDescription, CertificateError, Error};

    use super::*;

    #[test]
    fn only_a_service_that_is_away_is_an_outage() {
        let is_outage = |error: io::Error| Failure::from(Status::from_error(error.into())).is_outage;
        assert!(is_outage(io::ErrorKind::ConnectionRefused.into()) && is_outage(io::ErrorKind::TimedOut.into()));
        assert!(!is_outage(io::Error::other(Error::AlertReceived(AlertDescription::CertificateExpired))));
        assert!(!is_outage(io::Error::other(Error::InvalidCertificate(CertificateError::UnknownIssuer))));
        assert!(Failure::from(Status::unavailable("it is starting")).is_outage);
        assert!(!Failure::from(Status::unauthenticated("who?")).is_outage);
    }
}
