//! An architecture's plans, receipts and states. The feature checks the right to each, as it finds the architecture.

use outrigger_model::Kind;
use outrigger_proto::v1::{architecture_service_server::ArchitectureService, *};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status};

use super::Api;
use crate::authz::{Target, Verb, authorise};

#[tonic::async_trait]
impl ArchitectureService for Api {
    async fn reconcile(&self, request: Request<ReconcileRequest>) -> Result<Response<ReconcileResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let time = self.architectures.reconcile(&subject, request.into_inner().architecture).await?;
        Ok(Response::new(ReconcileResponse { time: Some(time.into()) }))
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> Result<Response<ApproveResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let ApproveRequest { architecture, plan } = request.into_inner();
        self.architectures.decide(&subject, architecture, true, &plan).await?;
        Ok(Response::new(ApproveResponse {}))
    }

    async fn reject(&self, request: Request<RejectRequest>) -> Result<Response<RejectResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RejectRequest { architecture, plan } = request.into_inner();
        self.architectures.decide(&subject, architecture, false, &plan).await?;
        Ok(Response::new(RejectResponse {}))
    }

    type ExportReceiptsStream = Replies<ExportReceiptsResponse>;

    async fn export_receipts(
        &self,
        request: Request<ExportReceiptsRequest>,
    ) -> Result<Response<Self::ExportReceiptsStream>, Status> {
        let subject = self.auth.of(&request).await?;
        let ExportReceiptsRequest { architecture, after } = request.into_inner();
        self.architectures.export_receipts(&subject, architecture, after).await.map(Response::new)
    }

    async fn receipt_keys(
        &self,
        request: Request<ReceiptKeysRequest>,
    ) -> Result<Response<ReceiptKeysResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Get, Target::Kind(Kind::Architecture).of("").some())?;
        Ok(Response::new(ReceiptKeysResponse { keys: self.architectures.receipt_keys().await?.into_iter().collect() }))
    }

    async fn list_states(&self, request: Request<ListStatesRequest>) -> Result<Response<ListStatesResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let versions = self.architectures.list_versions(&subject, request.into_inner().architecture).await?;
        Ok(Response::new(ListStatesResponse { versions }))
    }

    type PullStateStream = Replies<PullStateResponse>;

    async fn pull_state(&self, request: Request<PullStateRequest>) -> Result<Response<Self::PullStateStream>, Status> {
        let subject = self.auth.of(&request).await?;
        let PullStateRequest { architecture, version } = request.into_inner();
        self.architectures.pull(&subject, architecture, version).await.map(Response::new)
    }

    async fn upload_state(
        &self,
        request: Request<UploadStateRequest>,
    ) -> Result<Response<UploadStateResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let UploadStateRequest { architecture, part } = request.into_inner();
        let stored =
            self.architectures.upload(&subject, architecture.unwrap_or_default(), part.unwrap_or_default()).await?;
        Ok(Response::new(UploadStateResponse { stored }))
    }

    async fn push_state(&self, request: Request<PushStateRequest>) -> Result<Response<PushStateResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let PushStateRequest { architecture, digest, force } = request.into_inner();
        let version = self.architectures.push(&subject, architecture.unwrap_or_default(), &digest, force).await? as u64;
        Ok(Response::new(PushStateResponse { version }))
    }
}
