//! Which machine an architecture's next tick goes to. It does no I/O.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_model::{
    Capability,
    kinds::{ArchitectureSpec, Engine, MachinePhase, MachineStatus, Placement, SideState, Site, Work},
};

use super::{
    custody::{Custody, Host},
    tick::Fault,
};

const NAMES_SHOWN: usize = 5;

pub struct Machine {
    pub uid: String,
    pub site: Site,
    pub status: MachineStatus,
}

/// The machines of a project, as one architecture sees them.
pub struct Hosts<'a> {
    all: &'a [Machine],
    engine: Engine,
    placement: Placement,
}

#[derive(Clone)]
pub struct Choice {
    pub host: Host,
    /// If not, it is chosen only for the state that it has, and gets no source and no secret.
    pub matches: bool,
}

impl Machine {
    pub fn host(&self) -> Host {
        Host { uid: self.uid.clone(), name: self.site.name.clone() }
    }

    /// Only an agent runs commands. Another worker has no engine, whatever its age.
    fn has_old_agent(&self) -> bool {
        self.status.worker.commands && self.status.worker.lacks(&[Capability::ArchitectureStates]).is_some()
    }
}

impl<'a> Hosts<'a> {
    pub fn new(all: &'a [Machine], spec: &ArchitectureSpec, cluster: &str) -> Self {
        let mut placement = spec.placement.clone();
        placement.cluster = Some(cluster.to_owned());
        Self { all, engine: spec.engine, placement }
    }

    fn members(&self) -> impl Iterator<Item = &'a Machine> + use<'a> {
        self.all.iter().filter(|machine| machine.status.phase != MachinePhase::Revoked)
    }

    pub fn find(&self, host: &Host) -> Option<&'a Machine> {
        self.members().find(|machine| machine.uid == host.uid)
    }

    pub fn matching(&self) -> Vec<&'a Machine> {
        self.members().filter(|machine| self.placement.matches(&machine.site)).collect()
    }

    fn has_engine(&self, machine: &Machine) -> bool {
        !machine.has_old_agent() && machine.status.worker.can(&Work::Handler(self.engine.handler()))
    }

    /// The embedded engine changes the machine that it runs on, so control does not pick one of several.
    pub fn check_clear(&self) -> Result<(), Fault> {
        let able = self.matching().into_iter().filter(|machine| self.has_engine(machine) || machine.has_old_agent());
        let names: Vec<_> = able.map(|machine| machine.site.name.as_str()).take(NAMES_SHOWN + 1).collect();
        if self.engine != Engine::Embedded || self.placement.anywhere || names.len() < 2 {
            return Ok(());
        }
        let (shown, more) = (
            names[..names.len().min(NAMES_SHOWN)].join(", "),
            if names.len() > NAMES_SHOWN { " and more" } else { "" },
        );
        Err((
            "Ambiguous",
            format!(
                "the embedded engine changes one machine, so name it in placement.machine; it could go to {shown}{more}"
            ),
        ))
    }

    /// One of these that can take a run, or has only just left.
    fn ready(&self, among: &[&Machine], seed: usize, now: Timestamp, away_after: Duration) -> Result<Host, Fault> {
        let is_there = |machine: &&&Machine| {
            let worker = &machine.status.worker;
            let has_just_left = worker.since.is_some_and(|since| now.duration_since(since).unsigned_abs() < away_after);
            !machine.site.drained && (worker.state == SideState::Online || has_just_left)
        };
        let there: Vec<_> = among.iter().filter(is_there).collect();
        let able: Vec<_> = there.iter().filter(|machine| self.has_engine(machine)).collect();
        match (&able[..], &there[..], among) {
            ([_, ..], ..) => Ok(able[seed % able.len()].host()),
            (_, [old, ..], _) if old.has_old_agent() => {
                Err(("AgentTooOld", Capability::ArchitectureStates.missing_on(&old.site.name)))
            }
            (_, [Machine { site, .. }, ..], _) => Err((
                "EngineMissing",
                format!(
                    "the agent of machine {} found no {} on its PATH when it started",
                    site.name,
                    self.engine.name()
                ),
            )),
            (.., [Machine { site, .. }, ..]) => Err((
                "MachineAway",
                format!("machine {} is {}", site.name, if site.drained { "drained" } else { "offline" }),
            )),
            _ => Err(("NoMachine", self.placement.unmatched("worker"))),
        }
    }

    /// It stays at home for as long as that matches, since that has its working directory. `seed` spreads the others.
    pub fn choose(
        &self,
        custody: &Custody,
        is_destroy: bool,
        seed: usize,
        now: Timestamp,
        away_after: Duration,
    ) -> Result<Choice, Fault> {
        let ready = |among: &[&Machine]| self.ready(among, seed, now, away_after);
        if let Some(holder) = custody.behind.as_ref().and_then(|behind| self.find(&behind.host)) {
            let way = "it may have a later state than control, so no other machine plans. Bring it back; or give that state up, by deleting the machine or with `outrigger state push --force`";
            let host = ready(&[holder]).map_err(|(word, why)| (word, format!("{why}; {way}")))?;
            return Ok(Choice { host, matches: self.placement.matches(&holder.site) });
        }
        let home =
            custody.home.as_ref().and_then(|home| self.find(home)).filter(|home| self.placement.matches(&home.site));
        let host = match (home, &custody.home) {
            (Some(home), _) => ready(&[home]),
            (None, Some(Host { name, .. })) if is_destroy && self.engine == Engine::Embedded => Err((
                "MachineGone",
                format!(
                    "its resources are on machine {name}, which is gone or no longer matches its placement, and nothing is destroyed on another; to leave them, apply deletionPolicy: Orphan"
                ),
            )),
            (None, _) => self.check_clear().and_then(|()| ready(&self.matching())),
        };
        host.map(|host| Choice { host, matches: true })
    }
}
