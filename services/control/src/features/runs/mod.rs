//! Submitting, retrying and cancelling runs, and reading their output.

mod approvals;
mod idempotency;
mod kind;
mod logs;
mod request;
mod results;
mod retry;
mod submit;
mod tail;
mod waiting;

use std::sync::Arc;

use outrigger_db::{Stored, resources::Filter};
use outrigger_model::{Kind, kinds::RunSpec, names, ssh};
use outrigger_proto::v1::{self, LogsRequest, LogsResponse};
use outrigger_runtime::grpc::Replies;
use tonic::Status;

use self::logs::Followers;
use crate::{
    authz::{self, Authenticator, Subject, Target, Verb, authorise},
    features::{context::Context, resources::Resources},
    store::{missing, not_found},
};

pub struct Runs {
    context: Context,
    resources: Arc<Resources>,
    followers: Followers,
}

/// It goes by the spec, which nobody can change. The first test spares parsing that of any other run.
fn is_session(run: &Stored) -> bool {
    run.spec.contains(ssh::HANDLER) && run.parse_spec::<RunSpec>().is_ok_and(|spec| spec.is_session())
}

fn authorise_output(subject: &Subject, run: &Stored) -> Result<(), Status> {
    match is_session(run) {
        true => authorise(subject, Verb::Get, Target::Recordings.of("")).map(drop),
        false => authorise(subject, Verb::Logs, Target::Kind(Kind::Run).of("").one(&run.name, &run.labels.0)).map(drop),
    }
}

impl Runs {
    pub fn new(context: &Context, auth: Arc<Authenticator>, resources: Arc<Resources>) -> Self {
        let followers = Followers::new(&context.db, auth, context.config.limits.streams_per_token);
        Self { context: context.clone(), resources, followers }
    }

    /// A run with its id, if the filter leaves it. A token with a cluster finds one that is confined to that, or runs there.
    async fn find(&self, filter: &Filter, name: &str) -> Result<(i64, Stored), Status> {
        names::check_name(name).map_err(|_| not_found(Kind::Run, name))?;
        let is_left = |run: &Stored| {
            ["", &run.scope, &run.location].contains(&&*filter.confined_to) && filter.allows(name, &run.labels.0)
        };
        let found = self.context.db.find_run(&filter.project, name).await?;
        found.filter(|(_, run)| is_left(run)).ok_or_else(|| missing(filter, name))
    }

    pub async fn cancel(&self, subject: &Subject, filter: &Filter, name: &str) -> Result<v1::Resource, Status> {
        let (id, run) = self.find(filter, name).await?;
        authorise(subject, Verb::Cancel, Target::Kind(Kind::Run).within(&run.scope).one(name, &run.labels.0))?;
        self.context.db.cancel(&filter.project, id, &subject.actor(), "cancelled on request").await?;
        Ok(self.find(filter, name).await?.1.into_wire(&filter.project))
    }

    /// A session's output is its recording, which takes a right of its own and no other.
    pub async fn logs(&self, subject: Subject, request: LogsRequest) -> Result<Replies<LogsResponse>, Status> {
        let mut recording = None;
        if let Ok(project) = authorise(&subject, Verb::Get, Target::Recordings.of(&request.project)) {
            let filter = Filter { confined_to: subject.cluster().to_owned(), ..Filter::all(project, Kind::Run) };
            recording = self
                .find(&filter, &request.run)
                .await
                .ok()
                .filter(|(_, run)| is_session(run))
                .map(|(id, _)| (filter, id));
        }
        let (filter, id) = match recording {
            Some(found) => found,
            None => {
                let filter = authz::filter(&subject, Verb::Logs, Kind::Run, &request.project)?;
                let (id, run) = self.find(&filter, &request.run).await?;
                authorise_output(&subject, &run)?;
                (filter, id)
            }
        };
        self.followers.stream(subject, filter, id, request)
    }
}
