//! A worker shows two things: its machine's certificate, and a credential that it enrolled.

use outrigger_db::Db;
use outrigger_identity::token::{Match, Peppers};
use outrigger_proto::Reason;
use outrigger_runtime::{Reloading, grpc::unauthenticated};
use secrecy::{ExposeSecret, SecretString};
use tonic::Status;
use uuid::Uuid;

pub struct Authenticator {
    db: Db,
    peppers: Reloading<Peppers>,
}

/// Only the [`Authenticator`] makes one.
pub struct AuthenticatedWorker {
    pub machine: Uuid,
    pub project: String,
    pub name: String,
    credential: SecretString,
    /// Has seen the generation that the credential was checked under.
    peppers: Reloading<Peppers>,
}

impl Authenticator {
    pub fn new(db: &Db, peppers: Reloading<Peppers>) -> Self {
        Self { db: db.clone(), peppers }
    }

    pub async fn enrol(&self, machine: Uuid, credential: &str) -> Result<(), Status> {
        if !(32..=256).contains(&credential.len()) || !credential.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Reason::Invalid.status("a credential has 32 to 256 visible ASCII characters"));
        }
        if self.db.enrolment(machine).await?.is_some_and(|enrolment| enrolment.credential.is_none()) {
            self.db.store_credential(machine, None, &self.peppers.get().digest(credential)).await?;
        }
        self.authenticate(machine, credential.into()).await.map(drop)
    }

    pub async fn authenticate(&self, machine: Uuid, credential: SecretString) -> Result<AuthenticatedWorker, Status> {
        let peppers = self.peppers.at_present();
        let enrolment = self.db.enrolment(machine).await?.ok_or_else(unauthenticated)?;
        let stored = enrolment.credential.ok_or_else(unauthenticated)?;
        match peppers.get().check(credential.expose_secret(), &stored) {
            Match::No => return Err(unauthenticated()),
            Match::Yes => {}
            Match::Outdated(digest) => self.db.store_credential(machine, Some(&stored), &digest).await?,
        }
        Ok(AuthenticatedWorker { machine, project: enrolment.project, name: enrolment.name, credential, peppers })
    }

    /// Moves a connected worker's credential to each new pepper, so that it can still connect once the old one is gone.
    pub async fn follow_peppers(&self, worker: &AuthenticatedWorker) -> Status {
        let mut peppers = worker.peppers.clone();
        loop {
            peppers.changed().await;
            if let Err(status) = self.authenticate(worker.machine, worker.credential.clone()).await {
                return status;
            }
        }
    }
}
