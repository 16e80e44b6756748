use std::{collections::BTreeMap, fs};

use outrigger_proto::v1;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const KEY: Key = (i64::MAX, i64::MAX);
const FENCE: Option<Fence> = Some(Fence { run: KEY.0, attempt: 1, token: KEY.1 });
const NOW: Duration = Duration::ZERO;

#[derive(Clone, Debug)]
enum Step {
    Write(bool, usize),
    Send,
    /// The ingress records the oldest report, and its receipt arrives or is lost with the session.
    Record(bool),
    /// A new session, with this limit.
    Break(usize),
    Spill,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (any::<bool>(), 1..5000_usize).prop_map(|(stdout, bytes)| Step::Write(stdout, bytes)),
        3 => Just(Step::Send),
        3 => prop::bool::weighted(0.8).prop_map(Step::Record),
        1 => (1024..8192_usize).prop_map(Step::Break),
        1 => Just(Step::Spill),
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

fn started(dir: &Path, log_limit: u64) -> Ledger {
    let mut ledger = Ledger::open(dir.to_owned());
    ledger.offered(Assignment { fence: FENCE, log_limit, ..Assignment::default() }, NOW);
    let start = ledger.report(4096, NOW).unwrap();
    assert_eq!(ledger.receipt(&accept(&start)).len(), 1);
    ledger
}

/// As the database does, it keeps the first chunk that ends at each offset, and nothing after the end.
#[derive(Default)]
struct Database {
    chunks: BTreeMap<u64, Output>,
    end: Option<End>,
}

impl Database {
    fn store(&mut self, report: &Report) {
        for chunk in report.output.iter().filter(|chunk| self.end.is_none() && chunk.fence == FENCE) {
            self.chunks.entry(chunk.offset + chunk.data.len() as u64).or_insert(chunk.clone());
        }
        self.end = self.end.take().or(report.ends.first().cloned());
    }

    fn drain(&mut self, ledger: &mut Ledger, mut wire: VecDeque<Report>) -> Vec<(Stream, u8)> {
        while let Some(report) = wire.pop_front().or_else(|| ledger.report(4096, NOW)) {
            self.store(&report);
            ledger.receipt(&accept(&report));
        }
        assert!(ledger.is_empty());
        let mut read = Vec::new();
        for chunk @ Output { offset, .. } in self.chunks.values() {
            assert!(*offset as usize <= read.len(), "a hole before {offset}");
            read.extend(chunk.data.iter().skip(read.len() - *offset as usize).map(|byte| (chunk.stream(), *byte)));
        }
        read
    }
}

fn text(read: Vec<(Stream, u8)>) -> String {
    read.into_iter().map(|(_, byte)| char::from(byte)).collect()
}

#[test]
fn output_past_the_limit_is_cut_and_marked_once_but_a_result_is_kept() {
    let dir = tempfile::tempdir().unwrap();
    let mut ledger = started(dir.path(), 5);
    for (stream, data) in
        [(Stream::Stdout, "abc"), (Stream::Stdout, "defg"), (Stream::Stderr, "h"), (Stream::Result, "42")]
    {
        ledger.output(KEY, stream, data.as_bytes());
    }
    ledger.ended(KEY, End { fence: FENCE, ..End::default() });
    let expected = "abcde\n[outrigger: the output is cut here, at its limit of 5 bytes; the job goes on]\n42";
    assert_eq!(text(Database::default().drain(&mut ledger, VecDeque::new())), expected);
}

#[test]
fn a_spool_that_was_cut_short_gives_its_whole_records_and_a_lost_end() {
    let dir = tempfile::tempdir().unwrap();
    let mut ledger = started(dir.path(), 0);
    for data in ["kept", "torn"] {
        ledger.output(KEY, Stream::Stdout, data.as_bytes());
        ledger.spill();
    }
    let file = fs::File::options()
        .write(true)
        .open(fs::read_dir(dir.path()).unwrap().next().unwrap().unwrap().path())
        .unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let mut database = Database::default();
    assert_eq!(text(database.drain(&mut Ledger::open(dir.path().to_owned()), VecDeque::new())), "kept");
    assert_eq!(database.end.unwrap().outcome(), Outcome::Lost);
}

#[test]
fn a_zeroed_block_of_a_spool_is_named_and_never_passed_on() {
    for at in [0, 4096, 65_536] {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = started(dir.path(), 0);
        for _ in 0..5 {
            ledger.output(KEY, Stream::Stdout, &[b'x'; 30_000]);
            ledger.spill();
        }
        ledger.ended(KEY, End { fence: FENCE, outcome: Outcome::Succeeded.into(), ..End::default() });
        ledger.spill();
        let path = fs::read_dir(dir.path()).unwrap().next().unwrap().unwrap().path();
        std::os::unix::fs::FileExt::write_all_at(&fs::File::options().write(true).open(path).unwrap(), &[0; 4096], at)
            .unwrap();

        let mut ledger = Ledger::open(dir.path().to_owned());
        let reports: Vec<_> = std::iter::from_fn(|| ledger.report(4096, NOW)).collect();
        let output: Vec<_> =
            reports.iter().flat_map(|report| &report.output).flat_map(|chunk| chunk.data.to_vec()).collect();
        assert!(output == [b'x'; 120_000], "{} bytes", output.len());
        let end = &reports.last().unwrap().ends[0];
        assert!(end.reason.contains("damaged") && end.stdout() == v1::end::Stdout::Cut, "{end:?}");
    }
}

#[test]
fn renewals_and_ends_go_before_any_output_and_a_loud_attempt_keeps_its_slot() {
    let dir = tempfile::tempdir().unwrap();
    let mut ledger = Ledger::open(dir.path().to_owned());
    let fence = |run| Some(Fence { run, attempt: 1, token: run });
    (1..=5).for_each(|run| ledger.offered(Assignment { fence: fence(run), ..Assignment::default() }, NOW));
    let starts = ledger.report(4096, NOW).unwrap();
    ledger.receipt(&accept(&starts));
    (1..=3).for_each(|run| ledger.output((run, run), Stream::Stdout, &[0; 100_000]));
    ledger.renew(NOW, true);
    for run in [1, 5] {
        ledger.ended((run, run), End { fence: fence(run), ..End::default() });
    }
    let first = ledger.report(4096, NOW).unwrap();
    assert_eq!((first.renewals.len(), first.ends.len(), first.ends[0].fence), (5, 1, fence(5)));
    assert_eq!(ledger.busy(), 4);
    ledger.receipt(&accept(&first));
    while let Some(report) = ledger.report(4096, NOW) {
        ledger.receipt(&accept(&report));
    }
    assert_eq!(ledger.busy(), 3);
}

#[test]
fn with_no_disk_to_spool_to_nothing_is_lost() {
    let mut ledger = started(Path::new("/dev/null/spool"), 0);
    ledger.output(KEY, Stream::Stdout, b"kept");
    ledger.ended(KEY, End { fence: FENCE, ..End::default() });
    ledger.spill();
    assert_eq!(text(Database::default().drain(&mut ledger, VecDeque::new())), "kept");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_byte_is_lost_to_a_crash_if_the_job_keeps_what_is_not_safe_yet(steps in prop::collection::vec((step(), prop::bool::weighted(0.15)), 0..60)) {
        let dir = tempfile::tempdir().unwrap();
        let adopt = |kept: &VecDeque<(u64, Stream, Vec<u8>)>| {
            let mut ledger = Ledger::open(dir.path().to_owned());
            let (.., controls) = ledger.adopt(Assignment { fence: FENCE, ..Assignment::default() }, NOW).unwrap();
            kept.iter().for_each(|(offset, stream, data)| ledger.place(KEY, &placed(*offset, *stream, data)));
            (ledger, controls)
        };
        let (mut kept, mut wire, mut written, mut database) = (VecDeque::new(), VecDeque::new(), Vec::new(), Database::default());
        let (mut ledger, mut controls) = adopt(&kept);
        for (step, crashes) in steps {
            match step {
                Step::Write(stdout, bytes) => {
                    let (stream, data) = (if stdout { Stream::Stdout } else { Stream::Stderr }, vec![written.len() as u8; bytes]);
                    ledger.place(KEY, &placed(written.len() as u64, stream, &data));
                    kept.push_back((written.len() as u64, stream, data.clone()));
                    written.extend(data.into_iter().map(|byte| (stream, byte)));
                }
                Step::Send => wire.extend(ledger.report(4096, NOW)),
                Step::Record(_) => _ = wire.pop_front().inspect(|report| database.store(report)).map(|report| ledger.receipt(&accept(&report))),
                Step::Break(_) => (wire.clear(), ledger.rewind()).1,
                Step::Spill => ledger.spill(),
            }
            kept.retain(|(offset, _, data)| offset + data.len() as u64 > *controls.safe_through.borrow());
            if crashes {
                wire.clear();
                (ledger, controls) = adopt(&kept);
            }
        }
        ledger.ended(KEY, End { fence: FENCE, ..End::default() });
        prop_assert!(database.drain(&mut ledger, wire) == written);
    }

    #[test]
    fn all_output_is_stored_before_the_end_whatever_breaks(steps in prop::collection::vec(step(), 0..60), restarts: bool) {
        let dir = tempfile::tempdir().unwrap();
        let (mut ledger, mut limit, mut wire) = (started(dir.path(), 0), 4096, VecDeque::new());
        let (mut written, mut database) = (Vec::new(), Database::default());
        for step in steps {
            match step {
                Step::Write(stdout, bytes) => {
                    let (stream, data) = (if stdout { Stream::Stdout } else { Stream::Stderr }, vec![written.len() as u8; bytes]);
                    ledger.output(KEY, stream, &data);
                    written.extend(data.into_iter().map(|byte| (stream, byte)));
                }
                Step::Send => wire.extend(ledger.report(limit, NOW).inspect(|report| assert!(report.encoded_len() + 4 <= limit))),
                Step::Record(arrives) => match wire.pop_front().inspect(|report| database.store(report)) {
                    Some(report) if arrives => prop_assert!(ledger.receipt(&accept(&report)).is_empty()),
                    _ => (wire.clear(), ledger.rewind()).1,
                },
                Step::Break(new) => (wire.clear(), ledger.rewind(), limit = new).2,
                Step::Spill => ledger.spill(),
            }
        }
        ledger.ended(KEY, End { fence: FENCE, outcome: Outcome::Failed.into(), reason: "é".repeat(1000), ..End::default() });
        if restarts {
            ledger.spill();
            (ledger, wire) = (Ledger::open(dir.path().to_owned()), VecDeque::new());
        }
        prop_assert!(database.drain(&mut ledger, wire) == written);
        prop_assert_eq!(database.end.map(|end| end.outcome()), Some(Outcome::Failed));
        prop_assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}

fn placed(offset: u64, stream: Stream, data: &[u8]) -> Output {
    Output { offset, stream: stream.into(), data: data.to_vec().into(), ..Output::default() }
}
