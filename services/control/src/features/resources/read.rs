//! Finding and listing resources.

use data_encoding::BASE64URL_NOPAD;
use outrigger_db::{
    Db, Stored,
    resources::{After, Filter},
};
use outrigger_model::{
    Kind,
    kinds::{Phase, to_json},
};
use outrigger_proto::{
    Reason,
    v1::{self, ListRequest, ListResponse, Reference},
};
use tonic::Status;

use super::kinds::behaviour_of;
use crate::{
    authz::{Subject, Target, Verb, authorise},
    store::find_one,
};

const DEFAULT_PAGE: u32 = 500;
const LARGEST_PAGE: u32 = 1000;

/// Checks a caller's filter and its right to the verb on that kind, and confines the filter to what the caller may see.
pub fn filter_for(subject: &Subject, verb: Verb, wire: v1::Filter) -> Result<Filter, Status> {
    let project = authorise(subject, verb, Target::AnyKind.of(&wire.project))?.to_owned();
    let filter = Filter { confined_to: subject.cluster().to_owned(), ..Filter::parse(&project, wire)? };
    authorise(subject, verb, Target::Kind(filter.kind).of(""))?;
    Ok(filter)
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
    let ListRequest { filter, page_size, page_token, phase, machine } = request;
    let filter = narrow_runs(filter_for(subject, Verb::Get, filter.unwrap_or_default())?, &phase, machine)?;
    let (cursor, after): (String, After) = if page_token.is_empty() {
        (db.head(&filter.project).await?.encode(), After::default())
    } else {
        let read =
            BASE64URL_NOPAD.decode(page_token.as_bytes()).ok().and_then(|json| serde_json::from_slice(&json).ok());
        read.filter(|(_, after): &(_, After)| after.is_sound())
            .ok_or_else(|| Reason::Invalid.status("that is not a page token; take one from a list"))?
    };
    let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(LARGEST_PAGE) };
    let page = db.list(&filter, &after, size as usize).await?;
    let next = page.next.map(|after| BASE64URL_NOPAD.encode(to_json(&(&cursor, after)).as_bytes()));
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

fn narrow_runs(mut filter: Filter, phase: &str, machine: String) -> Result<Filter, Status> {
    let invalid = |why| Reason::Invalid.status(why);
    if filter.kind != Kind::Run && !(phase.is_empty() && machine.is_empty()) {
        return Err(invalid("only runs can be listed by phase or by machine".into()));
    }
    if !phase.is_empty() {
        filter.phase = phase.parse::<Phase>().map_err(invalid)?.to_string();
    }
    if !machine.is_empty() {
        Kind::Machine.check_name(&machine).map_err(|why| invalid(format!("machine {why}")))?;
    }
    Ok(Filter { machine, ..filter })
}
