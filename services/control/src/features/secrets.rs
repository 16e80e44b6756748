//! Secrets, and setting their values.

use std::time::Duration;

use outrigger_db::{Db, Stored, hooks::Hook, resources::Filter, secrets::StoredSecret};
use outrigger_model::{Invalid, Kind, Metadata, kinds::SecretSpec, names};
use outrigger_proto::Reason;
use outrigger_runtime::Pace;
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{
    context::Context,
    resources::{Behaviour, Confinement, Creation, Draft, Power, Request},
};

const MAX_VALUE_BYTES: usize = 16 * 1024;
const ROTATION_POLL: Duration = Duration::from_secs(2);

#[tonic::async_trait]
impl Behaviour for SecretSpec {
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

    fn admit(&self, _: &Context, _: &mut Draft) -> Result<(), Invalid> {
        Ok(())
    }

    async fn admit_together(_: &Request<'_>, _: &mut [Draft]) -> Result<(), Status> {
        Ok(())
    }

    async fn delete(request: &Request<'_>, found: Stored) -> Result<Stored, Status> {
        request.delete(&found, Some(Hook::new("on_secret_deleted"))).await
    }

    async fn complete(_: &Db, _: &Filter, _: &mut [Stored]) -> outrigger_db::Result<()> {
        Ok(())
    }

    fn start(context: &Context) -> anyhow::Result<()> {
        // Never again at once: while replicas disagree on the first key, each would undo the other's work without end.
        context.every("rotation", ROTATION_POLL, &[], async |context: Context| {
            context.secrets.rotate().await.map(|()| Pace::Idle)
        });
        Ok(())
    }
}

/// Says whether the Secret had to be made.
pub async fn set_value(
    context: &Context,
    project: &str,
    name: String,
    value: &[u8],
    actor: &str,
) -> Result<bool, Status> {
    names::check_name(&name).map_err(|why| Reason::Invalid.status(why))?;
    let fault = match value.len() {
        0 => Some("the value is empty"),
        bytes if bytes > MAX_VALUE_BYTES => Some("the value is larger than the limit of 16 KiB"),
        _ if value.contains(&0) => {
            Some("the value holds a zero byte, which no variable can; encode it, in base64 for one")
        }
        _ => None,
    };
    if let Some(why) = fault {
        return Err(Reason::Invalid.status(why));
    }
    context.space.admit_one(project, Kind::Secret, &name).await?;
    let value =
        context.secrets.encrypt(project, &name, value).map_err(|error| Reason::Internal.status(error.to_string()))?;
    Ok(context.db.set_secret(&StoredSecret { project: project.to_owned(), name, value }, actor).await?)
}
