//! Deleting resources.

use outrigger_model::Kind;

use crate::{Db, Error, Hint, Result, Stored, hooks::Hook};

pub enum RunDeletion {
    Deleted(Box<Stored>),
    Missing,
    NotEnded,
    /// Its parent has not counted it yet.
    Awaited,
}

impl Db {
    /// Deletes a resource that was found, unless it has gone since. Gives it as it was last.
    pub async fn delete(
        &self,
        project: &str,
        found: &Stored,
        actor: &str,
        hook: Option<Hook>,
    ) -> Result<Option<Stored>> {
        let Stored { kind, cluster, namespace, name, uid, .. } = found;
        let parsed_kind = kind.parse().map_err(Error::Query)?;
        let (function, argument) = hook.map_or((None, None), |hook| (Some(hook.function), hook.argument));
        let sql = "SELECT delete_resource($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let row =
            self.query_one(sql, &[&project, kind, cluster, namespace, name, uid, &actor, &function, &argument]).await?;
        self.hints().changed(project, [parsed_kind]);
        Ok(row.get(0))
    }

    pub async fn delete_run(&self, project: &str, found: &Stored, actor: &str) -> Result<RunDeletion> {
        let sql = "SELECT * FROM delete_run($1, $2, $3, $4)";
        let row = self.query_one(sql, &[&project, &found.name, &found.uid, &actor]).await?;
        self.hints().changed(project, [Kind::Run]);
        match row.get(0) {
            "deleted" => Ok(RunDeletion::Deleted(Box::new(row.get(1)))),
            "missing" => Ok(RunDeletion::Missing),
            "open" => Ok(RunDeletion::NotEnded),
            "awaited" => Ok(RunDeletion::Awaited),
            other => Err(Error::Query(format!("unknown outcome {other}"))),
        }
    }

    /// Tells every service that a deletion has revoked tokens, or taken rights away.
    pub fn tokens_revoked(&self) {
        self.hints().send([Hint::Revoked]);
    }
}
