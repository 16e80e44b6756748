//! Makes the runs of a step whose turn has come.

use std::{collections::BTreeSet, sync::Arc};

use outrigger_db::{Db, apply::Note, owned_runs::NewRun, workflows::DueWorkflow};
use outrigger_model::{
    Labels,
    artifacts::ITEM,
    kinds::{OutputName, ParameterValues, RunSpec, RunStatus, Step, StepOf, StepStatus, WorkflowRun, to_json},
    names::{APPROVAL_LABEL, JOB_LABEL, PARENT_LABEL, STEP_LABEL},
    parse_spec,
};

use super::{outputs, own_labels};
use crate::features::placement::{LATE_AFTER, Need, Template, json_unless_empty, run_name};

/// What went wrong before a step, if anything did.
const FAILURE: &str = "OUTRIGGER_FAILURE";
/// Of the specs of all a step's runs, each of which is stored whole.
const MAX_BYTES: usize = 256 * 1024 * 1024;
/// Of the values of a step's `envFrom` together. More would not fit in its run's spec.
const MAX_VARIABLE_BYTES: usize = 256 * 1024;

/// A workflow's run, as it was read.
#[derive(Clone, Copy)]
pub struct Parent<'a> {
    pub due: &'a DueWorkflow,
    pub spec: &'a RunSpec,
    pub workflow: &'a WorkflowRun,
    pub status: &'a RunStatus,
}

/// All that a step's runs are made from.
pub struct Prepared {
    spec: RunSpec,
    labels: Labels,
    parameters: Option<String>,
    /// With `forEach`.
    pub items: Option<Vec<String>>,
    /// The items for which it succeeded in an earlier run.
    pub done: BTreeSet<usize>,
    pub spec_bytes: usize,
}

impl Parent<'_> {
    fn run_of(&self, step: &Step) -> RunSpec {
        step.job.as_ref().and_then(|job| self.workflow.jobs.get(job)).map_or_else(|| step.run(), |job| job.spec.run())
    }

    async fn output(
        &self,
        db: &Db,
        statuses: &[StepStatus],
        name: &str,
    ) -> outrigger_db::Result<Result<String, String>> {
        let Ok(name) = OutputName::parse(name) else { return Ok(Err(format!("{name} is no output"))) };
        let Some(index) = statuses.iter().position(|it| it.name == name.step) else {
            return Ok(self
                .spec
                .env
                .get(name.name)
                .cloned()
                .ok_or_else(|| format!("there is no parameter {}", name.name)));
        };
        let source = &self.workflow.steps[index];
        let (run, shown) = (self.run_of(source), format!("{}.{}", name.step, name.name));
        let found =
            outputs::find(db, self.due.id, &statuses[index], source.for_each.is_some() || run.rollout.is_some(), name)
                .await?;
        // An agent fails a command that writes a secret there. A handler's worker only masks it.
        let is_masked = |value: &String| run.handler.is_some() && !run.secrets.is_empty() && value.contains("***");
        Ok(found.and_then(|value| match is_masked(&value) {
            true => Err(format!("the output {shown} has a secret masked in it; give this step the secret itself")),
            false => Ok(value),
        }))
    }

    /// Gives why the step fails, if it cannot start.
    pub async fn prepare(
        &self,
        db: &Db,
        statuses: &[StepStatus],
        index: usize,
        failure: Option<String>,
    ) -> outrigger_db::Result<Result<Prepared, String>> {
        let step = &self.workflow.steps[index];
        let (mut outputs, mut bytes) = (ParameterValues::new(), 0);
        for (variable, name) in &step.env_from {
            let value = match self.output(db, statuses, name).await? {
                Ok(value) => value,
                Err(why) => return Ok(Err(why)),
            };
            bytes += value.len();
            if let Err(why) = Step::check_value(variable, &value) {
                return Ok(Err(format!("{name} cannot be a variable: {why}")));
            } else if bytes > MAX_VARIABLE_BYTES {
                let why =
                    "the values of its envFrom together are more than the limit of 256 KiB; hand them on as artifacts";
                return Ok(Err(why.into()));
            }
            outputs.insert(variable.clone(), value);
        }
        let list = match &step.for_each {
            Some(name) => self.output(db, statuses, name).await?,
            None => Ok(String::new()),
        };
        let done = match self.workflow.resumes {
            Some(_) => db.parts_done(self.due.id, &step.name).await?,
            None => Vec::new(),
        };
        Ok(list.and_then(|list| self.assemble(step, outputs, &list, done, failure)))
    }

    /// `outputs` are the values of `envFrom`, and `list` is that of `forEach`.
    fn assemble(
        &self,
        step: &Step,
        outputs: ParameterValues,
        list: &str,
        done: Vec<String>,
        failure: Option<String>,
    ) -> Result<Prepared, String> {
        let Self { due, workflow, .. } = *self;
        let items = step.for_each.as_ref().map(|name| {
            let items = outputs::items(list);
            let passable = |item: &String| {
                Step::check_value(ITEM, item).map_err(|why| format!("has an item that cannot be used: {why}"))
            };
            items
                .and_then(|items| items.iter().try_for_each(passable).map(|()| items))
                .map_err(|why| format!("{name} {why}"))
        });
        let items = items.transpose()?;

        let (mut spec, mut parameters) = (self.run_of(step), None);
        // Rules go by labels, so a job's run has the job's, whoever may read the workflow.
        let mut labels = match step.job.as_ref().map(|name| (name, workflow.jobs.get(name))) {
            Some((name, None)) => return Err(format!("there was no job named {name}")),
            Some((name, Some(job))) => {
                let values = job.spec.parameters().values(&step.given(&job.spec, &self.spec.env, outputs));
                let values = values.map_err(|fault| format!("job {name} refuses {fault}"))?;
                parameters = Some(json_unless_empty(&values).unwrap_or("{}".into()));
                spec.env.extend(values);
                own_labels(&workflow.name, &job.labels).into_iter().chain([(JOB_LABEL.into(), name.clone())]).collect()
            }
            None => {
                spec.env.extend(self.spec.env.clone().into_iter().chain(outputs).filter(|_| step.is_inline()));
                own_labels(&workflow.name, &due.run.labels.0)
            }
        };
        labels.extend([(PARENT_LABEL.into(), due.run.name.clone()), (STEP_LABEL.into(), step.name.clone())]);
        labels.extend(step.approval.as_ref().map(|_| (APPROVAL_LABEL.into(), "true".into())));
        // The step would wait for the key that its own workflow holds. It takes turns with the workflow's other steps instead.
        if let Some(own) = spec
            .concurrency
            .as_mut()
            .filter(|own| self.spec.concurrency.as_ref().is_some_and(|held| held.key == own.key))
        {
            (own.key, own.limit) = (format!("run/{}", due.run.name), 1);
        }
        spec.env.extend(failure.map(|why| (FAILURE.into(), why)));
        if step.approval.is_some() {
            spec.placement.cluster.clone_from(&self.spec.placement.cluster);
        }
        spec.step = Some(Box::new(StepOf {
            workflow: workflow.name.clone(),
            run: due.run.name.clone(),
            name: step.name.clone(),
            part: String::new(),
            inputs: if step.approval.is_some() { Vec::new() } else { step.inputs().to_vec() },
            done: done.iter().filter(|_| spec.rollout.is_some()).cloned().collect(),
            approval: step.approval.clone(),
        }));

        let json = to_json(&spec);
        parse_spec::<RunSpec>(&json).map_err(|fault| format!("with the outputs that it gets, {fault}"))?;
        if json.len() * items.as_ref().map_or(1, Vec::len) > MAX_BYTES {
            return Err("the specs of its runs together are more than the limit of 256 MiB".into());
        }
        let done = done.iter().filter_map(|part| part.parse().ok()).collect();
        Ok(Prepared { spec, labels, parameters, items, done, spec_bytes: json.len() })
    }

    /// With what it needs of a worker, if it needs one.
    pub fn new_run(&self, index: usize, prepared: &Prepared, item: Option<usize>) -> (NewRun, Option<Arc<Need>>) {
        let (Self { due, workflow, status, .. }, mut spec) = (*self, prepared.spec.clone());
        let step = &workflow.steps[index];
        if let (Some(item), Some(items), Some(of)) = (item, &prepared.items, &mut spec.step) {
            of.part = item.to_string();
            spec.env.insert(ITEM.into(), items[item].clone());
        }
        let name = run_name(&spec.step.as_ref().map(|of| of.prefix()).unwrap_or_default(), "");
        let template = Template::new(&due.project, &spec);
        let run = template.owned_run(name, prepared.labels.clone());
        let mut run = NewRun {
            parent: Some(due.id),
            due: Some(due.now),
            step: Some(index as i32),
            item: item.map(|item| item as i32),
            note: Note { parameters: prepared.parameters.clone(), ..run.note },
            ..run
        };
        match (&step.approval, status.scheduled_at) {
            (Some(approval), _) => run.deadline = approval.timeout.map(|timeout| due.now + timeout.get()),
            // A workflow starts when its first steps do, so they are what can be late.
            (None, Some(at)) if step.needs.is_empty() => {
                (run.scheduled_at, run.deadline) = (at.try_into().ok(), due.deadline);
                run.check_at = Some(due.deadline.unwrap_or(due.now + LATE_AFTER));
            }
            _ => {}
        }
        (run, template.need)
    }
}
