//! How the edge and watch know a token: they ask control once, keep the answer, and follow revocations.
//! This crate is not public.

mod reach;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use outrigger_dial::{Backoff, Resending, explain};
use outrigger_identity::{sha256, token::Token};
use outrigger_proto::{
    Reason,
    internal::v1::{
        CheckTokenRequest, FollowRevocationsRequest, RedeemLinkRequest,
        authority_service_client::AuthorityServiceClient,
    },
    v1::{CallerLimits, Signed},
};
use outrigger_runtime::{Lifecycle, Tasks, grpc::unauthenticated};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tonic::{Code, Status, transport::Channel};

/// A token in use is checked again this often, beside its request and not before it.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// How long an answer is trusted while control is away. Control lists a revocation for longer than this.
const TRUST_FOR: Duration = Duration::from_secs(12 * 3600);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CACHED: usize = 100_000;

/// What a token is good for. Its role is the one that this service takes.
#[derive(Debug)]
pub struct Grant {
    pub id: String,
    pub project: String,
    /// If not empty, the only cluster that it may see or use.
    pub cluster: String,
    pub limits: CallerLimits,
    /// If not empty, the one thing that it reaches.
    pub target: String,
    /// How the audit log names it.
    pub actor: String,
    /// Control's word of who it is, if its target is a cluster.
    pub kubernetes_caller: Option<Signed>,
    reach: reach::Kept,
    parent: String,
    /// When it expires, or the answer is too old to trust.
    until: Instant,
}

impl Grant {
    /// The token whose use it counts as: the one that it was traded for, if any.
    pub fn account(&self) -> &str {
        if self.parent.is_empty() { &self.id } else { &self.parent }
    }
}

struct Cached {
    grant: Arc<Grant>,
    asked: Instant,
}

#[derive(Clone)]
pub struct Access(Arc<Shared>);

struct Shared {
    control: AuthorityServiceClient<Resending>,
    tasks: Tasks,
    /// By the token's hash, so that looking one up takes no time that depends on it.
    cache: Mutex<HashMap<[u8; 32], Cached>>,
    /// Absent until control has sent the list.
    revoked: watch::Sender<Option<HashSet<String>>>,
    /// The version of each project's roles and bindings.
    policies: watch::Sender<BTreeMap<String, i64>>,
    sign_in_url: Mutex<String>,
}

impl Access {
    pub fn start(lifecycle: &Lifecycle, control: Channel) -> Self {
        let control = AuthorityServiceClient::new(Resending(control)).max_decoding_message_size(64 * 1024 * 1024);
        let access = Self(Arc::new(Shared {
            control,
            tasks: lifecycle.tasks.clone(),
            cache: Mutex::default(),
            revoked: watch::Sender::new(None),
            policies: watch::Sender::default(),
            sign_in_url: Mutex::default(),
        }));
        lifecycle.tasks.spawn_loop("revocations", access.clone().follow());
        access
    }

    async fn follow(self) {
        let mut backoff = Backoff::up_to(Duration::from_secs(1));
        loop {
            let follow = async {
                let mut lists =
                    self.0.control.clone().follow_revocations(FollowRevocationsRequest {}).await?.into_inner();
                backoff.connected();
                while let Some(list) = lists.message().await? {
                    *self.0.sign_in_url.lock() = list.sign_in_url;
                    self.0.policies.send_replace(list.policies);
                    self.0.revoked.send_replace(Some(list.revoked.into_iter().collect()));
                }
                Ok(())
            };
            if let Err(status) = follow.await {
                tracing::debug!("cannot follow revocations: {}", explain(&status));
            }
            backoff.wait().await;
        }
    }

    /// Waits for the first list of revocations.
    pub async fn synced(&self) {
        let _ = self.0.revoked.subscribe().wait_for(Option::is_some).await;
    }

    /// Where a browser with no session can get one, if anywhere.
    pub fn sign_in_url(&self) -> Option<String> {
        Some(self.0.sign_in_url.lock().clone()).filter(|url| !url.is_empty())
    }

    pub fn is_revoked(&self, id: &str) -> bool {
        self.0.revoked.borrow().as_ref().is_some_and(|revoked| revoked.contains(id))
    }

    pub fn is_withdrawn(&self, grant: &Grant) -> bool {
        self.is_revoked(&grant.id) || self.is_revoked(&grant.parent)
    }

    /// Waits until one of these tokens or machines is revoked.
    pub async fn revoked(&self, ids: &[&str]) {
        let _ = self
            .0
            .revoked
            .subscribe()
            .wait_for(|list| list.as_ref().is_some_and(|list| ids.iter().any(|id| list.contains(*id))))
            .await;
    }

    /// Waits until a grant is revoked or has expired.
    pub async fn ended(&self, grant: &Grant) {
        let _ = tokio::time::timeout_at(grant.until, self.withdrawn(grant)).await;
    }

    /// Waits until a grant is revoked. Its expiry does not count.
    pub async fn withdrawn(&self, grant: &Grant) {
        self.revoked(&[&grant.id, &grant.parent]).await;
    }

    /// Spends a one-time link, and gives a token for its provider with how long that lasts.
    pub async fn redeem(&self, secret: &str, project: &str, provider: &str) -> Result<(String, Duration), Status> {
        let request = RedeemLinkRequest { secret: secret.into(), project: project.into(), provider: provider.into() };
        match tokio::time::timeout(CHECK_TIMEOUT, self.0.control.clone().redeem_link(request)).await {
            Ok(Ok(answer)) => Ok((answer.get_ref().secret.clone(), Duration::from_millis(answer.get_ref().ttl_ms))),
            Ok(Err(status)) if status.code() == Code::NotFound => Err(unauthenticated()),
            _ => Err(Reason::ControlUnavailable.status("the link cannot be checked while control is unavailable")),
        }
    }

    /// The grant of a token that control has vouched for before, and that still holds.
    pub fn cached(&self, secret: &str) -> Option<Arc<Grant>> {
        let now = Instant::now();
        let mut cache = self.0.cache.lock();
        let cached = cache.get_mut(&sha256(secret.as_bytes())).filter(|cached| now < cached.grant.until)?;
        if now > cached.asked + RECHECK_AFTER {
            cached.asked = now;
            let (access, secret) = (self.clone(), secret.to_owned());
            self.0.tasks.spawn(async move { _ = access.ask(&secret).await });
        }
        Some(cached.grant.clone()).filter(|grant| !self.is_withdrawn(grant))
    }

    pub async fn check(&self, secret: &str) -> Result<Arc<Grant>, Status> {
        match self.cached(secret) {
            Some(grant) => Ok(grant),
            None if Token::parse(secret).is_some() => self.ask(secret).await,
            None => Err(unauthenticated()),
        }
    }

    async fn ask(&self, secret: &str) -> Result<Arc<Grant>, Status> {
        let (key, asked, mut control) = (sha256(secret.as_bytes()), Instant::now(), self.0.control.clone());
        let answer =
            tokio::time::timeout(CHECK_TIMEOUT, control.check_token(CheckTokenRequest { secret: secret.to_owned() }))
                .await;
        let answer = match answer {
            Ok(Ok(answer)) => answer.into_inner(),
            Ok(Err(status)) if matches!(status.code(), Code::NotFound | Code::Unauthenticated) => {
                self.0.cache.lock().remove(&key);
                let is_held = Reason::of(&status) == Some(Reason::Held);
                return Err(if is_held { Reason::Held.status(status.message()) } else { unauthenticated() });
            }
            Ok(Err(status)) if Reason::of(&status) == Some(Reason::DatabaseUnavailable) => {
                return Err(Reason::DatabaseUnavailable.status(status.message()));
            }
            _ => {
                return Err(
                    Reason::ControlUnavailable.status("the token cannot be checked while control is unavailable")
                );
            }
        };
        let until = asked + answer.ttl_ms.map_or(TRUST_FOR, Duration::from_millis).min(TRUST_FOR);
        let grant = Arc::new(Grant {
            id: answer.id,
            project: answer.project,
            cluster: answer.cluster,
            limits: answer.limits.unwrap_or_default(),
            target: answer.target,
            actor: answer.actor,
            kubernetes_caller: answer.kubernetes_caller,
            reach: reach::Kept::new(answer.reach.unwrap_or_default())?,
            parent: answer.parent,
            until,
        });
        let mut cache = self.0.cache.lock();
        if cache.len() >= MAX_CACHED {
            cache.retain(|_, cached| asked < cached.asked + 2 * RECHECK_AFTER);
        }
        if cache.len() < MAX_CACHED {
            cache.insert(key, Cached { grant: grant.clone(), asked });
        }
        Ok(grant)
    }
}
