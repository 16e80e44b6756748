//! What a submission asks to run, and whether its subject may.

use std::sync::Arc;

use outrigger_db::{Stored, apply::Note};
use outrigger_model::{
    Invalid, Kind, Labels,
    kinds::{JobSpec, ParameterValues, RunSpec},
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

/// `patch` is a merge patch for the job's spec.
fn of_job(stored: Stored, Submission { spec: patch, parameters, .. }: &Submission) -> Result<Wanted, Status> {
    let job: JobSpec = stored.parse_spec()?;
    let parameters = job.values(parameters)?;
    let patch: Value = serde_json::from_str(if patch.is_empty() { "{}" } else { patch })
        .map_err(|error| Invalid::new("spec", error.to_string()))?;
    let mut base = job.run();
    base.env.extend(parameters.clone());
    let mut merged = json!(base);
    json_patch::merge(&mut merged, &patch);
    let spec: RunSpec = parse_spec(&merged.to_string())?;
    // The run would say that it had one value, and have another.
    if let Some(name) = parameters.keys().find(|name| spec.env.get(*name) != base.env.get(*name)) {
        return Err(Invalid::new(format!("spec.env.{name}"), "that is a parameter; give it with --param").into());
    }
    let (is_as_stored, mut labels) = (spec == base, stored.labels.0);
    labels.insert(names::JOB_LABEL.into(), stored.name.clone());
    let overrides = if is_as_stored { Value::Null } else { patch };
    Ok(Wanted { spec, job: Some(stored.name), parameters, overrides, is_as_stored, labels })
}

impl Runs {
    /// A job that the subject may start.
    pub(super) async fn job(&self, subject: &Subject, name: &str) -> Result<Stored, Status> {
        find_one(&self.context.db, &authz::filter(subject, Verb::Start, Kind::Job, "")?, name).await
    }

    pub(super) async fn wanted(&self, subject: &Subject, submission: &Submission) -> Result<Wanted, Status> {
        if !submission.job.is_empty() {
            return of_job(self.job(subject, &submission.job).await?, submission);
        } else if !submission.parameters.is_empty() {
            return Err(Invalid::new("parameters", "only a stored job has any").into());
        }
        Ok(Wanted { spec: parse_spec(&submission.spec)?, ..Wanted::default() })
    }

    /// A run's own labels are an override too, since rules go by them.
    pub(super) async fn check(&self, subject: &Subject, wanted: Wanted, has_labels: bool) -> Result<Checked, Status> {
        let Wanted { spec, job, parameters, overrides, is_as_stored, labels } = wanted;
        let template = Template::new(subject.project(), &spec);
        if is_as_stored && !has_labels {
            authorise(subject, Verb::Start, Target::Kind(Kind::Job).within(&template.scope).some())?;
        } else {
            Power::to_run(&spec.placement, &spec.user).authorise(&self.context.db, subject).await.map_err(
                |status| {
                    let is_override = job.is_some() && Reason::of(&status) == Some(Reason::Forbidden);
                    let why = format!("the verb start allows parameters and no other override: {}", status.message());
                    if is_override { Reason::Forbidden.status(why) } else { status }
                },
            )?;
            authorise(subject, Verb::Run, Target::Kind(Kind::Machine).within(&template.scope).some())?;
        }
        if !spec.secrets.is_empty() {
            authorise_secrets(subject, spec.secrets.values().filter(|_| !is_as_stored))?;
            // Placement checks again. This tells the caller now.
            let found = self.context.secrets.for_run(subject.project(), &spec.secrets).await?;
            found.map_err(|why| Reason::Invalid.status(why))?;
        }
        let note = Note {
            detail: request_in_words(&spec, &parameters, is_as_stored),
            job,
            started_by: Some(subject.starter()),
            parameters: json_unless_empty(&parameters),
            overrides: (!overrides.is_null()).then(|| overrides.to_string()),
            ..template.note.clone()
        };
        Ok(Checked { template, labels, note: Arc::new(note) })
    }
}
