//! Keeps each provider's status in line with what the nodes serve.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use outrigger_db::{Hint, providers::ProviderReport};
use outrigger_model::{
    Kind,
    kinds::{ProviderPhase, ProviderSpec, ProviderStatus},
};
use outrigger_runtime::Pace;

use crate::{features::context::Context, store::sweep};

const POLL: Duration = Duration::from_secs(5);
pub const NO_NODE: &str = "no node that is online matches its placement";

pub fn pending(reason: impl ToString) -> ProviderStatus {
    let mut status = ProviderStatus::default();
    status.reason = reason.to_string();
    status
}

fn status(report: &ProviderReport) -> ProviderStatus {
    if let Err(error) = report.provider.parse_spec::<ProviderSpec>() {
        return pending(error);
    }
    if report.nodes > 0 {
        let mut status = ProviderStatus::default();
        status.phase = ProviderPhase::Ready;
        status.nodes = report.nodes;
        return status;
    }
    match &report.trouble {
        _ if report.is_ambiguous => pending("it needs a placement, since several machines have joined"),
        Some((machine, why)) => pending(format!("on machine {machine}: {why}")),
        None => pending(NO_NODE),
    }
}

/// A round that writes a status wakes the loop again, so a status that was decided on an old reading does not stay.
pub fn start(context: &Context) {
    context.every("provider statuses", POLL, &[Hint::Changed(Kind::Machine), Hint::Changed(Kind::Provider)], round);
}

async fn round(Context { db, .. }: Context) -> outrigger_db::Result<Pace> {
    let began = Instant::now();
    let (reports, nodes) = db.provider_reports().await?;
    let rest = sweep::rest(began.elapsed(), reports.len() + nodes);
    let mut updates = BTreeMap::<_, Vec<_>>::new();
    for report in &reports {
        updates.entry(&report.project).or_default().extend(report.provider.status_update(&status(report)));
    }
    for (project, updates) in updates {
        db.update_statuses(project, Kind::Provider, &updates).await?;
    }
    tokio::time::sleep(rest).await;
    Ok(Pace::Idle)
}
