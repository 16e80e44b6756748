//! Sending spans to a collector, as the standard `OTEL_*` variables say.
//!
//! Spans wait in a bounded queue, and leave from threads of their own. A collector that is slow or dead costs only spans.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::bail;
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use outrigger_identity::tls;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::ClientTlsConfig;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{Log, step::EXPORTING};

/// How long a process that exits waits for its last spans to leave.
const LAST_FLUSH: Duration = Duration::from_millis(500);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it sends the spans that still wait.
#[must_use]
pub struct Telemetry(Option<SdkTracerProvider>);

impl Drop for Telemetry {
    fn drop(&mut self) {
        let _ = self.0.take().map(|provider| provider.shutdown_with_timeout(LAST_FLUSH));
    }
}

/// Sets up the logs of this process, if it has any, and its traces, if a collector is named.
pub fn start(program: &'static str, log: Option<&Log>) -> anyhow::Result<Telemetry> {
    // The variables may be meant for other programs on this machine, so a value that we cannot use stops nothing.
    let (provider, fault) = provider(program).map_or_else(|fault| (None, Some(fault)), |provider| (provider, None));
    let spans = provider.as_ref().map(|provider| {
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("outrigger"));
        let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        layer.with_filter(Targets::new().with_target("outrigger", Level::INFO))
    });
    tracing_subscriber::registry().with(log.map(Log::layer).transpose()?).with(spans).try_init()?;
    EXPORTING.store(provider.is_some(), Ordering::Relaxed);
    match (fault, log) {
        (Some(fault), Some(_)) => tracing::warn!("no traces are sent, because of the OTEL_* variables: {fault:#}"),
        (Some(fault), None) => eprintln!("warning: no traces are sent, because of the OTEL_* variables: {fault:#}"),
        (None, _) => {}
    }
    Ok(Telemetry(provider))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The setting for traces, else that for every signal.
fn otlp(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

fn provider(program: &'static str) -> anyhow::Result<Option<SdkTracerProvider>> {
    let is = |name, value: &str| variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value));
    let endpoint = otlp("ENDPOINT").filter(|_| !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_TRACES_EXPORTER", "none"));
    let Some(endpoint) = endpoint else { return Ok(None) };

    // It must outlive every span, and so lasts as long as the process.
    let runtime = &*Box::leak(Box::new(Builder::new_multi_thread().worker_threads(1).enable_all().build()?));
    let _entered = runtime.enter();
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let inner = match otlp("PROTOCOL").map(|protocol| protocol.to_ascii_lowercase()).as_deref() {
        None | Some("grpc") if endpoint.starts_with("https://") => {
            let tls = ClientTlsConfig::new().with_native_roots();
            builder.with_tonic().with_protocol(Protocol::Grpc).with_tls_config(tls).build()?
        }
        None | Some("grpc") => builder.with_tonic().with_protocol(Protocol::Grpc).build()?,
        Some("http/protobuf") => {
            let tls = hyper_rustls::HttpsConnectorBuilder::new().with_tls_config(tls::web_client(tls::system_roots())?);
            let timeout = otlp("TIMEOUT").and_then(|ms| ms.parse().ok()).map_or(DEFAULT_TIMEOUT, Duration::from_millis);
            let client = HyperClient::new(tls.https_or_http().enable_http1().build(), timeout, None);
            builder.with_http().with_http_client(client).build()?
        }
        Some(other) => bail!("the protocol {other:?} is not grpc or http/protobuf"),
    };

    let resource = Resource::builder_empty()
        .with_service_name(program)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)));
    let exporter = Exporter { inner, runtime, failing: AtomicBool::new(false) };
    Ok(Some(SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build()))
}

/// The SDK calls it on a plain thread, and its clients need tokio.
#[derive(Debug)]
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    runtime: &'static Runtime,
    failing: AtomicBool,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.inner.export(batch));
        match (&result, self.failing.swap(result.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => tracing::warn!("spans are dropped until the collector takes them again: {error}"),
            (Ok(()), true) => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
