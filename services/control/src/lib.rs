//! The control service. This file builds its parts and starts them; nothing imports it. This crate is not public.
//!
//! Imports point down only: `api` → `features` → `authz`, `store`. `config` and `keys` are below them all.

mod api;
mod authz;
mod config;
mod features;
mod keys;
mod store;

use std::sync::Arc;

use outrigger_db::{Db, Role};
use outrigger_identity::PeerRole;
use outrigger_runtime::{Arguments, Credentials, Lifecycle, Listener, WebTls, grpc};

pub use crate::{
    api::rest::document as openapi,
    config::{Config, LETS_ENCRYPT},
};
use crate::{
    api::{grpc::Api, rest, web},
    authz::Authenticator,
    features::{
        access,
        activation::{Activation, Journal},
        alerts::Sender,
        architectures::{Architectures, OrderSealer},
        artifacts::Artifacts,
        census,
        certificates::Certificates,
        context::Context,
        machines::Members,
        nodes::Nodes,
        people::People,
        placement::Placer,
        recovery::Recovery,
        releases::Releases,
        resources::{MAX_REQUEST_BYTES, Resources},
        retention,
        runs::Runs,
        system::Services,
    },
    keys::Keys,
};

pub fn main(arguments: Arguments) -> anyhow::Result<()> {
    let config = Config::load(arguments.config.as_deref())?;
    outrigger_runtime::run_main(PeerRole::Control, &config.log, &config.stop, &config.connections, async |lifecycle| {
        start(&config, lifecycle).await
    })
}

pub async fn start(config: &Config, lifecycle: &Lifecycle) -> anyhow::Result<()> {
    let credentials = Credentials::load(lifecycle, &config.tls)?;
    let keys = Keys::load(lifecycle, config)?;
    let web_tls = WebTls::load(lifecycle, "web", &config.web)?;
    let endpoints = config.advertise.endpoints()?;
    let services = Services::new(&credentials, config)?;
    let db = Db::open(lifecycle, Role::Control, &config.database)?;
    let journal = Journal::open(lifecycle, &db);
    census::register(&lifecycle.metrics, &db);
    lifecycle.open_probes(config.admin.listen).await?;

    let context = Context::new(lifecycle, config, &db, &keys, services.edge())?;
    let auth = Arc::new(Authenticator::new(&db, keys.peppers.clone(), &lifecycle.tasks));
    let placer = Placer::start(&context, OrderSealer);
    let resources = Resources::start(&context, placer.clone())?;
    let watch = services.watch();
    let releases = Releases::new(&context);
    let people = Arc::new(People::new(&context, auth.clone(), &endpoints)?);
    features::ssh::start(&context);
    features::workflows::drive(&context, placer.clone());
    let api = Api {
        people: people.clone(),
        certificates: Certificates::start(&context, &endpoints, web_tls.clone())?,
        releases: releases.clone(),
        alerts: Sender::new(&config.alerts, &context.secrets)?,
        architectures: Architectures::new(&context),
        artifacts: Artifacts::start(&context),
        members: Members {
            space: context.space.clone(),
            db: db.clone(),
            keys: keys.clone(),
            credentials: credentials.clone(),
            endpoints: endpoints.clone(),
            certificate_ttl: config.machines.certificate_ttl.get(),
        },
        nodes: Nodes { db: db.clone(), keys: keys.clone(), secrets: context.secrets.clone(), edge: services.edge() },
        runs: Runs::new(&context, auth.clone(), resources.clone()),
        context: context.clone(),
        auth: auth.clone(),
        credentials: credentials.clone(),
        endpoints: endpoints.clone(),
        placer,
        resources,
        services,
    };

    let intake = grpc::Intake::up_to(MAX_REQUEST_BYTES, auth.token_check());
    let listener = Listener::bind(lifecycle, "grpc", config.grpc.listen)?;
    let local =
        grpc::serve(lifecycle, listener, &credentials, api::grpc::routes(api), api::grpc::RULES, intake).await?;
    let rest = rest::Api { local, watch, admission: lifecycle.admission.clone() };
    let web = web::router(credentials, &endpoints, rest, releases.clone(), people);
    Listener::bind(lifecycle, "web", config.web.listen)?.with_tls(web_tls).serve_router(lifecycle, web);

    retention::start(&context);
    let recovery = Recovery::start(&context);
    lifecycle.audit_refusals(move |refusals| access::audit_refusals(db.clone(), refusals, None));
    lifecycle.admit_when(Activation::new(journal, recovery, releases, keys));
    Ok(())
}
