//! The routes that every kind has.

use outrigger_model::{
    API_VERSION, Invalid, Kind, Resource,
    views::{Applied, Items},
};
use outrigger_proto::{
    Reason,
    v1::{self, ApplyRequest, DeleteRequest, ListRequest, applied::Outcome},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    call::{Call, decode},
    columns,
    input::{Keyed, Manifest, Manifests, MergePatch, Moment, NoQuery},
    output::{Json, Listed, Made, Page, Rendered},
    problem::{Fault, Problem, Result},
    watch,
};

/// How often a patch is tried on a resource that keeps changing.
const PATCH_TRIES: usize = 10;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ListQuery {
    /// In Kubernetes's syntax, such as `team=web,tier in (a,b),!canary`.
    label_selector: String,
    cluster: String,
    namespace: String,
    /// For a list of any kind but runs: only those with this in their name, in any letter case. 253 bytes at most.
    name_contains: String,
    /// For a list of a mirrored kind: adds `table`, which has the columns that kubectl shows.
    table: bool,
    /// For a list of runs: one, or several with commas between them.
    phase: String,
    /// For a list of runs.
    machine: String,
    /// For a list of runs.
    job: String,
    /// For a list of runs: only those that were due, or asked for, before this time or this long ago.
    until: Moment,
    /// 500 by default, and 1,000 at most.
    limit: u32,
    /// The `nextPageToken` of the page before.
    page_token: String,
    /// Gives server-sent events: the current resources, a bookmark, and then every change.
    watch: bool,
    /// For a watch: a cursor. Only the changes after it are sent. For a list of runs: the counterpart of `until`.
    since: String,
}

pub async fn list(call: Call, query: ListQuery, _: ()) -> Result<Listed> {
    let ListQuery {
        label_selector,
        cluster,
        namespace,
        name_contains,
        table,
        phase,
        machine,
        job,
        until,
        limit,
        page_token,
        watch,
        since,
    } = query;
    let is_in_path = !call.cluster.is_empty();
    let is_paged =
        limit > 0 || until.0.is_some() || [&phase, &machine, &job, &page_token].iter().any(|text| !text.is_empty());
    let tabled = match call.kind.parse::<Kind>() {
        Ok(Kind::Mirrored(kind)) if table => Some(kind),
        _ => None,
    };
    for (is_wrong, why) in [
        (is_in_path && !(cluster.is_empty() && namespace.is_empty()), "the path names the cluster and the namespace"),
        (watch && is_paged, "a watch takes no limit, pageToken, phase, machine, job or until"),
        (watch && (table || !name_contains.is_empty()), "a watch takes no nameContains or table"),
        (table && tabled.is_none(), "table is for mirrored kinds, such as deployments.apps"),
        (!watch && !since.is_empty() && call.kind != Kind::Run.as_str(), "since needs watch=true"),
    ] {
        if is_wrong {
            return Err(Problem::malformed(why));
        }
    }
    let (cluster, namespace) =
        if is_in_path { (call.cluster.clone(), call.namespace.clone()) } else { (cluster, namespace) };
    let filter =
        v1::Filter { project: call.project.clone(), kind: call.kind.clone(), cluster, namespace, label_selector };
    if watch {
        let since = Some(call.header("last-event-id")?.to_owned()).filter(|id| !id.is_empty()).unwrap_or(since);
        return watch::events(call, filter, since).await.map(Listed::Watch);
    }
    let since = if since.is_empty() { Moment::default() } else { since.try_into().map_err(Problem::malformed)? };
    let (since, until) = (since.0, until.0);
    let request = ListRequest {
        filter: Some(filter),
        page_size: limit,
        page_token,
        phase,
        machine,
        job,
        since,
        until,
        name_contains,
    };
    // A list has no body, so whatever is invalid is a parameter.
    let page = call
        .resources()
        .list(request)
        .await
        .map_err(|status| match Reason::of(&status) {
            Some(Reason::Invalid) => Problem::malformed(status.message()),
            _ => status.into(),
        })?
        .into_inner();
    let items: Vec<Resource> = page.resources.into_iter().map(Resource::try_from).collect::<Result<_, _>>()?;
    let table = match tabled {
        Some(kind) => Some(columns::of(&call, kind, &items).await?),
        None => None,
    };
    Ok(Listed::Page(Page { items, table, cursor: page.cursor, next_page_token: page.next_page_token }))
}

pub async fn get(call: Call, _: NoQuery, _: ()) -> Result<Rendered> {
    let resource = call.get().await?;
    if !call.header("accept")?.starts_with("application/yaml") {
        return Ok(Rendered::Json(resource.into()));
    }
    let yaml =
        serde_saphyr::to_string(&resource).map_err(|_| Reason::Refused.status("it cannot be written as YAML"))?;
    Ok(Rendered::Yaml(yaml))
}

/// Checks a manifest. The path fills in what that leaves out, and may not be contradicted.
pub fn complete(call: &Call, mut manifest: Value) -> Result<Resource> {
    for (field, from_path) in [("apiVersion", json!(API_VERSION)), ("kind", json!(call.kind)), ("metadata", json!({}))]
    {
        if manifest[field].is_null() {
            manifest[field] = from_path;
        }
    }
    let parts =
        [("project", &call.project), ("cluster", &call.cluster), ("namespace", &call.namespace), ("name", &call.name)];
    let metadata =
        manifest["metadata"].as_object_mut().ok_or_else(|| Invalid::new("metadata", "expected an object"))?;
    for (field, from_path) in parts.into_iter().filter(|(_, from_path)| !from_path.is_empty()) {
        if metadata.entry(field).or_insert(json!(from_path)) != from_path.as_str() {
            return Err(Invalid::new(format!("metadata.{field}"), "it differs from the path's").into());
        }
    }
    if manifest["kind"].as_str().and_then(|kind| kind.parse::<Kind>().ok()) != call.kind.parse().ok() {
        return Err(Invalid::new("kind", format!("this path takes a {}", call.kind)).into());
    }
    Ok(outrigger_manifest::from_json(manifest)?)
}

/// Gives it as it is then.
async fn store(call: &Call, resource: &Resource, create_only: bool) -> Result<Made<Resource>> {
    let (project, update_only) = (call.project.clone(), !create_only && resource.metadata.revision != 0);
    let request = ApplyRequest {
        project,
        resources: vec![resource.into()],
        dry_run: false,
        create_only,
        update_only,
        replace: true,
        ..ApplyRequest::default()
    };
    let results =
        call.resources().apply(request).await.map_err(|status| Problem::from(status).of_one())?.into_inner().results;
    let output = Call { name: resource.metadata.name.clone(), ..call.clone() }.get_or(resource.clone()).await?;
    Ok(Made { is_new: results.iter().any(|result| result.outcome() == Outcome::Created), output })
}

/// Whether two resources of one kind mean the same, however they were spelled.
fn is_same(one: &Resource, other: &Resource) -> bool {
    let spec = |of: &Resource| of.kind.parse::<Kind>().ok()?.canonical_spec(&v1::Resource::from(of).spec).ok();
    one.metadata.labels == other.metadata.labels && spec(one) == spec(other)
}

pub async fn create(call: Call, _: NoQuery, Keyed(key, Manifest(manifest)): Keyed<Manifest>) -> Result<Made<Resource>> {
    let wanted = complete(&call, manifest)?;
    let made = store(&call, &wanted, true).await?;
    if made.is_new || (made.output.metadata.revision != 0 && !key.is_empty() && is_same(&wanted, &made.output)) {
        return Ok(made);
    }
    Err(Reason::AlreadyExists.status(format!("{} {} exists", call.kind.to_lowercase(), wanted.metadata.name)).into())
}

pub async fn put(call: Call, _: NoQuery, Manifest(manifest): Manifest) -> Result<Made<Resource>> {
    store(&call, &complete(&call, manifest)?, false).await
}

pub async fn patch(call: Call, _: NoQuery, MergePatch(patch): MergePatch) -> Result<Resource> {
    // One that names a revision has asked to be told of a conflict.
    let mut tries = 1..if patch["metadata"]["revision"].is_null() { PATCH_TRIES } else { 1 };
    loop {
        let mut manifest = serde_json::to_value(call.get().await?)?;
        json_patch::merge(&mut manifest, &patch);
        match store(&call, &complete(&call, manifest)?, false).await {
            Err(problem) if problem.code == Reason::Conflict.as_str() && tries.next().is_some() => {}
            stored => return stored.map(|made| made.output),
        }
    }
}

pub async fn delete(call: Call, _: NoQuery, _: ()) -> Result<Resource> {
    decode(call.resources().delete(DeleteRequest { reference: call.reference() }).await?.into_inner().resource)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ApplyQuery {
    /// Checks everything and says what would happen, but stores nothing.
    dry_run: bool,
    /// Leaves those that exist as they are. Their outcome is `unchanged`.
    create_only: bool,
    /// Refuses one that does not exist.
    update_only: bool,
}

pub async fn apply(call: Call, query: ApplyQuery, Manifests(documents): Manifests) -> Result<Json<Items<Applied>>> {
    if documents.is_empty() {
        return Err(Reason::Invalid.status("there is no resource in the body").into());
    }
    let resources = documents.iter().map(|document| (&document.resource).into()).collect();
    let ApplyQuery { dry_run, create_only, update_only } = query;
    let request = ApplyRequest {
        project: call.project.clone(),
        resources,
        dry_run,
        create_only,
        update_only,
        ..ApplyRequest::default()
    };
    let applied = call.resources().apply(request).await.map_err(|status| {
        let problem = Problem::from(status);
        let locate = |fault: &Fault| outrigger_manifest::locate_in(&documents, &fault.field, &fault.message);
        let located = problem.errors.iter().filter_map(locate).collect();
        problem.at_lines(located)
    })?;
    Ok(Json(applied.into_inner().results.into_iter().collect()))
}
