//! Providers: the services that nodes serve through the gateway.

mod exposure;
mod status;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Invalid, Metadata, kinds::ProviderSpec};
use serde_json::{Value, json};
use tonic::Status;

pub use self::exposure::is_open;
use crate::{
    authz::{Target, Verb},
    features::{
        context::Context,
        placement::Unplaced,
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
    },
};

#[tonic::async_trait]
impl Behaviour for ProviderSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        self.upstream_token_secret_ref.as_deref().into_iter().collect()
    }

    /// It opens a port of its machines to callers.
    fn powers(&self) -> Vec<Power> {
        vec![Power::OnMachines(Verb::Call, self.placement.clone(), None)]
    }

    fn first_status(&self) -> Value {
        json!(status::pending(status::NO_NODE))
    }

    fn admit(&self, context: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        if let Some(pem) = &self.ca {
            outrigger_identity::tls::roots(pem).map_err(|error| Invalid::new("spec.ca", error.to_string()))?;
        }
        if self.has_models() {
            draft.rights.push((Verb::Apply, Target::ModelNames));
        }
        draft.unplaced = (self.placement.is_empty() && self.daemon.is_none()).then_some(Unplaced::Provider);
        exposure::admit(self, context, draft)
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        exposure::admit_together(request, drafts).await
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(exposure::HOOK)).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        status::start(context);
        Ok(())
    }
}
