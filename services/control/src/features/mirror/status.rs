//! A Cluster's status, from what its operator reports.

use outrigger_model::{
    Invalid,
    kinds::{ClusterSpec, ClusterStatus, KubectlStatus, MirrorStatus, ServedKind},
    kubernetes::{MAX_GROUPS, check_group},
    names,
};
use outrigger_proto::v1::{ReportRequest, kind_report::State};

const MAX_REFUSED: usize = 10;
const MAX_SERVED_BYTES: usize = 4096;

pub fn plain(text: &str) -> String {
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

/// Its names go into the paths that every caller of the fleet asks for, so one cluster must not be able to spoil those.
fn served(json: &str) -> Option<ServedKind> {
    let mut served: ServedKind = serde_json::from_str(json).ok()?;
    served.columns.retain(|_| json.len() <= MAX_SERVED_BYTES);
    let words = [&served.version, &served.plural, &served.kind];
    let is_word = |word: &String| names::check_namespace(&word.to_ascii_lowercase()).is_ok();
    let is_sound = words.into_iter().chain(&served.short_names).chain(&served.categories).all(is_word)
        && served.short_names.len() + served.categories.len() <= 32;
    (is_sound && served.name().is_some()).then_some(served)
}

pub fn kubectl(report: &ReportRequest) -> Result<Option<KubectlStatus>, Invalid> {
    let groups = &report.kubectl_groups;
    if groups.len() > MAX_GROUPS {
        return Err(Invalid::new("kubectlGroups", format!("{} are more than the limit of {MAX_GROUPS}", groups.len())));
    }
    groups.iter().try_for_each(|group| check_group(group)).map_err(Invalid::at("kubectlGroups"))?;
    let mut status = KubectlStatus::default();
    status.groups.clone_from(groups);
    Ok((!groups.is_empty()).then_some(status))
}

/// Also says whether the mirror is current in all that can be read.
pub fn of(spec: &ClusterSpec, old: &ClusterStatus, report: &ReportRequest) -> (ClusterStatus, bool) {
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
        // The copies stay while an operator starts, or cannot reach its cluster, so the fleet goes on serving them.
        let before = old.kinds.iter().find(|old| old.is_of(source));
        kind.served = served(&own.served).or_else(|| before?.served.clone()).filter(|_| state != State::NotServed);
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
