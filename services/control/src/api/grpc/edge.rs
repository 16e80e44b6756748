//! What an edge calls.

use outrigger_proto::internal::v1::{
    LinkRequest, LinkResponse, RecordRequest, RecordResponse, edge_service_server::EdgeService,
};
use outrigger_runtime::grpc::Replies;
use tonic::{Request, Response, Status, Streaming};

use super::Api;

#[tonic::async_trait]
impl EdgeService for Api {
    async fn record(&self, request: Request<RecordRequest>) -> Result<Response<RecordResponse>, Status> {
        self.nodes.record(request.into_inner()).await?;
        Ok(Response::new(RecordResponse {}))
    }

    type LinkStream = Replies<LinkResponse>;

    async fn link(&self, request: Request<Streaming<LinkRequest>>) -> Result<Response<Self::LinkStream>, Status> {
        Ok(Response::new(self.nodes.link(request.into_inner())))
    }
}
