//! People: signing in through an identity provider, and what their bindings give them.

mod browser;
mod device;
mod provider;

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
pub use browser::{Arrival, CALLBACK, Purpose, TTL};
use outrigger_db::{
    access::{NewToken, SignIn},
    people::PEOPLE_PER_PAGE,
};
use outrigger_identity::token::Token;
use outrigger_model::{DEFAULT_PROJECT, names::quoted};
use outrigger_proto::{
    Reason,
    v1::{Endpoints, ListPeopleResponse},
};
use serde::{Deserialize, Serialize};
use tonic::Status;

use self::provider::{Provider, Vouched};
use crate::{
    authz::{Authenticator, Policy},
    features::context::Context,
};

const SIGN_IN_TTL: Duration = Duration::from_secs(12 * 3600);

pub struct People {
    pub context: Context,
    auth: Arc<Authenticator>,
    endpoints: Endpoints,
    provider: Option<Provider>,
    ttl: Duration,
}

/// A person who may have a sign-in.
#[derive(Serialize, Deserialize)]
struct Admitted {
    project: String,
    email: String,
    groups: Vec<String>,
    nonce_hash: String,
    /// For the audit log.
    detail: String,
}

impl People {
    pub fn new(context: &Context, auth: Arc<Authenticator>, endpoints: &Endpoints) -> anyhow::Result<Self> {
        let oidc = context.config.oidc.as_ref();
        let ttl = oidc.and_then(|oidc| oidc.sign_in_ttl).map_or(SIGN_IN_TTL, |ttl| ttl.get());
        ensure!((1..=30 * 86_400).contains(&ttl.as_secs()), "oidc.sign_in_ttl must be from 1s to 30d");
        let provider = oidc.map(|oidc| Provider::new(oidc, format!("{}{CALLBACK}", endpoints.web))).transpose()?;
        Ok(Self { context: context.clone(), auth, endpoints: endpoints.clone(), provider, ttl })
    }

    fn provider(&self) -> Result<&Provider, Status> {
        let none = || Reason::Refused.status("this server has no identity provider, so sign in with a token");
        self.provider.as_ref().ok_or_else(none)
    }

    /// Where a browser begins, if it can.
    pub fn sign_in_url(&self) -> Option<String> {
        self.provider.as_ref().map(|_| format!("{}/auth/start", self.endpoints.web))
    }

    /// The projects in which a person has a role, the default one first. Each with whether a restore holds it.
    pub async fn projects_of(&self, email: &str, groups: &[String]) -> Result<Vec<(String, bool)>, Status> {
        let mut projects = Vec::new();
        for governed in self.context.db.governed().await? {
            if !self.auth.policies.at(&governed.project, governed.policy).await?.roles_of(email, groups).is_empty() {
                projects.push((governed.project, governed.is_held));
            }
        }
        projects.sort_by_key(|(project, _)| project != DEFAULT_PROJECT);
        Ok(projects)
    }

    /// `project` may be empty, for any.
    async fn admit(&self, person: Vouched, project: &str, nonce: &str) -> Result<Admitted, Status> {
        let Vouched { subject, email, groups } = person;
        let projects = self.projects_of(&email, &groups).await?;
        let Some((project, is_held)) = projects.into_iter().find(|(own, _)| ["", own].contains(&project)) else {
            let place = if project.is_empty() { String::new() } else { format!(" in project {}", quoted(project)) };
            let groups = if groups.is_empty() { "none".into() } else { groups.join(", ") };
            let why = format!(
                "{email} has no role{place}; ask an owner for a RoleBinding. The groups that came with it: {groups:.600}"
            );
            return Err(Reason::Forbidden.status(why));
        };
        if is_held {
            let why = "role bindings are held since a restore, until an owner checks them and runs `outrigger restore confirm`";
            return Err(Reason::Forbidden.status(why));
        }
        let detail = format!("subject {} of {}", quoted(&subject), self.provider()?.issuer());
        Ok(Admitted { project, email, groups, nonce_hash: outrigger_identity::sha256_hex(nonce.as_bytes()), detail })
    }

    async fn sign_in(
        &self,
        Admitted { project, email, groups, nonce_hash, detail }: Admitted,
    ) -> Result<Token, Status> {
        let secret = Token::generate();
        let new = NewToken {
            id: secret.id(),
            project: &project,
            name: &email,
            role: "",
            cluster: "",
            digest: &self.context.keys.peppers.get().digest(secret.expose()),
            parent: None,
            limits: Default::default(),
            target: "",
            ttl: Some(self.ttl),
            email: &email,
            sign_in: Some(SignIn { nonce_hash: &nonce_hash, groups: &groups, detail }),
        };
        let made = self.context.db.create_token(new, &email).await?;
        made.map(|_| secret).ok_or_else(|| Reason::Forbidden.status("this sign-in was used already; begin again"))
    }

    pub async fn list(&self, project: &str, after: &str) -> Result<ListPeopleResponse, Status> {
        let db = &self.context.db;
        let (mut people, policy) = (db.people(project, after).await?, Policy::read(db, project).await?);
        people.iter_mut().for_each(|person| person.roles = policy.roles_of(&person.email, &person.groups));
        let next_page_token = people.get(PEOPLE_PER_PAGE - 1).map(|last| last.email.clone()).unwrap_or_default();
        Ok(ListPeopleResponse { people, next_page_token })
    }
}
