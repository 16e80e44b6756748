//! The service's metrics, whose names start with `outrigger_`.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Clone)]
pub struct Metrics {
    registry: Arc<Mutex<Registry>>,
    ready: Gauge,
    in_flight: Gauge,
    calls: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            registry: Arc::new(Mutex::new(Registry::with_prefix("outrigger"))),
            ready: Gauge::default(),
            in_flight: Gauge::default(),
            calls: Family::default(),
            durations: Family::new_with_constructor(Self::seconds),
        };
        metrics.register("calls_in_flight", "Calls that a stop would wait for", metrics.in_flight.clone());
        metrics.register("ready", "Whether the service admits requests", metrics.ready.clone());
        metrics.register(
            "grpc_calls",
            "gRPC calls, by method and by the code of their first answer",
            metrics.calls.clone(),
        );
        metrics.register("grpc_call_duration_seconds", "Time to a gRPC call's first answer", metrics.durations.clone());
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

    pub(crate) fn record_call(&self, method: &'static str, code: &'static str, took: Duration) {
        self.calls.get_or_create(&[("method", method), ("code", code)]).inc();
        self.durations.get_or_create(&[("method", method)]).observe(took.as_secs_f64());
    }

    pub(crate) fn render(&self, admission: &crate::Admission) -> String {
        self.ready.set(admission.evidence().is_ok().into());
        self.in_flight.set(admission.in_flight() as i64);
        let mut text = String::new();
        encode(&mut text, &self.registry.lock()).expect("writing to a string cannot fail");
        text
    }
}
