//! States and counts.

use std::collections::BTreeMap;

use outrigger_proto::v1::{self, service_status::State};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Time, time};

#[derive(Serialize, JsonSchema)]
pub struct Service {
    pub name: String,
    /// ready, unavailable or stopped.
    pub state: &'static str,
    /// Why it is not ready.
    pub reason: String,
    pub evidence: BTreeMap<String, String>,
}

impl From<v1::ServiceStatus> for Service {
    fn from(wire: v1::ServiceStatus) -> Self {
        let state = match wire.state() {
            State::Ready => "ready",
            State::Stopped => "stopped",
            _ => "unavailable",
        };
        Self { name: wire.service, state, reason: wire.reason, evidence: wire.evidence }
    }
}

/// It has a `token` and its `name`, a `model` or a `provider`, by what was summed.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    provider: Option<String>,
    requests: u64,
    input_tokens: u64,
    output_tokens: u64,
    /// The mean time until a reply began, with the wait for a slot.
    latency_ms: f64,
    /// Requests that ended in 429 or 5xx, or broke off. One that another node then served is not among them.
    errors: u64,
    /// The mean time until the first text of a streamed reply. Absent if none was streamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    first_token_ms: Option<f64>,
}

impl Usage {
    pub fn new(by: &str, total: v1::UsageTotal) -> Self {
        let v1::UsageTotal {
            key,
            name,
            requests,
            input_tokens,
            output_tokens,
            latency_us,
            errors,
            streams,
            first_token_us,
        } = total;
        let first_token_ms = first_token_us.checked_div(streams).map(|micros| micros as f64 / 1000.0);
        let [token, model, provider] = ["token", "model", "provider"].map(|own| (own == by).then(|| key.clone()));
        let (name, latency_ms) = (token.is_some().then_some(name), (latency_us / requests.max(1)) as f64 / 1000.0);
        Self { token, name, model, provider, requests, input_tokens, output_tokens, latency_ms, errors, first_token_ms }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ClusterCount {
    cluster: String,
    /// Machines. Revoked ones do not count.
    online: u32,
    offline: u32,
    /// Of the workers that are online.
    slots: u64,
    /// The runs that its machines hold.
    runs: u64,
}

impl From<v1::ClusterCount> for ClusterCount {
    fn from(v1::ClusterCount { cluster, online, offline, slots, runs }: v1::ClusterCount) -> Self {
        Self { cluster, online, offline, slots, runs }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct RunHistory {
    /// 24 of equal length, oldest first.
    periods: Vec<RunPeriod>,
    /// The latest 5 that failed, timed out or were lost.
    failures: Vec<RunResult>,
}

/// Of the runs that were made in it.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct RunPeriod {
    start: Option<Time>,
    runs: u64,
    succeeded: u64,
    /// Failed, TimedOut or Lost.
    failed: u64,
    /// From when an attempt was due to its start.
    median_wait_ms: Option<f64>,
    p95_wait_ms: Option<f64>,
}

impl From<v1::RunHistoryResponse> for RunHistory {
    fn from(wire: v1::RunHistoryResponse) -> Self {
        let period = |v1::RunPeriod { start, runs, succeeded, failed, median_wait_ms, p95_wait_ms }| RunPeriod {
            start: time(start),
            runs,
            succeeded,
            failed,
            median_wait_ms,
            p95_wait_ms,
        };
        Self { periods: wire.periods.into_iter().map(period).collect(), failures: results(wire.failures) }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct RunResult {
    run: String,
    phase: String,
    reason: String,
    /// It is a rollout that has succeeded, but skipped some of its machines.
    partial: bool,
    created_at: Option<Time>,
}

fn results(wire: Vec<v1::RunResult>) -> Vec<RunResult> {
    let result = |v1::RunResult { run, phase, reason, created_at, partial }| RunResult {
        partial,
        run,
        phase,
        reason,
        created_at: time(created_at),
    };
    wire.into_iter().map(result).collect()
}

#[derive(Serialize, JsonSchema)]
pub struct JobResults {
    job: String,
    /// The latest 10, newest first.
    runs: Vec<RunResult>,
}

impl From<v1::JobResults> for JobResults {
    fn from(wire: v1::JobResults) -> Self {
        Self { job: wire.job, runs: results(wire.runs) }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProviderLoad {
    provider: String,
    in_flight: u64,
    queued: u64,
}

impl From<v1::ProviderLoad> for ProviderLoad {
    fn from(v1::ProviderLoad { provider, in_flight, queued }: v1::ProviderLoad) -> Self {
        Self { provider, in_flight, queued }
    }
}
