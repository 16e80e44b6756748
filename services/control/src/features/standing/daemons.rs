//! Which version of a daemon each machine is to run: updates go machine by machine, and back if one fails. It does no I/O.

use outrigger_model::kinds::{DaemonPhase, DaemonSpec, DaemonStatus, OnMachine};
use outrigger_proto::v1::DaemonReport;
use serde::{Deserialize, Serialize};

use super::{
    fleet::{Member, Secrets, first_reason},
    posting::PostedDaemon,
};

/// What a machine that has fallen silent in its turn gets, beyond the time that its daemon has to get healthy. The new
/// version may be what cut it off, and it then goes back by itself.
const SILENCE_MS: i64 = 120_000;

/// What rounds remember of one daemon.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The last version that was rolled out, and so the one to go back to.
    pub stable: Option<String>,
    pub failed: Option<Failed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failed {
    version: String,
    pub reason: String,
}

pub struct Daemon<'a> {
    pub name: &'a str,
    pub uid: String,
    pub version: &'a str,
    pub spec: &'a DaemonSpec,
    pub spec_bytes: usize,
}

/// The daemon on one machine.
struct Replica<'a> {
    member: &'a mut Member,
    /// Empty until the machine has said anything of it.
    report: DaemonReport,
    posted: PostedDaemon,
}

impl Replica<'_> {
    fn runs_posted(&self) -> bool {
        self.report.version == self.posted.version
    }

    fn has_failed(&self) -> bool {
        self.posted.fallback.is_some() && self.report.failed_version == self.posted.version
    }

    /// Ends its turn, if that is over.
    fn settle(&mut self, wanted: &str, late_before_ms: i64) {
        let is_done = self.runs_posted() && self.report.is_proven;
        let is_hopeless = self.runs_posted() && self.report.is_down && self.posted.fallback.is_none();
        let is_late = self.posted.changing_since_ms.is_some_and(|since| since < late_before_ms);
        if is_done || is_hopeless || is_late || self.has_failed() {
            self.posted.changing_since_ms = None;
        }
        if self.has_failed() && self.posted.version != wanted {
            self.posted.version = self.posted.fallback.take().unwrap_or_default();
        } else if is_done {
            self.posted.fallback = None;
        }
    }

    /// `user` is that of the daemon's current version. A machine that does not allow it is given the version all the
    /// same, so that it goes back to the one before, where leaving it out would stop the daemon.
    fn state(&self, version: &str, user: Option<&str>) -> OnMachine {
        let Self { member, report, posted } = self;
        let is_lacking = posted.version == version && !self.has_failed() && !report.is_healthy;
        let mut on = match member.refusal_of(user) {
            _ if !member.is_working() => member.state("Offline", "it is offline"),
            Some(unable) if is_lacking => unable,
            _ if report.is_down => member.state("Down", &report.reason),
            _ if self.has_failed() => member.state("RolledBack", &report.failure),
            _ if self.runs_posted() && report.is_proven => member.state("Ready", ""),
            _ if !self.runs_posted() && !member.report.trouble.is_empty() => {
                member.state("Down", &member.report.trouble)
            }
            _ if self.runs_posted() && report.restarts > 0 => member.state("Restarting", &report.reason),
            _ => member
                .state("Starting", Some(&*report.reason).filter(|why| !why.is_empty()).unwrap_or("it is starting")),
        };
        (on.version, on.restarts) = (report.version.clone(), report.restarts);
        on
    }
}

impl Daemon<'_> {
    pub fn decide(&self, memory: &mut Memory, members: &mut [Member], secrets: &Secrets, now_ms: i64) -> DaemonStatus {
        memory.failed.take_if(|failed| failed.version != self.version);
        let mut status = DaemonStatus::default();
        if self.spec.suspend {
            (status.reason, status.version) = ("it is suspended".into(), self.version.into());
            return status;
        }
        let mut replicas = Vec::new();
        for member in members.iter_mut().filter(|member| member.is_chosen_by(&self.spec.placement)) {
            // Its orders may hold two versions.
            match member.take(2 * self.spec_bytes, &self.spec.secrets) {
                Ok(()) => replicas.push(self.replica(member, memory)),
                Err(unable) => status.machines.push(unable),
            }
        }

        self.note_failure(memory, &replicas);
        let wanted = memory.failed.as_ref().and(memory.stable.clone()).unwrap_or(self.version.into());
        let deadline = self.spec.health.clone().unwrap_or_default().deadline;
        let turn_ms = (deadline.millis() + self.spec.update.min_healthy.millis()) as i64 + SILENCE_MS;
        replicas.iter_mut().for_each(|replica| replica.settle(&wanted, now_ms - turn_ms));
        self.give_turns(&mut replicas, &wanted, memory.stable.is_none(), now_ms);

        let is_under_way = |it: &Replica<'_>| {
            it.posted.changing_since_ms.is_some() || (it.member.is_working() && it.posted.version != wanted)
        };
        let is_updating = replicas.iter().any(is_under_way);
        let is_proven = replicas.iter().any(|it| it.report.version == self.version && it.report.is_proven);
        if memory.failed.is_none() && is_proven && !is_updating {
            memory.stable = Some(self.version.into());
        }

        for replica in replicas {
            status.machines.push(replica.state(self.version, self.spec.user.as_deref()));
            status.ready += u32::from(replica.member.is_working() && replica.report.is_proven);
            status.updated += u32::from(replica.report.version == self.version);
            replica.member.next.secrets_revision += secrets.revision_of(&self.spec.secrets);
            replica.member.next.daemons.insert(self.name.into(), replica.posted);
        }
        status.machines.sort_by(|one, other| one.name.cmp(&other.name));
        (status.desired, status.version) = (status.machines.len() as u32, self.version.into());
        (status.phase, status.reason) = phase(&status.machines, memory, is_updating);
        status
    }

    fn replica<'a>(&self, member: &'a mut Member, memory: &Memory) -> Replica<'a> {
        let before = member.before.daemons.get(self.name).filter(|posted| posted.uid == self.uid).cloned();
        let report = member.report.daemons.iter().find(|report| before.is_some() && report.name == self.name);
        // A new machine starts with the version that is known to work, and takes its turn like any other.
        let first = || PostedDaemon {
            uid: self.uid.clone(),
            version: memory.stable.clone().unwrap_or(self.version.into()),
            ..PostedDaemon::default()
        };
        let posted = PostedDaemon {
            min_healthy_ms: self.spec.update.min_healthy.millis(),
            offline_for_ms: self.spec.offline_for().millis(),
            ..before.clone().unwrap_or_else(first)
        };
        Replica { report: report.cloned().unwrap_or_default(), posted, member }
    }

    /// Only a machine on which the daemon worked before can fail an update, so that one broken machine does not block them all.
    fn note_failure(&self, memory: &mut Memory, replicas: &[Replica<'_>]) {
        let is_update = memory.stable.as_ref().is_some_and(|stable| stable != self.version);
        let failed = replicas.iter().find(|it| it.posted.version == self.version && it.has_failed());
        if let Some(Replica { member, report, .. }) = failed.filter(|_| is_update && memory.failed.is_none()) {
            let reason =
                format!("its new version was rolled back, since on machine {} {}", member.site.name, report.failure);
            memory.failed = Some(Failed { version: self.version.into(), reason });
        }
    }

    /// A machine that is offline waits for its turn too, or an outage of ours would have them all change at once.
    fn give_turns(&self, replicas: &mut [Replica<'_>], wanted: &str, has_never_worked: bool, now_ms: i64) {
        let mut changing = replicas.iter().filter(|it| it.posted.changing_since_ms.is_some()).count() as u32;
        for replica in replicas.iter_mut().filter(|it| it.posted.version != wanted) {
            let is_down = replica.member.is_working() && replica.runs_posted() && replica.report.is_down;
            let Replica { member, posted, .. } = replica;
            if posted.changing_since_ms.is_some() {
                posted.fallback.take_if(|fallback| fallback == wanted);
                posted.changing_since_ms = Some(now_ms);
            } else if has_never_worked || is_down {
                posted.fallback = None;
            } else if member.is_working() && changing < self.spec.update.max_parallel {
                changing += 1;
                posted.fallback = posted.fallback.take().or(Some(posted.version.clone())).filter(|back| back != wanted);
                posted.changing_since_ms = Some(now_ms);
            } else {
                continue;
            }
            posted.version = wanted.into();
        }
    }
}

fn phase(machines: &[OnMachine], memory: &Memory, is_updating: bool) -> (DaemonPhase, String) {
    let reason = |states: &[&str]| first_reason(machines.iter().filter(|on| states.contains(&&*on.state)));
    let trouble = reason(&["Down", "RolledBack", "TooOld", "Unable", "Restarting"]).or_else(|| reason(&["Offline"]));
    match (&memory.failed, trouble, reason(&["Starting"])) {
        _ if machines.is_empty() => (DaemonPhase::Pending, "no machine matches its placement".into()),
        (Some(failed), ..) => (DaemonPhase::Degraded, failed.reason.clone()),
        (_, trouble, starting) if is_updating => (DaemonPhase::Updating, starting.or(trouble).unwrap_or_default()),
        (_, Some(trouble), _) => (DaemonPhase::Degraded, trouble),
        (.., Some(starting)) => (DaemonPhase::Pending, starting),
        _ => (DaemonPhase::Ready, String::new()),
    }
}

#[cfg(test)]
mod tests {
    use outrigger_model::kinds::SideState;
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{from_value, json};

    use super::*;

    /// Machines that follow their postings, and on which any version whose name starts with `bad` fails.
    struct World {
        members: Vec<Member>,
        memory: Memory,
        spec: DaemonSpec,
    }

    impl World {
        fn new(count: usize, max_parallel: u32) -> Self {
            let status = json!({"worker": {"state": "Online", "commands": true}});
            let member = |_| Member { status: from_value(status.clone()).unwrap(), ..Member::default() };
            let spec =
                json!({"command": ["a"], "placement": {"anywhere": true}, "update": {"maxParallel": max_parallel}});
            let members = (0..count).map(member).collect();
            let mut world = Self { members, memory: Memory::default(), spec: from_value(spec).unwrap() };
            world.settle("first");
            world
        }

        fn round(&mut self, version: &str) -> DaemonStatus {
            let daemon = Daemon { name: "d", uid: "u".into(), version, spec: &self.spec, spec_bytes: 0 };
            let status = daemon.decide(&mut self.memory, &mut self.members, &Secrets::default(), 0);
            self.members.iter_mut().for_each(|member| member.before = std::mem::take(&mut member.next));
            status
        }

        fn follow(&mut self, index: usize) {
            let member = &mut self.members[index];
            let PostedDaemon { version, fallback, .. } = member.before.daemons["d"].clone();
            let (version, failed_version) = match fallback.filter(|_| version.starts_with("bad")) {
                Some(fallback) => (fallback, version),
                None => (version, String::new()),
            };
            let is_down = version.starts_with("bad");
            let report = DaemonReport {
                name: "d".into(),
                version,
                failed_version,
                is_down,
                is_proven: !is_down,
                ..Default::default()
            };
            if member.is_working() {
                member.report.daemons = vec![report];
            }
        }

        fn settle(&mut self, version: &str) -> DaemonStatus {
            for _ in 0..2 * self.members.len() + 2 {
                self.round(version);
                (0..self.members.len()).for_each(|index| self.follow(index));
            }
            self.round(version)
        }

        fn posted(&self) -> Vec<&str> {
            self.members.iter().map(|member| &*member.before.daemons["d"].version).collect()
        }
    }

    #[test]
    fn an_update_goes_in_turns_and_a_bad_one_reaches_no_second_machine() {
        let mut world = World::new(3, 1);
        assert_eq!(world.round("good").phase, DaemonPhase::Updating);
        assert_eq!(world.posted(), ["good", "first", "first"]);
        assert_eq!(world.settle("good").phase, DaemonPhase::Ready);
        world.round("bad");
        world.follow(0);
        assert!(world.round("bad").reason.contains("rolled back"));
        assert_eq!(world.posted(), ["good"; 3]);
        assert_eq!(
            (world.settle("bad").phase, world.settle("good").phase),
            (DaemonPhase::Degraded, DaemonPhase::Ready)
        );
    }

    #[test]
    fn a_machine_that_does_not_allow_the_user_is_unable_and_keeps_the_version_before() {
        let mut world = World::new(1, 1);
        world.members[0].report.users = vec!["ana".into()];
        world.spec.user = Some("bob".into());
        let on = world.round("bad").machines.remove(0);
        assert!(on.state == "Unable" && on.reason.contains("--run-as does not name the user bob"), "{}", on.reason);
        assert_eq!(world.settle("bad").machines[0].state, "Ready");
        assert_eq!(world.posted(), ["first"]);
        world.spec.user = Some("ana".into());
        assert_eq!(world.round("good").machines[0].state, "Starting");
    }

    #[test]
    fn machines_that_were_offline_take_turns_when_they_return() {
        let mut world = World::new(3, 1);
        world.members[1..].iter_mut().for_each(|member| member.status.worker.state = SideState::Offline);
        world.settle("good");
        assert_eq!(world.posted(), ["good", "first", "first"]);
        world.members.iter_mut().for_each(|member| member.status.worker.state = SideState::Online);
        world.round("good");
        assert_eq!(world.posted(), ["good", "good", "first"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_machine_is_left_on_a_bad_version_and_few_change_at_once(
            max_parallel in 1..3_u32,
            steps in prop::collection::vec((0..4_usize, 0..6_u8), 0..60),
        ) {
            let (mut world, mut version) = (World::new(4, max_parallel), "first");
            for (index, step) in steps {
                match step {
                    0 => version = ["good", "better", "bad", "bad2"][index],
                    1 => world.members[index].status.worker.state = SideState::Offline,
                    2 => world.members[index].status.worker.state = SideState::Online,
                    _ => world.follow(index),
                }
                world.round(version);
                let postings = world.members.iter().map(|member| &member.before.daemons["d"]);
                prop_assert!(postings.filter(|posted| posted.changing_since_ms.is_some()).count() as u32 <= max_parallel);
                prop_assert!(world.members.iter().all(|member| !member.report.daemons[0].is_down));
            }
            world.members.iter_mut().for_each(|member| member.status.worker.state = SideState::Online);
            let status = world.settle(version);
            prop_assert_eq!((status.ready, status.updated), (4, if version.starts_with("bad") { 0 } else { 4 }));
        }
    }
}
