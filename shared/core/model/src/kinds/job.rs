//! Job: a stored description of runs.

use serde_json::Value;

use super::{FiredBy, JobSpec, JobStatus, Parameters, Schedule};
use crate::{Invalid, Labels, Resource, Scope, Spec, columns::*};

pub(super) const SCHEDULE: Column = Column::new("SCHEDULE", schedule_cell);
pub(super) const NEXT: Column = Column::new("NEXT", next_cell);

fn schedule_cell(Resource { spec, .. }: &Resource) -> String {
    format!("{} {}", text(&spec["schedule"]["cron"]), text(&spec["schedule"]["timeZone"])).trim().into()
}

fn next_cell(Resource { spec, status, .. }: &Resource) -> String {
    if spec["schedule"]["suspend"] == true {
        return "suspended".into();
    }
    if spec["schedule"]["firedBy"] == "machine" && status["updated"] == 0 {
        return text(&status["reason"]);
    }
    if text(&spec["schedule"]["cron"]).trim().eq_ignore_ascii_case("@reboot") {
        return "at boot".into();
    }
    text(&status["nextDueAt"]).parse().map_or_else(|_| text(&status["reason"]), |due| format!("in {}", age(due)))
}

/// How many of the machines that are to fire it have its current version.
fn fired_by_cell(Resource { spec, status, .. }: &Resource) -> String {
    match (&spec["schedule"], &status["desired"]) {
        (Value::Null, _) => String::new(),
        (schedule, _) if schedule["firedBy"] != "machine" => "server".into(),
        (_, Value::Null) => "machines".into(),
        (_, desired) => format!("{}/{desired} machines", status["updated"]),
    }
}

impl JobSpec {
    /// Not public.
    #[doc(hidden)]
    pub fn parameters(&self) -> Parameters<'_> {
        Parameters { declared: &self.parameters, of: "job" }
    }

    /// Its schedule, if machines fire that.
    pub fn machine_schedule(&self) -> Option<&Schedule> {
        self.schedule.as_ref().filter(|schedule| schedule.fired_by == FiredBy::Machine)
    }

    /// Machines that are cut off cannot agree on anything.
    fn check_for_machines(&self) -> Result<(), Invalid> {
        let (rollout, apart) =
            (self.rollout.clone().unwrap_or_default(), "machines that fire a job cannot keep to this");
        let faults = [
            (self.handler.is_some(), "handler", "machines fire only commands and scripts"),
            (self.concurrency.is_some(), "concurrency", apart),
            (self.run().has_folders(), "artifacts", "a run has no artifacts, inputs or outputs"),
            (rollout.max_parallel.is_some(), "rollout.maxParallel", apart),
            (rollout.max_failures.is_some(), "rollout.maxFailures", apart),
            (
                self.rollout.is_none() && self.placement.machine.is_none(),
                "placement",
                "name the machine that fires it, or add rollout: {} for every machine that matches",
            ),
        ];
        match faults.into_iter().find(|(is_wrong, ..)| *is_wrong) {
            Some((_, field, why)) => {
                Err(Invalid::new(format!("spec.{field}"), format!("with firedBy: machine, {why}")))
            }
            None => Ok(()),
        }
    }
}

/// Which field sets a variable.
pub(super) fn setter_of(name: &str, env: &Labels, secrets: &Labels) -> Option<String> {
    [("env", env), ("secrets", secrets)]
        .into_iter()
        .find(|(_, all)| all.contains_key(name))
        .map(|(field, _)| field.into())
}

impl Spec for JobSpec {
    type Status = JobStatus;

    const PLURAL: &str = "jobs";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[NAME, SCHEDULE, NEXT, RUNS, PLACEMENT, AGE, Column::new("FIRED-BY", fired_by_cell)];

    fn check(&self) -> Result<(), Invalid> {
        self.parameters().check(self.schedule.is_some(), |name| setter_of(name, &self.env, &self.secrets))?;
        self.run().check()?;
        self.machine_schedule().map_or(Ok(()), |_| self.check_for_machines())?;
        self.schedule.as_ref().map_or(Ok(()), Schedule::check)
    }
}
