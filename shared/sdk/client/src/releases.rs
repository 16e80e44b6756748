//! The agent programs that the server hands out.

use outrigger_proto::v1::{
    AddReleaseRequest, DeleteReleaseRequest, ListReleasesRequest, UploadReleaseRequest,
    release_service_client::ReleaseServiceClient,
};

use crate::{Client, Release, Result, Signed, answer};

impl Client {
    /// Stores a program. `signed` is its [`crate::Program`], signed by the release key. Says whether it is new.
    pub async fn add_release(&self, program: Vec<u8>, signed: Signed) -> Result<bool> {
        let upload = |part| async move {
            let request = self.request(UploadReleaseRequest { part: Some(part) });
            answer(ReleaseServiceClient::new(self.control()).upload_release(request)).await.map(|answer| answer.stored)
        };
        outrigger_proto::put_blob(&outrigger_identity::sha256_hex(&program), &program.into(), upload).await?;
        let request = self.request(AddReleaseRequest { program: Some(signed) });
        Ok(answer(ReleaseServiceClient::new(self.control()).add_release(request)).await?.is_new)
    }

    /// The latest to be added comes first.
    pub async fn releases(&self) -> Result<Vec<Release>> {
        let request = self.request(ListReleasesRequest {});
        Ok(answer(ReleaseServiceClient::new(self.control()).list_releases(request)).await?.releases)
    }

    /// Machines that run it go on doing so.
    pub async fn delete_release(&self, digest: &str) -> Result<()> {
        let request = self.request(DeleteReleaseRequest { digest: digest.to_owned() });
        answer(ReleaseServiceClient::new(self.control()).delete_release(request)).await.map(drop)
    }
}
