//! Blobs, for the machine that holds the attempt which needs them.

use outrigger_proto::{
    Reason,
    v1::{blob_service_server::BlobService, *},
};
use outrigger_runtime::grpc;
use tonic::{Request, Response, Status};

use super::Api;

impl Api {
    /// The project of the attempt that the calling machine holds, and whether that may read this blob.
    async fn holder<T>(
        &self,
        request: &Request<T>,
        fence: Option<Fence>,
        digest: &str,
    ) -> Result<(String, bool), Status> {
        let (machine, Fence { run, token, .. }) = (grpc::peer(request)?.uid, fence.unwrap_or_default());
        let found = self.context.db.state_lease(machine, run, token, digest).await?;
        found.ok_or_else(|| Reason::NotFound.status("this machine does not hold that attempt"))
    }
}

#[tonic::async_trait]
impl BlobService for Api {
    async fn put_artifact(&self, request: Request<PutArtifactRequest>) -> Result<Response<PutBlobResponse>, Status> {
        let machine = grpc::peer(&request)?.uid;
        Ok(Response::new(PutBlobResponse { stored: self.artifacts.put(machine, request.into_inner()).await? }))
    }

    async fn list_inputs(
        &self,
        request: Request<ListInputsRequest>,
    ) -> Result<Response<ListArtifactsResponse>, Status> {
        let machine = grpc::peer(&request)?.uid;
        self.artifacts.inputs(machine, request.into_inner()).await.map(Response::new)
    }

    async fn get_input(&self, request: Request<GetInputRequest>) -> Result<Response<GetBlobResponse>, Status> {
        let machine = grpc::peer(&request)?.uid;
        Ok(Response::new(GetBlobResponse { data: self.artifacts.input(machine, request.into_inner()).await? }))
    }

    async fn put_blob(&self, request: Request<PutBlobRequest>) -> Result<Response<PutBlobResponse>, Status> {
        let (project, _) = self.holder(&request, request.get_ref().fence, "").await?;
        let stored = self.context.blobs(&project).await?.put(request.into_inner().part.unwrap_or_default()).await?;
        Ok(Response::new(PutBlobResponse { stored }))
    }

    async fn get_blob(&self, request: Request<GetBlobRequest>) -> Result<Response<GetBlobResponse>, Status> {
        let GetBlobRequest { fence, digest, offset } = request.get_ref();
        let (project, true) = self.holder(&request, *fence, digest).await? else {
            return Err(Reason::NotFound.status("that attempt has no such blob"));
        };
        Ok(Response::new(GetBlobResponse { data: self.context.blobs(&project).await?.part_at(digest, *offset).await? }))
    }
}
