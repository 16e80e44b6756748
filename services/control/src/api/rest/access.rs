//! Tokens, join tokens and the audit log.

use outrigger_model::{
    Duration, Invalid, Labels,
    views::{AuditEntry, Budget, Confirmed, Identity, Items, JoinToken, Rate, Token},
};
use outrigger_proto::v1::{
    AuditRequest, CallerLimits, ConfirmRestoreRequest, CreateJoinTokenRequest, CreateTokenRequest,
    ListJoinTokensRequest, ListTokensRequest, RevokeJoinTokenRequest, RevokeTokenRequest, WhoAmIRequest,
    system_service_client::SystemServiceClient,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    call::Call,
    input::{Json, Moment, NoQuery},
    output::Made,
    problem::Result,
};

pub async fn who_am_i(call: Call, _: NoQuery, _: ()) -> Result<Json<Identity>> {
    Ok(Json(call.access().who_am_i(WhoAmIRequest {}).await?.into_inner().into()))
}

/// gRPC takes 0 for none, which a caller who wrote `0s` did not mean.
fn ttl_ms(ttl: Option<Duration>) -> Result<u64, Invalid> {
    match ttl.map(Duration::millis) {
        Some(0) => Err(Invalid::new("ttl", "must be longer than 0s")),
        millis => Ok(millis.unwrap_or_default()),
    }
}

/// For a field that may be left out, but is never null.
fn given<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

/// What is left out sets no limit. An empty value must not pass for that.
fn unless_empty<T: Default + PartialEq>(field: &str, given: Option<T>) -> Result<T, Invalid> {
    match given {
        Some(value) if value == T::default() => {
            Err(Invalid::new(field, "is empty; give it a value, or leave it out for all"))
        }
        given => Ok(given.unwrap_or_default()),
    }
}

/// So that a page fits in a message.
const PAGE: u32 = 500;

pub async fn tokens(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Token>>> {
    let mut tokens = outrigger_proto::all_pages(|page_token| {
        let (mut access, request) =
            (call.access(), ListTokensRequest { project: call.project.clone(), page_size: PAGE, page_token });
        async move {
            access
                .list_tokens(request)
                .await
                .map(|page| page.into_inner())
                .map(|page| (page.tokens, page.next_page_token))
        }
    })
    .await?;
    tokens.sort_by_key(|token| token.revoked_at.is_some());
    Ok(Json(tokens.into_iter().collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    /// viewer, approver, editor, owner, caller, operator or a Role. Without one, it has what bindings give its `user`.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    role: Option<String>,
    /// The email address of a person whom it acts as.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    #[serde(default)]
    name: String,
    /// If given, it sees and changes only this cluster.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "String", skip_serializing_if = "Option::is_none")]
    cluster: Option<String>,
    /// By default it lasts until it is revoked.
    ttl: Option<Duration>,
    /// For a caller's: the models that it may use.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "Vec<String>", skip_serializing_if = "Option::is_none")]
    models: Option<Vec<String>>,
    /// For a caller's: the providers that it may use, and `machine/NAME:PORT` for a machine's port. Without it, all
    /// providers but `tcp://` ones.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "Vec<String>", skip_serializing_if = "Option::is_none")]
    providers: Option<Vec<String>>,
    /// For a caller's.
    rate: Option<Rate>,
    /// For a caller's.
    budget: Option<Budget>,
}

pub async fn create_token(call: Call, _: NoQuery, Json(new): Json<NewToken>) -> Result<Made<Json<Token>>> {
    let NewToken { role, user, name, cluster, ttl, models, providers, rate, budget } = new;
    let (role, user) = (unless_empty("role", role)?, unless_empty("user", user)?);
    let cluster = unless_empty("cluster", cluster)?;
    let (models, providers) = (unless_empty("models", models)?, unless_empty("providers", providers)?);
    let (rate, rate_period_ms) = rate.map(|rate| (rate.count, rate.period.millis())).unwrap_or_default();
    let (budget, budget_period_ms) = budget.map(|it| (it.tokens, it.period.millis())).unwrap_or_default();
    let limits = Some(CallerLimits { models, providers, rate, rate_period_ms, budget, budget_period_ms });
    let request =
        CreateTokenRequest { project: call.project.clone(), role, user, name, cluster, ttl_ms: ttl_ms(ttl)?, limits };
    let made = call.access().create_token(request).await?.into_inner();
    Ok(Made { is_new: true, output: Json(Token { token: Some(made.secret), ..made.token.unwrap_or_default().into() }) })
}

pub async fn revoke_token(call: Call, _: NoQuery, _: ()) -> Result<()> {
    call.access().revoke_token(RevokeTokenRequest { project: call.project, id: call.name }).await?;
    Ok(())
}

pub async fn join_tokens(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<JoinToken>>> {
    let tokens = outrigger_proto::all_pages(|page_token| {
        let (mut access, request) =
            (call.access(), ListJoinTokensRequest { project: call.project.clone(), page_size: PAGE, page_token });
        async move {
            access
                .list_join_tokens(request)
                .await
                .map(|page| page.into_inner())
                .map(|page| (page.join_tokens, page.next_page_token))
        }
    })
    .await?;
    Ok(Json(tokens.into_iter().collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewJoinToken {
    /// The one that the machines join. It is required, unless the token replaces a machine.
    #[serde(default)]
    cluster: String,
    /// A machine whose name, labels and spec the one new machine takes. That machine is then revoked. Of a deleted machine it takes the name.
    #[serde(default)]
    replaces: String,
    /// An hour by default.
    ttl: Option<Duration>,
    /// How many machines can join with it: one by default.
    uses: Option<std::num::NonZeroU32>,
    /// What the machines get.
    #[serde(default)]
    labels: Labels,
    /// The keys of the labels that the machines may set themselves.
    #[serde(default)]
    allowed_labels: Vec<String>,
}

pub async fn create_join_token(call: Call, _: NoQuery, Json(new): Json<NewJoinToken>) -> Result<Made<Json<JoinToken>>> {
    let (ttl_ms, uses) = (ttl_ms(new.ttl)?, new.uses.map_or(1, Into::into));
    let NewJoinToken { cluster, labels, allowed_labels, replaces, .. } = new;
    let request = CreateJoinTokenRequest {
        project: call.project.clone(),
        cluster,
        ttl_ms,
        uses,
        labels,
        allowed_labels,
        replaces,
    };
    let made = call.access().create_join_token(request).await?.into_inner();
    Ok(Made { is_new: true, output: Json(made.into()) })
}

pub async fn revoke_join_token(call: Call, _: NoQuery, _: ()) -> Result<()> {
    call.access().revoke_join_token(RevokeJoinTokenRequest { project: call.project, id: call.name }).await?;
    Ok(())
}

pub async fn confirm_restore(call: Call, _: NoQuery, _: ()) -> Result<Json<Confirmed>> {
    let released = call.access().confirm_restore(ConfirmRestoreRequest { project: call.project }).await?.into_inner();
    Ok(Json(Confirmed { tokens: released.tokens, machines: released.machines }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AuditQuery {
    /// Only entries with a lower id.
    before: i64,
    /// 1,000 by default, and at most.
    limit: u32,
    /// An email address, a token's id or name, or a whole actor.
    actor: String,
    /// KIND/NAME.
    target: String,
    /// A time, or a duration ago.
    since: Moment,
    /// The same.
    until: Moment,
}

pub async fn audit(call: Call, query: AuditQuery, _: ()) -> Result<Json<Items<AuditEntry>>> {
    let AuditQuery { before, limit, actor, target, since, until } = query;
    let request =
        AuditRequest { project: call.project, before, page_size: limit, actor, target, since: since.0, until: until.0 };
    let page = SystemServiceClient::new(call.rpc).audit(request).await?;
    Ok(Json(page.into_inner().entries.into_iter().collect()))
}
