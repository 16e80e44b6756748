//! What follows from a machine's reply: the decision on a plan, and the end of an apply.

use std::time::Duration;

use outrigger_db::architectures::Verdict;
use outrigger_model::kinds::{AlertEvent, ArchitecturePhase as Phase, Class, Engine, Plan, Remedy, to_json};
use outrigger_orders::Reply;
use outrigger_receipts::hash;

use super::{LastRun, State, Stepper, one_line};
use crate::features::architectures::{
    custody::{Behind, Sighting},
    memory::Tick,
    order::secret_variables,
};

const AFTER_CORRECTION: Duration = Duration::from_secs(10);
const MAX_OUTPUT_BYTES: usize = 256 * 1024;
const PLAN_ID_DIGITS: usize = 16;

impl Stepper<'_> {
    /// Keeps the states that a reply names. It holds for a tick that is outdated too.
    fn take_states(&mut self, tick: &mut Tick, reply: &Reply) {
        let State { custody, status, .. } = &mut *self.state;
        if let Some(fork) = &reply.fork {
            let (number, machine) =
                (self.additions.add(&fork.version, "fork", &tick.host.name, false).number, &tick.host.name);
            custody.abandoned.retain(|apply| *apply != fork.apply);
            tick.record.reason = format!(
                "machine {machine} had a state, with serial {}, that forks from the one in use; it is kept as version {number}",
                fork.version.position.serial
            );
            status.set("StateForked", Some(true), "Kept", &tick.record.reason, self.facts.now);
        }
        if tick.awaited.is_some() && tick.awaited == custody.awaited() {
            custody.settle(reply, &tick.host, self.additions);
        }
    }

    /// Only from a state that is trusted.
    fn take_stock(&mut self, tick: &Tick, reply: &mut Reply) {
        let State { custody, memory, status, .. } = &mut *self.state;
        if let Some(seen) = &reply.seen {
            custody.trust(seen, &tick.host);
            memory.owns = seen.has_resources.then(|| memory.owns.unwrap_or(self.facts.spec.engine == Engine::Embedded));
        }
        if let Some(outputs) = reply.outputs.take() {
            if to_json(&outputs).len() > MAX_OUTPUT_BYTES {
                reply.error.get_or_insert("its outputs are more than the limit of 256 KiB".into());
            } else {
                status.outputs = outputs;
            }
        }
    }

    fn supersede(&mut self, mut tick: Tick, outcome: &str) {
        (self.state.is_asked, tick.record.outcome) = (true, outcome.into());
        self.effects.receipt = Some(tick.record);
    }

    pub(super) fn collected(&mut self, mut tick: Tick, reply: Reply) {
        self.take_states(&mut tick, &reply);
        if self.state.custody.behind.is_some() && !self.is_outdated(&tick) {
            return self.fail(tick, ("NotObserved", reply.error.unwrap_or_default()));
        }
        self.supersede(tick, if self.state.custody.behind.is_some() { "Superseded" } else { "StateCollected" });
    }

    fn remedy(&self, tick: &Tick, class: Option<Class>, is_spec_change: bool) -> Result<Remedy, super::Fault> {
        let is_strict = tick.destroy || tick.is_cautioned;
        Ok(match (&self.facts.policy, class) {
            (_, None) if tick.destroy => Remedy::AutoCorrect,
            (Ok(policy), _) if is_strict && policy.critical == Remedy::Escalate => Remedy::Escalate,
            (Ok(policy), _) if tick.destroy && !tick.is_cautioned && policy.critical == Remedy::AutoCorrect => {
                Remedy::AutoCorrect
            }
            _ if is_strict => Remedy::RequireApproval,
            (Err(fault), _) => return Err(fault.clone()),
            (_, None) => Remedy::AutoCorrect,
            (Ok(policy), Some(Class::Cosmetic))
                if is_spec_change && matches!(policy.cosmetic, Remedy::NoOp | Remedy::Alert) =>
            {
                Remedy::AutoCorrect
            }
            (Ok(policy), Some(class)) => policy.remedy(class),
        })
    }

    /// The plan as people are shown it. Its id covers its caution, so that an approval does too.
    fn weigh(&mut self, tick: &mut Tick, reply: &mut Reply) -> Plan {
        (tick.seen, tick.saved) = (reply.seen.clone().unwrap_or_default(), one_line(&reply.plan_hash));
        if self.state.custody.is_pushed && !tick.seen.backend.is_empty() && tick.seen.position.is_some() {
            // The backend has just taken the state, and may have given it a lineage of its own.
            self.state.custody.known = Some(tick.seen.clone());
        }
        let sighting = Sighting {
            name: &self.facts.name,
            seen: &tick.seen,
            host: &tick.host,
            is_move: tick.is_move && self.state.memory.owns.is_some(),
            has_changes: reply.changes_shown.is_some(),
            orphan: self.facts.orphan,
            namesake: reply.namesake.as_deref().and_then(|uid| uid.parse().ok()),
            rival: self.facts.rival.as_deref(),
        };
        let mut plan = reply.changes_shown.clone().unwrap_or_default();
        plan.caution = self.state.custody.caution(&sighting).unwrap_or_default();
        (tick.is_cautioned, self.state.custody.is_pushed) = (!plan.caution.is_empty(), false);
        if tick.is_cautioned || (tick.destroy && plan.class.is_some()) {
            plan.class = Some(Class::Critical);
        }
        tick.record.plan_hash =
            if tick.is_cautioned { hash(&format!("{}{}", tick.saved, plan.caution)) } else { tick.saved.clone() };
        plan.id = tick.record.plan_hash.chars().take(PLAN_ID_DIGITS).collect();
        (tick.record.changes, tick.record.class) = (plan.counts, plan.class);
        // A path is claimed once it is in the state, or is about to be.
        tick.claims = std::mem::take(&mut reply.claims);
        if reply.changes_shown.is_none() {
            self.state.memory.claims = std::mem::take(&mut tick.claims);
        }
        if !tick.is_cautioned {
            self.take_stock(tick, reply);
        }
        plan
    }

    pub(super) fn planned(&mut self, mut tick: Tick, mut reply: Reply) {
        self.take_states(&mut tick, &reply);
        if self.is_outdated(&tick) || (tick.destroy && self.facts.blocked.is_some()) {
            return self.supersede(tick, "Superseded");
        }
        (tick.record.source_hash, tick.record.commit) = (one_line(&reply.source_hash), one_line(&reply.commit));
        if reply.source_hash.is_empty() || self.state.custody.behind.is_some() {
            return self.fail(tick, ("NotObserved", reply.error.unwrap_or_default()));
        }
        tick.beats
            .push(("Observed".into(), format!("machine {} has read the source and the state", tick.record.machine)));
        let plan = if reply.error.is_none() { self.weigh(&mut tick, &mut reply) } else { Plan::default() };
        let is_empty = reply.changes_shown.is_none();
        let is_stuck = tick.destroy && is_empty && tick.seen.has_resources;
        if let Some(error) =
            reply.error.or(is_stuck.then(|| "the state has resources, but the plan destroys none".into()))
        {
            return self.fail(tick, ("PlanFailed", error));
        }
        tick.beats.push((if is_empty { "NoChanges" } else { "Changes" }.into(), plan.counts.to_string()));
        tick.beats.push((
            plan.class.map_or("None".into(), |class| class.to_string()),
            "the class of its worst change".into(),
        ));
        let (State { status, memory, .. }, synthesized) = (&mut *self.state, hash(&(reply.source_hash + &tick.inputs)));
        let is_spec_change = synthesized != memory.converged || tick.declared != memory.declared;
        (status.last_synthesized_hash, status.commit) = (synthesized, tick.record.commit.clone());
        if memory.corrections.0 != reply.fingerprint || is_spec_change {
            memory.corrections = (one_line(&reply.fingerprint), 0);
        }

        let remedy = match self.remedy(&tick, plan.class, is_spec_change) {
            Ok(remedy) => remedy,
            Err(fault) => return self.fail(tick, fault),
        };
        tick.record.decision = match remedy {
            _ if tick.destroy => "Destroy".into(),
            _ if is_empty && !tick.is_cautioned => "None".into(),
            remedy => remedy.to_string(),
        };
        tick.beats.push((
            tick.record.decision.clone(),
            if is_spec_change { "for a change of the spec" } else { "for drift" }.into(),
        ));
        let is_same_plan = self.state.pending.as_ref() == Some(&plan.id);
        let verdict = self.facts.verdict.clone().filter(|_| is_same_plan);
        // A delete says nothing about a state that is in doubt.
        let deleted = self.facts.deleter.clone().filter(|_| tick.destroy && !tick.is_cautioned);
        let verdict = deleted.map(|by| Verdict::Approved { by }).or(verdict);
        (self.state.pending, self.state.status.pending_plan, self.state.status.drift) = (None, None, None);
        if is_empty && (!tick.is_cautioned || matches!(verdict, Some(Verdict::Approved { .. }))) {
            if let Some(Verdict::Approved { by: approver }) = verdict.filter(|_| tick.is_cautioned) {
                tick.record.approved_by = approver;
                self.state.custody.accept(&tick.seen, &tick.host);
                self.take_stock(&tick, &mut Reply { seen: reply.seen, outputs: reply.outputs, ..Reply::default() });
            }
            self.effects.last_run = LastRun::Delete;
            return self.converge(tick, "NoChanges", self.facts.spec.interval.get());
        }
        self.decide(tick, plan, remedy, verdict, is_spec_change);
    }

    fn decide(&mut self, mut tick: Tick, plan: Plan, remedy: Remedy, verdict: Option<Verdict>, is_spec_change: bool) {
        let standing = if is_spec_change { Phase::Planned } else { Phase::Drifted };
        let (State { status, memory, pending, .. }, about) =
            (&mut *self.state, format!("plan {} ({})", plan.id, plan.counts));
        let outcome = match verdict.filter(|_| remedy.holds()) {
            Some(Verdict::Approved { by: approver }) => {
                tick.record.approved_by = approver;
                return self.apply(tick, is_spec_change, &about);
            }
            None if remedy == Remedy::AutoCorrect => {
                memory.corrections.1 += u32::from(!is_spec_change);
                return self.apply(tick, is_spec_change, &about);
            }
            Some(Verdict::Rejected { by: rejecter }) => {
                (*pending, status.drift, tick.record.rejected_by) = (Some(plan.id.clone()), Some(plan), rejecter);
                self.show(standing, "Rejected", &format!("{about} was rejected by {}", tick.record.rejected_by));
                "Rejected"
            }
            None if remedy.holds() => {
                if remedy == Remedy::Escalate {
                    memory.escalation.get_or_insert_default();
                }
                (*pending, status.pending_plan) = (Some(plan.id.clone()), Some(plan.clone()));
                self.trouble(AlertEvent::PlanPending, &plan.id);
                let caution = if tick.is_cautioned { format!(": {}", plan.caution) } else { String::new() };
                self.show(standing, "PlanPending", &format!("{about} waits for approval{caution}"));
                if tick.is_cautioned {
                    tick.record.reason = "the state that it starts from is in doubt".into();
                }
                "Held"
            }
            None => {
                status.drift = Some(plan.clone());
                if remedy == Remedy::Alert {
                    self.trouble(AlertEvent::Drifted, &plan.id);
                }
                let phase = if remedy == Remedy::NoOp && !is_spec_change { Phase::Applied } else { standing };
                self.show(phase, "LeftStanding", &format!("{about} is not applied, since the policy is {remedy}"));
                "LeftStanding"
            }
        };
        self.end(tick, outcome, None, self.facts.spec.interval.get());
    }

    fn apply(&mut self, mut tick: Tick, is_spec_change: bool, about: &str) {
        (tick.is_applying, tick.owned) =
            (true, self.state.memory.owns.replace(self.facts.spec.engine == Engine::Embedded));
        self.state.memory.claims.append(&mut tick.claims);
        self.state.custody.secrets_in_state.extend(secret_variables(&self.facts.spec));
        tick.awaited = Some(self.facts.apply_id.clone());
        self.state.custody.behind = Some(Behind { host: tick.host.clone(), apply: self.facts.apply_id.clone() });
        self.show(
            if is_spec_change { Phase::Planned } else { Phase::Reconverging },
            "Applying",
            &format!("{about} is being applied"),
        );
        self.set_beats(&tick, None, false);
        self.start(tick);
    }

    /// One that failed or was lost is never repeated. The next tick plans anew.
    pub(super) fn applied(&mut self, mut tick: Tick, mut reply: Reply, has_started: bool) {
        let State { custody, memory, .. } = &mut *self.state;
        if !has_started && tick.awaited.is_some() {
            (memory.owns, custody.behind) = (tick.owned, None);
        } else if tick.is_cautioned {
            custody.accept(&tick.seen, &tick.host);
        } else {
            custody.head = custody.head_of(&tick.seen).cloned();
        }
        self.take_states(&mut tick, &reply);
        let is_settled = self.state.custody.behind.is_none() && self.state.custody.doubt.is_none();
        if is_settled {
            self.take_stock(&tick, &mut reply);
        }
        if let Some(error) = reply.error.or((!is_settled).then(|| "its state has not come back whole".into())) {
            return self.fail(tick, ("ApplyFailed", error));
        }
        tick.beats.push(("Applied".into(), tick.record.changes.to_string()));
        (self.state.status.last_applied_at, self.effects.has_applied) = (Some(self.facts.now), true);
        let interval = self.facts.spec.interval.get();
        self.converge(tick, "Applied", if self.is_futile() { interval } else { interval.min(AFTER_CORRECTION) });
    }
}
