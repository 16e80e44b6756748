//! The resource API.

pub mod admit;

mod apply;
mod merge;

use data_encoding::BASE64URL_NOPAD;
use outrigger_db::{
    resources::{After, Filter, Stored},
    writes::{Apply, Mode, Outcome},
};
use outrigger_model::{Action, Kind, kinds::Phase, names::quoted};
use outrigger_proto::{
    Reason,
    v1::{
        self, ApplyRequest, ApplyResponse, DeleteRequest, DeleteResponse, GetRequest, GetResponse, ListRequest,
        ListResponse, Reference, applied, resource_service_server::ResourceService,
    },
};
use tonic::{Request, Response, Status};

use self::admit::Admitted;
use crate::{Control, auth::Principal};

const DEFAULT_PAGE: u32 = 500;
const LARGEST_PAGE: u32 = 1000;

pub fn filter_for(principal: &Principal, project: &str, wire: v1::Filter) -> Result<Filter, Status> {
    Ok(Filter { confined_to: principal.cluster().to_owned(), ..Filter::parse(project, wire)? })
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

pub fn not_found(kind: Kind, name: &str) -> Status {
    Reason::NotFound.status(format!("there is no {} named {}", kind.singular(), quoted(name)))
}

impl Control {
    /// The one resource of this name.
    pub(crate) async fn find_one(&self, filter: &Filter, name: &str) -> Result<Stored, Status> {
        filter.kind.check_name(name).map_err(|_| not_found(filter.kind, name))?;
        let mut found = self.db.find(filter, name).await?;
        if found.len() > 1 {
            let places: Vec<_> =
                found.iter().map(|stored| format!("{}/{}", stored.cluster, stored.namespace)).collect();
            let message = format!(
                "{} {} is in several places ({}); name one with --cluster and --namespace",
                filter.kind.singular(),
                quoted(name),
                places.join(", ")
            );
            return Err(Reason::Ambiguous.status(message));
        }
        found.pop().ok_or_else(|| match filter.cluster.as_str() {
            "" => not_found(filter.kind, name),
            cluster => {
                Reason::NotFound.status(format!("{} in cluster {cluster}", not_found(filter.kind, name).message()))
            }
        })
    }

    pub(crate) async fn resolve(
        &self,
        principal: &Principal,
        action: Action,
        reference: Option<Reference>,
    ) -> Result<(Filter, Stored), Status> {
        let Reference { project, kind, name, cluster, namespace } = reference.unwrap_or_default();
        let project = principal.may(action, &project)?;
        let filter = filter_for(principal, project, v1::Filter { kind, cluster, namespace, ..v1::Filter::default() })?;
        let found = self.find_one(&filter, &name).await?;
        Ok((filter, found))
    }

    /// Stores resources, all or none, and gives what became of each.
    pub(crate) async fn store(
        &self,
        principal: &Principal,
        project: &str,
        admitted: Vec<Admitted>,
        dry_run: bool,
    ) -> Result<Vec<v1::Applied>, Status> {
        let (items, needs): (Vec<_>, Vec<_>) =
            admitted.into_iter().map(|Admitted { item, need, .. }| (item, need)).unzip();
        if !dry_run {
            self.backlog.admit(project, &items).await?;
        }
        let references = items.iter().map(|item| Reference {
            project: project.to_owned(),
            kind: item.kind.to_string(),
            name: item.name.clone(),
            cluster: item.cluster.clone(),
            namespace: item.namespace.clone(),
        });
        let references: Vec<_> = references.collect();
        let call = Apply {
            actor: principal.actor(),
            confined_to: principal.cluster().to_owned(),
            traceparent: principal.traceparent.clone(),
            items,
        };
        let applied =
            if dry_run { self.db.dry_run(project, call).await? } else { self.writer.call(project, call).await? };

        let results = references.into_iter().zip(&applied.outcomes).enumerate().map(|(index, (reference, &(outcome, revision)))| {
            let refuse = |reason: Reason, field: &str, why: String| {
                let message = format!("{} {}: {why}", reference.kind.to_lowercase(), quoted(&reference.name));
                Err(reason.with_fields(message, [(format!("resources[{index}].{field}"), why)]))
            };
            let outcome = match outcome {
                Outcome::Created => applied::Outcome::Created,
                Outcome::Updated => applied::Outcome::Updated,
                Outcome::Unchanged => applied::Outcome::Unchanged,
                Outcome::Conflict => {
                    return refuse(Reason::Conflict, "metadata.revision", format!("conflict: it has changed, and its revision is now {revision}; get it again, or leave the revision out"));
                }
                Outcome::Missing if reference.kind != Kind::Machine.as_str() => return refuse(Reason::NotFound, "metadata.name", "it does not exist, or no longer does".into()),
                Outcome::Missing => return refuse(Reason::NotFound, "metadata.name", "no such machine has joined; see `outrigger join-token create --help`".into()),
                Outcome::Immutable => return refuse(Reason::Refused, "spec", "a run's spec never changes; give the new run another name".into()),
                Outcome::Forbidden => return Err(principal.out_of_cluster()),
            };
            Ok(v1::Applied { reference: Some(reference), outcome: outcome.into(), revision })
        });
        let results = results.collect::<Result<Vec<_>, _>>()?;
        if !dry_run {
            let created =
                needs.into_iter().zip(&results).filter(|(_, result)| result.outcome() == applied::Outcome::Created);
            self.placer.queued(created.filter_map(|(need, _)| need), applied.at);
        }
        Ok(results)
    }
}

#[tonic::async_trait]
impl ResourceService for Control {
    async fn apply(&self, request: Request<ApplyRequest>) -> Result<Response<ApplyResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ApplyRequest { project, resources, dry_run, create_only, update_only, replace } = request.into_inner();
        let project = principal.may(Action::WriteInCluster, &project)?;
        let mode = match (create_only, update_only) {
            (true, true) => return Err(Reason::Invalid.status("an apply cannot both only create and only update")),
            (true, false) => Mode::Create,
            (false, true) => Mode::Update,
            (false, false) if replace => Mode::Replace,
            (false, false) => Mode::Put,
        };
        let results = self.apply_all(&principal, project, &resources, mode, dry_run).await?;
        Ok(Response::new(ApplyResponse { results }))
    }

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<GetResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let (filter, found) = self.resolve(&principal, Action::Read, request.into_inner().reference).await?;
        let resource = crate::runs::present(&self.db, &filter, vec![found]).await?.pop();
        Ok(Response::new(GetResponse { resource }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ListRequest { filter, page_size, page_token, phase, machine } = request.into_inner();
        let filter = filter.unwrap_or_default();
        let filter = filter_for(&principal, principal.may(Action::Read, &filter.project)?, filter)?;
        let filter = narrow_runs(filter, &phase, machine)?;
        let (cursor, after): (String, After) = if page_token.is_empty() {
            (self.db.head(&filter.project).await?.encode(), After::default())
        } else {
            let read =
                BASE64URL_NOPAD.decode(page_token.as_bytes()).ok().and_then(|json| serde_json::from_slice(&json).ok());
            read.filter(|(_, after): &(_, After)| after.is_sound())
                .ok_or_else(|| Reason::Invalid.status("that is not a page token; take one from a list"))?
        };
        let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(LARGEST_PAGE) };
        let page = self.db.list(&filter, &after, size as usize).await?;
        let next = page
            .next
            .map(|after| BASE64URL_NOPAD.encode(outrigger_model::kinds::to_json(&(&cursor, after)).as_bytes()));
        let resources = crate::runs::present(&self.db, &filter, page.resources).await?;
        Ok(Response::new(ListResponse { resources, next_page_token: next.unwrap_or_default(), cursor }))
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Result<Response<DeleteResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let reference = request.into_inner().reference;
        if let Some(resource) = self.second_delete(&principal, &reference).await? {
            return Ok(Response::new(DeleteResponse { resource: Some(resource) }));
        }
        let (Filter { project, kind, .. }, found) = self.resolve(&principal, Action::WriteInCluster, reference).await?;
        admit::may_write(&principal, kind, &found.scope)?;
        if kind == Kind::Machine {
            // Deleting a machine revokes it.
            principal.may(Action::Administer, "")?;
        }
        if kind == Kind::Architecture {
            return Ok(Response::new(DeleteResponse {
                resource: Some(self.delete_architecture(&principal, &project, found).await?),
            }));
        }
        if kind == Kind::RemediationPolicy {
            crate::architectures::decisions::check_delete(&self.db, &principal, &project, &found).await?;
        }
        if kind == Kind::Cluster {
            self.clear_mirror(&project, &found.name).await?;
        }
        let deleted = self
            .db
            .delete(&project, kind, &found, &principal.actor())
            .await?
            .ok_or_else(|| not_found(kind, &found.name))?;
        Ok(Response::new(DeleteResponse { resource: Some(deleted.into_wire(&project)) }))
    }
}
