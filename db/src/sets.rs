//! The resources that the applies of a set have made.

use outrigger_model::{Kind, Labels};
use postgres_types::Json;

use crate::{Db, Error, Result, Stored, apply::Item};

/// What names a member, and what the rights to it depend on.
pub struct Member {
    pub kind: Kind,
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    /// The cluster that it is confined to.
    pub scope: String,
}

impl Db {
    pub async fn members(&self, project: &str, set: &str) -> Result<Vec<Member>> {
        let sql = "SELECT kind, cluster, namespace, name, labels, scope FROM resources
                   WHERE project = $1 AND set_name = $2 ORDER BY kind, cluster, namespace, name";
        let mut members = Vec::new();
        for row in self.query(sql, &[&project, &set]).await? {
            members.push(Member {
                kind: row.get::<_, &str>(0).parse().map_err(Error::Query)?,
                cluster: row.get(1),
                namespace: row.get(2),
                name: row.get(3),
                labels: row.get::<_, Json<Labels>>(4).0,
                scope: row.get(5),
            });
        }
        Ok(members)
    }

    /// The first of these items that is a member of another set, with that set.
    pub async fn member_of_other(&self, project: &str, set: &str, items: &[&Item]) -> Result<Option<(usize, String)>> {
        let sql = "SELECT position, set_name FROM unnest($3::text[], $4::text[], $5::text[], $6::text[]) WITH ORDINALITY i (k, c, s, n, position),
                   LATERAL (SELECT set_name FROM resources WHERE (project, kind, cluster, namespace, name) = ($1, k, c, s, n) OFFSET 0) r
                   WHERE set_name <> $2 LIMIT 1";
        let keys = items.iter().map(|item| (item.kind.as_str(), &item.cluster, &item.namespace, &item.name));
        let (kinds, clusters, namespaces, names): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = keys.collect();
        let found = self.query_opt(sql, &[&project, &set, &kinds, &clusters, &namespaces, &names]).await?;
        Ok(found.map(|row| (row.get::<_, i64>(0) as usize - 1, row.get(1))))
    }

    pub async fn is_member(&self, project: &str, set: &str, found: &Stored) -> Result<bool> {
        let Stored { kind, cluster, namespace, name, uid, .. } = found;
        let sql = "SELECT FROM resources
                   WHERE (project, kind, cluster, namespace, name, uid, set_name) = ($1, $2, $3, $4, $5, $6, $7)";
        Ok(self.query_opt(sql, &[&project, kind, cluster, namespace, name, uid, &set]).await?.is_some())
    }
}
