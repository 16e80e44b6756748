//! The Workflow kind.

use outrigger_db::{
    Db, Stored,
    apply::{Declared, Note},
    resources::Filter,
};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{JobSpec, Schedule, UsedJob, WorkflowSpec, to_json},
};
use serde_json::{Value, json};
use tonic::Status;

use super::{own_labels, run_of, start};
use crate::features::{
    context::Context,
    placement::{Choices, SCHEDULE, Template, Unplaced, json_unless_empty},
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request, invalid_at, of_kind},
    schedules::{self, DueRun, Scheduled},
};

/// Ties each step that names a secret, and has no placement, to its only machine. Says whether there was any.
async fn pin(choices: &mut Choices<'_>, spec: &mut WorkflowSpec) -> outrigger_db::Result<Result<bool, Invalid>> {
    let mut has_pinned = false;
    for (index, step) in spec.steps.iter_mut().enumerate() {
        let Some(unplaced) = Unplaced::of(&step.run()) else { continue };
        match choices.only_machine(&unplaced).await? {
            Ok(machine) => (has_pinned, step.placement.machine) = (has_pinned || machine.is_some(), machine),
            Err(why) => return Ok(Err(Invalid::new(format!("spec.steps[{index}].placement"), why))),
        }
    }
    Ok(Ok(has_pinned))
}

#[tonic::async_trait]
impl Behaviour for WorkflowSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.cluster())
    }

    fn secrets(&self) -> Vec<&str> {
        self.steps.iter().flat_map(|step| step.secrets.values()).map(String::as_str).collect()
    }

    fn powers(&self) -> Vec<Power> {
        start::powers(&self.steps)
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        schedules::admit(self.schedule.as_ref(), draft);
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        let (db, project) = (&request.context.db, request.project);
        let used =
            |(_, job, spec): (_, &Draft, JobSpec)| (job.item.name.clone(), UsedJob { spec, ..UsedJob::default() });
        let coming: Vec<_> = of_kind(drafts, Kind::Job)?.into_iter().map(used).collect();
        let all: Vec<(_, Self)> =
            of_kind(drafts, Kind::Workflow)?.into_iter().map(|(index, _, spec)| (index, spec)).collect();
        let mut choices = Choices::new(db, project);
        for (index, mut spec) in all {
            let mut jobs = start::jobs(db, project, &spec.steps).await?;
            let is_named = |(name, _): &&(String, _)| spec.steps.iter().any(|step| step.job.as_ref() == Some(name));
            jobs.extend(coming.iter().filter(is_named).cloned());
            start::check_jobs(&spec, &jobs, None).map_err(|fault| invalid_at(index, fault))?;
            start::check_used(&spec, &jobs).map_err(|fault| invalid_at(index, fault))?;
            if pin(&mut choices, &mut spec).await?.map_err(|fault| invalid_at(index, fault))? {
                let item = &mut drafts[index].item;
                let written =
                    Declared { labels: item.labels.clone(), spec: std::mem::replace(&mut item.spec, to_json(&spec)) };
                item.applied.get_or_insert(written);
            }
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        schedules::delete::<Self>(request, found).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        schedules::start::<Self>(context);
        Ok(())
    }
}

#[tonic::async_trait]
impl Scheduled for WorkflowSpec {
    const LOOPS: [&str; 2] = ["workflow scheduler", "scheduled workflows"];

    fn schedule(&self) -> Option<&Schedule> {
        self.schedule.as_ref()
    }

    async fn due_run(&self, db: &Db, project: &str, stored: &Stored) -> outrigger_db::Result<DueRun> {
        let values = self.parameters().defaults();
        let (run, checked) = run_of(db, project, (stored, self), &values).await?;
        let mut template = Template::new(project, &run);
        template.note =
            Note { started_by: Some(SCHEDULE.into()), parameters: json_unless_empty(&values), ..template.note };
        Ok(DueRun {
            template,
            labels: own_labels(&stored.name, &stored.labels.0),
            obstacle: checked.err().map(|it| it.to_string()),
        })
    }
}
