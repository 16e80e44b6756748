//! Applying and deleting resources.

use std::{
    collections::{BTreeSet, HashSet},
    time::SystemTime,
};

use outrigger_model::{Kind, Labels};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Error, Hint, Result, batch::Batch, resources::Stored};

const BATCH_ITEMS: usize = 1000;
const BATCH_BYTES: usize = 4 * 1024 * 1024;
/// A large spec that waits counts as several items.
const BYTES_AN_ITEM: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// An apply. With no revision, it is a conflict if the resource has been edited since the last one.
    Put,
    /// An edit, which later applies keep.
    Replace,
    /// One that exists is left as it is.
    Create,
    /// An edit of one that must exist.
    Update,
}

/// One checked resource to store.
#[derive(Debug)]
pub struct Item {
    pub mode: Mode,
    pub kind: Kind,
    pub cluster: String,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub spec: String,
    /// 0, or the revision that it must have now.
    pub revision: i64,
    /// The cluster that it is confined to.
    pub scope: String,
    /// For a run. A rollout's parent has no lane.
    pub lane: Option<Uuid>,
    pub lost_after_ms: Option<i64>,
    /// For a job whose schedule is in force: all that its due times depend on.
    pub timing: Option<String>,
    /// What was applied, if that is not all of it.
    pub applied: Option<Declared>,
    /// It needs a placement, and no machine could take it yet.
    pub unplaced: bool,
}

/// The labels and the spec of a manifest, as it was written.
#[derive(Clone, Debug)]
pub struct Declared {
    pub labels: Labels,
    pub spec: String,
}

impl Item {
    pub fn key(&self) -> (Kind, &str, &str, &str) {
        (self.kind, &self.cluster, &self.namespace, &self.name)
    }
}

/// Items with different keys, which are stored together or not at all.
#[derive(Debug)]
pub struct Apply {
    pub actor: String,
    /// The cluster of the caller's token.
    pub confined_to: String,
    /// For the runs among the items.
    pub traceparent: String,
    pub items: Vec<Item>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Created,
    Updated,
    Unchanged,
    /// These four keep the whole call from being stored.
    Conflict,
    Missing,
    Immutable,
    Forbidden,
}

#[derive(Debug)]
pub struct Applied {
    /// For each item, with the revision that it has now.
    pub outcomes: Vec<(Outcome, i64)>,
    pub at: SystemTime,
}

#[derive(Debug, ToSql)]
#[postgres(name = "apply_item")]
struct Row<'a> {
    call: i32,
    mode: &'a str,
    kind: &'a str,
    cluster: &'a str,
    namespace: &'a str,
    name: &'a str,
    uid: Uuid,
    labels: Json<&'a Labels>,
    spec: &'a str,
    revision: i64,
    scope: &'a str,
    confined_to: &'a str,
    lane: Option<Uuid>,
    lost_after_ms: Option<i64>,
    timing: Option<&'a str>,
    applied_labels: Option<Json<&'a Labels>>,
    applied_spec: Option<&'a str>,
    unplaced: bool,
}

impl Batch for Apply {
    type Output = Applied;

    fn weight(&self) -> usize {
        self.items.iter().map(|item| 1 + item.spec.len() / BYTES_AN_ITEM).sum::<usize>().max(1)
    }

    /// Two calls that write one key go in different statements, so that the second sees the first.
    fn take<'a>(waiting: impl Iterator<Item = &'a Self>) -> usize {
        let (mut keys, mut bytes) = (HashSet::new(), 0);
        let fits = |call: &&'a Self| {
            bytes += call.items.iter().map(|item| item.spec.len()).sum::<usize>();
            call.items.iter().all(|item| keys.insert(item.key())) && keys.len() <= BATCH_ITEMS && bytes <= BATCH_BYTES
        };
        waiting.take_while(fits).count()
    }

    async fn run(db: &Db, project: &str, calls: &[Self]) -> Result<Vec<Applied>> {
        let applied = apply(db, project, calls, false).await?;
        let items = || calls.iter().flat_map(|call| &call.items);
        let clusters = items().any(|item| !item.cluster.is_empty()).then_some(Kind::Cluster);
        let kinds: BTreeSet<_> = items().map(|item| item.kind).chain(clusters).collect();
        if kinds.contains(&Kind::Run) {
            db.hints().send_to_others(Hint::Queue);
        }
        db.hints().send(items().any(|item| item.kind == Kind::Run && item.lane.is_none()).then_some(Hint::Turns));
        db.hints().changed(project, kinds);
        Ok(applied)
    }
}

async fn apply(db: &Db, project: &str, calls: &[Apply], dry_run: bool) -> Result<Vec<Applied>> {
    let items = (1..).zip(calls).flat_map(|(number, call)| call.items.iter().map(move |item| (number, call, item)));
    let rows = items.map(|(number, call, item)| Row {
        call: number,
        mode: match item.mode {
            Mode::Put => "put",
            Mode::Replace => "replace",
            Mode::Create => "create",
            Mode::Update => "update",
        },
        kind: item.kind.as_str(),
        cluster: &item.cluster,
        namespace: &item.namespace,
        name: &item.name,
        uid: Uuid::new_v4(),
        labels: Json(&item.labels),
        spec: &item.spec,
        revision: item.revision,
        scope: &item.scope,
        confined_to: &call.confined_to,
        lane: item.lane,
        lost_after_ms: item.lost_after_ms,
        timing: item.timing.as_deref(),
        applied_labels: item.applied.as_ref().map(|applied| Json(&applied.labels)),
        applied_spec: item.applied.as_ref().map(|applied| &*applied.spec),
        unplaced: item.unplaced,
    });
    let (rows, actors): (Vec<_>, Vec<_>) = (rows.collect(), calls.iter().map(|call| &call.actor).collect());
    let traces: Vec<_> = calls.iter().map(|call| &call.traceparent).collect();
    let sql = "SELECT * FROM apply_resources($1, $2, $3, $4, $5)";
    let row = db.query_one(sql, &[&project, &rows, &actors, &traces, &dry_run]).await?;

    let outcomes = row.get::<_, Option<Vec<&str>>>(0).unwrap_or_default().into_iter().map(|outcome| match outcome {
        "created" => Ok(Outcome::Created),
        "updated" => Ok(Outcome::Updated),
        "unchanged" => Ok(Outcome::Unchanged),
        "conflict" => Ok(Outcome::Conflict),
        "missing" => Ok(Outcome::Missing),
        "immutable" => Ok(Outcome::Immutable),
        "forbidden" => Ok(Outcome::Forbidden),
        other => Err(Error::Query(format!("unknown outcome {other}"))),
    });
    let mut outcomes =
        outcomes.collect::<Result<Vec<_>>>()?.into_iter().zip(row.get::<_, Option<Vec<i64>>>(1).unwrap_or_default());
    Ok(calls
        .iter()
        .map(|call| Applied { outcomes: outcomes.by_ref().take(call.items.len()).collect(), at: row.get(2) })
        .collect())
}

impl Db {
    /// What an [`Apply`] would do.
    pub async fn dry_run(&self, project: &str, call: Apply) -> Result<Applied> {
        Ok(apply(self, project, &[call], true).await?.remove(0))
    }

    /// For each of these items whose resource has been edited since it was applied: its index, the resource, and what
    /// was applied.
    pub async fn edited(&self, project: &str, items: &[&Item]) -> Result<Vec<(usize, Stored, Declared)>> {
        let sql = "
            SELECT k.ordinality, r.* FROM unnest($2::text[], $3::text[], $4::text[], $5::text[]) WITH ORDINALITY k (kind, cluster, namespace, name),
            LATERAL (SELECT resource_of(r), applied_labels, applied_spec FROM resources r
                     WHERE (r.project, r.kind, r.cluster, r.namespace, r.name) = ($1, k.kind, k.cluster, k.namespace, k.name) OFFSET 0) r
            WHERE r.applied_spec IS NOT NULL";
        let (kinds, clusters, namespaces, names): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            items.iter().map(|item| (item.kind.as_str(), &item.cluster, &item.namespace, &item.name)).collect();
        let rows = self.query(sql, &[&project, &kinds, &clusters, &namespaces, &names]).await?;
        let edited = rows.iter().map(|row| {
            let applied = Declared { labels: row.get::<_, Json<_>>(2).0, spec: row.get(3) };
            (row.get::<_, i64>(0) as usize - 1, row.get(1), applied)
        });
        Ok(edited.collect())
    }

    /// The jobs and providers that wait for a first machine, each with its project.
    pub async fn unplaced(&self) -> Result<Vec<(String, Stored)>> {
        let rows = self.query("SELECT project, resource_of(r) FROM resources r WHERE unplaced", &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    /// Deletes a resource that was found, unless it has gone since. Gives it as it was last.
    pub async fn delete(&self, project: &str, kind: Kind, found: &Stored, actor: &str) -> Result<Option<Stored>> {
        let Stored { cluster, namespace, name, uid, .. } = found;
        if kind == Kind::Job {
            self.cancel_most_waiting_runs(project, name).await?;
        }
        let sql = "SELECT delete_resource($1, $2, $3, $4, $5, $6, $7)";
        let deleted =
            self.query_one(sql, &[&project, &kind.as_str(), cluster, namespace, name, uid, &actor]).await?.get(0);
        match kind {
            Kind::Machine => self.expelled(project),
            Kind::Job => self.runs_moved(project, []),
            Kind::Project => self.hints().send([Hint::Revoked]),
            _ => {}
        }
        self.hints().changed(project, [kind]);
        Ok(deleted)
    }
}
