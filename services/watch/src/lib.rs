//! The watch service: the current resources, a bookmark, and then every change. This crate is not public.

mod config;
mod event;
mod fleet;
mod fresh;
mod initial;
mod recent;
mod service;
mod topic;
mod watcher;

use std::sync::Arc;

use outrigger_access::Access;
use outrigger_db::{DatabaseReadiness, Db, Role};
use outrigger_identity::PeerRole;
use outrigger_proto::internal::v1::fleet_service_server::FleetServiceServer;
use outrigger_runtime::{
    Arguments, Credentials, Lifecycle, Listener,
    grpc::{self, Rule, Who},
};
use tonic::service::Routes;

pub use crate::{
    config::Config,
    fleet::{Asked, Version},
};
use crate::{
    fleet::Fleet,
    initial::Lister,
    service::{Watch, WatchServer},
    topic::Topics,
};

const RULES: &[Rule] = &[
    Rule::new("/outrigger.v1.WatchService/Watch", Who::Bearer),
    Rule::new("/outrigger.internal.v1.FleetService/Exchange", Who::Peers(&[PeerRole::NodeEdge])),
];

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(PeerRole::Watch, &config.log, &config.stop, &config.connections, async |lifecycle| {
        start(&config, lifecycle).await
    })
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let control = credentials.dial(PeerRole::Control, &config.control.address)?;
    // A connection of its own, since it has a stream for each topic.
    let rows = credentials.dial(PeerRole::Control, &config.control.address)?;
    let db = Db::open(lifecycle, Role::Watch, &config.database)?;
    lifecycle.open_probes(config.admin.listen).await?;

    let watch = Arc::new(Watch {
        access: Access::start(lifecycle, control),
        topics: Topics::new(&db, rows, config.limits.buffer_bytes, lifecycle),
        lists: outrigger_runtime::StreamLimit::new("whole lists", service::LISTS_PER_TOKEN),
        limit: outrigger_runtime::StreamLimit::new("watches", config.limits.streams_per_token),
        watchers: lifecycle.metrics.gauge("watchers", "Watches that are open on this replica"),
        lister: Lister::new(&db, config.database.pool_size),
        db: db.clone(),
        bookmark_interval: config.bookmarks.interval.get(),
    });
    let fleet = FleetServiceServer::new(Fleet::start(lifecycle, watch.clone()));
    let listener = Listener::bind(lifecycle, "grpc", config.grpc.listen)?.gathering();
    grpc::serve(
        lifecycle,
        listener,
        &credentials,
        Routes::new(WatchServer(watch)).add_service(fleet),
        RULES,
        grpc::Intake::small(),
    )
    .await?;
    lifecycle.admit_when(DatabaseReadiness::new(&db));
    Ok(())
}
