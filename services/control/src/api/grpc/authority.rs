//! What the edge and watch may learn about tokens.

use std::time::Duration;

use async_stream::try_stream;
use outrigger_db::Hint;
use outrigger_identity::{PeerRole, token::Token};
use outrigger_model::{Role, kubernetes::FLEET};
use outrigger_proto::{
    Reason,
    internal::v1::{authority_service_server::AuthorityService, *},
    time::millis,
    v1::ExchangeTokenResponse,
};
use outrigger_runtime::grpc::{self, Replies};
use tonic::{Request, Response, Status};

use super::Api;
use crate::features::{access, kubectl};

/// A revocation must reach every service within two seconds, even if its hint is lost.
const POLL: Duration = Duration::from_millis(1500);

/// The role whose tokens the calling service takes.
fn role_taken<T>(request: &Request<T>) -> Result<Role, Status> {
    Ok(if grpc::peer(request)?.role == PeerRole::NodeEdge { Role::Caller } else { Role::Viewer })
}

#[tonic::async_trait]
impl AuthorityService for Api {
    async fn check_token(&self, request: Request<CheckTokenRequest>) -> Result<Response<CheckTokenResponse>, Status> {
        let wanted = role_taken(&request)?;
        // A greater token gets the answer of a wrong one, so that the service cannot tell that it is worth replaying.
        let refusal = || Reason::NotFound.status("there is no such token");
        let token = Token::parse(&request.get_ref().secret).ok_or_else(refusal)?;
        let found = match self.auth.check(&token).await {
            Err(status) if Reason::of(&status) == Some(Reason::Held) => {
                if self.auth.if_released(token.id()).await?.is_some_and(|subject| subject.is_for_service(wanted)) {
                    return Err(status);
                }
                None
            }
            // As a failure of this call, that would count against the service that asks.
            Err(status) if status.code() == tonic::Code::Unauthenticated => None,
            found => found?,
        };
        let found = match found {
            Some(found) if wanted == Role::Viewer && found.token().target == FLEET => {
                Some(self.auth.as_viewer(found).await?)
            }
            found => found.filter(|subject| subject.is_for_service(wanted)),
        };
        let Some(subject) = found else {
            // Watch may write nothing, not even its refusals, so control records those that it sees.
            if wanted == Role::Viewer {
                let attribution = grpc::attribution(&request);
                attribution.set(outrigger_model::DEFAULT_PROJECT, "unknown".into());
                self.context.lifecycle.refused(
                    grpc::caller(&request)?,
                    &attribution,
                    "WatchService/Watch",
                    "at watch: authentication failed",
                );
            }
            return Err(refusal());
        };
        let live = subject.token().clone();
        Ok(Response::new(CheckTokenResponse {
            reach: Some(subject.reach()),
            kubernetes_caller: kubectl::sign_caller(&self.context, &subject),
            actor: subject.person().map_or_else(|| format!("token/{}", subject.account()), |_| subject.actor()),
            id: live.token.id,
            parent: live.parent.unwrap_or_default(),
            project: live.token.project,
            cluster: live.token.cluster,
            ttl_ms: live.ttl.map(millis),
            limits: live.token.limits,
            target: live.target,
        }))
    }

    async fn get_reach(&self, request: Request<GetReachRequest>) -> Result<Response<TokenReach>, Status> {
        let GetReachRequest { account, has_target } = request.get_ref();
        let is_id = account.bytes().all(|byte| byte.is_ascii_hexdigit());
        let reach = if is_id { self.auth.reach_of(account, role_taken(&request)?, *has_target).await? } else { None };
        reach.map(Response::new).ok_or_else(|| Reason::NotFound.status("there is no such token"))
    }

    async fn redeem_link(
        &self,
        request: Request<RedeemLinkRequest>,
    ) -> Result<Response<ExchangeTokenResponse>, Status> {
        let RedeemLinkRequest { secret, project, provider } = request.get_ref();
        let refusal = || Reason::NotFound.status("there is no such link");
        let holder = self.auth.check(&Token::parse(secret).ok_or_else(refusal)?).await?.ok_or_else(refusal)?;
        access::redeem_link(&self.context, &holder, project, provider).await?.map(Response::new).ok_or_else(refusal)
    }

    async fn record_refusals(
        &self,
        request: Request<RecordRefusalsRequest>,
    ) -> Result<Response<RecordRefusalsResponse>, Status> {
        let reporter = grpc::peer(&request)?.role;
        access::audit_refusals(self.context.db.clone(), request.into_inner().refusals, Some(reporter)).await?;
        Ok(Response::new(RecordRefusalsResponse {}))
    }

    type FollowRevocationsStream = Replies<FollowRevocationsResponse>;

    async fn follow_revocations(
        &self,
        _: Request<FollowRevocationsRequest>,
    ) -> Result<Response<Self::FollowRevocationsStream>, Status> {
        let (db, sign_in_url) = (self.context.db.clone(), self.people.sign_in_url().unwrap_or_default());
        Ok(Response::new(Box::pin(try_stream! {
            let (mut hint, mut sent) = (db.hints().subscribe(Hint::Revoked), None);
            loop {
                let (revoked, policies) = (db.revocations().await?, db.policies().await?);
                let news = FollowRevocationsResponse { revoked, policies, sign_in_url: sign_in_url.clone() };
                if sent.as_ref() != Some(&news) {
                    sent = Some(news.clone());
                    yield news;
                }
                hint.next_or(POLL).await;
            }
        })))
    }
}
