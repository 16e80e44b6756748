//! What a restore does to the database, around `pg_restore`.
//!
//! [`begin`] leaves a mark, and the next `migrate` that finds it sets the data right in the transaction that gives the
//! services their grants. So no service ever sees the data as it was dumped, however the restore is interrupted.

use anyhow::ensure;
use outrigger_identity::token::FirstOwner;
use outrigger_model::{Kind, Role};
use tokio_postgres::{GenericClient, Transaction};
use uuid::Uuid;

use crate::{Db, Error, Hint, Result, Target};

/// For the audit log, with the counts of what was released.
const RELEASED: &str = "%s tokens and %s machines";

const MARKED: &str = "SELECT to_regnamespace('outrigger_restoring') IS NOT NULL";

/// Refuses a database that holds an Outrigger. What an interrupted restore left is no such thing.
pub async fn check_empty(database: &Target) -> anyhow::Result<()> {
    let (client, _connection) = database.connect_to_prepare().await?;
    let sql = format!("SELECT to_regnamespace('outrigger') IS NULL OR ({MARKED}), current_database()::text");
    let row = client.query_one(&sql, &[]).await.map_err(Error::from)?;
    ensure!(
        row.get::<_, bool>(0),
        "database {} holds an Outrigger already; restore into an empty one",
        row.get::<_, &str>(1)
    );
    Ok(())
}

pub async fn begin(owner: &Target) -> anyhow::Result<()> {
    check_empty(owner).await?;
    let (client, _connection) = owner.connect().await?;
    let sql = "CREATE SCHEMA IF NOT EXISTS outrigger_restoring; DROP SCHEMA IF EXISTS outrigger CASCADE";
    Ok(client.batch_execute(sql).await.map_err(Error::from)?)
}

/// Otherwise `migrate` would make an empty system where the user expects their own.
pub(crate) async fn check_whole(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let sql = format!("SELECT to_regnamespace('outrigger') IS NULL AND ({MARKED})");
    let unfinished: bool = transaction.query_one(&sql, &[]).await.map_err(Error::from)?.get(0);
    ensure!(!unfinished, "a restore into this database did not finish; run `outrigger restore` again");
    Ok(())
}

pub(crate) async fn finish(transaction: &Transaction<'_>) -> Result<()> {
    if transaction.query_one(MARKED, &[]).await?.get(0) {
        transaction.batch_execute(include_str!("restore.sql")).await?;
    }
    Ok(())
}

/// Tells one deployment's database from another's, and says how far its audit log has got.
async fn history(client: &impl GenericClient) -> Result<(Uuid, i64)> {
    let sql = "SELECT uid, (SELECT coalesce(max(id), 0) FROM audit WHERE actor <> 'migrate') FROM resources
               WHERE (project, kind, cluster, namespace, name) = ('default', 'Project', '', '', 'default')";
    let row = client.query_one(sql, &[]).await?;
    Ok((row.get(0), row.get(1)))
}

/// Which tokens, join tokens and machines the database that was backed up still accepts.
pub struct Survivors {
    history: (Uuid, i64),
    /// Their ids, each with whether it is held there, and a join token's uses.
    all: Vec<(String, bool, i32)>,
    /// Of each project whose bindings are not held there.
    policies: Vec<String>,
}

/// Stands for a project's roles and bindings as they are.
const POLICY: &str =
    "concat(p.name, ' ', (SELECT string_agg(concat(uid, ':', generation), ' ' ORDER BY uid) FROM resources
                      WHERE project = p.name AND kind IN ('Role', 'RoleBinding')))";

impl Survivors {
    pub async fn read(old: &Target) -> anyhow::Result<Self> {
        let (client, _connection) = old.connect().await?;
        // An older schema has no `held`.
        let sql = "SELECT id, to_jsonb(t) @> '{\"held\": true}', 0 FROM tokens t WHERE revoked_at IS NULL AND parent IS NULL
                   UNION ALL SELECT id, to_jsonb(j) @> '{\"held\": true}', uses_left FROM join_tokens j
                   UNION ALL SELECT uid::text, to_jsonb(m) @> '{\"held\": true}', 0 FROM machines m WHERE revoked_at IS NULL";
        let rows = client.query(sql, &[]).await.map_err(Error::from)?;
        let all = rows.iter().map(|row| (row.get(0), row.get(1), row.get(2))).collect();
        let sql = format!("SELECT {POLICY} FROM projects p WHERE NOT to_jsonb(p) @> '{{\"bindings_held\": true}}'");
        let policies = client.query(&sql, &[]).await.map_err(Error::from)?.iter().map(|row| row.get(0)).collect();
        Ok(Self { history: history(&client).await?, all, policies })
    }

    /// In a restored database, revokes all others, and lets these work.
    pub async fn carry_over(&self, owner: &Target) -> anyhow::Result<()> {
        let (mut client, _connection) = owner.connect().await?;
        let transaction = client.transaction().await.map_err(Error::from)?;
        let (deployment, audited) = history(&transaction).await?;
        ensure!(deployment == self.history.0, "it is the database of another deployment");
        ensure!(audited <= self.history.1, "it is older than the backup");

        let (ids, uses): (Vec<&String>, Vec<&i32>) = self.all.iter().map(|(id, _, uses)| (id, uses)).unzip();
        // These would get back rights that were taken away after the backup.
        let sql = format!(
            "SELECT t.id FROM tokens t JOIN projects p ON p.name = t.project WHERE t.role <> ALL($2) AND {POLICY} <> ALL($1)"
        );
        let rows =
            transaction.query(&sql, &[&self.policies, &&Role::ALL.map(Role::as_str)[..]]).await.map_err(Error::from)?;
        let outdated: std::collections::HashSet<String> = rows.iter().map(|row| row.get(0)).collect();
        let released = self.all.iter().filter(|(id, is_held, _)| !is_held && !outdated.contains(id));
        let released: Vec<_> = released.map(|(id, ..)| id).collect();
        let unchanged = format!("UPDATE projects p SET bindings_held = false WHERE {POLICY} = ANY($1)");
        let steps: [(&str, crate::pool::Params<'_>); 6] = [
            (&unchanged, &[&self.policies]),
            ("UPDATE tokens SET revoked_at = now(), held = false WHERE held AND id <> ALL($1)", &[&ids]),
            ("DELETE FROM join_tokens WHERE id <> ALL($1)", &[&ids]),
            (
                "UPDATE join_tokens j SET uses_left = o.uses FROM unnest($1::text[], $2::integer[]) o (id, uses) WHERE o.id = j.id",
                &[&ids, &uses],
            ),
            (
                "SELECT revoke_machine(project, uid, 'restore', format($2, name)) FROM machines WHERE held AND uid::text <> ALL($1)",
                &[&ids, &crate::machines::revocation_reason("%s")],
            ),
            ("SELECT release_held(name, $1, 'restore', $2) FROM projects WHERE NOT deleted", &[&released, &RELEASED]),
        ];
        for (sql, params) in steps {
            transaction.execute(sql, params).await.map_err(Error::from)?;
        }
        Ok(transaction.commit().await.map_err(Error::from)?)
    }
}

/// How many tokens and machines a restore has held in one project.
pub struct Held {
    pub project: String,
    pub tokens: i64,
    pub machines: i64,
    /// Nobody can sign in to it.
    pub bindings: bool,
}

/// What is held, and whether the token with this id is refused.
pub async fn held(owner: &Target, token: &str) -> anyhow::Result<(Vec<Held>, bool)> {
    let (client, _connection) = owner.connect().await?;
    let sql = "SELECT project, count(*) FILTER (WHERE what = 'token'), count(*) FILTER (WHERE what = 'machine'), bool_or(what = 'bindings')
               FROM (SELECT project, 'token' AS what FROM tokens WHERE held UNION ALL SELECT project, 'machine' FROM machines WHERE held
                     UNION ALL SELECT name, 'bindings' FROM projects WHERE bindings_held) held
               GROUP BY project ORDER BY project";
    let rows = client.query(sql, &[]).await.map_err(Error::from)?;
    let held = rows.iter().map(|row| Held {
        project: row.get(0),
        tokens: row.get(1),
        machines: row.get(2),
        bindings: row.get(3),
    });
    let sql = "SELECT FROM tokens WHERE id = $1 AND NOT held AND revoked_at IS NULL";
    Ok((held.collect(), client.query_opt(sql, &[&token]).await.map_err(Error::from)?.is_none()))
}

/// Stores the token of whoever restored, so that there is an owner to confirm.
pub async fn add_owner(owner: &Target, FirstOwner { id, digest }: &FirstOwner) -> anyhow::Result<()> {
    let (client, _connection) = owner.connect().await?;
    let sql = "
        WITH made AS (INSERT INTO tokens (id, project, name, role, cluster, pepper, digest) VALUES ($1, 'default', 'restore', 'owner', '', $2, $3))
        INSERT INTO audit (project, actor, action, targets, detail) VALUES ('default', 'restore', 'create', ARRAY['token/' || $1], 'role owner')";
    client.execute(sql, &[id, &digest.pepper, &digest.bytes]).await.map_err(Error::from)?;
    Ok(())
}

impl Db {
    /// The projects in which a restore still holds something.
    pub async fn held_projects(&self) -> Result<Vec<String>> {
        let sql = "SELECT name FROM projects
                   WHERE NOT deleted AND (bindings_held OR name IN (SELECT project FROM tokens WHERE held UNION SELECT project FROM machines WHERE held))
                   ORDER BY name";
        Ok(self.query(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Lets what a restore has held in a project work again. Gives how many tokens and machines that was.
    pub async fn confirm_restore(&self, project: &str, actor: &str) -> Result<(i64, i64)> {
        let row =
            self.query_one("SELECT * FROM release_held($1, NULL, $2, $3)", &[&project, &actor, &RELEASED]).await?;
        self.hints().send([Hint::Revoked]);
        self.hints().changed(project, [Kind::Machine]);
        Ok((row.get(0), row.get(1)))
    }
}
