//! Ticking architectures, deciding on their plans, and reading their receipts.

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use outrigger_proto::v1::{
    ApproveRequest, ExportReceiptsRequest, ReceiptKeysRequest, ReconcileRequest, RejectRequest,
    architecture_service_client::ArchitectureServiceClient,
};

use crate::{Client, Reference, Result, answer};

impl Client {
    /// Has an architecture tick at once. It does not wait for that.
    pub async fn reconcile(&self, architecture: &Reference) -> Result<()> {
        let request = self.request(ReconcileRequest { architecture: self.reference(architecture) });
        answer(ArchitectureServiceClient::new(self.control()).reconcile(request)).await.map(drop)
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

    /// The Ed25519 public keys that sign receipts, or ever have.
    pub async fn receipt_keys(&self) -> Result<Vec<Vec<u8>>> {
        let keys =
            answer(ArchitectureServiceClient::new(self.control()).receipt_keys(self.request(ReceiptKeysRequest {})))
                .await?
                .keys;
        Ok(keys.into_iter().map(Into::into).collect())
    }
}
