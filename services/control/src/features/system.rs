//! The other three services, as control reaches them.

use std::time::Duration;

use outrigger_identity::PeerRole;
use outrigger_proto::v1::{
    ProbeRequest, ServiceStatus, probe_service_client::ProbeServiceClient, service_status::State,
};
use outrigger_runtime::Credentials;
use tonic::transport::Channel;

use crate::config::Config;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Channels to the other three services.
pub struct Services(Vec<(PeerRole, Channel)>);

impl Services {
    pub fn new(credentials: &Credentials, config: &Config) -> anyhow::Result<Self> {
        let (peers, advertised) = (&config.peers, &config.advertise);
        let addresses = [
            (PeerRole::WorkerIngress, peers.worker_ingress.as_ref().unwrap_or(&advertised.worker_ingress)),
            (PeerRole::NodeEdge, peers.node_edge.as_ref().unwrap_or(&advertised.node_edge)),
            (PeerRole::Watch, peers.watch.as_ref().unwrap_or(&advertised.watch)),
        ];
        addresses
            .into_iter()
            .map(|(role, address)| Ok((role, credentials.dial(role, address)?)))
            .collect::<anyhow::Result<_>>()
            .map(Self)
    }

    pub async fn statuses(&self) -> Vec<ServiceStatus> {
        futures::future::join_all(self.0.iter().map(probe)).await
    }

    /// To any replica of the edge.
    pub fn edge(&self) -> Channel {
        self.0[1].1.clone()
    }

    /// To any replica of watch.
    pub fn watch(&self) -> Channel {
        self.0[2].1.clone()
    }
}

async fn probe((role, channel): &(PeerRole, Channel)) -> ServiceStatus {
    let mut client = ProbeServiceClient::new(channel.clone());
    let reason = match tokio::time::timeout(PROBE_TIMEOUT, client.probe(ProbeRequest {})).await {
        Ok(Ok(response)) => {
            return ServiceStatus { service: role.to_string(), ..response.into_inner().status.unwrap_or_default() };
        }
        Ok(Err(status)) => outrigger_dial::explain(&status),
        Err(_) => format!("it did not answer within {PROBE_TIMEOUT:?}"),
    };
    ServiceStatus { service: role.to_string(), state: State::Stopped.into(), reason, ..ServiceStatus::default() }
}
