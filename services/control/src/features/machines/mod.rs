//! Machines: joining, revoking, and the Machine kind.

mod members;

pub use members::Members;

use outrigger_db::{Db, Stored, hooks::Hook, machines::revocation_reason, resources::Filter};
use outrigger_model::{Invalid, Kind, Metadata, kinds::MachineSpec};
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    authz::{Target, Verb, authorise},
    features::{
        context::Context,
        resources::{Behaviour, Confinement, Creation, Draft, Request},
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
        // Deleting a machine revokes it.
        authorise(request.subject, Verb::Revoke, Target::Kind(Kind::Machine).within(&found.scope))?;
        let hook = Hook::new("on_machine_deleted").with_argument(revocation_reason(&found.name));
        let deleted = request.delete(&found, Some(hook)).await?;
        request.context.db.machine_revoked(request.project);
        Ok(deleted)
    }

    async fn complete(db: &Db, _: &Filter, found: &mut [Stored]) -> outrigger_db::Result<()> {
        let counts = db.runs_on(&found.iter().map(|machine| machine.uid).collect::<Vec<_>>()).await?;
        for machine in found {
            if let Some(count) = counts.get(&machine.uid) {
                let mut status: Value = machine.parse_status()?;
                status["worker"]["runs"] = (*count).into();
                machine.status = status.to_string();
            }
        }
        Ok(())
    }

    fn start(_: &Context) -> anyhow::Result<()> {
        Ok(())
    }
}
