//! The attempts that a worker holds, and what it still has to report of each. It outlives every session.
//!
//! Nothing is forgotten until its receipt has come, so after a break it is all sent again.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use outrigger_proto::v1::{Assignment, End, Fence, Output, Receipt, Report, Stream, verdict::Kind as Verdict};
use prost::Message;

use crate::attempt::{Controls, Stop};

/// A run's id and the lease's token.
pub type Key = (i64, i64);

const LONGEST_BETWEEN_RENEWALS: Duration = Duration::from_secs(10);
/// What a fence, or the fields around some output, take in a report at most.
const ENTRY_BYTES: usize = 64;
/// With its other fields, an end fits in the smallest message that an ingress may ask for.
const REASON_BYTES: usize = 800;

struct Chunk {
    offset: u64,
    stream: Stream,
    data: Bytes,
}

struct Held {
    assignment: Arc<Assignment>,
    /// Absent until its start is accepted.
    controls: Option<Arc<Controls>>,
    /// When the last start or renewal that was accepted was sent.
    confirmed: Duration,
    renewal_sent: Duration,
    claim_due: bool,
    /// Output that has been put in a report, and may therefore be split but never joined to more.
    unacked: VecDeque<Chunk>,
    /// How much of that the present session has sent.
    sent: usize,
    fresh: VecDeque<(Stream, BytesMut)>,
    /// The offset of the first fresh byte.
    offset: u64,
    end: Option<End>,
    end_sent: bool,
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
    held: HashMap<Key, Held>,
    /// Those with something to send, in turn.
    due: VecDeque<Key>,
    in_flight: VecDeque<InFlight>,
    /// Attempts that take a slot: those not started yet, and those whose work has not returned.
    busy: usize,
}

impl Held {
    fn fence(&self) -> Fence {
        self.assignment.fence.unwrap_or_default()
    }

    /// The next chunk for this session, of `room` bytes at most.
    fn next_chunk(&mut self, room: usize) -> Option<&Chunk> {
        if self.sent == self.unacked.len() {
            let (stream, data) = self.fresh.pop_front()?;
            self.unacked.push_back(Chunk { offset: self.offset, stream, data: data.freeze() });
            self.offset += self.unacked[self.sent].data.len() as u64;
        }
        let chunk = &mut self.unacked[self.sent];
        if chunk.data.len() > room {
            let rest =
                Chunk { offset: chunk.offset + room as u64, stream: chunk.stream, data: chunk.data.split_off(room) };
            self.unacked.insert(self.sent + 1, rest);
        }
        self.sent += 1;
        self.unacked.get(self.sent - 1)
    }

    /// Adds what fits to a report, and says whether that was all.
    fn report(&mut self, key: Key, report: &mut Report, record: &mut InFlight, room: &mut usize) -> bool {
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
        while self.sent < self.unacked.len() || !self.fresh.is_empty() {
            let Some(chunk) = room.checked_sub(2 * ENTRY_BYTES).and_then(|left| self.next_chunk(left + ENTRY_BYTES))
            else {
                return false;
            };
            *room -= chunk.data.len() + ENTRY_BYTES;
            report.output.push(Output {
                fence: Some(fence),
                offset: chunk.offset,
                stream: chunk.stream.into(),
                data: chunk.data.clone(),
            });
            record.output.push(key);
        }
        if let Some(end) = self.end.as_ref().filter(|_| !self.end_sent) {
            let Some(left) = room.checked_sub(end.encoded_len() + 4) else { return false };
            report.ends.push(end.clone());
            record.ends.push(key);
            (*room, self.end_sent) = (left, true);
        }
        true
    }
}

impl Ledger {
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

    pub fn fences(&self) -> Vec<Fence> {
        self.held.values().map(Held::fence).collect()
    }

    pub fn reports_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub fn offered(&mut self, assignment: Assignment, now: Duration) {
        let fence = assignment.fence.unwrap_or_default();
        let key = (fence.run, fence.token);
        self.held.entry(key).or_insert_with(|| {
            self.busy += 1;
            Held {
                assignment: Arc::new(assignment),
                controls: None,
                confirmed: now,
                renewal_sent: now,
                claim_due: true,
                unacked: VecDeque::new(),
                sent: 0,
                fresh: VecDeque::new(),
                offset: 0,
                end: None,
                end_sent: false,
                queued: false,
            }
        });
        self.touch(key, |_| {});
    }

    pub fn output(&mut self, key: Key, stream: Stream, data: &[u8]) {
        self.touch(key, |held| match held.fresh.back_mut() {
            // A task that its handler left behind.
            _ if held.end.is_some() => {}
            Some((last, joined)) if *last == stream && joined.len() < 32 * 1024 => joined.extend_from_slice(data),
            _ => held.fresh.push_back((stream, data.into())),
        });
    }

    pub fn ended(&mut self, key: Key, mut end: End) {
        self.busy -= 1;
        end.reason.truncate(end.reason.floor_char_boundary(REASON_BYTES));
        self.touch(key, |held| held.end = Some(end));
    }

    /// Asks for the renewals that are due, or for all; and gives up the attempts whose lease has run out.
    pub fn renew(&mut self, now: Duration, all: bool) {
        let mut due = Vec::new();
        for (key, held) in &self.held {
            let (Some(controls), lost_after) = (&held.controls, Duration::from_millis(held.assignment.lost_after_ms))
            else {
                continue;
            };
            if now > held.confirmed + lost_after && held.end.is_none() {
                controls.stop(Stop::Lost);
            }
            if all || now >= held.renewal_sent + (lost_after / 4).min(LONGEST_BETWEEN_RENEWALS) {
                due.push(*key);
            }
        }
        due.into_iter().for_each(|key| self.touch(key, |held| held.claim_due = true));
    }

    pub fn stop_all(&self, why: &Stop) {
        self.held.values().filter_map(|held| held.controls.as_ref()).for_each(|controls| controls.stop(why.clone()));
    }

    /// For a new session.
    pub fn rewind(&mut self) {
        self.in_flight.clear();
        for key in self.held.keys().copied().collect::<Vec<_>>() {
            self.touch(key, |held| (held.claim_due, held.sent, held.end_sent) = (true, 0, false));
        }
    }

    /// The next report of `limit` bytes at most, if there is anything to say.
    pub fn report(&mut self, limit: usize, now: Duration) -> Option<Report> {
        let (mut report, mut record, mut room) =
            (Report::default(), InFlight { sent: now, ..InFlight::default() }, limit - 8);
        while let Some(key) = self.due.pop_front() {
            let Some(held) = self.held.get_mut(&key) else { continue };
            held.queued = !held.report(key, &mut report, &mut record, &mut room);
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
            if let Some(held) = self.held.get_mut(key)
                && let (Some(chunk), Some(controls)) = (held.unacked.pop_front(), &held.controls)
            {
                held.sent -= 1;
                controls.room.add_permits(chunk.data.len());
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
            if verdict.kind() == Verdict::Stop {
                controls.stop(Stop::Cancelled);
            }
        }
        record.ends.into_iter().for_each(|key| self.forget(key));
        begun
    }

    fn forget(&mut self, key: Key) {
        match self.held.remove(&key).map(|held| held.controls) {
            Some(Some(controls)) => {
                controls.stop(Stop::Lost);
                controls.room.close();
            }
            Some(None) => self.busy -= 1,
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use outrigger_proto::v1;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const KEY: Key = (i64::MAX, i64::MAX);
    const NOW: Duration = Duration::ZERO;

    #[derive(Clone, Debug)]
    enum Step {
        Write(bool, usize),
        Send,
        /// The ingress records the oldest report, and its receipt arrives or is lost with the session.
        Record(bool),
        /// A new session, with this limit.
        Break(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => (any::<bool>(), 1..5000_usize).prop_map(|(stdout, bytes)| Step::Write(stdout, bytes)),
            3 => Just(Step::Send),
            3 => prop::bool::weighted(0.8).prop_map(Step::Record),
            1 => (1024..8192_usize).prop_map(Step::Break),
        ]
    }

    fn accept(report: &Report) -> Receipt {
        let verdicts = |count| vec![v1::Verdict { kind: Verdict::Accepted.into(), reason: String::new() }; count];
        Receipt {
            starts: verdicts(report.starts.len()),
            renewals: verdicts(report.renewals.len()),
            ends: verdicts(report.ends.len()),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn all_output_is_stored_before_the_end_whatever_breaks(steps in prop::collection::vec(step(), 0..60)) {
            let (mut ledger, mut limit, mut wire) = (Ledger::default(), 4096, VecDeque::new());
            let fence = Some(Fence { run: KEY.0, attempt: 1, token: KEY.1 });
            ledger.offered(Assignment { fence, ..Assignment::default() }, NOW);
            let start = ledger.report(limit, NOW).unwrap();
            prop_assert_eq!(ledger.receipt(&accept(&start)).len(), 1);

            // As the database does, it keeps the first chunk at each offset.
            let (mut written, mut stored) = (Vec::new(), BTreeMap::new());
            let mut store = |report: &Report| report.output.iter().for_each(|chunk| _ = stored.entry(chunk.offset).or_insert(chunk.clone()));
            for step in steps {
                match step {
                    Step::Write(stdout, bytes) => {
                        let (stream, data) = (if stdout { Stream::Stdout } else { Stream::Stderr }, vec![written.len() as u8; bytes]);
                        ledger.output(KEY, stream, &data);
                        written.extend(data.into_iter().map(|byte| (stream, byte)));
                    }
                    Step::Send => wire.extend(ledger.report(limit, NOW).inspect(|report| assert!(report.encoded_len() + 4 <= limit))),
                    Step::Record(arrives) => match wire.pop_front().inspect(&mut store) {
                        Some(report) if arrives => prop_assert!(ledger.receipt(&accept(&report)).is_empty()),
                        _ => (wire.clear(), ledger.rewind()).1,
                    },
                    Step::Break(new) => (wire.clear(), ledger.rewind(), limit = new).2,
                }
            }
            ledger.ended(KEY, End { fence, reason: "é".repeat(1000), ..End::default() });
            while let Some(report) = wire.pop_front().or_else(|| ledger.report(limit, NOW)) {
                store(&report);
                ledger.receipt(&accept(&report));
            }
            prop_assert!(ledger.is_empty());
            let mut read = Vec::new();
            for (offset, chunk) in stored {
                prop_assert!(offset as usize <= read.len(), "a hole before {offset}");
                read.extend(chunk.data.iter().skip(read.len() - offset as usize).map(|byte| (chunk.stream(), *byte)));
            }
            prop_assert!(read == written);
        }
    }
}
