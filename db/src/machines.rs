//! Control's side of machines: joining, revoking, and what their sessions show.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use outrigger_model::{
    Kind, Labels,
    kinds::{Site, Work, WorkerStatus},
};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Error, Hint, Result, Stored, stored::is_drained};

const MACHINES_PER_CALL: i32 = 256;

pub struct Joiner<'a> {
    pub name: &'a str,
    pub labels: &'a Labels,
    pub version: &'a str,
    pub public_key: &'a [u8],
    pub sealing_key: &'a [u8],
    /// Only a token that replaces the machine of this name may have the name.
    pub is_reserved: bool,
}

pub enum Joined {
    Machine(Uuid),
    TokenSpent,
    NameTaken,
    NameReserved,
}

/// A machine that has joined.
pub struct Member {
    pub is_revoked: bool,
    /// Since a restore.
    pub is_held: bool,
    pub uid: Uuid,
    pub project: String,
    pub name: String,
    pub cluster: String,
    pub public_key: Vec<u8>,
}

/// The machine behind a worker session.
#[derive(Clone, Debug, Default)]
pub struct Worker {
    pub machine: Uuid,
    pub project: String,
    pub site: Site,
    pub status: WorkerStatus,
    pub sealing_key: Vec<u8>,
    /// Of its Machine.
    pub revision: i64,
}

#[derive(Debug, ToSql)]
#[postgres(name = "node_state")]
pub struct NodeState {
    pub machine: Uuid,
    pub generation: i64,
    pub version: String,
    pub online: bool,
    pub providers: Vec<String>,
    pub troubles: Json<BTreeMap<String, String>>,
    /// By provider, those that its origin has listed.
    pub models: Json<BTreeMap<String, Vec<String>>>,
    pub reason: String,
}

#[derive(Debug, ToSql)]
#[postgres(name = "node_event")]
pub struct NodeEvent {
    pub machine: Uuid,
    pub at: SystemTime,
    pub event: serde_json::Value,
}

/// What the runs of a revoked machine say.
pub fn revocation_reason(machine: &str) -> String {
    format!("machine {machine} was revoked")
}

/// What the status of a worker that can do this work contains.
pub(crate) fn ability(work: &Work) -> serde_json::Value {
    match work {
        Work::Handler(name) => serde_json::json!({"handlers": [name]}),
        _ => serde_json::json!({"commands": true}),
    }
}

fn worker(machine: Uuid, row: &tokio_postgres::Row) -> Result<Worker> {
    let name: String = row.get("name");
    let status: Json<_> =
        row.try_get("worker").map_err(|_| Error::Unreadable(format!("the status of machine {name}")))?;
    let drained = is_drained(&name, row.get("spec"))?;
    Ok(Worker {
        machine,
        project: row.get("project"),
        site: Site { name, cluster: row.get("cluster"), labels: row.get::<_, Json<_>>("labels").0, drained },
        status: status.0,
        sealing_key: row.get("sealing_key"),
        revision: row.get("revision"),
    })
}

impl Db {
    /// Spends a use of a join token whose secret has been checked.
    pub async fn join(&self, token: &str, project: &str, joiner: Joiner<'_>) -> Result<Joined> {
        let Joiner { name, labels, version, public_key, sealing_key, is_reserved } = joiner;
        let sql = "SELECT * FROM join_machine($1, $2, $3, $4, $5, $6, $7, 'its machine was replaced')";
        let row = self
            .query_one(sql, &[&token, &name, &Json(labels), &version, &public_key, &sealing_key, &is_reserved])
            .await?;
        if let Some(replaced) = row.get(2) {
            self.machine_revoked(project, replaced);
        }
        self.hints().changed(project, [Kind::Machine, Kind::Cluster]);
        Ok(match row.get(0) {
            "joined" => Joined::Machine(row.get(1)),
            "taken" => Joined::NameTaken,
            "reserved" => Joined::NameReserved,
            _ => Joined::TokenSpent,
        })
    }

    /// The uid and the cluster of the machine that has this name or, if that was deleted, had it last.
    pub async fn last_named(&self, project: &str, name: &str) -> Result<Option<(Uuid, String)>> {
        let sql = "SELECT uid, cluster FROM machines WHERE (project, name) = ($1, $2)
                   ORDER BY revoked_at DESC NULLS FIRST LIMIT 1";
        Ok(self.query_opt(sql, &[&project, &name]).await?.map(|row| (row.get(0), row.get(1))))
    }

    /// Some open runs that have secrets, and are placed on a machine by its name.
    pub async fn runs_with_secrets_for(&self, project: &str, machine: &str) -> Result<Vec<Stored>> {
        let sql = r#"SELECT resource_of(r) FROM runs r
                     WHERE project || '' = $1 AND finished_at IS NULL AND strpos(spec, '"secrets":') > 0
                       AND strpos(spec, '"machine":"' || $2::text || '"') > 0 LIMIT 16"#;
        Ok(self.query(sql, &[&project, &machine]).await?.iter().map(|row| row.get(0)).collect())
    }

    pub async fn member(&self, uid: Uuid) -> Result<Option<Member>> {
        let sql =
            "SELECT project, name, cluster, public_key, revoked_at IS NOT NULL, held FROM machines WHERE uid = $1";
        let row = self.query_opt(sql, &[&uid]).await?;
        Ok(row.map(|row| Member {
            uid,
            project: row.get(0),
            name: row.get(1),
            cluster: row.get(2),
            public_key: row.get(3),
            is_revoked: row.get(4),
            is_held: row.get(5),
        }))
    }

    pub async fn renewed(&self, uid: Uuid) -> Result<()> {
        self.execute("UPDATE machines SET renewed_at = now() WHERE uid = $1", &[&uid]).await
    }

    pub async fn revoke_machine(&self, project: &str, machine: &Stored, actor: &str) -> Result<()> {
        let reason = revocation_reason(&machine.name);
        self.execute("SELECT revoke_machine($1, $2, $3, $4)", &[&project, &machine.uid, &actor, &reason]).await?;
        self.machine_revoked(project, machine.uid);
        Ok(())
    }

    /// Says whether the name was free.
    pub async fn rename_machine(&self, project: &str, machine: Uuid, name: &str, actor: &str) -> Result<bool> {
        let row = self.query_one("SELECT rename_machine($1, $2, $3, $4)", &[&project, &machine, &name, &actor]).await?;
        self.hints().changed(project, [Kind::Machine]);
        self.hints().send([Hint::Orders(machine), Hint::Queue]);
        Ok(row.get(0))
    }

    /// Frees the leases, by their tokens, whose jobs a revoked machine has stopped.
    pub async fn confirm_stopped(&self, machine: Uuid, tokens: &[i64]) -> Result<()> {
        let sql = "UPDATE leases SET outcome = 'Lost' WHERE machine = $1 AND token = ANY($2) AND outcome IS NULL";
        self.execute(sql, &[&machine, &tokens]).await?;
        self.hints().send([Hint::Leases]);
        Ok(())
    }

    /// A few of the machines that could take this work, or with none, a provider. Each comes with whether that is
    /// known: one that has never connected has not said what it can do.
    pub async fn candidates(&self, project: &str, work: Option<&Work>) -> Result<Vec<(String, bool)>> {
        let sql = "
            SELECT name, able FROM (
                SELECT name, CASE WHEN $2::jsonb IS NULL THEN node ? 'since' ELSE worker @> $2 END AS able,
                       NOT (worker ? 'since' OR node ? 'since') AS unknown
                FROM machines WHERE project = $1 AND revoked_at IS NULL) m
            WHERE able OR unknown LIMIT 6";
        let ability = work.map(ability);
        let mut found: Vec<_> =
            self.query(sql, &[&project, &ability]).await?.iter().map(|row| (row.get(0), row.get(1))).collect();
        found.sort();
        Ok(found)
    }

    /// Tells every service that a machine was revoked.
    pub fn machine_revoked(&self, project: &str, machine: Uuid) {
        self.hints().send([Hint::Revoked, Hint::Orders(machine), Hint::Sessions, Hint::Leases, Hint::Cancelled]);
        self.hints().changed(project, [Kind::Machine]);
    }

    /// For each `(session, revision)` whose Machine no longer has that revision: the worker, or nothing if the session has ended.
    pub async fn changed_workers(&self, known: &[(i64, i64)]) -> Result<Vec<(i64, Option<Result<Worker>>)>> {
        let (sessions, revisions): (Vec<i64>, Vec<i64>) = known.iter().copied().unzip();
        let sql = "SELECT s.session, w.* FROM unnest($1::bigint[], $2::bigint[]) s (session, revision)
                   LEFT JOIN LATERAL worker_of(s.session) w ON true WHERE w.revision IS DISTINCT FROM s.revision";
        let rows = self.query(sql, &[&sessions, &revisions]).await?;
        let read = |row: &tokio_postgres::Row| row.get::<_, Option<Uuid>>("uid").map(|machine| worker(machine, row));
        Ok(rows.iter().map(|row| (row.get("session"), read(row))).collect())
    }

    /// The Machines that have changed since a revision of their project, and these others.
    pub async fn machines_changed(&self, project: &str, since: i64, also: &[Uuid]) -> Result<Vec<Stored>> {
        let sql = "SELECT resource_of(r) FROM resources r
                   WHERE project = $1 AND kind = 'Machine' AND (revision > $2 OR uid IN (SELECT unnest($3::uuid[])))";
        Ok(self.query(sql, &[&project, &since, &also]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// Records what an edge says of nodes.
    pub async fn record_nodes(&self, project: &str, replica: Uuid, nodes: &[NodeState]) -> Result<()> {
        let changed = self.query_one("SELECT record_nodes($1, $2, $3)", &[&project, &replica, &nodes]).await?.get(0);
        // Whoever calls this also does so on these hints, so a call that changed nothing must not send them.
        if changed {
            self.hints().changed(project, [Kind::Machine]);
        }
        Ok(())
    }

    pub async fn record_node_events(&self, project: &str, events: &[NodeEvent]) -> Result<()> {
        self.execute("SELECT record_node_events($1, $2)", &[&project, &events]).await?;
        self.hints().changed(project, [Kind::Machine]);
        Ok(())
    }

    pub async fn sealing_key(&self, machine: Uuid) -> Result<Vec<u8>> {
        Ok(self.query_one("SELECT sealing_key FROM machines WHERE uid = $1", &[&machine]).await?.get(0))
    }

    /// Marks as offline some machines whose replica has been silent for `patience`. Says whether it found any.
    pub async fn drop_silent_machines(&self, patience: Duration) -> Result<bool> {
        let sql = "SELECT id FROM replicas WHERE seen_at < now() - $1 * interval '1 second'";
        let silent: Vec<Uuid> =
            self.query(sql, &[&patience.as_secs_f64()]).await?.iter().map(|row| row.get(0)).collect();
        if silent.is_empty() {
            return Ok(false);
        }
        let sql = "SELECT DISTINCT project FROM machines WHERE worker_replica = ANY($1) OR node_replica = ANY($1)";
        let projects = self.query(sql, &[&silent]).await?;
        for project in projects.iter().map(|row| row.get::<_, &str>(0)) {
            let sql = "SELECT drop_silent_machines($1, $2, $3, $4, $5)";
            self.execute(
                sql,
                &[&project, &silent, &MACHINES_PER_CALL, &"its ingress fell silent", &"its edge fell silent"],
            )
            .await?;
            self.hints().changed(project, [Kind::Machine]);
        }
        if projects.is_empty() {
            let sql = "DELETE FROM replicas WHERE id = ANY($1) AND seen_at < now() - $2 * interval '1 second'";
            self.execute(sql, &[&silent, &patience.as_secs_f64()]).await?;
        }
        Ok(!projects.is_empty())
    }

    /// The database's clock, which all replicas share.
    pub async fn now(&self) -> Result<SystemTime> {
        Ok(self.query_one("SELECT now()", &[]).await?.get(0))
    }
}
