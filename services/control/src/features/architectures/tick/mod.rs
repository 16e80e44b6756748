//! One step of one architecture: from what is known to what is done. It does no I/O.

mod end;
mod replies;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use outrigger_db::architectures::Verdict;
use outrigger_model::kinds::{
    AlertEvent, ArchitecturePhase as Phase, ArchitectureSpec, ArchitectureStatus, DeletionPolicy, Engine,
    RemediationPolicySpec, Target, to_json,
};
use outrigger_orders::Reply;
use outrigger_receipts::{Record, hash};

use super::{
    custody::{Additions, Behind, Custody, Host},
    hosts::Choice,
    memory::{Memory, Tick},
};

const BEATS: [&str; 7] = ["Observe", "Diff", "Classify", "Decide", "Act", "Attest", "Tick"];
/// How often one is looked at that only waits for something else.
const WHILE_WAITING: Duration = Duration::from_secs(30);
const MAX_MESSAGE_CHARS: usize = 1000;

/// A reason in one word, and a message.
pub type Fault = (&'static str, String);

/// What has become of the run in flight.
pub enum News {
    Queued { is_machine_away: bool },
    Running,
    Ended { has_started: bool, reason: String, reply: Option<Box<Reply>> },
}

/// All that a step goes by, beside its memory and its status.
pub struct Facts {
    pub name: String,
    pub spec: ArchitectureSpec,
    /// A hash of all in the spec and its Module that decides what is made.
    pub declared: String,
    /// Whether its source is there, and its Gate is met.
    pub is_usable: Result<(), Fault>,
    /// Who has approved a destroy, by deleting it.
    pub deleter: Option<String>,
    /// The version of the state that an earlier architecture of its name has left.
    pub orphan: Option<i64>,
    /// Another architecture that manages a path which the plan in the news takes.
    pub rival: Option<String>,
    /// The name of the run in flight, unless someone has deleted it.
    pub run: Option<String>,
    /// For an apply that this step starts.
    pub apply_id: String,
    pub generation: i64,
    pub now: Timestamp,
    pub is_deleting: bool,
    /// On the pending plan.
    pub verdict: Option<Verdict>,
    pub news: News,
    /// What it waits for.
    pub blocked: Option<String>,
    /// The machine for a new tick, or why there can be none.
    pub machine: Result<Choice, Fault>,
    pub policy: Result<RemediationPolicySpec, Fault>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum LastRun {
    #[default]
    Keep,
    Stop,
    Leave,
    /// It found nothing, and its receipt says so.
    Delete,
}

/// An architecture before a step, and after it.
#[derive(Default)]
pub struct State {
    pub status: ArchitectureStatus,
    pub memory: Memory,
    pub custody: Custody,
    pub is_asked: bool,
    /// The id of the plan that can be decided on.
    pub pending: Option<String>,
}

#[derive(Default)]
pub struct Effects {
    pub due: Timestamp,
    pub last_run: LastRun,
    /// The run of the tick in memory is to be started.
    pub starts: bool,
    pub receipt: Option<Record>,
    /// Each with, for a recovery, what it ends.
    pub events: Vec<(AlertEvent, Vec<AlertEvent>)>,
    pub escalations: Vec<(AlertEvent, Target)>,
    pub has_applied: bool,
    pub is_gone: bool,
}

struct Stepper<'a> {
    facts: &'a Facts,
    state: &'a mut State,
    additions: &'a mut Additions,
    effects: Effects,
}

impl State {
    /// After a restore. Its machine may have gone on since the backup.
    pub fn rewind(&mut self) {
        let Self { custody, memory, .. } = self;
        custody.is_restored = true;
        if custody.behind.is_none() && memory.owns.is_some() {
            custody.behind = custody.home.clone().map(|host| Behind { host, apply: String::new() });
        }
        self.is_asked = true;
    }

    /// The machine that control was waiting for has been revoked or deleted.
    pub fn lose_host(&mut self) {
        if let Some(host) = self.custody.abandon() {
            let name = host.name;
            self.custody.doubt = Some(format!(
                "machine {name} was removed before it had sent its latest state, so what it made may be missing from control's"
            ));
        }
    }
}

fn after(time: Timestamp, pause: Duration) -> Timestamp {
    time.checked_add(pause).unwrap_or(Timestamp::MAX)
}

/// One line, since programs write several, in boxes.
fn one_line(text: &str) -> String {
    let words = text
        .split(|letter: char| letter.is_whitespace() || letter.is_control() || "│╷╵".contains(letter))
        .filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ").chars().take(MAX_MESSAGE_CHARS).collect()
}

pub fn advance(facts: &Facts, state: &mut State, additions: &mut Additions) -> Effects {
    let mut step = Stepper { facts, state, additions, effects: Effects::default() };
    match (step.state.memory.tick.take(), &facts.news) {
        (None, _) => step.consider(),
        (Some(tick), News::Ended { has_started, reason, reply }) => {
            step.effects.last_run = LastRun::Leave;
            if *has_started {
                let silent = facts.run.clone().filter(|_| reply.is_none());
                step.state.memory.silent_run = silent.map(|run| (run, tick.host.clone()));
            }
            let reply = reply.as_deref().cloned().unwrap_or_else(|| Reply {
                error: Some(format!("its run gave no reply: {reason}")),
                ..Reply::default()
            });
            match (tick.is_applying, tick.is_collecting) {
                (true, _) => step.applied(tick, reply, *has_started),
                (_, true) => step.collected(tick, reply),
                _ => step.planned(tick, reply),
            }
        }
        (Some(tick), news) => {
            // An apply that has begun is never cut off.
            if matches!(news, News::Queued { is_machine_away: true })
                || (step.is_outdated(&tick) && (!tick.is_applying || matches!(news, News::Queued { .. })))
            {
                step.effects.last_run = LastRun::Stop;
            }
            if step.state.status.phase == Phase::Applied && facts.declared != step.state.memory.declared {
                step.show(Phase::Synthesized, "Planning", "it is being planned");
            }
            step.state.memory.tick = Some(tick);
        }
    }
    step.conclude()
}

impl Stepper<'_> {
    fn is_outdated(&self, tick: &Tick) -> bool {
        tick.record.generation != self.facts.generation
            || tick.destroy != self.facts.is_deleting
            || tick.declared != self.facts.declared
    }

    fn show(&mut self, phase: Phase, word: &str, why: &str) {
        let (status, why) = (&mut self.state.status, one_line(why));
        status.phase = if self.facts.is_deleting { Phase::Finalizing } else { phase };
        status.set("Ready", Some(status.phase == Phase::Applied), word, &why, self.facts.now);
        status.reason = if status.phase == Phase::Applied { String::new() } else { why };
    }

    /// With no tick in flight.
    fn consider(&mut self) {
        let (facts, State { status, memory, custody, is_asked, .. }) = (self.facts, &mut *self.state);
        let (spec, is_deleting) = (&facts.spec, facts.is_deleting);
        let mut tick = Tick {
            record: Record { generation: facts.generation, machine: status.machine.clone(), ..Record::default() },
            began_at: facts.now,
            destroy: is_deleting,
            inputs: hash(&to_json(&(spec.engine, &spec.bindings))),
            declared: facts.declared.clone(),
            awaited: custody.awaited(),
            ..Tick::default()
        };
        if is_deleting && (spec.deletion_policy != DeletionPolicy::Destroy || memory.owns.is_none()) {
            return self.leave(tick);
        }
        if !*is_asked && facts.now < memory.next_tick {
            return;
        }
        let is_new = std::mem::replace(&mut status.observed_generation, facts.generation) != facts.generation;
        let is_unapplied = facts.declared != memory.declared;
        let suspended = spec.suspend.then_some(("Suspended", "it is suspended"));
        let hold = suspended.or(facts.blocked.as_deref().map(|why| ("Blocked", why)));
        // A state that control lacks is fetched even while no plan may begin.
        if let Some((word, why)) =
            hold.filter(|_| custody.behind.is_none() || facts.machine.is_err() || memory.failures > 1)
        {
            *is_asked = true;
            // What it waits for says nothing against what it has applied, unless something else is declared now.
            if is_deleting
                || status.phase == Phase::Pending
                || (is_unapplied && (is_new || status.phase == Phase::Applied))
            {
                return self.show(Phase::Pending, word, why);
            }
            return why.clone_into(&mut status.reason);
        }
        *is_asked = false;
        let is_embedded = spec.engine == Engine::Embedded;
        let same_engine = match memory.owns {
            Some(was_embedded) if was_embedded != is_embedded => Err((
                "EngineChanged",
                "another engine has made its resources, and this one cannot read that state; go back to that engine, or delete it with deletionPolicy: Orphan".into(),
            )),
            _ => Ok(()),
        };
        let may_plan = facts.is_usable.clone().and(same_engine);
        let Choice { host, matches } = match facts.machine.clone() {
            Ok(choice) if may_plan.is_ok() || (custody.behind.is_some() && memory.failures < 2) => choice,
            machine => return self.fail(tick, may_plan.and(machine).err().unwrap_or_default()),
        };
        tick.is_collecting = !matches || hold.is_some() || may_plan.is_err();
        tick.is_move =
            is_embedded && memory.owns.is_some() && custody.home.as_ref().is_some_and(|home| home.uid != host.uid);
        if is_embedded != custody.head.as_ref().map_or(is_embedded, |head| head.version.is_embedded)
            && memory.owns.is_none()
        {
            // The other engine's state is empty.
            (custody.head, custody.known) = (None, None);
        }
        tick.is_move |=
            is_embedded && custody.head.as_ref().is_some_and(|head| !["", &host.uid].contains(&&*head.version.machine));
        (status.machine, tick.record.machine, tick.host) = (host.name.clone(), host.name.clone(), host);
        if let Some((run, Host { name, .. })) = memory.silent_run.clone().filter(|(_, host)| host.uid != tick.host.uid)
        {
            let why = format!(
                "it is planned once machine {name} has surely stopped run {run}, in an hour at most. If that machine is off, go on with `outrigger delete run {run}`"
            );
            self.show(Phase::Synthesized, "Planning", &why);
        } else if is_deleting
            || is_new
            || is_unapplied && status.phase == Phase::Applied
            || status.phase == Phase::Pending
        {
            self.show(Phase::Synthesized, "Planning", "it is being planned");
        }
        self.start(tick);
    }

    /// Deletes it and destroys nothing. A machine that has a later state gets one chance to send that.
    fn leave(&mut self, mut tick: Tick) {
        let State { memory, custody, .. } = &mut *self.state;
        let is_awaited = custody.behind.is_some() && !std::mem::replace(&mut memory.has_asked_last, true);
        if let Some(Choice { host, .. }) = self.facts.machine.clone().ok().filter(|_| is_awaited) {
            (tick.record.machine, tick.host, tick.is_collecting) = (host.name.clone(), host, true);
            return self.start(tick);
        }
        tick.record.decision = self.facts.spec.deletion_policy.to_string();
        if memory.owns.is_none() {
            // So that deleting it and applying it again undoes no rejection.
            let rejecter = match &self.facts.verdict {
                Some(Verdict::Rejected { by }) => Some(by.clone()),
                Some(Verdict::Approved { .. }) | None => None,
            };
            let rejecter = rejecter.or(custody.rejected_by.clone()).filter(|_| self.facts.deleter.is_none());
            tick.record.rejected_by = rejecter.unwrap_or_default();
            return self.vanish(tick, "Deleted");
        }
        let head = custody.head.as_ref().filter(|head| {
            custody
                .known
                .as_ref()
                .is_none_or(|known| known.backend.is_empty() || known.position.as_ref() == Some(&head.version.position))
        });
        let is_complete = custody.behind.is_none() && custody.doubt.is_none();
        self.additions.add(
            &head.map(|head| head.version.clone()).unwrap_or_default(),
            "orphan",
            &tick.record.machine,
            is_complete,
        );
        self.vanish(tick, "Orphaned");
    }

    fn start(&mut self, tick: Tick) {
        (self.state.memory.tick, self.effects.starts) = (Some(tick), true);
    }

    fn conclude(mut self) -> Effects {
        let (next_tier, now) = (self.escalate(), self.facts.now);
        if self.facts.is_deleting && self.state.status.phase != Phase::Finalizing {
            self.show(Phase::Finalizing, "Finalizing", "it waits for the tick in flight");
        }
        let due = match (&self.state.memory.tick, self.state.is_asked, &self.effects.receipt) {
            (None, true, Some(_)) => now,
            (None, false, _) => self.state.memory.next_tick,
            _ if self.facts.spec.suspend && self.state.memory.tick.is_none() => after(now, 120 * WHILE_WAITING),
            _ => after(now, WHILE_WAITING),
        };
        Effects { due: next_tier.map_or(due, |next| next.min(due)), ..self.effects }
    }
}
