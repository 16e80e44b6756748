//! Turns submissions into runs: all of them, or none.

use std::collections::{HashMap, hash_map::Entry};

use outrigger_db::Stored;
use outrigger_model::{
    Invalid, Kind, Labels,
    kinds::{JobSpec, RunSpec},
    names, parse_spec,
};
use outrigger_proto::{
    Reason,
    v1::{Submission, Submitted, applied::Outcome},
};
use serde_json::{Value, json};
use tonic::Status;

use super::{Runs, idempotency};
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    features::{
        placement::{Choices, Template, run_name},
        resources::{Draft, MAX_REQUEST_BYTES, within_limit},
    },
    store::find_one,
};

impl Runs {
    /// What a submission runs, and the labels that its job gives it. With a job, `spec` is a merge patch for the job's.
    pub(super) async fn template(
        &self,
        subject: &Subject,
        project: &str,
        job: &str,
        spec: &str,
    ) -> Result<(Template, Labels), Status> {
        let mut is_as_stored = false;
        let mut labels = Labels::new();
        let spec: RunSpec = if job.is_empty() {
            parse_spec(spec)?
        } else {
            let stored = find_one(&self.context.db, &authz::visible(subject, Kind::Job), job).await?;
            let patch: Value = serde_json::from_str(if spec.is_empty() { "{}" } else { spec })
                .map_err(|error| Invalid::new("spec", error.to_string()))?;
            let base = json!(stored.parse_spec::<JobSpec>()?.run());
            let mut merged = base.clone();
            json_patch::merge(&mut merged, &patch);
            is_as_stored = merged == base;
            labels = stored.labels.0;
            labels.insert(names::JOB_LABEL.into(), job.into());
            parse_spec(&merged.to_string())?
        };
        let template = Template::new(project, &spec);
        authorise(subject, Verb::Run, Target::Kind(Kind::Run).within(&template.scope))?;
        if !spec.secrets.is_empty() {
            if !is_as_stored {
                authorise(subject, Verb::Use, Target::Kind(Kind::Secret).of(""))?;
            }
            // Placement checks again. This tells the caller now.
            self.context.secrets.for_run(project, &spec.secrets).await?.map_err(|why| Reason::Invalid.status(why))?;
        }
        Ok((template, labels))
    }

    async fn earlier_runs(&self, project: &str, names: &[&str]) -> Result<HashMap<String, Stored>, Status> {
        let found = if names.is_empty() { Vec::new() } else { self.context.db.find_runs(project, names).await? };
        Ok(found.into_iter().map(|run| (run.name.clone(), run)).collect())
    }

    pub async fn submit(
        &self,
        subject: &Subject,
        project: &str,
        runs: &[Submission],
    ) -> Result<Vec<Submitted>, Status> {
        within_limit(runs.len())?;
        let names: Vec<_> = runs.iter().map(|run| run_name(&run.job, &run.idempotency_key)).collect();
        let keyed = runs.iter().zip(&names).filter(|(run, _)| !run.idempotency_key.is_empty());
        let earlier = self.earlier_runs(project, &keyed.map(|(_, name)| name.as_str()).collect::<Vec<_>>()).await?;

        let mut templates = HashMap::new();
        let mut choices = Choices::new(&self.context.db, project);
        let mut drafts = Vec::new();
        // For each draft, its place among the submissions.
        let mut new = Vec::new();
        let mut submitted = Vec::new();
        let mut seen = HashMap::new();
        let mut bytes = 0;
        for (run, name) in runs.iter().zip(&names) {
            names::check_labels("labels", &run.labels)?;
            // It would count as that job's, for its overlap and its alerts.
            if run.labels.get(names::JOB_LABEL).is_some_and(|job| *job != run.job) {
                return Err(
                    Reason::Invalid.status(format!("the label {} is only for that job's runs", names::JOB_LABEL))
                );
            }
            if let Some(earlier) = earlier.get(name) {
                authorise(subject, Verb::Run, Target::Kind(Kind::Run).within(&earlier.scope))?;
                let rollout = idempotency::check_same(run, earlier)?.rollout.is_some();
                submitted.push(Submitted { name: name.clone(), created: false, rollout });
                continue;
            }
            let (template, job_labels) = match templates.entry((&run.job, &run.spec)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.template(subject, project, &run.job, &run.spec).await?),
            };
            if let Some(lane) = template.lane().filter(|_| drafts.is_empty()) {
                self.resources.backlog.refuse_early(lane)?;
            }
            // A few bytes can name a large job.
            bytes += template.spec.len() + job_labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
            if bytes > MAX_REQUEST_BYTES {
                let why = "the specs of these runs are more than the limit of 16 MiB for one call";
                return Err(Reason::Invalid.status(why));
            }
            // One key may come twice in one call, and is one run then too.
            match seen.insert(name, &run.spec) {
                Some(spec) if *spec != run.spec => return Err(idempotency::reused(name)),
                Some(_) => {}
                None => {
                    let labels = run.labels.clone().into_iter().chain(job_labels.clone()).collect();
                    let mut draft = Draft::of_run(template, name.clone(), labels);
                    draft.pin(&self.context, &mut choices, "").await?;
                    drafts.push(draft);
                    new.push(submitted.len());
                }
            }
            submitted.push(Submitted { name: name.clone(), created: false, rollout: template.is_rollout() });
        }
        if drafts.is_empty() {
            return Ok(submitted);
        }
        for (index, result) in new.into_iter().zip(self.resources.store(subject, project, drafts, false).await?) {
            submitted[index].created = result.outcome() == Outcome::Created;
            // Another call with the same key has come in between.
            if !submitted[index].created
                && let Some((_, earlier)) = self.context.db.find_run(project, &names[index]).await?
            {
                idempotency::check_same(&runs[index], &earlier)?;
            }
        }
        Ok(submitted)
    }
}
