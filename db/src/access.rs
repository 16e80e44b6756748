//! Tokens and join tokens.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use outrigger_identity::token::Digest;
use outrigger_model::Labels;
use outrigger_proto::v1;
use postgres_types::Json;
use tokio_postgres::Row;

use crate::{Db, Hint, Result, batch::Batch};

/// How long a revoked token stays in the list of revocations. No service trusts a cached token for longer.
pub const REVOCATION_HORIZON: Duration = Duration::from_secs(24 * 3600);

/// A token that is neither expired nor revoked.
#[derive(Clone, Debug)]
pub struct LiveToken {
    pub token: v1::Token,
    pub parent: Option<String>,
    /// The one thing that a lesser token reaches, if it is held to one.
    pub target: String,
    pub digest: Digest,
    /// On the database's clock.
    pub ttl: Option<Duration>,
    pub holding: Holding,
}

/// What a token's rights come from. For a lesser one, it is that of the token that it was traded for.
#[derive(Clone, Debug)]
pub struct Holding {
    /// Empty if it has what bindings give its person.
    pub role: String,
    pub groups: Vec<String>,
    /// The version of the project's roles and bindings.
    pub policy: i64,
}

/// A person's signing in.
pub struct SignIn<'a> {
    /// No two sign-ins may have the same.
    pub nonce_hash: &'a str,
    pub groups: &'a [String],
    /// For the audit log.
    pub detail: String,
}

pub struct NewToken<'a> {
    pub id: &'a str,
    pub project: &'a str,
    pub name: &'a str,
    pub role: &'a str,
    pub cluster: &'a str,
    pub digest: &'a Digest,
    pub parent: Option<&'a str>,
    pub limits: v1::CallerLimits,
    pub target: &'a str,
    pub ttl: Option<Duration>,
    /// The person whom it acts as, or empty.
    pub email: &'a str,
    pub sign_in: Option<SignIn<'a>>,
}

pub struct NewJoinToken<'a> {
    pub id: &'a str,
    pub project: &'a str,
    pub cluster: &'a str,
    pub digest: &'a Digest,
    pub uses: i32,
    pub ttl: Duration,
    pub labels: &'a Labels,
    pub allowed_labels: &'a [String],
    /// The uid and the name of the machine whose place its one machine takes.
    pub replaces: Option<(uuid::Uuid, &'a str)>,
}

/// Where a page of tokens begins: after the one that was made at this time, with this id.
pub type After = Option<(SystemTime, String)>;

pub(crate) fn time(row: &Row, column: &str) -> Option<outrigger_proto::time::Timestamp> {
    row.get::<_, Option<SystemTime>>(column).map(Into::into)
}

fn token(row: &Row) -> v1::Token {
    v1::Token {
        id: row.get("id"),
        name: row.get("name"),
        project: row.get("project"),
        role: row.get("role"),
        cluster: row.get("cluster"),
        created_at: time(row, "created_at"),
        expires_at: time(row, "expires_at"),
        revoked_at: time(row, "revoked_at"),
        pepper: row.get("pepper"),
        held: row.get("held"),
        user: row.get("email"),
        sign_in: row.get::<_, Option<&str>>("sign_in").is_some(),
        last_used_at: time(row, "used_at"),
        limits: Some(v1::CallerLimits {
            providers: row.get("providers"),
            models: row.get("models"),
            rate: row.get::<_, i64>("rate") as u32,
            rate_period_ms: row.get::<_, i64>("rate_ms") as u64,
            budget: row.get::<_, i64>("budget") as u64,
            budget_period_ms: row.get::<_, i64>("budget_ms") as u64,
        }),
        spent: 0,
    }
}

fn join_token(row: &Row) -> v1::JoinToken {
    v1::JoinToken {
        id: row.get("id"),
        cluster: row.get("cluster"),
        labels: row.get::<_, Json<_>>("labels").0,
        allowed_labels: row.get("allowed_labels"),
        replaces: row.get("replaces_name"),
        held: row.get("held"),
        uses_left: row.get::<_, i32>("uses_left") as u32,
        created_at: time(row, "created_at"),
        expires_at: time(row, "expires_at"),
    }
}

fn digest(row: &Row) -> Digest {
    Digest { pepper: row.get("pepper"), bytes: row.get("digest") }
}

/// Finds a token by its id. Tokens of all projects share one queue.
pub struct TokenLookup(pub String);

impl Batch for TokenLookup {
    type Output = Option<LiveToken>;

    async fn run(db: &Db, _: &str, calls: &[Self]) -> Result<Vec<Option<LiveToken>>> {
        let sql = "
            SELECT t.*, extract(epoch FROM t.expires_at - now())::float8 AS ttl, coalesce(p.role, t.role) AS held_role,
                   coalesce(p.groups, t.groups) AS held_groups, coalesce((SELECT policy FROM projects WHERE name = t.project), 0) AS policy
            FROM tokens t LEFT JOIN LATERAL (SELECT * FROM tokens WHERE id = t.parent OFFSET 0) p ON true
            WHERE t.id = ANY($1) AND t.revoked_at IS NULL AND (t.expires_at > now()) IS NOT FALSE
              AND p.revoked_at IS NULL AND p.id IS NOT DISTINCT FROM t.parent";
        let rows = db.query(sql, &[&calls.iter().map(|call| &call.0).collect::<Vec<_>>()]).await?;
        let live = |row| LiveToken {
            token: token(row),
            parent: row.get("parent"),
            target: row.get("target"),
            digest: digest(row),
            ttl: row.get::<_, Option<_>>("ttl").map(Duration::from_secs_f64),
            holding: Holding { role: row.get("held_role"), groups: row.get("held_groups"), policy: row.get("policy") },
        };
        let found: HashMap<&str, _> = rows.iter().map(|row| (row.get("id"), live(row))).collect();
        Ok(calls.iter().map(|call| found.get(call.0.as_str()).cloned()).collect())
    }
}

impl Db {
    /// Gives nothing if the project does not exist, or the id or the sign-in does.
    pub async fn create_token(&self, new: NewToken<'_>, actor: &str) -> Result<Option<v1::Token>> {
        let NewToken { id, project, name, role, cluster, digest, parent, limits, target, ttl, email, sign_in } = new;
        let (rate, rate_ms) = (i64::from(limits.rate), limits.rate_period_ms as i64);
        let sql = "
            WITH made AS (
                INSERT INTO tokens (id, project, name, role, cluster, pepper, digest, parent, models, rate, rate_ms, target, providers, email, groups,
                                    sign_in, budget, budget_ms, expires_at)
                SELECT $1, name, $3, $4, $5, $6, $7, $8, $11, $12, $13, $14, $15, $16, $17, $18, $20, $21,
                       least(now() + $9 * interval '1 second', (SELECT expires_at FROM tokens WHERE id = $8))
                FROM projects WHERE name = $2 AND NOT deleted FOR SHARE
                ON CONFLICT DO NOTHING RETURNING *
            ), audited AS (
                INSERT INTO audit (project, actor, action, targets, detail)
                SELECT project, $10, CASE WHEN sign_in IS NOT NULL THEN 'sign-in' WHEN parent IS NULL THEN 'create' ELSE 'exchange' END,
                       array_remove(ARRAY['token/' || id, CASE WHEN parent IS NULL THEN 'person/' || nullif(email, '') END,
                                          nullif(regexp_replace(split_part(target, ':', 1), '^link/', 'provider/'), '')], NULL),
                       coalesce($19, concat(CASE WHEN parent IS NULL THEN 'role ' || nullif(role, '') WHEN role = 'viewer' THEN 'a lesser token to read'
                                                 ELSE 'a lesser token to call' END, ' ' || nullif(target, ''))) FROM made
            )
            SELECT * FROM made";
        let ttl = ttl.map(|ttl| ttl.as_secs_f64());
        let row = self
            .query_opt(
                sql,
                &[
                    &id,
                    &project,
                    &name,
                    &role,
                    &cluster,
                    &digest.pepper,
                    &digest.bytes,
                    &parent,
                    &ttl,
                    &actor,
                    &limits.models,
                    &rate,
                    &rate_ms,
                    &target,
                    &limits.providers,
                    &email,
                    &sign_in.as_ref().map_or(&[][..], |it| it.groups),
                    &sign_in.as_ref().map(|it| it.nonce_hash),
                    &sign_in.as_ref().map(|it| &it.detail),
                    &(limits.budget as i64),
                    &(limits.budget_period_ms as i64),
                ],
            )
            .await?;
        Ok(row.as_ref().map(token))
    }

    /// Deletes the token of a one-time link, and says whether this call did.
    pub async fn spend_token(&self, id: &str) -> Result<bool> {
        Ok(self
            .query_opt("DELETE FROM tokens WHERE id = $1 AND parent IS NOT NULL RETURNING 1", &[&id])
            .await?
            .is_some())
    }

    pub async fn note_token_used(&self, id: &str) -> Result<()> {
        self.execute("UPDATE tokens SET used_at = now() WHERE id = $1", &[&id]).await
    }

    pub async fn move_token_to_pepper(&self, id: &str, digest: &Digest) -> Result<()> {
        self.execute("UPDATE tokens SET pepper = $2, digest = $3 WHERE id = $1", &[&id, &digest.pepper, &digest.bytes])
            .await
    }

    /// A page, newest first. Lesser tokens and sign-ins are left out.
    pub async fn tokens(&self, project: &str, after: &After, limit: u32) -> Result<Vec<v1::Token>> {
        let sql = "SELECT *, coalesce((SELECT least(s.tokens, 9e18)::bigint FROM spending s
                                       WHERE (token, period) = (t.id, floor(budget_period(t))::bigint)), 0) AS spent
                   FROM tokens t WHERE project = $1 AND parent IS NULL AND sign_in IS NULL
                   AND (created_at, id) < (coalesce($2::timestamptz, 'infinity'), $3) ORDER BY created_at DESC, id DESC LIMIT $4";
        let (time, id) = after.clone().unzip();
        let listed = |row: &Row| v1::Token { spent: row.get::<_, i64>("spent") as u64, ..token(row) };
        Ok(self.query(sql, &[&project, &time, &id, &i64::from(limit)]).await?.iter().map(listed).collect())
    }

    /// Says whether the project has such a token.
    pub async fn revoke_token(&self, project: &str, id: &str, actor: &str) -> Result<bool> {
        let sql = "
            WITH revoked AS (UPDATE tokens SET revoked_at = coalesce(revoked_at, now()), held = false WHERE (id, project) = ($1, $2) RETURNING *)
            INSERT INTO audit (project, actor, action, targets) SELECT project, $3, 'revoke', ARRAY['token/' || id] FROM revoked RETURNING 1";
        let found = self.query_opt(sql, &[&id, &project, &actor]).await?.is_some();
        self.hints().send([Hint::Revoked]);
        Ok(found)
    }

    /// The ids of tokens that were revoked or have expired lately, and the uids of all revoked machines; and of all that are held.
    pub async fn revocations(&self) -> Result<Vec<String>> {
        let sql = "SELECT id FROM tokens WHERE revoked_at > now() - $1 * interval '1 second'
                   UNION ALL SELECT id FROM tokens WHERE parent IS NULL AND expires_at BETWEEN now() - $1 * interval '1 second' AND now()
                   UNION ALL SELECT id FROM tokens WHERE held
                   UNION ALL SELECT uid::text FROM machines WHERE revoked_at IS NOT NULL
                   UNION ALL SELECT uid::text FROM machines WHERE held ORDER BY 1";
        Ok(self.query(sql, &[&REVOCATION_HORIZON.as_secs_f64()]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Deletes some lesser tokens, join tokens and sign-ins that have expired. Says whether it found any.
    pub async fn prune_tokens(&self) -> Result<bool> {
        // A machine whose join was recorded but not answered may try again for a day.
        self.execute("DELETE FROM join_tokens WHERE expires_at < now() - interval '1 day'", &[]).await?;
        self.execute("DELETE FROM device_codes WHERE expires_at < now()", &[]).await?;
        // A person is listed for this long after the last sign-in.
        self.execute("DELETE FROM tokens WHERE sign_in IS NOT NULL AND parent IS NULL AND expires_at < now() - interval '30 days'", &[]).await?;
        let sql = "DELETE FROM tokens WHERE id = ANY(ARRAY(SELECT id FROM tokens WHERE parent IS NOT NULL AND expires_at < now() LIMIT 1000)) RETURNING 1";
        Ok(!self.query(sql, &[]).await?.is_empty())
    }

    pub async fn create_join_token(&self, new: NewJoinToken<'_>, actor: &str) -> Result<v1::JoinToken> {
        let NewJoinToken { id, project, cluster, digest, uses, ttl, labels, allowed_labels, replaces } = new;
        let sql = "
            WITH made AS (
                INSERT INTO join_tokens (id, project, cluster, pepper, digest, uses_left, expires_at, labels, allowed_labels, replaces, replaces_name)
                VALUES ($1, $2, $3, $4, $5, $6, now() + $7 * interval '1 second', $9, $10, $11, $12) RETURNING *
            ), audited AS (
                INSERT INTO audit (project, actor, action, targets, detail)
                SELECT project, $8, 'create', ARRAY['join-token/' || id], concat('cluster ', cluster,
                    ', labels ' || nullif(labels::text, '{}'), ', may set ' || nullif(array_to_string(allowed_labels, ','), ''),
                    ', replaces machine ' || nullif(replaces_name, '')) FROM made
            )
            SELECT * FROM made";
        Ok(join_token(
            &self
                .query_one(
                    sql,
                    &[
                        &id,
                        &project,
                        &cluster,
                        &digest.pepper,
                        &digest.bytes,
                        &uses,
                        &ttl.as_secs_f64(),
                        &actor,
                        &Json(labels),
                        &allowed_labels,
                        &replaces.map(|(uid, _)| uid),
                        &replaces.map_or("", |(_, name)| name),
                    ],
                )
                .await?,
        ))
    }

    /// A join token, spent or not, with its project and its digest.
    pub async fn find_join_token(&self, id: &str) -> Result<Option<(v1::JoinToken, String, Digest)>> {
        let row = self.query_opt("SELECT * FROM join_tokens WHERE id = $1", &[&id]).await?;
        Ok(row.map(|row| (join_token(&row), row.get("project"), digest(&row))))
    }

    /// A page of those that can still be used, newest first, in one cluster if one is given.
    pub async fn join_tokens(
        &self,
        project: &str,
        cluster: &str,
        after: &After,
        limit: u32,
    ) -> Result<Vec<v1::JoinToken>> {
        let sql = "SELECT * FROM join_tokens WHERE project = $1 AND $2 IN ('', cluster) AND uses_left > 0 AND expires_at > now()
                   AND (created_at, id) < (coalesce($3::timestamptz, 'infinity'), $4) ORDER BY created_at DESC, id DESC LIMIT $5";
        let (time, id) = after.clone().unzip();
        Ok(self
            .query(sql, &[&project, &cluster, &time, &id, &i64::from(limit)])
            .await?
            .iter()
            .map(join_token)
            .collect())
    }

    /// Says whether there was such a join token.
    pub async fn revoke_join_token(&self, project: &str, cluster: &str, id: &str, actor: &str) -> Result<bool> {
        let sql = "
            WITH revoked AS (DELETE FROM join_tokens WHERE (id, project) = ($1, $2) AND $3 IN ('', cluster) RETURNING *)
            INSERT INTO audit (project, actor, action, targets) SELECT project, $4, 'revoke', ARRAY['join-token/' || id] FROM revoked RETURNING 1";
        Ok(self.query_opt(sql, &[&id, &project, &cluster, &actor]).await?.is_some())
    }
}
