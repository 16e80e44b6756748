//! Plants faults in a history that has passed, to show that each checker can fail, and had something to check.

use std::time::Duration;

use anyhow::{Context, ensure};
use outrigger_client::{
    EventType,
    kinds::{Phase, RunStatus, StepPhase},
};

use super::CHECKERS;
use crate::history::{
    ConfigMap, Digest, FleetEvent, History, KubeWrite, Line, SERVER, SshCommand, Stage, StepRun, Task, Workflow,
};

const MACHINE: &str = "site-0";

type Plant = fn(&mut History) -> Option<()>;

/// A checker, what it must say, and the fault.
const PLANTED: &[(&str, &str, Plant)] = &[
    ("runs", "is gone", |history| history.changes.remove(&plain_run(history)?).map(drop)),
    ("runs", "never ended", |history| changes(history)?.pop().map(drop)),
    ("runs", "changed after its end", |history| changes(history).map(|all| all.extend_from_within(all.len() - 1..))),
    ("runs", "a gap", |history| changes(history).map(|all| drop(all.remove(1)))),
    ("runs", "nothing killed it", |history| {
        history.kills.clear();
        history.listed.clear();
        changes(history)?.last_mut()?.1.attempts.last_mut().map(|attempt| attempt.phase = Phase::Lost)
    }),
    ("the ledger", "began twice", |history| lines(history).map(|lines| history.ledger.extend(lines))),
    ("the ledger", "ran beside", |history| {
        let lines = lines(history)?;
        history.ledger.extend([Line { attempt: 2, ..lines.first()?.clone() }, lines.last()?.clone()]);
        Some(())
    }),
    ("the ledger", "off the record", |history| {
        lines(history)?.first().map(|line| history.ledger.push(Line { attempt: 2, ..line.clone() }))
    }),
    ("the ledger", "was not done", |history| {
        plain_run(history).map(|run| history.ledger.retain(|line| line.run != run))
    }),
    ("the ledger", "nobody asked", |history| history.submitted.remove(&plain_run(history)?).map(drop)),
    ("the ledger", "began twice", |history| {
        let run = due_run(history, MACHINE)?;
        history.ledger.iter().find(|line| line.run == run).cloned().map(|line| history.ledger.push(line))
    }),
    ("schedules", ": 0}", |history| history.changes.remove(&due_run(history, SERVER)?).map(drop)),
    ("schedules", ": 0}", |history| history.changes.remove(&due_run(history, MACHINE)?).map(drop)),
    ("schedules", ": 2}", |history| add_twin(history, SERVER)),
    ("schedules", ": 2}", |history| add_twin(history, MACHINE)),
    ("workflows", "never ended", |history| workflow(history).map(|own| own.status.phase = Phase::Running)),
    ("workflows", "before a step", |history| step(history, "tidy").map(|run| run.status.phase = Phase::Running)),
    ("workflows", "changed after its end", |history| {
        let Workflow { run, status, .. } = workflow(history)?.clone();
        history.changes.insert(run, vec![(EventType::Modified, status); 2]);
        Some(())
    }),
    ("workflows", "no fault explains", |history| end_without_a_fault(history, Phase::Lost)),
    ("workflows", "no fault explains", |history| end_without_a_fault(history, Phase::Failed)),
    ("workflows", "no attempt explains", |history| {
        workflow(history)?.status.steps.last_mut().map(|step| step.phase = StepPhase::Failed)
    }),
    ("workflows", "no step explains", |history| workflow(history).map(|own| own.status.phase = Phase::Failed)),
    ("workflows", "nobody cancelled", |history| workflow(history).map(|own| own.status.phase = Phase::Cancelled)),
    ("workflows", "left a step out", |history| workflow(history).map(|own| own.steps.retain(|run| run.part != "1"))),
    ("workflows", "always to run", |history| step(history, "tidy").map(|run| run.status.attempts.clear())),
    ("steps", "nobody asked", |history| step(history, "each").map(|run| run.name.push('x'))),
    ("steps", "two runs", |history| workflow(history).map(|own| own.steps.extend_from_within(..1))),
    ("steps", "began twice", |history| noted(history, "tidy", "begin").cloned().map(|line| history.steps.push(line))),
    ("steps", "off the record", |history| step(history, "each").map(|run| run.status.attempts.clear())),
    ("steps", "without a failure", |history| {
        step(history, "each").map(|run| run.status.attempts.extend_from_within(..))
    }),
    ("steps", "was not done", |history| noted(history, "each", "end").map(|line| line.word.clear())),
    ("steps", "before make had ended", |history| {
        noted(history, "make", "end").cloned().map(|line| history.steps.push(line))
    }),
    ("steps", "did not succeed", |history| step(history, "ask").map(|run| run.status.phase = Phase::Failed)),
    ("steps", "before it was approved", |history| {
        let run = workflow(history)?.run.clone();
        history.steps.retain(|line| line.run != run);
        Some(())
    }),
    ("outputs and artifacts", "stored artifact", |history| workflow(history)?.artifact.as_mut().map(String::clear)),
    ("outputs and artifacts", "wrong item", |history| noted(history, "each", "given=").map(|line| line.word.push('0'))),
    ("outputs and artifacts", "wrong output", |history| {
        noted(history, "verify", "given=").map(|line| line.word.push('0'))
    }),
    ("outputs and artifacts", "wrong bytes", |history| {
        noted(history, "verify", "read=").map(|line| line.word.push('0'))
    }),
    ("daemons", "ran beside", |history| {
        let lines = history.daemons.get_mut(MACHINE)?;
        lines.extend([Line { attempt: 0, ..lines.first()?.clone() }, lines.last()?.clone()]);
        Some(())
    }),
    ("daemons", "was interrupted", |history| {
        history.kills.clear();
        let lines = history.daemons.get_mut(MACHINE)?;
        lines.first().cloned().map(|first| lines.push(Line { attempt: 0, ..first }))
    }),
    ("logs", "wrong bytes", |history| {
        due_run(history, MACHINE).map(|run| history.outputs.retain(|output| output.run != run))
    }),
    ("logs", "wrong bytes", |history| {
        let run = plain_run(history)?;
        history
            .outputs
            .iter_mut()
            .find(|output| output.run == run)
            .map(|output| output.bytes = Digest::of(run.as_bytes()))
    }),
    ("watches", "watch 0", |history| live_event(history).map(|index| drop(history.watches[0].events.remove(index)))),
    ("watches", "came twice", |history| {
        let (index, events) = (live_event(history)?, &mut history.watches[0].events);
        events.insert(index, events[index].clone());
        Some(())
    }),
    ("tunnel bytes", "not whole", |history| {
        history.exchanges.iter_mut().find_map(|one| one.echoed.as_mut()).map(|echoed| echoed.sha256[0] ^= 1)
    }),
    ("tunnel bytes", "is not", |history| {
        history.served.iter_mut().find_map(|one| one.received.as_mut()).map(|received| received.length -= 1)
    }),
    ("tunnel bytes", "twice", |history| history.served.first().cloned().map(|served| history.served.push(served))),
    ("slots", "at once", |history| {
        history.served.iter_mut().for_each(|served| served.held.1 += Duration::from_secs(10));
        Some(())
    }),
    ("slots", "held by no request", |history| {
        history.slots_in_use = 1.0;
        Some(())
    }),
    ("applies", "began twice", |history| apply(history).map(|line| history.ledger.push(line))),
    ("applies", "ran beside", |history| {
        let line = apply(history)?;
        history.ledger.extend([Line { run: "other".into(), ..line.clone() }, Line { word: "end".into(), ..line }]);
        Some(())
    }),
    ("applies", "nobody approved", |history| {
        history.architectures.first_mut().map(|own| own.approvals.retain(|version| *version != 1))
    }),
    ("receipts", "is due", |history| {
        history.architectures.first_mut()?.exports.last_mut().map(|export| drop(export.remove(0)))
    }),
    ("receipts", "rewritten", |history| {
        let other = history.architectures.last()?.exports.first()?.clone();
        history.architectures.first_mut().map(|own| own.exports.insert(0, other))
    }),
    ("receipts", "finished", |history| apply(history).map(|_| history.ledger.retain(|line| line.applies.is_none()))),
    ("the fleet's state", "as None", |history| {
        let (name, _) = history.kubernetes.held.first_key_value()?;
        history.kubernetes.fleet.push(FleetEvent::Deleted(name.clone()));
        Some(())
    }),
    ("the fleet's state", "has None", |history| history.kubernetes.held.pop_first().map(drop)),
    ("the fleet's state", "the fleet shows", |history| {
        history
            .kubernetes
            .held
            .values_mut()
            .find(|map| map.stage == Stage::Updated)
            .map(|map| map.stage = Stage::Created)
    }),
    ("the fleet's order", "came twice", |history| {
        let (index, name, map) = modified(history)?;
        history.kubernetes.fleet.insert(index, FleetEvent::Modified(name, map));
        Some(())
    }),
    ("the fleet's order", "is out of order, after", |history| {
        let (index, name, map) = modified(history)?;
        let stale = FleetEvent::Modified(name, ConfigMap { stage: Stage::Created, ..map });
        history.kubernetes.fleet.insert(index + 1, stale);
        Some(())
    }),
    ("the fleet's order", "a list is out of order", |history| {
        let (_, name, map) = modified(history)?;
        history.kubernetes.fleet.push(FleetEvent::Listed([(name, ConfigMap { stage: Stage::Created, ..map })].into()));
        Some(())
    }),
    ("the fleet's order", "not added once", |history| {
        let (index, name, map) = modified(history)?;
        history.kubernetes.fleet[index] = FleetEvent::Added(name, map);
        Some(())
    }),
    ("kubectl's audit", "not in the audit log", |history| unaudit(history, Stage::Created)),
    ("kubectl's audit", "not in the audit log", |history| unaudit(history, Stage::Deleted)),
    ("kubectl's audit", "not in the audit log", |history| {
        // As if its reply was lost, and only the cluster shows it.
        let seen = &mut history.kubernetes;
        let (name, map) = seen.held.first_key_value()?;
        let (write, is_acknowledged) =
            seen.writes.iter_mut().find(|(write, _)| write.name == *name && write.stage == map.stage)?;
        *is_acknowledged = false;
        seen.fleet.clear();
        seen.audit.retain(|entry| entry.detail != write.detail());
        Some(())
    }),
    ("kubectl's audit", "another actor", |history| {
        let detail = acknowledged(history, Stage::Updated)?.detail();
        let entries = history.kubernetes.audit.iter_mut().filter(|entry| entry.detail == detail);
        entries.for_each(|entry| entry.actor.clear());
        Some(())
    }),
    ("kubectl's audit", "nobody asked", |history| {
        let (_, map) = history.kubernetes.held.first_key_value()?;
        history.kubernetes.fleet.push(FleetEvent::Added("other".into(), map.clone()));
        Some(())
    }),
    ("kubectl's identity", "another user", |history| {
        let reviews = &mut history.kubernetes.reviews;
        let other = reviews.iter().find(|review| review.user != reviews[0].user)?.user.clone();
        reviews.first_mut().map(|review| review.user = other)
    }),
    ("kubectl's identity", "other groups", |history| {
        history.kubernetes.reviews.first_mut().map(|review| _ = review.groups.insert("system:masters".into()))
    }),
    ("ssh", "ran twice", |history| ssh_line(history).map(|line| history.ssh.ledger.push(line))),
    ("ssh", "never ran", |history| ssh_line(history).map(|own| history.ssh.ledger.retain(|line| *line != own))),
    ("ssh", "wrong output", |history| ssh_command(history)?.output.as_mut().map(|output| output.length -= 1)),
    ("ssh", "one session, but []", |history| {
        history.ssh.audit.clear();
        Some(())
    }),
    ("ssh", "one session", |history| {
        history.ssh.audit.extend_from_within(..);
        Some(())
    }),
    ("ssh", "has no run", |history| {
        let run = ssh_line(history)?.run;
        history.changes.remove(&run);
        history.ssh.runs.remove(&run);
        Some(())
    }),
    ("ssh", "another machine", |history| ssh_command(history).map(|command| command.machine.push('x'))),
    ("ssh", "nobody asked", |history| {
        ssh_line(history).map(|line| history.ssh.commands.retain(|command| command.id != line.attempt))
    }),
    ("models", "wrong reply", |history| {
        let reply = history.completions.iter_mut().find_map(|one| one.reply.as_mut())?;
        reply.rfind("data: ").map(|last| reply.truncate(last))
    }),
    ("models", "wrong reply", |history| {
        let mut replies = history.completions.iter_mut().filter_map(|one| one.reply.as_mut());
        replies.next().zip(replies.next()).map(|(first, second)| std::mem::swap(first, second))
    }),
];

/// One that simply succeeded.
fn plain_run(history: &History) -> Option<String> {
    let is_plain =
        |run: &str| history.status(run).is_some_and(|it| it.phase == Phase::Succeeded && it.attempts.len() == 1);
    history.submitted.iter().find(|(run, task)| **task == Task::default() && is_plain(run)).map(|(run, _)| run.clone())
}

fn changes(history: &mut History) -> Option<&mut Vec<(EventType, RunStatus)>> {
    history.changes.get_mut(&plain_run(history)?)
}

fn lines(history: &History) -> Option<Vec<Line>> {
    let run = plain_run(history)?;
    Some(history.ledger.iter().filter(|line| line.run == run).cloned().collect())
}

/// The last that is known to have succeeded.
fn due_run(history: &History, firer: &str) -> Option<String> {
    let is_last = |run: &str| history.status(run).is_some_and(|it| it.scheduled_at == Some(history.scheduled[firer].1));
    history.fired_by.iter().find(|(run, by)| *by == firer && is_last(run)).map(|(run, _)| run.clone())
}

fn add_twin(history: &mut History, firer: &str) -> Option<()> {
    let twin = history.changes[&due_run(history, firer)?].clone();
    history.changes.insert("twin".into(), twin);
    history.fired_by.insert("twin".into(), firer.into());
    Some(())
}

/// The first that succeeded.
fn workflow(history: &mut History) -> Option<&mut Workflow> {
    history.workflows.iter_mut().find(|own| own.status.phase == Phase::Succeeded)
}

fn step<'a>(history: &'a mut History, name: &str) -> Option<&'a mut StepRun> {
    workflow(history)?.steps.iter_mut().find(|run| run.step == name)
}

/// The last line of a step that begins so.
fn noted<'a>(history: &'a mut History, name: &str, start: &str) -> Option<&'a mut Line> {
    let run = step(history, name)?.name.clone();
    history.steps.iter_mut().rfind(|line| line.run == run && line.word.starts_with(start))
}

/// No fault ever strikes the machine that it names.
fn end_without_a_fault(history: &mut History, phase: Phase) -> Option<()> {
    let attempt = step(history, "verify")?.status.attempts.last_mut()?;
    (attempt.phase, attempt.machine) = (phase, "elsewhere".into());
    Some(())
}

fn live_event(history: &History) -> Option<usize> {
    history.watches.first()?.events.iter().position(|event| event.r#type == EventType::Modified)
}

fn apply(history: &History) -> Option<Line> {
    history.ledger.iter().find(|line| line.applies.is_some()).cloned()
}

/// The first such event of the fleet's watch, with its index.
fn modified(history: &History) -> Option<(usize, String, ConfigMap)> {
    history.kubernetes.fleet.iter().enumerate().find_map(|(index, event)| match event {
        FleetEvent::Modified(name, map) => Some((index, name.clone(), map.clone())),
        _ => None,
    })
}

fn acknowledged(history: &History, stage: Stage) -> Option<&KubeWrite> {
    let mut writes = history.kubernetes.writes.iter();
    writes.find(|(write, is_acknowledged)| *is_acknowledged && write.stage == stage).map(|(write, _)| write)
}

fn unaudit(history: &mut History, stage: Stage) -> Option<()> {
    let detail = acknowledged(history, stage)?.detail();
    history.kubernetes.audit.retain(|entry| entry.detail != detail);
    Some(())
}

/// The first that succeeded.
fn ssh_command(history: &mut History) -> Option<&mut SshCommand> {
    history.ssh.commands.iter_mut().find(|command| command.output.is_some())
}

fn ssh_line(history: &mut History) -> Option<Line> {
    let id = ssh_command(history)?.id;
    history.ssh.ledger.iter().find(|line| line.attempt == id).cloned()
}

/// Gives how many there were.
pub fn all(history: &History) -> anyhow::Result<usize> {
    for (name, check) in CHECKERS {
        let mut own = PLANTED.iter().filter(|(checker, ..)| *checker == name).peekable();
        ensure!(own.peek().is_some(), "no fault is planted for the checker of {name}");
        for (_, saying, plant) in own {
            let mut broken = history.clone();
            plant(&mut broken).with_context(|| format!("the history has too little of {name} to plant a fault in"))?;
            let said = check(&broken).err().map(|error| format!("{error:#}")).unwrap_or_default();
            ensure!(
                said.contains(saying),
                "the checker of {name} did not say {saying:?} of a planted fault, but {said:?}"
            );
        }
    }
    Ok(PLANTED.len())
}
