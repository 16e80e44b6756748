//! Turns submissions into runs: all of them, or none.

use std::collections::{HashMap, hash_map::Entry};

use outrigger_db::Stored;
use outrigger_model::{
    Kind,
    kinds::{JobSpec, ParameterValues, RunStatus},
    names,
};
use outrigger_proto::{
    Reason,
    v1::{Submission, Submitted, applied::Outcome},
};
use tonic::Status;

use super::{Runs, idempotency, request::Wanted};
use crate::{
    authz::{Subject, Target, Verb, authorise, is_built_in},
    features::{
        placement::{Choices, run_name},
        resources::{Draft, MAX_REQUEST_BYTES, within_limit},
    },
};

/// Whoever cannot see how a run ends must know that before it starts.
fn check_can_follow(subject: &Subject, draft: &Draft) -> Result<(), Status> {
    let run = Target::Kind(Kind::Run).of("").these(None, &draft.item.labels, None);
    [Verb::Get, Verb::Logs].into_iter().try_for_each(|verb| authorise(subject, verb, run).map(drop)).map_err(|status| {
        Reason::Forbidden
            .status(format!("nothing was started: {}. --detach starts it without following it", status.message()))
    })
}

/// A job and a workflow of one name do not share their keys.
fn name_of(Submission { job, workflow, idempotency_key: key, .. }: &Submission) -> String {
    match (workflow.is_empty(), key.is_empty()) {
        (true, _) => run_name(job, key),
        (false, true) => run_name(workflow, ""),
        (false, false) => run_name(workflow, &format!("\0workflow\0{key}")),
    }
}

/// With one of these it would count as another's run, for its overlap and its alerts.
fn check_own_labels(run: &Submission) -> Result<(), Status> {
    names::check_labels("labels", &run.labels)?;
    if run.labels.get(names::JOB_LABEL).is_some_and(|job| *job != run.job) {
        return Err(Reason::Invalid.status(format!("the label {} is only for that job's runs", names::JOB_LABEL)));
    }
    let parent = Some(names::PARENT_LABEL).filter(|_| !run.workflow.is_empty());
    let mut of_workflows = [names::WORKFLOW_LABEL, names::STEP_LABEL, names::APPROVAL_LABEL].into_iter().chain(parent);
    match of_workflows.find(|label| run.labels.contains_key(*label)) {
        Some(label) => Err(Reason::Invalid.status(format!("only Outrigger gives the label {label}"))),
        None => Ok(()),
    }
}

impl Runs {
    /// Checks a submission whose key has been used. Gives whether the earlier run is a rollout.
    async fn check_repeat(&self, subject: &Subject, run: &Submission, earlier: &Stored) -> Result<bool, Status> {
        if !run.workflow.is_empty() {
            let Wanted { parameters, .. } = self.wanted(subject, run).await?;
            let is_same = parameters == earlier.parse_status::<RunStatus>()?.parameters;
            return if is_same { Ok(false) } else { Err(idempotency::reused(&earlier.name)) };
        }
        let (verb, kind) = if run.job.is_empty() { (Verb::Run, Kind::Machine) } else { (Verb::Start, Kind::Job) };
        authorise(subject, verb, Target::Kind(kind).within(&earlier.scope).some())?;
        let had = earlier.parse_status::<RunStatus>()?.parameters;
        let mut values = ParameterValues::new();
        // The job may be gone by now, so it is read only if something depends on it.
        let needs_job =
            !had.is_empty() || !run.parameters.is_empty() || !is_built_in(subject, verb, Target::Kind(kind));
        if needs_job && !run.job.is_empty() {
            values =
                self.job(subject, &run.job).await?.parse_spec::<JobSpec>()?.parameters().values(&run.parameters)?;
        }
        // The job may have gained a parameter since.
        values.retain(|name, _| had.contains_key(name) || run.parameters.contains_key(name));
        if values != had {
            return Err(idempotency::reused(&earlier.name));
        }
        Ok(idempotency::check_same(run, earlier)?.rollout.is_some())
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
        let names: Vec<_> = runs.iter().map(name_of).collect();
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
            check_own_labels(run)?;
            let workflow = !run.workflow.is_empty();
            if let Some(earlier) = earlier.get(name) {
                let rollout = self.check_repeat(subject, run, earlier).await?;
                submitted.push(Submitted { name: name.clone(), created: false, rollout, workflow });
                continue;
            }
            let has_labels = !run.labels.is_empty();
            let checked = match templates.entry((&run.job, &run.workflow, &run.spec, &run.parameters, has_labels)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(self.check(subject, self.wanted(subject, run).await?, has_labels).await?)
                }
            };
            let (template, job_labels) = (&checked.template, &checked.labels);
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
            match seen.insert(name, (&run.spec, &run.parameters)) {
                Some(earlier) if earlier != (&run.spec, &run.parameters) => return Err(idempotency::reused(name)),
                Some(_) => {}
                None => {
                    let mut draft = checked.draft(name.clone(), &run.labels);
                    if run.followed {
                        check_can_follow(subject, &draft)?;
                    }
                    draft.pin(&self.context, &mut choices, "").await?;
                    drafts.push(draft);
                    new.push(submitted.len());
                }
            }
            submitted.push(Submitted { name: name.clone(), created: false, rollout: template.is_rollout(), workflow });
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
                self.check_repeat(subject, &runs[index], &earlier).await?;
            }
        }
        Ok(submitted)
    }
}
