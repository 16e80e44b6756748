//! Tokens and the audit log.

use std::str::FromStr;

use outrigger_proto::v1;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Time, time};
use crate::Duration;

/// So many requests in each period, as in `60/m`, `5/s` or `1000/24h`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (count, period) = text.split_once('/')?;
            let period = period.parse().or_else(|_| format!("1{period}").parse()).ok()?;
            Some(Self { count: count.parse().ok().filter(|count| *count > 0)?, period })
        };
        parse().ok_or("write it like 60/m, 5/s or 1000/24h")
    }
}

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rate> for String {
    fn from(Rate { count, period }: Rate) -> Self {
        format!("{count}/{period}")
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub id: String,
    pub name: String,
    pub project: String,
    pub role: String,
    /// If not empty, it sees and changes only this cluster.
    pub cluster: String,
    /// The id of the pepper that its digest is under.
    pub pepper: String,
    pub models: Vec<String>,
    pub providers: Vec<String>,
    pub rate: Option<Rate>,
    /// It came from a backup, and is refused until an owner confirms the restore.
    pub held: bool,
    pub created_at: Option<Time>,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    /// The secret, which is given only when it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl From<v1::Token> for Token {
    fn from(wire: v1::Token) -> Self {
        let v1::Token { id, name, project, role, cluster, pepper, held, .. } = wire;
        let v1::CallerLimits { models, providers, rate: count, rate_period_ms } = wire.limits.unwrap_or_default();
        let rate = (count > 0).then(|| Rate { count, period: Duration::from_millis(rate_period_ms) });
        let [created_at, expires_at, revoked_at] = [wire.created_at, wire.expires_at, wire.revoked_at].map(time);
        Self {
            id,
            name,
            project,
            role,
            cluster,
            pepper,
            models,
            providers,
            rate,
            held,
            created_at,
            expires_at,
            revoked_at,
            token: None,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JoinToken {
    pub id: String,
    pub cluster: String,
    pub uses_left: u32,
    /// What its machines get.
    pub labels: crate::Labels,
    /// The keys of the labels that its machines may set themselves.
    pub allowed_labels: Vec<String>,
    /// The machine whose place its one machine takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// It came from a backup, and is refused until an owner confirms the restore.
    pub held: bool,
    pub created_at: Option<Time>,
    pub expires_at: Option<Time>,
    /// All that a machine needs to join, which is given only when it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// One line to paste on a new machine. It comes with `token`, if the server has an agent program to hand out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl From<v1::CreateJoinTokenResponse> for JoinToken {
    fn from(made: v1::CreateJoinTokenResponse) -> Self {
        let command = Some(made.command).filter(|command| !command.is_empty());
        Self { token: Some(made.secret), command, ..made.join_token.unwrap_or_default().into() }
    }
}

impl From<v1::JoinToken> for JoinToken {
    fn from(wire: v1::JoinToken) -> Self {
        let v1::JoinToken { id, cluster, uses_left, labels, allowed_labels, held, created_at, expires_at, replaces } =
            wire;
        Self {
            id,
            cluster,
            replaces: Some(replaces).filter(|machine| !machine.is_empty()),
            uses_left,
            labels,
            allowed_labels,
            held,
            created_at: time(created_at),
            expires_at: time(expires_at),
            token: None,
            command: None,
        }
    }
}

/// How many work again.
#[derive(Serialize, JsonSchema)]
pub struct Confirmed {
    pub tokens: u64,
    pub machines: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct AuditEntry {
    pub id: i64,
    pub at: Option<Time>,
    pub actor: String,
    pub action: String,
    pub targets: Vec<String>,
    pub refused: bool,
    pub detail: String,
}

impl From<v1::AuditEntry> for AuditEntry {
    fn from(v1::AuditEntry { id, at, actor, action, targets, refused, detail }: v1::AuditEntry) -> Self {
        Self { id, at: time(at), actor, action, targets, refused, detail }
    }
}
