//! One step of one architecture: from what is known to what is done. It does no I/O.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_engine::Reply;
use outrigger_model::kinds::{
    AlertEvent, ArchitecturePhase as Phase, ArchitectureSpec, ArchitectureStatus, Class, DeletionPolicy, Engine, Plan,
    RemediationPolicySpec, Remedy, Target, to_json,
};
use outrigger_receipts::{Record, hash};

use super::{
    classify,
    memory::{Memory, Tick},
};

const BEATS: [&str; 7] = ["Observe", "Diff", "Classify", "Decide", "Act", "Attest", "Tick"];
const AFTER_CORRECTION: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// How often one is looked at that only waits for something else.
const WHILE_WAITING: Duration = Duration::from_secs(30);
const FUTILE_CORRECTIONS: u32 = 3;
const MAX_MESSAGE_CHARS: usize = 1000;
const MAX_OUTPUT_BYTES: usize = 256 * 1024;

/// A reason in one word, and a message.
pub type Fault = (&'static str, String);

/// What has become of the run in flight.
pub enum News {
    /// With whether its machine is away.
    Queued(bool),
    Running,
    Ended {
        has_started: bool,
        reason: String,
        reply: Option<Box<Reply>>,
    },
}

/// All that a step goes by, beside its memory and its status.
pub struct Facts {
    pub spec: ArchitectureSpec,
    pub generation: i64,
    pub now: Timestamp,
    pub is_deleting: bool,
    /// Whether the pending plan was approved or rejected, and by whom.
    pub verdict: Option<(bool, String)>,
    pub news: News,
    /// What it waits for.
    pub blocked: Option<String>,
    /// The machine for a new tick, or why there can be none.
    pub machine: Result<String, Fault>,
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

struct Step<'a> {
    facts: &'a Facts,
    state: &'a mut State,
    effects: Effects,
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

pub fn advance(facts: &Facts, state: &mut State) -> Effects {
    let mut step = Step { facts, state, effects: Effects::default() };
    match (step.state.memory.tick.take(), &facts.news) {
        (None, _) => step.consider(),
        (Some(tick), News::Ended { has_started, reason, reply }) => {
            step.effects.last_run = LastRun::Leave;
            let reply = reply.as_deref().cloned().unwrap_or_else(|| Reply {
                error: Some(format!("its run gave no reply: {reason}")),
                ..Reply::default()
            });
            if tick.is_applying { step.applied(tick, reply, *has_started) } else { step.planned(tick, reply) }
        }
        (Some(tick), news) => {
            // An apply that has begun is never cut off.
            if matches!(news, News::Queued(true))
                || (step.is_outdated(&tick) && (!tick.is_applying || matches!(news, News::Queued(_))))
            {
                step.effects.last_run = LastRun::Stop;
            }
            step.state.memory.tick = Some(tick);
        }
    }
    step.conclude()
}

impl Step<'_> {
    fn is_outdated(&self, tick: &Tick) -> bool {
        tick.record.generation != self.facts.generation || tick.destroy != self.facts.is_deleting
    }

    fn show(&mut self, phase: Phase, word: &str, why: &str) {
        let (status, why) = (&mut self.state.status, one_line(why));
        status.phase = if self.facts.is_deleting { Phase::Finalizing } else { phase };
        status.set("Ready", Some(status.phase == Phase::Applied), word, &why, self.facts.now);
        status.reason = if status.phase == Phase::Applied { String::new() } else { why };
    }

    /// With no tick in flight.
    fn consider(&mut self) {
        let (Facts { spec, generation, is_deleting, .. }, State { status, memory, is_asked, .. }) =
            (self.facts, &mut *self.state);
        let record = Record { generation: *generation, machine: status.machine.clone(), ..Record::default() };
        let mut tick = Tick {
            record,
            destroy: *is_deleting,
            inputs: hash(&to_json(&(spec.engine, &spec.bindings))),
            ..Tick::default()
        };
        if *is_deleting && (spec.deletion_policy != DeletionPolicy::Destroy || memory.owns.is_none()) {
            tick.record.decision = format!("{:?}", spec.deletion_policy);
            return self.vanish(tick, if self.state.memory.owns.is_some() { "Orphaned" } else { "Deleted" });
        }
        if !*is_asked && self.facts.now < memory.next_tick {
            return;
        }
        let is_new = std::mem::replace(&mut status.observed_generation, *generation) != *generation;
        let hold = spec.suspend.then_some(("Suspended", "it is suspended")).or(self
            .facts
            .blocked
            .as_deref()
            .map(|why| ("Blocked", why)));
        if let Some((word, why)) = hold.filter(|_| !is_deleting) {
            *is_asked = true;
            // What it waits for says nothing against what it has applied, unless its spec has changed since.
            if is_new && word == "Blocked" || status.phase == Phase::Pending {
                return self.show(Phase::Pending, word, why);
            }
            return why.clone_into(&mut status.reason);
        }
        *is_asked = false;
        let is_embedded = spec.engine == Engine::Embedded;
        let machine = self.facts.machine.clone().and_then(|machine| match memory.owns {
            Some(was_embedded) if was_embedded != is_embedded => Err((
                "EngineChanged",
                "another engine has made its resources, and this one cannot read that state".into(),
            )),
            _ => Ok(machine),
        });
        match machine {
            Ok(machine) => (status.machine, tick.record.machine) = (machine.clone(), machine),
            Err(fault) => return self.fail(tick, fault),
        }
        if *is_deleting || is_new || status.phase == Phase::Pending {
            self.show(Phase::Synthesized, "Planning", "it is being planned");
        }
        self.start(tick);
    }

    fn start(&mut self, tick: Tick) {
        (self.state.memory.tick, self.effects.starts) = (Some(tick), true);
    }

    fn take_stock(&mut self, reply: &mut Reply) {
        if let Some(has_resources) = reply.has_resources {
            self.state.memory.owns = has_resources
                .then_some(self.facts.spec.engine == Engine::Embedded)
                .map(|now| self.state.memory.owns.unwrap_or(now));
        }
        if let Some(outputs) = reply.outputs.take() {
            if to_json(&outputs).len() > MAX_OUTPUT_BYTES {
                reply.error.get_or_insert("its outputs are more than the limit of 256 KiB".into());
            } else {
                self.state.status.outputs = outputs;
            }
        }
    }

    fn planned(&mut self, mut tick: Tick, mut reply: Reply) {
        if self.is_outdated(&tick) {
            self.state.is_asked = true;
            tick.record.outcome = "Superseded".into();
            return self.effects.receipt = Some(tick.record);
        }
        self.take_stock(&mut reply);
        let [source_hash, commit, plan_hash] =
            [&reply.source_hash, &reply.commit, &reply.plan].map(|text| one_line(text));
        (tick.record.source_hash, tick.record.commit) = (source_hash, commit.clone());
        if reply.source_hash.is_empty() {
            return self.fail(tick, ("NotObserved", reply.error.unwrap_or_default()));
        }
        tick.beats
            .push(("Observed".into(), format!("machine {} has read the source and the state", tick.record.machine)));
        if let Some(error) = reply.error {
            return self.fail(tick, ("PlanFailed", error));
        }
        let (fingerprint, is_empty) = (classify::fingerprint(&reply.changes), reply.changes.is_empty());
        let (plan, synthesized) =
            (classify::plan(&plan_hash, reply.changes), hash(&(reply.source_hash + &tick.inputs)));
        (tick.record.plan_hash, tick.record.changes, tick.record.class) = (plan_hash, plan.counts, plan.class);
        tick.beats.push((if is_empty { "NoChanges" } else { "Changes" }.into(), plan.counts.to_string()));
        tick.beats.push((
            plan.class.map_or("None".into(), |class| format!("{class:?}")),
            "the class of its worst change".into(),
        ));
        let is_spec_change = synthesized != self.state.memory.converged;
        (self.state.status.last_synthesized_hash, self.state.status.commit) = (synthesized, commit);
        if self.state.memory.corrections.0 != fingerprint || is_spec_change {
            self.state.memory.corrections = (fingerprint, 0);
        }

        let remedy = match (&self.facts.policy, plan.class) {
            _ if tick.destroy => Remedy::AutoCorrect,
            (Err(fault), _) => return self.fail(tick, fault.clone()),
            (_, None) => Remedy::AutoCorrect,
            (Ok(policy), Some(Class::Cosmetic))
                if is_spec_change && matches!(policy.cosmetic, Remedy::NoOp | Remedy::Alert) =>
            {
                Remedy::AutoCorrect
            }
            (Ok(policy), Some(class)) => policy.remedy(class),
        };
        tick.record.decision = match remedy {
            _ if tick.destroy => "Destroy".into(),
            _ if is_empty => "None".into(),
            remedy => format!("{remedy:?}"),
        };
        tick.beats.push((
            tick.record.decision.clone(),
            if is_spec_change { "for a change of the spec" } else { "for drift" }.into(),
        ));
        let verdict = self.facts.verdict.clone().filter(|_| self.state.pending.take().as_ref() == Some(&plan.id));
        (self.state.pending, self.state.status.pending_plan, self.state.status.drift) = (None, None, None);
        if is_empty {
            self.effects.last_run = LastRun::Delete;
            return self.converge(tick, "NoChanges", self.facts.spec.interval.get());
        }
        self.decide(tick, plan, remedy, verdict, is_spec_change);
    }

    fn decide(
        &mut self,
        mut tick: Tick,
        plan: Plan,
        remedy: Remedy,
        verdict: Option<(bool, String)>,
        is_spec_change: bool,
    ) {
        let (is_held, standing) = (
            matches!(remedy, Remedy::RequireApproval | Remedy::Escalate),
            if is_spec_change { Phase::Planned } else { Phase::Drifted },
        );
        let (State { status, memory, pending, .. }, about) =
            (&mut *self.state, format!("plan {} ({})", plan.id, plan.counts));
        let outcome = match verdict.filter(|_| is_held) {
            Some((true, approver)) => {
                tick.record.approved_by = approver;
                return self.apply(tick, is_spec_change, &about);
            }
            None if remedy == Remedy::AutoCorrect => {
                memory.corrections.1 += u32::from(!is_spec_change);
                return self.apply(tick, is_spec_change, &about);
            }
            Some((false, rejecter)) => {
                (*pending, status.drift, tick.record.rejected_by) = (Some(plan.id.clone()), Some(plan), rejecter);
                self.show(standing, "Rejected", &format!("{about} was rejected by {}", tick.record.rejected_by));
                "Rejected"
            }
            None if is_held => {
                if remedy == Remedy::Escalate {
                    memory.escalation.get_or_insert_default();
                }
                (*pending, status.pending_plan) = (Some(plan.id.clone()), Some(plan.clone()));
                self.trouble(AlertEvent::PlanPending, &plan.id);
                self.show(standing, "PlanPending", &format!("{about} waits for approval"));
                "Held"
            }
            None => {
                status.drift = Some(plan.clone());
                if remedy == Remedy::Alert {
                    self.trouble(AlertEvent::Drifted, &plan.id);
                }
                let phase = if remedy == Remedy::NoOp && !is_spec_change { Phase::Applied } else { standing };
                self.show(phase, "LeftStanding", &format!("{about} is not applied, since the policy is {remedy:?}"));
                "LeftStanding"
            }
        };
        self.end(tick, outcome, None, self.facts.spec.interval.get());
    }

    fn apply(&mut self, mut tick: Tick, is_spec_change: bool, about: &str) {
        (tick.is_applying, tick.owned) =
            (true, self.state.memory.owns.replace(self.facts.spec.engine == Engine::Embedded));
        self.show(
            if is_spec_change { Phase::Planned } else { Phase::Reconverging },
            "Applying",
            &format!("{about} is being applied"),
        );
        self.set_beats(&tick, None, false);
        self.start(tick);
    }

    /// One that failed or was lost is never repeated. The next tick plans anew.
    fn applied(&mut self, mut tick: Tick, mut reply: Reply, has_started: bool) {
        if !has_started {
            self.state.memory.owns = tick.owned;
        }
        self.take_stock(&mut reply);
        if let Some(error) = reply.error {
            return self.fail(tick, ("ApplyFailed", error));
        }
        tick.beats.push(("Applied".into(), tick.record.changes.to_string()));
        (self.state.status.last_applied_at, self.effects.has_applied) = (Some(self.facts.now), true);
        let interval = self.facts.spec.interval.get();
        self.converge(tick, "Applied", if self.is_futile() { interval } else { interval.min(AFTER_CORRECTION) });
    }

    fn is_futile(&self) -> bool {
        self.state.memory.corrections.1 > FUTILE_CORRECTIONS
    }

    fn converge(&mut self, tick: Tick, outcome: &str, pause: Duration) {
        if tick.destroy {
            return self.vanish(tick, "Destroyed");
        }
        self.state.memory.converged.clone_from(&self.state.status.last_synthesized_hash);
        self.show(Phase::Applied, "Applied", "it is as its source says");
        self.recover();
        self.end(tick, outcome, None, pause);
    }

    fn vanish(&mut self, tick: Tick, outcome: &str) {
        (self.state.status.pending_plan, self.effects.is_gone) = (None, true);
        self.show(Phase::Finalizing, outcome, "it is deleted");
        self.recover();
        self.end(tick, outcome, None, Duration::ZERO);
    }

    fn fail(&mut self, tick: Tick, fault: Fault) {
        self.show(Phase::Failed, fault.0, &fault.1);
        self.trouble(AlertEvent::Failed, "");
        let pause = Duration::from_secs(1 << self.state.memory.failures.min(6)).min(LONGEST_BACKOFF);
        self.end(tick, "Failed", Some(fault), pause);
    }

    /// Each is told once, and again for another plan.
    fn trouble(&mut self, event: AlertEvent, plan: &str) {
        if self.state.memory.troubles.insert(event, plan.to_owned()).as_deref() != Some(plan) {
            self.effects.events.push((event, Vec::new()));
        }
    }

    fn recover(&mut self) {
        let ended: Vec<_> = std::mem::take(&mut self.state.memory.troubles).into_keys().collect();
        self.effects.events.extend((!ended.is_empty()).then_some((AlertEvent::Recovered, ended)));
    }

    fn set_beats(&mut self, tick: &Tick, fault: Option<&Fault>, has_ended: bool) {
        for (index, beat) in BEATS.into_iter().enumerate() {
            let (holds, reason, message) = match (tick.beats.get(index), fault, beat) {
                (Some((reason, message)), ..) => (Some(true), reason.as_str(), message.clone()),
                _ if !has_ended => (None, "Applying", "the apply has not ended".into()),
                (_, _, "Attest") => (Some(true), "Signed", "its receipt is in the chain".into()),
                (_, None, "Tick") => (Some(true), "Scheduled", "the next tick has its time".into()),
                (_, Some((reason, message)), _) if index == tick.beats.len() => {
                    (Some(false), *reason, one_line(message))
                }
                (_, Some(_), _) => (None, "Skipped", "an earlier beat failed".into()),
                (_, None, _) => (None, "Skipped", "nothing was applied".into()),
            };
            self.state.status.set(&format!("Beat.{beat}"), holds, reason, &message, self.facts.now);
        }
    }

    fn end(&mut self, mut tick: Tick, outcome: &str, fault: Option<Fault>, pause: Duration) {
        self.set_beats(&tick, fault.as_ref(), true);
        let (is_futile, now, State { status, memory, .. }) = (self.is_futile(), self.facts.now, &mut *self.state);
        if is_futile {
            status.set(
                "NotConverging",
                Some(true),
                "SameDrift",
                "three corrections in a row have left the same drift",
                now,
            );
        } else {
            status.conditions.retain(|condition| condition.r#type != "NotConverging");
        }
        (status.last_tick_at, memory.next_tick) = (Some(now), after(now, pause));
        memory.failures = if fault.is_some() { memory.failures.saturating_add(1) } else { 0 };
        (tick.record.outcome, tick.record.reason) =
            (outcome.into(), fault.map(|fault| one_line(&fault.1)).unwrap_or_default());
        self.effects.receipt = Some(tick.record);
    }

    /// Tells the next tier if its time has come, and gives the time of the one after.
    fn escalate(&mut self) -> Option<Timestamp> {
        let (State { status, memory, .. }, policy) = (&mut *self.state, self.facts.policy.as_ref().ok());
        let class = status.pending_plan.as_ref().and_then(|plan| plan.class);
        let is_decided = self.facts.verdict.is_some() && self.effects.receipt.is_none();
        let policy =
            policy.filter(|policy| !is_decided && class.is_some_and(|class| policy.remedy(class) == Remedy::Escalate));
        let Some(tiers) = policy.map(|policy| &policy.escalation.tiers) else {
            let told = memory.escalation.take().into_iter().flat_map(|escalation| escalation.told);
            self.effects.escalations.extend(told.map(|target| (AlertEvent::Recovered, target)));
            return None;
        };
        let escalation = memory.escalation.as_mut()?;
        loop {
            let next = tiers.get(escalation.told.len())?;
            let wait =
                escalation.told.len().checked_sub(1).map_or(Duration::ZERO, |last| tiers[last].wait_before_next.get());
            if self.facts.now < after(escalation.last_told_at, wait) {
                return Some(after(escalation.last_told_at, wait));
            }
            self.effects.escalations.push((AlertEvent::PlanPending, next.target.clone()));
            escalation.told.push(next.target.clone());
            escalation.last_told_at = self.facts.now;
        }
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

#[cfg(test)]
mod tests {
    use outrigger_model::kinds::ChangeAction;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use serde_json::{from_value, json};

    use super::*;
    use crate::architectures::classify::tests::change;

    fn facts(remedy: &str) -> Facts {
        Facts {
            spec: ArchitectureSpec::default(),
            generation: 1,
            now: Timestamp::UNIX_EPOCH,
            is_deleting: false,
            verdict: None,
            news: News::Running,
            blocked: None,
            machine: Ok("m".into()),
            policy: Ok(from_value(json!({"cosmetic": remedy, "functional": remedy, "critical": remedy})).unwrap()),
        }
    }

    fn reply(source: &str, plan: &str, changed: &str) -> News {
        let changes = (!changed.is_empty()).then(|| change(ChangeAction::Update, changed)).into_iter().collect();
        let reply = Reply { source_hash: source.into(), plan: plan.into(), changes, ..Reply::default() };
        News::Ended { has_started: true, reason: String::new(), reply: Some(Box::new(reply)) }
    }

    /// One whole tick at its time. Gives its outcome, and the seconds to the next.
    fn tick(facts: &mut Facts, state: &mut State, source: &str, changed: &str) -> (String, i64) {
        facts.now = facts.now.max(state.memory.next_tick);
        loop {
            facts.news = reply(source, "p", changed);
            let effects = advance(facts, state);
            if let Some(receipt) = effects.receipt {
                return (receipt.outcome, effects.due.as_second() - facts.now.as_second());
            }
        }
    }

    #[test]
    fn each_action_treats_drift_and_a_change_of_the_spec_as_it_should() {
        for (remedy, source, changed, expected) in [
            ("NoOp", "old", "size", ("LeftStanding", Phase::Applied)),
            ("NoOp", "new", "size", ("LeftStanding", Phase::Planned)),
            ("NoOp", "new", "tags", ("Applied", Phase::Applied)),
            ("Alert", "old", "tags", ("LeftStanding", Phase::Drifted)),
            ("Alert", "new", "tags", ("Applied", Phase::Applied)),
            ("AutoCorrect", "old", "size", ("Applied", Phase::Applied)),
            ("RequireApproval", "old", "size", ("Held", Phase::Drifted)),
            ("Escalate", "new", "tags", ("Held", Phase::Planned)),
        ] {
            let (mut facts, mut state) = (facts(remedy), State::default());
            assert_eq!(tick(&mut facts, &mut state, "old", ""), ("NoChanges".into(), 300));
            let (outcome, _) = tick(&mut facts, &mut state, source, changed);
            assert_eq!((&*outcome, state.status.phase), expected, "{remedy} {source} {changed}");
            assert_eq!(state.status.last_applied_at.is_some(), outcome == "Applied");
        }
    }

    #[test]
    fn errors_back_off_and_futile_corrections_fall_back_to_the_interval() {
        let (mut facts, mut state) = (facts("AutoCorrect"), State::default());
        assert_eq!([(); 8].map(|()| tick(&mut facts, &mut state, "", "").1), [1, 2, 4, 8, 16, 32, 60, 60]);
        let beats = BEATS.map(|beat| state.status.condition(&format!("Beat.{beat}")).unwrap().status.clone());
        assert_eq!(beats, ["False", "Unknown", "Unknown", "Unknown", "Unknown", "True", "Unknown"]);

        assert_eq!([(); 6].map(|()| tick(&mut facts, &mut state, "s", "size").1), [10, 10, 10, 10, 300, 300]);
        assert!(state.status.condition("NotConverging").is_some());
        tick(&mut facts, &mut state, "s", "");
        assert!(state.status.condition("NotConverging").is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

        #[test]
        fn only_the_plan_that_was_approved_is_applied_and_only_once_and_each_tick_leaves_one_receipt(steps in vec((0..8u8, "[ab]"), 0..80)) {
            let (mut facts, mut state, mut approved, mut open) = (facts("RequireApproval"), State::default(), None, 0);
            for (step, plan) in steps {
                facts.news = News::Running;
                match step {
                    0 => (facts.generation, state.is_asked) = (facts.generation + 1, true),
                    1 | 2 if state.pending.as_ref() == Some(&plan) => {
                        (facts.verdict, state.is_asked) = (Some((step == 1, "someone".into())), true);
                        approved = Some(plan).filter(|_| step == 1);
                    }
                    3 => facts.news = News::Ended { has_started: true, reason: "lost".into(), reply: None },
                    4 => facts.now = after(facts.now, Duration::from_secs(400)),
                    _ => facts.news = reply("s", &plan, "size"),
                }
                let (pending, was_idle) = (state.pending.clone(), state.memory.tick.is_none());
                let effects = advance(&facts, &mut state);
                facts.verdict.take_if(|_| state.pending != pending || pending.is_none());
                if let Some(tick) = state.memory.tick.as_ref().filter(|tick| tick.is_applying && effects.starts) {
                    prop_assert_eq!((Some(tick.record.plan_hash.clone()), tick.record.generation), (approved.take(), facts.generation));
                }
                open += i32::from(was_idle && effects.starts) - i32::from(effects.receipt.is_some());
                prop_assert_eq!(open, i32::from(state.memory.tick.is_some()));
                prop_assert!(effects.due >= facts.now);
            }
        }
    }
}
