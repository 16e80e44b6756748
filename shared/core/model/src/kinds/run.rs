//! Run: work on a machine. A Job and a workflow's step have the same fields.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use strum::VariantNames;

use super::{
    Approval, ENGINE_HANDLERS, Parameter, Phase, Placement, Rollout, RunStatus, Schedule, StepOf, When, WorkflowRun,
    is_default,
};
use crate::{
    Capability, Duration, Invalid, Resource, Scope, Spec,
    artifacts::{self, Artifacts},
    columns::*,
    names,
};

/// Linux's limit for one argument or variable, with its closing zero.
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;
const MAX_PATH_BYTES: usize = 4096;
const MAX_ATTEMPTS: u32 = 100;
const MAX_SECRETS: usize = 64;
const LONGEST_BACKOFF: std::time::Duration = std::time::Duration::from_secs(3600);

/// Declares the fields that a Run, a Job and a step share. serde cannot both flatten a struct and refuse unknown fields.
macro_rules! specs {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        /// What to run, where, and for how long. A Run's spec never changes.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields, default)]
        #[non_exhaustive]
        pub struct RunSpec {
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
            /// Of a workflow's run. Only Outrigger writes it.
            #[serde(skip_serializing_if = "is_default")]
            #[schemars(with = "Option<Value>")]
            pub workflow: Option<Box<WorkflowRun>>,
            /// Of a step's run. Only Outrigger writes it.
            #[serde(skip_serializing_if = "is_default")]
            #[schemars(with = "Option<Value>")]
            pub step: Option<Box<StepOf>>,
        }

        /// A Job's spec, or `job` with `with`, or an `approval`.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields, default)]
        #[non_exhaustive]
        pub struct Step {
            pub name: String,
            #[serde(skip_serializing_if = "is_default")]
            pub description: String,
            /// The steps that must have ended before it starts.
            #[serde(skip_serializing_if = "is_default")]
            pub needs: Vec<String>,
            /// Whether it runs after success, which is the default, after a failure, or always.
            #[serde(skip_serializing_if = "is_default")]
            pub when: When,
            /// The earlier steps whose work it takes back, as a start does a stop. Once it has run, a retry runs those again.
            /// A retry needs this of a step with `when: always`; `[]` says that it takes back nothing.
            #[serde(skip_serializing_if = "is_default")]
            pub undoes: Option<Vec<String>>,
            /// Variables, each with the `STEP.OUTPUT` or the `parameters.NAME` whose value it gets. With `job`, they are that job's parameters.
            #[serde(skip_serializing_if = "is_default")]
            pub env_from: BTreeMap<String, String>,
            /// The steps whose artifacts it finds in `$OUTRIGGER_INPUTS`. By default those that it needs.
            #[serde(skip_serializing_if = "is_default")]
            pub inputs: Option<Vec<String>>,
            /// A `STEP.OUTPUT` that is a JSON list. It runs once for each item, in `$OUTRIGGER_ITEM`.
            #[serde(skip_serializing_if = "is_default")]
            pub for_each: Option<String>,
            /// With `forEach`: how many items may be under way at once. 256 by default.
            #[serde(skip_serializing_if = "is_default")]
            pub max_parallel: Option<u32>,
            /// A Job to run, as it is when the workflow starts.
            #[serde(skip_serializing_if = "is_default")]
            pub job: Option<String>,
            /// Values for that job's parameters. Any other gets the workflow's parameter of its name, or its default.
            #[serde(skip_serializing_if = "is_default")]
            pub with: BTreeMap<String, Value>,
            /// It waits for a person.
            #[serde(skip_serializing_if = "is_default")]
            pub approval: Option<Approval>,
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }

        impl Step {
            /// Not public: the fields that it has in common with a run.
            #[doc(hidden)]
            pub fn run(&self) -> RunSpec {
                RunSpec { $($field: Clone::clone(&self.$field),)* workflow: None, step: None }
            }
        }

        /// What each of a job's runs gets, and when it starts them by itself.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields, default)]
        #[non_exhaustive]
        pub struct JobSpec {
            #[serde(skip_serializing_if = "is_default")]
            pub description: String,
            /// What whoever starts it may choose, by name.
            #[serde(skip_serializing_if = "is_default")]
            pub parameters: BTreeMap<String, Parameter>,
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
            #[serde(skip_serializing_if = "is_default")]
            pub schedule: Option<Schedule>,
        }

        impl JobSpec {
            /// The spec of its runs, with each parameter that has a default at that.
            pub fn run(&self) -> RunSpec {
                let mut spec = RunSpec { $($field: Clone::clone(&self.$field),)* workflow: None, step: None };
                spec.env.extend(self.parameters().defaults());
                spec
            }
        }
    };
}

specs! {
    /// A program and its arguments. No shell reads them.
    command: Vec<String>,
    /// Text for the interpreter of its `#!` line, else for `/bin/sh`.
    script: Option<String>,
    /// The name of a function that a worker of the user's own has registered.
    handler: Option<String>,
    /// What the handler is given.
    input: Value,
    env: BTreeMap<String, String>,
    /// Variables, each with the name of the Secret whose value it gets.
    secrets: BTreeMap<String, String>,
    /// One that the agent's `--run-as` names. By default the first of those.
    user: Option<String>,
    working_dir: Option<String>,
    placement: Placement,
    /// If given, it runs on every machine that the placement matches.
    rollout: Option<Rollout>,
    /// For each attempt. There is no limit by default.
    timeout: Option<Duration>,
    /// How long it may run cut off: 5s at least; by default 5m, or 24h if it is tied to a machine.
    lost_after: Option<Duration>,
    retry: Retry,
    /// Higher runs first.
    priority: i32,
    concurrency: Option<Concurrency>,
    /// What becomes of the files that it leaves in `$OUTRIGGER_ARTIFACTS`.
    artifacts: Option<Artifacts>,
}

/// Limits how many of a project's runs with one key are on machines at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Concurrency {
    pub key: String,
    /// A run starts only while fewer than this hold the key. 1 by default.
    #[serde(default = "one")]
    pub limit: u32,
}

fn one() -> u32 {
    1
}

impl Concurrency {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        if !(1..=253).contains(&self.key.len()) || self.key.contains(char::is_control) {
            return Err(Invalid::new("spec.concurrency.key", "a key has 1 to 253 bytes, and no control character"));
        }
        if self.limit == 0 {
            return Err(Invalid::new("spec.concurrency.limit", "must be 1 at least"));
        }
        Ok(())
    }
}

/// When an attempt that did not succeed is followed by another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Retry {
    /// How many there may be, the first included.
    pub attempts: u32,
    /// The wait before the second attempt. It doubles for each later one, up to an hour.
    pub backoff: Duration,
    /// Whether a lost attempt, which may have done its work, is safe to make again.
    pub on_lost: bool,
}

impl Default for Retry {
    fn default() -> Self {
        Self { attempts: 1, backoff: Duration::from_secs(10), on_lost: false }
    }
}

impl Retry {
    /// Not public: the wait after an attempt that has ended in this phase, if another is to follow.
    #[doc(hidden)]
    pub fn after(&self, attempt: u32, phase: Phase) -> Option<Duration> {
        // A lost attempt may have done its work already, and only the job's owner knows whether twice is safe.
        if attempt >= self.attempts || !phase.is_failure() || (phase == Phase::Lost && !self.on_lost) {
            return None;
        }
        let first = self.backoff.get();
        let wait = first.saturating_mul(2_u32.saturating_pow(attempt - 1)).min(LONGEST_BACKOFF.max(first));
        Some(Duration::from_millis(wait.as_millis() as u64))
    }

    /// Not public: what a run says during that wait.
    #[doc(hidden)]
    pub fn waiting(&self, attempt: u32, phase: Phase, wait: Duration) -> String {
        format!("attempt {attempt} of {} ended {phase}; the next follows after {wait}", self.attempts)
    }
}

/// What a worker must be able to do to take a run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub enum Work {
    Commands,
    Handler(String),
}

impl RunSpec {
    /// Runs a program with its arguments.
    pub fn command(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { command: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Calls a handler.
    pub fn handler(name: impl Into<String>, input: Value) -> Self {
        Self { handler: Some(name.into()), input, ..Self::default() }
    }

    pub fn work(&self) -> Work {
        self.handler.clone().map_or(Work::Commands, Work::Handler)
    }

    /// Not public: what a worker must have declared to be given this run. A field that an old agent would ignore adds one.
    #[doc(hidden)]
    pub fn capabilities(&self) -> Vec<Capability> {
        let is_of_engine = self.handler.as_ref().is_some_and(|name| name.starts_with(ENGINE_HANDLERS));
        let needs = [(is_of_engine, Capability::ArchitectureStates), (self.has_folders(), Capability::Artifacts)];
        needs.into_iter().filter_map(|(is_needed, capability)| is_needed.then_some(capability)).collect()
    }

    /// Not public: whether it is known to use artifacts, inputs or outputs. With their variables unset, it would write to `/`.
    #[doc(hidden)]
    pub fn has_folders(&self) -> bool {
        let mentions = |text: &String| artifacts::VARIABLES.iter().any(|name| text.contains(name));
        self.handler.is_none()
            && (self.step.is_some()
                || self.artifacts.is_some()
                || self.command.iter().chain(&self.script).any(mentions))
    }

    /// Whether control carries it out with no machine: a rollout's parent, a workflow's run, or an approval.
    pub fn is_machineless(&self) -> bool {
        self.rollout.is_some() || self.workflow.is_some() || self.approval().is_some()
    }

    /// What it asks, if it is an approval's run.
    pub fn approval(&self) -> Option<&Approval> {
        self.step.as_ref()?.approval.as_ref()
    }

    /// Whether it stands for an ssh session. Its output is then a recording, if it has any.
    pub fn is_session(&self) -> bool {
        self.handler.as_deref() == Some(crate::ssh::HANDLER)
    }

    /// Whether it would give secrets to a machine that nobody chose.
    pub fn lacks_placement(&self) -> bool {
        !self.secrets.is_empty() && self.rollout.is_none() && self.placement.is_empty()
    }

    /// `lostAfter`, or its default. No other machine can take over a run that is tied to one, so that waits longer.
    pub fn lost_after(&self) -> Duration {
        self.lost_after.unwrap_or(Duration::from_secs(if self.placement.machine.is_some() { 86_400 } else { 300 }))
    }

    fn check_work(&self) -> Result<(), Invalid> {
        if self.workflow.is_some() || self.approval().is_some() {
            return Ok(());
        }
        let given = [!self.command.is_empty(), self.script.is_some(), self.handler.is_some()];
        if given.into_iter().filter(|given| *given).count() != 1 {
            return Err(Invalid::new("spec", "give exactly one of command, script and handler"));
        }
        if self.command.first().is_some_and(String::is_empty) {
            return Err(Invalid::new("spec.command[0]", "the program's name is empty"));
        }
        if self.is_session() {
            return Err(Invalid::new("spec.handler", "only ssh makes the run of a session, and it cannot be changed"));
        }
        if self.handler.is_some() && self.artifacts.is_some() {
            return Err(Invalid::new("spec.artifacts", "only a command or a script has artifacts"));
        }
        if self.handler.is_none() && !self.input.is_null() {
            return Err(Invalid::new("spec.input", "only a handler takes input"));
        }
        self.handler.as_deref().map_or(Ok(()), names::check_label_key).map_err(|_| {
            Invalid::new("spec.handler", "a handler's name has 1 to 63 letters, digits, \"-\", \"_\" and \".\"")
        })
    }

    fn check_process(&self) -> Result<(), Invalid> {
        for (index, argument) in self.command.iter().enumerate() {
            passable(argument, 0).map_err(|message| Invalid::new(format!("spec.command[{index}]"), message))?;
        }
        for (name, value) in &self.env {
            let checked = variable(name).and_then(|()| passable(value, name.len() + 1));
            checked.map_err(|message| Invalid::new(format!("spec.env.{name}"), message))?;
        }
        let paths = [
            ("spec.command[0]", self.command.first()),
            ("spec.user", self.user.as_ref()),
            ("spec.workingDir", self.working_dir.as_ref()),
        ];
        for (field, text) in paths.into_iter().filter_map(|(field, text)| Some((field, text?))) {
            passable(text, 0).map_err(Invalid::at(field))?;
            if text.len() >= MAX_PATH_BYTES {
                return Err(Invalid::new(field, "a path or a name must be shorter than 4 KiB"));
            }
        }
        match self.script.as_deref().filter(|script| script.starts_with("#!")).and_then(|script| script.lines().next())
        {
            Some(interpreter) => passable(interpreter, 0).map_err(Invalid::at("spec.script")),
            None => Ok(()),
        }
    }

    fn check_secrets(&self) -> Result<(), Invalid> {
        if self.secrets.len() > MAX_SECRETS {
            return Err(Invalid::new(
                "spec.secrets",
                format!("{} secrets are more than the limit of {MAX_SECRETS}", self.secrets.len()),
            ));
        }
        for (name, secret) in &self.secrets {
            let wrong = |message: &str| Err(Invalid::new(format!("spec.secrets.{name}"), message));
            variable(name).or_else(|message| wrong(&message))?;

            if names::check_name(secret).is_err() {
                return wrong(names::NAME_A_SECRET);
            }
            if self.env.contains_key(name) {
                return wrong("env sets this variable too");
            }
        }
        Ok(())
    }
}

/// Not public: a shell takes the CR of a line that Windows ended for part of its last word, and a BOM for part of the first.
#[doc(hidden)]
pub fn with_unix_lines(script: &str) -> String {
    outrigger_text::unmarked(script).trim_end_matches('\r').replace("\r\n", "\n")
}

pub(super) fn check_timeout(timeout: Option<Duration>) -> Result<(), String> {
    let is_zero = timeout.is_some_and(|timeout| timeout.get().is_zero());
    if is_zero { Err("must be more than 0s; leave it out for no limit".into()) } else { Ok(()) }
}

pub(super) fn passable(text: &str, prefix: usize) -> Result<(), String> {
    if text.contains('\0') {
        Err("a zero byte cannot be passed to a process".into())
    } else if prefix + text.len() >= MAX_ARGUMENT_BYTES {
        Err("128 KiB or more cannot be passed to a process in one piece".into())
    } else {
        Ok(())
    }
}

fn variable(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err("a variable's name may not be empty, or hold \"=\" or a zero byte".into());
    }
    Ok(())
}

impl Spec for RunSpec {
    type Status = RunStatus;

    const PLURAL: &str = "runs";
    const SCOPE: Scope = Scope::Placement;
    const IS_FREE_FORM: bool = false;
    const PHASES: &[&str] = Phase::VARIANTS;
    const COLUMNS: &[Column] = &[
        NAME,
        PHASE,
        MACHINE,
        Column::new("EXIT", |it| text(&it.status["exitCode"])),
        Column::new("AGE", age_cell),
        Column::new("STARTED-BY", starter_cell),
        Column::new("RUNS", work_cell),
        REASON,
    ];

    fn check(&self) -> Result<(), Invalid> {
        self.check_work()?;
        self.check_process()?;
        self.check_secrets()?;
        check_timeout(self.timeout).map_err(Invalid::at("spec.timeout"))?;
        if self.lost_after() < Duration::from_secs(5) {
            return Err(Invalid::new("spec.lostAfter", "must be 5s at least"));
        }
        if !(1..=MAX_ATTEMPTS).contains(&self.retry.attempts) {
            return Err(Invalid::new("spec.retry.attempts", format!("must be from 1 to {MAX_ATTEMPTS}")));
        }
        self.rollout.as_ref().map_or(Ok(()), Rollout::check)?;
        self.concurrency.as_ref().map_or(Ok(()), Concurrency::check)?;
        self.placement.check()
    }
}

/// A machine may tell of a run long after it was due.
fn age_cell(Resource { metadata, status, .. }: &Resource) -> String {
    let due = text(&status["scheduledAt"]).parse().ok();
    due.into_iter().chain(metadata.created_at).min().map(age).unwrap_or_default()
}

/// A token shows as its name, if it has one.
fn starter_cell(run: &Resource) -> String {
    let starter = text(&run.status["startedBy"]);
    let name = starter.strip_prefix("token/").and_then(|token| token.split_once(" (")?.1.strip_suffix(')'));
    name.map_or_else(|| starter.clone(), |name| format!("token {name}"))
}

/// A run that was given parameters or overrides shows those, after its job.
fn work_cell(run: &Resource) -> String {
    let parts = |field: &str| run.status[field].as_object().into_iter().flatten();
    let parameters = parts("parameters").map(|(name, value)| format!("{name}={}", text(value)));
    let given: Vec<_> = parameters.chain(parts("overrides").map(|(field, _)| format!("+{field}"))).collect();
    match run.metadata.labels.get(names::JOB_LABEL) {
        _ if run.spec["workflow"].is_object() => {
            format!("workflow/{} {}", text(&run.spec["workflow"]["name"]), shortened(given.join(" "))).trim_end().into()
        }
        _ if run.spec["step"].is_object() => {
            let [name, part] = ["name", "part"].map(|field| text(&run.spec["step"][field]));
            format!("step {name} {part}").trim_end().into()
        }
        _ if run.spec["handler"] == crate::ssh::HANDLER => {
            format!("ssh {} as {}", text(&run.spec["input"]["kind"]), text(&run.spec["user"]))
        }
        Some(job) if !given.is_empty() => format!("job/{job} {}", shortened(given.join(" "))),
        _ => (RUNS.cell)(run),
    }
}
