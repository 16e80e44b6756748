//! The state of the installation, and its audit log.

use std::time::Duration;

use outrigger_identity::PeerRole;
use outrigger_model::{Action, names};
use outrigger_proto::Reason;
use outrigger_proto::v1::{
    AuditRequest, AuditResponse, ProbeRequest, ServiceStatus, StatusRequest, StatusResponse, UsageRequest,
    UsageResponse, probe_service_client::ProbeServiceClient, service_status::State,
    system_service_server::SystemService,
};
use outrigger_runtime::Credentials;
use tonic::{Request, Response, Status, transport::Channel};

use crate::{Config, Control};

const AUDIT_PAGE: u32 = 1000;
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

#[tonic::async_trait]
impl SystemService for Control {
    async fn audit(&self, request: Request<AuditRequest>) -> Result<Response<AuditResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let AuditRequest { project, before, page_size } = request.into_inner();
        let (before, size) = (
            if before == 0 { i64::MAX } else { before },
            if page_size == 0 { AUDIT_PAGE } else { page_size.min(AUDIT_PAGE) },
        );
        Ok(Response::new(AuditResponse {
            entries: self.db.audit_page(principal.may_administer(&project)?, before, size).await?,
        }))
    }
    async fn usage(&self, request: Request<UsageRequest>) -> Result<Response<UsageResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let UsageRequest { project, by, since_ms, provider, page_token } = request.get_ref();
        let project = principal.may_read_usage(project)?;
        if !provider.is_empty() {
            names::check_name(provider).map_err(|why| Reason::Invalid.status(format!("provider {why}")))?;
        }
        if !["token", "model", "provider"].contains(&by.as_str()) {
            return Err(Reason::Invalid.status("usage is by token, model or provider"));
        }
        let since = Some(Duration::from_millis(*since_ms)).filter(|since| !since.is_zero());
        let mut totals = self.db.usage(project, by, since, provider, page_token.strip_prefix('>')).await?;
        let next = totals.get(outrigger_db::usage::TOTALS_PER_PAGE - 1).map(|last| format!(">{}", last.key));
        totals.sort_by_key(|total| std::cmp::Reverse(total.requests));
        Ok(Response::new(UsageResponse { totals, next_page_token: next.unwrap_or_default() }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        self.auth.of(&request).await?.may(Action::Read, "")?;
        let mut services = vec![self.lifecycle.status()];
        services.extend(futures::future::join_all(self.services.0.iter().map(probe)).await);
        Ok(Response::new(StatusResponse { services }))
    }
}
