//! What a machine tells of itself and of its daemons.

use std::collections::HashSet;

use jiff::Timestamp;
use outrigger_db::{
    conditions::{Conditions, Detail},
    standing::Standing,
};
use outrigger_model::kinds::{AlertEvent, Facts, MachineStatus, Usage, to_json};
use outrigger_proto::{
    Reason,
    v1::{AppendDaemonLogRequest, MachineReport, ReportMachineRequest, ReportMachineResponse, Stream},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tonic::Status;
use uuid::Uuid;

use super::{posting::Posting, standing_of, tidy};
use crate::features::context::Context;

const MAX_JSON_BYTES: usize = 32 * 1024;
const MAX_USERS: usize = 1024;
/// As on Linux.
const MAX_USER_BYTES: usize = 256;
/// A disk that was full stays so until it is this far below the mark, so that it does not alert on every report.
const EASED_PERCENT: u32 = 3;

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Status> {
    let parsed = Some(json).filter(|json| json.len() <= MAX_JSON_BYTES && !json.contains("\\u0000"));
    let parsed = parsed.and_then(|json| serde_json::from_str(json).ok());
    parsed.ok_or_else(|| Reason::Invalid.status("facts and usage must each be their JSON, of 32 KiB at most"))
}

fn tidy_report(report: &mut MachineReport) {
    if let Some(ssh) = &mut report.ssh {
        ssh.users.retain(|user| user.len() <= MAX_USER_BYTES);
        ssh.users.truncate(MAX_USERS);
        ssh.users.shrink_to_fit();
    }
    // A part of the list would have the rest count as not allowed.
    if report.users.len() > MAX_USERS || report.users.iter().any(|user| user.len() > MAX_USER_BYTES) {
        report.users = Vec::new();
    }
    let daemons = report.daemons.iter_mut();
    let of_daemons = daemons.flat_map(|it| [&mut it.version, &mut it.reason, &mut it.failed_version, &mut it.failure]);
    let of_upgrade = report.upgrade.iter_mut().flat_map(|upgrade| [&mut upgrade.id, &mut upgrade.reason]);
    [&mut report.version, &mut report.arch, &mut report.digest, &mut report.trouble]
        .into_iter()
        .chain(&mut report.users)
        .chain(of_daemons)
        .chain(of_upgrade)
        .chain(
            report
                .ssh
                .iter_mut()
                .flat_map(|ssh| [&mut ssh.refusal, &mut ssh.host_key].into_iter().chain(&mut ssh.users)),
        )
        .for_each(tidy);
}

/// Every round reads every report, and looks in it only for what the machine was given. So only that is kept, and once.
fn keep_given(report: &mut MachineReport, posting: &Posting) {
    for versions in [&mut report.jobs, &mut report.earlier_jobs] {
        let mut given: HashSet<_> =
            posting.jobs.values().map(|job| &job.version).chain(posting.earlier.keys()).collect();
        versions.retain(|version| given.remove(version));
    }
    let mut given: HashSet<_> = posting.daemons.keys().collect();
    report.daemons.retain(|daemon| given.remove(&daemon.name));
}

/// A daemon that has outlived its agent is as it was last told, until the next agent has asked after its health.
fn keep_known_health(report: &mut MachineReport, before: &MachineReport) {
    for daemon in report.daemons.iter_mut().filter(|daemon| daemon.is_unchecked) {
        let known = before.daemons.iter().find(|it| it.name == daemon.name);
        if let Some(known) = known.filter(|it| it.version == daemon.version && it.restarts == daemon.restarts) {
            daemon.clone_from(known);
        }
    }
}

/// Those that are full, given the subjects of those that were.
fn full_disks(standing: &Standing, usage: &Usage, mark: u32, before: &[String]) -> Conditions {
    let machine = &standing.machine.name;
    let full = usage.disks.iter().filter_map(|disk| {
        let mount: String = disk.mount.chars().take(200).collect();
        let subject = format!("disk/{machine}{mount}");
        let mark = if before.contains(&subject) { mark.saturating_sub(EASED_PERCENT) } else { mark };
        let detail = Detail {
            event: AlertEvent::DiskFull,
            summary: format!("Disk {mount} of machine {machine} is {}% full", disk.percent()),
            recovery: format!("Disk {mount} of machine {machine} is no longer full"),
            reason: format!("{} of its {} MB are left", disk.available_bytes / 1_000_000, disk.total_bytes / 1_000_000),
            machine: Some(machine.clone()),
            labels: standing.machine.labels.0.clone(),
        };
        (disk.percent() >= mark && mount.starts_with('/') && !mount.contains(char::is_control))
            .then_some((subject, detail))
    });
    Conditions(full.collect())
}

pub async fn record_report(
    context: &Context,
    machine: Uuid,
    request: ReportMachineRequest,
) -> Result<ReportMachineResponse, Status> {
    let Context { db, config, .. } = context;
    let mut report = request.report.unwrap_or_default();
    // This comes before any wait, so that no call holds on to a long list of users.
    tidy_report(&mut report);
    let standing = standing_of(db, machine).await?;
    keep_given(&mut report, &Posting::of(&standing)?);
    if let Some(before) = &standing.report {
        keep_known_health(&mut report, before);
    }
    let (facts, mut usage): (Facts, Usage) = (parse(&request.facts)?, parse(&request.usage)?);
    usage.at = Some(Timestamp::now());
    if let Some(ssh) = &mut report.ssh {
        ssh.minutes_ahead = request.clock_ms.saturating_sub(Timestamp::now().as_millisecond()).max(0) as u64 / 60_000;
    }

    let trouble_before = standing.report.as_ref().map_or("", |before| &before.trouble);
    if standing.machine.parse_status::<MachineStatus>()?.facts.as_ref() != Some(&facts)
        || trouble_before != report.trouble
    {
        let trouble = Some(&*report.trouble).filter(|trouble| !trouble.is_empty());
        db.record_facts(&standing.project, machine, &json!(facts), trouble).await?;
    }
    db.record_report(&standing, &report, &to_json(&usage)).await?;
    let before = db.conditions_of(&standing.project, machine).await?;
    let full = full_disks(&standing, &usage, config.alerts.disk_full_percent, &before);
    if !full.0.keys().eq(&before) {
        db.set_conditions(&standing.project, machine, &full).await?;
    }
    let again_after_ms = config.machines.report_interval.millis();
    Ok(ReportMachineResponse { now_ms: Timestamp::now().as_millisecond(), again_after_ms })
}

/// The last words of a daemon that the machine no longer has are dropped.
pub async fn append_daemon_log(
    context: &Context,
    machine: Uuid,
    request: AppendDaemonLogRequest,
) -> Result<(), Status> {
    let AppendDaemonLogRequest { daemon_uid, mut chunks } = request;
    let standing = standing_of(&context.db, machine).await?;
    let is_posted = Posting::of(&standing)?.daemons.values().any(|daemon| daemon.uid == daemon_uid);
    chunks.retain(|chunk| matches!(chunk.stream(), Stream::Stdout | Stream::Stderr) && chunk.offset < 1 << 62);
    match daemon_uid.parse() {
        Ok(daemon) if is_posted => {
            Ok(context.db.append_daemon_log(&standing.project, daemon, machine, &chunks).await?)
        }
        _ => Ok(()),
    }
}

/// Refuses any blob but the program that the machine is to upgrade to.
pub async fn ordered_program(context: &Context, machine: Uuid, digest: &str) -> Result<(), Status> {
    let posting = Posting::of(&standing_of(&context.db, machine).await?)?;
    let is_ordered = posting.upgrade.is_some_and(|upgrade| upgrade.digest == digest);
    is_ordered.then_some(()).ok_or_else(|| Reason::NotFound.status("this machine's orders name no such program"))
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::DaemonReport;

    use super::*;

    #[test]
    fn a_daemon_stays_ready_while_a_new_agent_takes_its_process_over() {
        let of = |daemon: &DaemonReport| MachineReport { daemons: vec![daemon.clone()], ..MachineReport::default() };
        let begun = DaemonReport { name: "d".into(), version: "1".into(), ..DaemonReport::default() };
        let ready = DaemonReport { is_healthy: true, is_proven: true, ..begun.clone() };
        let adopted = DaemonReport { is_unchecked: true, ..begun.clone() };
        for (told, is_same_process) in [
            (DaemonReport { is_down: true, ..adopted.clone() }, true),
            (DaemonReport { version: "2".into(), ..adopted.clone() }, false),
            (DaemonReport { restarts: 1, ..adopted.clone() }, false),
            (adopted, true),
            (begun, false),
        ] {
            let mut report = of(&told);
            keep_known_health(&mut report, &of(&ready));
            assert_eq!(report, of(if is_same_process { &ready } else { &told }));
        }
    }
}
