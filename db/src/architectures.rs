//! Reading the architectures that are due, recording their steps, and their receipts.

use std::time::{Duration, SystemTime};

use outrigger_model::{Kind, kinds::ArchitectureRef};
use outrigger_proto::v1::Stream;
use postgres_types::ToSql;
use uuid::Uuid;

use crate::{Db, Hint, Result, Stored, alerts::Notice, owned_runs::RunMove, states::NewState};

const PAGE: i64 = 64;
const RECEIPTS_PER_PAGE: i64 = 256;

/// A person's decision on a plan.
#[derive(Clone, Debug)]
pub enum Verdict {
    Approved { by: String },
    Rejected { by: String },
}

pub struct Due {
    pub project: String,
    pub resource: Stored,
    pub version: i64,
    /// By the database's clock.
    pub now: SystemTime,
    pub is_asked: bool,
    pub is_deleting: bool,
    pub pending: Option<String>,
    /// On the pending plan.
    pub verdict: Option<Verdict>,
    pub memory: String,
    /// The one in flight, unless someone has deleted it.
    pub run: Option<Stored>,
    pub run_id: Option<i64>,
    /// What that run has sent to control.
    pub reply: Vec<u8>,
    /// The sequence number and the body of the latest.
    pub receipt: Option<(i64, String)>,
    /// The number of its name's newest state, or zero.
    pub last_state: i64,
    /// That of the state which an earlier architecture of its name left as an orphan, unless one has come after it.
    pub orphan: Option<i64>,
    pub is_restored: bool,
    /// Who has approved destroying its present generation, by deleting it.
    pub deleter: Option<String>,
}

/// What someone asks of an architecture.
#[derive(Clone, Copy)]
pub enum Ask<'a> {
    Reconcile,
    /// With the generation whose destruction that approves, if it does.
    Delete(Option<i64>),
    Approve(&'a str),
    Reject(&'a str),
}

#[derive(Debug, ToSql)]
#[postgres(name = "kept_secret")]
pub struct KeptSecret {
    pub name: String,
    pub key: String,
    pub ciphertext: Vec<u8>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "dependant")]
pub struct Dependant {
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    /// It is to tick. Otherwise it only looks again whether it may.
    pub is_influenced: bool,
}

#[derive(Debug, ToSql)]
#[postgres(name = "new_receipt")]
pub struct NewReceipt {
    pub sequence: i64,
    pub body: String,
    pub signature: Vec<u8>,
    pub key: Vec<u8>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "architecture_step")]
pub struct ArchitectureStep {
    pub uid: Uuid,
    /// It does nothing if the architecture has changed since it was read.
    pub version: i64,
    pub due: SystemTime,
    pub asked: bool,
    pub pending: Option<String>,
    pub uses: Vec<String>,
    pub memory: String,
    pub status: String,
    pub moves: Vec<RunMove>,
    /// For a run that the moves add.
    pub order: Option<String>,
    pub secrets: Vec<KeptSecret>,
    pub receipt: Option<NewReceipt>,
    pub notices: Vec<Notice>,
    pub dependants: Vec<Dependant>,
    pub is_gone: bool,
    pub states: Vec<NewState>,
}

impl Db {
    /// A page of those whose run has ended, and one of those whose time has come.
    pub async fn due_architectures(&self) -> Result<Vec<Due>> {
        self.read_architectures(PAGE, None).await
    }

    /// One, whether it is due or not.
    pub async fn architecture(&self, uid: Uuid) -> Result<Option<Due>> {
        Ok(self.read_architectures(0, Some(uid)).await?.pop())
    }

    async fn read_architectures(&self, due: i64, also: Option<Uuid>) -> Result<Vec<Due>> {
        let sql = "
            SELECT a.project, (SELECT resource_of(r) FROM resources r
                               WHERE (project, kind, cluster, namespace, name) = (a.project, 'Architecture', a.cluster, a.namespace, a.name)),
                   version, now(), asked, deleting, pending, approved, decider, memory, (SELECT resource_of(u) FROM runs u WHERE id = a.run),
                   reply.ends, reply.chunks, last.sequence, last.body, coalesce(state.number, 0), state.origin = 'orphan', restored,
                   deleter, deleted_generation, a.run
            FROM (SELECT *, (SELECT max(run) FROM owned_runs WHERE (owner_kind, owner, project) = ('Architecture', a.uid::text, a.project)) AS run
                  FROM architectures a WHERE uid = ANY($3::uuid || ARRAY(
                (SELECT owner::uuid FROM owned_runs o WHERE owner_kind = 'Architecture' AND NOT held
                   AND (SELECT finished_at IS NOT NULL FROM runs WHERE id = o.run) LIMIT $1)
                UNION ALL (SELECT uid FROM architectures WHERE due <= now() ORDER BY due LIMIT $1))) OFFSET 0) a
            LEFT JOIN LATERAL (
                SELECT number, origin FROM states WHERE (project, name, cluster, namespace) = (a.project, a.name, a.cluster, a.namespace)
                ORDER BY number DESC LIMIT 1) state ON true
            CROSS JOIN LATERAL (
                -- No reply is larger, but a machine could send more.
                SELECT coalesce(array_agg(through ORDER BY attempt, through), '{}') ends, coalesce(array_agg(data ORDER BY attempt, through), '{}') chunks
                FROM (SELECT *, sum(octet_length(data)) OVER (ORDER BY attempt, through) bytes FROM logs WHERE run = a.run AND stream = $2) sealed
                WHERE bytes <= 2097152) reply
            LEFT JOIN LATERAL (
                SELECT sequence, body FROM receipts WHERE (project, name, cluster, namespace) = (a.project, a.name, a.cluster, a.namespace)
                ORDER BY sequence DESC LIMIT 1) last ON true";
        let read = |row: &tokio_postgres::Row| {
            // Chunks that were sent again may overlap.
            let (mut reply, mut end) = (Vec::new(), 0);
            for (through, data) in row.get::<_, Vec<i64>>(11).into_iter().zip(row.get::<_, Vec<&[u8]>>(12)) {
                reply.extend_from_slice(&data[data.len().saturating_sub((through - end).max(0) as usize)..]);
                end = through;
            }
            let resource: Stored = row.get(1);
            Due {
                last_state: row.get(15),
                orphan: (row.get::<_, Option<bool>>(16) == Some(true)).then(|| row.get(15)),
                is_restored: row.get(17),
                deleter: row
                    .get::<_, Option<_>>(18)
                    .filter(|_| row.get::<_, Option<i64>>(19) == Some(resource.generation)),
                project: row.get(0),
                resource,
                version: row.get(2),
                now: row.get(3),
                is_asked: row.get(4),
                is_deleting: row.get(5),
                pending: row.get(6),
                verdict: row.get::<_, Option<bool>>(7).zip(row.get(8)).map(|(is_approved, by)| {
                    if is_approved { Verdict::Approved { by } } else { Verdict::Rejected { by } }
                }),
                run_id: row.get(20),
                memory: row.get(9),
                run: row.get(10),
                reply,
                receipt: row.get::<_, Option<_>>(13).zip(row.get(14)),
            }
        };
        Ok(self.query(sql, &[&due, &(Stream::Sealed as i32), &also]).await?.iter().map(read).collect())
    }

    pub async fn until_next_architecture(&self) -> Result<Option<Duration>> {
        let sql = "SELECT extract(epoch FROM min(due) - clock_timestamp())::float8 FROM architectures";
        let seconds: Option<f64> = self.query_one(sql, &[]).await?.get(0);
        Ok(seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    /// Gives how many counted.
    pub async fn step_architectures(&self, project: &str, steps: &[ArchitectureStep]) -> Result<i32> {
        let counted = self.query_one("SELECT step_architectures($1, $2)", &[&project, &steps]).await?.get(0);
        self.owned_runs_moved(project, steps.iter().flat_map(|step| &step.moves));
        self.hints().changed(project, [Kind::Architecture]);
        self.hints().send(steps.iter().any(|step| !step.notices.is_empty()).then_some(Hint::Outbox));
        Ok(counted)
    }

    /// So that one that cannot be stepped holds up no other.
    pub async fn postpone_architecture(&self, uid: Uuid) -> Result<()> {
        self.execute("UPDATE architectures SET due = now() + interval '10 seconds' WHERE uid = $1", &[&uid]).await
    }

    /// Says whether it could be done.
    pub async fn ask_architecture(&self, project: &str, uid: Uuid, ask: Ask<'_>, actor: &str) -> Result<bool> {
        let (action, plan, generation) = match ask {
            Ask::Reconcile => ("reconcile", None, None),
            Ask::Delete(generation) => ("delete", None, generation),
            Ask::Approve(plan) => ("approve", Some(plan), None),
            Ask::Reject(plan) => ("reject", Some(plan), None),
        };
        let sql = "SELECT ask_architecture($1, $2, $3, $4, $5, $6)";
        let row = self.query_one(sql, &[&project, &uid, &action, &plan, &generation, &actor]).await?;
        self.hints().send([Hint::Turns]);
        Ok(row.get(0))
    }

    /// Those that have a plan which is held or rejected.
    pub async fn undecided_architectures(&self, project: &str) -> Result<Vec<Stored>> {
        let sql =
            "SELECT resource_of(r) FROM architectures a JOIN resources r USING (project, cluster, namespace, name)
                   WHERE a.project = $1 AND a.pending IS NOT NULL AND r.kind = 'Architecture'";
        Ok(self.query(sql, &[&project]).await?.iter().map(|row| row.get(0)).collect())
    }

    /// The memory of each architecture of a cluster.
    pub async fn memories(&self, project: &str, cluster: &str) -> Result<Vec<(ArchitectureRef, String)>> {
        let sql = "SELECT namespace, name, memory FROM architectures WHERE (project, cluster) = ($1, $2) ORDER BY 1, 2";
        let own =
            |row: &tokio_postgres::Row| ArchitectureRef::new(cluster, row.get::<_, &str>(0), row.get::<_, &str>(1));
        Ok(self.query(sql, &[&project, &cluster]).await?.iter().map(|row| (own(row), row.get(2))).collect())
    }

    /// What the machine of a run is to be told, if an architecture is waiting for that run.
    pub async fn order_of(&self, run: i64) -> Result<Option<String>> {
        let sql = "SELECT \"order\" FROM architectures WHERE uid = (SELECT owner::uuid FROM owned_runs WHERE (run, owner_kind) = ($1, 'Architecture'))";
        Ok(self.query_opt(sql, &[&run]).await?.and_then(|row| row.get(0)))
    }

    /// The places in which a name has receipts, as far as a filter's cluster and namespace allow.
    pub async fn chains(&self, filter: &crate::resources::Filter, name: &str) -> Result<Vec<ArchitectureRef>> {
        let sql = "SELECT cluster, namespace FROM (
                       SELECT cluster, namespace FROM receipts WHERE (project, name, sequence) = ($1, $2, 1)
                       UNION SELECT cluster, namespace FROM receipt_cuts WHERE (project, name) = ($1, $2)) chains
                   WHERE $3 IN ('', cluster) AND $4 IN ('', namespace) AND $5 IN ('', cluster) LIMIT 20";
        let rows =
            self.query(sql, &[&filter.project, &name, &filter.cluster, &filter.namespace, &filter.confined_to]).await?;
        Ok(rows.iter().map(|row| ArchitectureRef::new(row.get::<_, &str>(0), row.get::<_, &str>(1), name)).collect())
    }

    /// The body and the signature of the next few.
    pub async fn receipts(&self, project: &str, of: &ArchitectureRef, after: u64) -> Result<Vec<(String, Vec<u8>)>> {
        let sql = "SELECT body, signature FROM receipts WHERE (project, name, cluster, namespace) = ($1, $2, $3, $4) AND sequence > $5 ORDER BY sequence LIMIT $6";
        let rows = self
            .query(sql, &[&project, &of.name, &of.cluster, &of.namespace, &(after as i64), &RECEIPTS_PER_PAGE])
            .await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// The number of the first receipt that has not been pruned.
    pub async fn first_receipt(&self, project: &str, of: &ArchitectureRef) -> Result<u64> {
        let sql = "SELECT sequence FROM receipt_cuts WHERE (project, name, cluster, namespace) = ($1, $2, $3, $4)";
        let row = self.query_opt(sql, &[&project, &of.name, &of.cluster, &of.namespace]).await?;
        Ok(row.map_or(1, |row| row.get::<_, i64>(0) as u64))
    }

    pub async fn receipt_keys(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.query("SELECT key FROM receipt_keys", &[]).await?.iter().map(|row| row.get(0)).collect())
    }
}
