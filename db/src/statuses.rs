//! Writing the statuses that a kind's loop has worked out.

use outrigger_model::{Kind, kinds::to_json};
use postgres_types::ToSql;
use serde::Serialize;

use crate::{Db, Result, Stored};

#[derive(Debug, ToSql)]
#[postgres(name = "status_update")]
pub struct StatusUpdate {
    cluster: String,
    namespace: String,
    name: String,
    revision: i64,
    status: String,
}

impl Stored {
    /// Gives nothing if it has that status already.
    pub fn status_update(&self, status: &impl Serialize) -> Option<StatusUpdate> {
        let Self { cluster, namespace, name, revision, .. } = self;
        let status = Some(to_json(status)).filter(|status| *status != self.status)?;
        Some(StatusUpdate {
            cluster: cluster.clone(),
            namespace: namespace.clone(),
            name: name.clone(),
            revision: *revision,
            status,
        })
    }
}

impl Db {
    /// Passes over a resource that has changed since it was read, so every replica may run the same loop.
    pub async fn update_statuses(&self, project: &str, kind: Kind, updates: &[StatusUpdate]) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        let row = self.query_one("SELECT update_statuses($1, $2, $3)", &[&project, &kind.as_str(), &updates]).await?;
        if row.get(0) {
            self.hints().changed(project, [kind]);
        }
        Ok(())
    }
}
