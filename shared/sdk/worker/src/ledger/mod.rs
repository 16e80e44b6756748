//! The attempts that a worker holds, and what it still has to report of each. It outlives every session.
//!
//! Nothing is forgotten until its receipt has come, so after a break it is all sent again.

use std::{
    collections::{HashMap, VecDeque},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use outrigger_proto::v1::{
    Assignment, End, Fence, Output, Receipt, Report, Stream, end::Outcome, verdict::Kind as Verdict,
};
use prost::Message;

use crate::{
    attempt::{Controls, Stop},
    backlog::Backlog,
    spool::Spool,
};

/// A run's id and the lease's token.
pub type Key = (i64, i64);

const SHORTEST_BETWEEN_RENEWALS: Duration = Duration::from_secs(1);
const LONGEST_BETWEEN_RENEWALS: Duration = Duration::from_secs(10);
/// What a fence, or the fields around some output, take in a report at most.
const ENTRY_BYTES: usize = 64;
/// With its other fields and what is added to it, an end fits in the smallest message that an ingress may ask for.
const REASON_BYTES: usize = 680;
/// An attempt that ends with more output than this still to send keeps its slot until that has gone.
const TRAILING_BYTES: u64 = 32 * 1024;

/// An attempt's output goes to the disk once this much of it waits in memory.
const SPILL_BYTES: usize = 1024 * 1024;

#[derive(Default)]
struct Held {
    assignment: Arc<Assignment>,
    /// Absent until its start is accepted.
    controls: Option<Arc<Controls>>,
    /// When the last start or renewal that was accepted was sent.
    confirmed: Duration,
    renewal_sent: Duration,
    claim_due: bool,
    backlog: Backlog,
    end: Option<End>,
    end_sent: bool,
    /// Its work has returned, and it still counts as busy.
    keeps_slot: bool,
    queued: bool,
}

/// What a report held, in its order.
#[derive(Default)]
struct InFlight {
    sent: Duration,
    starts: Vec<Key>,
    renewals: Vec<Key>,
    output: Vec<Key>,
    ends: Vec<Key>,
}

#[derive(Default)]
pub struct Ledger {
    /// The directory of the spools.
    dir: PathBuf,
    disk_fails: bool,
    held: HashMap<Key, Held>,
    /// Those with something to send, in turn.
    due: VecDeque<Key>,
    in_flight: VecDeque<InFlight>,
    /// Attempts that take a slot: those not started yet, those whose work has not returned, and those with much to send.
    busy: usize,
}

impl Held {
    fn fence(&self) -> Fence {
        self.assignment.fence.unwrap_or_default()
    }

    /// Lets the attempt write as much again as has left memory, and forget what is safe.
    fn make_room(&mut self) {
        if let Some(controls) = &self.controls {
            controls.room.add_permits(self.backlog.take_freed());
            let safe = self.backlog.safe_through();
            controls.safe_through.send_if_modified(|known| std::mem::replace(known, safe) != safe);
            if self.backlog.has_spooled_end() {
                controls.settle();
            }
        }
    }

    fn spill(&mut self, dir: &Path, disk_fails: &mut bool) {
        let result = self.backlog.spill(dir, self.fence(), self.end.as_ref());
        if let (Err(error), false) = (&result, *disk_fails) {
            tracing::warn!(dir = %dir.display(), %error, "cannot spool; output stays in memory, and a job that has written too much waits");
        }
        *disk_fails = result.is_err();
        self.make_room();
    }

    /// Adds what fits to a report, and says whether that was all. Its end goes only after its output.
    fn report(
        &mut self,
        key: Key,
        report: &mut Report,
        record: &mut InFlight,
        room: &mut usize,
        with_output: bool,
    ) -> bool {
        let fence = self.fence();
        if self.claim_due {
            let Some(left) = room.checked_sub(ENTRY_BYTES) else { return false };
            let (fences, keys) = if self.controls.is_some() {
                (&mut report.renewals, &mut record.renewals)
            } else {
                (&mut report.starts, &mut record.starts)
            };
            fences.push(fence);
            keys.push(key);
            (*room, self.claim_due, self.renewal_sent) = (left, false, record.sent);
        }
        while self.backlog.has_more() {
            let Some(left) = room.checked_sub(2 * ENTRY_BYTES).filter(|_| with_output) else { return false };
            let chunk = self.backlog.next_chunk(left + ENTRY_BYTES);
            *room -= chunk.data.len() + ENTRY_BYTES;
            report.output.push(Output { fence: Some(fence), ..chunk });
            record.output.push(key);
        }
        if let Some(mut end) = self.end.as_ref().filter(|_| !self.end_sent).cloned() {
            self.backlog.note_damage(&mut end);
            let Some(left) = room.checked_sub(end.encoded_len() + 4) else { return false };
            report.ends.push(end);
            record.ends.push(key);
            (*room, self.end_sent) = (left, true);
        }
        true
    }
}

impl Ledger {
    /// It holds the attempts that an earlier process left in `dir`, until their output and their ends are reported.
    pub fn open(dir: PathBuf) -> Self {
        let mut ledger = Self { dir, ..Self::default() };
        for (fence, spool, end) in Spool::recover(&ledger.dir) {
            let (key, fence) = ((fence.run, fence.token), Some(fence));
            let lost =
                || End { fence, outcome: Outcome::Lost.into(), reason: "its worker died".into(), ..End::default() };
            let held = Held {
                assignment: Arc::new(Assignment { fence, ..Assignment::default() }),
                controls: Some(Controls::new()),
                backlog: Backlog::recovered(spool),
                end: Some(end.unwrap_or_else(lost)),
                ..Held::default()
            };
            ledger.held.insert(key, held);
        }
        ledger.rewind();
        ledger
    }

    /// Takes on an attempt that still runs. Gives nothing if its end is in its spool already.
    pub fn adopt(
        &mut self,
        assignment: Assignment,
        deadline: Duration,
    ) -> Option<(Key, Arc<Assignment>, Arc<Controls>)> {
        let fence = assignment.fence.unwrap_or_default();
        let key = (fence.run, fence.token);
        let held = Some(self.held.entry(key).or_default()).filter(|held| !held.backlog.has_spooled_end())?;
        let controls = Controls::new();
        controls.lease.send_replace(deadline);
        held.confirmed = deadline.saturating_sub(Duration::from_millis(assignment.lost_after_ms));
        (held.assignment, held.controls, held.end) = (Arc::new(assignment), Some(controls.clone()), None);
        let assignment = held.assignment.clone();
        self.busy += 1;
        self.touch(key, |held| held.claim_due = true);
        Some((key, assignment, controls))
    }

    fn touch(&mut self, key: Key, change: impl FnOnce(&mut Held)) {
        let Some(held) = self.held.get_mut(&key) else { return };
        change(held);
        if !std::mem::replace(&mut held.queued, true) {
            self.due.push_back(key);
        }
    }

    pub fn busy(&self) -> usize {
        self.busy
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.busy == 0
    }

    /// About how much output waits to be sent.
    pub fn unsent_bytes(&self) -> u64 {
        self.held.values().map(|held| held.backlog.unsent_bytes()).sum()
    }

    /// How long the oldest report in flight has waited for its receipt.
    pub fn oldest_wait(&self, now: Duration) -> Duration {
        self.in_flight.front().map_or(Duration::ZERO, |oldest| now.saturating_sub(oldest.sent))
    }

    pub fn fences(&self) -> Vec<Fence> {
        self.held.values().map(Held::fence).collect()
    }

    pub fn reports_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Puts all that is not stored yet on the disk.
    pub fn spill(&mut self) {
        self.held.values_mut().for_each(|held| held.spill(&self.dir, &mut self.disk_fails));
    }

    pub fn offered(&mut self, assignment: Assignment, now: Duration) {
        let fence = assignment.fence.unwrap_or_default();
        let key = (fence.run, fence.token);
        self.held.entry(key).or_insert_with(|| {
            self.busy += 1;
            Held {
                assignment: Arc::new(assignment),
                confirmed: now,
                renewal_sent: now,
                claim_due: true,
                ..Held::default()
            }
        });
        self.touch(key, |_| {});
    }

    pub fn output(&mut self, key: Key, stream: Stream, data: &[u8]) {
        self.add(key, |held| held.backlog.write(stream, data, held.assignment.log_limit));
    }

    pub fn place(&mut self, key: Key, chunk: &Output) {
        self.add(key, |held| held.backlog.place(chunk));
    }

    fn add(&mut self, key: Key, write: impl FnOnce(&mut Held)) {
        // One that has ended can only be a task that its handler left behind.
        let Some(held) = self.held.get_mut(&key).filter(|held| held.end.is_none()) else { return };
        write(held);
        if held.backlog.fresh_bytes() >= SPILL_BYTES {
            held.spill(&self.dir, &mut self.disk_fails);
        }
        held.make_room();
        self.touch(key, |_| {});
    }

    pub fn ended(&mut self, key: Key, mut end: End) {
        end.reason.truncate(end.reason.floor_char_boundary(REASON_BYTES));
        let keeps_slot = self.held.get(&key).is_some_and(|held| held.backlog.unsent_bytes() > TRAILING_BYTES);
        self.busy -= usize::from(!keeps_slot);
        self.touch(key, |held| {
            held.backlog.note_cut(&mut end);
            (held.end, held.keeps_slot) = (Some(end), keeps_slot);
        });
    }

    /// Asks for the renewals that are due, or for all; and gives up the attempts whose lease has run out.
    pub fn renew(&mut self, now: Duration, all: bool) {
        let mut due = Vec::new();
        for (key, held) in &self.held {
            let (Some(controls), lost_after) = (&held.controls, Duration::from_millis(held.assignment.lost_after_ms))
            else {
                continue;
            };
            if held.end.is_none() && now > held.confirmed + lost_after {
                controls.stop(Stop::Lost);
            }
            if all
                || now
                    >= held.renewal_sent + (lost_after / 4).clamp(SHORTEST_BETWEEN_RENEWALS, LONGEST_BETWEEN_RENEWALS)
            {
                due.push(*key);
            }
        }
        due.into_iter().for_each(|key| self.touch(key, |held| held.claim_due = true));
    }

    /// Shuts down the attempts whose assignment is chosen.
    pub fn shut_down(&self, is_chosen: impl Fn(&Assignment) -> bool) {
        let chosen = self.held.values().filter(|held| is_chosen(&held.assignment));
        chosen.filter_map(|held| held.controls.as_ref()).for_each(|controls| controls.stop(Stop::Shutdown));
    }

    /// How many attempts are at work and would outlive this process, and how many it holds besides.
    pub fn left_and_other(&self) -> (usize, usize) {
        let goes_on = |held: &&Held| {
            held.end.is_none() && held.controls.as_ref().is_some_and(|it| it.can_be_left.load(Ordering::Relaxed))
        };
        let left = self.held.values().filter(goes_on).count();
        (left, self.held.len() - left)
    }

    /// For a new session.
    pub fn rewind(&mut self) {
        self.in_flight.clear();
        for key in self.held.keys().copied().collect::<Vec<_>>() {
            self.touch(key, |held| {
                (held.claim_due, held.end_sent) = (true, false);
                held.backlog.rewind();
            });
        }
    }

    /// The next report of `limit` bytes at most, if there is anything to say.
    pub fn report(&mut self, limit: usize, now: Duration) -> Option<Report> {
        self.report_of(limit, now, true)
    }

    /// The same, of starts, renewals and ends alone.
    pub fn urgent_report(&mut self, limit: usize, now: Duration) -> Option<Report> {
        self.report_of(limit, now, false)
    }

    fn report_of(&mut self, limit: usize, now: Duration, with_output: bool) -> Option<Report> {
        let (mut report, mut record, mut room) =
            (Report::default(), InFlight { sent: now, ..InFlight::default() }, limit - 8);
        // Leases depend on starts, renewals and ends, so those of every attempt go before the output of any.
        self.due.retain(|key| {
            self.held.get_mut(key).is_some_and(|held| {
                held.queued = !held.report(*key, &mut report, &mut record, &mut room, false);
                held.make_room();
                held.queued
            })
        });
        while let Some(key) = self.due.pop_front_if(|_| with_output) {
            let Some(held) = self.held.get_mut(&key) else { continue };
            held.queued = !held.report(key, &mut report, &mut record, &mut room, true);
            held.make_room();
            if held.queued {
                // To the back, so that one loud attempt does not keep the others waiting.
                self.due.push_back(key);
                break;
            }
        }
        (report != Report::default()).then(|| {
            self.in_flight.push_back(record);
            report
        })
    }

    /// Takes the receipt of the oldest report in flight, and gives the attempts that may now begin.
    pub fn receipt(&mut self, receipt: &Receipt) -> Vec<(Key, Arc<Assignment>, Arc<Controls>)> {
        let record = self.in_flight.pop_front().unwrap_or_default();
        let mut begun = Vec::new();
        for key in &record.output {
            if let Some(held) = self.held.get_mut(key) {
                held.backlog.acknowledge();
                held.make_room();
            }
        }
        for (key, verdict) in
            record.starts.iter().zip(&receipt.starts).chain(record.renewals.iter().zip(&receipt.renewals))
        {
            let Some(held) = self.held.get_mut(key) else { continue };
            if !matches!(verdict.kind(), Verdict::Accepted | Verdict::Stop) {
                self.forget(*key);
                continue;
            }
            held.confirmed = record.sent;
            let controls = held.controls.get_or_insert_with(|| {
                let controls = Controls::new();
                begun.push((*key, held.assignment.clone(), controls.clone()));
                controls
            });
            controls.lease.send_replace(record.sent + Duration::from_millis(held.assignment.lost_after_ms));
            if verdict.kind() == Verdict::Stop {
                controls.stop(Stop::Cancelled);
            }
        }
        record.ends.into_iter().for_each(|key| self.forget(key));
        begun
    }

    fn forget(&mut self, key: Key) {
        let Some(mut held) = self.held.remove(&key) else { return };
        held.backlog.delete_spool();
        self.busy -= usize::from(held.keeps_slot);
        match held.controls {
            Some(controls) => {
                controls.stop(Stop::Lost);
                controls.room.close();
                controls.settle();
            }
            None => self.busy -= 1,
        }
    }
}

#[cfg(test)]
mod tests;
