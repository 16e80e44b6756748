//! The audit log. Changes write their own rows, in their own transaction; these are the others.

use std::time::SystemTime;

use outrigger_proto::v1::AuditEntry;

use crate::{Db, Result, resources::PAGE_BYTES};

#[derive(Clone, Debug, Default)]
pub struct NewEntry {
    pub project: String,
    pub actor: String,
    pub action: String,
    pub targets: Vec<String>,
    pub refused: bool,
    pub detail: String,
}

/// A part that is empty does not narrow.
#[derive(Debug, Default)]
pub struct Search {
    /// Only entries with a lower id.
    pub before: i64,
    /// An email address, a token's id or name, or a whole actor.
    pub actor: String,
    /// The kind and the rest. The rest may leave out a cluster and a namespace.
    pub target: Option<(String, String)>,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

impl Db {
    pub async fn audit(&self, entries: &[NewEntry]) -> Result<()> {
        // Some of this text is a refused caller's, and must not be able to fail the write or fill the table.
        let tame =
            |text: &str| text.chars().map(|c| if c == '\0' { '\u{fffd}' } else { c }).take(1000).collect::<String>();
        let rows = entries.iter().map(|entry| {
            serde_json::json!({
                "project": tame(&entry.project).chars().take(63).collect::<String>(), "actor": tame(&entry.actor), "action": tame(&entry.action),
                "targets": entry.targets.iter().map(|target| tame(target)).collect::<Vec<_>>(),
                "refused": entry.refused, "detail": tame(&entry.detail),
            })
        });
        let sql = "INSERT INTO audit (project, actor, action, targets, refused, detail)
                   SELECT * FROM jsonb_to_recordset($1) e (project text, actor text, action text, targets text[], refused boolean, detail text)";
        self.execute(sql, &[&rows.collect::<serde_json::Value>()]).await
    }

    /// The newest entries that match, as many as fit in a message. A project that was made under the
    /// name of a deleted one does not see that one's.
    pub async fn audit_page(&self, project: &str, search: &Search, limit: u32) -> Result<Vec<AuditEntry>> {
        let sql = "
            SELECT * FROM (
                SELECT *, sum(size) OVER (ORDER BY id DESC) - size AS earlier FROM (
                    SELECT *, octet_length(targets::text) + octet_length(detail) + 512 AS size FROM audit
                    WHERE project = $1 AND id < $2 AND at >= (
                        SELECT created_at FROM resources WHERE (project, kind, cluster, namespace, name) = ('default', 'Project', '', '', $1))
                      AND at >= coalesce($5::timestamptz, '-infinity') AND at < coalesce($6::timestamptz, 'infinity')
                      AND ($7 = '' OR actor IN ($7, lower($7), 'token/' || $7) OR starts_with(actor, lower($7) || ' (')
                           OR starts_with(actor, 'token/' || $7 || ' (') OR right(actor, length($7) + 2) = '(' || $7 || ')'
                           OR right(actor, length($7) + 7) = 'token/' || $7 || ')')
                      AND ($8::text IS NULL OR $8 || '/' || $9::text = ANY(targets) OR ($10 AND EXISTS (
                           SELECT FROM unnest(targets) t WHERE starts_with(t, $8 || '/') AND right(t, length($9) + 1) = '/' || $9)))
                    ORDER BY id DESC LIMIT $3) page
            ) page WHERE earlier = 0 OR earlier + size < $4 ORDER BY id DESC";
        let (Search { before, actor, since, until, .. }, (kind, name)) = (search, search.target.clone().unzip());
        let is_namespaced =
            kind.as_ref().is_some_and(|kind| kind.parse().is_ok_and(outrigger_model::Kind::is_namespaced));
        let (limit, bytes) = (i64::from(limit), PAGE_BYTES as i64);
        let params: crate::pool::Params<'_> =
            &[&project, before, &limit, &bytes, since, until, actor, &kind, &name, &is_namespaced];
        // Not kept prepared, since the best plan depends on which parts are given.
        let rows = self.with(async |connection| Ok(connection.query(sql, params).await?)).await?;
        let entries = rows.iter().map(|row| AuditEntry {
            id: row.get("id"),
            at: Some(row.get::<_, SystemTime>("at").into()),
            actor: row.get("actor"),
            action: row.get("action"),
            targets: row.get("targets"),
            refused: row.get("refused"),
            detail: row.get("detail"),
        });
        Ok(entries.collect())
    }
}
