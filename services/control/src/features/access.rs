//! Making tokens, lesser tokens and join tokens.

use std::time::Duration;

use outrigger_db::{
    Db,
    access::{NewJoinToken, NewToken},
    audit::NewEntry,
    resources::Filter,
};
use outrigger_identity::{
    PeerRole,
    join::{self, JoinToken},
    token::Token,
};
use outrigger_model::{
    Invalid, Kind, Role,
    kinds::ProviderSpec,
    names::{self, quoted},
};
use outrigger_proto::{
    Reason,
    internal::v1::Refusal,
    time::millis,
    v1::{
        CallerLimits, CreateJoinTokenRequest, CreateJoinTokenResponse, CreateTokenRequest, CreateTokenResponse,
        Endpoints, ExchangeTokenResponse,
    },
};
use outrigger_runtime::Credentials;
use tonic::Status;

use crate::{
    authz::{self, Subject, Target, Verb, allows, authorise},
    features::context::Context,
    store::find_one,
};

const LESSER_TTL: Duration = Duration::from_secs(15 * 60);
/// How long a browser stays signed in to a provider.
const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const JOIN_TTL: Duration = Duration::from_secs(3600);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 86_400);

fn invalid(field: &str) -> impl Fn(String) -> Status + '_ {
    move |message| Invalid::new(field, message).into()
}

fn ttl(millis: u64) -> Result<Option<Duration>, Status> {
    let ttl = Duration::from_millis(millis);
    if ttl > LONGEST_TTL {
        return Err(invalid("ttl")("it is longer than the limit of 3650d".into()));
    }
    Ok((!ttl.is_zero()).then_some(ttl))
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

pub async fn create_token(
    context: &Context,
    subject: &Subject,
    project: &str,
    request: &CreateTokenRequest,
) -> Result<CreateTokenResponse, Status> {
    let CreateTokenRequest { role, name, cluster, ttl_ms, limits, .. } = request;
    let role: Role = role.parse().map_err(invalid("role"))?;
    let limits = limits.clone().unwrap_or_default();
    check_limits(role, &limits)?;
    if name.len() > 128 || name.contains(char::is_control) {
        return Err(invalid("name")("use up to 128 bytes, with no control character".into()));
    }
    if !cluster.is_empty() {
        names::check_name(cluster).map_err(invalid("cluster"))?;
    } else if role == Role::Operator {
        return Err(invalid("cluster")("an operator's token needs one".into()));
    }
    let secret = Token::generate();
    let new = NewToken {
        id: secret.id(),
        project,
        name,
        role: role.as_str(),
        cluster,
        digest: &context.keys.peppers.get().digest(secret.expose()),
        parent: None,
        limits,
        target: "",
        ttl: ttl(*ttl_ms)?,
    };
    let token = context.db.create_token(new, &subject.actor()).await?;
    let token = token.ok_or_else(|| Reason::NotFound.status(format!("project {} does not exist", quoted(project))))?;
    Ok(CreateTokenResponse { token: Some(token), secret: secret.expose().to_owned() })
}

pub async fn create_join_token(
    context: &Context,
    subject: &Subject,
    request: CreateJoinTokenRequest,
    endpoints: &Endpoints,
    credentials: &Credentials,
) -> Result<CreateJoinTokenResponse, Status> {
    let CreateJoinTokenRequest { mut cluster, ttl_ms, uses, labels, allowed_labels, replaces, .. } = request;
    let mut replaced = None;
    if !replaces.is_empty() {
        let machines = Filter { cluster, ..crate::authz::filter(subject, Verb::Revoke, Kind::Machine, "")? };
        cluster = replaced.insert(crate::store::find_one(&context.db, &machines, &replaces).await?).location.clone();
        if uses > 1 {
            return Err(invalid("uses")("a token that replaces a machine is for one join".into()));
        }
    }
    names::check_name(&cluster).map_err(invalid("cluster"))?;
    let project = authorise(subject, Verb::Apply, Target::JoinTokens.within(&cluster))?;
    names::check_labels("labels", &labels)?;
    let allowed = allowed_labels.iter().map(|key| (key.clone(), String::new())).collect();
    names::check_labels("allowedLabels", &allowed)?;
    let secret = Token::generate();
    let new = NewJoinToken {
        id: secret.id(),
        project,
        cluster: &cluster,
        digest: &context.keys.peppers.get().digest(secret.expose()),
        uses: uses.max(1).try_into().map_err(|_| invalid("uses")("that is too many".into()))?,
        ttl: ttl(ttl_ms)?.unwrap_or(JOIN_TTL),
        labels: &labels,
        replaces: replaced.as_ref(),
        allowed_labels: &allowed.into_keys().collect::<Vec<_>>(),
    };
    let whole = JoinToken {
        web: endpoints.web.clone(),
        control: endpoints.control.clone(),
        ca_sha256: join::fingerprint(&credentials.issuer())
            .map_err(|error| Reason::Internal.status(error.to_string()))?,
        secret: secret.expose().to_owned(),
    };
    let join_token = context.db.create_join_token(new, &subject.actor()).await?;
    Ok(CreateJoinTokenResponse { join_token: Some(join_token), secret: whole.encode(), command: String::new() })
}

/// Trades a token for one that can only watch, or only call `target`.
pub async fn exchange(
    context: &Context,
    subject: &Subject,
    role: &str,
    target: &str,
) -> Result<ExchangeTokenResponse, Status> {
    let role: Role = role.parse().map_err(invalid("role"))?;
    match role {
        Role::Viewer => authorise(subject, Verb::Get, Target::AnyKind.of(""))?,
        Role::Caller => authorise(subject, Verb::Call, Target::Kind(Kind::Provider).of(""))?,
        _ => return Err(invalid("role")("a lesser token is a viewer's or a caller's".into())),
    };
    // Otherwise a service that was shown one could keep it alive for ever.
    if subject.token().parent.is_some() {
        return Err(Reason::Refused.status("a lesser token cannot be traded again"));
    }
    if !target.is_empty() {
        check_target(&context.db, subject, role, target).await?;
    }
    let ttl = subject.token().ttl.map_or(LESSER_TTL, |ttl| ttl.min(LESSER_TTL));
    lesser_token(context, subject, role, target, ttl).await
}

/// Spends a one-time link, and gives the token of a browser's session. Gives nothing if the link is not for this provider.
pub async fn redeem_link(
    context: &Context,
    holder: &Subject,
    project: &str,
    provider: &str,
) -> Result<Option<ExchangeTokenResponse>, Status> {
    let link = holder.token();
    if holder.project() != project
        || link.target != format!("link/{provider}")
        || !context.db.spend_token(&link.token.id).await?
    {
        return Ok(None);
    }
    lesser_token(context, holder, Role::Caller, &format!("provider/{provider}"), SESSION_TTL).await.map(Some)
}

/// The new token ends when the holder's does, or the one that the holder's was traded for.
async fn lesser_token(
    context: &Context,
    holder: &Subject,
    role: Role,
    target: &str,
    ttl: Duration,
) -> Result<ExchangeTokenResponse, Status> {
    let (secret, live) = (Token::generate(), holder.token());
    let mut limits = live.token.limits.clone().unwrap_or_default();
    // The gateway knows no roles, so the token names what the holder's role lets it reach.
    if !target.is_empty() && allows(holder, Verb::Call, Target::ClosedProviders.of("")) {
        limits.providers = vec![target.trim_start_matches("provider/").trim_start_matches("link/").to_owned()];
    }
    let new = NewToken {
        id: secret.id(),
        project: holder.project(),
        name: &live.token.name,
        role: role.as_str(),
        cluster: holder.cluster(),
        digest: &context.keys.peppers.get().digest(secret.expose()),
        parent: Some(holder.account()),
        limits,
        target,
        ttl: Some(ttl),
    };
    context.db.create_token(new, &holder.actor()).await?.ok_or_else(outrigger_runtime::grpc::unauthenticated)?;
    Ok(ExchangeTokenResponse { secret: secret.expose().to_owned(), ttl_ms: millis(ttl) })
}

async fn check_target(db: &Db, subject: &Subject, role: Role, target: &str) -> Result<(), Status> {
    let project = authorise(subject, Verb::Call, Target::Kind(Kind::Provider).of(""))?;
    let named = subject.token().token.limits.clone().unwrap_or_default().providers;
    let require = |name: &str, is_closed: bool| {
        let is_named = named.iter().any(|named| named == name);
        if is_named || allows(subject, Verb::Call, Target::ClosedProviders.of("")) || (named.is_empty() && !is_closed) {
            return Ok(());
        }
        Err(Reason::Forbidden.status(format!(
            "this token does not name {name}; it takes an editor or an owner, or a token made with --provider {name}"
        )))
    };
    match (target.split_once('/').filter(|_| role == Role::Caller), names::machine_of_port(target)) {
        (Some(("provider" | "link", name)), _) => {
            let spec: ProviderSpec = find_one(db, &Filter::all(project, Kind::Provider), name).await?.parse_spec()?;
            require(name, spec.is_tcp() && !spec.public)
        }
        (Some(_), Some(machine)) => {
            require(target, true)?;
            find_one(db, &authz::visible(subject, Kind::Machine), machine).await.map(drop)
        }
        _ => Err(invalid("target")(
            "a caller's token may be held to provider/NAME, link/NAME or machine/NAME:PORT".into(),
        )),
    }
}

/// `reporter` is the service that says so, if it is not control.
pub async fn audit_refusals(db: Db, refusals: Vec<Refusal>, reporter: Option<PeerRole>) -> outrigger_db::Result<()> {
    let entries = refusals.into_iter().map(|Refusal { project, actor, action, detail }| {
        let detail = reporter.map_or(detail.clone(), |reporter| format!("at {reporter}: {detail}"));
        NewEntry { project, actor, action, targets: Vec::new(), refused: true, detail }
    });
    db.audit(&entries.collect::<Vec<_>>()).await
}
