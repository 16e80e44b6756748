//! Sets. A resource is a member of the set whose apply made it, and only a member is ever pruned.

use std::collections::HashSet;

use outrigger_db::{Db, Stored, resources::Filter, sets::Member};
use outrigger_model::names;
use outrigger_proto::{Reason, v1::Reference};
use tonic::Status;

use super::{Draft, Request};
use crate::authz::{Target, Verb, allows, authorise};

pub fn check_name(set: &str) -> Result<(), Status> {
    names::check_name(set).map_err(|why| Reason::Invalid.status(format!("set {why}")))
}

/// A slip in a set's name would otherwise take its members, and the set would prune none of them again.
pub async fn check_none_is_anothers(request: &Request<'_>, set: &str, drafts: &[Draft]) -> Result<(), Status> {
    let items: Vec<_> = drafts.iter().map(|draft| &draft.item).collect();
    let Some((index, other)) = request.context.db.member_of_other(request.project, set, &items).await? else {
        return Ok(());
    };
    let why = format!("it is a member of set {other}; to move it to {set}, give --take-over");
    Err(super::invalid_at(index, outrigger_model::Invalid::new("metadata.name", why)))
}

/// It may have moved to another set, or been made anew by hand, since an apply found it absent.
pub async fn check_member(db: &Db, filter: &Filter, set: &str, found: &Stored) -> Result<(), Status> {
    check_name(set)?;
    if db.is_member(&filter.project, set, found).await? {
        return Ok(());
    }
    Err(Reason::Refused.status(format!("{} {} is not a member of set {set}", filter.kind.singular(), found.name)))
}

/// The members that these drafts lack. It refuses a subject who could not prune them all, so that none stays unnoticed.
pub async fn absent(request: &Request<'_>, set: &str, drafts: &[Draft]) -> Result<Vec<Reference>, Status> {
    let members = request.context.db.members(request.project, set).await?;
    let named: HashSet<_> = drafts.iter().map(|draft| draft.item.key()).collect();
    let mut absent = Vec::new();
    for Member { kind, cluster, namespace, name, labels, scope } in &members {
        if named.contains(&(*kind, cluster.as_str(), namespace.as_str(), name.as_str())) {
            continue;
        }
        let member = Target::Kind(*kind).within(scope).one(name, labels);
        if !allows(request.subject, Verb::Get, member) {
            return Err(Reason::Forbidden.status(format!(
                "set {set} has a member that these manifests lack and that {} may not get; prune with more rights, or not at all",
                request.subject.description()
            )));
        }
        authorise(request.subject, Verb::Delete, member).map_err(|status| {
            let what = format!("{} {name} of set {set}", kind.singular());
            Reason::Forbidden.status(format!("{what} cannot be pruned: {}", status.message()))
        })?;
        absent.push(Reference {
            project: request.project.to_owned(),
            kind: kind.to_string(),
            name: name.clone(),
            cluster: cluster.clone(),
            namespace: namespace.clone(),
        });
    }
    Ok(absent)
}
