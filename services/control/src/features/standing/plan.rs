//! One round's reading of a project, and all that it decides.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_db::{
    Db, Result, Stored,
    conditions::{Conditions, Detail},
    parse_stored,
    resources::Filter,
    standing::{Project, Step, Version},
    statuses::StatusUpdate,
};
use outrigger_identity::sha256_hex;
use outrigger_model::{
    Kind,
    kinds::{AlertEvent, DaemonSpec, DaemonStatus, JobSpec, OnMachine, UpgradeSpec, UpgradeStatus, to_json},
    names::{DAEMON_LABEL, JOB_LABEL},
};
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    daemons::{self, Daemon},
    fleet::{Member, Secrets},
    jobs::{self, Job},
    millis,
    upgrades::Upgrade,
};

/// By the daemon's uid.
type Memory = BTreeMap<Uuid, daemons::Memory>;

#[derive(Default)]
pub struct Plan {
    members: Vec<Member>,
    secrets: Secrets,
    now_ms: i64,
    memory: Memory,
    /// The current one of each job and daemon.
    versions: Vec<Version>,
    /// With each machine's state.
    statuses: Vec<(Stored, Value)>,
    conditions: Conditions,
    has_work: bool,
    /// How many it read.
    pub rows: usize,
}

/// The same spec of the same resource is the same version, so going back to it restarts nothing that still runs it.
fn version(of: &Stored, spec: String, also: impl Serialize) -> Version {
    let version = sha256_hex(to_json(&(of.uid, &spec, also)).as_bytes())[..16].to_owned();
    Version { version, name: of.name.clone(), labels: of.labels.clone(), spec }
}

impl Plan {
    /// A resource that cannot be read fails the whole round, since leaving it out would have its machines stop it.
    pub async fn of(db: &Db, project: &str, memory: &str) -> Result<Self> {
        let all = async |kind| db.list_all(&Filter::all(project, kind)).await;
        let mut remembered: Memory = parse_stored(memory, || "the memory of its daemons".into())?;
        let (daemons, jobs, mut upgrades) =
            (all(Kind::Daemon).await?, all(Kind::Job).await?, all(Kind::Upgrade).await?);
        let mut plan = Self {
            secrets: Secrets::new(all(Kind::Secret).await?),
            members: db.standings(project).await?.into_iter().map(Member::new).collect::<Result<_>>()?,
            now_ms: millis(db.now().await?),
            ..Self::default()
        };
        plan.rows = plan.members.len() + jobs.len();

        for daemon in daemons {
            let memory = remembered.remove(&daemon.uid).unwrap_or_default();
            plan.add_daemon(daemon, memory)?;
        }
        jobs.into_iter().try_for_each(|job| plan.add_job(job))?;
        let releases = if upgrades.is_empty() { Vec::new() } else { db.releases().await? };
        let programs: Vec<_> = releases.into_iter().flat_map(|release| release.program).collect();
        upgrades.sort_by_key(|upgrade| std::cmp::Reverse(upgrade.created_at));
        upgrades.into_iter().try_for_each(|upgrade| plan.add_upgrade(upgrade, &programs))?;
        for member in &mut plan.members {
            jobs::settle(member, plan.now_ms);
            member.next.drained = member.site.drained && !member.next.jobs.is_empty();
        }
        Ok(plan)
    }

    fn add_job(&mut self, stored: Stored) -> Result<()> {
        let is_posted = self.members.iter().any(|member| member.before.jobs.contains_key(&stored.name));
        let spec = match stored.parse_spec::<JobSpec>() {
            // The scheduler says so in its status.
            Err(_) if !is_posted => return Ok(()),
            spec => spec?,
        };
        let Some(schedule) = spec.machine_schedule() else { return Ok(()) };
        let current = version(&stored, to_json(&spec), &stored.labels.0);
        let job = Job {
            name: &stored.name,
            version: &current.version,
            spec: &spec,
            spec_bytes: current.spec.len(),
            schedule,
        };
        let status = job.decide(&mut self.members, &self.secrets, self.now_ms);
        // Its due times leave no run there, so nothing else would tell of them.
        let is_unable = |on: &OnMachine| ["TooOld", "Unable", "Refused"].contains(&&*on.state);
        if !schedule.suspend && (status.desired == Some(0) || status.machines.iter().any(is_unable)) {
            let (name, mut labels) = (&stored.name, stored.labels.0.clone());
            labels.insert(JOB_LABEL.into(), name.clone());
            let (summary, recovery) =
                (format!("Job {name} is not fired"), format!("Job {name} is no longer left unfired"));
            let (event, reason) = (AlertEvent::Missed, status.reason.clone());
            let detail = Detail { event, summary, recovery, reason, machine: None, labels };
            self.conditions.0.insert(format!("schedule/{name}"), detail);
        }
        self.versions.push(current);
        self.statuses.push((stored, json!(status)));
        self.has_work = true;
        Ok(())
    }

    fn add_daemon(&mut self, stored: Stored, mut memory: daemons::Memory) -> Result<()> {
        let spec: DaemonSpec = stored.parse_spec()?;
        let values: Vec<_> = spec.secrets.values().map(|name| self.secrets.0.get(name)?.set_at).collect();
        let current = version(&stored, to_json(&spec.versioned()), values);
        let daemon = Daemon {
            name: &stored.name,
            uid: stored.uid.to_string(),
            version: &current.version,
            spec: &spec,
            spec_bytes: current.spec.len(),
        };
        let status = daemon.decide(&mut memory, &mut self.members, &self.secrets, self.now_ms);
        self.add_conditions(&stored, &status, &memory);
        self.memory.insert(stored.uid, memory);
        self.versions.push(current);
        self.statuses.push((stored, json!(status)));
        self.has_work = true;
        Ok(())
    }

    /// A machine that is offline stays as it last said.
    fn add_conditions(&mut self, daemon: &Stored, status: &DaemonStatus, memory: &daemons::Memory) {
        let (name, mut labels) = (&daemon.name, daemon.labels.0.clone());
        labels.insert(DAEMON_LABEL.into(), name.clone());
        let detail = |summary, recovery, reason: &String, machine| Detail {
            event: AlertEvent::DaemonDown,
            summary: format!("Daemon {name} {summary}"),
            recovery: format!("Daemon {name} {recovery}"),
            reason: reason.clone(),
            machine,
            labels: labels.clone(),
        };
        if memory.failed.is_some() {
            let detail = detail("was rolled back".into(), "is no longer rolled back".into(), &status.reason, None);
            self.conditions.0.insert(format!("daemon/{name}"), detail);
        }
        for member in self.members.iter().filter(|member| member.next.daemons.contains_key(name)) {
            let machine = &member.site.name;
            if let Some(report) = member.report.daemons.iter().find(|report| report.name == *name && report.is_down) {
                let (down, up) = (format!("is down on {machine}"), format!("is no longer down on {machine}"));
                let detail = detail(down, up, &report.reason, Some(machine.clone()));
                self.conditions.0.insert(format!("daemon/{name}/{machine}"), detail);
            }
        }
    }

    fn add_upgrade(&mut self, stored: Stored, programs: &[outrigger_proto::v1::Program]) -> Result<()> {
        let (spec, mut before): (UpgradeSpec, UpgradeStatus) = (stored.parse_spec()?, stored.parse_status()?);
        if before.observed_generation != stored.generation {
            before = UpgradeStatus::default();
            before.observed_generation = stored.generation;
        }
        // It needs rounds until its last status is stored.
        self.has_work |= !before.phase.is_final();
        let id = format!("{}/{}", stored.uid, stored.generation);
        let upgrade = Upgrade { id, created_ms: millis(stored.created_at), spec: &spec, programs };
        let status = upgrade.decide(before, &mut self.members, self.now_ms);
        self.statuses.push((stored, json!(status)));
        Ok(())
    }

    /// Nothing, if all is as it is stored.
    pub async fn step(&self, db: &Db, project: &Project) -> Result<Option<Step>> {
        let known = BTreeSet::from_iter(db.version_names(&project.name).await?);
        let postings = self.members.iter().map(|member| &member.next);
        let kept: BTreeSet<_> = postings
            .clone()
            .flat_map(|posting| posting.versions().chain(posting.earlier.keys().map(String::as_str)))
            .chain(self.memory.values().filter_map(|memory| memory.stable.as_deref()))
            .chain(self.versions.iter().map(|version| &*version.version))
            .map(str::to_owned)
            .collect();
        let changed = self.members.iter().filter(|member| member.next != member.before);
        let step = Step {
            memory: (self.has_work || postings.clone().any(|posting| !posting.is_empty()))
                .then(|| to_json(&self.memory)),
            new_versions: self.versions.iter().filter(|it| !known.contains(&it.version)).cloned().collect(),
            postings: changed.map(|member| (member.uid, to_json(&member.next))).collect(),
            conditions: Conditions(self.conditions.0.clone()),
            kept_versions: kept.iter().cloned().collect(),
        };
        let is_same = step.memory.as_ref() == Some(&project.memory)
            && step.postings.is_empty()
            && kept == known
            && self.conditions.0.keys().eq(&db.conditions_of(&project.name, Uuid::nil()).await?);
        Ok((!is_same).then_some(step))
    }

    pub fn status_updates(&self, kind: Kind) -> Vec<StatusUpdate> {
        let brief = |(stored, status): &(Stored, Value)| {
            let mut status = status.clone();
            status.as_object_mut()?.shift_remove("machines");
            stored.status_update(&status)
        };
        self.statuses.iter().filter(|(stored, _)| stored.kind == kind.as_str()).filter_map(brief).collect()
    }

    /// Nothing, if its spec has changed since it was read.
    pub fn whole_status(&self, of: &Stored) -> Option<String> {
        let found = self.statuses.iter().find(|(stored, _)| (stored.uid, stored.generation) == (of.uid, of.generation));
        found.map(|(_, status)| status.to_string())
    }
}
