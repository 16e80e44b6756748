//! Tokens and the audit log.

use std::str::FromStr;

use outrigger_proto::v1;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Time, time};
use crate::{Duration, rights::Subset};

/// So many requests in each period, as in `60/m`, `5/s` or `1000/24h`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

/// Reads `COUNT/PERIOD`.
fn per_period<N: FromStr + Default + PartialOrd>(text: &str) -> Option<(N, Duration)> {
    let (count, period) = text.split_once('/')?;
    let period = period.parse().or_else(|_| format!("1{period}").parse()).ok()?;
    Some((count.parse().ok().filter(|count| *count > N::default())?, period))
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        per_period(text).map(|(count, period)| Self { count, period }).ok_or("write it like 60/m, 5/s or 1000/24h")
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

/// So many input and output tokens in each period, as in `5000000/30d`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Budget {
    pub tokens: u64,
    pub period: Duration,
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        per_period(text).map(|(tokens, period)| Self { tokens, period }).ok_or("write it like 5000000/30d or 20000/h")
    }
}

impl TryFrom<String> for Budget {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Budget> for String {
    fn from(Budget { tokens, period }: Budget) -> Self {
        format!("{tokens}/{period}")
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Token {
    pub id: String,
    pub name: String,
    pub project: String,
    /// Empty if it has what bindings give its person.
    pub role: String,
    /// The person whom it acts as, if any.
    pub user: String,
    /// It came of that person's signing in.
    pub sign_in: bool,
    /// To within a minute.
    pub last_used_at: Option<Time>,
    /// If not empty, it sees and changes only this cluster.
    pub cluster: String,
    /// The id of the pepper that its digest is under.
    pub pepper: String,
    pub models: Vec<String>,
    pub providers: Vec<String>,
    pub rate: Option<Rate>,
    pub budget: Option<Budget>,
    /// Of its budget, in the current period.
    pub spent: Option<u64>,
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
        let v1::Token { id, name, project, role, cluster, pepper, held, user, sign_in, .. } = wire;
        let v1::CallerLimits { models, providers, rate: count, rate_period_ms, budget, budget_period_ms } =
            wire.limits.unwrap_or_default();
        let budget = (budget > 0).then(|| Budget { tokens: budget, period: Duration::from_millis(budget_period_ms) });
        let rate = (count > 0).then(|| Rate { count, period: Duration::from_millis(rate_period_ms) });
        let [created_at, expires_at, revoked_at] = [wire.created_at, wire.expires_at, wire.revoked_at].map(time);
        Self {
            id,
            name,
            project,
            role,
            user,
            sign_in,
            last_used_at: time(wire.last_used_at),
            cluster,
            pepper,
            models,
            providers,
            rate,
            budget,
            spent: budget.map(|_| wire.spent),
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

#[derive(Serialize, JsonSchema)]
pub struct Identity {
    pub token: Token,
    /// The URL of the gateway.
    pub gateway: String,
    /// The token's own, or those that bindings give its person.
    pub roles: Vec<String>,
    /// Its person's, as of the sign-in.
    pub groups: Vec<String>,
    /// Those that its person could sign in to.
    pub projects: Vec<String>,
    /// All that the token may do.
    pub rights: Vec<Right>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Right {
    /// Such as `get`, `apply` or `approve`.
    pub verb: String,
    /// The plural of a kind, or something that is no kind, such as `tokens` or `audit`.
    pub on: String,
    /// If not, the right holds only within the token's cluster.
    pub whole_project: bool,
    /// Unless this is empty, it holds only for what is in one of these.
    pub only: Vec<Subset>,
}

impl From<v1::Right> for Right {
    fn from(v1::Right { verb, on, whole_project, only }: v1::Right) -> Self {
        let subset = |v1::Subset { names, labels, users }| Subset {
            names: names.into_iter().collect(),
            labels,
            users: users.into_iter().collect(),
        };
        Self { verb, on, whole_project, only: only.into_iter().map(subset).collect() }
    }
}

impl From<v1::WhoAmIResponse> for Identity {
    fn from(v1::WhoAmIResponse { token, endpoints, rights, roles, groups, projects, .. }: v1::WhoAmIResponse) -> Self {
        let (token, gateway) = (token.unwrap_or_default().into(), endpoints.unwrap_or_default().gateway);
        Self { token, gateway, roles, groups, projects, rights: rights.into_iter().map(Into::into).collect() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Verdict {
    pub allowed: bool,
    /// Why not.
    pub reason: String,
}

/// Someone who has signed in lately, or whom a token acts as.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Person {
    pub email: String,
    /// As of the latest sign-in.
    pub groups: Vec<String>,
    /// Those that bindings give now.
    pub roles: Vec<String>,
    /// How many still work.
    pub sign_ins: u32,
    /// How many tokens that still work act as this person.
    pub tokens: u32,
    pub last_seen_at: Option<Time>,
}

impl From<v1::Person> for Person {
    fn from(v1::Person { email, groups, roles, sign_ins, tokens, last_seen_at }: v1::Person) -> Self {
        Self { email, groups, roles, sign_ins, tokens, last_seen_at: time(last_seen_at) }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignedOut {
    /// How many were ended.
    pub sign_ins: u32,
    /// How many were revoked.
    pub tokens: u32,
    /// How many still act as the person.
    pub tokens_left: u32,
}

impl From<v1::SignOutResponse> for SignedOut {
    fn from(v1::SignOutResponse { sign_ins, tokens, tokens_left }: v1::SignOutResponse) -> Self {
        Self { sign_ins, tokens, tokens_left }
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
