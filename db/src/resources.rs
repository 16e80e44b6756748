//! Reading resources.

use std::time::SystemTime;

use data_encoding::BASE64URL_NOPAD;
use outrigger_model::{
    Kind, Labels, Selector,
    kinds::{Phase, to_json},
    kubernetes::CLUSTER_LABEL,
    names,
    rights::Subset,
};
use outrigger_proto::{Reason, v1};
use postgres_types::{Json, ToSql};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{Db, Result, Stored, feed::Cursor};

/// A page ends before it passes this, to stay within a client's default limit of 4 MiB for a message.
pub const PAGE_BYTES: usize = 3 * 1024 * 1024;

/// Chooses resources of one kind. Empty parts do not narrow.
#[derive(Clone, Debug)]
pub struct Filter {
    pub project: String,
    pub kind: Kind,
    pub cluster: String,
    pub namespace: String,
    pub selector: Selector,
    /// The cluster of the caller's token.
    pub confined_to: String,
    pub names: Option<Vec<String>>,
    /// In any letter case. A watch uses neither this nor `names`.
    pub name_contains: String,
    /// Absent if the caller's rights cover the whole kind.
    pub allowed: Option<Allowed>,
    pub runs: RunFilter,
}

/// The part of a kind that a caller has some right on.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub subsets: Vec<Subset>,
    /// How a refusal begins, as in "ana@example.com may not start".
    pub refusal: String,
    /// The right is to see them, so the others are as if they did not exist.
    pub hides: bool,
}

#[derive(Clone, Debug, Default)]
pub struct RunFilter {
    pub phases: Vec<Phase>,
    pub machine: String,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

impl Filter {
    pub fn all(project: &str, kind: Kind) -> Self {
        Self {
            project: project.to_owned(),
            kind,
            cluster: String::new(),
            namespace: String::new(),
            selector: Selector::default(),
            confined_to: String::new(),
            names: None,
            name_contains: String::new(),
            allowed: None,
            runs: RunFilter::default(),
        }
    }

    pub fn allows(&self, name: &str, labels: &Labels) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.subsets.iter().any(|subset| subset.has(name, labels)))
    }

    /// For [`is_allowed`].
    pub(crate) fn subsets(&self) -> Option<Json<&Vec<Subset>>> {
        self.allowed.as_ref().map(|allowed| Json(&allowed.subsets))
    }

    /// The job whose runs are all that the caller may see, if there is one.
    fn only_job(&self) -> Option<&String> {
        let mut jobs = self.allowed.as_ref()?.subsets.iter().map(|subset| subset.labels.get(names::JOB_LABEL));
        jobs.next()?.filter(|first| jobs.all(|job| job == Some(first)))
    }

    pub fn parse(project: &str, wire: v1::Filter) -> Result<Self, Status> {
        let invalid = |message| Reason::Invalid.status(message);
        let kind = wire.kind.parse().map_err(invalid)?;
        if !wire.cluster.is_empty() {
            names::check_name(&wire.cluster).map_err(|message| invalid(format!("cluster {message}")))?;
        }
        if !wire.namespace.is_empty() {
            names::check_namespace(&wire.namespace).map_err(invalid)?;
        }
        let selector =
            wire.label_selector.parse().map_err(|message: String| Reason::SelectorInvalid.status(message))?;
        Kind::check_scope(kind, !wire.cluster.is_empty(), !wire.namespace.is_empty()).map_err(invalid)?;
        Ok(Self { cluster: wire.cluster, namespace: wire.namespace, selector, ..Self::all(project, kind) })
    }
}

/// A condition on a row's `name` and `labels`. The parameter is [`Filter::subsets`].
pub(crate) fn is_allowed(parameter: &str) -> String {
    is_allowed_by("labels", parameter)
}

fn is_allowed_by(labels: &str, parameter: &str) -> String {
    format!(
        "({parameter}::jsonb IS NULL OR EXISTS (SELECT FROM jsonb_array_elements({parameter}) allowed
          WHERE {labels} @> (allowed -> 'labels') AND (allowed -> 'names' = '[]' OR jsonb_exists(allowed -> 'names', name))))"
    )
}

/// Where the next page starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct After {
    run: Option<i64>,
    key: [String; 3],
}

impl After {
    /// For a caller to give back, with the place in the feed at which its list began.
    pub fn to_token(&self, began_at: &str) -> String {
        BASE64URL_NOPAD.encode(to_json(&(began_at, self)).as_bytes())
    }

    /// It comes from a caller, so it may hold what PostgreSQL cannot take.
    pub fn from_token(token: &str) -> Option<(String, Self)> {
        let (began_at, after): (_, Self) =
            serde_json::from_slice(&BASE64URL_NOPAD.decode(token.as_bytes()).ok()?).ok()?;
        (!after.key.iter().any(|part| part.contains('\0'))).then_some((began_at, after))
    }
}

pub struct Page {
    pub resources: Vec<Stored>,
    pub next: Option<After>,
}

/// The text of a query for a page, and the values of its parameters.
#[derive(Default)]
struct Query<'a> {
    conditions: Vec<String>,
    values: Vec<&'a (dyn ToSql + Sync)>,
}

impl<'a> Query<'a> {
    fn bind(&mut self, value: &'a (dyn ToSql + Sync)) -> String {
        self.values.push(value);
        format!("${}", self.values.len())
    }

    /// Adds a condition, with `?` for the value.
    fn require(&mut self, condition: &str, value: &'a (dyn ToSql + Sync)) {
        let parameter = self.bind(value);
        self.conditions.push(condition.replace('?', &parameter));
    }
}

async fn page(client: &tokio_postgres::Client, filter: &Filter, after: &After, limit: usize) -> Result<Page> {
    let (mut query, kind) = (Query::default(), filter.kind.as_str());
    let (RunFilter { phases, machine, since, until }, subsets) = (&filter.runs, filter.subsets());
    let phase_names: Vec<_> = phases.iter().map(|phase| phase.as_str()).collect();
    let (table, keys, order, location) = if filter.kind == Kind::Run {
        query.require("project || '' = ?", &filter.project);
        // Of all labels, only these have an index.
        let only_value = |key| {
            let found = filter.selector.requirements().iter().find(|it| it.key == key && !it.negated)?;
            found.values.as_deref().filter(|values| values.len() == 1)?.first()
        };
        if let Some(parent) = only_value(names::PARENT_LABEL) {
            query.require("parent = (SELECT id FROM runs WHERE (name, project) = (?, $1))", parent);
        } else if let Some(job) = only_value(names::JOB_LABEL).or(filter.only_job()) {
            query.require("labels ->> 'outrigger.dev/job' = ?", job);
        } else if let Some(workflow) =
            only_value(names::WORKFLOW_LABEL).filter(|_| filter.selector.forbids(names::PARENT_LABEL))
        {
            query.require("steps IS NOT NULL AND labels ->> 'outrigger.dev/workflow' = ?", workflow);
        }
        if !phases.is_empty() {
            let went_wrong = phases.iter().all(|phase| phase.is_final() && *phase != Phase::Succeeded);
            query.require(if went_wrong { "mishap = ANY(?)" } else { "phase = ANY(?)" }, &phase_names);
        }
        if !phases.is_empty() && !phases.iter().any(|phase| phase.is_final()) {
            // A run that has not ended is in one of these, which are small beside the history.
            let places = ["queue", "leases", "rollouts", "workflows", "owned_runs", "fired_runs", "ssh_sessions"]
                .map(|it| format!("SELECT run FROM {it}"));
            query.conditions.push(format!("id = ANY(ARRAY({}))", places.join(" UNION ALL ")));
        }
        if !machine.is_empty() {
            query.require("coalesce(machine, placed_on) = ?", machine);
        }
        for (comparison, time) in [(">=", since), ("<", until)].into_iter().filter(|(_, time)| time.is_some()) {
            query.require(&format!("coalesce(scheduled_at, created_at) {comparison} ?"), time);
        }
        if let Some(run) = &after.run {
            query.require("id < ?", run);
        }
        ("runs", "id", "id DESC", "coalesce(cluster, scope)")
    } else {
        query.require("project = ?", &filter.project);
        query.require("kind = ?", &kind);
        let key = after.key.each_ref().map(|part| query.bind(part));
        query.conditions.push(format!("(cluster, namespace, name) > ({})", key.join(", ")));
        (
            "resources",
            "NULL::bigint AS id, cluster, namespace, name",
            "cluster, namespace, name",
            if filter.kind.is_namespaced() { "cluster" } else { "coalesce(nullif(location, ''), scope)" },
        )
    };
    if !filter.cluster.is_empty() {
        query.require(&format!("{location} = ?"), &filter.cluster);
    }
    if let Some(names) = &filter.names {
        let place = if filter.kind.is_namespaced() { "cluster <> ''" } else { "cluster = '' AND namespace = ''" };
        query.require(&format!("{place} AND name = ANY(?)"), names);
    }
    if !filter.name_contains.is_empty() {
        query.require("strpos(lower(name), lower(?)) > 0", &filter.name_contains);
    }
    if !filter.namespace.is_empty() {
        query.require("namespace = ?", &filter.namespace);
    }
    if !filter.confined_to.is_empty() {
        query.require(&format!("? IN ({location}, scope)"), &filter.confined_to);
    }
    // As `Stored::judged_labels`.
    let is_mirrored = matches!(filter.kind, Kind::Mirrored(_));
    if subsets.is_some() && is_mirrored {
        query.require(
            &is_allowed_by(&format!("(labels || jsonb_build_object('{CLUSTER_LABEL}', cluster))"), "?"),
            &subsets,
        );
    } else if subsets.is_some() {
        query.require(&is_allowed("?"), &subsets);
    }
    for requirement in filter.selector.requirements() {
        let label = match is_mirrored && requirement.key == CLUSTER_LABEL {
            true => "cluster".into(),
            false => format!("labels ->> {}::text", query.bind(&requirement.key)),
        };
        let found = match &requirement.values {
            Some(values) => format!("{label} = ANY({})", query.bind(values)),
            None => format!("{label} IS NOT NULL"),
        };
        query.conditions.push(format!("({found}) IS {}TRUE", if requirement.negated { "NOT " } else { "" }));
    }

    let status_bytes = if filter.kind == Kind::Run { "0" } else { "octet_length(status)" };
    // A row past the limits comes back without its resource, and only shows that there is another page.
    // Not kept prepared: selectors give it no end of shapes, and the best plan depends on the values.
    let sql = format!(
        "SELECT id, CASE WHEN row_number() OVER w = 1 OR (row_number() OVER w <= {limit} AND sum(size) OVER w <= {PAGE_BYTES}) THEN resource END
         FROM (SELECT {keys}, resource_of(r) AS resource, octet_length(spec) + {status_bytes} + octet_length(labels::text) + 1024 AS size
               FROM {table} r WHERE {} ORDER BY {order} LIMIT {limit} + 1) found
         WINDOW w AS (ORDER BY {order} ROWS UNBOUNDED PRECEDING) ORDER BY {order}",
        query.conditions.join(" AND "),
    );
    let (mut resources, mut run) = (Vec::<Stored>::new(), None);
    for row in client.query(&sql, &query.values).await? {
        let Some(resource) = row.try_get(1)? else {
            let key = resources
                .last()
                .map(|last| [&last.cluster, &last.namespace, &last.name].map(String::clone))
                .unwrap_or_default();
            return Ok(Page { resources, next: Some(After { run, key }) });
        };
        resources.push(resource);
        run = row.get(0);
    }
    Ok(Page { resources, next: None })
}

impl Db {
    pub async fn list(&self, filter: &Filter, after: &After, limit: usize) -> Result<Page> {
        self.with(async |connection| page(connection, filter, after, limit).await).await
    }

    /// Every resource that matches. For kinds of which a project has few.
    pub async fn list_all(&self, filter: &Filter) -> Result<Vec<Stored>> {
        let mut all = Vec::new();
        self.snapshot(filter, |page, _| all.extend(page)).await?;
        Ok(all)
    }

    /// Gives `sink` every resource that matched at one revision, page by page, and then gives that revision.
    pub async fn snapshot(&self, filter: &Filter, mut sink: impl FnMut(Vec<Stored>, Cursor) + Send) -> Result<Cursor> {
        self.with(async |connection| {
            let transaction = connection
                .build_transaction()
                .isolation_level(tokio_postgres::IsolationLevel::RepeatableRead)
                .read_only(true);
            let transaction = transaction.start().await?;
            let head = crate::feed::head(transaction.client(), &transaction.statement_cache, &filter.project).await?;
            let mut next = Some(After::default());
            while let Some(after) = next {
                let found = page(transaction.client(), filter, &after, 1000).await?;
                sink(found.resources, head);
                next = found.next;
            }
            transaction.commit().await?;
            Ok(head)
        })
        .await
    }

    /// The resources of this name, in up to 20 places. The filter's selector is not used.
    pub async fn find(&self, filter: &Filter, name: &str) -> Result<Vec<Stored>> {
        let Filter { project, cluster, namespace, confined_to, .. } = filter;
        let kind = filter.kind.as_str();
        let rows = if filter.kind == Kind::Run {
            self.query("SELECT resource_of(r) FROM runs r WHERE (name, project) = ($1, $2)", &[&name, project]).await?
        } else if filter.kind.is_namespaced() {
            // The expression keeps the planner off the primary key, by which it would scan the whole kind.
            let sql = "SELECT resource_of(r) FROM resources r WHERE (name, kind, project || '') = ($1, $2, $3) AND cluster <> ''
                       AND $4 IN ('', cluster) AND $5 IN ('', namespace) AND $6 IN ('', cluster) ORDER BY cluster, namespace LIMIT 20";
            self.query(sql, &[&name, &kind, project, cluster, namespace, confined_to]).await?
        } else {
            let sql = "SELECT resource_of(r) FROM resources r WHERE (project, kind, cluster, namespace, name) = ($1, $2, '', '', $3)";
            self.query(sql, &[project, &kind, &name]).await?
        };
        let is_in = |stored: &Stored, cluster: &String| {
            cluster.is_empty() || [&stored.location, &stored.scope].contains(&cluster)
        };
        let found = rows
            .iter()
            .map(|row| row.get::<_, Stored>(0))
            .filter(|stored| filter.allows(name, &stored.judged_labels(&stored.labels.0)));
        Ok(found.filter(|stored| is_in(stored, confined_to) && is_in(stored, cluster)).collect())
    }

    pub async fn projects(&self) -> Result<Vec<String>> {
        Ok(self
            .query("SELECT name FROM projects WHERE NOT deleted ORDER BY name", &[])
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect())
    }
}
