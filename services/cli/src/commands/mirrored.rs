//! Showing a mirrored kind: kubectl's columns, and whether each cluster's copy is current.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use outrigger_client::{Client, Filter, Identity, Kind, MirroredKind, Resource, kinds::ClusterStatus};
use outrigger_model::{
    copies::{self, Copies},
    kubernetes,
    rights::Verb,
};
use outrigger_tables::Table;

use crate::output::{columns, note};

/// A cluster can fall behind with no event, so a watch asks this often.
const RECHECK: Duration = Duration::from_secs(5);

/// Nothing for a caller who may get no cluster. To try all the same would leave a refusal in the audit log.
pub async fn readable_clusters(client: &Client, identity: &Identity) -> anyhow::Result<Option<Vec<Resource>>> {
    let get = Verb::Get.to_string();
    if !identity.rights.iter().any(|right| right.verb == get && right.on == Kind::Cluster.plural()) {
        return Ok(None);
    }
    Ok(Some(client.list(&Filter::new(Kind::Cluster)).await?.items))
}

/// A cluster that has an operator or awaits one, with its copies of the kind if it has any.
fn copies_in(cluster: &Resource, kind: MirroredKind) -> Option<(String, Option<Copies>)> {
    let (name, spec) = (&cluster.metadata.name, serde_json::from_value(cluster.spec.clone()).ok()?);
    let status = cluster.status_as::<ClusterStatus>().ok().filter(|status| !status.phase.is_empty())?;
    Some((name.clone(), copies::of(name, &spec, &status, Timestamp::now()).into_iter().find(|it| it.kind == kind)))
}

/// What the Clusters say of a kind.
pub struct Mirrors {
    kind: MirroredKind,
    cluster: Option<String>,
    /// Absent if the caller cannot read clusters.
    sources: Option<Vec<(String, Option<Copies>)>>,
}

impl Mirrors {
    /// In all clusters, or in one. It gives nothing for a kind of our own.
    pub async fn find(client: &Client, kind: Kind, cluster: Option<&str>) -> Option<Self> {
        let Kind::Mirrored(kind) = kind else { return None };
        let clusters = async { readable_clusters(client, &client.who_am_i().await.ok()?).await.ok()? };
        let sources = clusters.await.map(|clusters| {
            let wanted = clusters.iter().filter(|it| cluster.is_none_or(|name| it.metadata.name == name));
            wanted.filter_map(|it| copies_in(it, kind)).collect()
        });
        Some(Self { kind, cluster: cluster.map(str::to_owned), sources })
    }

    fn copies(&self) -> impl Iterator<Item = &Copies> {
        self.sources.iter().flatten().filter_map(|(_, copies)| copies.as_ref())
    }

    fn doubts(&self) -> Vec<String> {
        let others = self.sources.iter().flatten().filter(|(_, copies)| copies.is_none());
        let left_out = self.copies().next().and_then(|_| copies::left_out(self.kind, others.map(|(name, _)| &**name)));
        self.copies().filter_map(|copies| copies.doubt.clone()).chain(left_out).collect()
    }

    /// So that old objects do not pass for new ones, nor some clusters for all.
    pub fn warn_of_stale(&self) {
        self.doubts().iter().for_each(|doubt| note(format_args!("warning: {doubt}")));
    }

    /// Warns of each doubt that comes later, so that a cluster that is away does not pass for a quiet one.
    pub async fn keep_warning(&self, client: &Client) -> Infallible {
        let mut told = self.doubts();
        loop {
            tokio::time::sleep(RECHECK).await;
            let found = Self::find(client, Kind::Mirrored(self.kind), self.cluster.as_deref()).await;
            let Some(now) = found.filter(|found| found.sources.is_some()) else { continue };
            let doubts = now.doubts();
            doubts
                .iter()
                .filter(|doubt| !told.contains(doubt))
                .for_each(|doubt| note(format_args!("warning: {doubt}")));
            if doubts.is_empty() && !told.is_empty() {
                note("The warnings above no longer hold.");
                now.note_if_unmirrored();
            }
            told = doubts;
        }
    }

    /// A kind with a slip in its name is only empty, so this says why it is.
    pub fn note_if_unmirrored(&self) {
        if self.sources.is_some() && self.copies().next().is_none() {
            let kind = self.kind.as_str();
            let fact = match &self.cluster {
                Some(cluster) => format!("No cluster named {cluster} mirrors {kind}"),
                None => format!("No cluster mirrors {kind}"),
            };
            note(format_args!("{fact} now; see spec.mirror in `outrigger get clusters -o yaml`."));
        }
    }

    pub fn layout(&self, is_wide: bool) -> Layout {
        let served = self.copies().filter_map(|copies| copies.served.as_ref());
        let custom = served.map(|served| served.columns.as_slice()).find(|columns| !columns.is_empty());
        Layout { table: Table::of(self.kind, custom.unwrap_or_default()), is_wide }
    }
}

/// Where an object is, and then kubectl's columns.
pub struct Layout {
    table: Table,
    is_wide: bool,
}

impl Layout {
    fn shows(&self, column: &outrigger_tables::Column) -> bool {
        self.is_wide || column.priority <= 0
    }

    pub fn headings(&self) -> Vec<String> {
        let shown = self.table.columns().iter().filter(|column| self.shows(column));
        let place = ["CLUSTER", "NAMESPACE", "NAME"].map(str::to_owned);
        place.into_iter().chain(shown.map(|column| column.name.to_uppercase())).collect()
    }

    pub fn row(&self, resource: &Resource) -> Vec<String> {
        let object = kubernetes::whole_of(resource);
        let cells = self.table.columns().iter().zip(self.table.cells(&object, Timestamp::now()));
        let shown = cells.filter(|(column, _)| self.shows(column)).map(|(_, cell)| columns::text(&cell));
        let place = [&resource.metadata.cluster, &resource.metadata.namespace, &resource.metadata.name];
        place.into_iter().cloned().chain(shown).map(|cell| if cell.is_empty() { "-".into() } else { cell }).collect()
    }
}
