//! Custom resources become Outrigger's own, and get their status back. Control does all the rest.

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use outrigger_client::{Client, Filter, Kind, Reason, Reference, Resource};
use outrigger_dial::{Backoff, root_cause};
use outrigger_informer::{Handler, Informer, Located};
use outrigger_model::kinds::{ArchitectureStatus, tolerate};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    crds::{self, KINDS},
    object::{Object, UNREADABLE},
};

const FINALIZER: &str = "outrigger.dev/finalizer";
/// For one that was refused, since what it names may be on its way.
const RETRY: Duration = Duration::from_secs(5);

/// A kind, a namespace and a name.
type Key = (Kind, String, String);

struct Known {
    object: DynamicObject,
    is_stub: bool,
    /// The generation that control has.
    applied: Option<i64>,
}

struct Translator {
    control: Client,
    kube: kube::Client,
    cluster: String,
    known: HashMap<Key, Known>,
    /// Those that a list, which is under way, has not had yet.
    unlisted: BTreeSet<Key>,
    /// Those that have gone from Kubernetes, and that control may still have.
    gone: BTreeSet<Key>,
}

pub async fn run(control: Client, kube: kube::Client) -> anyhow::Result<Infallible> {
    let mut backoff = Backoff::up_to(RETRY);
    let cluster = loop {
        match control.who_am_i().await {
            Ok(identity) => break identity.token.cluster,
            Err(_) => backoff.wait().await,
        }
    };
    let (informer, (changed, mut changes)) =
        (Informer::new(control.clone(), Filter::new(Kind::Architecture)), mpsc::unbounded_channel());
    let tell = move |found: &Located| {
        _ = changed.send((
            Kind::Architecture,
            found.object.metadata.namespace.clone(),
            found.object.metadata.name.clone(),
        ))
    };
    let (added, updated) = (tell.clone(), tell.clone());
    informer.register(
        Handler::all_clusters().on_add(move |new, _| added(new)).on_update(move |_, new| updated(new)).on_delete(tell),
    );

    let mut events = stream::select_all(KINDS.map(|kind| {
        let api = Api::<Object>::all_with(kube.clone(), &crds::resource(kind));
        watcher(api, watcher::Config::default().timeout(30)).default_backoff().map(move |event| (kind, event)).boxed()
    }));
    let mut translator =
        Translator { control, kube, cluster, known: HashMap::new(), unlisted: BTreeSet::new(), gone: BTreeSet::new() };
    let work = async {
        let (mut dirty, mut failed, mut retry) = (BTreeSet::new(), BTreeSet::new(), tokio::time::interval(RETRY));
        loop {
            tokio::select! {
                biased;
                Some((kind, event)) = events.next() => dirty.extend(event.into_iter().flat_map(|event| translator.hear(kind, event))),
                Some(key) = changes.recv() => drop(dirty.insert(key)),
                _ = retry.tick() => dirty.append(&mut failed),
                // The parts come before the architectures that name them.
                () = async {}, if !dirty.is_empty() => {
                    let Some(key) = dirty.pop_last() else { continue };
                    if let Err(error) = translator.sync(&key).await {
                        tracing::debug!(kind = %key.0, namespace = key.1, name = key.2, "not in step yet: {}", root_cause(&*error));
                        failed.insert(key);
                    }
                }
            }
        }
    };
    tokio::select! {
        never = work => never,
        error = informer.run() => Err(anyhow::Error::from(error).context(crate::NEEDS_TOKEN)),
    }
}

impl Translator {
    /// Gives the keys of what needs work. A write of the status, which keeps the generation, needs none.
    fn hear(&mut self, kind: Kind, event: watcher::Event<Object>) -> Vec<Key> {
        let key = |object: &DynamicObject| (kind, object.namespace().unwrap_or_default(), object.name_any());
        let Object { object, is_stub } = match event {
            watcher::Event::Apply(object) | watcher::Event::InitApply(object) => object,
            watcher::Event::Delete(object) => return self.forget(vec![key(&object.object)]),
            watcher::Event::Init => {
                self.unlisted.extend(self.known.keys().filter(|(own, ..)| *own == kind).cloned());
                return Vec::new();
            }
            watcher::Event::InitDone => {
                let missing = self.unlisted.extract_if(.., |(own, ..)| *own == kind).collect();
                return self.forget(missing);
            }
        };
        let version = |object: &DynamicObject| {
            let is_deleted = object.metadata.deletion_timestamp.is_some();
            (
                object.uid(),
                object.metadata.generation,
                is_deleted,
                object.labels().clone(),
                object.finalizers().to_vec(),
            )
        };
        let key = key(&object);
        self.unlisted.remove(&key);
        self.gone.remove(&key);
        let old = self.known.remove(&key).filter(|old| version(&old.object) == version(&object));
        self.known.insert(key.clone(), Known { object, is_stub, applied: old.as_ref().and_then(|old| old.applied) });
        old.is_none().then_some(key).into_iter().collect()
    }

    fn forget(&mut self, keys: Vec<Key>) -> Vec<Key> {
        self.known.retain(|key, _| !keys.contains(key));
        self.gone.extend(keys.iter().cloned());
        keys
    }

    /// For one that went without its finalizer. In Kubernetes that means "skip the cleaning up", so nothing is destroyed.
    async fn let_go(&self, kind: Kind, reference: &Reference) -> outrigger_client::Result<()> {
        let Some(mut found) = self.find(reference).await? else { return Ok(()) };
        if kind == Kind::Architecture && found.spec["deletionPolicy"] == "Destroy" {
            found.spec["deletionPolicy"] = "Orphan".into();
            self.control.replace(&[found]).await?;
        }
        self.control.delete(reference).await.map(drop)
    }

    async fn find(&self, reference: &Reference) -> outrigger_client::Result<Option<Resource>> {
        match self.control.get(reference).await {
            Err(error) if error.reason() == Some(Reason::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn sync(&mut self, key @ (kind, namespace, name): &Key) -> anyhow::Result<()> {
        let (api, reference) = (
            Api::<Object>::namespaced_with(self.kube.clone(), namespace, &crds::resource(*kind)),
            Filter::new(*kind).cluster(&self.cluster).namespace(namespace).named(name),
        );
        if self.gone.contains(key) {
            self.let_go(*kind, &reference).await?;
            self.gone.remove(key);
        }
        let Some(&Known { ref object, is_stub, applied }) = self.known.get(key) else { return Ok(()) };
        let (object, generation, is_deleted) =
            (object.clone(), object.metadata.generation, object.metadata.deletion_timestamp.is_some());
        // With its uid, an apply cannot make one anew that has gone.
        let patch = |finalizers: &[&str]| json!({"apiVersion": outrigger_model::API_VERSION, "kind": kind.as_str(), "metadata": {"name": name, "uid": object.uid(), "finalizers": finalizers}});
        let (as_finalizer, has_finalizer) =
            (PatchParams::apply("outrigger-finalizer").force(), object.finalizers().iter().any(|own| own == FINALIZER));
        if !has_finalizer && is_deleted {
            return Ok(());
        } else if !has_finalizer {
            api.patch(name, &as_finalizer, &Patch::Apply(patch(&[FINALIZER]))).await?;
        }

        let (mut wanted, exists) =
            (Resource::new(*kind, name, object.data["spec"].clone()), self.find(&reference).await?.is_some());
        (wanted.metadata.cluster, wanted.metadata.namespace, wanted.metadata.labels) =
            (self.cluster.clone(), namespace.clone(), object.labels().clone());
        let (doubts, mut refusal) = (tolerate(*kind, &mut wanted.spec), None);
        // One that is being deleted may still change its deletionPolicy.
        if is_stub {
            refusal = Some(anyhow::anyhow!(UNREADABLE));
        } else if if exists { applied != generation } else { !is_deleted } {
            match self.control.apply(&[wanted]).await {
                Ok(_) => drop(self.known.entry(key.clone()).and_modify(|known| known.applied = generation)),
                Err(error) if error.is_transient() => return Err(error.into()),
                Err(error) => refusal = Some(error.into()),
            }
        }
        let mut found = self.find(&reference).await?;
        if is_deleted && found.as_ref().is_some_and(|found| found.phase() != "Finalizing") {
            self.control.delete(&reference).await?;
            found = self.find(&reference).await?;
        }
        if is_deleted && found.is_none() {
            api.patch(name, &as_finalizer, &Patch::Apply(patch(&[]))).await?;
            return Ok(());
        }

        let why = refusal.as_ref().filter(|_| !is_deleted).map(|error| error.to_string().replace("resources[0].", ""));
        let status = status(*kind, &object, found.as_ref(), why.as_deref(), &doubts);
        if status != object.data["status"] {
            let patch = json!({"apiVersion": outrigger_model::API_VERSION, "kind": kind.as_str(), "metadata": {"name": name}, "status": status});
            api.patch_status(name, &PatchParams::apply("outrigger-operator").force(), &Patch::Apply(patch)).await?;
            self.known.entry(key.clone()).and_modify(|known| known.object.data["status"] = status);
        }
        refusal.map_or(Ok(()), Err)
    }
}

/// Outrigger's own, in the generations of Kubernetes.
fn status(
    kind: Kind,
    object: &DynamicObject,
    found: Option<&Resource>,
    refusal: Option<&str>,
    doubts: &[String],
) -> Value {
    let (now, last) = (
        Timestamp::now(),
        serde_json::from_value::<ArchitectureStatus>(object.data["status"].clone()).unwrap_or_default(),
    );
    let own = found
        .filter(|_| kind == Kind::Architecture && refusal.is_none())
        .and_then(|found| Some((found.status_as::<ArchitectureStatus>().ok()?, found.metadata.generation)));
    let (mut status, is_current) =
        own.map_or((last, false), |(own, generation)| (own.clone(), own.observed_generation == generation));
    match refusal {
        Some(why) => status.set("Ready", Some(false), "Refused", why, now),
        None if kind != Kind::Architecture => status.set("Ready", Some(true), "Stored", "Outrigger has it", now),
        None if !is_current => status.set("Ready", Some(false), "Pending", "its spec has not been planned yet", now),
        None => {}
    }
    if !doubts.is_empty() {
        status.set("UnknownValue", Some(true), "NotUnderstood", &doubts.join("; "), now);
    } else if kind != Kind::Architecture {
        status.conditions.retain(|condition| condition.r#type != "UnknownValue");
    }
    let mut shown = if kind == Kind::Architecture { json!(status) } else { json!({"conditions": status.conditions}) };
    if kind == Kind::Architecture && !is_current {
        (shown["phase"], shown["reason"]) =
            (json!(if refusal.is_some() { "Failed" } else { "Pending" }), json!(refusal.unwrap_or_default()));
    }
    shown["observedGeneration"] = json!(object.metadata.generation);
    shown["conditions"]
        .as_array_mut()
        .into_iter()
        .flatten()
        .for_each(|condition| condition["observedGeneration"] = json!(object.metadata.generation));
    shown
}
