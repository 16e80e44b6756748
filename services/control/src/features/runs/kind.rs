//! The Run kind. Most runs do not come by an apply, but through `submit`.

use outrigger_db::{Db, Stored, apply::Note, delete::RunDeletion, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{RunSpec, RunStatus},
};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    authz::{Target, Verb, authorise},
    features::{
        context::Context,
        placement::{Template, request_in_words},
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
        rollouts,
    },
    store::not_found,
};

#[tonic::async_trait]
impl Behaviour for RunSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        self.secrets.values().map(String::as_str).collect()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::to_run(&self.placement, &self.user)]
    }

    fn first_status(&self) -> Value {
        json!(RunStatus::default())
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        // Only its labels can be applied.
        draft.item.must_exist = self.workflow.is_some() || self.step.is_some();
        let template = Template::new(&draft.project, self);
        draft.queue_as(&template);
        draft.item.note =
            Some(Note { detail: request_in_words(self, &Default::default(), false), ..template.note }.into());
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        let name = &found.name;
        if super::is_session(&found) {
            authorise(request.subject, Verb::Delete, Target::Recordings.of(""))?;
        }
        match request.context.db.delete_run(request.project, &found, &request.subject.actor()).await? {
            RunDeletion::Deleted(deleted) => Ok(*deleted),
            RunDeletion::Missing => Err(not_found(Kind::Run, name)),
            RunDeletion::NotEnded => Err(Reason::Refused.status(format!("run {name} has not ended; cancel it first"))),
            RunDeletion::Awaited => Err(Reason::Refused
                .status(format!("the rollout or the workflow of run {name} has not counted it yet; try again"))),
        }
    }

    async fn complete(db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        super::waiting::explain(db, filter, found).await
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        rollouts::start(context);
        Ok(())
    }
}
