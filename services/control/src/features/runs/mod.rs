//! Submitting, retrying and cancelling runs, and reading their output.

mod idempotency;
mod kind;
mod logs;
mod retry;
mod submit;
mod tail;
mod waiting;

use std::sync::Arc;

use outrigger_db::{Stored, resources::Filter};
use outrigger_model::{Kind, names};
use outrigger_proto::v1::{self, LogsRequest, LogsResponse};
use outrigger_runtime::grpc::Replies;
use tonic::Status;

use self::logs::Followers;
use crate::{
    authz::{Authenticator, Subject, Target, Verb, allows, authorise},
    features::{context::Context, resources::Resources},
    store::not_found,
};

pub struct Runs {
    context: Context,
    resources: Arc<Resources>,
    followers: Followers,
}

impl Runs {
    pub fn new(context: &Context, auth: Arc<Authenticator>, resources: Arc<Resources>) -> Self {
        let followers = Followers::new(&context.db, auth, context.config.limits.streams_per_token);
        Self { context: context.clone(), resources, followers }
    }

    /// A run with its id, if it is confined to a cluster that the subject may see, or runs in one.
    async fn find(&self, subject: &Subject, project: &str, name: &str) -> Result<(i64, Stored), Status> {
        names::check_name(name).map_err(|_| not_found(Kind::Run, name))?;
        let may_see = |cluster: &String| allows(subject, Verb::Get, Target::Kind(Kind::Run).within(cluster));
        let found = self.context.db.find_run(project, name).await?;
        found.filter(|(_, run)| may_see(&run.scope) || may_see(&run.location)).ok_or_else(|| not_found(Kind::Run, name))
    }

    pub async fn cancel(&self, subject: &Subject, project: &str, name: &str) -> Result<v1::Resource, Status> {
        let (id, run) = self.find(subject, project, name).await?;
        authorise(subject, Verb::Cancel, Target::Kind(Kind::Run).within(&run.scope))?;
        self.context.db.cancel(project, id, &subject.actor(), "cancelled on request").await?;
        Ok(self.find(subject, project, name).await?.1.into_wire(project))
    }

    pub async fn logs(
        &self,
        subject: Subject,
        filter: Filter,
        request: LogsRequest,
    ) -> Result<Replies<LogsResponse>, Status> {
        let (id, _) = self.find(&subject, &filter.project, &request.run).await?;
        self.followers.stream(subject, filter, id, request)
    }
}
