//! Traces, logs and metrics, as a collector and Prometheus get them.

use std::{
    collections::BTreeSet,
    fs,
    process::Command,
    sync::{Arc, Mutex},
};

use axum::{Router, routing::any};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use http::HeaderMap;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::any_value::Value,
};
use outrigger_client::Kind;
use outrigger_e2e::{Origin, Process, SERVICES, Stack, eventually, send, until};
use prost::Message;
use tonic::{Request, Response, Status};

use crate::manifest;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring");

#[derive(Clone, Debug)]
struct Span {
    service: String,
    name: String,
    trace: String,
    id: String,
    parent: String,
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

impl Collector {
    /// Takes OTLP over gRPC and over HTTP, on one port.
    async fn start() -> (Self, Origin) {
        let collector = Self::default();
        let own = collector.clone();
        let http = any(async move |body: Bytes| own.keep(Message::decode(body).unwrap()));
        let router =
            Router::new().route("/v1/traces", http).fallback_service(TraceServiceServer::new(collector.clone()));
        (collector, Origin::serve(router).await)
    }

    fn keep(&self, request: ExportTraceServiceRequest) {
        for batch in request.resource_spans {
            let name = batch.resource.unwrap().attributes.into_iter().find(|pair| pair.key == "service.name");
            let Some(Value::StringValue(service)) = name.unwrap().value.unwrap().value else { panic!("no name") };
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
                service: service.clone(),
                name: span.name,
                trace: HEXLOWER.encode(&span.trace_id),
                id: HEXLOWER.encode(&span.span_id),
                parent: HEXLOWER.encode(&span.parent_span_id),
            });
            self.0.lock().unwrap().extend(spans);
        }
    }

    /// The spans from a trace's root down to the one that `last` picks.
    async fn path_to(&self, last: impl Fn(&Span) -> bool) -> Vec<Span> {
        eventually("every span has arrived", async || {
            let spans = self.0.lock().unwrap().clone();
            let mut path = vec![spans.iter().find(|span| last(span))?.clone()];
            while !path[0].parent.is_empty() {
                let is_parent = |span: &&Span| span.id == path[0].parent && span.trace == path[0].trace;
                path.insert(0, spans.iter().find(is_parent)?.clone());
            }
            Some(path)
        })
        .await
    }
}

fn named_by(traceparent: &str) -> impl Fn(&Span) -> bool {
    move |span| traceparent.trim() == format!("00-{}-{}-01", span.trace, span.id)
}

fn services(path: &[Span]) -> Vec<&str> {
    let mut services: Vec<_> = path.iter().map(|span| span.service.as_str()).collect();
    services.dedup();
    services
}

/// A provider that answers with the `traceparent` that it was sent.
async fn mirror(stack: &Stack) -> Origin {
    let answer = async |headers: HeaderMap| headers.get("traceparent").map_or(Vec::new(), |it| it.as_bytes().to_vec());
    let origin = Origin::serve(Router::new().fallback(answer)).await;
    stack.apply(&manifest("Provider", "name: web", &format!("url: '{}'", origin.url))).await.ok();
    stack.reaches(Kind::Provider, "web", "Ready").await;
    origin
}

#[tokio::test]
async fn one_trace_follows_a_run_through_four_processes_and_another_a_tunnelled_request() {
    let (collector, server) = Collector::start().await;
    let settings = [("OTEL_EXPORTER_OTLP_ENDPOINT", server.url.as_str()), ("OTEL_BSP_SCHEDULE_DELAY", "50")];
    let stack = Stack::start_with(&[], &settings).await;

    let mut run = stack.command(&["run", "--", "printenv", "TRACEPARENT"]);
    run.envs(settings).env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf");
    // The job waits for nothing, so the CLI's own span leaves as it exits.
    let seen = Process::start(&mut run).finish().await.ok();
    let path = collector.path_to(named_by(&seen)).await;
    assert_eq!(services(&path), ["outrigger", "outrigger-control", "outrigger-agent"], "{path:#?}");
    assert_eq!(path[0].name, "outrigger run");
    let path = collector.path_to(|span| span.trace == path[0].trace && span.name == "record").await;
    assert_eq!(services(&path), ["outrigger", "outrigger-control", "outrigger-agent", "outrigger-worker-ingress"]);

    let _origin = mirror(&stack).await;
    let seen = send(stack.request("GET", "/p/web/"), "").await.unwrap().text();
    assert_eq!(services(&collector.path_to(named_by(&seen)).await), ["outrigger-node-edge", "outrigger-agent"]);
}

#[tokio::test]
async fn a_callers_trace_reaches_the_job_and_the_json_logs_with_no_collector() {
    let stack = Stack::start_with(&[], &[("CONTROL__LOG__FORMAT", "json")]).await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let traced = async |arguments: &[&str]| {
        Process::start(stack.command(arguments).env("TRACEPARENT", parent)).finish().await.ok()
    };
    assert_eq!(traced(&["run", "--", "printenv", "TRACEPARENT"]).await.trim(), parent);

    traced(&["revoke", "local"]).await;
    until("control logs the trace", async || {
        let log = stack.read("logs/control.log");
        let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.any(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["trace_id"] == parent[3..35])
    })
    .await;
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_nothing() {
    let silent = Origin::serve(Router::new().fallback(std::future::pending::<()>)).await;
    // Whatever waited for an export would wait for an hour.
    let settings = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", silent.url.as_str()),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
        ("OTEL_BSP_EXPORT_TIMEOUT", "3600000"),
        ("OTEL_BSP_SCHEDULE_DELAY", "1"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "2"),
    ];
    let mut stack = Stack::start_with(&[], &settings).await;
    let _origin = mirror(&stack).await;
    for _ in 0..5 {
        let run = Process::start(stack.command(&["run", "--", "echo", "on"]).envs(settings)).finish().await;
        assert_eq!((run.ok().as_str(), run.stderr.contains("span")), ("on\n", false));
        assert_eq!(send(stack.request("GET", "/p/web/"), "").await.unwrap().status, 200);
    }
    let mut unusable = stack.command(&["get", "runs"]);
    unusable.envs(settings).env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
    Process::start(&mut unusable).finish().await.failed(0, "no traces are sent");
    stack.dev.stop(nix::sys::signal::Signal::SIGTERM).await.ok();
}

async fn promtool(command: &mut Command) -> String {
    Process::start(command.current_dir(MONITORING)).finish().await.ok()
}

/// The names of the metrics that a text holds or asks for.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words.filter(|word| word.starts_with("outrigger_")).collect()
}

#[tokio::test]
async fn promtool_accepts_the_metrics_the_rules_and_the_dashboard_and_those_ask_only_for_what_is_served() {
    let stack = Stack::start().await;
    let _origin = mirror(&stack).await;
    send(stack.request("GET", "/p/web/"), "").await.unwrap();
    stack.cli(&["run", "--", "true"]).await.ok();
    stack.detach(&["--machine", "absent"], "true").await;

    let mut served = String::new();
    for service in SERVICES {
        let url = stack.fact(&format!("/processes/{service}/admin")) + "/metrics";
        let text = send(http::Request::get(url), "").await.unwrap().text();
        let file = fs::File::open(stack.write("metrics", &text)).unwrap();
        promtool(Command::new("promtool").args(["check", "metrics"]).stdin(file)).await;
        served += &text;
    }
    for line in [
        "outrigger_runs_queued 1",
        "outrigger_machines{phase=\"Online\"} 1",
        "outrigger_attempts_ended_total{outcome=\"Succeeded\"} 1",
        "outrigger_gateway_requests_total{status=\"2xx\"} 1",
        "outrigger_worker_sessions 1",
        "outrigger_node_sessions 1",
    ] {
        assert!(served.lines().any(|found| found == line), "no {line} in\n{served}");
    }
    assert!(!served.contains("absent") && !served.contains("\"local\""), "a label holds a name:\n{served}");

    promtool(Command::new("promtool").args(["check", "rules", "alerts.yaml"])).await;
    promtool(Command::new("promtool").args(["test", "rules", "alerts.test.yaml"])).await;
    let [rules, dashboard] =
        ["alerts.yaml", "dashboard.json"].map(|name| fs::read_to_string(format!("{MONITORING}/{name}")).unwrap());
    for asked in [&rules, &dashboard] {
        assert_eq!(&metric_names(asked) - &metric_names(&served), BTreeSet::new());
    }

    let dashboard: serde_json::Value = serde_json::from_str(&dashboard).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m"))
        .enumerate()
        .map(|(index, query)| serde_json::json!({"record": format!("panel:{index}"), "expr": query}))
        .collect();
    let file =
        stack.write("queries.json", serde_json::json!({"groups": [{"name": "a", "rules": queries}]}).to_string());
    promtool(Command::new("promtool").args(["check", "rules", &file])).await;
}
