//! The state of the services.

use std::time::Duration;

use outrigger_identity::PeerRole;
use outrigger_proto::v1::{
    ProbeRequest, StatusRequest, probe_service_client::ProbeServiceClient, system_service_client::SystemServiceClient,
};

use crate::{Client, Error, Result, ServiceState, ServiceStatus, answer, dial};

const PATIENCE: Duration = Duration::from_secs(4);

async fn soon<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(|_| Err(Error::unreachable("it did not answer")))
}

impl Client {
    /// The four services, with their evidence. While control cannot say, each is asked itself, and gives no evidence.
    pub async fn status(&self) -> Result<Vec<ServiceStatus>> {
        match soon(answer(SystemServiceClient::new(self.control()).status(self.request(StatusRequest {})))).await {
            Err(error) if error.is_transient() => {
                let endpoints = &self.config().endpoints;
                let addresses = [&endpoints.control, &endpoints.worker_ingress, &endpoints.node_edge, &endpoints.watch];
                Ok(futures::future::join_all(
                    PeerRole::SERVICES.into_iter().zip(addresses).map(|(role, address)| self.probe(role, address)),
                )
                .await)
            }
            response => Ok(response?.services),
        }
    }

    async fn probe(&self, role: PeerRole, address: &str) -> ServiceStatus {
        let probe =
            async { answer(ProbeServiceClient::new(dial(self.config(), role, address)?).probe(ProbeRequest {})).await };
        match soon(probe).await {
            Ok(response) => response.status.unwrap_or_default(),
            Err(error) => ServiceStatus {
                service: role.to_string(),
                state: ServiceState::Stopped.into(),
                reason: error.to_string(),
                ..ServiceStatus::default()
            },
        }
    }
}
