//! The Architecture kind.

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{ArchitecturePhase, ArchitectureSpec},
};
use serde_json::{Value, json};
use tonic::Status;

use super::{admit, decisions};

use crate::authz::Verb;
use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

#[tonic::async_trait]
impl Behaviour for ArchitectureSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, metadata: &Metadata) -> Confinement {
        Confinement::Cluster(metadata.cluster.clone())
    }

    fn secrets(&self) -> Vec<&str> {
        self.secrets.values().chain(&self.source.secret_ref).map(String::as_str).collect()
    }

    /// A Module may bring a secret to the machine.
    fn powers(&self) -> Vec<Power> {
        let of_module = self.source.name.as_ref().map(|_| Power::OnAll(Verb::Use, Kind::Secret));
        [Power::to_run(&self.placement, &self.user)].into_iter().chain(of_module).collect()
    }

    fn first_status(&self) -> Value {
        json!({"phase": ArchitecturePhase::Pending})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(Hook::new("wake_architecture").only_for_new_spec());
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        admit::architectures(request, drafts).await?;
        decisions::check_apply(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        // It goes only when a tick has destroyed or orphaned what it has made.
        decisions::request_deletion(&request.context.db, request.subject, request.project, found).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        super::start(context);
        Ok(())
    }
}
