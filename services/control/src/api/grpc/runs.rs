//! Starting, cancelling and retrying runs, and reading their output.

use outrigger_model::Kind;
use outrigger_proto::v1::{run_service_server::RunService, *};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status};

use super::{Api, concerns};
use crate::authz::{self, Target, Verb, authorise};

#[tonic::async_trait]
impl RunService for Api {
    async fn submit(&self, request: Request<SubmitRequest>) -> Result<Response<SubmitResponse>, Status> {
        let subject = self.auth.lately_of(&request).await?;
        let SubmitRequest { project, runs } = request.get_ref();
        let (verb, kind, name) = match runs.first() {
            Some(run) if !run.workflow.is_empty() => (Verb::Start, Kind::Workflow, &*run.workflow),
            Some(run) if !run.job.is_empty() => (Verb::Start, Kind::Job, &*run.job),
            _ => (Verb::Run, Kind::Machine, ""),
        };
        concerns(&request, kind.as_str(), name);
        let project = authorise(&subject, verb, Target::Kind(kind).of(project).some())?;
        Ok(Response::new(SubmitResponse { runs: self.runs.submit(&subject, project, runs).await? }))
    }

    async fn retry(&self, request: Request<RetryRequest>) -> Result<Response<RetryResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RetryRequest { project, run, failed, idempotency_key } = request.get_ref();
        concerns(&request, "Run", run);
        // The feature checks which of the two this run takes.
        let project = authorise(&subject, Verb::Start, Target::Kind(Kind::Workflow).of(project).some())
            .or_else(|_| authorise(&subject, Verb::Run, Target::Kind(Kind::Machine).of(project).some()))?;
        let run = self.runs.retry(&subject, project, run, *failed, idempotency_key).await?;
        Ok(Response::new(RetryResponse { run: Some(run) }))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Result<Response<CancelResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let CancelRequest { project, run } = request.get_ref();
        concerns(&request, "Run", run);
        let filter = authz::filter(&subject, Verb::Cancel, Kind::Run, project)?;
        Ok(Response::new(CancelResponse { run: Some(self.runs.cancel(&subject, &filter, run).await?) }))
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Result<Response<DecideResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let DecideRequest { project, run, .. } = request.get_ref();
        concerns(&request, "Run", run);
        authorise(&subject, Verb::Approve, Target::Kind(Kind::Run).of(project).some())
            .or_else(|_| authorise(&subject, Verb::Approve, Target::Kind(Kind::Workflow).of(project).some()))?;
        Ok(Response::new(DecideResponse { step: self.runs.decide(&subject, request.into_inner()).await? }))
    }

    async fn list_outputs(
        &self,
        request: Request<ListOutputsRequest>,
    ) -> Result<Response<ListOutputsResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Run", &request.get_ref().run);
        self.runs.outputs(&subject, request.into_inner()).await.map(Response::new)
    }

    async fn list_artifacts(
        &self,
        request: Request<ListArtifactsRequest>,
    ) -> Result<Response<ListArtifactsResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Run", &request.get_ref().run);
        self.runs.artifacts(&subject, request.into_inner()).await.map(Response::new)
    }

    type ReadArtifactStream = Replies<ReadArtifactResponse>;

    async fn read_artifact(
        &self,
        request: Request<ReadArtifactRequest>,
    ) -> Result<Response<Self::ReadArtifactStream>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Run", &request.get_ref().run);
        self.runs.read_artifact(subject, request.into_inner()).await.map(Response::new)
    }

    type LogsStream = Replies<LogsResponse>;

    async fn logs(&self, request: Request<LogsRequest>) -> Result<Response<Self::LogsStream>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Run", &request.get_ref().run);
        self.runs.logs(subject, request.into_inner()).await.map(Response::new)
    }
}
