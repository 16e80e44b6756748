//! Applying resources.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::SystemTime,
};

use outrigger_model::{Kind, Labels};
use postgres_types::{Json, ToSql};
use uuid::Uuid;

use crate::{Db, Error, Hint, Result, Stored, batch::Batch, hooks::Hook};

const BATCH_ITEMS: usize = 1000;
const BATCH_BYTES: usize = 4 * 1024 * 1024;
/// Of the specs that one call replaces.
pub const MAX_STORED_BYTES: i64 = 64 * 1024 * 1024;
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
    /// The cluster that it is confined to, or empty for none. If it is absent, the stored one is kept.
    pub scope: Option<String>,
    /// It cannot be made by an apply, whatever the mode.
    pub must_exist: bool,
    pub first_status: String,
    /// Without one, a resource that exists keeps its status.
    pub new_status: Option<NewStatus>,
    pub hook: Option<Hook>,
    /// Present if it goes into the table of runs, which takes no status, hook or merge.
    pub run: Option<RunItem>,
    /// What was applied, if that is not all of it.
    pub applied: Option<Declared>,
    /// It needs a placement, and no machine could take it yet.
    pub unplaced: bool,
    /// The items of a call that share one have one entry in the audit log.
    pub note: Option<Arc<Note>>,
    /// What the caller's rights were judged by. The outcome is [`Outcome::Stale`] if that has changed.
    pub seen: Option<Seen>,
    /// The set that it joins, if this makes it or if it is in another. A run joins none.
    pub set: Option<String>,
}

/// The generation is 0 if nothing was stored.
#[derive(Debug, Default)]
pub struct Seen {
    pub generation: i64,
    pub labels: Labels,
}

/// What is recorded of a change beside the change itself. All but the first are for runs.
#[derive(Clone, Debug, Default, ToSql)]
#[postgres(name = "note")]
pub struct Note {
    /// For the audit log.
    pub detail: String,
    pub job: Option<String>,
    pub started_by: Option<String>,
    /// These two are JSON.
    pub parameters: Option<String>,
    pub overrides: Option<String>,
    /// What the audit log says each time that the run is given to a machine.
    pub summary: Option<String>,
    /// The machine that its placement names.
    pub placed_on: Option<String>,
    /// The first statuses of a workflow's steps, as JSON.
    pub steps: Option<String>,
}

#[derive(Debug)]
pub struct NewStatus {
    pub status: String,
    /// The status that this one was worked out from, if any. The outcome is [`Outcome::Stale`] if that has changed.
    pub seen: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct RunItem {
    /// A rollout's parent has none.
    pub lane: Option<Uuid>,
    pub lost_after_ms: i64,
}

/// The labels and the spec of a manifest, as it was written.
#[derive(Clone, Debug)]
pub struct Declared {
    pub labels: Labels,
    pub spec: String,
}

/// What an item is about to replace.
#[derive(Clone)]
pub struct Before {
    pub stored: Stored,
    /// What was last applied, if it has been edited since.
    pub applied: Option<Declared>,
    /// Whether it waits for its first machine.
    pub unplaced: bool,
}

impl Item {
    /// One that belongs to the whole project, and has nothing but its labels and its spec.
    pub fn new(mode: Mode, kind: Kind, name: String, labels: Labels, spec: String) -> Self {
        Self {
            mode,
            kind,
            cluster: String::new(),
            namespace: String::new(),
            name,
            labels,
            spec,
            revision: 0,
            scope: Some(String::new()),
            must_exist: false,
            first_status: "{}".into(),
            new_status: None,
            hook: None,
            run: None,
            applied: None,
            unplaced: false,
            note: None,
            seen: None,
            set: None,
        }
    }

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Created,
    Updated,
    Unchanged,
    /// This and those below keep the whole call from being stored.
    Conflict,
    Stale,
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
    must_exist: bool,
    kind: &'a str,
    cluster: &'a str,
    namespace: &'a str,
    name: &'a str,
    uid: Uuid,
    labels: Json<&'a Labels>,
    spec: &'a str,
    revision: i64,
    scope: Option<&'a str>,
    confined_to: &'a str,
    first_status: &'a str,
    status_seen: Option<&'a str>,
    new_status: Option<&'a str>,
    applied_labels: Option<Json<&'a Labels>>,
    applied_spec: Option<&'a str>,
    unplaced: bool,
    hook: Option<&'a str>,
    hook_argument: Option<&'a str>,
    hook_needs_new_spec: bool,
    note: Option<i32>,
    seen_generation: Option<i64>,
    seen_labels: Option<Json<&'a Labels>>,
    set_name: Option<&'a str>,
}

#[derive(Debug, ToSql)]
#[postgres(name = "run_item")]
struct RunRow<'a> {
    call: i32,
    mode: &'a str,
    must_exist: bool,
    name: &'a str,
    uid: Uuid,
    labels: Json<&'a Labels>,
    spec: &'a str,
    revision: i64,
    scope: Option<&'a str>,
    confined_to: &'a str,
    lane: Option<Uuid>,
    lost_after_ms: i64,
    note: Option<i32>,
    seen_generation: Option<i64>,
    seen_labels: Option<Json<&'a Labels>>,
}

impl<'a> Row<'a> {
    fn new(call: i32, confined_to: &'a str, item: &'a Item, note: Option<i32>) -> Self {
        Self {
            call,
            mode: match item.mode {
                Mode::Put => "apply",
                Mode::Replace | Mode::Update => "edit",
                Mode::Create => "create",
            },
            must_exist: item.must_exist || item.mode == Mode::Update,
            kind: item.kind.as_str(),
            cluster: &item.cluster,
            namespace: &item.namespace,
            name: &item.name,
            uid: Uuid::new_v4(),
            labels: Json(&item.labels),
            spec: &item.spec,
            revision: item.revision,
            scope: item.scope.as_deref(),
            confined_to,
            first_status: &item.first_status,
            status_seen: item.new_status.as_ref().and_then(|new| new.seen.as_deref()),
            new_status: item.new_status.as_ref().map(|new| &*new.status),
            applied_labels: item.applied.as_ref().map(|applied| Json(&applied.labels)),
            applied_spec: item.applied.as_ref().map(|applied| &*applied.spec),
            unplaced: item.unplaced,
            hook: item.hook.as_ref().map(|hook| hook.function),
            hook_argument: item.hook.as_ref().and_then(|hook| hook.argument.as_deref()),
            hook_needs_new_spec: item.hook.as_ref().is_some_and(|hook| hook.needs_new_spec),
            note,
            seen_generation: item.seen.as_ref().map(|seen| seen.generation),
            seen_labels: item.seen.as_ref().map(|seen| Json(&seen.labels)),
            set_name: item.set.as_deref(),
        }
    }

    fn into_run(self, RunItem { lane, lost_after_ms }: RunItem) -> RunRow<'a> {
        let Self { call, mode, must_exist, name, uid, labels, spec, revision, scope, confined_to, .. } = self;
        let Self { note, seen_generation, seen_labels, .. } = self;
        RunRow {
            call,
            mode,
            must_exist,
            name,
            uid,
            labels,
            spec,
            revision,
            scope,
            confined_to,
            lane,
            lost_after_ms,
            note,
            seen_generation,
            seen_labels,
        }
    }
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
        db.hints().send(items().any(|item| item.run.is_some_and(|run| run.lane.is_none())).then_some(Hint::Turns));
        db.hints()
            .send([Kind::Role, Kind::RoleBinding].iter().any(|kind| kinds.contains(kind)).then_some(Hint::Revoked));
        db.hints().changed(project, kinds);
        Ok(applied)
    }
}

async fn apply(db: &Db, project: &str, calls: &[Apply], dry_run: bool) -> Result<Vec<Applied>> {
    let (mut resources, mut runs) = (Vec::new(), Vec::new());
    let (mut notes, mut places) = (Vec::<&Note>::new(), HashMap::new());
    for (number, call) in (1..).zip(calls) {
        for item in &call.items {
            let note = item.note.as_ref().map(|note| {
                *places.entry(Arc::as_ptr(note).addr()).or_insert_with(|| {
                    notes.push(note);
                    notes.len() as i32
                })
            });
            let row = Row::new(number, &call.confined_to, item, note);
            match item.run {
                Some(run) => runs.push(row.into_run(run)),
                None => resources.push(row),
            }
        }
    }
    let actors: Vec<_> = calls.iter().map(|call| &call.actor).collect();
    let traces: Vec<_> = calls.iter().map(|call| &call.traceparent).collect();
    let kinds: BTreeSet<_> = calls.iter().flat_map(|call| &call.items).map(|item| item.kind).collect();
    let followers = db.fresh().followers(project, kinds.into_iter().filter(|_| !dry_run));
    let sql = "SELECT coalesce(outcomes, '{}'), coalesce(revisions, '{}'), at, n.*
               FROM apply_resources($1, $2, $3, $4, $5, $6, $7), LATERAL newest_changes($1, at IS NOT NULL AND $8) n";
    let row =
        db.query_one(sql, &[&project, &resources, &runs, &notes, &actors, &traces, &dry_run, &followers.any()]).await?;
    followers.pass(&row);

    let parse = |(outcome, revision): (&str, i64)| {
        Ok((outcome.parse().map_err(|_| Error::Query(format!("unknown outcome {outcome}")))?, revision))
    };
    let mut of_resources =
        row.get::<_, Vec<&str>>(0).into_iter().zip(row.get::<_, Vec<i64>>(1)).map(parse).collect::<Result<Vec<_>>>()?;
    let mut of_runs = of_resources.split_off(resources.len()).into_iter();
    let mut of_resources = of_resources.into_iter();
    let mut next = |item: &Item| if item.run.is_some() { of_runs.next() } else { of_resources.next() };
    Ok(calls
        .iter()
        .map(|call| Applied { outcomes: call.items.iter().filter_map(&mut next).collect(), at: row.get(2) })
        .collect())
}

impl Db {
    /// What an [`Apply`] would do.
    pub async fn dry_run(&self, project: &str, call: Apply) -> Result<Applied> {
        Ok(apply(self, project, &[call], true).await?.remove(0))
    }

    /// What is stored under the key of each of these items, with what was last applied if it has been edited since. One that is
    /// not `wanted` is read only if it has been edited. Gives nothing if all that is too large to hold.
    pub async fn stored(&self, project: &str, items: &[&Item], wanted: &[bool]) -> Result<Option<Vec<Option<Before>>>> {
        let sql = "
            SELECT k.ordinality, CASE WHEN sum(r.bytes) OVER (ORDER BY k.ordinality) <= $7 THEN r.resource END, r.applied_labels, r.applied_spec, r.unplaced
            FROM unnest($2::text[], $3::text[], $4::text[], $5::text[], $6::boolean[]) WITH ORDINALITY k (kind, cluster, namespace, name, wanted),
            LATERAL ((SELECT resource_of(r) AS resource, octet_length(spec) AS bytes, applied_labels, applied_spec, unplaced FROM resources r
                      WHERE (r.project, r.kind, r.cluster, r.namespace, r.name) = ($1, k.kind, k.cluster, k.namespace, k.name)
                        AND (k.wanted OR applied_spec IS NOT NULL))
                     UNION ALL (SELECT resource_of(r), octet_length(spec), NULL, NULL, false FROM runs r
                                WHERE k.kind = 'Run' AND k.wanted AND (r.name, r.project) = (k.name, $1))
                     OFFSET 0) r";
        let (kinds, clusters, namespaces, names): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            items.iter().map(|item| (item.kind.as_str(), &item.cluster, &item.namespace, &item.name)).collect();
        let mut found = vec![None; items.len()];
        for row in
            self.query(sql, &[&project, &kinds, &clusters, &namespaces, &names, &wanted, &MAX_STORED_BYTES]).await?
        {
            let Some(stored) = row.get(1) else { return Ok(None) };
            let applied = row.get::<_, Option<_>>(3).map(|spec| Declared { labels: row.get::<_, Json<_>>(2).0, spec });
            found[row.get::<_, i64>(0) as usize - 1] = Some(Before { stored, applied, unplaced: row.get(4) });
        }
        Ok(Some(found))
    }

    /// The jobs and providers that wait for a first machine, each with its project.
    pub async fn unplaced(&self) -> Result<Vec<(String, Stored)>> {
        let rows = self.query("SELECT project, resource_of(r) FROM resources r WHERE unplaced", &[]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }
}
