//! The limits on how many resources there are. Loops read whole kinds, so one project could otherwise take all of control's memory.

use outrigger_db::{Db, quotas::Weighed};
use outrigger_model::Kind;
use outrigger_proto::Reason;
use tonic::Status;

use super::Quota;

pub struct Space {
    db: Db,
    resources: Quota<(String, Kind)>,
    /// Objects and mirrors are only ever read in pages, so there may be many more.
    objects: Quota<(String, Kind)>,
    /// By cluster, so that none can crowd out another's.
    mirrors: Quota<(String, String)>,
}

impl Space {
    pub fn new(db: &Db, resources: u64, objects: u64) -> Self {
        Self {
            db: db.clone(),
            resources: Quota::new(resources),
            objects: Quota::new(objects),
            mirrors: Quota::new(objects),
        }
    }

    /// A call is taken whole while there is any room, or if it adds nothing. Mirrored objects are all of one cluster.
    pub async fn admit(&self, project: &str, kind: Kind, resources: &[Weighed<'_>]) -> Result<(), Status> {
        let (Some(first), db) = (resources.first(), &self.db) else { return Ok(()) };
        let weight = resources.iter().map(|resource| resource.weight).sum();
        let is_mirror = matches!(kind, Kind::Mirrored(_));
        let (quota, setting) =
            if is_mirror || kind == Kind::Object { (&self.objects, "objects") } else { (&self.resources, "resources") };
        let has_room = if is_mirror {
            let key = (project.to_owned(), first.cluster.to_owned());
            self.mirrors.take(key, weight, db.weight_of_mirror(project, first.cluster)).await?
        } else {
            quota.take((project.to_owned(), kind), weight, db.weight_of_kind(project, kind)).await?
        };
        if has_room || !db.would_grow(project, kind, resources).await? {
            return Ok(());
        }
        let (whose, what, advice) = match is_mirror {
            true => (format!("the mirror of cluster {}", first.cluster), "objects", "mirror fewer kinds"),
            false => (format!("project {project}"), kind.plural(), "delete some"),
        };
        Err(Reason::Refused.status(format!(
            "{whose} is at its limit of {} {what}, where each KiB of one counts as one more; {advice}, or raise control's limits.{setting}",
            quota.limit
        )))
    }

    /// For a resource that its own call makes, with next to no spec.
    pub async fn admit_one(&self, project: &str, kind: Kind, name: &str) -> Result<(), Status> {
        self.admit(project, kind, &[Weighed { cluster: "", namespace: "", name, weight: 1 }]).await
    }
}
