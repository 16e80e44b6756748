//! Moving blobs straight to and from control, for an attempt that this machine holds.

use std::time::{Duration, Instant};

use bytes::Bytes;
use outrigger_identity::PeerRole;
use outrigger_proto::v1::{Fence, GetBlobRequest, PutBlobRequest, blob_service_client::BlobServiceClient};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tonic::{Response, Status, transport::Channel};

use crate::{Error, Machine, Outage};

/// For one try of a part, and by default for all.
const PATIENCE: Duration = Duration::from_secs(120);
const TROUBLE_AFTER: Duration = Duration::from_secs(15);
const WINDOW_BYTES: u32 = 2 * 1024 * 1024;

/// Control takes only so much from one machine at once, so further parts wait here, in order.
static PARTS_UNDER_WAY: Semaphore = Semaphore::const_new(16);

type Client = BlobServiceClient<Channel>;

/// The connection of one transfer.
pub struct Transfer<'a> {
    machine: &'a Machine,
    client: Mutex<Option<Client>>,
    /// For each part, with all its tries.
    pub patience: Duration,
    /// Why a part has not got through for a while.
    pub trouble: watch::Sender<String>,
}

impl Transfer<'_> {
    /// It dials anew after a failure, since the machine may have a new certificate by then.
    pub(crate) async fn call<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (mut began, mut backoff, mut outage) = (Instant::now(), self.machine.backoff(), Outage::default());
        loop {
            let asked = Instant::now();
            let turn = PARTS_UNDER_WAY.acquire().await;
            began += asked.elapsed();
            let kept = self.client.lock().take();
            let client = match kept {
                Some(client) => client,
                None => Client::new(self.machine.dial(PeerRole::Control, Some(WINDOW_BYTES))?),
            };
            let answer = tokio::time::timeout(PATIENCE, call(client.clone())).await;
            drop(turn);
            let answer = answer.unwrap_or_else(|_| Err(Status::unavailable("control did not answer")));
            // A machine whose clock is behind learns only from a refusal that its certificate has expired.
            if let Err(status) = &answer {
                self.machine.refresh_after(&status.clone().into(), &mut outage).await;
            }
            match answer.map_err(|status| Error::of_call(&status, "control does not know this machine")) {
                Err(Error::Unreachable(why)) if began.elapsed() < self.patience.max(PATIENCE) => {
                    if began.elapsed() > TROUBLE_AFTER {
                        self.trouble.send_replace(why);
                    }
                    backoff.wait().await
                }
                answer => {
                    *self.client.lock() = Some(client);
                    return answer.map(Response::into_inner);
                }
            }
        }
    }
}

impl Machine {
    pub fn transfer(&self) -> Transfer<'_> {
        Transfer { machine: self, client: Mutex::default(), patience: PATIENCE, trouble: Default::default() }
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
