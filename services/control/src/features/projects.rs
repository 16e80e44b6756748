//! Projects. Each is a resource of the default project.

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{DEFAULT_PROJECT, Invalid, Metadata, kinds::ProjectSpec};
use outrigger_proto::Reason;
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

#[tonic::async_trait]
impl Behaviour for ProjectSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        Vec::new()
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(Hook::new("on_project_applied"));
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        if found.name == DEFAULT_PROJECT {
            return Err(Reason::Refused.status("the default project cannot be deleted"));
        }
        let in_use = format!("project {} still has resources; delete them first", found.name);
        let deleted = request.delete_unless_in_use(&found, Some(Hook::new("on_project_deleted")), &in_use).await?;
        request.context.db.tokens_revoked();
        Ok(deleted)
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
