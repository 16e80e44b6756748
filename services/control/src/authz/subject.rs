//! Who is calling.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use outrigger_db::{
    Batcher, Db,
    access::{LiveToken, TokenLookup},
};
use outrigger_identity::token::{Match, Peppers, Token};
use outrigger_model::{Role, kinds::to_json};
use outrigger_proto::{Reason, internal::v1::TokenReach};
use outrigger_runtime::{
    Reloading, Tasks,
    grpc::{self, unauthenticated},
};
use parking_lot::Mutex;
use tonic::{Request, Status, metadata::MetadataMap};

use super::{Policies, Rights, policy::is_fixed, recent::RecentTokens};

/// How often a token's use is written down.
const NOTE_USE_EVERY: Duration = Duration::from_secs(60);

pub struct Authenticator {
    db: Db,
    lookups: Batcher<TokenLookup>,
    recent: RecentTokens,
    peppers: Reloading<Peppers>,
    pub policies: Policies,
    tasks: Tasks,
    /// When this replica last wrote down the use of each token.
    noted: Mutex<HashMap<String, Instant>>,
}

/// The holder of a token that is good now. Only the [`Authenticator`] makes one.
pub struct Subject {
    live: LiveToken,
    rights: Rights,
    /// Of the call that it came with.
    pub traceparent: String,
}

impl Authenticator {
    pub fn new(db: &Db, peppers: Reloading<Peppers>, tasks: &Tasks) -> Self {
        let (lookups, policies) = (Batcher::new(db), Policies::new(db));
        Self {
            db: db.clone(),
            lookups,
            recent: RecentTokens::new(db.hints()),
            peppers,
            policies,
            tasks: tasks.clone(),
            noted: Mutex::default(),
        }
    }

    pub fn of<T>(&self, request: &Request<T>) -> impl Future<Output = Result<Subject, Status>> + use<'_, T> {
        self.identify(request, false)
    }

    /// The same, for the calls that programs make at a high rate. It may go by a lookup of the last second.
    pub fn lately_of<T>(&self, request: &Request<T>) -> impl Future<Output = Result<Subject, Status>> + use<'_, T> {
        self.identify(request, true)
    }

    fn identify<T>(
        &self,
        request: &Request<T>,
        lately: bool,
    ) -> impl Future<Output = Result<Subject, Status>> + use<'_, T> {
        let token = grpc::bearer(request).ok().and_then(Token::parse);
        let (attribution, traceparent) = (grpc::attribution(request), grpc::traceparent(request));
        async move {
            let token = token.ok_or_else(unauthenticated)?;
            let lookup = self.lookups.call("", TokenLookup(token.id().to_owned()));
            let live = if lately {
                self.recent.get_or(token.id(), lookup, |live| self.is_current(&token, live)).await?
            } else {
                lookup.await?
            };
            let subject = self.judge(&token, live).await?.ok_or_else(unauthenticated)?;
            attribution.set(&subject.live.token.project, subject.actor());
            Ok(Subject { traceparent, ..subject })
        }
    }

    /// For a call whose message has not been read yet.
    pub fn token_check(self: Arc<Self>) -> grpc::TokenCheck {
        Box::new(move |headers| {
            let request = Request::from_parts(MetadataMap::from_headers(headers.clone()), Default::default(), ());
            let auth = self.clone();
            Box::pin(async move { auth.of(&request).await.map(drop) })
        })
    }

    /// Asks the database each time, so that a revocation holds from its commit.
    pub async fn check(&self, token: &Token) -> Result<Option<Subject>, Status> {
        self.judge(token, self.lookups.call("", TokenLookup(token.id().to_owned())).await?).await
    }

    /// Not one whose digest is about to move to a newer pepper.
    fn is_current(&self, token: &Token, live: &LiveToken) -> bool {
        self.peppers.get().check(token.expose(), &live.digest) == Match::Yes
    }

    async fn judge(&self, token: &Token, live: Option<LiveToken>) -> Result<Option<Subject>, Status> {
        let Some(live) = live else { return Ok(None) };
        match self.peppers.get().check(token.expose(), &live.digest) {
            Match::No => return Ok(None),
            Match::Yes => {}
            Match::Outdated(digest) => self.db.move_token_to_pepper(token.id(), &digest).await?,
        }
        if live.token.held {
            let why = "this token is held since a restore, until an owner runs `outrigger restore confirm`";
            return Err(Reason::Held.status(why));
        }
        let subject = self.subject(live).await?;
        self.note_use(subject.account());
        Ok(Some(subject))
    }

    async fn subject(&self, live: LiveToken) -> Result<Subject, Status> {
        let mut rights = self.policies.rights(&live.token.project, &live.token.user, &live.holding).await?;
        if live.parent.is_some() {
            rights = rights.lesser(live.token.role.parse().map_err(|_| unauthenticated())?, !live.target.is_empty());
        }
        Ok(Subject { live, rights, traceparent: String::new() })
    }

    /// Beside the call, so that a read never waits for a write.
    fn note_use(&self, id: &str) {
        let mut noted = self.noted.lock();
        if noted.get(id).is_some_and(|at| at.elapsed() < NOTE_USE_EVERY) {
            return;
        }
        if noted.len() == noted.capacity() {
            noted.retain(|_, at| at.elapsed() < NOTE_USE_EVERY);
        }
        noted.insert(id.to_owned(), Instant::now());
        let (db, id) = (self.db.clone(), id.to_owned());
        self.tasks.spawn(async move { _ = db.note_token_used(&id).await });
    }

    /// By its id, for a token that was shown earlier.
    pub async fn find(&self, id: &str) -> Result<Option<Subject>, Status> {
        match self.lookups.call("", TokenLookup(id.to_owned())).await?.filter(|live| !live.token.held) {
            Some(live) => self.subject(live).await.map(Some),
            None => Ok(None),
        }
    }

    /// Whom a held token would stand for. It is only for choosing how to refuse that token.
    pub async fn if_released(&self, id: &str) -> Result<Option<Subject>, Status> {
        match self.lookups.call("", TokenLookup(id.to_owned())).await? {
            Some(live) => self.subject(live).await.map(Some),
            None => Ok(None),
        }
    }

    /// The same subject with the rights that it has now, for a stream that has lasted a while.
    pub async fn again(&self, subject: &Subject) -> Result<Subject, Status> {
        self.find(&subject.live.token.id).await?.ok_or_else(unauthenticated)
    }

    /// A token for the fleet can only call, at the gateway. Watch alone lets it see what its holder may.
    pub async fn as_viewer(&self, subject: Subject) -> Result<Subject, Status> {
        let LiveToken { token, holding, .. } = &subject.live;
        let rights = self.policies.rights(&token.project, &token.user, holding).await?;
        Ok(Subject { rights: rights.lesser(Role::Viewer, true), ..subject })
    }

    /// What the lesser tokens of a token reach now. Gives nothing for one whose rights never change.
    pub async fn reach_of(&self, account: &str, role: Role, has_target: bool) -> Result<Option<TokenReach>, Status> {
        let found = self.find(account).await?.filter(|subject| !is_fixed(&subject.live.holding));
        Ok(found.map(|subject| Subject { rights: subject.rights.lesser(role, has_target), ..subject }.reach()))
    }
}

impl Subject {
    pub fn token(&self) -> &LiveToken {
        &self.live
    }

    /// The token whose use it counts as: the one that it was traded for, if any.
    pub fn account(&self) -> &str {
        self.live.parent.as_ref().unwrap_or(&self.live.token.id)
    }

    pub fn project(&self) -> &str {
        &self.live.token.project
    }

    pub fn rights(&self) -> &Rights {
        &self.rights
    }

    /// Whether it may be shown to the service that takes tokens of this role.
    pub fn is_for_service(&self, role: Role) -> bool {
        match self.live.token.role.parse::<Role>() {
            Ok(own) => own == role,
            Err(_) => !self.live.token.role.is_empty() && self.rights.is_within(role),
        }
    }

    /// For that service.
    pub fn reach(&self) -> TokenReach {
        let policy = (!is_fixed(&self.live.holding)).then_some(self.live.holding.policy);
        TokenReach { json: to_json(&self.rights.clone().into_reach()), policy }
    }

    /// The email address of the person whom it acts as, if any.
    pub fn person(&self) -> Option<&str> {
        Some(self.live.token.user.as_str()).filter(|email| !email.is_empty())
    }

    /// The only cluster that it may see and change, or nothing if it may all.
    pub fn cluster(&self) -> &str {
        &self.live.token.cluster
    }

    /// How the audit log names it.
    pub fn actor(&self) -> String {
        let token = &self.live.token;
        match (self.person(), token.name.as_str()) {
            (Some(email), _) if token.sign_in => email.to_owned(),
            (Some(email), _) => format!("{email} (token/{})", self.account()),
            (None, "") => format!("token/{}", token.id),
            (None, name) => format!("token/{} ({name})", token.id),
        }
    }

    /// How a run names whoever started it.
    pub fn starter(&self) -> String {
        self.person().map_or_else(|| self.actor(), str::to_owned)
    }

    /// How a refusal names it.
    pub fn description(&self) -> String {
        let roles = match &self.rights.roles[..] {
            [] => "no role".to_owned(),
            [role] => format!("the role {role}"),
            roles => format!("the roles {}", roles.join(", ")),
        };
        match self.person() {
            _ if self.live.parent.is_some() => format!("a lesser token with the role {}", self.live.token.role),
            Some(email) => format!("{email}, with {roles},"),
            None => format!("a token with {roles}"),
        }
    }
}
