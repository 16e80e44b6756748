//! Which machines fire a job, and which of them have its current version. It does no I/O.

use outrigger_model::kinds::{JobSpec, JobStatus, Schedule, to_json};

use super::{
    fleet::{Member, Secrets, first_reason},
    posting::PostedJob,
};

pub struct Job<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub spec: &'a JobSpec,
    pub spec_bytes: usize,
    pub schedule: &'a Schedule,
}

impl Job<'_> {
    fn secret_trouble(&self, secrets: &Secrets) -> Option<String> {
        self.spec.secrets.values().find_map(|name| match secrets.0.get(name) {
            Some(secret) if secret.set_at.is_some() && secret.is_offline => None,
            Some(secret) if secret.set_at.is_some() => Some(format!(
                "secret {name} lacks offline: true, so a machine loses it when its agent restarts offline"
            )),
            _ => Some(format!("secret {name} has no value; set it with `outrigger secret set {name} --offline`")),
        })
    }

    fn is_for(&self, member: &Member) -> bool {
        let only = self.spec.rollout.as_ref().and_then(|rollout| rollout.machines.as_ref());
        member.is_chosen_by(&self.spec.placement) && only.is_none_or(|only| only.contains(&member.site.name))
    }

    /// The version of this job that a machine last said that it fires.
    fn held_by(&self, member: &Member) -> Option<String> {
        let posted = member.before.jobs.get(self.name).map(|job| &job.version);
        let earlier = member.before.earlier.iter().filter(|(_, job)| *job == self.name).map(|(version, _)| version);
        posted.into_iter().chain(earlier).find(|version| member.report.jobs.contains(version)).cloned()
    }

    pub fn decide(&self, members: &mut [Member], secrets: &Secrets, now_ms: i64) -> JobStatus {
        let timing = to_json(&(&self.schedule.cron, &self.schedule.time_zone));
        let mut status = JobStatus::default();
        for member in members {
            let held = self.held_by(member);
            let mut on = if self.schedule.suspend || !self.is_for(member) {
                if held.is_none() {
                    continue;
                }
                member.state("Leaving", "it goes on firing the job until it has heard from control")
            } else if let Some(unable) = member.refusal_of(self.spec.user.as_deref()) {
                unable
            } else if let Err(unable) = member.take(self.spec_bytes, &self.spec.secrets) {
                unable
            } else {
                let since_ms =
                    member.before.jobs.get(self.name).filter(|job| job.timing == timing).map(|job| job.since_ms);
                let posted = PostedJob {
                    version: self.version.into(),
                    timing: timing.clone(),
                    since_ms: since_ms.unwrap_or(now_ms),
                };
                member.next.jobs.insert(self.name.into(), posted);
                member.next.secrets_revision += secrets.revision_of(&self.spec.secrets);
                match (held.as_deref(), &member.report.trouble) {
                    (Some(held), _) if held == self.version => member.state("Current", ""),
                    _ if member.is_working() && !member.report.trouble.is_empty() => {
                        member.state("Refused", &member.report.trouble)
                    }
                    (Some(_), _) => {
                        member.state("Outdated", "it fires an earlier version until it has heard from control")
                    }
                    (None, _) => member.state("Pending", "it has not got the job yet"),
                }
            };
            on.version = held.unwrap_or_default();
            status.machines.push(on);
        }

        let count =
            |is_counted: fn(&str) -> bool| status.machines.iter().filter(|on| is_counted(&on.state)).count() as u32;
        let (desired, updated) = (count(|state| state != "Leaving"), count(|state| state == "Current"));
        let unmatched = (desired == 0 && !self.schedule.suspend).then(|| "no machine matches its placement".to_owned());
        let of_machines =
            |states: &[&str]| first_reason(status.machines.iter().filter(|on| states.contains(&&*on.state)));
        status.reason = unmatched
            .or_else(|| of_machines(&["TooOld", "Unable", "Refused"]))
            .or_else(|| self.secret_trouble(secrets))
            .or_else(|| of_machines(&["Pending", "Outdated", "Leaving"]))
            .unwrap_or_default();
        (status.desired, status.updated) = (Some(desired), Some(updated));
        status
    }
}

/// Once every job has been decided: remembers what the machine had, for as long as it may record runs of that.
pub fn settle(member: &mut Member, now_ms: i64) {
    let Member { before, next, report, .. } = member;
    next.earlier = before.earlier.clone();
    if report.serial == before.serial {
        next.earlier.retain(|version, _| report.earlier_jobs.contains(version));
    }
    next.earlier.extend(before.jobs.iter().map(|(name, job)| (job.version.clone(), name.clone())));
    next.earlier.retain(|version, job| next.jobs.get(job).is_none_or(|posted| posted.version != *version));
    next.serial = if next.jobs == before.jobs { before.serial } else { now_ms.max(before.serial + 1) };
}
