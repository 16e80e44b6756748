//! What control does before it admits anything, and its own record of that in the audit log.

use std::{sync::Arc, time::Duration};

use outrigger_db::{DatabaseReadiness, Db, KeyIds, Result, access::NewToken, audit::NewEntry};
use outrigger_identity::{random_hex, token::FirstOwner};
use outrigger_model::{DEFAULT_PROJECT, Role};
use outrigger_runtime::{Evidence, Lifecycle, Readiness, Unavailable};

use crate::{
    features::{recovery::Recovery, releases::Releases},
    keys::Keys,
};

/// A step that cannot be recorded in this time holds up nothing.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Journal {
    db: Db,
    /// Tells this process from other replicas.
    actor: String,
}

impl Journal {
    /// From now on a stop is recorded, and so is a start that fails.
    pub fn open(lifecycle: &Lifecycle, db: &Db) -> Self {
        let journal = Self { db: db.clone(), actor: format!("control/{}", random_hex::<4>()) };
        let own = journal.clone();
        lifecycle.on_stop(async move |failure| {
            let steps: Vec<_> =
                failure.map(|failure| ("failed", failure)).into_iter().chain([("stopped", String::new())]).collect();
            own.try_record(steps).await;
        });
        journal
    }

    async fn record(&self, steps: Vec<(&str, String)>) -> Result<()> {
        let entry = |(action, detail): (&str, _)| NewEntry {
            project: DEFAULT_PROJECT.into(),
            actor: self.actor.clone(),
            action: action.into(),
            detail,
            ..NewEntry::default()
        };
        self.db.audit(&steps.into_iter().map(entry).collect::<Vec<_>>()).await
    }

    async fn try_record(&self, steps: Vec<(&str, String)>) -> bool {
        matches!(tokio::time::timeout(PATIENCE, self.record(steps)).await, Ok(Ok(())))
    }
}

pub struct Activation {
    gate: DatabaseReadiness,
    journal: Journal,
    recovery: Arc<Recovery>,
    /// Until those that came with the server have been added.
    releases: Option<Arc<Releases>>,
    keys: Keys,
    /// Why it is not active, and whether that is on record. An outage can be recorded only when it is over.
    failure: Option<(Unavailable, bool)>,
}

impl Activation {
    pub fn new(journal: Journal, recovery: Arc<Recovery>, releases: Arc<Releases>, keys: Keys) -> Self {
        Self {
            gate: DatabaseReadiness::new(&journal.db),
            journal,
            recovery,
            releases: Some(releases),
            keys,
            failure: None,
        }
    }

    /// A control with other keys would add its own owner, and send work that no machine believes.
    async fn claim(&self, evidence: Evidence) -> Result<Evidence, Unavailable> {
        let ids = KeyIds::of(&self.keys.peppers.get(), &self.keys.signer.get());
        if self.journal.db.claim(&ids).await.map_err(|error| error.to_unavailable())? {
            return Ok(evidence);
        }
        let why = "the database belongs to another deployment: it knows neither this API pepper nor this signing key";
        Err(Unavailable::new(outrigger_proto::Reason::DatabaseUnfit, why))
    }

    async fn record_failure(&mut self) {
        if let Some((cause, recorded @ false)) = &mut self.failure {
            *recorded = self.journal.try_record(vec![("failed", cause.status().message().to_owned())]).await;
        }
    }

    async fn activate(&mut self, mut evidence: Evidence) -> Result<Evidence> {
        self.record_failure().await;
        let journal = &self.journal;
        if self.failure.as_ref().is_none_or(|(cause, _)| *cause.message != *RECOVERY_FAILED) {
            journal.record(vec![("schema-ready", evidence.get("schema").cloned().unwrap_or_default())]).await?;
        }
        if let Some(FirstOwner { id, digest }) = &self.keys.first_owner {
            let owner = NewToken {
                email: "",
                sign_in: None,
                id,
                project: DEFAULT_PROJECT,
                name: "first owner",
                role: Role::Owner.as_str(),
                cluster: "",
                digest,
                parent: None,
                limits: Default::default(),
                target: "",
                ttl: None,
            };
            journal.db.create_token(owner, &journal.actor).await?;
        }
        if let Some(releases) = self.releases.take() {
            releases.add_bundled().await;
        }
        let recovered = self.recovery.recover().await?;
        journal.record(vec![("recovered", recovered.clone()), ("active", String::new())]).await?;
        evidence.insert("recovered".into(), recovered);
        Ok(evidence)
    }
}

const RECOVERY_FAILED: &str = "control could not recover";

impl Readiness for Activation {
    async fn gather(&mut self) -> Result<Evidence, Unavailable> {
        let gathered = async {
            let evidence = self.gate.gather().await?;
            self.claim(evidence).await
        };
        let result = match gathered.await {
            Ok(evidence) => self
                .activate(evidence)
                .await
                .map_err(|error| Unavailable { message: RECOVERY_FAILED.into(), ..error.to_unavailable() }),
            Err(cause) => Err(cause),
        };
        match &result {
            Ok(_) => self.failure = None,
            Err(cause) if self.failure.as_ref().is_some_and(|(known, _)| known.message == cause.message) => {}
            Err(cause) => {
                self.failure = Some((cause.clone(), false));
                if cause.reason != outrigger_proto::Reason::DatabaseUnavailable || cause.message == RECOVERY_FAILED {
                    self.record_failure().await;
                }
            }
        }
        result
    }

    async fn lost(&mut self) -> Unavailable {
        self.gate.lost().await
    }
}
