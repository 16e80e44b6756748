//! What callers have used through the gateway.

use std::time::Duration;

use outrigger_proto::{internal::v1::Use, v1::UsageTotal};
use postgres_types::ToSql;
use uuid::Uuid;

use crate::{Db, Result};

#[derive(Debug, ToSql)]
#[postgres(name = "used")]
struct Used<'a> {
    project: &'a str,
    token: &'a str,
    provider: &'a str,
    model: &'a str,
    requests: i64,
    input_tokens: i64,
    output_tokens: i64,
    latency_us: i64,
}

pub const TOTALS_PER_PAGE: usize = 10_000;

impl Db {
    /// A batch that was counted before adds nothing.
    pub async fn record_usage(&self, sender: Uuid, batch: u64, uses: &[Use]) -> Result<()> {
        let count = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        let uses = uses.iter().map(
            |Use { project, token, provider, model, requests, input_tokens, output_tokens, latency_us }| Used {
                project,
                token,
                provider,
                model,
                requests: count(*requests),
                input_tokens: count(*input_tokens),
                output_tokens: count(*output_tokens),
                latency_us: count(*latency_us),
            },
        );
        // Rows are written in one order, so that two edges cannot deadlock.
        let sql = "
            WITH fresh AS (
                INSERT INTO usage_senders AS s VALUES ($1, $2, now())
                ON CONFLICT (id) DO UPDATE SET batch = $2, seen_at = now() WHERE s.batch < $2 RETURNING 1
            )
            INSERT INTO usage AS u
            SELECT project, date_trunc('hour', now(), 'UTC'), token, provider, model, sum(requests), sum(input_tokens), sum(output_tokens), sum(latency_us)
            FROM unnest($3::used[]) WHERE EXISTS (SELECT FROM fresh) GROUP BY 1, 3, 4, 5 ORDER BY 1, 3, 4, 5
            ON CONFLICT (project, hour, token, provider, model) DO UPDATE SET requests = u.requests + excluded.requests,
                input_tokens = u.input_tokens + excluded.input_tokens, output_tokens = u.output_tokens + excluded.output_tokens,
                latency_us = u.latency_us + excluded.latency_us";
        self.execute(sql, &[&sender, &count(batch), &uses.collect::<Vec<_>>()]).await
    }

    /// `by` is token, model or provider. An empty `provider` does not narrow. A page has the keys after `after`, in order.
    pub async fn usage(
        &self,
        project: &str,
        by: &str,
        since: Option<Duration>,
        provider: &str,
        after: Option<&str>,
    ) -> Result<Vec<UsageTotal>> {
        let sql = "
            SELECT key, coalesce((SELECT name FROM tokens WHERE id = key AND project = $1 AND $2 = 'token'), ''), sum(requests)::bigint,
                   least(sum(input_tokens), 9223372036854775807)::bigint, least(sum(output_tokens), 9223372036854775807)::bigint,
                   least(sum(latency_us), 9223372036854775807)::bigint
            FROM usage, LATERAL (SELECT CASE $2 WHEN 'token' THEN token WHEN 'model' THEN model ELSE provider END AS key) k
            WHERE project = $1 AND $4 IN ('', provider) AND hour > now() - interval '1 hour' - least($3::float8, 4e8) * interval '1 second'
              AND (key > $5) IS NOT FALSE
            GROUP BY key ORDER BY key LIMIT $6";
        let total = |row: &tokio_postgres::Row| {
            let [requests, input_tokens, output_tokens, latency_us] =
                [2, 3, 4, 5].map(|column| row.get::<_, i64>(column) as u64);
            UsageTotal { key: row.get(0), name: row.get(1), requests, input_tokens, output_tokens, latency_us }
        };
        Ok(self
            .query(
                sql,
                &[&project, &by, &since.map(|since| since.as_secs_f64()), &provider, &after, &(TOTALS_PER_PAGE as i64)],
            )
            .await?
            .iter()
            .map(total)
            .collect())
    }

    /// Deletes some of what is older than 400 days. Says whether it found any.
    pub async fn prune_usage(&self) -> Result<bool> {
        self.execute("DELETE FROM usage_senders WHERE seen_at < now() - interval '30 days'", &[]).await?;
        let sql = "DELETE FROM usage WHERE ctid = ANY(ARRAY(SELECT ctid FROM usage WHERE hour < now() - interval '400 days' LIMIT 1000)) RETURNING 1";
        Ok(!self.query(sql, &[]).await?.is_empty())
    }
}
