//! The ingress's fenced writes: starts, renewals, output and ends.

use outrigger_model::{Kind, kinds::Phase};
use outrigger_proto::v1::{
    self, Receipt, Report, Verdict,
    end::{Outcome, Stdout},
    verdict,
};
use postgres_types::ToSql;

use crate::{Db, Hint, Result, batch::Batch};

const BATCH_ENTRIES: usize = 1000;
const BATCH_BYTES: usize = 2 * 1024 * 1024;

/// Reports of one session, in the order in which it sent them.
#[derive(Debug)]
pub struct Reports {
    pub session: i64,
    pub reports: Vec<Report>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "fence")]
struct Fence {
    session: i64,
    run: i64,
    attempt: i32,
    token: i64,
}

#[derive(Debug, ToSql)]
#[postgres(name = "output")]
struct Output<'a> {
    fence: Fence,
    offset: i64,
    stream: i32,
    data: &'a [u8],
    written_ms: i64,
}

#[derive(Debug, ToSql)]
#[postgres(name = "ending")]
struct Ending {
    fence: Fence,
    outcome: &'static str,
    exit_code: Option<i32>,
    reason: String,
    stdout: Option<&'static str>,
}

pub fn phase(outcome: Outcome) -> Phase {
    match outcome {
        Outcome::Succeeded => Phase::Succeeded,
        Outcome::Failed | Outcome::Unspecified => Phase::Failed,
        Outcome::Cancelled => Phase::Cancelled,
        Outcome::TimedOut => Phase::TimedOut,
        Outcome::Lost => Phase::Lost,
    }
}

fn verdict(text: Option<String>) -> Verdict {
    let kind = match text.as_deref() {
        None => verdict::Kind::Ended,
        Some("") => verdict::Kind::Accepted,
        Some(_) => verdict::Kind::Stop,
    };
    Verdict { kind: kind.into(), reason: text.unwrap_or_default() }
}

impl Batch for Reports {
    type Output = Vec<Receipt>;

    fn take<'a>(waiting: impl Iterator<Item = &'a Self>) -> usize {
        let (mut entries, mut bytes) = (0, 0);
        let fits = |call: &&Self| {
            for Report { starts, renewals, output, ends } in &call.reports {
                entries += starts.len() + renewals.len() + output.len() + ends.len();
                bytes += output.iter().map(|chunk| chunk.data.len()).sum::<usize>();
            }
            entries <= BATCH_ENTRIES && bytes <= BATCH_BYTES
        };
        waiting.take_while(fits).count()
    }

    async fn run(db: &Db, project: &str, calls: &[Self]) -> Result<Vec<Vec<Receipt>>> {
        let (mut starts, mut renewals, mut output, mut ends) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for Self { session, reports } in calls {
            let fence = |v1::Fence { run, attempt, token }| Fence { session: *session, run, attempt, token };
            for report in reports {
                starts.extend(report.starts.iter().copied().map(fence));
                renewals.extend(report.renewals.iter().copied().map(fence));
                output.extend(report.output.iter().filter(|chunk| !chunk.data.is_empty()).map(|chunk| Output {
                    fence: fence(chunk.fence.unwrap_or_default()),
                    offset: chunk.offset as i64,
                    stream: chunk.stream,
                    data: &chunk.data,
                    written_ms: if chunk.written_ms == 0 { outrigger_proto::time::now_ms() } else { chunk.written_ms },
                }));
                ends.extend(report.ends.iter().map(|end| Ending {
                    fence: fence(end.fence.unwrap_or_default()),
                    outcome: phase(end.outcome()).as_str(),
                    exit_code: end.exit_code,
                    reason: end.reason.replace('\0', "\u{fffd}"),
                    stdout: match end.stdout() {
                        Stdout::Unspecified => None,
                        Stdout::Whole => Some("Whole"),
                        Stdout::Masked => Some("Masked"),
                        Stdout::Cut => Some("Cut"),
                    },
                }));
            }
        }
        let row = db
            .query_one(
                "SELECT * FROM record_reports($1, $2, $3, $4, $5)",
                &[&project, &starts, &renewals, &output, &ends],
            )
            .await?;

        let runs = output
            .iter()
            .map(|chunk| &chunk.fence)
            .chain(ends.iter().map(|end| &end.fence))
            .map(|fence| Hint::Run(fence.run));
        let undecided = ends.iter().any(|end| end.outcome != Phase::Succeeded.as_str()).then_some(Hint::Leases);
        let awaited = (row.get::<_, Option<bool>>("awaited") == Some(true)).then_some([Hint::Queue, Hint::Turns]);
        let stepped = (row.get::<_, Option<bool>>("stepped") == Some(true)).then_some(Hint::Steps);
        db.hints().send(runs.chain(undecided).chain(stepped).chain(awaited.into_iter().flatten()));
        if !starts.is_empty() || !ends.is_empty() {
            db.hints().changed(project, [Kind::Run]);
        }

        let [mut starts, mut renewals, mut ends] =
            [0, 1, 2].map(|column| row.get::<_, Option<Vec<_>>>(column).unwrap_or_default().into_iter().map(verdict));
        let mut receipt = |report: &Report| Receipt {
            starts: starts.by_ref().take(report.starts.len()).collect(),
            renewals: renewals.by_ref().take(report.renewals.len()).collect(),
            ends: ends.by_ref().take(report.ends.len()).collect(),
        };
        Ok(calls.iter().map(|call| call.reports.iter().map(&mut receipt).collect()).collect())
    }
}
