//! Turns a machine's posting into signed orders, for as long as it listens.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
    time::{Duration, Instant, UNIX_EPOCH},
};

use bytes::Bytes;
use outrigger_db::{Hint, audit::NewEntry, parse_stored, resources::Filter, standing::Standing};
use outrigger_identity::sealing;
use outrigger_model::{
    Kind,
    kinds::{DaemonSpec, JobSpec},
};
use outrigger_proto::{
    Reason, retry_later,
    v1::{OrderedDaemon, OrderedJob, OrderedUpgrade, Orders, OrdersUpdate, Signed, VersionedSpec},
};
use outrigger_runtime::{StreamLimit, grpc::Replies};
use prost::Message;
use tonic::Status;
use uuid::Uuid;

use super::{fleet::Secrets, millis, posting::Posting, standing_of};
use crate::features::context::Context;

/// In case a hint was lost.
const POLL: Duration = Duration::from_secs(60);
/// Orders are issued anew this often, or four times within the shortest `offlineFor`.
const REISSUE: Duration = Duration::from_secs(3600);
const SHORTEST_LIFE: Duration = Duration::from_secs(86_400);
/// An agent has one. The rest are for those of its dead connections, which last until their pings go unanswered.
const MAX_STREAMS: u32 = 4;

static STREAMS: LazyLock<StreamLimit> = LazyLock::new(|| StreamLimit::new("streams of orders", MAX_STREAMS));

/// Orders with no secrets yet.
struct Draft {
    orders: Orders,
    secrets: BTreeSet<String>,
    reissue_after: Duration,
}

async fn draft(context: &Context, standing: &Standing, posting: &Posting) -> Result<Draft, Status> {
    let Standing { project, machine, now, .. } = standing;
    let versions = context.db.versions(project, &posting.versions().collect::<Vec<_>>()).await?;
    let spec_of = |version: &String| {
        let found = versions.get(version).ok_or_else(|| Status::unavailable("its orders have just changed"))?;
        Ok::<_, Status>(VersionedSpec { version: version.clone(), spec: found.spec.clone() })
    };
    let mut orders = Orders {
        machine_uid: machine.uid.to_string(),
        generation: now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64,
        machine: machine.name.clone(),
        cluster: machine.location.clone(),
        drained: posting.drained,
        log_limit: context.config.limits.log_bytes,
        serial: posting.serial,
        ..Orders::default()
    };

    let (mut secrets, mut lives) = (BTreeSet::new(), Vec::new());
    for (name, job) in &posting.jobs {
        let wanted = spec_of(&job.version)?;
        let spec: JobSpec = parse_stored(&wanted.spec, || format!("a version of job {name}"))?;
        lives.extend(spec.schedule.map(|schedule| schedule.offline_for().get()));
        secrets.extend(spec.secrets.into_values());
        orders.jobs.push(OrderedJob { name: name.clone(), wanted: Some(wanted), since_ms: job.since_ms });
    }
    for (name, daemon) in &posting.daemons {
        let (wanted, fallback) = (spec_of(&daemon.version)?, daemon.fallback.as_ref().map(spec_of).transpose()?);
        for VersionedSpec { spec, .. } in [&wanted].into_iter().chain(&fallback) {
            let spec: DaemonSpec = parse_stored(spec, || format!("a version of daemon {name}"))?;
            secrets.extend(spec.secrets.into_values());
        }
        lives.push(Duration::from_millis(daemon.offline_for_ms));
        orders.daemons.push(OrderedDaemon {
            name: name.clone(),
            uid: daemon.uid.clone(),
            wanted: Some(wanted),
            fallback,
            min_healthy_ms: daemon.min_healthy_ms,
            offline_for_ms: daemon.offline_for_ms,
        });
    }
    if let Some(upgrade) = &posting.upgrade
        && let Some(signed) = context.db.signed_release(&upgrade.digest).await?
    {
        let program = Signed::decode(&*signed).map_err(|_| Reason::Internal.status("a release cannot be read"))?;
        orders.upgrade = Some(OrderedUpgrade {
            id: upgrade.id.clone(),
            program: Some(program),
            timeout_ms: upgrade.timeout_ms,
            sessions_wait_ms: upgrade.sessions_wait_ms,
        });
    }
    orders.expires_ms = millis(*now + lives.iter().copied().max().unwrap_or(SHORTEST_LIFE));
    let reissue_after = lives.iter().map(|life| *life / 4).fold(REISSUE, Duration::min);
    Ok(Draft { orders, secrets, reissue_after })
}

/// Seals the secrets that have a value, and gives those that must not reach a disk. They are audited before they are sent,
/// unless the stream has sent them before.
async fn add_secrets(
    context: &Context,
    Standing { project, machine, .. }: &Standing,
    draft: &mut Draft,
    is_repeat: bool,
) -> Result<BTreeMap<String, Bytes>, Status> {
    let mut passing = BTreeMap::new();
    if draft.secrets.is_empty() {
        return Ok(passing);
    }
    let filter = Filter { names: Some(draft.secrets.iter().cloned().collect()), ..Filter::all(project, Kind::Secret) };
    let key = context.db.sealing_key(machine.uid).await?;
    let mut delivered = Vec::new();
    for (name, secret) in Secrets::new(context.db.list_all(&filter).await?).0 {
        let Ok(found) = context.secrets.for_run(project, &[(String::new(), name.clone())].into()).await? else {
            continue;
        };
        let sealed = sealing::seal(&key, &found.values[""], &sealing::standing_context(&name));
        delivered.push(format!("secret/{name}"));
        let place = if secret.is_offline { &mut draft.orders.sealed_secrets } else { &mut passing };
        place.insert(name, sealed.map_err(|error| Reason::Internal.status(error.to_string()))?.into());
    }
    if !is_repeat && !delivered.is_empty() {
        let entry = NewEntry {
            project: project.clone(),
            actor: "control".into(),
            action: "deliver".into(),
            targets: delivered,
            refused: false,
            detail: format!("to the standing orders of machine/{}", machine.name),
        };
        context.db.audit(&[entry]).await?;
    }
    Ok(passing)
}

pub async fn follow_orders(context: &Context, machine: Uuid) -> Result<Replies<OrdersUpdate>, Status> {
    let permit = STREAMS.acquire(&machine.to_string()).map_err(|_| {
        retry_later(format!("this machine is at its limit of {MAX_STREAMS} streams of orders"), Duration::from_secs(5))
    })?;
    let (context, mut hint) = (context.clone(), context.db.hints().subscribe(Hint::Orders(machine)));
    standing_of(&context.db, machine).await?;
    Ok(Box::pin(async_stream::try_stream! {
        let _permit = permit;
        let (mut sent, mut sent_secrets, mut reissue_at) = (None, None, Instant::now());
        loop {
            let standing = standing_of(&context.db, machine).await?;
            let (posting, stops) = (Posting::of(&standing)?, context.db.fired_stops(machine).await?);
            let current = Some((posting.clone(), standing.machine.name.clone(), stops.clone()));
            if sent != current || Instant::now() >= reissue_at {
                let mut draft = draft(&context, &standing, &posting).await?;
                let secrets = Some((draft.secrets.clone(), posting.secrets_revision));
                let passing_secrets = add_secrets(&context, &standing, &mut draft, sent_secrets == secrets).await?;
                (sent, sent_secrets, reissue_at) = (current, secrets, Instant::now() + draft.reissue_after);
                yield OrdersUpdate { orders: Some(context.keys.signer.get().sign(&draft.orders)), passing_secrets, stops };
            }
            hint.next_or(POLL.min(reissue_at.saturating_duration_since(Instant::now()))).await;
        }
    }))
}
