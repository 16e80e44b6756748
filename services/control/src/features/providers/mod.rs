//! Providers: the services that nodes serve through the gateway.

mod status;

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{
    Invalid, Metadata,
    kinds::{Models, ProviderSpec},
};
use serde_json::{Value, json};
use tonic::Status;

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

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        if let Some(pem) = &self.ca {
            outrigger_identity::tls::roots(pem).map_err(|error| Invalid::new("spec.ca", error.to_string()))?;
        }
        if self.models != Models::default() {
            draft.rights.push((Verb::Apply, Target::Models));
        }
        draft.unplaced = (self.placement.is_empty() && self.daemon.is_none()).then_some(Unplaced::Provider);
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, None).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        status::start(context);
        Ok(())
    }
}
