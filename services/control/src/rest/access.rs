//! Tokens, join tokens and the audit log.

use outrigger_model::{
    Duration, Invalid,
    views::{AuditEntry, Items, JoinToken, Rate, Token},
};
use outrigger_proto::v1::{
    AuditRequest, CallerLimits, CreateJoinTokenRequest, CreateTokenRequest, ListJoinTokensRequest, ListTokensRequest,
    RevokeJoinTokenRequest, RevokeTokenRequest, WhoAmIRequest, system_service_client::SystemServiceClient,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    input::{Json, NoQuery},
    output::Made,
    problem::Result,
};

#[derive(Serialize, JsonSchema)]
pub struct Identity {
    token: Token,
    /// The URL of the gateway.
    gateway: String,
}

pub async fn who_am_i(call: Call, _: NoQuery, _: ()) -> Result<Json<Identity>> {
    let own = call.access().who_am_i(WhoAmIRequest {}).await?.into_inner();
    Ok(Json(Identity {
        token: own.token.unwrap_or_default().into(),
        gateway: own.endpoints.unwrap_or_default().gateway,
    }))
}

/// gRPC takes 0 for none, which a caller who wrote `0s` did not mean.
fn ttl_ms(ttl: Option<Duration>) -> Result<u64, Invalid> {
    match ttl.map(Duration::millis) {
        Some(0) => Err(Invalid::new("ttl", "must be longer than 0s")),
        millis => Ok(millis.unwrap_or_default()),
    }
}

pub async fn tokens(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<Token>>> {
    Ok(Json(
        call.access()
            .list_tokens(ListTokensRequest { project: call.project })
            .await?
            .into_inner()
            .tokens
            .into_iter()
            .collect(),
    ))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    #[schemars(extend("enum" = outrigger_model::Role::ALL.map(|role| role.as_str())))]
    role: String,
    #[serde(default)]
    name: String,
    /// If given, it sees and changes only this cluster.
    #[serde(default)]
    cluster: String,
    /// By default it lasts until it is revoked.
    ttl: Option<Duration>,
    /// For a caller's: the models that it may use.
    #[serde(default)]
    models: Vec<String>,
    /// For a caller's.
    rate: Option<Rate>,
}

pub async fn create_token(call: Call, _: NoQuery, Json(new): Json<NewToken>) -> Result<Made<Json<Token>>> {
    let NewToken { role, name, cluster, ttl, models, rate } = new;
    let (rate, rate_period_ms) = rate.map(|rate| (rate.count, rate.period.millis())).unwrap_or_default();
    let limits = Some(CallerLimits { models, rate, rate_period_ms });
    let request =
        CreateTokenRequest { project: call.project.clone(), role, name, cluster, ttl_ms: ttl_ms(ttl)?, limits };
    let made = call.access().create_token(request).await?.into_inner();
    Ok(Made { is_new: true, output: Json(Token { token: Some(made.secret), ..made.token.unwrap_or_default().into() }) })
}

pub async fn revoke_token(call: Call, _: NoQuery, _: ()) -> Result<()> {
    call.access().revoke_token(RevokeTokenRequest { project: call.project, id: call.name }).await?;
    Ok(())
}

pub async fn join_tokens(call: Call, _: NoQuery, _: ()) -> Result<Json<Items<JoinToken>>> {
    let listed = call.access().list_join_tokens(ListJoinTokensRequest { project: call.project }).await?;
    Ok(Json(listed.into_inner().join_tokens.into_iter().collect()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewJoinToken {
    /// The one that the machines join.
    cluster: String,
    /// An hour by default.
    ttl: Option<Duration>,
    /// How many machines can join with it: one by default.
    uses: Option<std::num::NonZeroU32>,
}

pub async fn create_join_token(call: Call, _: NoQuery, Json(new): Json<NewJoinToken>) -> Result<Made<Json<JoinToken>>> {
    let (ttl_ms, uses) = (ttl_ms(new.ttl)?, new.uses.map_or(1, Into::into));
    let request = CreateJoinTokenRequest { project: call.project.clone(), cluster: new.cluster, ttl_ms, uses };
    let made = call.access().create_join_token(request).await?.into_inner();
    let token = JoinToken { token: Some(made.secret), ..made.join_token.unwrap_or_default().into() };
    Ok(Made { is_new: true, output: Json(token) })
}

pub async fn revoke_join_token(call: Call, _: NoQuery, _: ()) -> Result<()> {
    call.access().revoke_join_token(RevokeJoinTokenRequest { project: call.project, id: call.name }).await?;
    Ok(())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AuditQuery {
    /// Only entries with a lower id.
    before: i64,
    /// 1,000 by default, and at most.
    limit: u32,
}

pub async fn audit(call: Call, AuditQuery { before, limit }: AuditQuery, _: ()) -> Result<Json<Items<AuditEntry>>> {
    let page = SystemServiceClient::new(call.rpc)
        .audit(AuditRequest { project: call.project, before, page_size: limit })
        .await?;
    Ok(Json(page.into_inner().entries.into_iter().collect()))
}
