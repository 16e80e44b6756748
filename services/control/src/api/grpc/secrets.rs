//! Setting a secret's value.

use outrigger_model::Kind;
use outrigger_proto::v1::{secret_service_server::SecretService, *};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{Target, Verb, authorise},
    features::secrets,
};

#[tonic::async_trait]
impl SecretService for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Result<Response<SetSecretResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let SetSecretRequest { project, name, value } = request.into_inner();
        let project = authorise(&subject, Verb::Apply, Target::Kind(Kind::Secret).of(&project))?;
        authorise(&subject, Verb::Apply, Target::Kind(Kind::Secret).within(""))?;
        let created = secrets::set_value(&self.context, project, name, &value, &subject.actor()).await?;
        Ok(Response::new(SetSecretResponse { created }))
    }
}
