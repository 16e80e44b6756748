//! Which kinds a project's clusters mirror, and which copies are old. It is kept current in memory, so that a request
//! costs the same however many clusters there are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_db::{Stored, feed::Cursor, resources::Filter};
use outrigger_model::{
    Kind, MirroredKind,
    kinds::{ClusterSpec, ClusterStatus, ServedKind},
};
use outrigger_proto::v1::event::Type;
use parking_lot::Mutex;
use tonic::Status;

use crate::{
    service::Watch,
    topic::{Found, Topic},
};

const CATCH_UP_EVERY: Duration = Duration::from_secs(1);
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// One way in which clusters describe a kind.
pub struct Variant {
    pub served: ServedKind,
    pub clusters: Vec<String>,
}

#[derive(Default)]
pub struct Mirrored {
    /// The commonest is first.
    pub variants: Vec<Variant>,
    /// Each cluster whose copies may be old or missing, with a sentence that says so.
    pub troubles: Vec<(String, String)>,
}

pub type Catalogue = BTreeMap<MirroredKind, Mirrored>;

/// One kind of one cluster.
#[derive(PartialEq)]
struct Source {
    kind: MirroredKind,
    served: Option<ServedKind>,
    trouble: Option<String>,
}

fn sources(cluster: &Stored) -> outrigger_db::Result<Vec<Source>> {
    let (name, spec, status) =
        (&cluster.name, cluster.parse_spec::<ClusterSpec>()?, cluster.parse_status::<ClusterStatus>()?);
    let sources = spec.mirror.iter().filter_map(|source| {
        let own = status.kinds.iter().find(|own| (&own.api_version, &own.kind) == (&source.api_version, &source.kind));
        let served = own.and_then(|own| own.served.clone());
        let named = || MirroredKind::new(source.plural.as_ref().unwrap_or(&source.kind), source.group());
        let kind = served.as_ref().and_then(ServedKind::name).or_else(named)?;
        let (plural, synced_at) = (kind.as_str(), status.last_synced_at);
        let trouble = match own {
            _ if status.phase == "Offline" => Some(match synced_at {
                Some(at) => format!("cluster {name} is offline, so its {plural} are as of {at:.0}"),
                None => format!("cluster {name} is offline, so its {plural} may be old or missing"),
            }),
            Some(own) if own.state == "NotServed" => None,
            Some(own) if own.state == "Synced" => own.refused.first().map(|why| format!("cluster {name}: {why}")),
            Some(own) if !own.reason.is_empty() => {
                Some(format!("the {plural} of cluster {name} may be old or missing: {}", own.reason))
            }
            _ => Some(format!("the {plural} of cluster {name} may be old or missing: they are not in sync yet")),
        };
        Some(Source { kind, served, trouble })
    });
    Ok(sources.collect())
}

struct Followed {
    topic: Arc<Topic>,
    through: Cursor,
    clusters: BTreeMap<String, Vec<Source>>,
    /// Absent after a change.
    catalogue: Option<Arc<Catalogue>>,
}

impl Followed {
    async fn list(watch: &Watch, project: &str) -> Result<Self, Status> {
        let (topic, mut all) = (watch.topics.get(project, Kind::Cluster).await?, Vec::new());
        let through = watch.db.snapshot(&Filter::all(project, Kind::Cluster), |page, _| all.extend(page)).await?;
        let clusters = all.iter().map(|cluster| sources(cluster).map(|sources| (cluster.name.clone(), sources)));
        Ok(Self { topic, through, clusters: clusters.collect::<Result<_, _>>()?, catalogue: None })
    }

    /// Gives nothing if it must list again.
    fn caught_up(mut self, project: &str) -> Option<Self> {
        let all = Filter::all(project, Kind::Cluster);
        loop {
            let Found::Changes(step) = self.topic.after("", self.through) else { return None };
            for (r#type, cluster) in step.entries.iter().filter_map(|entry| entry.seen_by(&all)) {
                let now = if r#type == Type::Deleted { None } else { Some(sources(&cluster).ok()?) };
                if self.clusters.remove(&cluster.name) != now {
                    self.catalogue = None;
                }
                self.clusters.extend(now.map(|now| (cluster.name.clone(), now)));
            }
            self.through = step.through;
            if !step.more {
                return Some(self);
            }
        }
    }

    fn catalogue(&mut self) -> Arc<Catalogue> {
        let gather = || {
            let mut catalogue = Catalogue::new();
            for (cluster, source) in self.clusters.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it))) {
                let Mirrored { variants, troubles } = catalogue.entry(source.kind).or_default();
                troubles.extend(source.trouble.clone().map(|trouble| (cluster.clone(), trouble)));
                let Some(served) = &source.served else { continue };
                match variants.iter_mut().find(|variant| variant.served == *served) {
                    Some(variant) => variant.clusters.push(cluster.clone()),
                    None => variants.push(Variant { served: served.clone(), clusters: vec![cluster.clone()] }),
                }
            }
            catalogue.values_mut().for_each(|kind| kind.variants.sort_by_key(|it| Reverse(it.clusters.len())));
            Arc::new(catalogue)
        };
        self.catalogue.get_or_insert_with(gather).clone()
    }
}

type Shared = Arc<tokio::sync::Mutex<Option<Followed>>>;

/// Those of the projects whose fleet is in use, each with when it last was.
#[derive(Default)]
pub struct Catalogues(Mutex<HashMap<String, (Shared, Instant)>>);

impl Catalogues {
    pub async fn of(&self, watch: &Watch, project: &str) -> Result<Arc<Catalogue>, Status> {
        let shared = {
            let mut all = self.0.lock();
            let (shared, used_at) =
                all.entry(project.to_owned()).or_insert_with(|| (Shared::default(), Instant::now()));
            *used_at = Instant::now();
            shared.clone()
        };
        let mut held = shared.lock().await;
        let followed = match held.take().and_then(|followed| followed.caught_up(project)) {
            Some(followed) => followed,
            None => Followed::list(watch, project).await?,
        };
        Ok(held.insert(followed).catalogue())
    }

    /// Between requests, so that none finds that the changes it lacks have left memory.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CATCH_UP_EVERY).await;
            self.0.lock().retain(|_, (_, used_at)| used_at.elapsed() < FORGET_AFTER);
            for (project, (shared, _)) in self.0.lock().clone() {
                if let Ok(mut held) = shared.try_lock() {
                    *held = held.take().and_then(|followed| followed.caught_up(&project));
                }
            }
        }
    }
}
