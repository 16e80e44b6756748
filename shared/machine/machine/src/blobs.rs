//! Moving blobs straight to and from control, for an attempt that this machine holds.

use std::time::{Duration, Instant};

use bytes::Bytes;
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{Fence, GetBlobRequest, PutBlobRequest, blob_service_client::BlobServiceClient};
use parking_lot::Mutex;
use tonic::{Response, Status, transport::Channel};

use crate::{Error, Machine, Outage};

/// For each part, with all its tries.
const PATIENCE: Duration = Duration::from_secs(120);
const WINDOW_BYTES: u32 = 2 * 1024 * 1024;

type Client = BlobServiceClient<Channel>;

/// The connection of one transfer.
struct Transfer<'a> {
    machine: &'a Machine,
    client: Mutex<Option<Client>>,
}

impl Transfer<'_> {
    /// It dials anew after a failure, since the machine may have a new certificate by then.
    async fn call<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (began, mut backoff, mut outage) = (Instant::now(), self.machine.backoff(), Outage::default());
        loop {
            let kept = self.client.lock().take();
            let client = match kept {
                Some(client) => client,
                None => Client::new(self.machine.dial(PeerRole::Control, Some(WINDOW_BYTES))?),
            };
            let answer = tokio::time::timeout(PATIENCE, call(client.clone())).await;
            let answer = answer.unwrap_or_else(|_| Err(Status::unavailable("control did not answer")));
            // A machine whose clock is behind learns only from a refusal that its certificate has expired.
            if let Err(status) = &answer {
                self.machine.refresh_after(&status.clone().into(), &mut outage).await;
            }
            match answer.map_err(|status| Error::of_call(&status, "control does not know this machine")) {
                Err(Error::Unreachable(_)) if began.elapsed() < PATIENCE => backoff.wait().await,
                answer => {
                    *self.client.lock() = Some(client);
                    return answer.map(Response::into_inner);
                }
            }
        }
    }
}

impl Machine {
    fn transfer(&self) -> Transfer<'_> {
        Transfer { machine: self, client: Mutex::default() }
    }

    pub async fn put_blob(&self, fence: Option<Fence>, digest: &str, blob: &Bytes) -> Result<(), Error> {
        let transfer = &self.transfer();
        outrigger_proto::put_blob(digest, blob, |part| async move {
            let request = &PutBlobRequest { fence, part: Some(part) };
            Ok(transfer.call(|mut client| async move { client.put_blob(request.clone()).await }).await?.stored)
        })
        .await
    }

    /// The caller checks the digest.
    pub async fn get_blob(&self, fence: Option<Fence>, digest: &str, bytes: u64) -> Result<Vec<u8>, Error> {
        let (transfer, mut blob) = (self.transfer(), Vec::new());
        while (blob.len() as u64) < bytes {
            let request = &GetBlobRequest { fence, digest: digest.to_owned(), offset: blob.len() as u64 };
            let part = transfer.call(|mut client| async move { client.get_blob(request.clone()).await }).await?;
            blob.extend_from_slice(&part.data);
        }
        Ok(blob)
    }
}
