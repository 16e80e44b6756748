//! Making tokens, lesser tokens and join tokens, and asking what one may do.

use std::time::Duration;

use outrigger_db::{
    Db, Stored,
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
    kubernetes,
    names::{self, quoted},
};
use outrigger_proto::{
    Reason,
    internal::v1::Refusal,
    time::millis,
    v1::{
        self, CallerLimits, CanIRequest, CreateJoinTokenRequest, CreateJoinTokenResponse, CreateTokenRequest,
        CreateTokenResponse, Endpoints, ExchangeTokenResponse,
    },
};
use outrigger_runtime::Credentials;
use tonic::Status;

use crate::{
    authz::{self, Policy, Subject, Target, Verb, authorise, is_built_in},
    features::{context::Context, roles},
    store::find_one,
};

const LESSER_TTL: Duration = Duration::from_secs(15 * 60);
/// How long a browser stays signed in to a provider.
const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const JOIN_TTL: Duration = Duration::from_secs(3600);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 86_400);
const MAX_BUDGET: u64 = 1_000_000_000_000_000;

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

fn check_limits(role: &str, limits: &CallerLimits) -> Result<(), Status> {
    if role != Role::Caller.as_str() && *limits != CallerLimits::default() {
        return Err(invalid("role")(
            "only a caller's token can be held to providers, models, a rate or a budget".into(),
        ));
    }
    if limits.rate > 0 && !(1000..=31 * 86_400_000).contains(&limits.rate_period_ms) {
        return Err(invalid("rate")("its period must be from a second to 31 days".into()));
    }
    if limits.budget > 0 && !(1000..=millis(LONGEST_TTL)).contains(&limits.budget_period_ms) {
        return Err(invalid("budget")("its period must be from a second to 3650 days".into()));
    } else if limits.budget > MAX_BUDGET {
        return Err(invalid("budget")(format!("it is more than the limit of {MAX_BUDGET} tokens")));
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
    let CreateTokenRequest { role, name, cluster, ttl_ms, limits, user, .. } = request;
    let (role, email) = (&role.to_ascii_lowercase(), &user.to_ascii_lowercase());
    if !email.is_empty() {
        names::check_email(email).map_err(invalid("user"))?;
    }
    if role.is_empty() && email.is_empty() {
        return Err(invalid("role")("give a role, or a user whose bindings it is to have".into()));
    } else if !role.is_empty() && role.parse::<Role>().is_err() {
        roles::check_exists(&Policy::read(&context.db, project).await?, role).map_err(invalid("role"))?;
    } else if role.is_empty() && Policy::read(&context.db, project).await?.roles_of(email, &[]).is_empty() {
        let why = format!(
            "no binding has {email} among its users, and a token knows no groups; bind them, or give it a role"
        );
        return Err(invalid("user")(why));
    }
    let limits = limits.clone().unwrap_or_default();
    check_limits(role, &limits)?;
    if name.len() > 128 || name.contains(char::is_control) {
        return Err(invalid("name")("use up to 128 bytes, with no control character".into()));
    }
    if !cluster.is_empty() {
        names::check_name(cluster).map_err(invalid("cluster"))?;
    } else if role == Role::Operator.as_str() {
        return Err(invalid("cluster")("an operator's token needs one".into()));
    }
    let secret = Token::generate();
    let new = NewToken {
        id: secret.id(),
        project,
        name,
        role,
        email,
        sign_in: None,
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

/// The uid and the cluster of a machine. One that was deleted counts too, and its successor may be in any cluster.
async fn to_replace(db: &Db, subject: &Subject, cluster: &str, name: &str) -> Result<(uuid::Uuid, String), Status> {
    names::check_name(name).map_err(invalid("replaces"))?;
    let machines = Filter { cluster: cluster.to_owned(), ..authz::filter(subject, Verb::Revoke, Kind::Machine, "")? };
    if db.find(&Filter::all(&machines.project, Kind::Machine), name).await?.is_empty()
        && let Some((uid, home)) = db.last_named(&machines.project, name).await?
    {
        authorise(subject, Verb::Revoke, Target::Kind(Kind::Machine).within(&home))?;
        return Ok((uid, home));
    }
    let found = find_one(db, &machines, name).await?;
    Ok((found.uid, found.location))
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
        let (uid, home) = to_replace(&context.db, subject, &cluster, &replaces).await?;
        replaced = Some((uid, replaces.as_str()));
        if cluster.is_empty() {
            cluster = home;
        }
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
        replaces: replaced,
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
    let (cluster, is_for_fleet) = (kubernetes::cluster_of(target), target == kubernetes::FLEET);
    match role {
        Role::Viewer => authorise(subject, Verb::Get, Target::AnyKind.of("").some())?,
        Role::Caller if is_for_fleet => authorise(subject, Verb::Get, Target::AnyKind.of("").some())?,
        Role::Caller if cluster.is_some() => {
            authorise(subject, Verb::Kubectl, Target::Kind(Kind::Cluster).of("").some())?
        }
        Role::Caller => {
            let kind = if names::machine_of_port(target).is_some() && !is_caller(subject) {
                Kind::Machine
            } else {
                Kind::Provider
            };
            authorise(subject, Verb::Call, Target::Kind(kind).of("").some())?
        }
        _ => return Err(invalid("role")("a lesser token is a viewer's or a caller's".into())),
    };
    // Otherwise a service that was shown one could keep it alive for ever.
    if subject.token().parent.is_some() {
        return Err(Reason::Refused.status("a lesser token cannot be traded again"));
    }
    match (role, cluster) {
        (Role::Caller, Some(cluster)) => drop(cluster_for_kubectl(&context.db, subject, cluster).await?),
        (Role::Caller, None) if is_for_fleet => {}
        _ if target.is_empty() => {}
        _ => check_target(&context.db, subject, role, target).await?,
    }
    let ttl = subject.token().ttl.map_or(LESSER_TTL, |ttl| ttl.min(LESSER_TTL));
    let mut udp = false;
    if let Some(name) = target.strip_prefix("provider/") {
        udp = provider(&context.db, subject.project(), name).await?.is_udp();
    }
    Ok(ExchangeTokenResponse { udp, ..lesser_token(context, subject, role, target, ttl).await? })
}

/// A Cluster, if the subject may use kubectl on it.
pub async fn cluster_for_kubectl(db: &Db, subject: &Subject, name: &str) -> Result<Stored, Status> {
    find_one(db, &authz::filter(subject, Verb::Kubectl, Kind::Cluster, "")?, name).await
}

pub async fn provider(db: &Db, project: &str, name: &str) -> Result<ProviderSpec, Status> {
    Ok(find_one(db, &Filter::all(project, Kind::Provider), name).await?.parse_spec()?)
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
pub async fn lesser_token(
    context: &Context,
    holder: &Subject,
    role: Role,
    target: &str,
    ttl: Duration,
) -> Result<ExchangeTokenResponse, Status> {
    context.audited_reads.spend(holder.account())?;
    let (secret, live) = (Token::generate(), holder.token());
    let limits = live.token.limits.clone().unwrap_or_default();
    let new = NewToken {
        id: secret.id(),
        project: holder.project(),
        name: &live.token.name,
        role: role.as_str(),
        email: &live.token.user,
        sign_in: None,
        cluster: holder.cluster(),
        digest: &context.keys.peppers.get().digest(secret.expose()),
        parent: Some(holder.account()),
        limits,
        target,
        ttl: Some(ttl),
    };
    context.db.create_token(new, &holder.actor()).await?.ok_or_else(outrigger_runtime::grpc::unauthenticated)?;
    Ok(ExchangeTokenResponse { secret: secret.expose().to_owned(), ttl_ms: millis(ttl), udp: false })
}

fn is_caller(subject: &Subject) -> bool {
    is_built_in(subject, Verb::Call, Target::Kind(Kind::Provider))
}

/// Whether the subject may call a provider, or a machine's port.
pub async fn check_target(db: &Db, subject: &Subject, role: Role, target: &str) -> Result<(), Status> {
    let (kind, name, as_named) =
        match (target.split_once('/').filter(|_| role == Role::Caller), names::machine_of_port(target)) {
            (Some(("provider" | "link", name)), _) => (Kind::Provider, name, name),
            (Some(_), Some(machine)) => (Kind::Machine, machine, target),
            _ => {
                return Err(invalid("target")(
                "a caller's token may be held to provider/NAME, link/NAME, machine/NAME:PORT, cluster/NAME or fleet"
                    .into(),
            ));
            }
        };
    // A provider may be placed in no cluster, and still have nodes in the token's.
    let confined_to = if kind == Kind::Machine { subject.cluster().to_owned() } else { String::new() };
    if !is_caller(subject) {
        return find_one(db, &Filter { confined_to, ..authz::filter(subject, Verb::Call, kind, "")? }, name)
            .await
            .map(drop);
    }
    let found = find_one(db, &Filter { confined_to, ..Filter::all(subject.project(), kind) }, name).await;
    let is_open = match &found {
        Ok(provider) if kind == Kind::Provider => {
            provider.parse_spec::<ProviderSpec>().map(|spec| spec.is_http() || spec.public)?
        }
        _ => kind == Kind::Provider,
    };
    // The gateway judges the lesser token in the same way.
    let reach = subject.rights().clone().lesser(role, true).into_reach();
    let labels = found.as_ref().map(|found| found.labels.0.clone()).unwrap_or_default();
    let named = subject.token().token.limits.clone().unwrap_or_default().providers;
    if reach.subsets(Verb::Call, kind).any(|it| it.has(name, &labels))
        || named.iter().any(|it| it == as_named)
        || (named.is_empty() && is_open)
    {
        return found.map(drop);
    }
    Err(Reason::Forbidden.status(format!(
        "this token does not name {as_named}; it takes an editor or an owner, or a token made with --provider {as_named}"
    )))
}

/// Answers as the call itself would, but for what depends on its other arguments.
pub async fn can(db: &Db, subject: &Subject, request: &CanIRequest) -> Result<(), Status> {
    let CanIRequest { project, verb, on, name, user, cluster, namespace } = request;
    let (verb, target): (Verb, _) = (verb.parse().map_err(invalid("verb"))?, Target::parse(on).map_err(invalid("on"))?);
    if !target.takes(verb) || !(user.is_empty() || verb.has_user()) {
        let what = if target.takes(verb) { "a user" } else { target.name() };
        return Err(invalid("verb")(format!("{verb} does not go with {what}")));
    }
    let user = Some(user.as_str()).filter(|user| !user.is_empty());
    let (Target::Kind(kind), false) = (target, name.is_empty()) else {
        let (all, labels) = (target.of(project), Default::default());
        return authorise(subject, verb, if user.is_some() { all.these(None, &labels, user) } else { all }).map(drop);
    };
    kind.check_name(name).map_err(invalid("name"))?;
    authorise(subject, verb, target.of(project).some())?;
    let wire = v1::Filter {
        kind: kind.to_string(),
        cluster: cluster.clone(),
        namespace: namespace.clone(),
        ..Default::default()
    };
    let mut places: Vec<_> =
        db.find(&Filter::parse(subject.project(), wire)?, name).await?.into_iter().map(Some).collect();
    places.extend(places.is_empty().then_some(None));
    for found in places {
        let labels = found.as_ref().map(|it| it.judged_labels(&it.labels.0).into_owned()).unwrap_or_default();
        let own = subject.cluster();
        let is_there = |it: &Stored| {
            it.scope == own || (it.location == own && matches!(verb, Verb::Get | Verb::Logs | Verb::Call))
        };
        let cluster = found.as_ref().filter(|it| !is_there(it)).map_or(own, |it| &it.scope);
        authorise(subject, verb, target.within(cluster).these(Some(name), &labels, user))?;
    }
    match (verb, kind) {
        (Verb::Call, Kind::Provider) => {
            match check_target(db, subject, Role::Caller, &format!("provider/{name}")).await {
                Err(status) if Reason::of(&status) == Some(Reason::NotFound) => Ok(()),
                checked => checked,
            }
        }
        _ => Ok(()),
    }
}

/// `reporter` is the service that says so, if it is not control.
pub async fn audit_refusals(db: Db, refusals: Vec<Refusal>, reporter: Option<PeerRole>) -> outrigger_db::Result<()> {
    let entries = refusals.into_iter().map(|Refusal { project, actor, action, detail, target }| {
        let detail = reporter.map_or(detail.clone(), |reporter| format!("at {reporter}: {detail}"));
        let targets = Some(target).into_iter().filter(|target| !target.is_empty()).collect();
        NewEntry { project, actor, action, targets, refused: true, detail }
    });
    db.audit(&entries.collect::<Vec<_>>()).await
}
