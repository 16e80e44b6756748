//! The columns that kubectl shows, for a page of a mirrored kind.

use outrigger_model::{
    Kind, MirroredKind, Resource,
    kinds::{ClusterStatus, PrinterColumn},
    kubernetes,
};
use outrigger_proto::Reason;
use outrigger_tables::Table;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{call::Call, problem::Result};

/// How many of a page's clusters are asked for the columns of a custom kind.
const CLUSTERS_ASKED: usize = 4;

/// What kubectl shows of a page's items, less their names.
#[derive(Serialize, JsonSchema)]
pub struct KubectlTable {
    /// Those of a custom kind come from a Cluster of the page, if the caller may get that. So pages can differ in them.
    columns: Vec<KubectlColumn>,
    /// One for each item, with a cell for each column.
    rows: Vec<Vec<Value>>,
}

#[derive(Serialize, JsonSchema)]
struct KubectlColumn {
    name: String,
    /// integer, number, string, boolean or date.
    r#type: String,
    /// Above 0, kubectl shows it only with `-o wide`.
    priority: i32,
}

pub async fn of(call: &Call, kind: MirroredKind, items: &[Resource]) -> Result<KubectlTable> {
    let custom = custom_columns(call, kind, items).await?;
    let objects: Vec<Value> = items.iter().map(kubernetes::whole_of).collect();
    // A custom column is a JSONPath of the cluster's choosing, which may be slow.
    let fill = move || {
        let table = Table::of(kind, &custom);
        let now = jiff::Timestamp::now();
        let columns = table.columns().iter().map(|column| KubectlColumn {
            name: column.name.clone(),
            r#type: column.r#type.clone(),
            priority: column.priority,
        });
        KubectlTable { columns: columns.collect(), rows: objects.iter().map(|it| table.cells(it, now)).collect() }
    };
    Ok(tokio::task::spawn_blocking(fill).await.map_err(|_| Reason::Internal.status("the table cannot be made"))?)
}

async fn custom_columns(call: &Call, kind: MirroredKind, items: &[Resource]) -> Result<Vec<PrinterColumn>> {
    let mut clusters: Vec<String> = items.iter().map(|item| item.metadata.cluster.clone()).collect();
    clusters.dedup();
    clusters.truncate(CLUSTERS_ASKED);
    for name in clusters {
        let of_cluster = Call {
            kind: Kind::Cluster.to_string(),
            cluster: String::new(),
            namespace: String::new(),
            name,
            ..call.clone()
        };
        let status: ClusterStatus = match of_cluster.get().await {
            Ok(cluster) => cluster.status_as()?,
            Err(problem) if [Reason::Forbidden, Reason::NotFound].iter().any(|it| problem.code == it.as_str()) => {
                continue;
            }
            Err(problem) => return Err(problem),
        };
        let mut served = status.kinds.into_iter().filter_map(|mirrored| mirrored.served);
        if let Some(served) = served.find(|served| served.name() == Some(kind)) {
            return Ok(served.columns);
        }
    }
    Ok(Vec::new())
}
