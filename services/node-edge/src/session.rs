//! The node protocol's sessions.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{future::join_all, stream};
use outrigger_dial::explain;
use outrigger_identity::{Peer, PeerRole};
use outrigger_proto::{
    Reason,
    v1::{
        EdgeMessage, Frame, Heartbeat, NodeMessage, Registered, edge_message::Message as Reply, node_message::Message,
        node_service_server::NodeService,
    },
};
use outrigger_runtime::{
    Counted,
    grpc::{self, Replies, unauthenticated},
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Edge,
    node::{Cause, End, Node, Question, Stage, plain},
    tunnels,
};

pub const FIRST_MESSAGE: Duration = Duration::from_secs(10);
/// For word of a machine that has only just joined, and for its config.
const CONTROL_PATIENCE: Duration = Duration::from_secs(2);

pub struct Nodes {
    edge: Arc<Edge>,
    sessions: Gauge,
}

pub fn replaced() -> End {
    Cause::Replaced.with("it did not answer a probe, and a newer session replaced it")
}

impl Nodes {
    pub fn new(edge: &Arc<Edge>) -> Self {
        let sessions = edge.lifecycle.metrics.gauge("node_sessions", "Nodes that are connected to this replica");
        Self { edge: edge.clone(), sessions }
    }

    fn peer<T>(&self, request: &Request<T>) -> Result<Peer, Status> {
        Some(grpc::peer(request)?)
            .filter(|peer| !self.edge.access.is_revoked(&peer.uid.to_string()))
            .ok_or_else(unauthenticated)
    }

    /// Makes a session the machine's own, unless it has one that answers. One that is refused has changed nothing.
    async fn admit(&self, node: &Arc<Node>) -> Result<(), Status> {
        let Edge { directory, records, lifecycle, .. } = &*self.edge;
        let taken = || {
            Reason::AlreadyExists.status(match node.operator {
                Some(_) => format!("cluster {} has a session that answers; do two operators share a token?", node.name),
                None => format!("machine {} has a session that answers; is its directory in use twice?", node.name),
            })
        };
        let (rival, replicas) = (directory.node(node.machine), directory.elsewhere(node.machine));
        let here = join_all(rival.iter().map(|rival| rival.probe()));
        let (here, elsewhere) =
            tokio::join!(here, join_all(replicas.iter().map(|replica| replica.probe(node.machine))));
        if here.contains(&true) || elsewhere.contains(&true) {
            return Err(taken());
        }
        let was_held = directory.node(node.machine).is_some();
        if !directory.connect(node, rival.as_ref()) {
            return Err(lifecycle.admission.admit().map_or_else(|cause| cause.status(), |_| taken()));
        }
        if let Some(rival) = rival.filter(|_| was_held) {
            rival.end(replaced());
            records.event(&rival, Some(&replaced()));
        }
        records.event(node, None);
        Ok(())
    }
}

pub async fn first<T>(inbound: &mut Streaming<T>) -> Result<Option<T>, Status> {
    timeout(FIRST_MESSAGE, inbound.message()).await.unwrap_or(Ok(None))
}

#[tonic::async_trait]
impl NodeService for Nodes {
    type SessionStream = Replies<EdgeMessage>;

    async fn session(&self, request: Request<Streaming<NodeMessage>>) -> Result<Response<Self::SessionStream>, Status> {
        let (peer, mut inbound) = (self.peer(&request)?, request.into_inner());
        let Some(Message::Register(register)) = first(&mut inbound).await?.and_then(|message| message.message) else {
            return Err(Reason::Invalid.status("a session starts with Register"));
        };
        let owner = timeout(CONTROL_PATIENCE, self.edge.directory.owner(peer)).await.map_err(|_| {
            Reason::ControlUnavailable.status(match peer.role {
                PeerRole::Operator => "the edge has not heard that this operator carries its cluster's kubectl",
                _ => "the edge has not heard of this machine yet",
            })
        })?;
        let credential = owner.operator.clone().unwrap_or_else(|| peer.uid.to_string());
        if self.edge.access.is_revoked(&credential) {
            return Err(unauthenticated());
        }
        let (node, messages) = Node::new(peer.uid, owner, register);
        self.admit(&node).await?;
        tracing::info!(machine = node.name, project = node.project, "a node connected");

        let (edge, counted, own) = (self.edge.clone(), Counted::on(&self.sessions), node.clone());
        self.edge.lifecycle.tasks.spawn(async move {
            let (node, credential, _counted) = (own, [credential.as_str()], counted);
            let end = tokio::select! {
                biased;
                end = node.ended() => end,
                () = edge.access.revoked(&credential) => Cause::Revoked.with("it was revoked"),
                Err(end) = converse(&edge, &node, inbound) => end,
            };
            // Its seats go first, so that the slots that its requests give back go to nobody.
            let was_current = edge.directory.disconnect(&node, &end.error);
            node.end(end.clone());
            tracing::info!(machine = node.name, project = node.project, reason = end.error, "a node disconnected");
            if was_current && !edge.lifecycle.admission.is_stopping() {
                edge.records.event(&node, Some(&end));
            }
        });
        let last = stream::once(async move { Err(Reason::Superseded.status(node.ended().await.error)) });
        Ok(Response::new(Box::pin(stream::select(ReceiverStream::new(messages), last))))
    }

    type TunnelStream = Replies<Frame>;

    async fn tunnel(&self, request: Request<Streaming<Frame>>) -> Result<Response<Self::TunnelStream>, Status> {
        tunnels::over_grpc(&self.edge, self.peer(&request)?.uid, request.into_inner()).await.map(Response::new)
    }
}

/// Runs until the session fails.
async fn converse(edge: &Edge, node: &Arc<Node>, mut inbound: Streaming<NodeMessage>) -> Result<Infallible, End> {
    let mut configs = node.config.subscribe();
    let _ = timeout(CONTROL_PATIENCE, configs.wait_for(|config| config.is_some() || node.operator.is_some())).await;
    let config = configs.borrow_and_update().clone().inspect(|config| node.starts_with(config));
    node.send(Reply::Registered(Registered {
        session: node.session.to_vec().into(),
        config,
        heartbeat_ms: edge.heartbeat.interval.millis(),
        heartbeat_wait_ms: edge.heartbeat.wait.millis(),
        bare_tunnels: true,
    }))?;
    node.stage.send_replace(Stage::Registered);

    let mut heard = Instant::now();
    loop {
        let (wait, is_ready) =
            (node.heartbeat_wait().unwrap_or(edge.heartbeat.wait), *node.stage.borrow() == Stage::Ready);
        let message = tokio::select! {
            biased;
            _ = configs.changed(), if is_ready => {
                let config = configs.borrow_and_update().clone();
                node.put(Question::Config(config.unwrap_or_default()), None)?;
                continue;
            }
            message = inbound.message() => message.map_err(|status| Cause::Broken.with(format!("its connection broke: {}", explain(&status))))?,
            () = sleep_until(heard + wait.get()) => return Err(Cause::Silent.with(format!("it was silent for {wait}"))),
        };
        heard = Instant::now();
        match message.ok_or_else(|| Cause::Closed.with("it closed its session"))?.message {
            Some(Message::Ready(ready)) => {
                node.stage.send_replace(Stage::Ready);
                edge.directory.ready(node, ready.providers);
            }
            // If its queue is full, the node has enough to hear.
            Some(Message::Heartbeat(_)) => drop(node.send(Reply::Heartbeat(Heartbeat {}))),
            Some(Message::ConfigResult(result)) => {
                if !result.error.is_empty() {
                    tracing::info!(
                        machine = node.name,
                        project = node.project,
                        error = plain(&result.error),
                        "a node could not apply all of a config"
                    );
                }
                node.answered(result.request_id, &result.error, &result.restart_paths);
            }
            Some(Message::CommandResult(result)) => node.answered(result.request_id, &result.error, &[]),
            Some(Message::Register(_)) => return Err(Cause::Violation.with("it registered twice")),
            // From a newer node.
            None => {}
        }
    }
}
