//! What the callers were told, and what the jobs and the origins saw for themselves.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use jiff::Timestamp;
use outrigger_client::{AuditEntry, EventType, kinds::RunStatus};
use outrigger_e2e::{Watched, Write};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::world::cluster::NAMESPACE;

#[derive(Clone, Default)]
pub struct History {
    /// Acknowledged runs, by name.
    pub submitted: BTreeMap<String, Task>,
    /// What a watch of all runs gave for each, but for its deletion.
    pub changes: BTreeMap<String, Vec<(EventType, RunStatus)>>,
    /// A list of the runs at the end.
    pub listed: BTreeMap<String, RunStatus>,
    /// Written by the jobs and the applies, to one file.
    pub ledger: Vec<Line>,
    pub kills: Vec<Kill>,
    pub full_disks: Vec<FullDisk>,
    pub workflows: Vec<Workflow>,
    /// Written by the steps of the workflows, and by the harness before each approval.
    pub steps: Vec<Line>,
    /// For the server, and for each machine: its schedule was in force through all of this.
    pub scheduled: BTreeMap<String, (Timestamp, Timestamp)>,
    /// Who fired each run of a schedule.
    pub fired_by: BTreeMap<String, String>,
    /// What each machine's daemon wrote. An attempt there is a pid.
    pub daemons: BTreeMap<String, Vec<Line>>,
    pub outputs: Vec<Output>,
    pub writes: Vec<Write>,
    pub watches: Vec<Watched>,
    pub exchanges: Vec<Exchange>,
    pub served: Vec<Served>,
    /// When all requests had ended.
    pub slots_in_use: f64,
    pub architectures: Vec<Architecture>,
    pub receipt_keys: Vec<Vec<u8>>,
    pub kubernetes: Kubernetes,
    pub ssh: Ssh,
    pub completions: Vec<Completion>,
}

/// Stands where a machine's name would.
pub const SERVER: &str = "the server";

#[derive(Clone, Debug)]
pub struct Kill {
    pub machine: String,
    pub at: Timestamp,
    pub victim: Victim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victim {
    Agent,
    Supervisors,
}

#[derive(Clone, Debug)]
pub struct FullDisk {
    pub machine: String,
    pub from: Timestamp,
    pub to: Timestamp,
}

/// What each workflow's `forEach` runs for.
pub const ITEMS: [&str; 3] = ["10", "20", "30"];

/// An acknowledged run of a workflow, as it was at its end.
#[derive(Clone, Debug)]
pub struct Workflow {
    pub run: String,
    pub is_cancelled: bool,
    pub status: RunStatus,
    pub steps: Vec<StepRun>,
    /// The SHA-256 of what control gave as its artifact, if the step that makes one succeeded.
    pub artifact: Option<String>,
}

#[derive(Clone, Debug)]
pub struct StepRun {
    pub name: String,
    pub step: String,
    /// The number of its item, if it has one.
    pub part: String,
    pub status: RunStatus,
}

/// What a run is to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// Each takes a tenth of a second, and is a line of its output and of the ledger.
    pub beats: u32,
    /// Then it counts up to this.
    pub count: u32,
    /// So many of its first attempts fail.
    pub failures: u32,
    /// It may run again when it is lost, and has the shortest lease.
    pub is_repeatable: bool,
    /// It shares one concurrency key with all others that are.
    pub is_exclusive: bool,
    pub is_cancelled: bool,
}

impl Task {
    /// The same as the script gives.
    pub fn output(&self, run: &str) -> String {
        let beats = (1..=self.beats).map(|beat| format!("{run} {beat}\n"));
        beats.chain((1..=self.count).map(|number| format!("{number}\n"))).chain([format!("{run}\n")]).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub run: String,
    pub attempt: usize,
    /// `begin`, `beat` or `end`. A step also notes `NAME=VALUE`.
    pub word: String,
    /// For an apply, its architecture and the version that it applies.
    pub applies: Option<(String, u64)>,
}

/// One attempt's log, as it was read or followed.
#[derive(Clone, Debug)]
pub struct Output {
    pub run: String,
    pub attempt: usize,
    pub bytes: Digest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest {
    pub length: usize,
    pub sha256: [u8; 32],
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len(), sha256: outrigger_identity::sha256(bytes) }
    }
}

/// A request through the gateway, to an origin that sends its body back.
#[derive(Clone, Debug)]
pub struct Exchange {
    pub id: u64,
    pub sent: Digest,
    /// If the reply was a 200 that ended well.
    pub echoed: Option<Digest>,
}

/// A request as its origin saw it.
#[derive(Clone, Debug)]
pub struct Served {
    pub id: u64,
    pub site: usize,
    /// If its body ended well.
    pub received: Option<Digest>,
    /// Its slot was held for all of this time, if its caller got the reply.
    pub held: (Instant, Instant),
}

#[derive(Clone, Debug, Default)]
pub struct Architecture {
    pub name: String,
    /// The version of each approval that was sent.
    pub approvals: Vec<u64>,
    /// Of its receipts, from time to time. The last is from the end.
    pub exports: Vec<Vec<String>>,
}

#[derive(Clone, Default)]
pub struct Kubernetes {
    /// All that were sent, each with whether it was acknowledged.
    pub writes: Vec<(KubeWrite, bool)>,
    pub reviews: Vec<Review>,
    pub fleet: Vec<FleetEvent>,
    /// What the API server itself listed at the end.
    pub held: BTreeMap<String, ConfigMap>,
    pub audit: Vec<AuditEntry>,
}

/// A ConfigMap gets one write for each of these. However late one arrives, the cluster takes them only in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    Created,
    Updated,
    Deleted,
}

impl Stage {
    /// A server-side apply creates, since the path of a POST would not name the object.
    pub fn method(self) -> &'static str {
        match self {
            Self::Created => "PATCH",
            Self::Updated => "PUT",
            Self::Deleted => "DELETE",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigMap {
    pub uid: String,
    pub stage: Stage,
}

#[derive(Clone, Debug)]
pub struct KubeWrite {
    pub name: String,
    pub stage: Stage,
    pub token_id: String,
}

impl KubeWrite {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{NAMESPACE}/configmaps/{}", self.name)
    }

    /// As the audit log has it.
    pub fn detail(&self) -> String {
        format!("{} {}", self.stage.method(), self.path())
    }
}

/// A SelfSubjectReview: who asked, and whom the cluster saw.
#[derive(Clone, Debug)]
pub struct Review {
    pub caller: String,
    pub user: String,
    pub groups: BTreeSet<String>,
}

/// The names are those in the cluster.
#[derive(Clone, Debug)]
pub enum FleetEvent {
    Listed(BTreeMap<String, ConfigMap>),
    Added(String, ConfigMap),
    Modified(String, ConfigMap),
    Deleted(String),
}

impl Kubernetes {
    /// What an informer would hold.
    pub fn fleet_state(&self) -> BTreeMap<String, ConfigMap> {
        let mut state = BTreeMap::new();
        for event in self.fleet.iter().cloned() {
            match event {
                FleetEvent::Listed(listed) => state = listed,
                FleetEvent::Added(name, map) | FleetEvent::Modified(name, map) => _ = state.insert(name, map),
                FleetEvent::Deleted(name) => _ = state.remove(&name),
            }
        }
        state
    }
}

#[derive(Clone, Default)]
pub struct Ssh {
    pub commands: Vec<SshCommand>,
    /// Written by the commands. An attempt there is a command's id, and the word is its machine.
    pub ledger: Vec<Line>,
    /// An entry ties a session's run to its command.
    pub audit: Vec<AuditEntry>,
    /// A list of the sessions' runs at the end.
    pub runs: BTreeMap<String, RunStatus>,
}

#[derive(Clone, Debug)]
pub struct SshCommand {
    pub id: usize,
    pub machine: String,
    pub text: String,
    /// If `ssh` exited with 0.
    pub output: Option<Digest>,
}

impl SshCommand {
    const LINES: usize = 2000;

    /// The part of it that prints.
    pub fn script(&self) -> String {
        format!("seq {} {}", self.id, self.id + Self::LINES)
    }

    pub fn due_output(&self) -> Digest {
        let lines: Vec<_> = (self.id..=self.id + Self::LINES).map(|number| format!("{number}\n")).collect();
        Digest::of(lines.concat().as_bytes())
    }
}

#[derive(Clone, Debug)]
pub struct Completion {
    pub prompt: String,
    /// If it was a 200 that ended well.
    pub reply: Option<String>,
}

impl Completion {
    /// What the model streams in answer to a prompt.
    pub fn events(prompt: &str) -> Vec<String> {
        let chunk = |part: u32| json!({"choices": [{"index": 0, "delta": {"content": format!("{prompt}/{part} ")}}]});
        (0..8).map(|part| format!("data: {}\n\n", chunk(part))).chain(["data: [DONE]\n\n".to_owned()]).collect()
    }
}

impl History {
    /// As the watch last gave it.
    pub fn status(&self, run: &str) -> Option<&RunStatus> {
        Some(&self.changes.get(run)?.last()?.1)
    }

    pub fn counts(&self) -> BTreeMap<String, usize> {
        let statuses = || self.changes.keys().filter_map(|run| self.status(run));
        let fleet_lists = self.kubernetes.fleet.iter().filter(|event| matches!(event, FleetEvent::Listed(_))).count();
        let mut counts = BTreeMap::from(
            [
                ("Runs that were acknowledged", self.submitted.len()),
                (
                    "Attempts that were lost and repeated",
                    statuses()
                        .flat_map(|run| run.attempts.iter().rev().skip(1))
                        .filter(|attempt| attempt.phase.as_str() == "Lost")
                        .count(),
                ),
                ("Due times", statuses().filter(|run| run.scheduled_at.is_some()).count()),
                ("Due times that machines fired", self.fired_by.values().filter(|by| *by != SERVER).count()),
                ("Starts of daemons", self.daemons.values().flatten().filter(|line| line.word == "begin").count()),
                ("Bytes of logs", self.outputs.iter().map(|output| output.bytes.length).sum()),
                (
                    "Events of watches",
                    self.watches
                        .iter()
                        .map(|watch| watch.events.len())
                        .chain(self.changes.values().map(Vec::len))
                        .sum(),
                ),
                ("Tunnelled requests", self.exchanges.len()),
                (
                    "Tunnelled requests that were answered",
                    self.exchanges.iter().filter(|one| one.echoed.is_some()).count(),
                ),
                ("Writes through kubectl", self.kubernetes.writes.len()),
                (
                    "Writes through kubectl that were acknowledged",
                    self.kubernetes.writes.iter().filter(|(_, is_acknowledged)| *is_acknowledged).count(),
                ),
                ("Events of the fleet's watch", self.kubernetes.fleet.len() - fleet_lists),
                ("Lists of the fleet", fleet_lists),
                ("Commands over ssh", self.ssh.commands.len()),
                ("Commands over ssh that ran", self.ssh.ledger.len()),
                ("Completions", self.completions.len()),
                ("Completions that ended well", self.completions.iter().filter(|one| one.reply.is_some()).count()),
                ("Applies", self.ledger.iter().filter(|line| line.applies.is_some() && line.word == "begin").count()),
                ("Receipts", self.architectures.iter().filter_map(|one| Some(one.exports.last()?.len() - 1)).sum()),
            ]
            .map(|(what, count)| (what.to_owned(), count)),
        );
        for status in self.submitted.keys().filter_map(|run| self.status(run)) {
            *counts.entry(format!("Runs that were acknowledged, and ended {}", status.phase)).or_default() += 1;
        }
        for Workflow { status, .. } in &self.workflows {
            *counts.entry(format!("Workflows that ended {}", status.phase)).or_default() += 1;
        }
        counts
    }
}
