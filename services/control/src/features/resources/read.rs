//! Finding and listing resources.

use outrigger_db::{
    Db, Stored,
    resources::{After, Filter, RunFilter},
};
use outrigger_model::{Kind, kinds::Phase, names};
use outrigger_proto::{
    Reason,
    v1::{self, ListRequest, ListResponse, Reference},
};
use tonic::Status;

use super::kinds::behaviour_of;
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    store::{find_one, span},
};

const DEFAULT_PAGE: u32 = 500;
const LARGEST_PAGE: u32 = 1000;
const LONGEST_NAME: usize = 253;

/// Checks a caller's filter and its right to the verb on that kind, and confines the filter to what the caller may see.
pub fn filter_for(subject: &Subject, verb: Verb, wire: v1::Filter) -> Result<Filter, Status> {
    let project = authorise(subject, verb, Target::AnyKind.of(&wire.project).some());
    // The refusal names the kind, if that can be read.
    let project = project.map_err(|early| {
        wire.kind.parse().ok().and_then(|kind| authz::filter(subject, verb, kind, &wire.project).err()).unwrap_or(early)
    })?;
    let filter = Filter::parse(project, wire.clone())?;
    let Filter { confined_to, allowed, .. } = authz::filter(subject, verb, filter.kind, "")?;
    Ok(Filter { confined_to, allowed, ..filter })
}

/// The one resource that a reference names, if the caller has the verb on its kind and may see it.
pub async fn resolve(db: &Db, subject: &Subject, verb: Verb, reference: Reference) -> Result<(Filter, Stored), Status> {
    let Reference { project, kind, name, cluster, namespace } = reference;
    let filter = filter_for(subject, verb, v1::Filter { project, kind, cluster, namespace, ..v1::Filter::default() })?;
    let found = find_one(db, &filter, &name).await?;
    Ok((filter, found))
}

pub async fn get(db: &Db, subject: &Subject, reference: Reference) -> Result<v1::Resource, Status> {
    let (filter, found) = resolve(db, subject, Verb::Get, reference).await?;
    Ok(present(db, &filter, vec![found]).await?.remove(0))
}

pub async fn list(db: &Db, subject: &Subject, request: ListRequest) -> Result<ListResponse, Status> {
    let filter = narrow_runs(filter_for(subject, Verb::Get, request.filter.clone().unwrap_or_default())?, &request)?;
    let ListRequest { page_size, page_token, name_contains, .. } = request;
    let filter = narrow_names(filter, name_contains)?;
    let (cursor, after): (String, After) = if page_token.is_empty() {
        (db.head(&filter.project).await?.encode(), After::default())
    } else {
        After::from_token(&page_token)
            .ok_or_else(|| Reason::Invalid.status("that is not a page token; take one from a list"))?
    };
    let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(LARGEST_PAGE) };
    let page = db.list(&filter, &after, size as usize).await?;
    let next = page.next.map(|after| after.to_token(&cursor));
    let resources = present(db, &filter, page.resources).await?;
    Ok(ListResponse { resources, next_page_token: next.unwrap_or_default(), cursor })
}

/// Resources as the API gives them: as they are stored, with what their kind adds when they are read.
pub async fn present(db: &Db, filter: &Filter, mut found: Vec<Stored>) -> Result<Vec<v1::Resource>, Status> {
    if let Ok(behaviour) = behaviour_of(filter.kind) {
        behaviour.complete(db, filter, &mut found).await?;
    }
    Ok(found.into_iter().map(|stored| stored.into_wire(&filter.project)).collect())
}

fn narrow_names(filter: Filter, name_contains: String) -> Result<Filter, Status> {
    if filter.kind == Kind::Run && !name_contains.is_empty() {
        return Err(
            Reason::Invalid.status("runs cannot be listed by a part of their name; list them by job or by label")
        );
    }
    if name_contains.len() > LONGEST_NAME || name_contains.contains('\0') {
        return Err(Reason::Invalid.status(format!("a part of a name has at most {LONGEST_NAME} bytes, and no NUL")));
    }
    Ok(Filter { name_contains, ..filter })
}

fn narrow_runs(mut filter: Filter, request: &ListRequest) -> Result<Filter, Status> {
    let (ListRequest { phase, machine, job, since, until, .. }, invalid) = (request, |why| Reason::Invalid.status(why));
    let is_narrowed = [phase, machine, job].iter().any(|text| !text.is_empty()) || since.or(*until).is_some();
    if filter.kind != Kind::Run && is_narrowed {
        return Err(invalid("only runs can be listed by phase or by machine, by job or by time".into()));
    }
    for (what, name) in [("machine", machine), ("job", job)].into_iter().filter(|(_, name)| !name.is_empty()) {
        names::check_name(name).map_err(|why| invalid(format!("{what} {why}")))?;
    }
    if !job.is_empty() {
        filter.selector.require(names::JOB_LABEL, job);
    }
    let phases = phase.split(',').filter(|_| !phase.is_empty()).map(|phase| phase.trim().parse::<Phase>());
    let [since, until] = span(*since, *until)?;
    let runs = RunFilter {
        phases: phases.collect::<Result<_, _>>().map_err(invalid)?,
        machine: machine.clone(),
        since,
        until,
    };
    Ok(Filter { runs, ..filter })
}
