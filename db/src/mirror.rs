//! Copies of Kubernetes objects, and the operators that keep them.

use std::time::{Duration, SystemTime};

use outrigger_model::{Kind, Labels};
use outrigger_proto::v1::ObjectDigest;
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Result};

/// An object as it is now. With no digest, it is gone.
#[derive(Debug, Default, ToSql)]
#[postgres(name = "mirrored")]
pub struct Mirrored {
    pub namespace: String,
    pub name: String,
    pub digest: Option<Vec<u8>>,
    pub uid: Uuid,
    pub labels: Json<Labels>,
    pub generation: i64,
    pub created_at: Option<SystemTime>,
    /// Its spec, a line break, and all of it that is neither that nor its status.
    pub spec: String,
    pub status: String,
}

impl Db {
    /// Fails as in use unless `fence` is the kind's, or 0.
    pub async fn write_mirrored(
        &self,
        project: &str,
        kind: Kind,
        cluster: &str,
        objects: &[Mirrored],
        fence: i64,
    ) -> Result<()> {
        let followers = self.fresh().followers(project, [kind]);
        let sql = "SELECT n.* FROM write_mirrored($1, $2, $3, $4, $6) done, LATERAL newest_changes($1, done IS NOT NULL AND $5) n";
        let row =
            self.query_one(sql, &[&project, &kind.as_str(), &cluster, &objects, &followers.any(), &fence]).await?;
        followers.pass(&row);
        self.hints().changed(project, [kind]);
        Ok(())
    }

    /// It waits for the writes that are under way with the fence before.
    pub async fn fence_mirror(&self, project: &str, kind: Kind, cluster: &str, fence: i64) -> Result<()> {
        let sql = "UPDATE operators SET fences = fences || jsonb_build_object($3::text, $4::bigint) WHERE (project, cluster) = ($1, $2)";
        self.execute(sql, &[&project, &cluster, &kind.as_str(), &fence]).await
    }

    pub async fn digests(
        &self,
        project: &str,
        kind: Kind,
        cluster: &str,
        after: [&str; 2],
        limit: i64,
    ) -> Result<Vec<ObjectDigest>> {
        let sql = "SELECT namespace, name, digest FROM resources
                   WHERE (project, kind, cluster) = ($1, $2, $3) AND (namespace, name) > ($4, $5) ORDER BY namespace, name LIMIT $6";
        let rows = self.query(sql, &[&project, &kind.as_str(), &cluster, &after[0], &after[1], &limit]).await?;
        Ok(rows
            .iter()
            .map(|row| ObjectDigest {
                namespace: row.get(0),
                name: row.get(1),
                sha256: row.get::<_, Vec<u8>>(2).into(),
            })
            .collect())
    }

    /// Those of which a cluster has objects. It steps from kind to kind in the primary key.
    pub async fn mirrored_kinds(&self, project: &str, cluster: &str) -> Result<Vec<String>> {
        let sql = "
            WITH RECURSIVE kinds (kind) AS (
                SELECT min(kind) FROM resources WHERE project = $1
                UNION ALL SELECT (SELECT min(kind) FROM resources r WHERE project = $1 AND r.kind > k.kind) FROM kinds k WHERE kind IS NOT NULL)
            SELECT kind FROM kinds k
            WHERE kind LIKE '%.%' AND EXISTS (SELECT FROM resources r WHERE (project, r.kind, cluster) = ($1, k.kind, $2) OFFSET 0)";
        Ok(self.query(sql, &[&project, &cluster]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Whether a cluster has anything but mirrored objects.
    pub async fn has_own_resources(&self, project: &str, cluster: &str) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM resources WHERE project = $1 AND location = $2 AND digest IS NULL)";
        Ok(self.query_one(sql, &[&project, &cluster]).await?.get(0))
    }

    pub async fn revoke_operators(&self, project: &str, cluster: &str) -> Result<()> {
        let sql = "UPDATE tokens SET revoked_at = now() WHERE (project, cluster, role) = ($1, $2, 'operator') AND revoked_at IS NULL";
        self.execute(sql, &[&project, &cluster]).await?;
        self.hints().send([crate::Hint::Revoked]);
        Ok(())
    }

    /// How long ago a cluster's status was last stored, unless its operator has been given up.
    pub async fn operator_seen(&self, project: &str, cluster: &str) -> Result<Option<Duration>> {
        let sql =
            "SELECT extract(epoch FROM now() - seen_at)::float8 FROM operators WHERE (project, cluster) = ($1, $2)";
        Ok(self
            .query(sql, &[&project, &cluster])
            .await?
            .first()
            .map(|row| Duration::try_from_secs_f64(row.get(0)).unwrap_or_default()))
    }

    pub async fn report_cluster(&self, project: &str, cluster: &str, status: &str) -> Result<()> {
        self.execute("SELECT report_cluster($1, $2, $3)", &[&project, &cluster, &status]).await?;
        self.hints().changed(project, [Kind::Cluster]);
        Ok(())
    }

    /// Some of the Clusters whose operator has been silent for `timeout`, each with its project.
    pub async fn silent_clusters(&self, timeout: Duration) -> Result<Vec<(String, crate::Stored)>> {
        let sql = "SELECT o.project, resource_of(r) FROM operators o
                   JOIN resources r ON (r.project, r.kind, r.cluster, r.namespace, r.name) = (o.project, 'Cluster', '', '', o.cluster)
                   WHERE seen_at < now() - $1 * interval '1 second' LIMIT 256";
        Ok(self.query(sql, &[&timeout.as_secs_f64()]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Does nothing if the operator has reported meanwhile.
    pub async fn drop_silent_operator(
        &self,
        project: &str,
        cluster: &str,
        timeout: Duration,
        status: &str,
    ) -> Result<()> {
        let sql = "SELECT drop_silent_operator($1, $2, $3 * interval '1 second', $4)";
        self.execute(sql, &[&project, &cluster, &timeout.as_secs_f64(), &status]).await?;
        self.hints().changed(project, [Kind::Cluster]);
        Ok(())
    }
}
