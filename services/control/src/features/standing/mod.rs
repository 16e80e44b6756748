//! Standing orders: the schedules that each machine fires, its daemons, and its agent's upgrade.
//!
//! A round reads a project's fleet, decides each machine's *posting*, and commits those that have changed. A machine's stream
//! turns its posting into signed orders. Its reports feed the next round.

mod daemons;
mod fired;
mod fleet;
mod jobs;
mod orders;
mod plan;
mod posting;
mod reports;
mod upgrades;

use std::time::{Duration, Instant};

pub use fired::{check_output, phase_of, record_fired};
pub use orders::follow_orders;
use outrigger_db::{Db, Hint, Result, Stored, standing::Project};
use outrigger_model::Kind;
use outrigger_proto::Reason;
use outrigger_runtime::Pace;
pub use reports::{append_daemon_log, ordered_program, record_report};
use tonic::Status;
use uuid::Uuid;

use self::plan::Plan;
use crate::{features::context::Context, store::sweep};

const POLL: Duration = Duration::from_secs(5);
const HINTS: [Hint<'_>; 6] = [
    Hint::Standing,
    Hint::Changed(Kind::Daemon),
    Hint::Changed(Kind::Job),
    Hint::Changed(Kind::Machine),
    Hint::Changed(Kind::Secret),
    Hint::Changed(Kind::Upgrade),
];
/// How long a machine that seems online has to end a cancelled run.
const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

pub fn start(context: &Context) {
    context.every("standing orders", POLL, &HINTS, |context| round(context.db));
    context.every("fired runs", Duration::from_secs(1), &[], async |context: Context| {
        context.db.pursue_fired(CANCEL_PATIENCE).await.map(Pace::again_if)
    });
}

async fn round(db: Db) -> Result<Pace> {
    let (began, mut rows, mut was_overtaken) = (Instant::now(), 0, false);
    for project in db.standing_projects(None).await? {
        match advance(&db, &project, &mut rows).await {
            Ok(counted) => was_overtaken |= !counted,
            Err(error) => tracing::warn!(project = project.name, %error, "standing orders could not be worked out"),
        }
    }
    tokio::time::sleep(sweep::rest(began.elapsed(), rows)).await;
    Ok(Pace::again_if(was_overtaken))
}

/// Says whether it counted. `rows` gains how many it read.
async fn advance(db: &Db, project: &Project, rows: &mut usize) -> Result<bool> {
    let plan = Plan::of(db, &project.name, &project.memory).await?;
    *rows += plan.rows;
    if let Some(step) = plan.step(db, project).await?
        && !db.step_standing(project, &step).await?
    {
        return Ok(false);
    }
    for kind in [Kind::Job, Kind::Daemon, Kind::Upgrade] {
        db.update_statuses(&project.name, kind, &plan.status_updates(kind)).await?;
    }
    Ok(true)
}

/// Adds each machine's state to the status of a resource that is read by itself. That is too much for the feed or for a list.
pub async fn add_machines(db: &Db, project: &str, found: &mut [Stored]) -> Result<()> {
    let [one] = found else { return Ok(()) };
    let memory = db.standing_projects(Some(project)).await?.pop().map_or("{}".into(), |project| project.memory);
    if let Some(status) = Plan::of(db, project, &memory).await?.whole_status(one) {
        one.status = status;
    }
    Ok(())
}

/// A machine that is refused here asks to renew, and learns why.
pub async fn standing_of(db: &Db, machine: Uuid) -> Result<outrigger_db::standing::Standing, Status> {
    db.standing(machine).await?.ok_or_else(|| Reason::NotFound.status("this machine is revoked, held or unknown"))
}

fn millis(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// A machine's words, as the database and people can take them.
pub fn tidy(text: &mut String) {
    text.truncate(text.floor_char_boundary(1024));
    *text = text.replace('\0', "");
}
