//! Ticking architectures, deciding on their plans, reading their receipts, and moving their states.

use std::time::SystemTime;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use outrigger_proto::v1::{
    ApproveRequest, ExportReceiptsRequest, ListStatesRequest, PullStateRequest, PushStateRequest, ReceiptKeysRequest,
    ReconcileRequest, RejectRequest, StateVersion, UploadStateRequest,
    architecture_service_client::ArchitectureServiceClient,
};

use crate::{Client, Error, Reference, Result, answer};

impl Client {
    /// Has an architecture tick at once. It does not wait for that.
    pub async fn reconcile(&self, architecture: &Reference) -> Result<()> {
        self.reconcile_timed(architecture).await.map(drop)
    }

    /// The same. That tick has ended once `status.lastTickBeganAt` is no earlier than the time that this gives.
    pub async fn reconcile_timed(&self, architecture: &Reference) -> Result<SystemTime> {
        let request = self.request(ReconcileRequest { architecture: self.reference(architecture) });
        let asked = answer(ArchitectureServiceClient::new(self.control()).reconcile(request)).await?.time;
        asked.and_then(|time| time.try_into().ok()).ok_or_else(|| Error::unreachable("its answer has no time"))
    }

    /// Lets the plan with this id be applied, and no other.
    pub async fn approve(&self, architecture: &Reference, plan: &str) -> Result<()> {
        let request =
            self.request(ApproveRequest { architecture: self.reference(architecture), plan: plan.to_owned() });
        answer(ArchitectureServiceClient::new(self.control()).approve(request)).await.map(drop)
    }

    /// Leaves the plan with this id standing.
    pub async fn reject(&self, architecture: &Reference, plan: &str) -> Result<()> {
        let request = self.request(RejectRequest { architecture: self.reference(architecture), plan: plan.to_owned() });
        answer(ArchitectureServiceClient::new(self.control()).reject(request)).await.map(drop)
    }

    /// The lines of an export: all its receipts, and then a signed head.
    pub async fn receipts(&self, architecture: &Reference) -> Result<BoxStream<'static, Result<String>>> {
        let request = self.request(ExportReceiptsRequest { after: 0, architecture: self.reference(architecture) });
        let pages = answer(ArchitectureServiceClient::new(self.control()).export_receipts(request)).await?;
        Ok(pages.err_into::<crate::Error>().map_ok(|page| stream::iter(page.lines).map(Ok)).try_flatten().boxed())
    }

    /// The versions of its state that control has, the newest first.
    pub async fn states(&self, architecture: &Reference) -> Result<Vec<StateVersion>> {
        let request = self.request(ListStatesRequest { architecture: self.reference(architecture) });
        Ok(answer(ArchitectureServiceClient::new(self.control()).list_states(request)).await?.versions)
    }

    /// One version of its state, or else the latest. It needs the role owner.
    pub async fn pull_state(&self, architecture: &Reference, version: Option<u64>) -> Result<(StateVersion, Vec<u8>)> {
        let request = self.request(PullStateRequest {
            architecture: self.reference(architecture),
            version: version.unwrap_or_default(),
        });
        let mut parts = answer(ArchitectureServiceClient::new(self.control()).pull_state(request)).await?;
        let (mut version, mut state) = (None, Vec::new());
        while let Some(part) = parts.message().await? {
            version = version.or(part.version);
            state.extend_from_slice(&part.data);
        }
        let version = version.filter(|version| version.bytes == state.len() as u64);
        Ok((version.ok_or_else(|| Error::unreachable("the state was cut short on its way"))?, state))
    }

    /// Makes this its state, and gives the number of that version. With `force`, its lineage and serial are not checked.
    pub async fn push_state(&self, architecture: &Reference, state: Vec<u8>, force: bool) -> Result<u64> {
        let digest = outrigger_identity::sha256_hex(&state);
        let upload = |part| async move {
            let request =
                self.request(UploadStateRequest { architecture: self.reference(architecture), part: Some(part) });
            answer(ArchitectureServiceClient::new(self.control()).upload_state(request))
                .await
                .map(|answer| answer.stored)
        };
        outrigger_proto::put_blob(&digest, &state.into(), upload).await?;
        let request = self.request(PushStateRequest { architecture: self.reference(architecture), digest, force });
        Ok(answer(ArchitectureServiceClient::new(self.control()).push_state(request)).await?.version)
    }

    /// The Ed25519 public keys that sign receipts, or ever have.
    pub async fn receipt_keys(&self) -> Result<Vec<Vec<u8>>> {
        let keys =
            answer(ArchitectureServiceClient::new(self.control()).receipt_keys(self.request(ReceiptKeysRequest {})))
                .await?
                .keys;
        Ok(keys.into_iter().map(Into::into).collect())
    }
}
