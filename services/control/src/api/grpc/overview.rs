//! Counts for the console, and for whoever builds another.

use std::time::Duration;

use outrigger_dial::explain;
use outrigger_model::{Kind, names};
use outrigger_proto::{
    Reason,
    internal::v1::{LoadRequest, replica_service_client::ReplicaServiceClient},
    v1::{overview_service_server::OverviewService, *},
};
use tonic::{Request, Response, Status};

use super::Api;
use crate::authz::{self, Target, Verb, authorise};

const MAX_JOBS: usize = 100;
const EDGE_TIMEOUT: Duration = Duration::from_secs(3);

#[tonic::async_trait]
impl OverviewService for Api {
    async fn fleet(&self, request: Request<FleetRequest>) -> Result<Response<FleetResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let machines = authz::filter(&subject, Verb::Get, Kind::Machine, &request.get_ref().project)?;
        Ok(Response::new(FleetResponse { clusters: self.context.db.fleet(&machines).await? }))
    }

    async fn run_history(&self, request: Request<RunHistoryRequest>) -> Result<Response<RunHistoryResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let runs = authz::filter(&subject, Verb::Get, Kind::Run, &request.get_ref().project)?;
        let since = match request.get_ref().since_ms {
            0 => Duration::from_secs(86_400),
            millis @ 60_000..=2_678_400_000 => Duration::from_millis(millis),
            _ => return Err(Reason::Invalid.status("since must be from 1m to 31d")),
        };
        Ok(Response::new(self.context.db.run_history(&runs, since).await?))
    }

    async fn job_results(&self, request: Request<JobResultsRequest>) -> Result<Response<JobResultsResponse>, Status> {
        let (subject, JobResultsRequest { project, jobs }) = (self.auth.of(&request).await?, request.into_inner());
        let runs = authz::filter(&subject, Verb::Get, Kind::Run, &project)?;
        if jobs.len() > MAX_JOBS {
            return Err(Reason::Invalid.status(format!("{} jobs are more than the limit of {MAX_JOBS}", jobs.len())));
        }
        jobs.iter().try_for_each(|job| names::check_name(job)).map_err(|why| Reason::Invalid.status(why))?;
        Ok(Response::new(JobResultsResponse { jobs: self.context.db.job_results(&runs, jobs).await? }))
    }

    async fn provider_load(
        &self,
        request: Request<ProviderLoadRequest>,
    ) -> Result<Response<ProviderLoadResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Get, Target::Usage.of(&request.get_ref().project))?.to_owned();
        let mut edge = ReplicaServiceClient::new(self.services.edge());
        let why = match tokio::time::timeout(EDGE_TIMEOUT, edge.load(LoadRequest { project, forwarded: false })).await {
            Ok(Ok(load)) => return Ok(load),
            Ok(Err(status)) => explain(&status),
            Err(_) => "it did not answer".into(),
        };
        Err(Reason::ServiceUnavailable.status(format!("cannot ask the edge: {why}")))
    }
}
