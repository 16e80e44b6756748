//! Finds the times that have come due, and enters each in the journal.

use std::{collections::HashMap, rc::Rc, time::Duration};

use jiff::Timestamp;
use outrigger_model::{cron::Rule, kinds::Phase};
use outrigger_orders::due_times::{Action, Decision, decide, jitter};
use outrigger_proto::v1::FiredRun;
use tokio::task::JoinSet;

use super::{Entry, Standing, fired, journal::Shared, orders::Scheduled};
use crate::commands::adoption::Found;

/// tokio's timers skip a suspend, so the clock is read at least this often.
const TICK: Duration = Duration::from_secs(1);
/// While a job has this many runs that have not ended, its due times wait, and count as missed.
const MAX_OPEN: usize = 64;
const TIMES_PER_ROUND: usize = 2000;

fn time(ms: i64) -> Timestamp {
    Timestamp::from_millisecond(ms).unwrap_or_default()
}

fn entry(job: &Scheduled, Decision { at, due, deadline, action }: &Decision, now: i64) -> Entry {
    let mut entry = Entry {
        job: job.name.clone(),
        run: FiredRun { version: job.wanted.version.clone(), due_ms: at.as_millisecond(), ..FiredRun::default() },
        spec: job.wanted.spec.clone(),
        start_ms: due.as_millisecond(),
        deadline_ms: deadline.map_or(0, Timestamp::as_millisecond),
        is_held: matches!(action, Action::Hold | Action::Replace),
        ..Entry::default()
    };
    if let Action::Skip(reason) = action {
        entry.close(Phase::Skipped, reason, now);
    }
    entry
}

impl Standing {
    fn decisions(&self, job: &Scheduled, rule: &Rule, after: i64, now: i64) -> Vec<Decision> {
        let open = self.journal.borrow().open_runs(&job.name);
        let first = open.first().map(|record| record.borrow().entry.name(&self.setup.machine.uid()));
        let first = first.or_else(|| self.setup.placed.first_of(&job.name));
        let mut room = MAX_OPEN.saturating_sub(open.len());
        let has_room = |decision: &Decision| {
            let had_room = room > 0;
            room = room.saturating_sub(usize::from(!matches!(decision.action, Action::Skip(_))));
            had_room
        };
        let all = decide(&job.schedule, rule, (time(after), time(now)), first.as_deref(), || jitter(&job.schedule));
        all.take(TIMES_PER_ROUND).take_while(has_room).collect()
    }

    /// Gives the entries that are to run.
    fn enter(&self, job: &Scheduled, decisions: Vec<Decision>, now: i64) -> Vec<Shared> {
        let (held, mut entries) = (self.held(), Vec::<(Entry, bool)>::new());
        for mut decision in decisions {
            if held.orders.drained {
                decision.action = Action::Skip(format!("machine {} is drained", held.orders.machine));
            }
            let mut new = entry(job, &decision, now);
            let is_alike = |(last, _): &mut (Entry, bool)| {
                new.has_ended()
                    && last.run.reason == new.run.reason
                    && last.also_skipped.len() + 1 < super::journal::TIMES_PER_ENTRY
            };
            if let Some((last, _)) = entries.pop_if(is_alike) {
                new.also_skipped = [last.also_skipped, vec![last.run.due_ms]].concat();
            }
            entries.push((new, decision.action == Action::Replace));
        }

        let (mut journal, mut to_run) = (self.journal.borrow_mut(), Vec::new());
        for (entry, replaces) in entries {
            for earlier in if replaces { journal.open_runs(&job.name) } else { Vec::new() } {
                earlier
                    .borrow()
                    .stop
                    .send_replace(Some(format!("replaced by run {}", entry.name(&self.setup.machine.uid()))));
            }
            to_run.extend(Some(journal.claim(entry)).filter(|record| !record.borrow().entry.has_ended()));
        }
        self.has_records.notify_one();
        to_run
    }
}

/// Takes up the runs that had not ended, with their supervisors where those are still there.
fn resume(standing: &Rc<Standing>, found: Vec<Found>, runs: &mut JoinSet<()>) {
    let (mut journal, mut supervisors) = (standing.journal.borrow_mut(), HashMap::new());
    for mut found in found {
        let Some(entry) = found.tag.fired.take() else { continue };
        // A full disk may have kept it out of the journal.
        let is_known = journal.loaded.get(&entry.key()).map_or(journal.has(&entry.key()), |record| {
            record.borrow().entry.has_ended() || record.borrow().entry.run.attempts.len() >= entry.run.attempts.len()
        });
        supervisors.extend(found.attach().ok().map(|supervisor| ((entry.key(), entry.run.attempts.len()), supervisor)));
        if !is_known {
            journal.load(entry);
        }
    }
    for (key, record) in journal.loaded.iter().filter(|(_, record)| !record.borrow().entry.has_ended()) {
        let supervisor = supervisors.remove(&(key.clone(), record.borrow().entry.run.attempts.len()));
        runs.spawn_local(fired::drive(standing.clone(), record.clone(), supervisor));
    }
}

/// Returns once it has been told to stop, and its runs have.
pub(super) async fn run(standing: &Rc<Standing>, found: Vec<Found>) {
    let (mut runs, mut orders, stop) = (JoinSet::new(), standing.orders.subscribe(), &standing.setup.stop);
    resume(standing, found, &mut runs);
    stop.run_until_cancelled(standing.is_briefed.cancelled()).await;
    // For each job, the time that it was last counted from, and the next due time after that.
    let mut next = HashMap::<String, (i64, i64)>::new();
    while !stop.is_cancelled() {
        let (held, mut pause) = (orders.borrow_and_update().clone(), TICK);
        for job in held.jobs.keys().filter_map(|name| held.job(name, standing.clock.now())) {
            if standing.journal.borrow_mut().fill_gap(job, standing.clock.now()) {
                standing.has_records.notify_one();
            }
            let (now, after) = (standing.clock.now(), standing.journal.borrow().last_due(&job.name).max(job.since_ms));
            let decisions = match &job.rule {
                None if standing.journal.borrow().has_had_this_boot(&job.name) => continue,
                None => {
                    let at = time(now.max(after + 1));
                    vec![Decision { at, due: time(now) + jitter(&job.schedule), deadline: None, action: Action::Start }]
                }
                Some(rule) => {
                    let known = next.get(&job.name).filter(|(from, _)| *from == after).map(|(_, due)| *due);
                    let due = known
                        .unwrap_or_else(|| rule.next_after(time(after)).map_or(i64::MAX, Timestamp::as_millisecond));
                    next.insert(job.name.clone(), (after, due));
                    if due > now {
                        pause = pause.min(Duration::from_millis((due - now) as u64));
                        continue;
                    }
                    standing.decisions(job, rule, after, now)
                }
            };
            if !decisions.is_empty() {
                pause = Duration::ZERO;
            }
            for record in standing.enter(job, decisions, now) {
                runs.spawn_local(fired::drive(standing.clone(), record, None));
            }
        }
        tokio::select! {
            _ = orders.changed() => next.clear(),
            Some(_) = runs.join_next() => {}
            () = tokio::time::sleep(pause), if !held.jobs.is_empty() => {}
            () = stop.cancelled() => {}
        }
    }
    runs.join_all().await;
}
