//! Watches, as server-sent events. Control asks the watch service, with a lesser token than the caller's.

use std::{collections::BTreeSet, time::Duration};

use async_stream::{stream, try_stream};
use futures::{
    StreamExt,
    stream::{BoxStream, select_all},
};
use outrigger_model::{Kind, kinds::to_json, views::Event};
use outrigger_proto::{
    Reason,
    v1::{self, ExchangeTokenRequest, ListRequest, WatchRequest, watch_service_client::WatchServiceClient},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Status, metadata::AsciiMetadataValue};

use super::{
    call::Call,
    output::Events,
    problem::{Problem, Result},
};

const CHANGES_EVERY: Duration = Duration::from_millis(500);
const KEEP_ALIVE: Duration = Duration::from_secs(15);

type Batches = BoxStream<'static, Result<Vec<v1::Event>, Status>>;

async fn viewer_token(call: &Call) -> Result<AsciiMetadataValue, Status> {
    let header =
        match call.access().exchange_token(ExchangeTokenRequest { role: "viewer".into(), target: String::new() }).await
        {
            Ok(lesser) => format!("Bearer {}", lesser.into_inner().secret),
            // A lesser token cannot be traded, and is a viewer's already if it can watch at all.
            Err(status) if Reason::of(&status) == Some(Reason::Refused) => {
                call.header("authorization").unwrap_or_default().into()
            }
            Err(status) => return Err(status),
        };
    header.parse().map_err(|_| outrigger_runtime::grpc::unauthenticated())
}

/// It goes on with a new lesser token when one expires, and ends only with an error.
async fn follow(call: Call, token: AsciiMetadataValue, mut wanted: WatchRequest) -> Result<Batches, Status> {
    let open = async |call: &Call, token, wanted: &WatchRequest| {
        let mut request = Request::new(wanted.clone());
        request.metadata_mut().insert("authorization", token);
        WatchServiceClient::new(call.api.watch.clone()).watch(request).await.map(tonic::Response::into_inner)
    };
    let mut responses = open(&call, token, &wanted).await?;
    Ok(Box::pin(try_stream! {
        loop {
            let next = tokio::select! {
                next = responses.message() => next,
                cause = call.api.admission.withdrawn() => Err(cause.status()),
            };
            match next {
                Ok(Some(response)) => {
                    if let Some(last) = response.events.iter().rfind(|event| !event.cursor.is_empty()) {
                        wanted.since.clone_from(&last.cursor);
                    }
                    yield response.events;
                }
                Err(status) if status.code() == tonic::Code::Unauthenticated && !wanted.since.is_empty() => {
                    responses = open(&call, viewer_token(&call).await?, &wanted).await?;
                }
                Ok(None) => Err(Reason::ServiceUnavailable.status("the watch service ended the stream"))?,
                Err(status) => Err(status)?,
            }
        }
    }))
}

fn last_event(problem: impl Into<Problem>) -> String {
    format!("event: error\ndata: {}\n\n", to_json(&problem.into()))
}

fn event(wire: v1::Event) -> Result<String> {
    let event = Event::try_from(wire)?;
    let id = event.cursor.as_ref().map(|cursor| format!("id: {cursor}\n")).unwrap_or_default();
    Ok(format!("{id}data: {}\n\n", to_json(&event)))
}

pub async fn events(call: Call, filter: v1::Filter, since: String) -> Result<Events> {
    let token = viewer_token(&call).await?;
    let mut batches = follow(call, token, WatchRequest { filter: Some(filter), since }).await?;
    Ok(Events(Box::pin(stream! {
        while let Some(batch) = batches.next().await {
            match batch.map_err(Problem::from).and_then(|batch| batch.into_iter().map(event).collect()) {
                Ok(text) => yield text,
                Err(problem) => {
                    yield last_event(problem);
                    break;
                }
            }
        }
    })))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangesQuery {
    /// With commas between them, as in `runs,machines`.
    kinds: String,
}

/// For a page that reads again whatever has changed. Its first event names no kind, and comes once nothing can be missed.
pub async fn changes(call: Call, query: ChangesQuery, _: ()) -> Result<Events> {
    let kinds: BTreeSet<Kind> =
        query.kinds.split(',').map(str::parse).collect::<Result<_, _>>().map_err(Problem::malformed)?;
    if kinds.len() > Kind::ALL.len() {
        return Err(Problem::malformed(format!("name {} kinds at most", Kind::ALL.len())));
    }
    let filter = |kind: Kind| {
        Some(v1::Filter { project: call.project.clone(), kind: kind.to_string(), ..v1::Filter::default() })
    };
    let any_page =
        ListRequest { filter: kinds.first().copied().and_then(filter), page_size: 1, ..ListRequest::default() };
    let (since, token) = (call.resources().list(any_page).await?.into_inner().cursor, viewer_token(&call).await?);
    let mut watches = Vec::new();
    for kind in kinds {
        let batches =
            follow(call.clone(), token.clone(), WatchRequest { filter: filter(kind), since: since.clone() }).await?;
        let has_change = |batch: Vec<v1::Event>| batch.iter().any(|event| event.object.is_some());
        watches.push(batches.map(move |batch| batch.map(|batch| has_change(batch).then(|| kind.to_string()))));
    }
    let mut watches = select_all(watches);
    Ok(Events(Box::pin(stream! {
        let mut changed = BTreeSet::<String>::new();
        loop {
            yield format!("data: {}\n\n", json!({"kinds": std::mem::take(&mut changed)}));
            let told = Instant::now();
            loop {
                let due = told + if changed.is_empty() { KEEP_ALIVE } else { CHANGES_EVERY };
                match timeout_at(due, watches.next()).await {
                    Ok(Some(Err(status))) => {
                        yield last_event(status);
                        return;
                    }
                    Ok(Some(Ok(kind))) if Instant::now() < due => changed.extend(kind),
                    Ok(Some(Ok(kind))) => break changed.extend(kind),
                    Ok(None) | Err(_) => break,
                }
            }
        }
    })))
}
