//! Tokens, people and join tokens.

use std::time::{Duration, SystemTime};

use outrigger_db::access::After;
use outrigger_model::{Kind, names};
use outrigger_proto::{Reason, v1::access_service_server::AccessService, v1::*};
use tonic::{Request, Response, Status};

use super::Api;
use crate::{
    authz::{self, Target, Verb, authorise},
    features::access,
};

const LARGEST_PAGE: u32 = 10_000;

/// The id is not repeated, since it may be a whole token that was pasted by mistake.
fn no_such(what: &str) -> Status {
    Reason::NotFound
        .status(format!("there is no {what} with that id; `outrigger {} list` shows the ids", what.replace(' ', "-")))
}

/// Where a page begins, and its size.
fn page(token: &str, size: u32) -> Result<(After, u32), Status> {
    let read = |(micros, id): (&str, &str)| {
        let time =
            SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse().ok().filter(|micros| *micros < 1 << 56)?);
        id.bytes().all(|byte| byte.is_ascii_alphanumeric()).then(|| (time, id.to_owned()))
    };
    let after = token.split_once('-').and_then(read);
    if after.is_none() && !token.is_empty() {
        return Err(Reason::Invalid.status("that is not a page token; take one from a list"));
    }
    Ok((after, if size == 0 { LARGEST_PAGE } else { size.min(LARGEST_PAGE) }))
}

/// What follows a full page, by its last item.
fn next_page(created_at: Option<outrigger_proto::time::Timestamp>, id: &str) -> String {
    let time =
        outrigger_proto::time::from_wire(created_at).and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    format!("{}-{id}", time.unwrap_or_default().as_micros())
}

#[tonic::async_trait]
impl AccessService for Api {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Result<Response<WhoAmIResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let (live, mut projects) = (subject.token(), Vec::new());
        if live.token.sign_in {
            projects = self.people.projects_of(&live.token.user, &live.holding.groups).await?;
        }
        Ok(Response::new(WhoAmIResponse {
            roles: if live.parent.is_some() { vec![live.token.role.clone()] } else { subject.rights().roles.clone() },
            groups: if live.parent.is_some() { Vec::new() } else { live.holding.groups.clone() },
            projects: projects.into_iter().map(|(project, _)| project).collect(),
            token: Some(subject.token().token.clone()),
            rights: authz::rights(&subject),
            endpoints: Some(self.endpoints.clone()),
            ca_bundle: self.credentials.services_ca(),
        }))
    }

    async fn exchange_token(
        &self,
        request: Request<ExchangeTokenRequest>,
    ) -> Result<Response<ExchangeTokenResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let ExchangeTokenRequest { role, target } = request.get_ref();
        access::exchange(&self.context, &subject, role, target).await.map(Response::new)
    }

    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Result<Response<CreateTokenResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = authorise(&subject, Verb::Apply, Target::Tokens.of(&request.get_ref().project))?;
        access::create_token(&self.context, &subject, project, request.get_ref()).await.map(Response::new)
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Result<Response<ListTokensResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let ListTokensRequest { project, page_size, page_token } = request.get_ref();
        let project = authorise(&subject, Verb::Get, Target::Tokens.of(project))?;
        let (after, size) = page(page_token, *page_size)?;
        let tokens = self.context.db.tokens(project, &after, size).await?;
        let next = tokens.get(size as usize - 1).map(|last| next_page(last.created_at, &last.id));
        Ok(Response::new(ListTokensResponse { tokens, next_page_token: next.unwrap_or_default() }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Result<Response<RevokeTokenResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RevokeTokenRequest { project, id } = request.get_ref();
        let own = &subject.token().token;
        let is_leaving = own.sign_in && own.id == *id && ["", &own.project].contains(&&**project);
        let project =
            if is_leaving { &own.project } else { authorise(&subject, Verb::Revoke, Target::Tokens.of(project))? };
        let found = self.context.db.revoke_token(project, id, &subject.actor()).await?;
        if found { Ok(Response::new(RevokeTokenResponse {})) } else { Err(no_such("token")) }
    }

    async fn can_i(&self, request: Request<CanIRequest>) -> Result<Response<CanIResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let reason = match access::can(&self.context.db, &subject, request.get_ref()).await {
            Err(status) if Reason::of(&status) == Some(Reason::Forbidden) => status.message().to_owned(),
            answer => answer.map(|()| String::new())?,
        };
        Ok(Response::new(CanIResponse { allowed: reason.is_empty(), reason }))
    }

    async fn begin_sign_in(
        &self,
        request: Request<BeginSignInRequest>,
    ) -> Result<Response<BeginSignInResponse>, Status> {
        let address = outrigger_runtime::grpc::caller(&request)?.address.ip().to_canonical().to_string();
        self.people.begin_for_terminal(request.into_inner().project, address).await.map(Response::new)
    }

    async fn finish_sign_in(
        &self,
        request: Request<FinishSignInRequest>,
    ) -> Result<Response<FinishSignInResponse>, Status> {
        let secret = self.people.finish_for_terminal(&request.get_ref().device_code).await?;
        Ok(Response::new(FinishSignInResponse { secret }))
    }

    async fn list_people(&self, request: Request<ListPeopleRequest>) -> Result<Response<ListPeopleResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let ListPeopleRequest { project, page_token } = request.get_ref();
        self.people
            .list(authorise(&subject, Verb::Get, Target::Tokens.of(project))?, page_token)
            .await
            .map(Response::new)
    }

    async fn sign_out(&self, request: Request<SignOutRequest>) -> Result<Response<SignOutResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let SignOutRequest { project, email, keep_tokens } = request.get_ref();
        let is_everywhere =
            project.is_empty() && authz::allows(&subject, Verb::Apply, Target::Kind(Kind::Project).of(""));
        let project = Some(authorise(&subject, Verb::Revoke, Target::Tokens.of(project))?).filter(|_| !is_everywhere);
        names::check_email(email).map_err(|why| Reason::Invalid.status(why))?;
        let ended =
            self.context.db.sign_out(project, &email.to_ascii_lowercase(), !*keep_tokens, &subject.actor()).await?;
        let unknown = || {
            Reason::NotFound
                .status(format!("{email} has no sign-in and no token; `outrigger people list` shows who has"))
        };
        ended.map(Response::new).ok_or_else(unknown)
    }

    async fn create_join_token(
        &self,
        request: Request<CreateJoinTokenRequest>,
    ) -> Result<Response<CreateJoinTokenResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        authorise(&subject, Verb::Apply, Target::JoinTokens.of(&request.get_ref().project))?;
        let (programs, request) = (self.releases.handed_out().await?, request.into_inner());
        let made =
            access::create_join_token(&self.context, &subject, request, &self.endpoints, &self.credentials).await?;
        Ok(Response::new(CreateJoinTokenResponse {
            command: programs.command(&self.endpoints.web, &made.secret),
            ..made
        }))
    }

    async fn list_join_tokens(
        &self,
        request: Request<ListJoinTokensRequest>,
    ) -> Result<Response<ListJoinTokensResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let ListJoinTokensRequest { project, page_size, page_token } = request.get_ref();
        let project = authorise(&subject, Verb::Get, Target::JoinTokens.of(project))?;
        let (after, size) = page(page_token, *page_size)?;
        let join_tokens = self.context.db.join_tokens(project, subject.cluster(), &after, size).await?;
        let next = join_tokens.get(size as usize - 1).map(|last| next_page(last.created_at, &last.id));
        Ok(Response::new(ListJoinTokensResponse { join_tokens, next_page_token: next.unwrap_or_default() }))
    }

    async fn confirm_restore(
        &self,
        request: Request<ConfirmRestoreRequest>,
    ) -> Result<Response<ConfirmRestoreResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let project = &request.get_ref().project;
        let projects = if project.is_empty() && authz::allows(&subject, Verb::Apply, Target::Kind(Kind::Project).of(""))
        {
            self.context.db.projects().await?
        } else {
            vec![authorise(&subject, Verb::Apply, Target::Tokens.of(project))?.to_owned()]
        };
        let mut released = ConfirmRestoreResponse::default();
        for project in projects {
            let (tokens, machines) = self.context.db.confirm_restore(&project, &subject.actor()).await?;
            released.tokens += tokens as u64;
            released.machines += machines as u64;
        }
        Ok(Response::new(released))
    }

    async fn revoke_join_token(
        &self,
        request: Request<RevokeJoinTokenRequest>,
    ) -> Result<Response<RevokeJoinTokenResponse>, Status> {
        let subject = self.auth.of(&request).await?;
        let RevokeJoinTokenRequest { project, id } = request.get_ref();
        let project = authorise(&subject, Verb::Revoke, Target::JoinTokens.of(project))?;
        let found = self.context.db.revoke_join_token(project, subject.cluster(), id, &subject.actor()).await?;
        if found { Ok(Response::new(RevokeJoinTokenResponse {})) } else { Err(no_such("join token")) }
    }
}
