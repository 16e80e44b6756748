//! `/livez` and `/readyz`. An outage of Outrigger makes the operator unready, and is no reason to start it again.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Context;
use http::{Request, Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use outrigger_runtime::config::Listen;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

const MAX_CONNECTIONS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(5);

/// Why each part is not ready, unless it is.
pub struct Health {
    control: Mutex<Option<String>>,
    pub edge: Mutex<Option<String>>,
    has_reported: CancellationToken,
}

impl Health {
    pub fn new(has_node: bool) -> Arc<Self> {
        let starting = || "it is starting".to_owned();
        Arc::new(Self {
            control: Some(starting()).into(),
            edge: has_node.then(starting).into(),
            has_reported: CancellationToken::new(),
        })
    }

    /// Why control has no report. It is logged when it changes.
    pub fn trouble(&self, why: String) {
        if self.control.lock().replace(why.clone()).as_ref() != Some(&why) {
            tracing::warn!("the operator is not connected, and keeps trying: {why}");
        }
    }

    pub fn note_reported(&self) {
        *self.control.lock() = None;
        self.has_reported.cancel();
    }

    /// Does some work only once control has taken this for the right cluster.
    pub async fn once_reported<T>(&self, work: impl Future<Output = T>) -> T {
        self.has_reported.cancelled().await;
        work.await
    }

    fn answer(&self, path: &str) -> Response<String> {
        let mut parts = [("control", &self.control), ("the edge", &self.edge)].into_iter();
        let trouble = parts.find_map(|(name, why)| Some(format!("not connected to {name}: {}", why.lock().as_ref()?)));
        let (status, body) = match (path, trouble) {
            ("/livez", _) => (StatusCode::OK, json!({"alive": true})),
            ("/readyz", None) => (StatusCode::OK, json!({"ready": true})),
            ("/readyz", Some(why)) => (StatusCode::SERVICE_UNAVAILABLE, json!({"ready": false, "message": why})),
            _ => (StatusCode::NOT_FOUND, json!({"message": "the probes are /livez and /readyz"})),
        };
        let mut response = Response::new(body.to_string());
        *response.status_mut() = status;
        response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
        response
    }
}

/// It shares a task with the operator's loops, so it falls silent if one of those hangs that.
pub async fn serve(admin: Option<Listen>, health: Arc<Health>) -> anyhow::Result<Infallible> {
    let Some(Listen { listen }) = admin else { return std::future::pending().await };
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen} (admin.listen)"))?;
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        // Callers that say nothing must not be able to keep the kubelet out.
        if connections.len() >= MAX_CONNECTIONS {
            connections = JoinSet::new();
        }
        let health = health.clone();
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(health.answer(request.uri().path())))
        });
        connections.spawn(timeout(
            PATIENCE,
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service),
        ));
    }
}
