//! Workflow: steps on several machines, each after those that it needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Concurrency, FiredBy, JobSpec, OutputName, Parameter, Parameters, Schedule, Step, is_default,
    job::{NEXT, SCHEDULE, setter_of},
    run::check_timeout,
};
use crate::{Duration, Invalid, Labels, Scope, Spec, artifacts::INPUTS, columns::*, unknown_name};

const MAX_STEPS: usize = 256;

/// Steps, each of which runs once those that it needs have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct WorkflowSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// What whoever starts it may choose, by name. Each step gets them as variables.
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, Parameter>,
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Option<Schedule>,
    /// For all its steps together, but for those with `when: failure` or `when: always`. There is no limit by default.
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
    /// A run holds the key from its first step to its last.
    #[serde(skip_serializing_if = "is_default")]
    pub concurrency: Option<Concurrency>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct WorkflowStatus {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub next_due_at: Option<Timestamp>,
    /// Why its schedule cannot be followed.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: String,
}

/// A workflow, and the jobs that it names, as they were when a run of it was started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct WorkflowRun {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "is_default")]
    pub jobs: BTreeMap<String, UsedJob>,
    /// The run whose successes it keeps.
    #[serde(skip_serializing_if = "is_default")]
    pub resumes: Option<String>,
    /// The steps of which nothing is kept, since a later one took their work back.
    #[serde(skip_serializing_if = "is_default")]
    pub undone: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct UsedJob {
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    pub spec: JobSpec,
}

/// Not public: the steps of a workflow, by their places in its list.
#[doc(hidden)]
#[derive(Debug)]
pub struct Graph {
    pub needs: Vec<Vec<usize>>,
    /// All that each needs, directly or through others.
    pub ancestors: Vec<BTreeSet<usize>>,
    /// Each comes after those that it needs.
    pub order: Vec<usize>,
}

fn find(steps: &[Step], name: &str) -> Result<usize, String> {
    let names = steps.iter().map(|step| step.name.as_str());
    names.clone().position(|own| own == name).ok_or_else(|| unknown_name("step", name, &names.collect::<Vec<_>>()))
}

impl Graph {
    pub fn of(steps: &[Step]) -> Result<Self, Invalid> {
        let mut places = HashMap::new();
        for (index, step) in steps.iter().enumerate() {
            if places.insert(&step.name, index).is_some() {
                return Err(Invalid::new(
                    format!("spec.steps[{index}].name"),
                    format!("two steps are named {}", step.name),
                ));
            }
        }
        let mut graph = Self { needs: Vec::new(), ancestors: vec![BTreeSet::new(); steps.len()], order: Vec::new() };
        for (index, step) in steps.iter().enumerate() {
            let place = |(at, name): (usize, &String)| {
                let found = places.get(name).copied().map_or_else(|| find(steps, name), Ok);
                found.map_err(|why| Invalid::new(format!("spec.steps[{index}].needs[{at}]"), why))
            };
            graph.needs.push(step.needs.iter().enumerate().map(place).collect::<Result<_, _>>()?);
        }
        let mut is_placed = vec![false; steps.len()];
        (0..steps.len()).try_for_each(|index| graph.visit(steps, index, &mut Vec::new(), &mut is_placed))?;
        Ok(graph)
    }

    fn visit(
        &mut self,
        steps: &[Step],
        index: usize,
        path: &mut Vec<usize>,
        is_placed: &mut [bool],
    ) -> Result<(), Invalid> {
        if let Some(start) = path.iter().position(|earlier| *earlier == index) {
            let circle: Vec<_> = path[start..].iter().chain([&index]).map(|at| steps[*at].name.as_str()).collect();
            let why = format!("these steps wait for each other in a circle: {}", circle.join(" → "));
            return Err(Invalid::new(format!("spec.steps[{index}].needs"), why));
        } else if is_placed[index] {
            return Ok(());
        }
        path.push(index);
        for need in self.needs[index].clone() {
            self.visit(steps, need, path, is_placed)?;
            if self.ancestors[index].insert(need) {
                let further = self.ancestors[need].clone();
                self.ancestors[index].extend(further);
            }
        }
        path.pop();
        is_placed[index] = true;
        self.order.push(index);
        Ok(())
    }
}

impl WorkflowSpec {
    /// Not public.
    #[doc(hidden)]
    pub fn parameters(&self) -> Parameters<'_> {
        Parameters { declared: &self.parameters, of: "workflow" }
    }

    /// The cluster that all its steps are placed in, if there is one. A job could be moved, so one that names any has none.
    pub fn cluster(&self) -> Option<String> {
        let mut clusters = self.steps.iter().filter(|step| step.approval.is_none()).map(|step| &step.placement.cluster);
        let first = clusters.next()?;
        first.clone().filter(|_| clusters.all(|cluster| cluster == first))
    }

    /// Not public: moves a fault of one step, whose field begins with `spec`, to that step's place.
    #[doc(hidden)]
    pub fn in_step(index: usize) -> impl Fn(Invalid) -> Invalid {
        move |fault| Invalid::new(fault.field.replacen("spec", &format!("spec.steps[{index}]"), 1), fault.message)
    }

    /// Checks what a step takes from others.
    fn check_sources(&self, graph: &Graph, index: usize) -> Result<(), Invalid> {
        let step = &self.steps[index];
        let earlier = |name: &str| match find(&self.steps, name)? {
            source if graph.ancestors[index].contains(&source) => Ok(&self.steps[source]),
            _ => Err(format!("step {name} may not have ended by then; add it to needs")),
        };
        let variables = step.env_from.iter().map(|(name, output)| (format!("spec.envFrom.{name}"), output));
        for (field, output) in variables.chain(step.for_each.iter().map(|output| ("spec.forEach".into(), output))) {
            let output = OutputName::parse(output).map_err(Invalid::at(&field))?;
            if output.step == OutputName::PARAMETERS {
                self.parameters().find(output.name).map_err(Invalid::at(&field))?;
                continue;
            }
            let source = earlier(output.step).map_err(Invalid::at(&field))?;
            if source.approval.is_some() {
                return Err(Invalid::new(field, format!("step {} is an approval, which has no outputs", source.name)));
            }
        }
        // Nothing is pasted in, so the job would get the name in place of the value.
        for (name, value) in &step.with {
            let meant =
                value.as_str().and_then(|text| text.strip_prefix('$')).map(|text| text.trim_matches(['{', '}', ' ']));
            if let Some(meant) = meant.filter(|meant| self.parameters.contains_key(*meant)) {
                let why = format!("with gives text as it is; write envFrom: {{{name}: parameters.{meant}}}");
                return Err(Invalid::new(format!("spec.with.{name}"), why));
            }
        }
        for (at, name) in step.undoes.iter().flatten().enumerate() {
            earlier(name).map_err(Invalid::at(&format!("spec.undoes[{at}]")))?;
        }
        for (at, name) in step.inputs.iter().flatten().enumerate() {
            earlier(name).map_err(Invalid::at(&format!("spec.inputs[{at}]")))?;
        }
        // A script that reads a folder which is not there may go on as if it were empty.
        let after_variable = step.command.iter().chain(&step.script).flat_map(|text| text.split(INPUTS).skip(1));
        let folders = after_variable.filter_map(|rest| rest.trim_start_matches(['}', '"']).strip_prefix('/'));
        let names =
            folders.filter_map(|rest| rest.split(|next: char| !next.is_ascii_alphanumeric() && next != '-').next());
        match { names }
            .find(|name| self.steps.iter().any(|it| it.name == *name) && !step.inputs().iter().any(|it| it == name))
        {
            Some(name) => {
                let field = if step.inputs.is_some() { "inputs" } else { "needs" };
                Err(Invalid::new(format!("spec.{field}"), format!("it reads ${INPUTS}/{name}, so add {name} here")))
            }
            None => Ok(()),
        }
    }

    /// What sets a variable in one of the steps.
    fn setter_of(&self, name: &str) -> Option<String> {
        self.steps.iter().filter(|step| step.is_inline()).find_map(|step| {
            let field =
                setter_of(name, &step.env, &step.secrets).or(step.env_from.get(name).map(|_| "envFrom".into()))?;
            Some(format!("{field} of step {}", step.name))
        })
    }
}

impl Spec for WorkflowSpec {
    type Status = WorkflowStatus;

    const PLURAL: &str = "workflows";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = &[];
    const COLUMNS: &[Column] = &[
        NAME,
        SCHEDULE,
        NEXT,
        Column::new("STEPS", |it| shortened(joined(&it.spec["steps"], |step| &step["name"]))),
        AGE,
    ];

    fn check(&self) -> Result<(), Invalid> {
        if !(1..=MAX_STEPS).contains(&self.steps.len()) {
            return Err(Invalid::new(
                "spec.steps",
                format!("give from 1 to {MAX_STEPS}; for more of one kind, use forEach"),
            ));
        }
        self.steps.iter().enumerate().try_for_each(|(index, step)| step.check().map_err(Self::in_step(index)))?;
        let graph = Graph::of(&self.steps)?;
        (0..self.steps.len()).try_for_each(|index| self.check_sources(&graph, index).map_err(Self::in_step(index)))?;
        self.parameters().check(self.schedule.is_some(), |name| self.setter_of(name))?;
        check_timeout(self.timeout).map_err(Invalid::at("spec.timeout"))?;
        self.concurrency.as_ref().map_or(Ok(()), Concurrency::check)?;
        if self.schedule.as_ref().is_some_and(|schedule| schedule.fired_by == FiredBy::Machine) {
            return Err(Invalid::new("spec.schedule.firedBy", "only the server can fire a workflow"));
        }
        self.schedule.as_ref().map_or(Ok(()), Schedule::check)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::parse_spec;

    #[test]
    fn a_workflow_that_cannot_work_is_refused_with_the_path_of_its_fault() {
        let first = [json!({"name": "a", "script": "true"}), json!({"name": "ask", "needs": ["a"], "approval": {}})];
        for (step, field, why) in [
            (json!({"name": "a"}), ".name", "two steps are named a"),
            (json!({"needs": ["z"]}), ".needs", "circle: z → z"),
            (json!({"needs": ["a", "aks"]}), ".needs[1]", "did you mean \"ask\""),
            (json!({"envFrom": {"X": "a.X"}}), ".envFrom.X", "add it to needs"),
            (json!({"needs": ["ask"], "envFrom": {"X": "ask.X"}}), ".envFrom.X", "has no outputs"),
            (json!({"needs": ["a"], "envFrom": {"X": "a.X"}, "env": {"X": ""}}), ".envFrom.X", "env sets"),
            (json!({"needs": ["a"], "forEach": "a"}), ".forEach", "not STEP.OUTPUT"),
            (json!({"needs": ["a"], "forEach": "a.L", "rollout": {}}), ".forEach", "rollout"),
            (json!({"inputs": ["a"]}), ".inputs[0]", "add it to needs"),
            (json!({"needs": ["ask"], "script": "tar c \"${OUTRIGGER_INPUTS}\"/a/x"}), ".needs", "add a here"),
            (json!({"envFrom": {"X": "parameters.Q"}}), ".envFrom.X", "unknown parameter"),
            (json!({"script": null, "job": "j", "with": {"X": "${P}"}}), ".with.X", "{X: parameters.P}"),
            (json!({"when": "failure"}), ".when", "needs"),
            (json!({"job": "j"}), "", "exactly one"),
            (json!({"script": null, "job": "j", "user": "root"}), ".user", "as that is stored"),
            (json!({"script": null, "approval": {}, "timeout": "1h"}), ".timeout", "under approval"),
            (json!({"retry": {"attempts": 0}}), ".retry.attempts", "from 1"),
        ] {
            let mut last = json!({"name": "z", "script": "true"});
            last.as_object_mut().unwrap().extend(step.as_object().unwrap().clone());
            let fault = parse_spec::<WorkflowSpec>(
                &json!({"parameters": {"P": {}}, "steps": [first[0], first[1], last]}).to_string(),
            )
            .unwrap_err();
            assert!(fault.field == format!("spec.steps[2]{field}") && fault.message.contains(why), "{step}: {fault}");
        }
    }
}
