//! Control's side of nodes: their configs, their state, and asking them things through any edge.

mod config;
mod link;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_dial::{Backoff, explain, is_transient};
use outrigger_proto::{
    Reason,
    internal::v1::{AskRequest, AskResponse, ask_request::What, replica_service_client::ReplicaServiceClient},
    v1::{NodeCommand, Ping, PingNodeResponse, RefreshResponse, node_command, refresh_response::Outcome},
};
use outrigger_runtime::grpc::Replies;
use tonic::{Code, Status, transport::Channel};

use self::config::Catalogue;
use crate::{
    keys::Keys,
    store::{Secrets, not_found},
};

/// So many must be slow before one delays another.
const ASKED_AT_ONCE: usize = 1024;
/// An edge may be stopping. Both things that are asked are safe to repeat.
const TRIES: usize = 6;

#[derive(Clone)]
pub struct Nodes {
    pub db: Db,
    pub keys: Keys,
    pub secrets: Secrets,
    pub edge: Channel,
}

impl Nodes {
    async fn ask(&self, machine: &Stored, what: What) -> Result<AskResponse, Status> {
        let request = AskRequest { machine_uid: machine.uid.to_string(), forwarded: false, what: Some(what) };
        let (mut backoff, mut tries) = (Backoff::up_to(Duration::from_secs(1)), 1..TRIES);
        loop {
            match ReplicaServiceClient::new(self.edge.clone()).ask(request.clone()).await {
                Err(status) if is_transient(&status) && tries.next().is_some() => backoff.wait().await,
                answer => return answer.map(tonic::Response::into_inner),
            }
        }
    }

    pub async fn ping(&self, machine: &Stored) -> Result<PingNodeResponse, Status> {
        let ping = NodeCommand { request_id: 0, kind: Some(node_command::Kind::Ping(Ping {})) };
        let why = match self.ask(machine, What::Command(ping)).await {
            Ok(AskResponse { error, round_trip_us, in_flight, .. }) if error.is_empty() => {
                return Ok(PingNodeResponse { round_trip_us, in_flight });
            }
            Ok(answer) => answer.error,
            Err(status) => explain(&status),
        };
        Err(Reason::NodeUnreachable.status(format!("machine {}: {why}", machine.name)))
    }

    /// For the machines that a filter matches, or the one of them that has this name.
    pub async fn refresh(&self, filter: &Filter, name: &str) -> Result<Replies<RefreshResponse>, Status> {
        let shared = Arc::new((self.clone(), self.catalogue(&filter.project).await?));
        let machines =
            if name.is_empty() { self.db.list_all(filter).await? } else { self.db.find(filter, name).await? };
        if machines.is_empty() && !name.is_empty() {
            return Err(not_found(filter.kind, name));
        }
        let results = stream::iter(machines).map(move |machine| {
            let shared = shared.clone();
            async move { shared.0.refresh_one(&shared.1, machine).await }
        });
        Ok(Box::pin(results.buffer_unordered(ASKED_AT_ONCE)))
    }

    async fn refresh_one(&self, catalogue: &Catalogue, machine: Stored) -> Result<RefreshResponse, Status> {
        let config = self.issue(catalogue, &machine, catalogue.draft(machine.clone())?).await?;
        let (outcome, paths, reason) = match self.ask(&machine, What::Config(config)).await {
            Ok(AskResponse { error, restart_paths, .. }) if !error.is_empty() => {
                (Outcome::Failed, restart_paths, error)
            }
            Ok(AskResponse { restart_paths, .. }) if restart_paths.is_empty() => {
                (Outcome::Applied, restart_paths, String::new())
            }
            Ok(AskResponse { restart_paths, .. }) => (Outcome::RestartRequired, restart_paths, String::new()),
            Err(status) if status.code() == Code::NotFound => (Outcome::Skipped, Vec::new(), explain(&status)),
            Err(status) => (Outcome::Failed, Vec::new(), explain(&status)),
        };
        Ok(RefreshResponse { machine: machine.name, outcome: outcome.into(), paths, reason })
    }
}
