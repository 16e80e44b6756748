//! What the audit log says of a run. It names variables, and never gives their values.

use outrigger_db::apply::Note;
use outrigger_model::kinds::{JobSpec, ParameterValues, RunSpec, StepStatus, to_json};

/// Who starts the runs of a schedule, whether control or a machine fires it.
pub const SCHEDULE: &str = "schedule";
/// Of a command that is in the audit log whole already.
const SHORT_CHARS: usize = 200;

fn work(spec: &RunSpec, most: usize) -> String {
    let whole = match (&spec.script, &spec.handler) {
        _ if let Some(workflow) = &spec.workflow => format!("workflow {}", workflow.name).into(),
        (Some(script), _) => script.into(),
        (_, Some(handler)) => format!("handler {handler}").into(),
        _ => std::borrow::Cow::from(shlex::try_join(spec.command.iter().map(String::as_str)).unwrap_or_default()),
    };
    let mut letters = whole.chars().map(|letter| if letter == '\0' { '\u{fffd}' } else { letter });
    let start: String = letters.by_ref().take(most).collect();
    if letters.next().is_some() { start + "…" } else { start }
}

fn user(spec: &RunSpec) -> String {
    format!("as {}", spec.user.as_deref().unwrap_or("the default user"))
}

pub(super) fn note(spec: &RunSpec) -> Note {
    let summary = Some(format!("{}: {}", user(spec), work(spec, SHORT_CHARS)));
    let steps = spec
        .workflow
        .as_ref()
        .map(|it| to_json(&it.steps.iter().map(|step| StepStatus::pending(&step.name)).collect::<Vec<_>>()));
    Note { summary, steps, placed_on: spec.placement.machine.clone(), ..Note::default() }
}

pub fn json_unless_empty(values: &ParameterValues) -> Option<String> {
    (!values.is_empty()).then(|| to_json(values))
}

/// For a due time of a job.
pub fn scheduled_note(spec: &RunSpec, name: &str, job: &JobSpec) -> Note {
    let parameters = json_unless_empty(&job.parameters().defaults());
    Note { job: Some(name.into()), started_by: Some(SCHEDULE.into()), parameters, ..note(spec) }
}

/// For the request that starts one. A stored job's command is cut short, since its apply has it.
pub fn request_in_words(spec: &RunSpec, parameters: &ParameterValues, is_as_stored: bool) -> String {
    let listed = |word: &str, all: Vec<String>| (!all.is_empty()).then(|| format!("{word} {}", all.join(" ")));
    let variables = spec.env.keys().filter(|name| !parameters.contains_key(*name));
    let parts = [
        spec.workflow.is_none().then(|| user(spec)),
        (!spec.placement.is_empty()).then(|| format!("on {}", to_json(&spec.placement))),
        spec.rollout.as_ref().map(|_| "on all that match".into()),
        spec.working_dir.as_ref().map(|dir| format!("in {dir:?}")),
        listed("with", parameters.iter().map(|(name, value)| format!("{name}={value:?}")).collect()),
        listed("env", variables.cloned().collect()),
        listed("secrets", spec.secrets.values().cloned().collect()),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    let work = work(spec, if is_as_stored { SHORT_CHARS } else { usize::MAX });
    if parts.is_empty() { work } else { format!("{}: {work}", parts.join(", ")) }
}
