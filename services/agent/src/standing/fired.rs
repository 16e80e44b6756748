//! One run that the machine has fired: its wait, its attempts and its end.

use std::{pin::pin, rc::Rc, time::Duration};

use futures::FutureExt;
use outrigger_model::kinds::{JobSpec, Phase, RunSpec};
use outrigger_orders::due_times::PAST_DEADLINE;
use outrigger_proto::v1::{End, FiredAttempt, end};
use prost::Message;

use super::{Standing, journal::Shared};
use crate::{
    commands::{Supervisor, adoption::Tag},
    supervisor::{Launch, Order, Outcome, SAFE_STEP_BYTES, Stop, ending},
};

/// How often a run that waits looks at its turn, and one that runs at a disk that was full.
const TICK: Duration = Duration::from_millis(250);
/// Once this much output waits for control, later attempts keep only their first, so that an outage does not fill the disk.
const BACKLOG_BYTES: u64 = 1024 * 1024 * 1024;
const SMALL_LOG_BYTES: u64 = 16 * 1024;

fn phase_of(end: &End) -> Phase {
    match end.outcome() {
        end::Outcome::Succeeded => Phase::Succeeded,
        end::Outcome::Failed => Phase::Failed,
        end::Outcome::Cancelled => Phase::Cancelled,
        end::Outcome::TimedOut => Phase::TimedOut,
        end::Outcome::Lost | end::Outcome::Unspecified => Phase::Lost,
    }
}

enum Turn {
    Wait,
    Start,
    End(Phase, String),
}

impl Standing {
    fn turn(&self, record: &Shared) -> Turn {
        let (now, held, own) = (self.clock.now(), self.held(), record.borrow());
        let entry = &own.entry;
        let is_first = entry.run.attempts.is_empty();
        let is_behind = || {
            let first = self.journal.borrow().open_runs(&entry.job).into_iter().next();
            first.is_some_and(|first| !Rc::ptr_eq(&first, record)) || self.setup.placed.first_of(&entry.job).is_some()
        };
        match own.stop.borrow().clone() {
            Some(why) => Turn::End(Phase::Cancelled, why),
            None if !self.is_briefed.is_cancelled() => Turn::Wait,
            None if !held.jobs.contains_key(&entry.job) => {
                Turn::End(Phase::Cancelled, "its job was deleted, suspended or taken off this machine".into())
            }
            None if is_first && (1..now).contains(&entry.deadline_ms) => {
                Turn::End(Phase::Skipped, PAST_DEADLINE.into())
            }
            None if now < entry.start_ms || held.job(&entry.job, now).is_none() || held.orders.drained => Turn::Wait,
            None if is_first && entry.is_held && is_behind() => Turn::Wait,
            None => Turn::Start,
        }
    }

    async fn start_attempt(&self, record: &Shared, spec: &RunSpec) -> Result<(Supervisor, String), String> {
        let attempt = FiredAttempt { started_ms: self.clock.now(), ..FiredAttempt::default() };
        let entry = {
            let record = &mut *record.borrow_mut();
            record.entry.run.reason.clear();
            record.entry.run.attempts.push(attempt);
            if !self.journal.borrow_mut().may_start(record) {
                return Err("it was not started, since the machine's disk takes no note that it was".into());
            }
            record.entry.clone()
        };
        let own = [
            ("OUTRIGGER_RUN", entry.name(&self.setup.machine.uid())),
            ("OUTRIGGER_ATTEMPT", entry.run.attempts.len().to_string()),
        ];
        let is_backed_up = self.journal.borrow().log_bytes > BACKLOG_BYTES;
        let output_limit = if is_backed_up { SMALL_LOG_BYTES } else { self.held().orders.log_limit };
        let (tag, timeout_ms) =
            (Tag { fired: Some(entry), ..Tag::default() }.encode_to_vec(), spec.timeout.unwrap_or_default().millis());
        self.has_records.notify_one();
        self.launch((spec, &self.held()), &own, |launch| Launch { tag, timeout_ms, output_limit, ..launch }).await
    }

    async fn attend(&self, record: &Shared, Supervisor { orders, reports }: &mut Supervisor) -> Outcome {
        let (attempt, mut stop) = (record.borrow().entry.run.attempts.len() as i64, record.borrow().stop.subscribe());
        let mut cancelled = pin!(stop.wait_for(Option::is_some).map(drop).fuse());
        let mut shut_down = pin!(
            async {
                tokio::select! { () = self.setup.stop.cancelled() => {}, () = self.setup.machine.revoked() => {} }
            }
            .fuse()
        );
        let mut told_safe = 0;
        loop {
            let is_behind = record.borrow().log.safe_through(attempt) < record.borrow().log.end.1;
            tokio::select! {
                news = reports.next() => {
                    record.borrow_mut().log.append(attempt, news.output);
                    self.has_records.notify_one();
                    if let Some(outcome) = news.outcome {
                        return outcome;
                    }
                }
                () = &mut cancelled => orders.send(&Stop::Cancelled.into()).await,
                () = &mut shut_down => orders.send(&Stop::Shutdown.into()).await,
                () = tokio::time::sleep(TICK), if is_behind => record.borrow_mut().log.append(attempt, Vec::new()),
            }
            let safe_through = record.borrow().log.safe_through(attempt);
            if safe_through >= told_safe + SAFE_STEP_BYTES {
                told_safe = safe_through;
                orders.send(&Order { safe_through, ..Order::default() }).await;
            }
        }
    }

    fn end_attempt(&self, record: &Shared, spec: &RunSpec, mut end: End, ran_for_ms: u64) {
        let (now, stop) = (self.clock.now(), record.borrow().stop.borrow().clone());
        let entry = &mut record.borrow_mut().entry;
        let number = entry.run.attempts.len() as u32;
        let Some(attempt) = entry.run.attempts.last_mut() else { return };
        if let Some(why) = stop.filter(|_| end.outcome() != end::Outcome::Succeeded) {
            (end.outcome, end.reason) = (end::Outcome::Cancelled.into(), why);
        }
        let finished_ms =
            if ran_for_ms == 0 { now } else { now.min(attempt.started_ms + ran_for_ms as i64) }.max(attempt.started_ms);
        let (phase, reason) = (phase_of(&end), end.reason.clone());
        (attempt.finished_ms, attempt.end) = (finished_ms, Some(end));
        match spec.retry.after(number, phase) {
            Some(wait) => {
                entry.start_ms = finished_ms + wait.millis() as i64;
                entry.run.reason = spec.retry.waiting(number, phase, wait);
            }
            None => entry.close(phase, reason, finished_ms),
        }
        tracing::info!(job = entry.job, run = entry.name(&self.setup.machine.uid()), "attempt {number} ended {phase}");
    }
}

/// `adopted` is the supervisor of an attempt that an earlier agent started.
pub(super) async fn drive(standing: Rc<Standing>, record: Shared, mut adopted: Option<Supervisor>) {
    let parsed = serde_json::from_str::<JobSpec>(&record.borrow().entry.spec).map(|spec| spec.run());
    let (is_readable, spec) = (parsed.is_ok(), parsed.unwrap_or_default());
    while !record.borrow().entry.has_ended() {
        let is_running = record.borrow().entry.run.attempts.last().is_some_and(|last| last.end.is_none());
        let gone = || ending(end::Outcome::Lost, None, "its machine or its supervisor stopped while it ran");
        let started = match standing.turn(&record) {
            _ if is_running => Some(adopted.take().map(|supervisor| (supervisor, String::new())).ok_or_else(gone)),
            _ if standing.setup.stop.is_cancelled() => return,
            Turn::Wait => {
                tokio::time::sleep(TICK).await;
                continue;
            }
            Turn::Start if is_readable => Some(
                standing.start_attempt(&record, &spec).await.map_err(|why| ending(end::Outcome::Failed, None, why)),
            ),
            Turn::Start => {
                record.borrow_mut().entry.close(
                    Phase::Skipped,
                    "this agent cannot read its spec",
                    standing.clock.now(),
                );
                None
            }
            Turn::End(phase, reason) => {
                record.borrow_mut().entry.close(phase, reason, standing.clock.now());
                None
            }
        };

        let mut finished = None;
        match started {
            Some(Ok((mut supervisor, user))) => {
                let Outcome { end, left_nothing, ran_for_ms, .. } = standing.attend(&record, &mut supervisor).await;
                standing.end_attempt(&record, &spec, end, ran_for_ms);
                finished = Some((user, supervisor, left_nothing));
            }
            Some(Err(end)) => standing.end_attempt(&record, &spec, end, 0),
            None => {}
        }
        let is_saved = record.borrow_mut().save();
        standing.journal.borrow_mut().shelve(&record, is_saved);
        finished
            .into_iter()
            .for_each(|(user, supervisor, left_nothing)| standing.pool.release(&user, supervisor, left_nothing));
        standing.has_records.notify_one();
    }
}
