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
        runs.first().iter().for_each(|run| concerns(&request, "Job", &run.job));
        let is_of_job = runs.first().is_some_and(|run| !run.job.is_empty());
        let (verb, kind) = if is_of_job { (Verb::Start, Kind::Job) } else { (Verb::Run, Kind::Machine) };
        let project = authorise(&subject, verb, Target::Kind(kind).of(project).some())?;
        Ok(Response::new(SubmitResponse { runs: self.runs.submit(&subject, project, runs).await? }))
    }

    async fn retry(&self, request: Request<RetryRequest>) -> Result<Response<RetryResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RetryRequest { project, run, failed, idempotency_key } = request.get_ref();
        concerns(&request, "Run", run);
        let project = authorise(&subject, Verb::Run, Target::Kind(Kind::Machine).of(project).some())?;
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

    type LogsStream = Replies<LogsResponse>;

    async fn logs(&self, request: Request<LogsRequest>) -> Result<Response<Self::LogsStream>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Run", &request.get_ref().run);
        self.runs.logs(subject, request.into_inner()).await.map(Response::new)
    }
}
