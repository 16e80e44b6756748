//! Resources of any kind. The feature checks the right to each, once it knows the kind and the cluster.

use outrigger_db::apply::Mode;
use outrigger_proto::{
    Reason,
    v1::{resource_service_server::ResourceService, *},
};
use tonic::{Request, Response, Status};

use super::{Api, concerns};
use crate::{
    authz::{Target, Verb, allows, authorise},
    features::resources,
};

#[tonic::async_trait]
impl ResourceService for Api {
    async fn apply(&self, request: Request<ApplyRequest>) -> Result<Response<ApplyResponse>, Status> {
        let is_plain = |resource: &Resource| resource.kind.parse().is_ok_and(outrigger_model::Kind::is_free_form);
        let only_writes = request.get_ref().set.is_empty() && !request.get_ref().preview;
        let subject = match only_writes && request.get_ref().resources.iter().all(is_plain) {
            true => self.auth.lately_of(&request).await?,
            false => self.auth.of(&request).await?,
        };
        if let [only] = &request.get_ref().resources[..] {
            only.metadata.iter().for_each(|metadata| concerns(&request, &only.kind, &metadata.name));
        }
        let ApplyRequest {
            project,
            resources,
            dry_run,
            create_only,
            update_only,
            replace,
            set,
            find_absent,
            preview,
            take_over,
        } = request.into_inner();
        let first = resources.first().and_then(|first| first.kind.parse().ok());
        // A refusal names the kind, if that can be read.
        let target = first
            .filter(|_| !allows(&subject, Verb::Apply, Target::AnyKind.of("").some()))
            .map_or(Target::AnyKind, Target::Kind);
        let project = authorise(&subject, Verb::Apply, target.of(&project).some())?;
        let mode = match (create_only, update_only) {
            (true, true) => return Err(Reason::Invalid.status("an apply cannot both only create and only update")),
            (true, false) => Mode::Create,
            (false, true) => Mode::Update,
            (false, false) if replace => Mode::Replace,
            (false, false) => Mode::Put,
        };
        let options = resources::Options { mode, dry_run, set: &set, find_absent, preview, take_over };
        self.resources.apply(&subject, project, &resources, options).await.map(Response::new)
    }

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<GetResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        request.get_ref().reference.iter().for_each(|it| concerns(&request, &it.kind, &it.name));
        let resource =
            resources::get(&self.context.db, &subject, request.into_inner().reference.unwrap_or_default()).await?;
        Ok(Response::new(GetResponse { resource: Some(resource) }))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        resources::list(&self.context.db, &subject, request.into_inner()).await.map(Response::new)
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Result<Response<DeleteResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        request.get_ref().reference.iter().for_each(|it| concerns(&request, &it.kind, &it.name));
        let reference = request.into_inner().reference.unwrap_or_default();
        let resource = match self.architectures.approve_destroy(&subject, &reference).await? {
            Some(resource) => resource,
            None => {
                let (filter, found) = self.resources.deletable(&subject, reference, "").await?;
                self.resources.delete(&subject, &filter, found).await?
            }
        };
        Ok(Response::new(DeleteResponse { resource: Some(resource) }))
    }

    async fn withdraw(&self, request: Request<WithdrawRequest>) -> Result<Response<DeleteResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        request.get_ref().reference.iter().for_each(|it| concerns(&request, &it.kind, &it.name));
        let WithdrawRequest { reference, set } = request.into_inner();
        let (filter, found) = self.resources.deletable(&subject, reference.unwrap_or_default(), &set).await?;
        let resource = match self.architectures.withdraw(&subject, &filter, &found).await? {
            Some(resource) => resource,
            None => self.resources.delete(&subject, &filter, found).await?,
        };
        Ok(Response::new(DeleteResponse { resource: Some(resource) }))
    }
}
