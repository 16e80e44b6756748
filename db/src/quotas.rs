//! How much a project has, in the units of its limits.

use outrigger_model::{Kind, Labels};

use crate::{Db, Result};

/// What a stored resource counts as. A mirrored object's status is its cluster's text too.
const WEIGHT: &str = "1 + (octet_length(spec) + octet_length(labels::text) + CASE WHEN digest IS NULL THEN 0 ELSE octet_length(status) END) / 1024";
const BYTES_A_RUN: usize = 4096;
/// Placement looks at each lane again and again, however few runs it has.
pub const LANE_WEIGHT: u64 = 25;
/// A rollout or a workflow has yet to make its runs.
pub const PARENT_WEIGHT: u64 = 100;

/// A resource that is to be stored.
pub struct Weighed<'a> {
    pub cluster: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub weight: u64,
}

/// What [`WEIGHT`] will give for a resource with so many bytes of text.
pub fn resource_weight(bytes: usize, labels: &Labels) -> u64 {
    let as_json: usize = labels.iter().map(|(key, value)| key.len() + value.len() + r#""": "", "#.len()).sum();
    1 + ((bytes + as_json.max("{}".len())) / 1024) as u64
}

pub fn run_weight(spec: &str) -> u64 {
    1 + (spec.len() / BYTES_A_RUN) as u64
}

impl Db {
    async fn weigh(&self, sql: &str, params: crate::pool::Params<'_>) -> Result<u64> {
        Ok(self.query_one(sql, params).await?.get::<_, Option<i64>>(0).unwrap_or_default() as u64)
    }

    pub async fn weight_of_kind(&self, project: &str, kind: Kind) -> Result<u64> {
        let sql = format!("SELECT sum({WEIGHT}) FROM resources WHERE project = $1 AND kind = $2");
        self.weigh(&sql, &[&project, &kind.as_str()]).await
    }

    pub async fn weight_of_mirror(&self, project: &str, cluster: &str) -> Result<u64> {
        let sql =
            format!("SELECT sum({WEIGHT}) FROM resources WHERE project = $1 AND cluster = $2 AND digest IS NOT NULL");
        self.weigh(&sql, &[&project, &cluster]).await
    }

    /// Whether storing these would add to what their kind weighs.
    pub async fn would_grow(&self, project: &str, kind: Kind, resources: &[Weighed<'_>]) -> Result<bool> {
        let sql = format!(
            "SELECT sum(weight) FROM (SELECT DISTINCT * FROM unnest($3::text[], $4::text[], $5::text[])) k (cluster, namespace, name), LATERAL (
                 SELECT {WEIGHT} AS weight FROM resources r
                 WHERE (r.project, r.kind, r.cluster, r.namespace, r.name) = ($1, $2, k.cluster, k.namespace, k.name) OFFSET 0) r"
        );
        let (clusters, namespaces, names): (Vec<_>, Vec<_>, Vec<_>) =
            resources.iter().map(|it| (it.cluster, it.namespace, it.name)).collect();
        let before = self.weigh(&sql, &[&project, &kind.as_str(), &clusters, &namespaces, &names]).await?;
        Ok(resources.iter().map(|it| it.weight).sum::<u64>() > before)
    }

    /// Of the runs that are queued or held, and the rollouts and workflows that have not ended.
    pub async fn weight_of_waiting(&self, project: &str, started_by: Option<&str>) -> Result<u64> {
        let sql = format!(
            "SELECT sum(1 + bytes / {BYTES_A_RUN}) + {LANE_WEIGHT} * count(DISTINCT lane) + {PARENT_WEIGHT} * count(*) FILTER (WHERE lane IS NULL)
             FROM (SELECT run FROM queue UNION ALL SELECT run FROM rollouts UNION ALL SELECT run FROM workflows WHERE project = $1
                   UNION ALL SELECT run FROM owned_runs WHERE held AND project = $1) waiting, LATERAL (
                 SELECT lane, octet_length(spec) AS bytes, project, started_by, finished_at FROM runs WHERE id = waiting.run OFFSET 0) r
             WHERE project = $1 AND finished_at IS NULL AND ($2::text IS NULL OR started_by = $2)"
        );
        self.weigh(&sql, &[&project, &started_by]).await
    }
}
