//! Logging in to machines.

use outrigger_proto::v1::{GrantSshRequest, ssh_service_client::SshServiceClient};

use crate::{Client, Result, SshGrant, answer};

impl Client {
    /// Has an Ed25519 key, as in a `.pub` file, certified for a machine's SSH server. An empty user is the first that the
    /// caller may be. An empty key gets no certificate, and only a caller that `connects` gets a token for the gateway.
    pub async fn grant_ssh(&self, machine: &str, user: &str, public_key: &str, connects: bool) -> Result<SshGrant> {
        let (machine, user, public_key) = (machine.into(), user.into(), public_key.into());
        let request = GrantSshRequest { project: self.project.clone(), machine, user, public_key, connects };
        answer(SshServiceClient::new(self.control()).grant_ssh(self.request(request))).await
    }
}
