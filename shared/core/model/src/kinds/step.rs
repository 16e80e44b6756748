//! One step of a workflow, by itself.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    JobSpec, ParameterValues, RunSpec, Step, is_default,
    job::setter_of,
    parameter::check_variable,
    run::{check_timeout, passable},
    scalar,
};
use crate::{Duration, Invalid, Spec, artifacts, names};

/// Of one `forEach`.
pub const MAX_ITEMS: usize = 10_000;
const DEFAULT_PARALLEL: u32 = 256;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum When {
    #[default]
    Success,
    Failure,
    Always,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Approval {
    /// What the person is asked.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    /// With no answer by then, the step has timed out. By default it waits.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
}

/// What a step's run is a part of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StepOf {
    pub workflow: String,
    /// The workflow's run.
    pub run: String,
    pub name: String,
    /// The item's number, from 0, or the machine of a rollout.
    #[serde(skip_serializing_if = "is_default")]
    pub part: String,
    /// The steps whose artifacts it may read.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<String>,
    /// The machines that its rollout leaves out, since it succeeded there in an earlier run.
    #[serde(skip_serializing_if = "is_default")]
    pub done: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval: Option<Approval>,
}

impl StepOf {
    /// What the names of its runs start with.
    pub fn prefix(&self) -> String {
        [(&self.workflow, 28), (&self.name, 17)]
            .map(|(name, most)| name.get(..most).unwrap_or(name).trim_end_matches('-'))
            .join("-")
    }
}

/// `STEP.OUTPUT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputName<'a> {
    pub step: &'a str,
    pub name: &'a str,
}

impl<'a> OutputName<'a> {
    /// In place of a step's name, it stands for the workflow's parameters.
    pub const PARAMETERS: &'static str = "parameters";

    pub fn parse(text: &'a str) -> Result<Self, String> {
        let parts = text.split_once('.').filter(|(_, name)| artifacts::is_identifier(name));
        let (step, name) =
            parts.ok_or_else(|| format!("{} is not STEP.OUTPUT, as in dump.DAY", names::quoted(text)))?;
        Ok(Self { step, name })
    }
}

impl Step {
    /// The steps whose artifacts it gets.
    pub fn inputs(&self) -> &[String] {
        self.inputs.as_deref().unwrap_or(&self.needs)
    }

    /// `maxParallel`, or its default.
    pub fn max_parallel(&self) -> usize {
        self.max_parallel.unwrap_or(DEFAULT_PARALLEL) as usize
    }

    /// Whether it has a command, a script or a handler of its own.
    pub fn is_inline(&self) -> bool {
        self.job.is_none() && self.approval.is_none()
    }

    /// Not public: what it gives its job's parameters, of which `outputs` are from `envFrom`.
    #[doc(hidden)]
    pub fn given(&self, job: &JobSpec, workflow: &ParameterValues, outputs: ParameterValues) -> ParameterValues {
        let passed = workflow.clone().into_iter().filter(|(name, _)| job.parameters.contains_key(name));
        let with = self.with.iter().filter_map(|(name, value)| Some((name.clone(), scalar(value).ok()?)));
        passed.chain(with).chain(outputs).collect()
    }

    /// Not public: checks all that can be known of it and its job before its turn. `has` says which parameters the workflow has.
    #[doc(hidden)]
    pub fn check_job(&self, job: &JobSpec, has: impl Fn(&str) -> bool) -> Result<(), Invalid> {
        let parameters = job.parameters();
        for (name, value) in &self.with {
            let accepted = parameters.find(name).and_then(|parameter| parameter.accept(&scalar(value)?));
            accepted.map_err(Invalid::at(&format!("spec.with.{name}")))?;
        }
        for name in self.env_from.keys() {
            let why = |why| format!("with job, it can set only the job's parameters: {why}");
            parameters.find(name).map_err(|it| Invalid::new(format!("spec.envFrom.{name}"), why(it)))?;
        }
        let is_given = |name: &str| self.with.contains_key(name) || self.env_from.contains_key(name) || has(name);
        if let Some((name, _)) = job.parameters.iter().find(|(name, it)| it.default.is_null() && !is_given(name)) {
            return Err(Invalid::new(
                "spec.with",
                format!("the job's parameter {name} has no default, so it must be given"),
            ));
        }
        self.check_fan_out(&job.run())
    }

    fn check_fan_out(&self, run: &RunSpec) -> Result<(), Invalid> {
        match self.for_each.is_some() && run.rollout.is_some() {
            true => Err(Invalid::new("spec.forEach", "a step cannot both run for each item and be a rollout")),
            false => Ok(()),
        }
    }

    /// Not public: whether a value from another step can be a variable.
    #[doc(hidden)]
    pub fn check_value(name: &str, value: &str) -> Result<(), String> {
        passable(value, name.len() + 1)
    }

    /// A fault's field begins with `spec`, which stands for the step.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        names::check_name(&self.name).map_err(Invalid::at("spec.name"))?;
        let (run, is_approval) = (self.run(), self.approval.is_some());
        let works =
            [!run.command.is_empty(), run.script.is_some(), run.handler.is_some(), self.job.is_some(), is_approval];
        if works.into_iter().filter(|is_given| *is_given).count() != 1 {
            return Err(Invalid::new("spec", "give exactly one of command, script, handler, job and approval"));
        }
        let own_field = serde_json::json!(run).as_object().and_then(|fields| fields.keys().next().cloned());
        let own_field = own_field.filter(|_| !self.is_inline());
        let not_for_approval = "an approval runs nothing, and has only message and timeout, under approval";
        let faults = [
            (self.name == OutputName::PARAMETERS, "name", "in envFrom this name stands for the workflow's parameters"),
            (own_field.is_some() && is_approval, own_field.as_deref().unwrap_or_default(), not_for_approval),
            (
                own_field.is_some(),
                own_field.as_deref().unwrap_or_default(),
                "a step runs its job as that is stored, so set this in the job",
            ),
            (is_approval && self.for_each.is_some(), "forEach", not_for_approval),
            (is_approval && !self.env_from.is_empty(), "envFrom", not_for_approval),
            (is_approval && self.inputs.is_some(), "inputs", not_for_approval),
            (self.job.is_none() && !self.with.is_empty(), "with", "it is for a job's parameters; here, use env"),
            (self.for_each.is_none() && self.max_parallel.is_some(), "maxParallel", "it is for forEach"),
            (!(1..=MAX_ITEMS).contains(&self.max_parallel()), "maxParallel", "must be from 1 to 10,000"),
            (
                self.when == When::Failure && self.needs.is_empty(),
                "when",
                "name in needs the steps whose failure it is for",
            ),
        ];
        if let Some((_, field, why)) = faults.into_iter().find(|(is_wrong, ..)| *is_wrong) {
            return Err(Invalid::new(format!("spec.{field}"), why));
        }
        for name in self.env_from.keys() {
            let setter = setter_of(name, &self.env, &self.secrets).or(self.with.get(name).map(|_| "with".into()));
            let checked = setter.map_or(check_variable(name), |setter| Err(format!("{setter} sets this variable too")));
            checked.map_err(Invalid::at(&format!("spec.envFrom.{name}")))?;
        }
        for (name, value) in &self.with {
            scalar(value).map_err(Invalid::at(&format!("spec.with.{name}")))?;
        }
        match (&self.job, &self.approval) {
            (Some(job), _) => names::check_name(job).map_err(Invalid::at("spec.job")),
            (_, Some(Approval { message, .. })) if message.len() > MAX_MESSAGE_BYTES || message.contains('\0') => {
                Err(Invalid::new("spec.approval.message", "it may have 1,024 bytes at most, and no zero byte"))
            }
            (_, Some(approval)) => check_timeout(approval.timeout).map_err(Invalid::at("spec.approval.timeout")),
            _ => run.check().and_then(|()| self.check_fan_out(&run)),
        }
    }
}
