//! Moving blobs straight to and from control, for an attempt that this machine holds.

use std::time::{Duration, Instant};

use bytes::Bytes;
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{Fence, GetBlobRequest, PutBlobRequest, blob_service_client::BlobServiceClient};
use tonic::{Response, Status, transport::Channel};

use crate::{Error, Machine};

/// For each part, with all its tries.
const PATIENCE: Duration = Duration::from_secs(120);
const WINDOW_BYTES: u32 = 2 * 1024 * 1024;

impl Machine {
    fn blobs(&self) -> Result<BlobServiceClient<Channel>, Error> {
        self.dial(PeerRole::Control, Some(WINDOW_BYTES)).map(BlobServiceClient::new)
    }

    async fn persist<T, F>(&self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (began, mut backoff) = (Instant::now(), self.backoff());
        loop {
            let answer = tokio::time::timeout(PATIENCE, call()).await;
            let answer = answer.unwrap_or_else(|_| Err(Status::unavailable("control did not answer")));
            match answer.map_err(|status| Error::of_call(&status, "control does not know this machine")) {
                Err(Error::Unreachable(_)) if began.elapsed() < PATIENCE => backoff.wait().await,
                answer => return answer.map(Response::into_inner),
            }
        }
    }

    pub async fn put_blob(&self, fence: Option<Fence>, digest: &str, blob: &Bytes) -> Result<(), Error> {
        let client = &self.blobs()?;
        outrigger_proto::put_blob(digest, blob, |part| async move {
            let request = &PutBlobRequest { fence, part: Some(part) };
            Ok(self.persist(|| async move { client.clone().put_blob(request.clone()).await }).await?.stored)
        })
        .await
    }

    /// The caller checks the digest.
    pub async fn get_blob(&self, fence: Option<Fence>, digest: &str, bytes: u64) -> Result<Vec<u8>, Error> {
        let (client, mut blob) = (&self.blobs()?, Vec::new());
        while (blob.len() as u64) < bytes {
            let request = &GetBlobRequest { fence, digest: digest.to_owned(), offset: blob.len() as u64 };
            let part = self.persist(|| async move { client.clone().get_blob(request.clone()).await }).await?;
            blob.extend_from_slice(&part.data);
        }
        Ok(blob)
    }
}
