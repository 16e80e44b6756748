//! The feed rows that this replica commits, passed straight to watch.

use outrigger_proto::{
    Reason,
    internal::v1::{FollowRowsRequest, FollowRowsResponse, feed_service_server::FeedService},
};
use outrigger_runtime::grpc::Replies;
use tokio_stream::{StreamExt, wrappers::BroadcastStream};
use tonic::{Request, Response, Status};

use super::Api;

#[tonic::async_trait]
impl FeedService for Api {
    type FollowRowsStream = Replies<FollowRowsResponse>;

    async fn follow_rows(
        &self,
        request: Request<FollowRowsRequest>,
    ) -> Result<Response<Self::FollowRowsStream>, Status> {
        let FollowRowsRequest { project, kind } = request.into_inner();
        let kind = kind.parse().map_err(|_| Reason::Invalid.status("there is no such kind"))?;
        let rows = BroadcastStream::new(self.context.db.fresh().follow(&project, kind));
        Ok(Response::new(Box::pin(rows.filter_map(|row| Some(Ok(FollowRowsResponse { row: row.ok()? }))))))
    }
}
