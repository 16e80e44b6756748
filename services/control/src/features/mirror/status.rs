//! A Cluster's status, from what its operator reports.

use outrigger_model::kinds::{ClusterSpec, ClusterStatus, MirrorStatus};
use outrigger_proto::v1::{ReportRequest, kind_report::State};

const MAX_REFUSED: usize = 10;

fn plain(text: &str) -> String {
    text.chars().take(500).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

fn name(state: State) -> &'static str {
    match state {
        State::Unspecified | State::Syncing => "Syncing",
        State::Synced => "Synced",
        State::Forbidden => "Forbidden",
        State::NotServed => "NotServed",
        State::Failed => "Failed",
    }
}

/// Also says whether the mirror is current in all that can be read.
pub fn of(spec: &ClusterSpec, report: &ReportRequest) -> (ClusterStatus, bool) {
    let (mut status, mut states) = (ClusterStatus::default(), Vec::new());
    for source in &spec.mirror {
        let mut reports = report.kinds.iter();
        let own = reports.find(|own| {
            own.source.as_ref().is_some_and(|own| (&own.api_version, &own.kind) == (&source.api_version, &source.kind))
        });
        let own = own.cloned().unwrap_or_default();
        let state = if own.state() == State::Unspecified { State::Syncing } else { own.state() };
        let mut kind = MirrorStatus::default();
        (kind.api_version, kind.kind) = (source.api_version.clone(), source.kind.clone());
        (kind.name, kind.state, kind.reason) = (plain(&own.kind), name(state).into(), plain(&own.reason));
        kind.refused = own.refused.iter().take(MAX_REFUSED).map(|why| plain(why)).collect();
        status.kinds.push(kind);
        states.push(state);
    }
    let mut troubles = status.kinds.iter().filter_map(|kind| {
        let why = Some(&kind.reason).filter(|why| !why.is_empty()).or(kind.refused.first())?;
        Some(format!("{}: {why}", kind.kind))
    });
    status.reason = troubles.next().unwrap_or_default();
    status.phase = match (status.reason.is_empty(), states.iter().all(|state| *state == State::Synced)) {
        (false, _) => "Degraded",
        (true, false) => "Syncing",
        (true, true) => "Ready",
    }
    .into();
    status.operator_version = plain(&report.version);
    let is_readable = states.is_empty() || states.contains(&State::Synced);
    (status, is_readable && !states.iter().any(|state| matches!(state, State::Syncing | State::Failed)))
}
