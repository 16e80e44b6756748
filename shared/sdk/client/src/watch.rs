//! Following changes.

use std::time::Duration;

use async_stream::try_stream;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use outrigger_dial::Backoff;
pub use outrigger_model::views::{Event, EventType};
use outrigger_proto::v1::{WatchRequest, WatchResponse, watch_service_client::WatchServiceClient};
use tokio::time::Instant;
use tonic::{Request, Streaming};

use crate::{Client, Error, Filter, Reason, Reference, Resource, Result, Role, answer, bearer};

impl Client {
    /// Watch is shown only a viewer's token. `renew` drops the one that was last traded for.
    async fn open_watch(&self, request: WatchRequest, renew: bool) -> Result<Streaming<WatchResponse>> {
        let mut request = Request::new(request);
        let mut viewer = self.shared.viewer.lock().await;
        let token = match viewer.take().filter(|(_, until)| !renew && Instant::now() < *until) {
            Some(token) => token,
            None => match self.exchange_token(Role::Viewer).await {
                Ok((secret, ttl)) => (bearer(&secret)?, Instant::now() + ttl / 2),
                // A lesser token cannot be traded, and is a viewer's already if it can watch at all.
                Err(error) if error.reason() == Some(Reason::Refused) => {
                    (self.shared.authorization.clone(), Instant::now())
                }
                Err(error) => return Err(error),
            },
        };
        request.metadata_mut().insert("authorization", viewer.insert(token).0.clone());
        drop(viewer);
        answer(WatchServiceClient::new(self.shared.watch.clone()).watch(request)).await
    }

    /// The current resources, a bookmark, and then every change; with `since`, only the changes after that cursor.
    ///
    /// Once it has begun, it resumes by itself after a break, and gives nothing twice. It ends with an error
    /// if its cursor has expired or its token is revoked.
    pub fn watch(&self, filter: &Filter, since: Option<&str>) -> BoxStream<'static, Result<Event>> {
        let client = self.clone();
        let mut request = WatchRequest { filter: self.filter(filter), since: since.unwrap_or_default().to_owned() };
        let events = try_stream! {
            let (mut backoff, mut begun, mut renew) = (Backoff::up_to(Duration::from_secs(2)), false, false);
            let mut is_cut_off = false;
            let mut notice = |error: Option<&Error>| {
                if std::mem::replace(&mut is_cut_off, error.is_some()) != is_cut_off {
                    client.on_watch_break.iter().for_each(|notice| notice(error));
                }
            };
            loop {
                let error = match client.open_watch(request.clone(), renew).await {
                    Err(error) => {
                        if begun && error.is_transient() {
                            notice(Some(&error));
                        }
                        error
                    }
                    Ok(mut responses) => {
                        notice(None);
                        backoff.connected();
                        (begun, renew) = (true, false);
                        // A list cannot be resumed, so none of it is given until it is whole.
                        let mut pending = Vec::new();
                        loop {
                            match responses.message().await {
                                Ok(Some(response)) => pending.extend(response.events),
                                Ok(None) => break Error::unreachable("the stream ended"),
                                Err(status) => break status.into(),
                            }
                            if let Some(last) = pending.last().filter(|last| !last.cursor.is_empty()) {
                                request.since.clone_from(&last.cursor);
                                for wire in std::mem::take(&mut pending) {
                                    yield Event::try_from(wire)?;
                                }
                            }
                        }
                    }
                };
                if error.reason() == Some(Reason::Unauthenticated) && !renew {
                    renew = true;
                } else if begun && error.is_transient() {
                    backoff.wait().await;
                } else {
                    Err(error)?;
                }
            }
        };
        events.boxed()
    }

    /// Waits until `wanted` accepts a resource, or its absence, and gives what it accepted.
    pub async fn wait(
        &self,
        reference: &Reference,
        mut wanted: impl FnMut(Option<&Resource>) -> bool,
    ) -> Result<Option<Resource>> {
        let cursor = self.page(&reference.filter, 1, None).await?.cursor;
        let mut current = match self.get(reference).await {
            Err(error) if error.reason() == Some(Reason::NotFound) => None,
            found => Some(found?),
        };
        // Of a name that is in one place now, only that place counts.
        let place = current.as_ref().map(|found| (found.metadata.cluster.clone(), found.metadata.namespace.clone()));
        let seen = current.as_ref().map_or(0, |found| found.metadata.revision);
        let mut events = self.watch(&reference.filter, Some(&cursor));
        while !wanted(current.as_ref()) {
            current = loop {
                let event = events.try_next().await?.ok_or_else(|| Error::unreachable("the watch ended"))?;
                let Some(object) =
                    event.object.filter(|object| object.metadata.name == reference.name && event.revision > seen)
                else {
                    continue;
                };
                if place.as_ref().is_none_or(|(cluster, namespace)| {
                    (cluster, namespace) == (&object.metadata.cluster, &object.metadata.namespace)
                }) {
                    break Some(object).filter(|_| event.r#type != EventType::Deleted);
                }
            };
        }
        Ok(current)
    }
}
