//! A workflow's steps in words.

use outrigger_client::{
    Outputs,
    kinds::{Approval, StepPhase, StepStatus},
};

use crate::output::{self, plain};

/// `dump`, or for one of a step's several runs `each[3]` or `deploy[till-1]`.
pub fn label(step: &str, part: &str) -> String {
    plain(&if part.is_empty() { step.to_owned() } else { format!("{step}[{part}]") })
}

/// What the person is asked, and how to answer.
pub fn question(run: &str, step: &str, approval: &Approval) -> String {
    let message = if approval.message.is_empty() { String::new() } else { format!(": {}", approval.message.trim()) };
    let limit = approval.timeout.map(|timeout| format!(", for {timeout} at most")).unwrap_or_default();
    let answers = ["approve", "reject"].map(|verb| format!("\n  outrigger {verb} run/{run} --step {step}")).concat();
    format!("step {step} waits for a person{limit}{message}{answers}")
}

pub fn ending(step: &StepStatus) -> String {
    let how = match step.phase {
        phase if step.kept && step.run.is_empty() => format!("is kept from an earlier run, where it ended {phase}"),
        phase if step.kept => format!("is kept from run {}, which ended {phase}", step.run),
        StepPhase::Succeeded => "succeeded".into(),
        StepPhase::Skipped => "was skipped".into(),
        phase => format!("ended {phase}"),
    };
    let why = if step.reason.is_empty() { String::new() } else { format!(": {}", step.reason) };
    format!("step {} {how}{why}", step.name)
}

fn row(step: &StepStatus) -> [String; 4] {
    let phase = format!("{}{}", step.phase, if step.kept { " (kept)" } else { "" });
    let run = match step.items {
        Some(items) if step.run.is_empty() => format!("{}/{} items succeeded", items.succeeded, items.total),
        _ => step.run.clone(),
    };
    [step.name.clone(), phase, run, step.reason.clone()].map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

pub fn table(steps: &[StepStatus]) -> String {
    let headings = ["STEP", "PHASE", "RUN", "REASON"].map(str::to_owned);
    output::table([headings].into_iter().chain(steps.iter().map(row)))
}

/// One line for each value, so a line break within one is written `\n`.
pub fn outputs(all: &[Outputs]) -> String {
    let mut text = String::new();
    for outputs in all {
        let step = label(&outputs.step, &outputs.part);
        text.extend(outputs.values.iter().map(|(name, value)| plain(&format!("{step}.{name}={value}")) + "\n"));
    }
    text
}
