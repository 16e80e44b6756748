//! The Job kind.

use outrigger_db::{Db, Stored, apply::NewStatus, hooks::Hook, parse_stored, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{JobSpec, JobStatus, Schedule, SecretSpec, WorkflowSpec, to_json},
    names::JOB_LABEL,
};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    placement::{Template, Unplaced, scheduled_note},
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request, invalid_at},
    schedules::{self, DueRun, Scheduled},
    standing,
};

/// A Secret as it will be once these drafts are stored.
async fn secret(request: &Request<'_>, drafts: &[Draft], name: &str) -> outrigger_db::Result<Option<SecretSpec>> {
    if let Some(draft) = drafts.iter().find(|draft| draft.item.kind == Kind::Secret && draft.item.name == name) {
        return parse_stored(&draft.item.spec, || "a secret's spec".into()).map(Some);
    }
    let stored = request.context.db.find(&Filter::all(request.project, Kind::Secret), name).await?.pop();
    stored.map(|stored| stored.parse_spec()).transpose()
}

#[tonic::async_trait]
impl Behaviour for JobSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        self.secrets.values().map(String::as_str).collect()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::to_run(&self.placement, &self.user)]
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        if self.machine_schedule().is_some() {
            draft.item.new_status = Some(NewStatus { status: draft.item.first_status.clone(), seen: None });
            draft.item.hook = Some(Hook::new("on_machine_job_applied"));
            return Ok(());
        }
        schedules::admit(self.schedule.as_ref(), draft);
        draft.unplaced = Unplaced::of(&self.run());
        Ok(())
    }

    /// A machine that fires a job must have its secrets after a power cut.
    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        for (index, draft) in drafts.iter().enumerate().filter(|(_, draft)| draft.item.kind == Kind::Job) {
            let spec: Self = parse_stored(&draft.item.spec, || "a job's spec".into())?;
            for (variable, name) in spec.secrets.iter().filter(|_| spec.machine_schedule().is_some()) {
                if secret(request, drafts, name).await?.is_some_and(|secret| !secret.offline) {
                    let why = format!(
                        "a machine that fires a job keeps its secrets on its disk; allow that with offline: true in the spec of \
                         Secret {name}, or with `outrigger secret set {name} --offline`"
                    );
                    return Err(invalid_at(index, Invalid::new(format!("spec.secrets.{variable}"), why)));
                }
            }
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        // Without it the whole workflow would not start, even if it is only for a failure.
        for workflow in request.context.db.list_all(&Filter::all(request.project, Kind::Workflow)).await? {
            let spec: WorkflowSpec = workflow.parse_spec()?;
            if let Some(step) = spec.steps.iter().find(|step| step.job.as_ref() == Some(&found.name)) {
                let why = format!(
                    "step {} of workflow {} runs job {}; change or delete that first",
                    step.name, workflow.name, found.name
                );
                return Err(Reason::Refused.status(why));
            }
        }
        schedules::delete::<Self>(request, found).await
    }

    /// Control does not follow the due times of a job that machines fire, so the next is worked out here.
    async fn complete(db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        let schedule_of = |job: &Stored| job.parse_spec::<Self>().ok()?.machine_schedule().cloned();
        if found.first().and_then(schedule_of).is_some() {
            standing::add_machines(db, &filter.project, found).await?;
        }
        for job in found {
            if let Some(rule) = schedule_of(job).filter(|it| !it.suspend).and_then(|schedule| schedule.rule().ok()) {
                let mut status: JobStatus = job.parse_status()?;
                status.next_due_at = rule.next_after(jiff::Timestamp::now());
                job.status = to_json(&status);
            }
        }
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        schedules::start::<Self>(context);
        Ok(())
    }
}

#[tonic::async_trait]
impl Scheduled for JobSpec {
    const LOOPS: [&str; 2] = ["scheduler", "scheduled runs"];

    fn schedule(&self) -> Option<&Schedule> {
        self.schedule.as_ref()
    }

    async fn due_run(&self, _: &Db, project: &str, job: &Stored) -> outrigger_db::Result<DueRun> {
        let (run, mut labels) = (self.run(), job.labels.0.clone());
        labels.insert(JOB_LABEL.into(), job.name.clone());
        let template = Template { note: scheduled_note(&run, &job.name, self), ..Template::new(project, &run) };
        Ok(DueRun { template, labels, obstacle: None })
    }
}
