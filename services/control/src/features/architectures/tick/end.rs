//! How a tick ends: its conditions, its receipt, and who is told.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_model::kinds::{AlertEvent, ArchitecturePhase as Phase, Remedy};

use super::{BEATS, Fault, State, Stepper, after, one_line};
use crate::features::architectures::{memory::Tick, order::secret_variables};

const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const FUTILE_CORRECTIONS: u32 = 3;

impl Stepper<'_> {
    pub(super) fn is_futile(&self) -> bool {
        self.state.memory.corrections.1 > FUTILE_CORRECTIONS
    }

    pub(super) fn converge(&mut self, tick: Tick, outcome: &str, pause: Duration) {
        if tick.destroy {
            return self.vanish(tick, "Destroyed");
        }
        self.state.memory.converged.clone_from(&self.state.status.last_synthesized_hash);
        self.state.memory.declared.clone_from(&tick.declared);
        if tick.declared == self.facts.declared {
            self.state.custody.secrets_in_state = secret_variables(&self.facts.spec).collect();
            self.show(Phase::Applied, "Applied", "it is as its source says");
        } else {
            self.show(Phase::Pending, "Changed", "what is declared has changed since this apply began");
        }
        self.recover();
        self.end(tick, outcome, None, pause);
    }

    pub(super) fn vanish(&mut self, tick: Tick, outcome: &str) {
        (self.state.status.pending_plan, self.effects.is_gone) = (None, true);
        self.show(Phase::Finalizing, outcome, "it is deleted");
        self.recover();
        self.end(tick, outcome, None, Duration::ZERO);
    }

    pub(super) fn fail(&mut self, tick: Tick, fault: Fault) {
        // The failure of a tick from before the delete is not that of the destroy.
        let word = if self.facts.is_deleting && !tick.destroy { "Finalizing" } else { fault.0 };
        self.show(Phase::Failed, word, &fault.1);
        self.trouble(AlertEvent::Failed, "");
        let pause = Duration::from_secs(1 << self.state.memory.failures.min(6)).min(LONGEST_BACKOFF);
        self.end(tick, "Failed", Some(fault), pause);
    }

    /// Each is told once, and again for another plan.
    pub(super) fn trouble(&mut self, event: AlertEvent, plan: &str) {
        if self.state.memory.troubles.insert(event, plan.to_owned()).as_deref() != Some(plan) {
            self.effects.events.push((event, Vec::new()));
        }
    }

    pub(super) fn recover(&mut self) {
        let ended: Vec<_> = std::mem::take(&mut self.state.memory.troubles).into_keys().collect();
        self.effects.events.extend((!ended.is_empty()).then_some((AlertEvent::Recovered, ended)));
    }

    pub(super) fn set_beats(&mut self, tick: &Tick, fault: Option<&Fault>, has_ended: bool) {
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

    pub(super) fn end(&mut self, mut tick: Tick, outcome: &str, fault: Option<Fault>, pause: Duration) {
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
        (status.last_tick_began_at, status.last_tick_at) = (Some(tick.began_at), Some(now));
        memory.next_tick = after(now, pause);
        memory.failures = if fault.is_some() { memory.failures.saturating_add(1) } else { 0 };
        tick.record.outcome = outcome.into();
        // Anyone may keep a receipt for ever, so it quotes nothing that a machine or a program has said.
        tick.record.reason = match fault {
            Some(("NotObserved", _)) => "the source or the state could not be read".into(),
            Some(("PlanFailed", _)) => "the plan failed".into(),
            Some(("ApplyFailed", _)) => "the apply failed".into(),
            Some((_, why)) => one_line(&why),
            None => tick.record.reason,
        };
        self.effects.receipt = Some(tick.record);
    }

    /// Tells the next tier if its time has come, and gives the time of the one after.
    pub(super) fn escalate(&mut self) -> Option<Timestamp> {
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
}
