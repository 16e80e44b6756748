//! A plan or an apply as a run, and the secrets by which its order goes out and its reply comes back.

use anyhow::Context as _;
use outrigger_db::{
    Result, Stored, architectures::KeptSecret, machines::Worker, owned_runs::NewRun, parse_stored, queue::Offer,
};
use outrigger_identity::{random_hex, sha256_hex};
use outrigger_model::{
    Duration,
    kinds::{ArchitectureSpec, Source, to_json},
    names::ARCHITECTURE_LABEL,
};
use outrigger_orders::{GIT_SECRET, Order, Reply, Task, envelope};
use serde_json::json;
use uuid::Uuid;

use super::{custody::Custody, memory::Tick};
use crate::{
    features::{
        context::Context,
        placement::{EngineInput, Template},
    },
    store::Secrets,
};

/// How long a plan or an apply may go on while its machine is cut off.
const LOST_AFTER: Duration = Duration::from_secs(3600);

pub fn secret_name(uid: impl std::fmt::Display, part: &str) -> String {
    format!("architecture/{uid}/{part}")
}

/// From an architecture's own key, one for a purpose.
fn derive(key: &[u8], purpose: &str) -> String {
    sha256_hex(&[key, b"/", purpose.as_bytes()].concat())
}

pub fn new_key(secrets: &Secrets, project: &str, uid: Uuid) -> anyhow::Result<KeptSecret> {
    secrets.keep(project, secret_name(uid, "key"), random_hex::<32>().as_bytes())
}

/// The module's variables that Secrets give their values.
pub fn secret_variables(spec: &ArchitectureSpec) -> impl Iterator<Item = String> {
    spec.secrets.keys().filter_map(|name| name.strip_prefix("TF_VAR_")).map(str::to_owned)
}

/// The run of a tick, and its order without what is secret. Its concurrency key is the architecture's lock.
pub fn run(
    project: &str,
    own: &Stored,
    spec: &ArchitectureSpec,
    source: Source,
    tick: &Tick,
    custody: &Custody,
) -> (NewRun, String) {
    let (mut run, mut bindings) = (spec.run(), spec.bindings.clone());
    let (step, task, head, source) = if tick.is_collecting {
        (run.secrets, run.env, bindings) = Default::default();
        ("state", Task::Collect, custody.head.as_ref(), Source::default())
    } else if tick.is_applying {
        ("apply", Task::Apply(tick.saved.clone()), custody.head_of(&tick.seen), source)
    } else {
        ("plan", Task::Plan, custody.head.as_ref().filter(|_| !tick.is_move), source)
    };
    run.input = json!({"cluster": own.cluster, "namespace": own.namespace, "architecture": own.name, "step": step});
    run.placement = Default::default();
    (run.placement.cluster, run.placement.machine) = (Some(own.cluster.clone()), Some(tick.record.machine.clone()));
    run.concurrency = serde_json::from_value(json!({"key": format!("architecture/{}", own.uid)})).ok();
    run.lost_after = Some(LOST_AFTER);
    run.secrets.extend(source.secret_ref.clone().filter(|_| task == Task::Plan).map(|name| (GIT_SECRET.into(), name)));
    let order = Order {
        uid: own.uid.to_string(),
        name: format!("{}/{}/{}", own.cluster, own.namespace, own.name),
        engine: spec.engine,
        source,
        machine: tick.host.uid.clone(),
        task,
        bindings,
        destroy: tick.destroy,
        declared: tick.declared.clone(),
        state: head.map(|head| head.version.clone()),
        pushed: custody.head.as_ref().filter(|_| custody.is_pushed).map(|head| head.number),
        is_forced: custody.is_forced,
        secrets_in_state: custody.secrets_in_state.iter().cloned().chain(secret_variables(spec)).collect(),
        awaited: tick.awaited.clone(),
        abandoned: custody.abandoned.clone(),
        secrets: run.secrets.keys().cloned().collect(),
        ..Order::default()
    };
    let name = format!("{}-{step}-{}", own.name[..own.name.len().min(36)].trim_end_matches('-'), random_hex::<8>());
    let mut run = Template::new(project, &run).owned_run(name, [(ARCHITECTURE_LABEL.into(), own.name.clone())].into());
    // Its receipts are its record, so the audit log has none.
    (run.note.started_by, run.note.summary) = (Some(format!("architecture/{}", own.name)), None);
    (run, to_json(&order))
}

/// Makes the input of an engine's run: its order, sealed to the machine that it is offered to.
pub struct OrderSealer;

#[tonic::async_trait]
impl EngineInput for OrderSealer {
    async fn input(&self, context: &Context, worker: &Worker, offer: &Offer) -> Result<Result<String, String>> {
        let Context { db, secrets, .. } = context;
        let Some(order) = db.order_of(offer.fence.run).await? else {
            return Ok(Err("only an architecture's own tick can use an engine; see `outrigger reconcile`".into()));
        };
        let order: Order = match parse_stored(&order, || "its order".into()) {
            Ok(order) => order,
            Err(error) => return Ok(Err(error.to_string())),
        };
        if order.machine != worker.machine.to_string() {
            return Ok(Err("its order is for an earlier machine of this name, or from before an upgrade".into()));
        }
        let kept = secrets.kept(&worker.project, [secret_name(&order.uid, "key")]).await?;
        let seal = || {
            let [key] = kept?;
            let key = key.context("its architecture has no key")?;
            let order = Order { salt: derive(&key, "salt"), ..order };
            anyhow::Ok(to_json(&envelope::seal_order(
                &order,
                &derive(&key, &format!("run/{}", offer.run)),
                &worker.sealing_key,
                &offer.run,
            )?))
        };
        Ok(seal().map_err(|error| format!("{error:#}")))
    }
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
