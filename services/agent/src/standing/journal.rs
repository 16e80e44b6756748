//! What has become of each due time, until control has recorded it.
//!
//! `runs/DUE-JOB` holds an [`Entry`], and `runs/DUE-JOB.log` its output. A due time is on the disk, in its entry or in its
//! job's mark, before anything is started for it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    rc::Rc,
};

use jiff::Timestamp;
use outrigger_identity::files;
use outrigger_model::kinds::Phase;
use outrigger_orders::run_names;
use outrigger_proto::v1::FiredRun;
use prost::Message;
use tokio::sync::watch;

use super::{
    marks::{Mark, Marks},
    orders::{Held, Scheduled},
};
use crate::log::{Log, Position};
use crate::supervisor::boot_id;

/// How many entries that have ended are in memory, beside those that the disk has not taken.
const LOADED: usize = 256;
pub const TIMES_PER_ENTRY: usize = 200;

/// It is stored, and passes between releases, so it may only gain fields.
#[derive(Clone, Message)]
pub struct Entry {
    #[prost(string, tag = 1)]
    pub job: String,
    /// With no output.
    #[prost(message, required)]
    pub run: FiredRun,
    /// Earlier due times that had the same end, with no attempt.
    #[prost(int64, repeated)]
    pub also_skipped: Vec<i64>,
    /// The job's, until the run has ended.
    #[prost(string)]
    pub spec: String,
    /// When its next attempt is due.
    #[prost(int64)]
    pub start_ms: i64,
    /// Its first attempt may not start after this, unless it is zero.
    #[prost(int64)]
    pub deadline_ms: i64,
    /// Its first attempt waits for the job's earlier runs.
    #[prost(bool)]
    pub is_held: bool,
    /// The size of its log's file when it ended.
    #[prost(uint64)]
    pub log_bytes: u64,
}

impl Entry {
    /// Keys are in the order of their due times.
    pub fn key(&self) -> String {
        format!("{:015}-{}", self.run.due_ms, self.job)
    }

    pub fn name(&self, machine_uid: &str) -> String {
        run_names::fired(&self.job, machine_uid, self.run.due_ms)
    }

    pub fn has_ended(&self) -> bool {
        !self.run.phase.is_empty()
    }

    pub fn close(&mut self, phase: Phase, reason: impl Into<String>, at: i64) {
        (self.run.phase, self.run.reason, self.run.finished_ms) = (phase.to_string(), reason.into(), at);
        self.spec.clear();
    }
}

/// An entry in memory.
pub struct Record {
    pub entry: Entry,
    pub log: Log,
    path: PathBuf,
    /// Its file is there, though perhaps not with its last change.
    has_file: bool,
    /// How often it has changed, and how many of those changes control has had.
    pub changes: u64,
    pub changes_sent: u64,
    /// Why it is to stop.
    pub stop: watch::Sender<Option<String>>,
}

pub type Shared = Rc<RefCell<Record>>;

impl Record {
    /// After a change. Says whether the disk took it.
    pub fn save(&mut self) -> bool {
        self.changes += 1;
        let is_synced = self.log.sync();
        self.entry.log_bytes = self.log.bytes;
        let saved = files::write_private(&self.path, self.entry.encode_to_vec());
        self.has_file |= saved.is_ok();
        saved.inspect_err(|error| tracing::warn!(%error, "cannot write to the journal")).is_ok() && is_synced
    }

    /// Says whether its file is gone for good.
    fn delete(&mut self) -> bool {
        self.has_file = false;
        let _ = fs::remove_file(&self.path);
        !self.path.exists()
            && self.path.parent().is_some_and(|dir| File::open(dir).and_then(|dir| dir.sync_all()).is_ok())
    }
}

/// An entry that has ended, and is only on the disk.
struct Stored {
    version: String,
    sent: Position,
}

pub struct Journal {
    dir: PathBuf,
    marks: Marks,
    /// For each job, the due times of which an earlier agent may have had an entry only in its memory.
    gaps: HashMap<String, RangeInclusive<i64>>,
    /// By key.
    pub loaded: BTreeMap<String, Shared>,
    stored: BTreeMap<String, Stored>,
    /// About how much the logs of the entries that have ended take.
    pub log_bytes: u64,
}

fn files_in(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let _ = files::create_private_dir(dir);
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn read_entry(path: &Path) -> Option<Entry> {
    let entry = Entry::decode(&*fs::read(path).ok()?).ok();
    entry.filter(|entry| path.file_name().is_some_and(|name| *name == *entry.key()))
}

impl Journal {
    pub fn open(dir: &Path) -> Self {
        let marks = Marks::open(dir.join("marks"));
        let gaps = marks.all().filter(|(_, mark)| mark.unsaved_from_ms > 0);
        let mut journal = Self {
            dir: dir.to_owned(),
            gaps: gaps.map(|(job, mark)| (job.clone(), mark.unsaved_from_ms..=mark.due_ms)).collect(),
            marks,
            loaded: BTreeMap::new(),
            stored: BTreeMap::new(),
            log_bytes: 0,
        };
        for (key, path) in files_in(&dir.join("runs")) {
            // Even an entry that is damaged says that its due time has been dealt with.
            let Some((Ok(due_ms), job)) = key.split_once('-').map(|(due, job)| (due.parse::<i64>(), job)) else {
                let _ = fs::remove_file(path);
                continue;
            };
            if job.ends_with(".log") {
                let _ = (!path.with_extension("").exists()).then(|| fs::remove_file(&path));
                continue;
            }
            if journal.marks.get(job).is_none_or(|mark| mark.due_ms < due_ms) {
                journal.mark(job, due_ms);
            }
            match read_entry(&path) {
                Some(entry) if entry.has_ended() => {
                    journal.log_bytes += entry.log_bytes;
                    journal.stored.insert(key, Stored { version: entry.run.version, sent: (0, 0) });
                }
                Some(entry) => _ = journal.load(entry),
                None => {
                    tracing::error!(file = %path.display(), "an entry of the journal is damaged, and its run is lost");
                    let _ = fs::remove_file(path);
                }
            }
        }
        journal
    }

    pub fn load(&mut self, entry: Entry) -> Shared {
        let (key, runs) = (entry.key(), self.dir.join("runs"));
        let (path, log) = (runs.join(&key), Log::open(runs.join(format!("{key}.log"))));
        let record = Record {
            entry,
            log,
            has_file: path.exists(),
            path,
            changes: 1,
            changes_sent: 0,
            stop: watch::Sender::new(None),
        };
        self.loaded.entry(key).insert_entry(Rc::new(record.into())).get().clone()
    }

    pub fn has(&self, key: &str) -> bool {
        self.loaded.contains_key(key) || self.stored.contains_key(key)
    }

    /// Brings a job's mark up to date with its entries, and says whether that is on the disk. One entry may be borrowed:
    /// `also_unsaved` stands for that.
    fn write_mark(&mut self, job: &str, mark: Mark, also_unsaved: Option<i64>) -> bool {
        let unsaved = self.loaded.values().filter_map(|record| {
            let Record { entry, has_file, .. } = &*record.try_borrow().ok()?;
            (entry.job == job && !has_file).then(|| entry.also_skipped.first().copied().unwrap_or(entry.run.due_ms))
        });
        let first = unsaved.chain(also_unsaved).chain(self.gaps.get(job).map(|gap| *gap.start())).min();
        self.marks.set(job, Mark { unsaved_from_ms: first.unwrap_or_default(), ..mark })
    }

    fn mark(&mut self, job: &str, due_ms: i64) -> bool {
        self.write_mark(job, Mark { due_ms, boot: boot_id().into(), ..Mark::default() }, None)
    }

    fn is_marked(&mut self, job: &str, also_unsaved: Option<i64>) -> bool {
        self.marks.get(job).cloned().is_none_or(|mark| self.write_mark(job, mark, also_unsaved))
    }

    /// Makes the marks of new jobs. One that was given after this boot began counts as having had it, as in cron.
    pub fn prepare(&mut self, held: &Held, booted_ms: i64) {
        for job in held.jobs.values() {
            if self.marks.get(&job.name).is_none() {
                let boot = if job.since_ms < booted_ms { "earlier" } else { boot_id() };
                self.marks.set(&job.name, Mark { boot: boot.into(), ..Mark::default() });
            }
        }
    }

    /// For orders that have just come, and are on the disk. Those that were there before may lack a job that has fired.
    pub fn drop_marks_beyond(&mut self, held: &Held) {
        self.marks.retain(|job| held.jobs.contains_key(job) || held.unreadable.iter().any(|name| name == job));
    }

    /// Enters a Lost run for each due time whose entry a full disk did not take. Control ignores those that it has whole.
    /// Says whether there may have been any.
    pub fn fill_gap(&mut self, job: &Scheduled, now: i64) -> bool {
        let Some(gap) = self.gaps.get(&job.name).cloned() else { return false };
        let before = Timestamp::from_millisecond(gap.start() - 1).unwrap_or_default();
        let times = job.rule.iter().flat_map(|rule| rule.after(before)).map(Timestamp::as_millisecond);
        let times = times.chain(job.rule.is_none().then_some(*gap.end())).take_while(|due_ms| gap.contains(due_ms));
        let entry = |due_ms| Entry {
            job: job.name.clone(),
            run: FiredRun { version: job.wanted.version.clone(), due_ms, ..FiredRun::default() },
            ..Entry::default()
        };
        let missing: Vec<_> = times.filter(|due_ms| !self.has(&entry(*due_ms).key())).collect();
        for (last, earlier) in missing.chunks(TIMES_PER_ENTRY).filter_map(<[_]>::split_last) {
            let mut entry = Entry { also_skipped: earlier.into(), ..entry(*last) };
            entry.close(
                Phase::Lost,
                "its machine's disk was full, and its agent stopped before it could tell of it",
                now,
            );
            self.load(entry).borrow_mut().save();
        }
        self.gaps.remove(&job.name);
        self.is_marked(&job.name, None);
        true
    }

    pub fn last_due(&self, job: &str) -> i64 {
        self.marks.get(job).map_or(0, |mark| mark.due_ms)
    }

    pub fn has_had_this_boot(&self, job: &str) -> bool {
        self.marks.get(job).is_none_or(|mark| mark.boot == boot_id())
    }

    pub fn latest_due(&self) -> i64 {
        self.marks.all().map(|(_, mark)| mark.due_ms).max().unwrap_or_default()
    }

    /// Deals with a due time, for good.
    pub fn claim(&mut self, entry: Entry) -> Shared {
        let (job, due_ms) = (entry.job.clone(), entry.run.due_ms);
        let record = self.load(entry);
        let is_saved = record.borrow_mut().save();
        self.mark(&job, due_ms);
        self.shelve(&record, is_saved);
        record
    }

    /// For an entry that has just been given another attempt. Says whether that may start: after a crash, no file may say
    /// that it is still to come.
    pub fn may_start(&mut self, record: &mut Record) -> bool {
        record.save() || (self.is_marked(&record.entry.job, Some(record.entry.run.due_ms)) && record.delete())
    }

    /// Takes an entry out of memory, if it has ended, is on the disk, and there are many.
    pub fn shelve(&mut self, record: &Shared, is_saved: bool) {
        let Record { entry, log, .. } = &*record.borrow();
        if entry.has_ended() {
            self.log_bytes += log.bytes;
            if is_saved && self.loaded.len() > LOADED {
                self.loaded.remove(&entry.key());
                self.stored.insert(entry.key(), Stored { version: entry.run.version.clone(), sent: log.sent });
            }
        }
    }

    /// The oldest entries, in order.
    pub fn oldest(&mut self) -> Vec<Shared> {
        let ended = self.loaded.iter().filter(|(_, record)| record.borrow().entry.has_ended());
        let first_stored = self.stored.keys().next();
        let ready = ended.take_while(|(key, _)| first_stored.is_none_or(|first| *key < first)).count();
        for _ in ready..LOADED {
            let Some((key, stored)) = self.stored.pop_first() else { break };
            if let Some(entry) = read_entry(&self.dir.join("runs").join(key)) {
                self.load(entry).borrow_mut().log.sent = stored.sent;
            }
        }
        let first_stored = self.stored.keys().next();
        let oldest = self.loaded.iter().take_while(|(key, _)| first_stored.is_none_or(|first| *key < first));
        oldest.map(|(_, record)| record.clone()).collect()
    }

    /// For an entry that control has whole, or will never take. Its file stays until its job's mark covers it.
    pub fn forget(&mut self, record: &Record) {
        record.log.delete();
        self.log_bytes = self.log_bytes.saturating_sub(record.log.bytes);
        self.loaded.remove(&record.entry.key());
        self.stored.remove(&record.entry.key());
        if self.is_marked(&record.entry.job, None) {
            let _ = fs::remove_file(&record.path);
        }
    }

    /// A job's runs that have not ended, oldest first.
    pub fn open_runs(&self, job: &str) -> Vec<Shared> {
        let is_open = |record: &&Shared| {
            let entry = &record.borrow().entry;
            entry.job == job && !entry.has_ended()
        };
        self.loaded.values().filter(is_open).cloned().collect()
    }

    /// `stops` are by the run's name.
    pub fn stop(&self, machine_uid: &str, stops: &BTreeMap<String, String>) {
        for record in self.loaded.values().filter(|_| !stops.is_empty()).map(|record| record.borrow()) {
            if let Some(why) = stops.get(&record.entry.name(machine_uid)) {
                record.stop.send_replace(Some(why.clone()));
            }
        }
    }

    /// Those that it has entries of.
    pub fn versions(&self) -> BTreeSet<String> {
        let stored: BTreeSet<_> = self.stored.values().map(|stored| &stored.version).collect();
        self.loaded
            .values()
            .map(|record| record.borrow().entry.run.version.clone())
            .chain(stored.into_iter().cloned())
            .collect()
    }

    /// For a clock that had been far ahead. Skips of times that have not come are dropped, the runs get their true times,
    /// and those due times can still fire. A run that has not ended keeps its name.
    pub fn pull_back(&mut self, by_ms: i64, now: i64) {
        for key in self.stored.split_off(&format!("{now:015}")).into_keys() {
            read_entry(&self.dir.join("runs").join(key)).map(|entry| self.load(entry));
        }
        let ahead: Vec<_> =
            self.loaded.values().filter(|record| record.borrow().entry.run.due_ms > now).cloned().collect();
        for record in ahead {
            let record = &mut *record.borrow_mut();
            let (key, run) = (record.entry.key(), &mut record.entry.run);
            record.entry.start_ms -= by_ms;
            for attempt in &mut run.attempts {
                (attempt.started_ms, attempt.finished_ms) = (attempt.started_ms - by_ms, attempt.finished_ms - by_ms);
            }
            if run.phase.is_empty() {
                continue;
            }
            (run.due_ms, run.finished_ms) = (run.due_ms - by_ms, run.finished_ms - by_ms);
            self.loaded.remove(&key);
            if !run.attempts.is_empty() {
                let log = |key: &str| self.dir.join("runs").join(format!("{key}.log"));
                let _ = fs::rename(log(&key), log(&record.entry.key()));
                self.load(record.entry.clone()).borrow_mut().save();
            }
            record.delete();
        }
        let ahead: Vec<_> =
            self.marks.all().filter(|(_, mark)| mark.due_ms > now).map(|(job, _)| job.clone()).collect();
        ahead.iter().for_each(|job| _ = self.mark(job, now));
    }
}

#[cfg(test)]
mod tests {
    use outrigger_proto::v1::FiredAttempt;

    use super::*;

    fn entry(due_ms: i64, phase: Phase) -> Entry {
        let mut entry = Entry { job: "j".into(), run: FiredRun { due_ms, ..FiredRun::default() }, ..Entry::default() };
        entry.run.attempts.extend((phase == Phase::Succeeded).then(FiredAttempt::default));
        phase.is_final().then(|| entry.close(phase, "", due_ms));
        entry
    }

    fn dues(journal: &mut Journal) -> Vec<i64> {
        journal.oldest().iter().map(|record| record.borrow().entry.run.due_ms).collect()
    }

    #[test]
    fn a_long_backlog_comes_back_in_order_and_its_due_times_stay_dealt_with() {
        let dir = tempfile::tempdir().unwrap();
        let (mut journal, count) = (Journal::open(dir.path()), LOADED as i64 + 20);
        (1..=count).for_each(|due| _ = journal.claim(entry(due, Phase::Skipped)));
        assert!(journal.loaded.len() <= LOADED);
        let mut told = Vec::new();
        while let oldest @ [_, ..] = &journal.oldest()[..] {
            told.extend(oldest.iter().map(|record| record.borrow().entry.run.due_ms));
            oldest.iter().for_each(|record| journal.forget(&record.borrow()));
            journal = Journal::open(dir.path());
        }
        assert_eq!((told, journal.last_due("j")), (Vec::from_iter(1..=count), count));
    }

    #[test]
    fn an_attempt_starts_only_if_some_file_says_that_its_due_time_is_dealt_with() {
        for (broken, may_start) in [(&["runs"][..], true), (&["marks"], true), (&["runs", "marks"], false)] {
            let dir = tempfile::tempdir().unwrap();
            let mut journal = Journal::open(dir.path());
            // Nothing can be written in the place of a directory.
            for (part, name) in [("runs", entry(5, Phase::Running).key() + ".log"), ("marks", "j".into())] {
                broken.contains(&part).then(|| fs::create_dir(dir.path().join(part).join(name)).unwrap());
            }
            let record = journal.claim(entry(5, Phase::Running));
            record
                .borrow_mut()
                .log
                .append(1, vec![outrigger_proto::v1::Output { data: "x".into(), ..Default::default() }]);
            record.borrow_mut().entry.run.attempts.push(FiredAttempt::default());
            assert_eq!(journal.may_start(&mut record.borrow_mut()), may_start, "{broken:?}");
            let after = Journal::open(dir.path());
            let is_to_come = |record: &Shared| record.borrow().entry.run.attempts.is_empty();
            assert!(!may_start || (after.last_due("j") == 5 && !after.loaded.values().any(is_to_come)), "{broken:?}");
        }
    }

    #[test]
    fn a_clock_that_was_far_ahead_does_not_use_up_the_times_to_come() {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(dir.path());
        for (due, phase) in [(10, Phase::Skipped), (500, Phase::Skipped), (1050, Phase::Succeeded)] {
            journal.claim(entry(due, phase));
        }
        journal.pull_back(1000, 100);
        assert_eq!(dues(&mut journal), [10, 50]);
        let mut journal = Journal::open(dir.path());
        assert_eq!((dues(&mut journal), journal.last_due("j")), (vec![10, 50], 100));
    }
}
