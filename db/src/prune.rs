//! Deleting old audit entries and receipts. No service may, so this runs as the owner role.

use std::time::SystemTime;

use crate::{Error, Result, Target};

/// So that no write holds many rows for long.
const PAGE: i64 = 10_000;

/// Of each chain, the first receipt that stays: the first that is young enough, or else the last, which the next follows from.
/// Control writes a receipt's own time before any text of a user's.
const CUTS: &str = r#"
    SELECT project, name, cluster, namespace, min(sequence) AS first, coalesce(
        min(sequence) FILTER (WHERE substring(body FROM '"time":"([^"]+)"')::timestamptz >= $1), max(sequence)) AS cut
    FROM receipts GROUP BY 1, 2, 3, 4"#;

/// Gives how many entries it deleted, or would. Each page leaves an entry that tells of it.
pub async fn audit(owner: &Target, before: SystemTime, dry_run: bool) -> Result<i64> {
    let (client, _connection) = owner.connect().await?;
    if dry_run {
        return Ok(client.query_one("SELECT count(*) FROM audit WHERE at < $1", &[&before]).await?.get(0));
    }
    let sql = "
        WITH gone AS (
            DELETE FROM audit WHERE ctid = ANY(ARRAY(SELECT ctid FROM audit WHERE project = $1 AND at < $2 ORDER BY at LIMIT $3)) RETURNING at
        ), told AS (
            INSERT INTO audit (project, actor, action, detail)
            SELECT $1, 'prune', 'prune', format('%s audit entries, up to %s', count(*), rfc3339(max(at))) FROM gone HAVING count(*) > 0
        )
        SELECT count(*) FROM gone";
    let mut total = 0;
    for project in client.query("SELECT DISTINCT project FROM audit WHERE at < $1", &[&before]).await? {
        loop {
            let count: i64 = client.query_one(sql, &[&project.get::<_, &str>(0), &before, &PAGE]).await?.get(0);
            total += count;
            if count < PAGE {
                break;
            }
        }
    }
    Ok(total)
}

/// The same, for receipts.
pub async fn receipts(owner: &Target, before: SystemTime, dry_run: bool) -> Result<i64> {
    let (client, _connection) = owner.connect().await?;
    let sql = "
        WITH gone AS (
            DELETE FROM receipts WHERE (project, name, cluster, namespace) = ($1, $2, $3, $4) AND sequence < $5 RETURNING 1
        ), noted AS (
            INSERT INTO receipt_cuts VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (project, name, cluster, namespace) DO UPDATE SET sequence = greatest(receipt_cuts.sequence, $5)
        )
        INSERT INTO audit (project, actor, action, targets, detail)
        SELECT $1, 'prune', 'prune', ARRAY[concat_ws('/', 'architecture', $3, $4, $2)],
               format('%s receipts, before number %s', count(*), $5) FROM gone HAVING count(*) > 0";
    let mut total = 0;
    for chain in client.query(&format!("SELECT * FROM ({CUTS}) cuts WHERE cut > first"), &[&before]).await? {
        let [project, name, cluster, namespace] = [0, 1, 2, 3].map(|column| chain.get::<_, &str>(column));
        let (first, cut): (i64, i64) = (chain.get(4), chain.get(5));
        if !dry_run {
            client.execute(sql, &[&project, &name, &cluster, &namespace, &cut]).await.map_err(Error::from)?;
        }
        total += cut - first;
    }
    Ok(total)
}

/// The database's own, so that a wrong clock here deletes nothing.
pub async fn now(owner: &Target) -> Result<SystemTime> {
    let (client, _connection) = owner.connect().await?;
    Ok(client.query_one("SELECT now()", &[]).await?.get(0))
}
