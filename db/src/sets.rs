//! The resources that the applies of a set have made.

use outrigger_model::{Kind, Labels};
use postgres_types::Json;

use crate::{Db, Error, Result, Stored};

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

    pub async fn is_member(&self, project: &str, set: &str, found: &Stored) -> Result<bool> {
        let Stored { kind, cluster, namespace, name, uid, .. } = found;
        let sql = "SELECT FROM resources
                   WHERE (project, kind, cluster, namespace, name, uid, set_name) = ($1, $2, $3, $4, $5, $6, $7)";
        Ok(self.query_opt(sql, &[&project, kind, cluster, namespace, name, uid, &set]).await?.is_some())
    }
}
