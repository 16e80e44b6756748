//! What a cluster's operator calls. Its token always has a cluster.

use outrigger_proto::v1::{mirror_service_server::MirrorService, *};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{Target, Verb, authorise},
    features::{kubectl, mirror},
};

#[tonic::async_trait]
impl MirrorService for Api {
    async fn report(&self, request: Request<ReportRequest>) -> Result<Response<ReportResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Apply, Target::Mirror.within(subject.cluster()))?;
        mirror::report(&self.context, &self.auth, &subject, request.get_ref()).await.map(Response::new)
    }

    async fn certify_node(
        &self,
        request: Request<CertifyNodeRequest>,
    ) -> Result<Response<CertifyNodeResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Apply, Target::Mirror.within(subject.cluster()))?;
        let membership = self.members.certify_operator(&subject, &request.get_ref().certificate_request)?;
        Ok(Response::new(CertifyNodeResponse { membership: Some(membership) }))
    }

    async fn admit_caller(
        &self,
        request: Request<AdmitCallerRequest>,
    ) -> Result<Response<AdmitCallerResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Apply, Target::Mirror.within(subject.cluster()))?;
        kubectl::admit(&self.context, &self.auth, &subject, request.into_inner()).await.map(Response::new)
    }

    async fn write(&self, request: Request<WriteRequest>) -> Result<Response<WriteResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Apply, Target::Mirror.within(subject.cluster()))?;
        let refusals = mirror::write(&self.context, project, subject.cluster(), request.into_inner()).await?;
        Ok(Response::new(WriteResponse { refusals }))
    }

    async fn list_digests(
        &self,
        request: Request<ListDigestsRequest>,
    ) -> Result<Response<ListDigestsResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Get, Target::Mirror.within(subject.cluster()))?;
        let objects = mirror::digests(&self.context.db, project, subject.cluster(), request.get_ref()).await?;
        Ok(Response::new(ListDigestsResponse { objects }))
    }

    async fn list_kinds(&self, request: Request<ListKindsRequest>) -> Result<Response<ListKindsResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Get, Target::Mirror.within(subject.cluster()))?;
        Ok(Response::new(ListKindsResponse {
            kinds: self.context.db.mirrored_kinds(project, subject.cluster()).await?,
        }))
    }
}
