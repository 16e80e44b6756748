//! The service's metrics, whose names start with `outrigger_`. No label takes values that users choose without a bound.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

/// A gauge that cannot be read in this time keeps its last value.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub type Labels<const N: usize> = [(&'static str, &'static str); N];
type Reader = Box<dyn Fn() -> BoxFuture<'static, ()> + Send>;

#[derive(Clone)]
pub struct Metrics {
    registry: Arc<Mutex<Registry>>,
    readers: Arc<Mutex<Vec<Reader>>>,
    ready: Gauge,
    in_flight: Gauge,
    tasks: Gauge,
    calls: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
    expiries: Family<Labels<1>, Gauge>,
}

/// Counts on a gauge for as long as it lives.
pub struct Counted(Gauge);

impl Counted {
    pub fn on(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            registry: Arc::new(Mutex::new(Registry::with_prefix("outrigger"))),
            readers: Arc::default(),
            ready: Gauge::default(),
            in_flight: Gauge::default(),
            tasks: Gauge::default(),
            calls: Family::default(),
            durations: Family::new_with_constructor(Self::seconds),
            expiries: Family::default(),
        };
        metrics.register("calls_in_flight", "Calls that a stop would wait for", metrics.in_flight.clone());
        metrics.register("tasks", "Asynchronous tasks that are alive", metrics.tasks.clone());
        metrics.register("ready", "Whether the service admits requests", metrics.ready.clone());
        metrics.register(
            "grpc_calls",
            "gRPC calls, by method and by the code of their first answer",
            metrics.calls.clone(),
        );
        metrics.register("grpc_call_duration_seconds", "Time to a gRPC call's first answer", metrics.durations.clone());
        metrics.register(
            "certificate_expiry_timestamp_seconds",
            "When a certificate that the service shows or is issued under expires",
            metrics.expiries.clone(),
        );
        metrics
    }
}

impl Metrics {
    /// A histogram from a quarter of a millisecond to a minute.
    pub fn seconds() -> Histogram {
        Histogram::new(exponential_buckets(0.00025, 4.0, 10))
    }

    pub fn register<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.registry.lock().register(name, help, metric.clone());
        metric
    }

    pub fn gauge(&self, name: &str, help: &str) -> Gauge {
        self.register(name, help, Gauge::default())
    }

    /// Has gauges set just before they are read, so that they cost nothing while no one looks.
    pub fn on_scrape<F: Future<Output = ()> + Send + 'static>(&self, read: impl Fn() -> F + Send + 'static) {
        self.readers.lock().push(Box::new(move || read().boxed()));
    }

    pub(crate) fn record_call(&self, method: &'static str, code: &'static str, took: Duration) {
        self.calls.get_or_create(&[("method", method), ("code", code)]).inc();
        self.durations.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    }

    /// For the first certificate in `pem`.
    pub(crate) fn record_expiry(&self, certificate: &'static str, pem: &str) {
        let chain = outrigger_identity::tls::certificates(pem).unwrap_or_default();
        if let Some(expires) = chain.first().and_then(|leaf| outrigger_identity::expiry(leaf)) {
            let seconds = expires.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
            self.expiries.get_or_create(&[("certificate", certificate)]).set(seconds as i64);
        }
    }

    pub(crate) async fn render(&self, admission: &crate::Admission) -> String {
        let reads: Vec<_> = self.readers.lock().iter().map(|read| read()).collect();
        let _ = tokio::time::timeout(READ_TIMEOUT, futures::future::join_all(reads)).await;
        self.ready.set(admission.evidence().is_ok().into());
        self.in_flight.set(admission.in_flight() as i64);
        self.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        let mut text = String::new();
        encode(&mut text, &self.registry.lock()).expect("writing to a string cannot fail");
        text
    }
}
