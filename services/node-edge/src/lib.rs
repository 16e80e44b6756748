//! The edge: it holds the nodes' sessions and tunnels, and its gateway carries callers' requests through them.
//! It has no database. This crate is not public.

mod config;
mod directory;
mod gateway;
mod node;
mod routes;
mod session;
mod uplink;

use std::sync::Arc;

use outrigger_access::Access;
use outrigger_identity::PeerRole;
use outrigger_proto::v1::node_service_server::NodeServiceServer;
use outrigger_runtime::{
    Arguments, Credentials, Evidence, Lack, Lifecycle, Listener, Readiness,
    grpc::{self, Rule, Who::Peers},
};
use tokio::sync::watch;
use tonic::service::Routes;

pub use crate::config::Config;
use crate::{directory::Directory, gateway::Gateway, session::Nodes};

/// A frame's data is 64 KiB at most, and a head is not much more.
const MAX_FRAME_BYTES: usize = 512 * 1024;

/// The requests that a stopping edge lets finish need their nodes.
const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.NodeService/Session", Peers(&[PeerRole::Machine])).outlasting_drain(),
    Rule::new("/outrigger.v1.NodeService/Tunnel", Peers(&[PeerRole::Machine])).outlasting_drain(),
];

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(PeerRole::NodeEdge, &config.log, &config.stop, async |lifecycle| {
        start(&config, lifecycle).await
    })
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let gateway_tls = outrigger_runtime::web_tls(lifecycle, "gateway", &config.gateway)?;
    let control = credentials.dial(PeerRole::Control, &config.control.address)?;
    let watch = credentials.dial(PeerRole::Watch, &config.watch.address)?;
    lifecycle.open_probes(config.admin.listen).await?;

    let (access, directory) = (Access::start(lifecycle, control.clone()), Arc::new(Directory::default()));
    let (projects, synced) = (watch::Sender::new(None), watch::Sender::new(false));
    let first_sync = FirstSync { access: access.clone(), routes: synced.subscribe() };
    lifecycle.tasks.spawn_loop("routes", routes::follow(watch, directory.clone(), projects.subscribe(), synced));
    lifecycle.audit_refusals_at(control.clone());
    lifecycle.tasks.spawn_loop("uplink", uplink::run(control, directory.clone(), projects));

    let nodes = Nodes {
        tasks: lifecycle.tasks.clone(),
        access: access.clone(),
        directory: directory.clone(),
        heartbeat: config.heartbeat,
        sessions: lifecycle.metrics.gauge("node_sessions", "Nodes that are connected to this replica"),
    };
    let service = NodeServiceServer::new(nodes).max_decoding_message_size(MAX_FRAME_BYTES);
    grpc::serve(lifecycle, config.grpc.listen, &credentials, Routes::new(service), RULES).await?;
    let gateway = Arc::new(Gateway::new(lifecycle, access, directory));
    let listener = Listener::bind("gateway.listen", config.gateway.listen).await?.with_tls(gateway_tls);
    listener.serve(lifecycle, move |caller, request| gateway.clone().handle(caller, request));
    lifecycle.admit_when(first_sync);
    Ok(())
}

/// The edge is ready once it has had routes and revocations. No outage elsewhere changes that.
struct FirstSync {
    access: Access,
    routes: watch::Receiver<bool>,
}

impl Readiness for FirstSync {
    async fn gather(&mut self) -> Result<Evidence, Lack> {
        let patience = std::time::Duration::from_secs(2);
        let waiting =
            |what: &str| Lack::new(outrigger_proto::Reason::Starting, format!("the edge is waiting for {what}"));
        tokio::time::timeout(patience, self.access.synced())
            .await
            .map_err(|_| waiting("its first revocations from control"))?;
        let routes = tokio::time::timeout(patience, self.routes.wait_for(|synced| *synced)).await;
        routes.map(drop).map_err(|_| waiting("its first routes from watch"))?;
        Ok(Evidence::from([("routes".into(), "synced".into()), ("revocations".into(), "synced".into())]))
    }

    async fn lost(&mut self) -> Lack {
        std::future::pending().await
    }
}
