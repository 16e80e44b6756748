//! What a submission asks to run, and whether its subject may.

use std::sync::Arc;

use outrigger_db::{Stored, apply::Note};
use outrigger_model::{
    Invalid, Kind, Labels,
    kinds::{JobSpec, ParameterValues, RunSpec, StepStatus, WorkflowSpec, to_json},
    names, parse_spec,
};
use outrigger_proto::{Reason, v1::Submission};
use serde_json::{Value, json};
use tonic::Status;

use super::Runs;
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    features::{
        placement::{Template, json_unless_empty, request_in_words},
        resources::{Draft, Power, authorise_secrets},
        workflows,
    },
    store::find_one,
};

/// A spec, and how it came to be.
#[derive(Default)]
pub struct Wanted {
    pub spec: RunSpec,
    pub job: Option<String>,
    pub parameters: ParameterValues,
    pub overrides: Value,
    /// The job's own spec, which the verb `start` alone allows.
    pub is_as_stored: bool,
    /// Those that it has from its job.
    pub labels: Labels,
    /// The first statuses of its steps, if it keeps some of an earlier run.
    pub steps: Option<Vec<StepStatus>>,
}

/// What any number of runs can be made from.
pub struct Checked {
    pub template: Template,
    pub labels: Labels,
    note: Arc<Note>,
}

impl Checked {
    pub fn draft(&self, name: String, own_labels: &Labels) -> Draft {
        let labels = own_labels.clone().into_iter().chain(self.labels.clone()).collect();
        Draft::of_run(&self.template, name, labels, self.note.clone())
    }
}

/// A step may read what others have made, so nobody may write what makes a run one.
fn written_by_user(json: &str) -> Result<RunSpec, Invalid> {
    let spec: RunSpec = parse_spec(json)?;
    match (&spec.workflow, &spec.step) {
        (None, None) => Ok(spec),
        _ => Err(Invalid::new("spec", "only a Workflow makes a run that has workflow or step")),
    }
}

/// `patch` is a merge patch for the job's spec.
fn of_job(stored: Stored, Submission { spec: patch, parameters, .. }: &Submission) -> Result<Wanted, Status> {
    let job: JobSpec = stored.parse_spec()?;
    let parameters = job.parameters().values(parameters)?;
    let patch: Value = serde_json::from_str(if patch.is_empty() { "{}" } else { patch })
        .map_err(|error| Invalid::new("spec", error.to_string()))?;
    let mut base = job.run();
    base.env.extend(parameters.clone());
    let mut merged = json!(base);
    json_patch::merge(&mut merged, &patch);
    let spec = written_by_user(&merged.to_string())?;
    // The run would say that it had one value, and have another.
    if let Some(name) = parameters.keys().find(|name| spec.env.get(*name) != base.env.get(*name)) {
        return Err(Invalid::new(format!("spec.env.{name}"), "that is a parameter; give it with --param").into());
    }
    let (is_as_stored, mut labels) = (spec == base, stored.labels.0);
    labels.insert(names::JOB_LABEL.into(), stored.name.clone());
    let overrides = if is_as_stored { Value::Null } else { patch };
    Ok(Wanted { spec, job: Some(stored.name), parameters, overrides, is_as_stored, labels, steps: None })
}

impl Runs {
    /// A job that the subject may start.
    pub(super) async fn job(&self, subject: &Subject, name: &str) -> Result<Stored, Status> {
        find_one(&self.context.db, &authz::filter(subject, Verb::Start, Kind::Job, "")?, name).await
    }

    /// A run of a workflow that the subject may start.
    pub(super) async fn of_workflow(
        &self,
        subject: &Subject,
        name: &str,
        given: &ParameterValues,
    ) -> Result<Wanted, Status> {
        let db = &self.context.db;
        let stored = find_one(db, &authz::filter(subject, Verb::Start, Kind::Workflow, "")?, name).await?;
        let workflow: WorkflowSpec = stored.parse_spec()?;
        let parameters = workflow.parameters().values(given)?;
        let (spec, checked) = workflows::run_of(db, subject.project(), (&stored, &workflow), &parameters).await?;
        checked?;
        let labels = workflows::own_labels(name, &stored.labels.0);
        Ok(Wanted { spec, parameters, is_as_stored: true, labels, ..Wanted::default() })
    }

    pub(super) async fn wanted(&self, subject: &Subject, submission: &Submission) -> Result<Wanted, Status> {
        if !submission.workflow.is_empty() {
            if !submission.job.is_empty() || !["", "{}"].contains(&submission.spec.as_str()) {
                return Err(Invalid::new("spec", "a workflow runs as it is stored, and takes only parameters").into());
            }
            return self.of_workflow(subject, &submission.workflow, &submission.parameters).await;
        } else if !submission.job.is_empty() {
            return of_job(self.job(subject, &submission.job).await?, submission);
        } else if !submission.parameters.is_empty() {
            return Err(Invalid::new("parameters", "only a stored job or workflow has any").into());
        }
        Ok(Wanted { spec: written_by_user(&submission.spec)?, ..Wanted::default() })
    }

    /// The right to run something other than what is stored.
    async fn authorise_override(&self, subject: &Subject, spec: &RunSpec, scope: &str) -> Result<(), Status> {
        let powers = match &spec.workflow {
            Some(workflow) => workflows::powers(&workflow.steps),
            None => vec![Power::to_run(&spec.placement, &spec.user)],
        };
        for power in powers {
            power.authorise(&self.context.db, subject).await?;
        }
        authorise(subject, Verb::Run, Target::Kind(Kind::Machine).within(scope).some()).map(drop)
    }

    /// A run's own labels are an override too, since rules go by them.
    pub(super) async fn check(&self, subject: &Subject, wanted: Wanted, has_labels: bool) -> Result<Checked, Status> {
        let Wanted { spec, job, parameters, overrides, is_as_stored, labels, steps } = wanted;
        let template = Template::new(subject.project(), &spec);
        if is_as_stored && !has_labels {
            let kind = if spec.workflow.is_some() { Kind::Workflow } else { Kind::Job };
            authorise(subject, Verb::Start, Target::Kind(kind).within(&template.scope).some())?;
        } else {
            self.authorise_override(subject, &spec, &template.scope).await.map_err(|status| {
                let is_stored = job.is_some() || spec.workflow.is_some();
                let why = format!("the verb start allows parameters and no other override: {}", status.message());
                if is_stored && Reason::of(&status) == Some(Reason::Forbidden) {
                    Reason::Forbidden.status(why)
                } else {
                    status
                }
            })?;
        }
        let of_steps = spec.workflow.iter().flat_map(|workflow| {
            workflow.steps.iter().map(|step| &step.secrets).chain(workflow.jobs.values().map(|job| &job.spec.secrets))
        });
        for secrets in of_steps.chain([&spec.secrets]).filter(|secrets| !secrets.is_empty()).collect::<Vec<_>>() {
            authorise_secrets(subject, secrets.values().filter(|_| !is_as_stored))?;
            // Placement checks again. This tells the caller now.
            let found = self.context.secrets.for_run(subject.project(), secrets).await?;
            found.map_err(|why| Reason::Invalid.status(why))?;
        }
        let note = Note {
            detail: request_in_words(&spec, &parameters, is_as_stored),
            job,
            started_by: Some(subject.starter()),
            parameters: json_unless_empty(&parameters),
            overrides: (!overrides.is_null()).then(|| overrides.to_string()),
            steps: steps.map(|steps| to_json(&steps)).or_else(|| template.note.steps.clone()),
            ..template.note.clone()
        };
        Ok(Checked { template, labels, note: Arc::new(note) })
    }
}
