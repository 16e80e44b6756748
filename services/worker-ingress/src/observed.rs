//! What the ingress tells metrics and traces of the work that passes it.

use outrigger_proto::v1::{Batch, Receipt, Report, Signed, end::Outcome, verdict};
use outrigger_runtime::{Labels, Metrics};
use outrigger_telemetry::{TraceStep, is_exporting, step};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prost::Message;

pub struct Observed {
    pub sessions: Gauge,
    ends: Family<Labels<1>, Counter>,
}

/// The ends in some reports, while they are being recorded.
pub struct Ends(Vec<(Outcome, Option<TraceStep>)>);

impl Observed {
    pub fn new(metrics: &Metrics) -> Self {
        Self {
            sessions: metrics.gauge("worker_sessions", "Workers that are connected to this replica"),
            ends: metrics.register("attempts_ended", "Attempts whose end a worker reported", Family::default()),
        }
    }

    pub fn recorded(&self, Ends(ends): Ends, receipts: &[Receipt]) {
        for ((outcome, _step), verdict) in ends.into_iter().zip(receipts.iter().flat_map(|receipt| &receipt.ends)) {
            if verdict.kind() == verdict::Kind::Accepted {
                self.ends.get_or_create(&[("outcome", outrigger_db::reports::phase(outcome).as_str())]).inc();
            }
        }
    }
}

impl Ends {
    pub fn of(reports: &[Report]) -> Self {
        let ends = reports
            .iter()
            .flat_map(|report| &report.ends)
            .map(|end| (end.outcome(), (!end.traceparent.is_empty()).then(|| step!(&end.traceparent, "record"))));
        Self(ends.collect())
    }
}

/// A step for each assignment of a batch, which the ingress has no other reason to read.
pub fn offered(batch: &Signed, machine: &str) -> Vec<TraceStep> {
    let batch = is_exporting().then(|| Batch::decode(batch.payload.clone()).ok()).flatten().unwrap_or_default();
    let traced = batch.assignments.iter().filter(|assignment| !assignment.traceparent.is_empty());
    traced.map(|one| step!(&one.traceparent, "offer", outrigger.run = one.run, outrigger.machine = machine)).collect()
}
