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

impl Db {
    pub async fn audit(&self, entries: &[NewEntry]) -> Result<()> {
        // Some of this text is a refused caller's, and must not be able to fail the write or fill the table.
        let tame =
            |text: &str| text.chars().map(|c| if c == '\0' { '\u{fffd}' } else { c }).take(1000).collect::<String>();
        let rows = entries.iter().map(|entry| {
            serde_json::json!({
                "project": tame(&entry.project).chars().take(63).collect::<String>(), "actor": tame(&entry.actor), "action": tame(&entry.action),
                "targets": entry.targets, "refused": entry.refused, "detail": tame(&entry.detail),
            })
        });
        let sql = "INSERT INTO audit (project, actor, action, targets, refused, detail)
                   SELECT * FROM jsonb_to_recordset($1) e (project text, actor text, action text, targets text[], refused boolean, detail text)";
        self.execute(sql, &[&rows.collect::<serde_json::Value>()]).await
    }

    /// The newest entries with an id below `before`, as many as fit in a message. A project that was made under the
    /// name of a deleted one does not see that one's.
    pub async fn audit_page(&self, project: &str, before: i64, limit: u32) -> Result<Vec<AuditEntry>> {
        let sql = "
            SELECT * FROM (
                SELECT *, sum(size) OVER (ORDER BY id DESC) - size AS earlier FROM (
                    SELECT *, octet_length(targets::text) + octet_length(detail) + 512 AS size FROM audit
                    WHERE project = $1 AND id < $2 AND at >= (
                        SELECT created_at FROM resources WHERE (project, kind, cluster, namespace, name) = ('default', 'Project', '', '', $1))
                    ORDER BY id DESC LIMIT $3) page
            ) page WHERE earlier = 0 OR earlier + size < $4 ORDER BY id DESC";
        let rows = self.query(sql, &[&project, &before, &i64::from(limit), &(PAGE_BYTES as i64)]).await?;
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
