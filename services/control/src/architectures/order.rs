//! A plan or an apply as a run, and the secrets by which its order goes out and its reply comes back.

use anyhow::Context;
use data_encoding::HEXLOWER;
use outrigger_db::{
    Db, Result, architectures::KeptSecret, machines::Worker, queue::Offer, resources::Stored, rollouts::NewRun,
};
use outrigger_engine::{GIT_SECRET, Order, Reply, envelope};
use outrigger_identity::{random_hex, sha256};
use outrigger_model::{
    Duration,
    kinds::{ArchitectureSpec, Source, to_json},
    names::ARCHITECTURE_LABEL,
};
use serde_json::json;
use uuid::Uuid;

use super::memory::Tick;
use crate::{resources::admit::Template, secrets::Secrets};

/// How long a plan or an apply may go on while its machine is cut off.
const LOST_AFTER: Duration = Duration::from_secs(3600);

fn secret_name(uid: impl std::fmt::Display, part: &str) -> String {
    format!("architecture/{uid}/{part}")
}

/// From an architecture's own key, one for a purpose.
fn derive(key: &[u8], purpose: &str) -> String {
    HEXLOWER.encode(&sha256(&[key, b"/", purpose.as_bytes()].concat()))
}

pub fn new_key(secrets: &Secrets, project: &str, uid: Uuid) -> anyhow::Result<KeptSecret> {
    secrets.keep(project, secret_name(uid, "key"), random_hex::<32>().as_bytes())
}

pub fn keep_state(secrets: &Secrets, project: &str, uid: Uuid, state: &str) -> anyhow::Result<KeptSecret> {
    secrets.keep(project, secret_name(uid, "state"), state.as_bytes())
}

/// The run of a tick, and its order without what is secret. Its concurrency key is the architecture's lock.
pub fn run(project: &str, own: &Stored, spec: &ArchitectureSpec, source: Source, tick: &Tick) -> (NewRun, String) {
    let (mut run, step) = (spec.run(), if tick.is_applying { "apply" } else { "plan" });
    run.input = json!({"cluster": own.cluster, "namespace": own.namespace, "architecture": own.name, "step": step});
    run.placement = Default::default();
    (run.placement.cluster, run.placement.machine) = (Some(own.cluster.clone()), Some(tick.record.machine.clone()));
    run.concurrency = serde_json::from_value(json!({"key": format!("architecture/{}", own.uid)})).ok();
    run.lost_after = Some(LOST_AFTER);
    run.secrets.extend(
        source
            .secret_ref
            .clone()
            .filter(|_| !tick.is_applying && source.text().is_none())
            .map(|name| (GIT_SECRET.into(), name)),
    );
    let order = Order {
        uid: own.uid.to_string(),
        engine: spec.engine,
        source,
        bindings: spec.bindings.clone(),
        destroy: tick.destroy,
        apply: tick.is_applying.then(|| tick.record.plan_hash.clone()),
        secrets: run.secrets.keys().cloned().collect(),
        ..Order::default()
    };
    let name = format!("{}-{step}-{}", own.name[..own.name.len().min(36)].trim_end_matches('-'), random_hex::<8>());
    (
        Template::new(project, &run).own_run(name, [(ARCHITECTURE_LABEL.into(), own.name.clone())].into()),
        to_json(&order),
    )
}

/// The input for an engine's handler, or why the run cannot have one.
pub async fn sealed(db: &Db, secrets: &Secrets, worker: &Worker, offer: &Offer) -> Result<Result<String, String>> {
    let Some(order) = db.order_of(offer.fence.run).await?.and_then(|order| serde_json::from_str::<Order>(&order).ok())
    else {
        return Ok(Err("only an architecture's own tick can use an engine; see `outrigger reconcile`".into()));
    };
    let kept = secrets.kept(&worker.project, ["key", "state"].map(|part| secret_name(&order.uid, part))).await?;
    let seal = || {
        let [key, state] = kept?;
        let key = key.context("its architecture has no key")?;
        let order = Order { state: state.map(String::from_utf8).transpose()?, salt: derive(&key, "salt"), ..order };
        anyhow::Ok(to_json(&envelope::seal_order(
            &order,
            &derive(&key, &format!("run/{}", offer.run)),
            &worker.sealing_key,
            &offer.run,
        )?))
    };
    Ok(seal().map_err(|error| format!("{error:#}")))
}

/// Absent unless the run's own machine has sent one.
pub async fn open_reply(
    secrets: &Secrets,
    project: &str,
    uid: Uuid,
    run: &str,
    sealed: Vec<u8>,
) -> Result<Option<Box<Reply>>> {
    let Ok([Some(key)]) = secrets.kept(project, [secret_name(uid, "key")]).await? else { return Ok(None) };
    Ok(envelope::open_reply(sealed, &derive(&key, &format!("run/{run}"))).ok().map(Box::new))
}
