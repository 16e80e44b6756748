//! A project's machines and secrets, as one round sees them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use outrigger_db::{Result, Stored, standing::Standing};
use outrigger_model::{
    Capability,
    kinds::{MachineStatus, OnMachine, Placement, SecretSpec, SecretStatus, SideState, Site},
};
use outrigger_proto::v1::MachineReport;
use uuid::Uuid;

use super::{millis, posting::Posting};

/// For the specs and the secrets in one machine's orders.
const MAX_SPEC_BYTES: usize = 8 * 1024 * 1024;
/// Each counts as the largest, so that a new value never takes a job off a machine.
const SEALED_SECRET_BYTES: usize = 17 * 1024;

#[derive(Default)]
pub struct Member {
    pub uid: Uuid,
    pub site: Site,
    pub status: MachineStatus,
    pub joined_ms: i64,
    /// Empty if it has made none.
    pub report: MachineReport,
    pub reported_ms: Option<i64>,
    pub before: Posting,
    /// What the round has decided so far.
    pub next: Posting,
    pub spec_bytes: usize,
    /// Those that `spec_bytes` counts. Each travels once, however many specs name it.
    pub secrets: BTreeSet<String>,
}

impl Member {
    pub fn new(standing: Standing) -> Result<Self> {
        let before = Posting::of(&standing)?;
        let (uid, joined_ms) = (standing.machine.uid, millis(standing.machine.created_at));
        let (site, status) = standing.machine.into_machine()?;
        Ok(Self {
            uid,
            site,
            status,
            joined_ms,
            report: standing.report.unwrap_or_default(),
            reported_ms: standing.reported_at.map(millis),
            next: Posting { upgraded_by_ms: before.upgraded_by_ms, ..Posting::default() },
            before,
            spec_bytes: 0,
            secrets: BTreeSet::new(),
        })
    }

    pub fn is_working(&self) -> bool {
        self.status.worker.state == SideState::Online
    }

    pub fn has_old_worker(&self) -> bool {
        self.status.worker.since.is_some() && self.status.worker.lacks(&[Capability::StandingOrders]).is_some()
    }

    /// One that has never connected has not said that it cannot.
    fn may_run_commands(&self) -> bool {
        let MachineStatus { worker, node, .. } = &self.status;
        worker.commands || (worker.since.is_none() && node.since.is_none())
    }

    /// As in a rollout, a machine that runs no commands counts only if it is named.
    pub fn is_chosen_by(&self, placement: &Placement) -> bool {
        placement.matches(&self.site) && (self.may_run_commands() || placement.machine.is_some())
    }

    /// Makes room in its orders for a spec and its secrets, or says why it cannot have that.
    pub fn take(&mut self, spec_bytes: usize, secrets: &BTreeMap<String, String>) -> Result<(), OnMachine> {
        if !self.may_run_commands() {
            return Err(self.state("Unable", "it has no agent with the role worker"));
        }
        if self.has_old_worker() {
            return Err(self.too_old());
        }
        let new: BTreeSet<_> = secrets.values().filter(|name| !self.secrets.contains(*name)).cloned().collect();
        let bytes = self.spec_bytes + spec_bytes + new.len() * SEALED_SECRET_BYTES;
        if bytes > MAX_SPEC_BYTES {
            let why = "its jobs and daemons are more than the limit of 8 MiB together, with 17 KiB for each secret";
            return Err(self.state("Unable", why));
        }
        self.spec_bytes = bytes;
        self.secrets.extend(new);
        Ok(())
    }

    /// Its state, if its agent has said that it runs nothing as a spec's `user`.
    pub fn refusal_of(&self, user: Option<&str>) -> Option<OnMachine> {
        let (user, allowed) = (user.filter(|user| !user.is_empty())?, &self.report.users);
        let why = format!("its agent's --run-as does not name the user {user}; add that user there, or choose another");
        (!allowed.is_empty() && !allowed.iter().any(|name| name == user)).then(|| self.state("Unable", why))
    }

    pub fn too_old(&self) -> OnMachine {
        self.state("TooOld", Capability::StandingOrders.missing_on(&self.site.name) + " by hand")
    }

    pub fn state(&self, state: &str, reason: impl Into<String>) -> OnMachine {
        let mut on = OnMachine::default();
        (on.name, on.state, on.reason) = (self.site.name.clone(), state.into(), reason.into());
        on
    }
}

/// The reason of the first of these machines, and how many others there are.
pub fn first_reason<'a>(mut machines: impl Iterator<Item = &'a OnMachine>) -> Option<String> {
    let first = machines.next()?;
    let more = Some(machines.count()).filter(|more| *more > 0).map(|more| format!(" (and {more} more)"));
    Some(format!("on machine {}{}: {}", first.name, more.unwrap_or_default(), first.reason))
}

pub struct Secret {
    pub revision: i64,
    pub is_offline: bool,
    pub set_at: Option<jiff::Timestamp>,
}

#[derive(Default)]
pub struct Secrets(pub HashMap<String, Secret>);

impl Secrets {
    /// One that cannot be read counts as missing.
    pub fn new(stored: Vec<Stored>) -> Self {
        let read = |stored: Stored| {
            let is_offline = stored.parse_spec::<SecretSpec>().ok()?.offline;
            let set_at = stored.parse_status::<SecretStatus>().ok()?.updated_at;
            Some((stored.name, Secret { revision: stored.revision, is_offline, set_at }))
        };
        Self(stored.into_iter().filter_map(read).collect())
    }

    /// A number that changes when any of these does.
    pub fn revision_of(&self, named: &BTreeMap<String, String>) -> i64 {
        named.values().filter_map(|name| self.0.get(name)).fold(0, |sum, secret| sum.wrapping_add(secret.revision))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_secret_counts_once_against_a_machines_orders() {
        let mut member = Member::default();
        let mut fits = |secret: usize| member.take(0, &BTreeMap::from([("A".into(), secret.to_string())])).is_ok();
        assert_eq!((0..1000).filter(|secret| fits(*secret)).count(), 481);
        assert!(fits(0));
    }
}
