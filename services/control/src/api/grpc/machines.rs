//! Joining, renewing and revoking machines, and the calls for their nodes.

use outrigger_db::resources::Filter;
use outrigger_model::Kind;
use outrigger_proto::v1::{machine_service_server::MachineService, *};
use outrigger_runtime::grpc::{Replies, attribution};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{self, Verb},
    features::machines,
    store::find_one,
};

#[tonic::async_trait]
impl MachineService for Api {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let attribution = attribution(&request);
        let membership = self.members.join(request.into_inner(), &attribution).await?;
        Ok(Response::new(JoinResponse { membership: Some(membership) }))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        Ok(Response::new(RenewResponse { membership: Some(self.members.renew(request.into_inner()).await?) }))
    }

    async fn confirm_stopped(
        &self,
        request: Request<ConfirmStoppedRequest>,
    ) -> Result<Response<ConfirmStoppedResponse>, Status> {
        self.members.confirm_stopped(request.into_inner()).await?;
        Ok(Response::new(ConfirmStoppedResponse {}))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Result<Response<RevokeResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RevokeRequest { project, machine } = request.get_ref();
        let filter = authz::filter(&subject, Verb::Revoke, Kind::Machine, project)?;
        let found = find_one(&self.context.db, &filter, machine).await?;
        self.context.db.revoke_machine(&filter.project, &found, &subject.actor()).await?;
        tracing::info!(project = filter.project, machine, "a machine was revoked");
        Ok(Response::new(RevokeResponse {}))
    }

    /// A name decides which work and secrets a machine gets, so this takes the right that removes one.
    async fn rename(&self, request: Request<RenameRequest>) -> Result<Response<RenameResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RenameRequest { project, machine, name, force } = request.get_ref();
        let filter = authz::filter(&subject, Verb::Revoke, Kind::Machine, project)?;
        let found = find_one(&self.context.db, &filter, machine).await?;
        machines::rename(&self.context.db, &filter.project, &found, name, *force, &subject.actor()).await?;
        Ok(Response::new(RenameResponse {}))
    }

    async fn ping_node(&self, request: Request<PingNodeRequest>) -> Result<Response<PingNodeResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let PingNodeRequest { project, machine } = request.get_ref();
        let filter = authz::filter(&subject, Verb::Get, Kind::Machine, project)?;
        Ok(Response::new(self.nodes.ping(&find_one(&self.context.db, &filter, machine).await?).await?))
    }

    type RefreshStream = Replies<RefreshResponse>;

    async fn refresh(&self, request: Request<RefreshRequest>) -> Result<Response<Self::RefreshStream>, Status> {
        let subject = self.auth.of(&request).await?;
        let RefreshRequest { project, machine, cluster } = request.into_inner();
        let filter = Filter { cluster, ..authz::filter(&subject, Verb::Apply, Kind::Machine, &project)? };
        Ok(Response::new(self.nodes.refresh(&filter, &machine).await?))
    }
}
