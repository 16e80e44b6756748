//! The operator: it runs in a Kubernetes cluster, dials out, and translates between the two APIs. This crate is not public.

pub mod manifests;

mod copy;
mod crds;
mod follow;
mod mirror;
mod object;
mod translate;

use anyhow::Context;
use clap::Parser;
use outrigger_client::Client;
use outrigger_runtime::config::{self, Log};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

const NEEDS_TOKEN: &str = "the operator needs a token with the role operator, as `outrigger operator manifests` makes";

/// Runs the operator. It finds Outrigger as the CLI does, and Kubernetes as kubectl or a pod does.
#[derive(Clone, Debug, Parser)]
#[command(
    version,
    after_help = "Example:\n  OUTRIGGER_CONFIG=cli.toml OUTRIGGER_TOKEN=$(cat operator.token) outrigger operator run"
)]
pub struct Arguments {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    #[serde(default)]
    log: Log,
}

/// With `cluster`, it refuses a token that is for another.
pub fn main(_: Arguments, cluster: Option<&str>) -> anyhow::Result<()> {
    // kube logs each failed connection, and the Cluster's status has those.
    let settings: Settings = config::load("operator", "log.level = 'info,kube_client=off'", None)?;
    let _telemetry = outrigger_telemetry::start("outrigger-operator", Some(&settings.log))?;
    let _ = std::sync::Arc::unwrap_or_clone(outrigger_identity::tls::provider()).install_default();
    tokio::runtime::Runtime::new().context("cannot start threads")?.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let control = Client::from_env()?;
        if let Some(cluster) = cluster {
            let own = control.who_am_i().await?.token.cluster;
            anyhow::ensure!(own == cluster, "the token is for cluster {own:?}, not {cluster:?}");
        }
        let kube = kube::Client::try_default().await.context("cannot find a Kubernetes cluster")?;
        // A write that is cut off is made good by the next start.
        tokio::select! {
            Err(error) = mirror::run(control.clone(), kube.clone()) => Err(error),
            Err(error) = translate::run(control, kube) => Err(error),
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}
