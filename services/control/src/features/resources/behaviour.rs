//! What control does with a kind.

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{Invalid, Metadata, Spec};
use outrigger_proto::Reason;
use serde_json::Value;
use tonic::Status;

use super::{Draft, Power};
use crate::{authz::Subject, features::context::Context, store::not_found};

/// Every kind's spec implements this, in its own feature; control does not compile otherwise. Nothing here has a default,
/// so that each kind answers each question.
#[tonic::async_trait]
pub trait Behaviour: Spec + 'static {
    const CREATION: Creation;

    /// The cluster whose tokens may change it.
    fn confinement(&self, metadata: &Metadata) -> Confinement;

    /// The Secrets that it names. Whoever can name a secret can read it, so that takes a right of its own.
    fn secrets(&self) -> Vec<&str>;

    /// What it does with more than itself. Whoever may apply it by a Role's rule must have these rights too.
    fn powers(&self) -> Vec<Power>;

    /// The status of one that is new.
    fn first_status(&self) -> Value;

    /// Checks one resource by itself, and adds to its draft what must be stored with it.
    fn admit(&self, context: &Context, draft: &mut Draft) -> Result<(), Invalid>;

    /// Checks this kind's drafts against the others of their call, and against what is stored. It runs once for a call.
    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status>;

    /// Deletes one, for a subject that has the right to. Gives it as it was last.
    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status>;

    /// Adds to statuses that are being read whatever changes too often for the feed.
    async fn complete(db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()>;

    /// Starts the kind's loops, with [`Context::every`].
    fn start(context: &Context) -> anyhow::Result<()>;
}

#[derive(Clone, Copy)]
pub enum Creation {
    ByApply,
    /// An apply can only change one. The two texts are for a request to create one, and for an apply of one that is missing.
    Elsewhere {
        refusal: &'static str,
        missing: &'static str,
    },
}

pub enum Confinement {
    /// It belongs to the whole project, so no token with a cluster may change it.
    Project,
    Cluster(String),
    /// Its manifest does not say, and it keeps the cluster that it has.
    AsStored,
}

impl Confinement {
    pub fn by_placement(cluster: &Option<String>) -> Self {
        cluster.clone().map_or(Self::Project, Self::Cluster)
    }
}

/// Who asks for a change, and where.
pub struct Request<'a> {
    pub context: &'a Context,
    pub subject: &'a Subject,
    pub project: &'a str,
}

impl Request<'_> {
    /// Deletes a resource, and calls the hook in the same commit.
    pub async fn delete(&self, found: &Stored, hook: Option<Hook>) -> Result<Stored, Status> {
        self.delete_unless_in_use(found, hook, "it is still in use").await
    }

    /// `in_use` is what the caller is told if the hook refuses.
    pub async fn delete_unless_in_use(
        &self,
        found: &Stored,
        hook: Option<Hook>,
        in_use: &str,
    ) -> Result<Stored, Status> {
        match self.context.db.delete(self.project, found, &self.subject.actor(), hook).await {
            Ok(Some(deleted)) => Ok(deleted),
            Ok(None) => Err(not_found(found.kind.parse().map_err(Status::internal)?, &found.name)),
            Err(outrigger_db::Error::InUse) => Err(Reason::Refused.status(in_use)),
            Err(error) => Err(error.into()),
        }
    }
}
