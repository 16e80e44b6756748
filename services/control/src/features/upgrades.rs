//! The Upgrade kind. `standing` decides which machines upgrade when.

use outrigger_db::{Db, Stored, hooks::Hook, parse_stored, resources::Filter};
use outrigger_model::{
    Invalid, Kind, Metadata,
    kinds::{UpgradeSpec, UpgradeStatus},
};
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request, invalid_at},
    standing,
};

#[tonic::async_trait]
impl Behaviour for UpgradeSpec {
    const CREATION: Creation = Creation::ByApply;

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::by_placement(&self.placement.cluster)
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::new()
    }

    fn powers(&self) -> Vec<Power> {
        Vec::new()
    }

    fn first_status(&self) -> Value {
        json!(UpgradeStatus::default())
    }

    fn admit(&self, _: &Context, draft: &mut Draft) -> Result<(), Invalid> {
        draft.item.hook = Some(Hook::new("on_standing_applied"));
        Ok(())
    }

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        let releases = request.context.db.releases().await?;
        for (index, draft) in drafts.iter().enumerate().filter(|(_, draft)| draft.item.kind == Kind::Upgrade) {
            let Self { version, .. } = parse_stored(&draft.item.spec, || "an upgrade's spec".into())?;
            if !releases.iter().flat_map(|release| &release.program).any(|program| program.version == version) {
                let why = format!(
                    "there is no release of {version}; see `outrigger release list`, or add one with `release add`"
                );
                return Err(invalid_at(index, Invalid::new("spec.version", why)));
            }
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, None).await
    }

    async fn complete(db: &Db, filter: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        standing::add_machines(db, &filter.project, found).await
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
