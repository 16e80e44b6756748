//! Asking an origin, again and again, whether it is well and which models it has.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http_body_util::{BodyExt, Limited};
use outrigger_model::names::{MAX_MODELS, ends_in_api_version, is_model};
use outrigger_node::States;
use outrigger_proto::v1::{self, HealthCheck, ProviderState};
use serde::Deserialize;
use tokio::sync::watch;

use super::origin::Origin;

/// For models, where the provider asks for no health check.
const USUAL: HealthCheck = HealthCheck { path: String::new(), interval_ms: 10_000, timeout_ms: 5000 };
/// The longest pause after a failure.
const SOON: Duration = Duration::from_secs(2);
/// A healthy origin is given up after so many failures in a row.
const FAILURES: u32 = 2;
const MAX_LIST_BYTES: usize = 4 * 1024 * 1024;

#[derive(Deserialize)]
struct List {
    /// Some servers write null for none.
    data: Option<Vec<Model>>,
}

#[derive(Deserialize)]
struct Model {
    id: String,
    /// llama.cpp answers to these too.
    #[serde(default)]
    aliases: serde_json::Value,
}

pub async fn monitor(
    origin: Arc<Origin>,
    given: v1::Origin,
    states: watch::Sender<States>,
    mut daemons: watch::Receiver<BTreeSet<String>>,
) {
    let HealthCheck { interval_ms, timeout_ms, .. } = *given.health.as_ref().unwrap_or(&USUAL);
    let (interval, patience) = (Duration::from_millis(interval_ms.max(100)), Duration::from_millis(timeout_ms));
    let mut failures = 0;
    let is_up = |healthy: &BTreeSet<String>| given.daemon.is_empty() || healthy.contains(&given.daemon);
    loop {
        if !is_up(&daemons.borrow()) {
            let trouble = format!("daemon {} is not healthy", given.daemon);
            states.send_modify(|states| {
                states.get_mut(&given.provider).into_iter().for_each(|it| it.trouble = trouble.clone())
            });
            let _ = daemons.wait_for(is_up).await;
        }
        let checked = tokio::time::timeout(patience, check(&origin, &given)).await;
        let checked = checked.unwrap_or_else(|_| Err(format!("no answer within {patience:?}")));
        failures = if checked.is_ok() { 0 } else { failures + 1 };
        states.send_if_modified(|states| {
            let Some(state) = states.get_mut(&given.provider) else { return false };
            let (trouble, models) = match checked {
                Ok(models) => (String::new(), models),
                Err(_) if state.trouble.is_empty() && failures < FAILURES => return false,
                Err(why) => (format!("its origin is unhealthy: {why}"), Vec::new()),
            };
            std::mem::replace(state, ProviderState { provider: given.provider.clone(), trouble, models }) != *state
        });
        let pause = if failures == 0 { interval } else { interval.min(SOON) };
        let _ = tokio::time::timeout(pause, daemons.wait_for(|healthy| !is_up(healthy))).await;
    }
}

/// Gives the origin's models, if they are wanted.
async fn check(origin: &Origin, given: &v1::Origin) -> Result<Vec<String>, String> {
    match given.health.as_ref().map(|health| health.path.as_str()) {
        None => {}
        Some("") => origin.reach().await.map_err(|error| error.to_string())?,
        Some(path) => _ = origin.get(path).await?,
    }
    if !given.discover_models {
        return Ok(Vec::new());
    }
    let path = if ends_in_api_version(&given.url) { "/models" } else { "/v1/models" };
    let body = Limited::new(origin.get(path).await?, MAX_LIST_BYTES).collect().await;
    let body = body.map_err(|error| format!("GET {path}: {error}"))?.to_bytes();
    let list: List = serde_json::from_slice(&body).map_err(|_| format!("GET {path} gave no list of models"))?;
    let names = |Model { id, aliases }| [vec![id], serde_json::from_value(aliases).unwrap_or_default()].concat();
    let names = list.data.into_iter().flatten().flat_map(names).filter(|name| is_model(name));
    Ok(names.take(MAX_MODELS).collect::<BTreeSet<_>>().into_iter().collect())
}
