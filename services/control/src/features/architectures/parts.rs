//! The kinds that architectures name or go by: Module, Gate, RemediationPolicy and Dependency.

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{DependencySpec, GateSpec, ModuleSpec, RemediationPolicySpec},
};
use serde_json::{Value, json};
use tonic::Status;

use super::{admit, decisions, gate};

use crate::authz::Verb;
use crate::features::{
    alerts::check_target,
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

const WAKE_USERS: Hook = Hook::new("wake_architectures_using");
const WAKE_WAITING: Hook = Hook::new("wake_waiting_architectures");

#[tonic::async_trait]
impl Behaviour for ModuleSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        self.source.secret_ref.as_deref().into_iter().collect()
    }

    /// It is the code of whichever architectures name it.
    fn powers(&self) -> Vec<Power> {
        vec![Power::OnAll(Verb::Apply, Kind::Architecture), Power::OnAll(Verb::Run, Kind::Machine)]
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(WAKE_USERS.only_for_new_spec());
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        admit::modules(drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(WAKE_USERS)).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
impl Behaviour for GateSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::Project
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::OnAll(Verb::Apply, Kind::Architecture)]
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        gate::validator(self).map_err(|why| Invalid::new("spec.schema", why.chars().take(1200).collect::<String>()))?;
        draft.item.hook = Some(WAKE_USERS.only_for_new_spec());
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(WAKE_USERS)).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
impl Behaviour for RemediationPolicySpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, metadata: &Metadata) -> Confinement {
        Confinement::Cluster(metadata.cluster.clone())
    }

    fn secrets(&self) -> Vec<&str> {
        self.escalation.tiers.iter().filter_map(|tier| tier.target.secret()).collect()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::OnAll(Verb::Apply, Kind::Architecture)]
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, context: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        for (index, tier) in self.escalation.tiers.iter().enumerate() {
            check_target(&context.config.alerts, &tier.target, &format!("spec.escalation.tiers[{index}].target"))?;
        }
        draft.item.hook = Some(WAKE_USERS.only_for_new_spec());
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        decisions::check_apply(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        decisions::check_delete(request, &found).await?;
        request.delete(&found, Some(WAKE_USERS)).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
impl Behaviour for DependencySpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, metadata: &Metadata) -> Confinement {
        Confinement::Cluster(metadata.cluster.clone())
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        vec![Power::OnAll(Verb::Apply, Kind::Architecture)]
    }

    fn first_status(&self) -> Value {
        json!({})
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(WAKE_WAITING.only_for_new_spec());
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        admit::dependencies(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(WAKE_WAITING)).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
