//! Who may do what, and who did: tokens, secrets, the membership of machines, and the audit log.

use std::time::{Duration, SystemTime};

use outrigger_proto::{
    time::millis,
    v1::{self, access_service_client::AccessServiceClient, machine_service_client::MachineServiceClient},
};

use crate::{Client, Endpoints, JoinToken, Labels, Result, Role, Token, answer};

/// So that a page of tokens fits in a message.
const PAGE: u32 = 500;

/// A token to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewToken {
    /// What it may do.
    pub role: Role,
    /// If given, the name of a role that it has in place of that. If that is empty, it has what bindings give its `user`.
    pub role_name: Option<String>,
    /// If not empty, the email address of the person whom it acts as.
    pub user: String,
    /// For people, and for the audit log.
    pub name: String,
    /// If not empty, the only cluster that it sees and changes.
    pub cluster: String,
    /// It never expires by default.
    pub ttl: Option<Duration>,
    /// For a caller's: if any are given, the only models that it may use.
    pub models: Vec<String>,
    /// For a caller's: if any are given, all that it may reach, each a provider's name or `machine/NAME:PORT`. With none, it
    /// reaches every provider but the `tcp://` ones.
    pub providers: Vec<String>,
    /// For a caller's: so many requests in each such period.
    pub rate: Option<(u32, Duration)>,
    /// For a caller's: so many input and output tokens in each such period.
    pub budget: Option<(u64, Duration)>,
}

impl NewToken {
    /// One with no name, no cluster and no expiry.
    pub fn new(role: Role) -> Self {
        Self {
            role,
            role_name: None,
            user: String::new(),
            name: String::new(),
            cluster: String::new(),
            ttl: None,
            models: Vec::new(),
            providers: Vec::new(),
            rate: None,
            budget: None,
        }
    }

    /// The same, with any role by its name.
    pub fn of_role(name: impl Into<String>) -> Self {
        Self { role_name: Some(name.into()), ..Self::new(Role::Caller) }
    }
}

/// A join token to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewJoinToken {
    /// The cluster that its machines are in.
    pub cluster: String,
    /// An hour by default.
    pub ttl: Option<Duration>,
    /// How many machines may join with it.
    pub uses: u32,
    /// What its machines get.
    pub labels: Labels,
    /// The keys of the labels that its machines may set themselves.
    pub allowed_labels: Vec<String>,
    /// A machine whose name, labels and spec its one machine takes. That machine is then revoked. `cluster` may be empty.
    pub replaces: Option<String>,
}

impl NewJoinToken {
    /// One for one machine.
    pub fn new(cluster: impl Into<String>) -> Self {
        Self {
            cluster: cluster.into(),
            ttl: None,
            uses: 1,
            labels: Labels::new(),
            allowed_labels: Vec::new(),
            replaces: None,
        }
    }
}

/// Chooses entries of the audit log. A part that is empty does not narrow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AuditSearch {
    /// An email address, a token's id or name, or a whole actor.
    pub actor: String,
    /// `KIND/NAME`.
    pub target: String,
    /// From this time.
    pub since: Option<SystemTime>,
    /// Before this time.
    pub until: Option<SystemTime>,
}

/// What control says of a client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Identity {
    /// The client's own token.
    pub token: Token,
    /// Where the services are.
    pub endpoints: Endpoints,
    /// Their CAs, in PEM.
    pub ca_bundle: String,
    /// The token's own, or those that bindings give its person.
    pub roles: Vec<String>,
    /// Its person's, as of the sign-in.
    pub groups: Vec<String>,
    /// For a sign-in: the projects in which its person has a role.
    pub projects: Vec<String>,
    /// All that it may do.
    pub rights: Vec<crate::Right>,
}

/// On the wire 0 is the default, which a very short time must not become.
fn ttl_ms(ttl: Option<Duration>) -> u64 {
    ttl.map_or(0, |ttl| millis(ttl).max(1))
}

impl Client {
    pub(crate) fn access(&self) -> AccessServiceClient<outrigger_dial::Resending> {
        AccessServiceClient::new(self.control())
    }

    /// The client's own token, and where the services are.
    pub async fn who_am_i(&self) -> Result<Identity> {
        let response = answer(self.access().who_am_i(self.request(v1::WhoAmIRequest {}))).await?;
        Ok(Identity {
            token: response.token.unwrap_or_default(),
            endpoints: response.endpoints.unwrap_or_default(),
            ca_bundle: response.ca_bundle,
            roles: response.roles,
            groups: response.groups,
            projects: response.projects,
            rights: response.rights,
        })
    }

    /// Stores a secret's value, and says whether the Secret is new.
    pub async fn set_secret(&self, name: &str, value: &[u8]) -> Result<bool> {
        let request =
            v1::SetSecretRequest { project: self.project.clone(), name: name.to_owned(), value: value.to_vec().into() };
        Ok(answer(
            v1::secret_service_client::SecretServiceClient::new(self.control()).set_secret(self.request(request)),
        )
        .await?
        .created)
    }

    /// Up to `size` entries of the audit log, newest first, from before the one with the id `before`.
    pub async fn audit(&self, before: Option<i64>, size: u32) -> Result<Vec<crate::AuditEntry>> {
        self.search_audit(&AuditSearch::default(), before, size).await
    }

    /// The same, of the entries that match.
    pub async fn search_audit(
        &self,
        search: &AuditSearch,
        before: Option<i64>,
        size: u32,
    ) -> Result<Vec<crate::AuditEntry>> {
        let AuditSearch { actor, target, since, until } = search.clone();
        let request = v1::AuditRequest {
            project: self.project.clone(),
            before: before.unwrap_or_default(),
            page_size: size,
            actor,
            target,
            since: since.map(Into::into),
            until: until.map(Into::into),
        };
        Ok(answer(v1::system_service_client::SystemServiceClient::new(self.control()).audit(self.request(request)))
            .await?
            .entries)
    }

    /// A short-lived token with the role viewer or caller, and how long it lasts.
    pub async fn exchange_token(&self, role: Role) -> Result<(String, Duration)> {
        self.exchange(role, String::new()).await
    }

    /// A short-lived caller's token that reaches only `target`: `provider/NAME`, `machine/NAME:PORT`, or `link/NAME` for a
    /// one-time link to a provider.
    pub async fn token_for(&self, target: &str) -> Result<(String, Duration)> {
        self.exchange(Role::Caller, target.to_owned()).await
    }

    /// Not public: the same, with all that control says of the target.
    #[doc(hidden)]
    pub async fn grant_call(&self, target: &str) -> Result<v1::ExchangeTokenResponse> {
        self.trade(Role::Caller, target.to_owned()).await
    }

    async fn trade(&self, role: Role, target: String) -> Result<v1::ExchangeTokenResponse> {
        let request = v1::ExchangeTokenRequest { role: role.to_string(), target };
        answer(self.access().exchange_token(self.request(request))).await
    }

    async fn exchange(&self, role: Role, target: String) -> Result<(String, Duration)> {
        let response = self.trade(role, target).await?;
        Ok((response.secret, Duration::from_millis(response.ttl_ms)))
    }

    /// Gives the token and its secret, which is never shown again.
    pub async fn create_token(&self, new: NewToken) -> Result<(Token, String)> {
        let (rate, period) = new.rate.unwrap_or_default();
        let (budget, budget_period) = new.budget.unwrap_or_default();
        let request = v1::CreateTokenRequest {
            limits: Some(v1::CallerLimits {
                models: new.models,
                providers: new.providers,
                rate,
                rate_period_ms: millis(period),
                budget,
                budget_period_ms: millis(budget_period),
            }),
            project: self.project.clone(),
            role: new.role_name.unwrap_or_else(|| new.role.to_string()),
            user: new.user,
            name: new.name,
            cluster: new.cluster,
            ttl_ms: ttl_ms(new.ttl),
        };
        let response = answer(self.access().create_token(self.request(request))).await?;
        Ok((response.token.unwrap_or_default(), response.secret))
    }

    /// The project's tokens, without the lesser ones.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let mut tokens = outrigger_proto::all_pages(async |page_token| {
            let request = v1::ListTokensRequest { project: self.project.clone(), page_size: PAGE, page_token };
            answer(self.access().list_tokens(self.request(request)))
                .await
                .map(|page| (page.tokens, page.next_page_token))
        })
        .await?;
        tokens.sort_by_key(|token| token.revoked_at.is_some());
        Ok(tokens)
    }

    /// Revokes a token, and the lesser ones that it was traded for.
    pub async fn revoke_token(&self, id: &str) -> Result<()> {
        answer(
            self.access().revoke_token(
                self.request(v1::RevokeTokenRequest { project: self.project.clone(), id: id.to_owned() }),
            ),
        )
        .await
        .map(drop)
    }

    /// Gives the join token and the string that a machine joins with, which is never shown again.
    pub async fn create_join_token(&self, new: NewJoinToken) -> Result<(JoinToken, String)> {
        let made = self.invite(new).await?;
        Ok((made.join_token.unwrap_or_default(), made.secret))
    }

    /// The same, and also the line that installs the agent on a new machine, if the server has one to hand out.
    pub async fn invite(&self, new: NewJoinToken) -> Result<crate::Invitation> {
        let request = v1::CreateJoinTokenRequest {
            project: self.project.clone(),
            cluster: new.cluster,
            ttl_ms: ttl_ms(new.ttl),
            uses: new.uses,
            labels: new.labels,
            allowed_labels: new.allowed_labels,
            replaces: new.replaces.unwrap_or_default(),
        };
        answer(self.access().create_join_token(self.request(request))).await
    }

    /// The join tokens that can still be used.
    pub async fn join_tokens(&self) -> Result<Vec<JoinToken>> {
        outrigger_proto::all_pages(async |page_token| {
            let request = v1::ListJoinTokensRequest { project: self.project.clone(), page_size: PAGE, page_token };
            let page = answer(self.access().list_join_tokens(self.request(request))).await;
            page.map(|page| (page.join_tokens, page.next_page_token))
        })
        .await
    }

    /// Lets what a restore has held work again, and gives how many tokens and machines that was. For an owner of the default
    /// project it covers every project, unless [`Client::in_project`] names one.
    pub async fn confirm_restore(&self) -> Result<(u64, u64)> {
        let request = v1::ConfirmRestoreRequest { project: self.project.clone() };
        let released = answer(self.access().confirm_restore(self.request(request))).await?;
        Ok((released.tokens, released.machines))
    }

    /// Machines that have joined with it stay.
    pub async fn revoke_join_token(&self, id: &str) -> Result<()> {
        let request = v1::RevokeJoinTokenRequest { project: self.project.clone(), id: id.to_owned() };
        answer(self.access().revoke_join_token(self.request(request))).await.map(drop)
    }

    /// Ends a machine's streams, and refuses it from now on.
    pub async fn revoke_machine(&self, machine: &str) -> Result<()> {
        let request = v1::RevokeRequest { project: self.project.clone(), machine: machine.to_owned() };
        answer(MachineServiceClient::new(self.control()).revoke(self.request(request))).await.map(drop)
    }
}
