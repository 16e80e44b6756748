//! The agent programs that the server hands out.

use outrigger_proto::v1::{release_service_server::ReleaseService, *};
use tonic::{Request, Response, Status};

use super::Api;
use crate::authz::{Target, Verb, authorise};

#[tonic::async_trait]
impl ReleaseService for Api {
    async fn upload_release(
        &self,
        request: Request<UploadReleaseRequest>,
    ) -> Result<Response<UploadReleaseResponse>, Status> {
        authorise(&self.auth.of(&request).await?, Verb::Apply, Target::Releases.of(""))?;
        let stored = self.releases.upload(request.into_inner().part.unwrap_or_default()).await?;
        Ok(Response::new(UploadReleaseResponse { stored }))
    }

    async fn add_release(&self, request: Request<AddReleaseRequest>) -> Result<Response<AddReleaseResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Apply, Target::Releases.of(""))?;
        let is_new = self.releases.add(&request.into_inner().program.unwrap_or_default(), &subject.actor()).await?;
        Ok(Response::new(AddReleaseResponse { is_new }))
    }

    async fn list_releases(
        &self,
        request: Request<ListReleasesRequest>,
    ) -> Result<Response<ListReleasesResponse>, Status> {
        authorise(&self.auth.of(&request).await?, Verb::Get, Target::Releases.of(""))?;
        Ok(Response::new(ListReleasesResponse { releases: self.releases.list().await? }))
    }

    async fn delete_release(
        &self,
        request: Request<DeleteReleaseRequest>,
    ) -> Result<Response<DeleteReleaseResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Delete, Target::Releases.of(""))?;
        self.releases.delete(&request.get_ref().digest, &subject.actor()).await?;
        Ok(Response::new(DeleteReleaseResponse {}))
    }
}
