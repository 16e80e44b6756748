//! Bringing an origin's reply back to the caller, for as long as the caller's token lasts.

use std::{io::Cursor, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use http::{
    HeaderName, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::{rt::TokioIo, server::conn::auto::upgrade::downcast};
use outrigger_access::Grant;
use outrigger_dial::ResetUnlessEnded;
use outrigger_model::kinds::ProviderSpec;
use outrigger_tunnel::bridge;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
};
use tokio_util::either::Either;

use super::{
    Answer, Call, Gateway,
    deliver::Answered,
    heads,
    mount::Mount,
    refusal::Refusal,
    reply::{Reply, Tunnelled},
    rights::{self, Callee},
    stall::Watched,
    tally::Tally,
};

const MACHINE: HeaderName = HeaderName::from_static("outrigger-machine");

pub fn revoked() -> Refusal {
    Refusal::new(StatusCode::UNAUTHORIZED, "the token was revoked while the request waited")
}

/// Ends when a token does, or no longer reaches what it has called. A public provider's request has none.
pub struct Revocation(Option<BoxFuture<'static, ()>>);

impl Revocation {
    pub async fn unless<T>(&mut self, work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        tokio::select! {
            biased;
            done = work => done,
            Some(()) = OptionFuture::from(self.0.as_mut()) => Err(revoked()),
        }
    }
}

/// TLS tells a break from an end by itself.
fn showing_breaks(connection: Upgraded) -> impl AsyncRead + AsyncWrite {
    match downcast::<TokioIo<TcpStream>>(connection) {
        Ok(plain) => {
            let (reader, writer) = tokio::io::split(ResetUnlessEnded::from(plain.io.into_inner()));
            Either::Left(tokio::io::join(Cursor::new(plain.read_buf).chain(reader), writer))
        }
        Err(secured) => Either::Right(TokioIo::new(secured)),
    }
}

/// How a reply is to reach its caller.
pub struct Return<'a> {
    /// Absent for a machine's port, and for a cluster.
    pub provider: Option<&'a ProviderSpec>,
    /// The part of the path that chose the provider.
    pub prefix: &'a str,
    /// Whether other providers answer on this host too.
    pub is_shared: bool,
    pub upgrade: &'a str,
    pub revocation: Revocation,
    pub tally: Tally,
}

impl Gateway {
    pub(super) fn revocation(&self, grant: Option<&Arc<Grant>>, callees: Vec<Callee>) -> Revocation {
        Revocation(grant.map(|grant| rights::withdrawn(self.edge.clone(), grant.clone(), callees).boxed()))
    }

    /// How long a caller may keep a request standing still. Only where slots are scarce does that harm another.
    pub(super) fn patience_at(&self, provider: &ProviderSpec) -> Option<Duration> {
        provider.capacity.map(|_| self.stall_timeout)
    }

    pub(super) fn carry_back(&self, mut call: Call, answered: Answered, way: Return<'_>) -> Answer {
        let Answered { seat, slot, head, start, body, sender, upload } = answered;
        let Return { provider, prefix, is_shared, upgrade, revocation: Revocation(revoked), mut tally } = way;
        call.step.set("outrigger.provider", || seat.provider.to_string());
        let url = provider.map_or("", |spec| &spec.url);
        let mount = Mount { url, host: heads::host(&call.parts), prefix, path: call.parts.uri.path(), is_shared };
        let response = heads::response(head, upgrade, &mount);
        tally.answered(response.as_ref().map_or(StatusCode::BAD_GATEWAY, http::Response::status));
        let mut response = response.map_err(|broken| Refusal::new(StatusCode::BAD_GATEWAY, broken.to_string()))?;
        let headers = response.headers_mut();
        headers.remove(MACHINE);
        if provider.is_some_and(|spec| !spec.public) {
            headers.extend(
                self.edge.directory.machine_name(seat.machine).and_then(|name| Some((MACHINE, name.parse().ok()?))),
            );
        }
        if let Some(meter) = &mut tally.meter
            && meter.begin(headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default())
        {
            headers.remove(CONTENT_LENGTH);
        }

        let switch = sender
            .zip(call.parts.extensions.remove::<OnUpgrade>())
            .filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let Some((mut sender, upgraded)) = switch else {
            let reply = Tunnelled {
                start,
                body,
                revoked,
                _upload: upload,
                _slot: slot,
                tally,
                trailers: None,
                _permit: call.permit,
                _share: call.share,
            };
            let reply = Reply::tunnelled(reply, &self.edge.lifecycle.tasks);
            return Ok(response.map(|()| match provider.and_then(|spec| self.patience_at(spec)) {
                Some(patience) => Reply::Watched(Watched::new(reply, patience)),
                None => reply,
            }));
        };
        drop(tally);
        let (edge, permit) = (self.edge.clone(), (call.permit, call.share));
        self.edge.lifecycle.tasks.spawn(async move {
            let _held = (slot, permit);
            let Ok(connection) = upgraded.await else { return };
            tokio::select! {
                _ = bridge(showing_breaks(connection), &mut sender, body) => {}
                Some(()) = OptionFuture::from(revoked) => {}
                () = edge.last_call() => {}
            }
        });
        Ok(response.map(|()| Reply::own("")))
    }
}
