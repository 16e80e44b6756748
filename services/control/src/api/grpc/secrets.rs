//! Setting a secret's value.

use outrigger_db::resources::Filter;
use outrigger_model::Kind;
use outrigger_proto::v1::{secret_service_server::SecretService, *};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{Target, Verb, allows, authorise},
    features::secrets,
};

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Result<Response<SetSecretResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let SetSecretRequest { project, name, value } = request.into_inner();
        let project = authorise(&subject, Verb::Apply, Target::Kind(Kind::Secret).of(&project).some())?;
        let secrets = Target::Kind(Kind::Secret).within("");
        if !allows(&subject, Verb::Apply, secrets) {
            let stored = self.context.db.find(&Filter::all(project, Kind::Secret), &name).await?.pop();
            authorise(
                &subject,
                Verb::Apply,
                secrets.one(&name, &stored.map(|stored| stored.labels.0).unwrap_or_default()),
            )?;
        }
        let created = secrets::set_value(&self.context, project, name, &value, &subject.actor()).await?;
        Ok(Response::new(SetSecretResponse { created }))
    }
}
