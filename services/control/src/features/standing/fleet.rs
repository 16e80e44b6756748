//! A project's machines and secrets, as one round sees them.

use std::collections::{BTreeMap, HashMap};

use outrigger_db::{Result, Stored, standing::Standing};
use outrigger_model::{
    Capability,
    kinds::{MachineStatus, OnMachine, Placement, SecretSpec, SecretStatus, SideState, Site},
};
use outrigger_proto::v1::MachineReport;
use uuid::Uuid;

use super::{millis, posting::Posting};

/// For the specs in one machine's orders.
const MAX_SPEC_BYTES: usize = 8 * 1024 * 1024;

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

    /// Makes room in its orders for a spec, or says why it cannot have that.
    pub fn take(&mut self, spec_bytes: usize) -> Result<(), OnMachine> {
        if !self.may_run_commands() {
            return Err(self.state("Unable", "it has no agent with the role worker"));
        }
        if self.has_old_worker() {
            return Err(self.too_old());
        }
        if self.spec_bytes + spec_bytes > MAX_SPEC_BYTES {
            return Err(self.state("Unable", "its jobs and daemons are more than the limit of 8 MiB together"));
        }
        self.spec_bytes += spec_bytes;
        Ok(())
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
