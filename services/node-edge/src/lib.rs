//! The edge: it holds the nodes' sessions and tunnels, and its gateway carries callers' requests through them.
//! It has no database. This crate is not public.

mod budgets;
mod certificates;
mod config;
mod directory;
mod gateway;
mod handover;
mod node;
mod queue;
mod records;
mod replicas;
mod routes;
mod session;
mod slots;
mod tunnels;
mod uplink;

use std::{sync::Arc, time::Duration};

use outrigger_access::Access;
use outrigger_identity::PeerRole::{self, Control, NodeEdge};
use outrigger_proto::{
    Reason, internal::v1::replica_service_server::ReplicaServiceServer, v1::node_service_server::NodeServiceServer,
};
use outrigger_runtime::{
    Arguments, Credentials, Evidence, Lifecycle, Listener, Readiness, Unavailable,
    grpc::{self, Rule, Who::Peers},
};
use outrigger_tunnel::MAX_FRAME_BYTES;
use tokio::{sync::watch, time::timeout};
use tonic::service::Routes;
use uuid::Uuid;

use crate::{
    budgets::Budgets,
    directory::Directory,
    gateway::{Gateway, Ports, Watches},
    records::Records,
    replicas::Replicas,
    session::Nodes,
};
pub use crate::{
    config::{Config, parse_ports},
    gateway::parsers,
};

/// The requests that a stopping edge lets finish need their nodes, and those that began elsewhere need this replica.
const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.NodeService/Session", Peers(&PeerRole::NODES)).outlasting_drain(),
    Rule::new("/outrigger.v1.NodeService/Tunnel", Peers(&PeerRole::NODES)).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/Follow", Peers(&[NodeEdge])).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/Reserve", Peers(&[NodeEdge])).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/Relay", Peers(&[NodeEdge])).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/Ask", Peers(&[NodeEdge, Control])).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/Load", Peers(&[NodeEdge, Control])).also_in_drain(),
    Rule::new("/outrigger.internal.v1.ReplicaService/CheckPort", Peers(&[Control])).also_in_drain(),
];

/// What the parts of one replica share.
struct Edge {
    id: Uuid,
    lifecycle: Lifecycle,
    access: Access,
    directory: Arc<Directory>,
    records: Arc<Records>,
    budgets: Budgets,
    ports: Ports,
    heartbeat: config::Heartbeat,
    command_timeout: outrigger_model::Duration,
    drain_timeout: Duration,
}

impl Edge {
    /// When an upgraded connection must end. It may never end by itself, so it gets only half of a stop's time.
    async fn last_call(&self) {
        self.lifecycle.admission.withdrawn().await;
        tokio::time::sleep(self.drain_timeout / 2).await;
    }
}

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(NodeEdge, &config.log, &config.stop, &config.connections, async |lifecycle| {
        start(&config, lifecycle).await
    })
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let gateway_tls = outrigger_runtime::WebTls::load(lifecycle, "gateway", &config.gateway.web())?;
    let control = credentials.dial(Control, &config.control.address)?;
    let watch = credentials.dial(PeerRole::Watch, &config.watch.address)?;
    lifecycle.open_probes(config.admin.listen).await?;

    let edge = Arc::new(Edge {
        id: Uuid::new_v4(),
        lifecycle: lifecycle.clone(),
        access: Access::start(lifecycle, control.clone()),
        directory: Directory::new(&lifecycle.metrics),
        records: Records::start(lifecycle, control.clone(), config.events.buffer),
        budgets: Budgets::new(control.clone()),
        ports: Ports::new(lifecycle, &config.provider_ports),
        heartbeat: config.heartbeat,
        command_timeout: config.commands.timeout,
        drain_timeout: config.stop.drain_timeout.get(),
    });
    let (projects, synced) = (watch::Sender::new(None), watch::Sender::new(false));
    let routes = synced.subscribe();
    lifecycle.tasks.spawn_loop("routes", routes::follow(watch, edge.directory.clone(), projects.subscribe(), synced));
    lifecycle.audit_refusals_at(control.clone());
    lifecycle.tasks.spawn_loop("uplink", uplink::run(control.clone(), edge.directory.clone(), projects));

    let services = Routes::new(NodeServiceServer::new(Nodes::new(&edge)).max_decoding_message_size(MAX_FRAME_BYTES))
        .add_service(ReplicaServiceServer::new(Replicas(edge.clone())));
    let own = edge.clone();
    let listener = Listener::bind(lifecycle, "grpc", config.grpc.listen)?
        .with_bare_tunnels(move |peer, stream| tunnels::over_tls(own.clone(), peer, stream));
    grpc::serve(lifecycle, listener, &credentials, services, RULES, grpc::Intake::small()).await?;
    let peers = replicas::discover(&edge, credentials.clone(), config.peers.names());

    let gateway = Arc::new(Gateway::new(&edge, &config.gateway, Watches::new(&credentials, &config.watch.address)));
    lifecycle.tasks.spawn_loop("provider ports", gateway.clone().serve_ports());
    let listener = Listener::bind(lifecycle, "gateway", config.gateway.listen)?;
    let mut listener = listener.with_tls(gateway_tls.clone()).offering_tls(&credentials);
    if let Some(tls) = gateway_tls {
        lifecycle.tasks.spawn_loop("certificates", certificates::follow(control, tls));
    }
    let linger = if config.peers.names().is_empty() { Duration::ZERO } else { config.gateway.linger.get() };
    lifecycle.hand_over(handover::run(edge.clone(), linger, listener.closer(lifecycle)));
    listener.serve(lifecycle, move |caller, request| Box::pin(gateway.clone().handle(caller, request)));
    lifecycle.admit_when(FirstSync { access: edge.access.clone(), routes, peers });
    Ok(())
}

/// The edge is ready once it has had routes and revocations. No outage elsewhere changes that.
struct FirstSync {
    access: Access,
    routes: watch::Receiver<bool>,
    /// Whether it has tried each of the other replicas.
    peers: watch::Receiver<bool>,
}

impl Readiness for FirstSync {
    async fn gather(&mut self) -> Result<Evidence, Unavailable> {
        let patience = Duration::from_secs(2);
        let waiting = |what: &str| Unavailable::new(Reason::Starting, format!("the edge is waiting for {what}"));
        timeout(patience, self.access.synced()).await.map_err(|_| waiting("its first revocations from control"))?;
        let routes = timeout(patience, self.routes.wait_for(|synced| *synced)).await;
        routes.map(drop).map_err(|_| waiting("its first routes from watch"))?;
        // A replica that does not answer must not keep this one out of service.
        drop(timeout(patience, self.peers.wait_for(|tried| *tried)).await);
        Ok(Evidence::from([("routes".into(), "synced".into()), ("revocations".into(), "synced".into())]))
    }

    async fn lost(&mut self) -> Unavailable {
        std::future::pending().await
    }
}
