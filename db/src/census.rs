//! Counts over all projects, for metrics.

use crate::{Db, Result};

#[derive(Debug)]
pub struct Census {
    pub queued: i64,
    /// How long the run that has been due the longest has waited.
    pub oldest_seconds: i64,
    pub leased: i64,
    pub online: i64,
    pub offline: i64,
    /// Of the workers that are online.
    pub slots: i64,
}

impl Db {
    pub async fn census(&self) -> Result<Census> {
        let sql = "
            SELECT q.*, (SELECT count(*) FROM leases), m.*
            FROM (SELECT count(*), coalesce(greatest(extract(epoch FROM now() - min(due)), 0), 0)::bigint FROM queue) q,
                 (SELECT count(*) FILTER (WHERE online), count(*) FILTER (WHERE NOT online), coalesce(sum(slots) FILTER (WHERE works), 0)
                  FROM (SELECT worker_replica IS NOT NULL OR node_replica IS NOT NULL, (worker ->> 'slots')::integer, session IS NOT NULL
                        FROM machines WHERE revoked_at IS NULL) live (online, slots, works)) m";
        let row = self.query_one(sql, &[]).await?;
        let [queued, oldest_seconds, leased, online, offline, slots] = std::array::from_fn(|column| row.get(column));
        Ok(Census { queued, oldest_seconds, leased, online, offline, slots })
    }
}
