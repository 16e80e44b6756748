//! Standing orders, for the machine that shows its certificate; and daemons' logs, for people.

use outrigger_model::{DEFAULT_PROJECT, Kind};
use outrigger_proto::v1::{daemon_service_server::DaemonService, standing_service_server::StandingService, *};
use outrigger_runtime::grpc::{Replies, peer};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{self, Verb},
    features::{daemons, standing},
};

#[tonic::async_trait]
impl StandingService for Api {
    type FollowOrdersStream = Replies<OrdersUpdate>;

    async fn follow_orders(
        &self,
        request: Request<FollowOrdersRequest>,
    ) -> Result<Response<Replies<OrdersUpdate>>, Status> {
        Ok(Response::new(standing::follow_orders(&self.context, peer(&request)?.uid).await?))
    }

    async fn report_machine(
        &self,
        request: Request<ReportMachineRequest>,
    ) -> Result<Response<ReportMachineResponse>, Status> {
        Ok(Response::new(standing::record_report(&self.context, peer(&request)?.uid, request.into_inner()).await?))
    }

    async fn record_fired(
        &self,
        request: Request<RecordFiredRequest>,
    ) -> Result<Response<RecordFiredResponse>, Status> {
        let refusals = standing::record_fired(&self.context, peer(&request)?.uid, request.into_inner().runs).await?;
        Ok(Response::new(RecordFiredResponse { refusals }))
    }

    async fn append_daemon_log(
        &self,
        request: Request<AppendDaemonLogRequest>,
    ) -> Result<Response<AppendDaemonLogResponse>, Status> {
        standing::append_daemon_log(&self.context, peer(&request)?.uid, request.into_inner()).await?;
        Ok(Response::new(AppendDaemonLogResponse {}))
    }

    async fn get_program(&self, request: Request<GetProgramRequest>) -> Result<Response<GetBlobResponse>, Status> {
        let GetProgramRequest { digest, offset } = request.get_ref();
        standing::ordered_program(&self.context, peer(&request)?.uid, digest).await?;
        let data = self.context.blobs(DEFAULT_PROJECT).await?.part_at(digest, *offset).await?;
        Ok(Response::new(GetBlobResponse { data }))
    }
}

#[tonic::async_trait]
impl DaemonService for Api {
    async fn read_daemon_log(
        &self,
        request: Request<ReadDaemonLogRequest>,
    ) -> Result<Response<ReadDaemonLogResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let filter = authz::filter(&subject, Verb::Logs, Kind::Daemon, &request.get_ref().project)?;
        let chunks = daemons::read_log(&self.context.db, &filter, request.get_ref()).await?;
        Ok(Response::new(ReadDaemonLogResponse { chunks }))
    }
}
