//! What an edge calls.

use outrigger_proto::internal::v1::{
    FollowCertificatesRequest, FollowCertificatesResponse, GetChallengeRequest, GetChallengeResponse,
    GetSpendingRequest, GetSpendingResponse, LinkRequest, LinkResponse, RecordRequest, RecordResponse,
    edge_service_server::EdgeService,
};
use outrigger_proto::{Reason, time::millis};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status, Streaming};

use super::Api;

#[tonic::async_trait]
impl EdgeService for Api {
    async fn record(&self, request: Request<RecordRequest>) -> Result<Response<RecordResponse>, Status> {
        self.nodes.record(request.into_inner()).await?;
        Ok(Response::new(RecordResponse {}))
    }

    async fn get_spending(
        &self,
        request: Request<GetSpendingRequest>,
    ) -> Result<Response<GetSpendingResponse>, Status> {
        let found = self.context.db.spending(&request.get_ref().token).await?;
        let (tokens, left) = found.ok_or_else(|| Reason::NotFound.status("no such token has a budget"))?;
        Ok(Response::new(GetSpendingResponse { tokens, renews_in_ms: millis(left) }))
    }

    type FollowCertificatesStream = Replies<FollowCertificatesResponse>;

    async fn follow_certificates(
        &self,
        request: Request<FollowCertificatesRequest>,
    ) -> Result<Response<Self::FollowCertificatesStream>, Status> {
        let own = Some(request.into_inner().own.to_vec()).filter(|own| !own.is_empty());
        Ok(Response::new(self.certificates.clone().follow(own.map(Into::into))))
    }

    async fn get_challenge(
        &self,
        request: Request<GetChallengeRequest>,
    ) -> Result<Response<GetChallengeResponse>, Status> {
        let digest = self.context.db.challenge(&request.get_ref().name).await?;
        Ok(Response::new(GetChallengeResponse { digest: digest.unwrap_or_default().into() }))
    }

    type LinkStream = Replies<LinkResponse>;

    async fn link(&self, request: Request<Streaming<LinkRequest>>) -> Result<Response<Self::LinkStream>, Status> {
        Ok(Response::new(self.nodes.link(request.into_inner())))
    }
}
