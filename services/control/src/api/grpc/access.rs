//! Tokens and join tokens.

use std::time::{Duration, SystemTime};

use outrigger_db::{
    access::{After, NewJoinToken, NewToken},
    resources::Filter,
};
use outrigger_identity::{
    join::{self, JoinToken},
    token::Token,
};
use outrigger_model::{
    Action, Kind, Role,
    kinds::ProviderSpec,
    names::{self, quoted},
};
use outrigger_proto::{Reason, time::millis, v1::access_service_server::AccessService, v1::*};
use tonic::{Request, Response, Status};

use crate::{Control, auth::Principal};

const LESSER_TTL: Duration = Duration::from_secs(15 * 60);
const JOIN_TTL: Duration = Duration::from_secs(3600);
const LARGEST_PAGE: u32 = 10_000;
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 86_400);

fn invalid(what: &str) -> impl Fn(String) -> Status + '_ {
    move |message| crate::runs::invalid(outrigger_model::Invalid::new(what, message))
}

fn ttl(millis: u64) -> Result<Option<Duration>, Status> {
    let ttl = Duration::from_millis(millis);
    if ttl > LONGEST_TTL {
        return Err(invalid("ttl")("it is longer than the limit of 3650d".into()));
    }
    Ok((!ttl.is_zero()).then_some(ttl))
}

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

fn check_limits(role: Role, limits: &CallerLimits) -> Result<(), Status> {
    if role != Role::Caller && *limits != CallerLimits::default() {
        return Err(invalid("role")("only a caller's token can be held to providers, models or a rate".into()));
    }
    if limits.rate > 0 && !(1000..=31 * 86_400_000).contains(&limits.rate_period_ms) {
        return Err(invalid("rate")("its period must be from a second to 31 days".into()));
    }
    names::check_providers(&limits.providers).map_err(invalid("providers"))?;
    names::check_models(&limits.models).map_err(invalid("models"))
}

impl Control {
    /// A token that ends with the one that `holder`'s is, or was traded for.
    pub(crate) async fn lesser_token(
        &self,
        holder: &Principal,
        role: Role,
        target: &str,
        ttl: Duration,
    ) -> Result<ExchangeTokenResponse, Status> {
        let (secret, live) = (Token::generate(), holder.token());
        let mut limits = live.token.limits.clone().unwrap_or_default();
        // The gateway knows no roles, so what the holder's role lets it reach is named.
        if holder.role().allows(Action::Write) && !target.is_empty() {
            limits.providers = vec![target.trim_start_matches("provider/").trim_start_matches("link/").to_owned()];
        }
        let new = NewToken {
            id: secret.id(),
            project: &live.token.project,
            name: &live.token.name,
            role: role.as_str(),
            cluster: holder.cluster(),
            digest: &self.keys.peppers.get().digest(secret.expose()),
            parent: Some(holder.account()),
            limits,
            target,
            ttl: Some(ttl),
        };
        self.db.create_token(new, &holder.actor()).await?.ok_or_else(outrigger_runtime::grpc::unauthenticated)?;
        Ok(ExchangeTokenResponse { secret: secret.expose().to_owned(), ttl_ms: millis(ttl) })
    }

    async fn check_target(&self, principal: &Principal, role: Role, target: &str) -> Result<(), Status> {
        if target.is_empty() {
            return Ok(());
        }
        let project = principal.may(Action::Call, "")?;
        let named = principal.token().token.limits.clone().unwrap_or_default().providers;
        let require = |name: &str, is_closed: bool| {
            let is_named = named.iter().any(|named| named == name);
            if is_named || principal.role().allows(Action::Write) || (named.is_empty() && !is_closed) {
                return Ok(());
            }
            Err(Reason::Forbidden.status(format!(
                "this token does not name {name}; it takes an editor or an owner, or a token made with --provider {name}"
            )))
        };
        match (target.split_once('/').filter(|_| role == Role::Caller), names::machine_of_port(target)) {
            (Some(("provider" | "link", name)), _) => {
                let found = self.find_one(&Filter::all(project, Kind::Provider), name).await?;
                let spec = serde_json::from_str::<ProviderSpec>(&found.spec);
                require(name, !spec.is_ok_and(|spec| spec.public || !spec.is_tcp()))
            }
            (Some(_), Some(machine)) => {
                require(target, true)?;
                let filter =
                    Filter { confined_to: principal.cluster().to_owned(), ..Filter::all(project, Kind::Machine) };
                self.find_one(&filter, machine).await.map(drop)
            }
            _ => Err(invalid("target")(
                "a caller's token may be held to provider/NAME, link/NAME or machine/NAME:PORT".into(),
            )),
        }
    }
}

#[tonic::async_trait]
impl AccessService for Control {
    async fn who_am_i(&self, request: Request<WhoAmIRequest>) -> Result<Response<WhoAmIResponse>, Status> {
        let token = self.auth.of(&request).await?.token().token.clone();
        Ok(Response::new(WhoAmIResponse {
            token: Some(token),
            endpoints: Some(self.endpoints.clone()),
            ca_bundle: self.credentials.services_ca(),
        }))
    }

    async fn exchange_token(
        &self,
        request: Request<ExchangeTokenRequest>,
    ) -> Result<Response<ExchangeTokenResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let role: Role = request.get_ref().role.parse().map_err(invalid("role"))?;
        let action = match role {
            Role::Viewer => Action::Read,
            Role::Caller => Action::Call,
            _ => return Err(invalid("role")("a lesser token is a viewer's or a caller's".into())),
        };
        principal.may(action, "")?;
        let (parent, target) = (principal.token(), &request.get_ref().target);
        // Else a service that was shown one could keep it alive for ever.
        if parent.parent.is_some() {
            return Err(Reason::Refused.status("a lesser token cannot be traded again"));
        }
        self.check_target(&principal, role, target).await?;
        let ttl = parent.ttl.map_or(LESSER_TTL, |ttl| ttl.min(LESSER_TTL));
        Ok(Response::new(self.lesser_token(&principal, role, target, ttl).await?))
    }

    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Result<Response<CreateTokenResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let CreateTokenRequest { project, role, name, cluster, ttl_ms, limits } = request.into_inner();
        let project = principal.may_manage_tokens(&project)?;
        let role: Role = role.parse().map_err(invalid("role"))?;
        let limits = limits.unwrap_or_default();
        check_limits(role, &limits)?;
        if name.len() > 128 || name.contains(char::is_control) {
            return Err(invalid("name")("use up to 128 bytes, with no control character".into()));
        }
        if !cluster.is_empty() {
            names::check_name(&cluster).map_err(invalid("cluster"))?;
        } else if role == Role::Operator {
            return Err(invalid("cluster")("an operator's token needs one".into()));
        }
        let secret = Token::generate();
        let digest = &self.keys.peppers.get().digest(secret.expose());
        let new = NewToken {
            id: secret.id(),
            project,
            name: &name,
            role: role.as_str(),
            cluster: &cluster,
            digest,
            parent: None,
            limits,
            target: "",
            ttl: ttl(ttl_ms)?,
        };
        let token = self.db.create_token(new, &principal.actor()).await?;
        let token =
            token.ok_or_else(|| Reason::NotFound.status(format!("project {} does not exist", quoted(project))))?;
        Ok(Response::new(CreateTokenResponse { token: Some(token), secret: secret.expose().to_owned() }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Result<Response<ListTokensResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ListTokensRequest { project, page_size, page_token } = request.get_ref();
        let (project, (after, size)) = (principal.may_manage_tokens(project)?, page(page_token, *page_size)?);
        let tokens = self.db.tokens(project, &after, size).await?;
        let next = tokens.get(size as usize - 1).map(|last| next_page(last.created_at, &last.id));
        Ok(Response::new(ListTokensResponse { tokens, next_page_token: next.unwrap_or_default() }))
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Result<Response<RevokeTokenResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let RevokeTokenRequest { project, id } = request.get_ref();
        let found = self.db.revoke_token(principal.may_manage_tokens(project)?, id, &principal.actor()).await?;
        if found { Ok(Response::new(RevokeTokenResponse {})) } else { Err(no_such("token")) }
    }

    async fn create_join_token(
        &self,
        request: Request<CreateJoinTokenRequest>,
    ) -> Result<Response<CreateJoinTokenResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let CreateJoinTokenRequest { project, cluster, ttl_ms, uses, labels, allowed_labels } = request.into_inner();
        let project = principal.may(Action::Administer, &project)?;
        names::check_name(&cluster).map_err(invalid("cluster"))?;
        principal.may_change(&cluster)?;
        names::check_labels("labels", &labels).map_err(crate::runs::invalid)?;
        let allowed = allowed_labels.iter().map(|key| (key.clone(), String::new())).collect();
        names::check_labels("allowedLabels", &allowed).map_err(crate::runs::invalid)?;
        let secret = Token::generate();
        let new = NewJoinToken {
            id: secret.id(),
            project,
            cluster: &cluster,
            digest: &self.keys.peppers.get().digest(secret.expose()),
            uses: uses.max(1).try_into().map_err(|_| invalid("uses")("that is too many".into()))?,
            ttl: ttl(ttl_ms)?.unwrap_or(JOIN_TTL),
            labels: &labels,
            allowed_labels: &allowed.into_keys().collect::<Vec<_>>(),
        };
        let whole = JoinToken {
            web: self.endpoints.web.clone(),
            control: self.endpoints.control.clone(),
            ca_sha256: join::fingerprint(&self.credentials.issuer())
                .map_err(|error| Reason::Internal.status(error.to_string()))?,
            secret: secret.expose().to_owned(),
        };
        let join_token = self.db.create_join_token(new, &principal.actor()).await?;
        Ok(Response::new(CreateJoinTokenResponse { join_token: Some(join_token), secret: whole.encode() }))
    }

    async fn list_join_tokens(
        &self,
        request: Request<ListJoinTokensRequest>,
    ) -> Result<Response<ListJoinTokensResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let ListJoinTokensRequest { project, page_size, page_token } = request.get_ref();
        let (project, (after, size)) = (principal.may(Action::Administer, project)?, page(page_token, *page_size)?);
        let join_tokens = self.db.join_tokens(project, principal.cluster(), &after, size).await?;
        let next = join_tokens.get(size as usize - 1).map(|last| next_page(last.created_at, &last.id));
        Ok(Response::new(ListJoinTokensResponse { join_tokens, next_page_token: next.unwrap_or_default() }))
    }

    async fn confirm_restore(
        &self,
        request: Request<ConfirmRestoreRequest>,
    ) -> Result<Response<ConfirmRestoreResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let project = &request.get_ref().project;
        let projects = if project.is_empty() && principal.may_manage_projects().is_ok() {
            self.db.projects().await?
        } else {
            vec![principal.may_manage_tokens(project)?.to_owned()]
        };
        let mut released = ConfirmRestoreResponse::default();
        for project in projects {
            let (tokens, machines) = self.db.confirm_restore(&project, &principal.actor()).await?;
            released.tokens += tokens as u64;
            released.machines += machines as u64;
        }
        Ok(Response::new(released))
    }

    async fn revoke_join_token(
        &self,
        request: Request<RevokeJoinTokenRequest>,
    ) -> Result<Response<RevokeJoinTokenResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let RevokeJoinTokenRequest { project, id } = request.get_ref();
        let found = self
            .db
            .revoke_join_token(principal.may(Action::Administer, project)?, principal.cluster(), id, &principal.actor())
            .await?;
        if found { Ok(Response::new(RevokeJoinTokenResponse {})) } else { Err(no_such("join token")) }
    }
}
