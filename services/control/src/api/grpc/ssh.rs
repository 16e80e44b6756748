//! ssh: certificates for people, and sessions for the machine that shows its own.

use outrigger_proto::v1::{ssh_service_server::SshService, *};
use outrigger_runtime::grpc::peer;
use tonic::{Request, Response, Status};

use super::{Api, concerns};
use crate::features::ssh;

#[tonic::async_trait]
impl SshService for Api {
    async fn grant_ssh(&self, request: Request<GrantSshRequest>) -> Result<Response<GrantSshResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        concerns(&request, "Machine", &request.get_ref().machine);
        ssh::grant(&self.context, &subject, request.get_ref()).await.map(Response::new)
    }

    async fn begin_session(
        &self,
        request: Request<BeginSessionRequest>,
    ) -> Result<Response<BeginSessionResponse>, Status> {
        ssh::begin_session(&self.context, &self.auth, peer(&request)?.uid, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn record_sessions(
        &self,
        request: Request<RecordSessionsRequest>,
    ) -> Result<Response<RecordSessionsResponse>, Status> {
        let stops =
            ssh::record_sessions(&self.context, &self.auth, peer(&request)?.uid, request.into_inner().sessions).await?;
        Ok(Response::new(RecordSessionsResponse { stops }))
    }
}
