//! The operator: it runs in a Kubernetes cluster, dials out, and translates between the two APIs. This crate is not public.

pub mod manifests;

mod copy;
mod crds;
mod follow;
mod kubectl;
mod mirror;
mod object;
mod probes;
mod served;
mod translate;

/// For the fuzzer.
pub use kubectl::is_proxied;

use anyhow::Context;
use clap::Parser;
use outrigger_client::{Client, Config, Reason};
use outrigger_dial::{Backoff, Timeouts};
use outrigger_model::kubernetes;
use outrigger_runtime::config::{self, Listen, Log};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NEEDS_TOKEN: &str = "the operator needs a token with the role operator, as `outrigger operator manifests` makes";

/// Runs the operator. It finds Outrigger as the CLI does, and Kubernetes as kubectl or a pod does.
#[derive(Clone, Debug, Parser)]
#[command(
    version,
    after_help = "Example:\n  OUTRIGGER_CONFIG=cli.toml OUTRIGGER_TOKEN=$(cat operator.token) outrigger operator run"
)]
pub struct Arguments {
    /// Carry kubectl to the cluster, for callers who can be in these Kubernetes groups and no others. Without it, kubectl is off.
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',', value_parser = parse_group)]
    kubectl: Vec<String>,
    /// A connection to Outrigger that has answered nothing for this long counts as dead.
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    connection_timeout: outrigger_model::Duration,
}

fn parse_group(text: &str) -> Result<String, String> {
    kubernetes::check_group(text).map(|()| text.to_owned())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    #[serde(default)]
    log: Log,
    /// For `/livez` and `/readyz`.
    admin: Option<Listen>,
}

/// Those of its client, which has checked them.
fn timeouts(control: &Client) -> Timeouts {
    Timeouts::new(control.config().connection_timeout).unwrap_or_default()
}

/// The cluster of its token. It waits while a restore holds that.
async fn own_cluster(control: &Client) -> outrigger_client::Result<String> {
    let (mut backoff, mut has_told) = (Backoff::up_to(timeouts(control).longest_backoff()), false);
    loop {
        match control.who_am_i().await {
            Err(error) if error.reason() == Some(Reason::Held) || (has_told && error.is_transient()) => {
                if !std::mem::replace(&mut has_told, true) {
                    tracing::warn!("the operator is not connected, and keeps trying: {error}");
                }
            }
            answer => return answer.map(|identity| identity.token.cluster),
        }
        backoff.wait().await;
    }
}

/// With `cluster`, it refuses a token that is for another.
pub fn main(Arguments { kubectl: groups, connection_timeout }: Arguments, cluster: Option<&str>) -> anyhow::Result<()> {
    let most = kubernetes::MAX_GROUPS;
    anyhow::ensure!(groups.len() <= most, "--kubectl: {} groups are more than the limit of {most}", groups.len());
    outrigger_runtime::allow_all_files().context("cannot raise the limit on open files")?;
    // kube logs each failed connection, and the Cluster's status has those.
    let settings: Settings = config::load("operator", "log.level = 'info,kube_client=off'", None)?;
    let _telemetry = outrigger_telemetry::start("outrigger-operator", Some(&settings.log))?;
    let _ = std::sync::Arc::unwrap_or_clone(outrigger_identity::tls::provider()).install_default();
    tokio::runtime::Runtime::new().context("cannot start threads")?.block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut config = Config::load()?;
        config.connection_timeout = connection_timeout.get();
        let control = Client::new(config)?;
        if let Some(cluster) = cluster {
            let own = tokio::select! {
                own = own_cluster(&control) => own?,
                _ = interrupt.recv() => return Ok(()),
                _ = terminate.recv() => return Ok(()),
            };
            anyhow::ensure!(own == cluster, "the token is for cluster {own:?}, not {cluster:?}");
        }
        let mut config = kube::Config::infer().await.context("cannot find a Kubernetes cluster")?;
        // `HTTPS_PROXY` is the way out to Outrigger. The cluster is on this side of it.
        config.proxy_url = None;
        let kube = kube::Client::try_from(config.clone()).context("cannot use the Kubernetes cluster's config")?;
        let health = probes::Health::new(!groups.is_empty());
        // A write that is cut off is made good by the next start.
        tokio::select! {
            Err(error) = probes::serve(settings.admin, health.clone()) => Err(error),
            Err(error) = mirror::run(control.clone(), kube.clone(), &groups, &health) => Err(error),
            Err(error) = health.once_reported(kubectl::run(control.clone(), config, groups.clone(), health.clone())) => Err(error),
            Err(error) = health.once_reported(translate::run(control, kube)) => Err(error),
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}
