//! Keeps each provider's status, and each Model's, in line with what the nodes serve.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use outrigger_db::{Db, Hint, Stored, providers::ProviderReport, resources::Filter};
use outrigger_model::{
    Kind,
    kinds::{DaemonSpec, Placement, ProviderPhase, ProviderSpec, ProviderStatus},
};
use outrigger_runtime::Pace;

use crate::{
    features::{context::Context, models},
    store::sweep,
};

const POLL: Duration = Duration::from_secs(5);
pub const NO_NODE: &str = "no node that is online matches its placement";

pub fn pending(reason: impl ToString) -> ProviderStatus {
    let mut status = ProviderStatus::default();
    status.reason = reason.to_string();
    status
}

/// A daemon that is confined to a cluster can be changed by that cluster's tokens, so it serves only a provider that is too.
fn placement_by(provider: &ProviderSpec, name: &str, daemon: Option<Stored>) -> Result<Placement, String> {
    let daemon = daemon.ok_or_else(|| format!("there is no daemon named {name}"))?;
    let mut placement = daemon.parse_spec::<DaemonSpec>().map_err(|error| error.to_string())?.placement;
    match &placement.cluster {
        Some(cluster) if placement.cluster != provider.placement.cluster => {
            return Err(format!(
                "daemon {name} is confined to cluster {cluster}; give the provider that placement.cluster too"
            ));
        }
        _ => placement.cluster.clone_from(&provider.placement.cluster),
    }
    Ok(placement)
}

async fn status(db: &Db, report: &ProviderReport) -> outrigger_db::Result<ProviderStatus> {
    let spec = match report.provider.parse_spec::<ProviderSpec>() {
        Ok(spec) => spec,
        Err(error) => return Ok(pending(error)),
    };
    let mut status = status_by_nodes(report);
    if let Some(name) = &spec.daemon {
        let daemon = db.find(&Filter::all(&report.project, Kind::Daemon), name).await?.pop();
        match placement_by(&spec, name, daemon) {
            Ok(placement) => status.placement = Some(placement),
            Err(why) => status = pending(why),
        }
    } else if spec.placement.is_empty() && !report.is_unplaced {
        // It was stored before a provider needed a placement.
        status.placement.get_or_insert_default().anywhere = true;
    }
    Ok(status)
}

fn status_by_nodes(report: &ProviderReport) -> ProviderStatus {
    if report.nodes > 0 {
        let mut status = ProviderStatus::default();
        status.phase = ProviderPhase::Ready;
        status.nodes = report.nodes;
        status.models.clone_from(&report.models);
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
    context.every(
        "provider statuses",
        POLL,
        &[Kind::Machine, Kind::Provider, Kind::Model, Kind::Daemon].map(Hint::Changed),
        round,
    );
}

async fn round(Context { db, .. }: Context) -> outrigger_db::Result<Pace> {
    let began = Instant::now();
    let (reports, nodes) = db.provider_reports().await?;
    let rest = sweep::rest(began.elapsed(), reports.len() + nodes);
    let mut updates = BTreeMap::<_, Vec<_>>::new();
    for report in &reports {
        updates.entry(&report.project).or_default().extend(report.provider.status_update(&status(&db, report).await?));
    }
    for (project, updates) in updates {
        db.update_statuses(project, Kind::Provider, &updates).await?;
    }
    models::update_statuses(&db, &reports).await?;
    tokio::time::sleep(rest).await;
    Ok(Pace::Idle)
}
