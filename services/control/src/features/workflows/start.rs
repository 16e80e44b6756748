//! What a run of a workflow is made from.

use std::collections::BTreeMap;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Labels,
    kinds::{OutputName, ParameterValues, RunSpec, Step, UsedJob, WorkflowRun, WorkflowSpec, to_json},
    names::{APPROVAL_LABEL, ARCHITECTURE_LABEL, FIRED_BY_LABEL, JOB_LABEL, PARENT_LABEL, STEP_LABEL, WORKFLOW_LABEL},
    parse_spec,
};

use crate::features::resources::Power;

/// What it takes to make these steps run, as their author or by a retry.
pub fn powers(steps: &[Step]) -> Vec<Power> {
    let power = |step: &Step| match &step.job {
        Some(job) => Power::ToStart(job.clone()),
        None => Power::to_run(&step.placement, &step.user),
    };
    steps.iter().filter(|step| step.approval.is_none()).map(power).collect()
}

/// Labels for a run of this workflow or of one of its steps, with none that would make it pass for another's.
pub fn own_labels(workflow: &str, labels: &Labels) -> Labels {
    let ours = [APPROVAL_LABEL, ARCHITECTURE_LABEL, FIRED_BY_LABEL, JOB_LABEL, PARENT_LABEL, STEP_LABEL];
    let others = labels.clone().into_iter().filter(|(key, _)| !ours.contains(&key.as_str()));
    others.chain([(WORKFLOW_LABEL.into(), workflow.into())]).collect()
}

/// Those of the jobs that the steps name which exist.
pub(super) async fn jobs(db: &Db, project: &str, steps: &[Step]) -> outrigger_db::Result<BTreeMap<String, UsedJob>> {
    let names: Vec<_> = steps.iter().filter_map(|step| step.job.clone()).collect();
    let found = match names.is_empty() {
        true => Vec::new(),
        false => db.list_all(&Filter { names: Some(names), ..Filter::all(project, Kind::Job) }).await?,
    };
    found
        .into_iter()
        .map(|job| Ok((job.name.clone(), UsedJob { spec: job.parse_spec()?, labels: job.labels.0 })))
        .collect()
}

/// Checks each step against the job that it names. With `values`, also those that it will pass on.
pub(super) fn check_jobs(
    spec: &WorkflowSpec,
    jobs: &BTreeMap<String, UsedJob>,
    values: Option<&ParameterValues>,
) -> Result<(), Invalid> {
    let check = |step: &Step| {
        let Some(name) = &step.job else { return Ok(()) };
        let job =
            &jobs.get(name).ok_or_else(|| Invalid::new("spec.job", format!("there is no job named {name}")))?.spec;
        step.check_job(job, |name| spec.parameters.contains_key(name))?;
        let Some(values) = values else { return Ok(()) };
        let mut given = step.given(job, values, ParameterValues::new());
        given.retain(|name, _| !step.env_from.contains_key(name));
        match job.parameters().values(&given) {
            Err(fault) if !step.env_from.keys().any(|name| fault.field == format!("parameters.{name}")) => {
                Err(Invalid::new("spec.job", format!("job {name} refuses {fault}")))
            }
            _ => Ok(()),
        }
    };
    spec.steps.iter().enumerate().try_for_each(|(index, step)| check(step).map_err(WorkflowSpec::in_step(index)))
}

/// A parameter that reaches no step is a slip for a job's, which would then run with its default.
pub(super) fn check_used(spec: &WorkflowSpec, jobs: &BTreeMap<String, UsedJob>) -> Result<(), Invalid> {
    let reaches = |name: &String, step: &Step| {
        let (job, source) =
            (step.job.as_ref().and_then(|job| jobs.get(job)), format!("{}.{name}", OutputName::PARAMETERS));
        job.map_or(step.is_inline(), |job| job.spec.parameters.contains_key(name))
            || step.env_from.values().chain(&step.for_each).any(|output| *output == source)
    };
    match spec.parameters.keys().find(|name| !spec.steps.iter().any(|step| reaches(name, step))) {
        Some(name) => Err(Invalid::new(
            format!("spec.parameters.{name}"),
            "no step gets it: none of the jobs has such a parameter",
        )),
        None => Ok(()),
    }
}

/// The spec of a run with these values, which holds the workflow and its jobs as they are now; and why it cannot start, if so.
pub async fn run_of(
    db: &Db,
    project: &str,
    (stored, spec): (&Stored, &WorkflowSpec),
    values: &ParameterValues,
) -> outrigger_db::Result<(RunSpec, Result<(), Invalid>)> {
    let jobs = jobs(db, project, &spec.steps).await?;
    let checked = check_jobs(spec, &jobs, Some(values));
    let (name, labels, steps) = (stored.name.clone(), stored.labels.0.clone(), spec.steps.clone());
    let mut run = RunSpec::default();
    (run.env, run.timeout, run.concurrency) = (values.clone(), spec.timeout, spec.concurrency.clone());
    run.placement.cluster = spec.cluster();
    run.workflow = Some(Box::new(WorkflowRun { name, labels, steps, jobs, ..WorkflowRun::default() }));
    let fits = parse_spec::<RunSpec>(&to_json(&run)).map(drop);
    let fits =
        fits.map_err(|fault| Invalid::new(fault.field, format!("with the jobs that it names, {}", fault.message)));
    Ok((run, checked.and(fits)))
}
