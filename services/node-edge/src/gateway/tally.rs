//! Counting one request: in usage, in its token's budget, in the metrics of its model, and for or against its seat.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use outrigger_access::Grant;
use outrigger_model::names::spellings;
use outrigger_runtime::Metrics;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};

use super::{Gateway, meter::Meter};
use crate::{
    budgets::Reservation,
    records::{Account, Outcome},
    slots::SeatId,
};

/// Users choose these names, so past this many they share one series.
const MAX_MODELS: usize = 256;

type ByModel = [(&'static str, String); 2];

pub struct ModelMetrics {
    known: Mutex<HashSet<ByModel>>,
    requests: Family<ByModel, Counter>,
    errors: Family<ByModel, Counter>,
    retries: Family<ByModel, Counter>,
    input: Family<ByModel, Counter>,
    output: Family<ByModel, Counter>,
    first_token: Family<ByModel, Histogram>,
}

impl ModelMetrics {
    pub fn new(metrics: &Metrics) -> Self {
        let counter = |name, help| metrics.register(name, help, Family::default());
        let first_token: Family<ByModel, Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0125, 2.0, 14)));
        Self {
            known: Mutex::default(),
            requests: counter("model_requests", "Requests for a model"),
            errors: counter("model_errors", "Those that ended in 429 or 5xx, or broke off"),
            retries: counter("model_retries", "Tries that a node of a model has failed"),
            input: counter("model_input_tokens", "Tokens that a model has read"),
            output: counter("model_output_tokens", "Tokens that a model has written"),
            first_token: metrics.register(
                "model_first_token_seconds",
                "Time to the first text of a stream",
                first_token,
            ),
        }
    }

    fn labels(&self, project: &str, model: &str) -> ByModel {
        let labels = [("project", project.to_owned()), ("model", model.replace(['"', '\\'], "_"))];
        let mut known = self.known.lock();
        if known.contains(&labels) || (known.len() < MAX_MODELS && known.insert(labels.clone())) {
            return labels;
        }
        [("project", String::new()), ("model", "other".into())]
    }

    pub fn retried(&self, project: &str, model: &str) {
        self.retries.get_or_create(&self.labels(project, model)).inc();
    }

    fn count(&self, account: &Account, outcome: &Outcome) {
        let labels = self.labels(&account.project, &account.model);
        self.requests.get_or_create(&labels).inc();
        self.errors.get_or_create(&labels).inc_by(outcome.has_failed.into());
        self.input.get_or_create(&labels).inc_by(outcome.tokens.input.into());
        self.output.get_or_create(&labels).inc_by(outcome.tokens.output.into());
        outcome.first_token.inspect(|took| self.first_token.get_or_create(&labels).observe(took.as_secs_f64()));
    }
}

/// Counts a request when it is dropped.
pub struct Tally {
    gateway: Arc<Gateway>,
    pub account: Account,
    /// Whether an origin may have seen it.
    pub is_seen: bool,
    pub has_failed: bool,
    pub meter: Option<Meter>,
    pub reservation: Option<Reservation>,
    /// Where a response that the origin stores is to be found again.
    pub stored_on: Option<SeatId>,
    /// A seat and its model, which are blamed if the reply fails after its head, and credited if not.
    pub on_trial: Option<(SeatId, String)>,
    began: Instant,
    /// Until the head of its reply, if that has come.
    latency: Option<Duration>,
    first_token: Option<Duration>,
}

impl Tally {
    pub fn new(gateway: &Arc<Gateway>, project: &str, grant: Option<&Grant>) -> Self {
        let token = grant.map(|grant| grant.account().to_owned()).unwrap_or_default();
        Self {
            gateway: gateway.clone(),
            account: Account { project: project.to_owned(), token, ..Account::default() },
            is_seen: false,
            has_failed: false,
            meter: None,
            reservation: None,
            stored_on: None,
            on_trial: None,
            began: Instant::now(),
            latency: None,
            first_token: None,
        }
    }

    /// The caller gets this status, from an origin or from the gateway.
    pub fn answered(&mut self, status: http::StatusCode) {
        self.has_failed = status.is_server_error() || status == http::StatusCode::TOO_MANY_REQUESTS;
        self.on_trial.take_if(|_| self.has_failed);
        self.latency = Some(self.began.elapsed());
        self.meter.take_if(|_| !status.is_success());
    }

    /// Reads a part of the reply, and gives what to send on now.
    pub fn pass(&mut self, data: Bytes) -> Bytes {
        let Some(meter) = &mut self.meter else { return data };
        let passed = meter.pass(data);
        if meter.has_streamed_text() {
            self.first_token.get_or_insert_with(|| self.began.elapsed());
        }
        if let Some(id) = meter.id()
            && let Some(seat) = self.stored_on.take()
        {
            self.gateway.stored.note(&self.account.project, &id, seat, &self.account.model);
        }
        passed
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.has_failed |= self.meter.as_ref().is_some_and(Meter::has_error);
        match &self.on_trial {
            Some((seat, model)) if self.has_failed => self.gateway.blame(seat, model),
            Some((seat, model)) => self.gateway.credit(seat, model),
            None => {}
        }
        let Gateway { edge, metrics, .. } = &*self.gateway;
        let (meter, mut account) = (self.meter.as_ref().filter(|_| self.is_seen), std::mem::take(&mut self.account));
        // Under /p/, only the reply can say which model it was.
        if let Some(meter) = meter.filter(|_| account.model.is_empty()) {
            let mut known = edge.directory.models_of(&account.project, &account.provider);
            let only = known.first().filter(|_| known.len() == 1).cloned();
            let named = meter.model().and_then(|named| spellings(&named).iter().find_map(|name| known.take(name)));
            account.model = named.or(only).unwrap_or_default();
        }
        let outcome = Outcome {
            is_seen: self.is_seen,
            has_failed: self.has_failed,
            tokens: meter.map(Meter::tokens).unwrap_or_default(),
            latency: self.latency.unwrap_or_else(|| self.began.elapsed()),
            first_token: self.first_token,
        };
        if !account.model.is_empty() {
            metrics.count(&account, &outcome);
        }
        if outcome.is_seen || (outcome.has_failed && !account.model.is_empty()) {
            edge.records.used(account, &outcome);
        }
        self.reservation.iter_mut().for_each(|reservation| reservation.used = outcome.tokens.sum());
    }
}
