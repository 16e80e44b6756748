//! Events and usage, on their way to control. They wait in bounded buffers, and nothing waits for them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use outrigger_dial::explain;
use outrigger_proto::internal::v1::{NodeEvent, RecordRequest, Use, edge_service_client::EdgeServiceClient};
use outrigger_runtime::Lifecycle;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::Notify, time::timeout};
use tonic::{Status, transport::Channel};
use uuid::Uuid;

use crate::node::{End, Node};

const MAX_ACCOUNTS: usize = 100_000;
const PER_BATCH: usize = 1000;
const PAUSE: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_FLUSH: Duration = Duration::from_secs(2);

/// What usage is summed by.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Account {
    pub project: String,
    pub token: String,
    pub provider: String,
    pub model: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub input: u32,
    pub output: u32,
}

impl Tokens {
    pub fn sum(self) -> u64 {
        u64::from(self.input) + u64::from(self.output)
    }
}

/// What became of one request.
pub struct Outcome {
    /// Whether an origin may have seen it.
    pub is_seen: bool,
    pub has_failed: bool,
    pub tokens: Tokens,
    pub latency: Duration,
    pub first_token: Option<Duration>,
}

#[derive(Default)]
struct Buffers {
    events: VecDeque<NodeEvent>,
    /// Each has only its sums.
    uses: HashMap<Account, Use>,
    batches: u64,
    /// It is sent again, unchanged, until control has it.
    unacknowledged: Option<RecordRequest>,
}

pub struct Records {
    control: EdgeServiceClient<Channel>,
    sender: Uuid,
    buffers: Mutex<Buffers>,
    max_events: usize,
    has_more: Notify,
    dropped: Counter,
}

impl Records {
    pub fn start(lifecycle: &Lifecycle, control: Channel, max_events: usize) -> Arc<Self> {
        let records = Arc::new(Self {
            control: EdgeServiceClient::new(control),
            sender: Uuid::new_v4(),
            buffers: Mutex::default(),
            max_events,
            has_more: Notify::new(),
            dropped: lifecycle.metrics.register(
                "edge_records_dropped",
                "Events and usage for which the buffer had no room",
                Counter::default(),
            ),
        });
        let own = records.clone();
        lifecycle.tasks.spawn_loop("records", async move {
            loop {
                own.has_more.notified().await;
                if let Err(status) = own.send_one().await {
                    tracing::debug!("cannot record events and usage: {}", explain(&status));
                }
                tokio::time::sleep(PAUSE).await;
                if own.next_batch().is_some() {
                    own.has_more.notify_one();
                }
            }
        });
        let own = records.clone();
        lifecycle.on_stop(async move |_| {
            drop(timeout(LAST_FLUSH, async { while let Ok(true) = own.send_one().await {} }).await)
        });
        records
    }

    /// A node has connected or, with an end, disconnected.
    pub fn event(&self, node: &Node, end: Option<&End>) {
        if node.operator.is_some() {
            return;
        }
        let events = &mut self.buffers.lock().events;
        events.push_back(NodeEvent {
            project: node.project.clone(),
            machine_uid: node.machine.to_string(),
            machine: node.name.clone(),
            generation: node.generation,
            connected: end.is_none(),
            at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64,
            reason: end.map(|end| end.cause.to_string()).unwrap_or_default(),
            error: end.map(|end| end.error.clone()).unwrap_or_default(),
        });
        if events.len() > self.max_events {
            events.pop_front();
            self.dropped.inc();
        }
        self.has_more.notify_one();
    }

    /// Counts one request.
    pub fn used(&self, account: Account, outcome: &Outcome) {
        let uses = &mut self.buffers.lock().uses;
        if uses.len() >= MAX_ACCOUNTS && !uses.contains_key(&account) {
            self.dropped.inc();
            return;
        }
        if uses.is_empty() {
            self.has_more.notify_one();
        }
        let sums = uses.entry(account).or_default();
        sums.requests += u64::from(outcome.is_seen);
        sums.errors += u64::from(outcome.has_failed);
        sums.input_tokens += u64::from(outcome.tokens.input);
        sums.output_tokens += u64::from(outcome.tokens.output);
        sums.latency_us += if outcome.is_seen { outcome.latency.as_micros() as u64 } else { 0 };
        sums.streams += u64::from(outcome.first_token.is_some());
        sums.first_token_us += outcome.first_token.unwrap_or_default().as_micros() as u64;
    }

    /// The tokens of one caller that control may not have yet.
    pub fn unrecorded(&self, token: &str) -> u64 {
        let buffers = self.buffers.lock();
        let waiting = buffers.uses.iter().filter(|(account, _)| account.token == token).map(|(_, sums)| sums);
        let sent = buffers.unacknowledged.iter().flat_map(|batch| &batch.uses).filter(|sums| sums.token == token);
        waiting.chain(sent).map(|sums| sums.input_tokens + sums.output_tokens).sum()
    }

    fn next_batch(&self) -> Option<RecordRequest> {
        let Buffers { events, uses, batches, unacknowledged } = &mut *self.buffers.lock();
        if unacknowledged.is_none() && !(events.is_empty() && uses.is_empty()) {
            *batches += 1;
            let named =
                |(Account { project, token, provider, model }, sums)| Use { project, token, provider, model, ..sums };
            let uses = uses.extract_if(|_, _| true).take(PER_BATCH).map(named);
            let events = events.drain(..events.len().min(PER_BATCH)).collect();
            *unacknowledged =
                Some(RecordRequest { sender: self.sender.to_string(), batch: *batches, events, uses: uses.collect() });
        }
        unacknowledged.clone()
    }

    /// Says whether there was one to send.
    async fn send_one(&self) -> Result<bool, Status> {
        let Some(batch) = self.next_batch() else { return Ok(false) };
        timeout(CALL_TIMEOUT, self.control.clone().record(batch))
            .await
            .map_err(|_| Status::deadline_exceeded("control did not answer"))??;
        self.buffers.lock().unacknowledged = None;
        Ok(true)
    }
}
