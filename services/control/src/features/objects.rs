//! Objects: any JSON, which control only stores.

use outrigger_db::{Db, Stored, resources::Filter};
use outrigger_model::{Invalid, Metadata, kinds::ObjectSpec};
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

#[tonic::async_trait]
impl Behaviour for ObjectSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, metadata: &Metadata) -> Confinement {
        Confinement::Cluster(metadata.cluster.clone())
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

    fn admit(&self, _: &Context, _: &mut Draft) -> Result<(), Invalid> {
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

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
