//! Not public: which kinds a cluster has copies of, and whether those can be taken for current.

use jiff::{SignedDuration, Timestamp};

use crate::{
    MirroredKind,
    kinds::{ClusterSpec, ClusterStatus, MirrorStatus, ServedKind},
};

/// Twice as old as `lastSyncedAt` gets in a quiet cluster. Only control marks one as Offline, and control may be what is away.
pub const LATE_AFTER: SignedDuration = SignedDuration::from_mins(2);
const CLUSTERS_NAMED: usize = 5;

/// One kind of one cluster.
#[derive(PartialEq)]
pub struct Copies {
    pub kind: MirroredKind,
    pub served: Option<ServedKind>,
    /// A sentence that says why they may be old or missing, if they may.
    pub doubt: Option<String>,
}

fn kind_of(own: &MirrorStatus) -> Option<MirroredKind> {
    let group = own.api_version.split_once('/').map_or("", |(group, _)| group);
    // A kind has no name until the operator has found it in its cluster.
    let named = own.served.as_ref().and_then(ServedKind::name).or_else(|| MirroredKind::parse(&own.name));
    named.or_else(|| MirroredKind::new(&own.kind, group))
}

/// Those that the spec names, and those that it has dropped and that the operator has yet to delete.
pub fn of(cluster: &str, spec: &ClusterSpec, status: &ClusterStatus, now: Timestamp) -> Vec<Copies> {
    let as_of = status.last_synced_at.map_or("may be old or missing".into(), |at| format!("are as of {at:.0}"));
    let is_late = status.last_synced_at.is_some_and(|at| now.duration_since(at) >= LATE_AFTER);
    let reported = status.kinds.iter().filter_map(|own| {
        let kind = kind_of(own)?;
        let (plural, is_wanted) = (kind.as_str(), spec.mirror.iter().any(|source| own.is_of(source)));
        let unsure = |why: &str| Some(format!("the {plural} of cluster {cluster} may be old or missing: {why}"));
        let doubt = match &*own.state {
            _ if status.phase == "Offline" => Some(format!("cluster {cluster} is offline, so its {plural} {as_of}")),
            _ if !is_wanted => unsure("they have left its spec.mirror"),
            "NotServed" => None,
            "Synced" if is_late => Some(format!("cluster {cluster} is behind, so its {plural} {as_of}")),
            "Synced" if own.refused.is_empty() => None,
            // Their names may be beyond the reader's rights.
            "Synced" => Some(format!("some {plural} of cluster {cluster} are only stubs; its status says which")),
            _ if own.reason.is_empty() => unsure("they are not in sync yet"),
            _ => unsure(&own.reason),
        };
        Some(Copies { kind, served: own.served.clone(), doubt })
    });
    let awaited = spec.mirror.iter().filter(|source| !status.kinds.iter().any(|own| own.is_of(source)));
    let awaited = awaited.filter_map(|source| {
        let kind = MirroredKind::new(source.plural.as_ref().unwrap_or(&source.kind), source.group())?;
        let doubt = format!("cluster {cluster} has not reported its {} yet", kind.as_str());
        Some(Copies { kind, served: None, doubt: Some(doubt) })
    });
    reported.chain(awaited).collect()
}

/// For a list that may pass for one of all clusters. These have an operator, and do not mirror its kind.
pub fn left_out<'a>(kind: MirroredKind, mut clusters: impl Iterator<Item = &'a str>) -> Option<String> {
    let named = clusters.by_ref().take(CLUSTERS_NAMED).collect::<Vec<_>>().join(", ");
    let more =
        Some(clusters.count()).filter(|more| *more > 0).map(|more| format!(" and {more} more")).unwrap_or_default();
    (!named.is_empty()).then(|| format!("{} are not mirrored from {named}{more}", kind.as_str()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    #[test]
    fn copies_are_doubted_unless_they_are_wanted_and_lately_in_sync() {
        let (pods, nodes) = (json!({"apiVersion": "v1", "kind": "Pod"}), json!({"apiVersion": "v1", "kind": "Node"}));
        for (mirror, phase, state, now, expected) in [
            (json!([pods]), "Ready", "Synced", "12:01:59", vec![""]),
            (json!([pods]), "Ready", "Synced", "12:02:00", vec!["is behind, so its pods.core are as of"]),
            (json!([pods]), "Offline", "Synced", "12:01:00", vec!["is offline"]),
            (json!([pods]), "Syncing", "Syncing", "12:00:00", vec!["not in sync yet"]),
            (
                json!([nodes]),
                "Syncing",
                "Synced",
                "12:00:00",
                vec!["have left its spec.mirror", "not reported its nodes"],
            ),
        ] {
            let kinds = json!([{"apiVersion": "v1", "kind": "Pod", "state": state}]);
            let status = from_value(json!({"phase": phase, "lastSyncedAt": "2026-01-01T12:00:00Z", "kinds": kinds}));
            let (spec, now) = (from_value(json!({"mirror": mirror})), format!("2026-01-01T{now}Z").parse());
            let copies = super::of("a", &spec.unwrap(), &status.unwrap(), now.unwrap());
            assert_eq!(copies.len(), expected.len());
            for (doubt, part) in copies.into_iter().map(|it| it.doubt.unwrap_or_default()).zip(expected) {
                assert!(doubt.contains(part) && doubt.is_empty() == part.is_empty(), "{doubt:?} for {part:?}");
            }
        }
    }
}
