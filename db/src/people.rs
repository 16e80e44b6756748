//! People: their sign-ins, and the roles and bindings that give them rights.

use std::{collections::BTreeMap, time::Duration};

use outrigger_proto::v1;

use crate::{Db, Hint, Result, Stored, access::time};

pub const PEOPLE_PER_PAGE: usize = 200;
/// Anyone can begin a sign-in, so only so many may wait: from one address, and in all.
const MAX_WAITING: [i64; 2] = [32, 10_000];

/// A sign-in that a terminal has begun.
pub struct DeviceCode {
    /// The one that it asked for, if any.
    pub project: String,
    pub address: String,
}

/// A project that has had roles or bindings.
pub struct Governed {
    pub project: String,
    /// Their version.
    pub policy: i64,
    pub is_held: bool,
}

impl Db {
    /// How many have it that are neither revoked nor expired.
    pub async fn tokens_with_role(&self, project: &str, role: &str) -> Result<i64> {
        let sql = "SELECT count(*) FROM tokens
                   WHERE (project, role) = ($1, $2) AND revoked_at IS NULL AND coalesce(expires_at > now(), true)";
        Ok(self.query_one(sql, &[&project, &role]).await?.get(0))
    }

    /// A project's Roles and RoleBindings, as of one moment.
    pub async fn policy(&self, project: &str) -> Result<Vec<Stored>> {
        let sql = "SELECT resource_of(r) FROM resources r WHERE project = $1 AND kind IN ('Role', 'RoleBinding')";
        Ok(self.query(sql, &[&project]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub async fn governed(&self) -> Result<Vec<Governed>> {
        let sql = "SELECT name, policy, bindings_held FROM projects WHERE policy > 0 AND NOT deleted ORDER BY name";
        let rows = self.query(sql, &[]).await?;
        Ok(rows.iter().map(|row| Governed { project: row.get(0), policy: row.get(1), is_held: row.get(2) }).collect())
    }

    pub async fn policies(&self) -> Result<BTreeMap<String, i64>> {
        Ok(self.governed().await?.into_iter().map(|it| (it.project, it.policy)).collect())
    }

    /// A page, without their roles.
    pub async fn people(&self, project: &str, after: &str) -> Result<Vec<v1::Person>> {
        let sql = "
            SELECT email, max(greatest(used_at, CASE WHEN sign_in IS NOT NULL THEN created_at END)) AS seen_at,
                   count(sign_in) FILTER (WHERE works) AS sign_ins, count(*) FILTER (WHERE works AND sign_in IS NULL) AS tokens,
                   coalesce((SELECT groups FROM tokens l WHERE (l.email, l.project) = (t.email, $1) AND l.email <> '' AND parent IS NULL
                             AND sign_in IS NOT NULL ORDER BY created_at DESC LIMIT 1), '{}') AS groups
            FROM (SELECT *, revoked_at IS NULL AND (expires_at > now()) IS NOT FALSE AS works FROM tokens
                  WHERE project = $1 AND email <> '' AND email > $2 AND parent IS NULL) t
            WHERE works OR sign_in IS NOT NULL GROUP BY email ORDER BY email LIMIT $3";
        let rows = self.query(sql, &[&project, &after, &(PEOPLE_PER_PAGE as i64)]).await?;
        let people = rows.iter().map(|row| v1::Person {
            email: row.get("email"),
            groups: row.get("groups"),
            roles: Vec::new(),
            sign_ins: row.get::<_, i64>("sign_ins") as u32,
            tokens: row.get::<_, i64>("tokens") as u32,
            last_seen_at: time(row, "seen_at"),
        });
        Ok(people.collect())
    }

    /// Ends a person's sign-ins, and perhaps their tokens, in one project or in all. Gives nothing if they never had either.
    pub async fn sign_out(
        &self,
        project: Option<&str>,
        email: &str,
        with_tokens: bool,
        actor: &str,
    ) -> Result<Option<v1::SignOutResponse>> {
        let sql = "
            WITH own AS (
                SELECT id, sign_in, revoked_at IS NULL AND (expires_at > now()) IS NOT FALSE AS works FROM tokens
                WHERE email = $2 AND email <> '' AND parent IS NULL AND project = coalesce($1, project)
            ), ended AS (
                UPDATE tokens SET revoked_at = now(), held = false
                WHERE id IN (SELECT id FROM own WHERE works AND (sign_in IS NOT NULL OR $3)) RETURNING *
            ), audited AS (
                INSERT INTO audit (project, actor, action, targets)
                SELECT project, $4, 'sign-out', ('person/' || $2) || array_agg('token/' || id) FROM ended GROUP BY project
            )
            SELECT count(sign_in) FILTER (WHERE works), count(*) FILTER (WHERE works AND sign_in IS NULL) FROM own HAVING count(*) > 0";
        let row = self.query_opt(sql, &[&project, &email, &with_tokens, &actor]).await?;
        self.hints().send([Hint::Revoked]);
        Ok(row.map(|row| {
            let [sign_ins, own] = [0, 1].map(|column| row.get::<_, i64>(column) as u32);
            let tokens = if with_tokens { own } else { 0 };
            v1::SignOutResponse { sign_ins, tokens, tokens_left: own - tokens }
        }))
    }

    /// Says whether there was room for it.
    pub async fn add_device_code(
        &self,
        user_code: &str,
        digest: &[u8],
        new: &DeviceCode,
        ttl: Duration,
    ) -> Result<bool> {
        let sql = "
            INSERT INTO device_codes SELECT $1, $2, $3, $4, NULL, now() + $5 * interval '1 second'
            FROM device_codes WHERE expires_at > now() HAVING count(*) FILTER (WHERE address = $4) < $6 AND count(*) < $7
            ON CONFLICT DO NOTHING RETURNING 1";
        let ([own, all], seconds) = (MAX_WAITING, ttl.as_secs_f64());
        Ok(self
            .query_opt(sql, &[&user_code, &digest, &new.project, &new.address, &seconds, &own, &all])
            .await?
            .is_some())
    }

    /// One that waits for its person.
    pub async fn device_code(&self, user_code: &str) -> Result<Option<DeviceCode>> {
        let sql =
            "SELECT project, address FROM device_codes WHERE user_code = $1 AND outcome IS NULL AND expires_at > now()";
        Ok(self.query_opt(sql, &[&user_code]).await?.map(|row| DeviceCode { project: row.get(0), address: row.get(1) }))
    }

    /// Says whether it was still waiting.
    pub async fn settle_device_code(&self, user_code: &str, outcome: &str) -> Result<bool> {
        let sql = "UPDATE device_codes SET outcome = $2 WHERE user_code = $1 AND outcome IS NULL AND expires_at > now() RETURNING 1";
        Ok(self.query_opt(sql, &[&user_code, &outcome]).await?.is_some())
    }

    /// Gives nothing if there is no such code, and else its outcome if it has one. That is given once.
    pub async fn take_device_outcome(&self, digest: &[u8]) -> Result<Option<Option<String>>> {
        let sql = "
            WITH taken AS (DELETE FROM device_codes WHERE digest = $1 AND outcome IS NOT NULL RETURNING outcome)
            SELECT (SELECT outcome FROM taken) FROM device_codes WHERE digest = $1 AND expires_at > now()";
        Ok(self.query_opt(sql, &[&digest]).await?.map(|row| row.get(0)))
    }
}
