//! Which kinds a project's clusters mirror, and which copies are old. It is kept current in memory, so that a request
//! costs the same however many clusters there are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use outrigger_db::{Stored, feed::Cursor, resources::Filter};
use outrigger_model::{
    Kind, MirroredKind,
    copies::{self, Copies, LATE_AFTER},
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
    /// The clusters that mirror it, and the others that have an operator.
    pub clusters: BTreeSet<String>,
    pub left_out: BTreeSet<String>,
}

pub type Catalogue = BTreeMap<MirroredKind, Mirrored>;

/// A cluster that has an operator, or awaits one.
struct Cluster {
    spec: ClusterSpec,
    status: ClusterStatus,
    copies: Vec<Copies>,
    /// When its copies will be in doubt, unless it reports before.
    late_at: Option<Timestamp>,
}

impl Cluster {
    fn new(name: &str, spec: ClusterSpec, status: ClusterStatus) -> Self {
        let now = Timestamp::now();
        let late_at = status.last_synced_at.and_then(|at| at.checked_add(LATE_AFTER).ok()).filter(|at| *at > now);
        Self { copies: copies::of(name, &spec, &status, now), spec, status, late_at }
    }

    fn read(stored: &Stored) -> outrigger_db::Result<Option<(String, Self)>> {
        let cluster = Self::new(&stored.name, stored.parse_spec()?, stored.parse_status()?);
        Ok((!cluster.status.phase.is_empty()).then(|| (stored.name.clone(), cluster)))
    }
}

struct Followed {
    topic: Arc<Topic>,
    through: Cursor,
    clusters: BTreeMap<String, Cluster>,
    /// Absent after a change.
    catalogue: Option<Arc<Catalogue>>,
}

impl Followed {
    async fn list(watch: &Watch, project: &str) -> Result<Self, Status> {
        let (topic, mut all) = (watch.topics.get(project, Kind::Cluster).await?, Vec::new());
        let through = watch.db.snapshot(&Filter::all(project, Kind::Cluster), |page, _| all.extend(page)).await?;
        let clusters = all.iter().filter_map(|cluster| Cluster::read(cluster).transpose());
        Ok(Self { topic, through, clusters: clusters.collect::<Result<_, _>>()?, catalogue: None })
    }

    /// Gives nothing if it must list again.
    fn caught_up(mut self, project: &str) -> Option<Self> {
        let all = Filter::all(project, Kind::Cluster);
        loop {
            let Found::Changes(step) = self.topic.after("", self.through) else { return None };
            for (r#type, cluster) in step.entries.iter().filter_map(|entry| entry.seen_by(&all)) {
                let now = if r#type == Type::Deleted { None } else { Cluster::read(&cluster).ok()? };
                if self.clusters.remove(&cluster.name).map(|it| it.copies).as_ref()
                    != now.as_ref().map(|(_, it)| &it.copies)
                {
                    self.catalogue = None;
                }
                self.clusters.extend(now);
            }
            self.through = step.through;
            if !step.more {
                return Some(self);
            }
        }
    }

    fn catalogue(&mut self) -> Arc<Catalogue> {
        let now = Timestamp::now();
        for (name, cluster) in self.clusters.iter_mut().filter(|(_, it)| it.late_at.is_some_and(|at| at <= now)) {
            (*cluster, self.catalogue) = (Cluster::new(name, cluster.spec.clone(), cluster.status.clone()), None);
        }
        let gather = || {
            let mut catalogue = Catalogue::new();
            for (cluster, source) in
                self.clusters.iter().flat_map(|(name, own)| own.copies.iter().map(move |it| (name, it)))
            {
                let Mirrored { variants, troubles, .. } = catalogue.entry(source.kind).or_default();
                troubles.extend(source.doubt.clone().map(|doubt| (cluster.clone(), doubt)));
                let Some(served) = &source.served else { continue };
                match variants.iter_mut().find(|variant| variant.served == *served) {
                    Some(variant) => variant.clusters.push(cluster.clone()),
                    None => variants.push(Variant { served: served.clone(), clusters: vec![cluster.clone()] }),
                }
            }
            for (name, kind) in &mut catalogue {
                kind.variants.sort_by_key(|it| Reverse(it.clusters.len()));
                let has_it = |cluster: &&String| self.clusters[*cluster].copies.iter().any(|it| it.kind == *name);
                let (with, without): (Vec<_>, _) = self.clusters.keys().partition(has_it);
                [kind.clusters, kind.left_out] = [with, without].map(|all| all.into_iter().cloned().collect());
            }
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
