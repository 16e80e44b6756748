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
    errors: i64,
    streams: i64,
    first_token_us: i64,
}

pub const TOTALS_PER_PAGE: usize = 10_000;

impl Db {
    /// A batch that was counted before adds nothing.
    pub async fn record_usage(&self, sender: Uuid, batch: u64, uses: &[Use]) -> Result<()> {
        let count = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        let uses = uses.iter().map(|it| Used {
            project: &it.project,
            token: &it.token,
            provider: &it.provider,
            model: &it.model,
            requests: count(it.requests),
            input_tokens: count(it.input_tokens),
            output_tokens: count(it.output_tokens),
            latency_us: count(it.latency_us),
            errors: count(it.errors),
            streams: count(it.streams),
            first_token_us: count(it.first_token_us),
        });
        // Rows are written in one order, so that two edges cannot deadlock.
        let sql = "
            WITH fresh AS (
                INSERT INTO usage_senders AS s VALUES ($1, $2, now())
                ON CONFLICT (id) DO UPDATE SET batch = $2, seen_at = now() WHERE s.batch < $2 RETURNING 1
            ), spent AS (
                INSERT INTO spending AS s
                SELECT t.id, floor(budget_period(t)), used.sum
                FROM (SELECT token, sum(input_tokens) + sum(output_tokens) AS sum FROM unnest($3::used[]) GROUP BY 1) used
                JOIN tokens t ON t.id = used.token WHERE budget > 0 AND EXISTS (SELECT FROM fresh) ORDER BY 1
                ON CONFLICT (token) DO UPDATE SET period = greatest(s.period, excluded.period),
                    tokens = excluded.tokens + CASE WHEN s.period < excluded.period THEN 0 ELSE s.tokens END
            )
            INSERT INTO usage AS u
            SELECT project, date_trunc('hour', now(), 'UTC'), token, provider, model, sum(requests), sum(input_tokens), sum(output_tokens),
                   sum(latency_us), sum(errors), sum(streams), sum(first_token_us)
            FROM unnest($3::used[]) WHERE EXISTS (SELECT FROM fresh) GROUP BY 1, 3, 4, 5 ORDER BY 1, 3, 4, 5
            ON CONFLICT (project, hour, token, provider, model) DO UPDATE SET requests = u.requests + excluded.requests,
                input_tokens = u.input_tokens + excluded.input_tokens, output_tokens = u.output_tokens + excluded.output_tokens,
                latency_us = u.latency_us + excluded.latency_us, errors = u.errors + excluded.errors,
                streams = u.streams + excluded.streams, first_token_us = u.first_token_us + excluded.first_token_us";
        self.execute(sql, &[&sender, &count(batch), &uses.collect::<Vec<_>>()]).await
    }

    /// What a token has used of its budget in the current period, and how long that period has left.
    pub async fn spending(&self, token: &str) -> Result<Option<(u64, Duration)>> {
        let sql = "SELECT least(coalesce(s.tokens, 0), 9e18)::bigint, ceil((1 - budget_period(t) % 1) * budget_ms)::bigint
                   FROM tokens t LEFT JOIN spending s ON (token, period) = (id, floor(budget_period(t))::bigint) WHERE id = $1 AND budget > 0";
        let row = self.query_opt(sql, &[&token]).await?;
        Ok(row.map(|row| (row.get::<_, i64>(0) as u64, Duration::from_millis(row.get::<_, i64>(1) as u64))))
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
                   least(sum(latency_us), 9223372036854775807)::bigint, sum(errors)::bigint, sum(streams)::bigint,
                   least(sum(first_token_us), 9223372036854775807)::bigint
            FROM usage, LATERAL (SELECT CASE $2 WHEN 'token' THEN token WHEN 'model' THEN model ELSE provider END AS key) k
            WHERE project = $1 AND $4 IN ('', provider) AND hour > now() - interval '1 hour' - least($3::float8, 4e8) * interval '1 second'
              AND (key > $5) IS NOT FALSE
            GROUP BY key ORDER BY key LIMIT $6";
        let total = |row: &tokio_postgres::Row| {
            let [requests, input_tokens, output_tokens, latency_us, errors, streams, first_token_us] =
                [2, 3, 4, 5, 6, 7, 8].map(|column| row.get::<_, i64>(column) as u64);
            UsageTotal {
                key: row.get(0),
                name: row.get(1),
                requests,
                input_tokens,
                output_tokens,
                latency_us,
                errors,
                streams,
                first_token_us,
            }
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
