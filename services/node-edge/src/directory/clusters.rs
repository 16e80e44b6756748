//! Kubernetes clusters, and which node carries the requests of each.

use outrigger_identity::Peer;
use outrigger_model::kinds::ClusterStatus;
use uuid::Uuid;

use super::{Directory, Place, State};
use crate::node::Owner;

#[derive(Clone, PartialEq, Eq)]
pub struct Cluster {
    /// The uid of its operator's node and the id of its token, if that carries kubectl.
    operator: Option<(Uuid, String)>,
    has_reported: bool,
    is_offline: bool,
}

impl From<ClusterStatus> for Cluster {
    fn from(status: ClusterStatus) -> Self {
        Self {
            operator: status.kubectl.map(|_| (Peer::of_operator(&status.operator_token).uid, status.operator_token)),
            has_reported: !["", "Pending"].contains(&&*status.phase),
            is_offline: status.phase == "Offline",
        }
    }
}

impl State {
    pub(super) fn operator(&self, node: Uuid) -> Option<Owner> {
        self.projects.iter().find_map(|(project, own)| {
            own.clusters.iter().find_map(|(name, cluster)| {
                let (_, token) = cluster.operator.as_ref().filter(|(uid, _)| *uid == node)?;
                Some(Owner { project: project.clone(), name: name.clone(), operator: Some(token.clone()) })
            })
        })
    }
}

impl Directory {
    /// Sets or, with `None`, removes clusters of a project. If `whole`, the project has no others.
    pub fn set_clusters(&self, project: &str, changes: Vec<(String, Option<Cluster>)>, whole: bool) {
        let (mut state, mut differs) = (self.state.lock(), whole);
        let all = &mut state.projects.entry(project.to_owned()).or_default().clusters;
        all.retain(|_, _| !whole);
        for (name, cluster) in changes {
            differs |= all.remove(&name) != cluster;
            all.extend(cluster.map(|cluster| (name, cluster)));
        }
        // Each cluster's status is written several times a minute, and most of that is nothing to the edge.
        if differs {
            self.changed.send_replace(());
        }
    }

    /// The node of a cluster's operator and where it is, or why there is none.
    pub fn cluster_node(&self, project: &str, name: &str) -> Result<(Uuid, Place), String> {
        let cluster = self.state.lock().projects.get(project).and_then(|own| own.clusters.get(name)).cloned();
        let cluster = cluster.filter(|cluster| cluster.has_reported).ok_or_else(|| {
            format!(
                "cluster {name} is not connected: no operator has reported; see `outrigger operator manifests --help`"
            )
        })?;
        let node = cluster.operator.as_ref().and_then(|(uid, _)| Some((*uid, self.place(*uid)?)));
        node.ok_or_else(|| match cluster {
            Cluster { is_offline: true, .. } => format!("cluster {name} is offline: its operator has stopped reporting"),
            Cluster { operator: None, .. } => {
                format!("kubectl is off for cluster {name}; apply `outrigger operator manifests --cluster {name} --kubectl GROUP` there")
            }
            _ => format!("cluster {name} cannot be reached: its operator is not connected to the gateway"),
        })
    }
}
