//! Which machines upgrade next: one of each architecture, then a few at a time, and none after a rollback. It does no I/O.

use std::collections::BTreeSet;

use outrigger_model::kinds::{MachinePhase, OnMachine, UpgradePhase, UpgradeSpec, UpgradeStatus};
use outrigger_proto::v1::{Program, upgrade_report::State};
use semver::Version;

use super::{
    fleet::{Member, first_reason},
    posting::PostedUpgrade,
};

/// What a machine gets, beyond the upgrade's timeout, to return from its trial.
const RETURN_MS: i64 = 300_000;
/// A node that has made no report in this time is too old to.
const FIRST_REPORT_MS: i64 = 60_000;

pub struct Upgrade<'a> {
    pub id: String,
    pub created_ms: i64,
    pub spec: &'a UpgradeSpec,
    /// The latest to be added first.
    pub programs: &'a [Program],
}

impl Upgrade<'_> {
    /// A worker of the user's own has no agent. A machine that joins while it goes on, as after re-imaging, is never taken back.
    fn is_for(&self, member: &Member, goes_on: bool) -> bool {
        let versions = Version::parse(&member.report.version).ok().zip(Version::parse(&self.spec.version).ok());
        let is_in = member.joined_ms <= self.created_ms
            || member.report.upgrade.as_ref().is_some_and(|report| report.id == self.id)
            || (goes_on && versions.is_some_and(|(own, wanted)| own < wanted));
        let is_no_agent = member.status.worker.since.is_some() && !member.status.worker.commands;
        self.spec.placement.matches(&member.site) && is_in && !is_no_agent
    }

    fn program_for(&self, member: &Member) -> Option<&Program> {
        self.programs.iter().find(|program| program.version == self.spec.version && program.arch == member.report.arch)
    }

    /// Another build of the same version is another program. A machine tries each upgrade once, so one that has done this
    /// one has the program, whatever has been released since.
    fn is_run_by(&self, member: &Member) -> bool {
        let report = &member.report;
        let has_done = report.upgrade.as_ref().is_some_and(|own| own.id == self.id && own.state() == State::Done);
        report.version == self.spec.version
            && (has_done || self.program_for(member).is_none_or(|program| program.digest == report.digest))
    }

    fn state(&self, member: &Member, now_ms: i64) -> OnMachine {
        let is_old = member.has_old_worker()
            || (member.reported_ms.is_none()
                && member.status.worker.since.is_none()
                && member.status.node.since.is_some_and(|since| since.as_millisecond() + FIRST_REPORT_MS < now_ms));
        let version =
            if is_old || member.reported_ms.is_none() { &member.status.version } else { &member.report.version };
        let own = member.report.upgrade.as_ref().filter(|report| report.id == self.id);
        let is_on_trial = member.report.upgrade.as_ref().is_some_and(|report| report.state() == State::Trying);
        let is_online = member.status.phase == MachinePhase::Online;
        let back_by = member.reported_ms.unwrap_or(now_ms) + self.spec.timeout().millis() as i64 + RETURN_MS;
        let is_posted = member.before.upgrade.as_ref().is_some_and(|posted| posted.id == self.id);

        let mut on = match own.map(|report| (report.state(), &report.reason)) {
            Some((State::RolledBack, why)) => member.state("RolledBack", why),
            Some((State::Refused, why)) => member.state("Refused", why),
            Some((State::Trying, _)) if !is_online && back_by < now_ms => {
                member.state("Lost", "it has not come back from trying the new program")
            }
            Some((State::Trying, _)) => member.state("Upgrading", "it is trying the new program"),
            _ if self.is_run_by(member) && !is_old && !is_on_trial => member.state("Upgraded", ""),
            _ if member.next.upgraded_by_ms > self.created_ms => member.state("Superseded", "a later upgrade has it"),
            _ if is_old => member.too_old(),
            _ if !is_online => member.state("Offline", "it upgrades when it returns"),
            _ if member.reported_ms.is_none() || is_on_trial => {
                member.state("Pending", "it is not ready for its turn yet")
            }
            _ if self.program_for(member).is_none() => {
                let why = format!("there is no release of {} for {}", self.spec.version, member.report.arch);
                member.state("Refused", why)
            }
            Some((State::Fetching, why)) if is_posted && !why.is_empty() => member.state("Upgrading", why),
            _ if is_posted => member.state("Upgrading", "it is fetching the new program"),
            _ => member.state("Queued", "it waits for its turn"),
        };
        on.version = version.clone();
        on
    }

    /// The latest upgrade must be decided first. `before` is what its status said of this generation of its spec.
    pub fn decide(&self, before: UpgradeStatus, members: &mut [Member], now_ms: i64) -> UpgradeStatus {
        let chosen = members.iter_mut().filter(|member| self.is_for(member, !before.phase.is_final()));
        let mut chosen: Vec<_> = chosen.map(|member| (self.state(member, now_ms), member)).collect();
        let mut status = before;
        if !status.phase.is_final() {
            let reason = |states: &[&str]| {
                first_reason(chosen.iter().map(|(on, _)| on).filter(|on| states.contains(&&*on.state)))
            };
            let (offline, unable) = (reason(&["Offline"]), reason(&["Refused", "TooOld"]));
            (status.phase, status.reason) = match reason(&["RolledBack", "Lost"]) {
                Some(why) => (UpgradePhase::Failed, format!("it has stopped, since {why}")),
                None if chosen.is_empty() => (UpgradePhase::Failed, "no machine matches its placement".into()),
                None if reason(&["Upgrading", "Queued", "Pending"]).is_some() => (UpgradePhase::Running, String::new()),
                None if offline.is_some() => (UpgradePhase::Waiting, unable.or(offline).unwrap_or_default()),
                None => unable.map_or((UpgradePhase::Succeeded, String::new()), |why| (UpgradePhase::Failed, why)),
            };
            status.desired = chosen.len() as u32;
            status.upgraded = chosen.iter().filter(|(on, _)| on.state == "Upgraded").count() as u32;
            for (_, member) in &mut chosen {
                member.next.upgraded_by_ms = member.next.upgraded_by_ms.max(self.created_ms);
            }
        }

        if status.phase.is_final() {
            for (on, _) in chosen.iter_mut().filter(|(on, _)| ["Queued", "Offline", "Pending"].contains(&&*on.state)) {
                (on.state, on.reason) = ("Skipped".into(), "the upgrade had stopped before its turn".into());
            }
        } else {
            self.give_turns(&mut chosen);
        }
        status.machines = chosen.into_iter().map(|(on, _)| on).collect();
        status
    }

    fn give_turns(&self, chosen: &mut [(OnMachine, &mut Member)]) {
        let arches = |state: &str| -> BTreeSet<String> {
            chosen.iter().filter(|(on, _)| on.state == state).map(|(_, member)| member.report.arch.clone()).collect()
        };
        let (proven, mut tried) = (arches("Upgraded"), arches("Upgrading"));
        let mut upgrading = chosen.iter().filter(|(on, _)| on.state == "Upgrading").count() as u32;
        for (on, member) in chosen {
            let arch = &member.report.arch;
            let has_turn = on.state == "Queued"
                && upgrading < self.spec.max_parallel()
                && (proven.contains(arch) || tried.insert(arch.clone()));
            upgrading += u32::from(has_turn);
            let is_ours = member.next.upgraded_by_ms == self.created_ms;
            if let Some(program) = self.program_for(member).filter(|_| is_ours && (has_turn || on.state == "Upgrading"))
            {
                let (id, digest) = (self.id.clone(), program.digest.clone());
                member.next.upgrade = Some(PostedUpgrade {
                    id,
                    digest,
                    timeout_ms: self.spec.timeout().millis(),
                    sessions_wait_ms: self.spec.wait_for_sessions().millis(),
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::{MachineReport, UpgradeReport};
    use serde_json::{from_value, json};

    use super::*;

    /// Each word is a machine: its architecture, and then what has become of it. Gives the phase, and which have the order.
    fn decide(machines: &str) -> (UpgradePhase, String) {
        let member = |word: &str| {
            let (arch, how) = word.split_at(1);
            let state = [
                ("trying", State::Trying),
                ("back", State::RolledBack),
                ("refused", State::Refused),
                ("replaced", State::Done),
            ];
            let state = state.into_iter().find(|(name, _)| *name == how).map(|(_, state)| state.into());
            let report = MachineReport {
                version: match how {
                    "done" | "trying" | "rebuilt" | "replaced" => "2.0.0",
                    "newer" => "3.0.0",
                    _ => "1.0.0",
                }
                .into(),
                arch: arch.into(),
                digest: if how == "done" { "released" } else { "other" }.into(),
                upgrade: state.map(|state| UpgradeReport { id: "u".into(), state, reason: String::new() }),
                ..MachineReport::default()
            };
            let mut status = json!({"phase": if how == "off" { "Offline" } else { "Online" }});
            if how == "old" {
                status["worker"] = json!({"since": "2027-01-01T00:00:00Z", "commands": true});
            }
            let joined_ms = if ["new", "newer"].contains(&how) { 2 } else { 0 };
            Member { report, joined_ms, reported_ms: Some(0), status: from_value(status).unwrap(), ..Member::default() }
        };
        let mut members: Vec<_> = machines.split(' ').map(member).collect();
        let programs = ["a", "b"].map(|arch| Program {
            version: "2.0.0".into(),
            arch: arch.into(),
            digest: "released".into(),
            ..Program::default()
        });
        let spec = from_value(json!({"version": "2.0.0", "maxParallel": 2})).unwrap();
        let upgrade = Upgrade { id: "u".into(), created_ms: 1, spec: &spec, programs: &programs };
        let phase = upgrade.decide(UpgradeStatus::default(), &mut members, 2).phase;
        (phase, members.iter().map(|member| if member.next.upgrade.is_some() { 'x' } else { '-' }).collect())
    }

    #[test]
    fn a_canary_of_each_architecture_goes_first_and_a_rollback_stops_the_rest() {
        use UpgradePhase::{Failed, Running, Succeeded, Waiting};
        for (machines, phase, ordered) in [
            ("a a a", Running, "x--"),
            ("aoff a a b", Running, "-x-x"),
            ("atrying a a", Running, "x--"),
            ("adone a a a", Running, "-xx-"),
            ("adone b b", Running, "-x-"),
            ("arefused a a", Running, "-x-"),
            ("adone aback a", Failed, "---"),
            ("adone aoff", Waiting, "--"),
            ("adone aold", Failed, "--"),
            ("adone anew anewer", Running, "-x-"),
            ("adone c", Failed, "--"),
            ("adone bdone", Succeeded, "--"),
        ] {
            assert_eq!(decide(machines), (phase, ordered.into()), "{machines}");
        }
    }

    #[test]
    fn another_build_of_the_same_version_is_replaced_and_only_once() {
        assert_eq!(decide("arebuilt arebuilt"), (UpgradePhase::Running, "x-".into()));
        assert_eq!(decide("adone areplaced"), (UpgradePhase::Succeeded, "--".into()));
    }
}
