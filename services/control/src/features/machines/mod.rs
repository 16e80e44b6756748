//! Machines: joining, renaming, revoking, and the Machine kind.

mod labels;
mod members;
mod rename;

pub use members::Members;
pub use rename::rename;

use outrigger_db::{Db, Stored, hooks::Hook, machines::revocation_reason, parse_stored, resources::Filter};
use outrigger_model::{Invalid, Kind, Metadata, kinds::MachineSpec};
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    authz::{Target, Verb, authorise},
    features::{
        context::Context,
        resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
    },
};

#[tonic::async_trait]
impl Behaviour for MachineSpec {
    const CREATION: Creation = Creation::Elsewhere {
        refusal: "a machine is made by joining, with a join token",
        missing: "no such machine has joined; see `outrigger join-token create --help`",
    };

    fn confinement(&self, _: &Metadata) -> Confinement {
        Confinement::AsStored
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

    async fn admit_together(request: &Request<'_>, drafts: &mut [Draft]) -> Result<(), Status> {
        for draft in drafts.iter().filter(|draft| draft.item.kind == Kind::Machine) {
            labels::check_drawn(request, draft).await?;
        }
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        // Deleting a machine revokes it.
        authorise(request.subject, Verb::Revoke, Target::Kind(Kind::Machine).within(&found.scope))?;
        let hook = Hook::new("on_machine_deleted").with_argument(revocation_reason(&found.name));
        let deleted = request.delete(&found, Some(hook)).await?;
        request.context.db.machine_revoked(request.project, found.uid);
        Ok(deleted)
    }

    async fn complete(db: &Db, _: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        let uids: Vec<_> = found.iter().map(|machine| machine.uid).collect();
        let (counts, usage) = (db.runs_on(&uids).await?, db.usage_of(&uids).await?);
        for machine in found.iter_mut().filter(|it| counts.contains_key(&it.uid) || usage.contains_key(&it.uid)) {
            let mut status: Value = machine.parse_status()?;
            if let Some(count) = counts.get(&machine.uid) {
                status["worker"]["runs"] = (*count).into();
            }
            if let Some(usage) = usage.get(&machine.uid) {
                status["usage"] = parse_stored(usage, || format!("the usage of machine {}", machine.name))?;
            }
            machine.status = status.to_string();
        }
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
