//! Who is calling.

use std::sync::Arc;

use outrigger_db::{
    Batcher, Db,
    access::{LiveToken, TokenLookup},
};
use outrigger_identity::token::{Match, Peppers, Token};
use outrigger_model::Role;
use outrigger_proto::Reason;
use outrigger_runtime::{
    Reloading,
    grpc::{self, unauthenticated},
};
use tonic::{Request, Status, metadata::MetadataMap};

pub struct Authenticator {
    db: Db,
    lookups: Batcher<TokenLookup>,
    peppers: Reloading<Peppers>,
}

/// The holder of a token that is good now. Only the [`Authenticator`] makes one.
pub struct Subject {
    live: LiveToken,
    role: Role,
    /// Of the call that it came with.
    pub traceparent: String,
}

impl Authenticator {
    pub fn new(db: &Db, peppers: Reloading<Peppers>) -> Self {
        Self { db: db.clone(), lookups: Batcher::new(db), peppers }
    }

    pub fn of<T>(&self, request: &Request<T>) -> impl Future<Output = Result<Subject, Status>> + use<'_, T> {
        let token = grpc::bearer(request).ok().and_then(Token::parse);
        let (attribution, traceparent) = (grpc::attribution(request), grpc::traceparent(request));
        async move {
            let subject = self.check(&token.ok_or_else(unauthenticated)?).await?.ok_or_else(unauthenticated)?;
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
        let Some(live) = self.lookups.call("", TokenLookup(token.id().to_owned())).await? else { return Ok(None) };
        match self.peppers.get().check(token.expose(), &live.digest) {
            Match::No => return Ok(None),
            Match::Yes => {}
            Match::Outdated(digest) => self.db.move_token_to_pepper(token.id(), &digest).await?,
        }
        if live.token.held {
            let why = "this token is held since a restore, until an owner runs `outrigger restore confirm`";
            return Err(Reason::Unauthenticated.status(why));
        }
        Ok(live.token.role.parse().ok().map(|role| Subject { live, role, traceparent: String::new() }))
    }

    /// For a stream that has lasted a while.
    pub async fn still_holds(&self, subject: &Subject) -> Result<(), Status> {
        self.lookups.call("", TokenLookup(subject.live.token.id.clone())).await?.map(drop).ok_or_else(unauthenticated)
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

    pub fn role(&self) -> Role {
        self.role
    }

    /// The only cluster that it may see and change, or nothing if it may all.
    pub fn cluster(&self) -> &str {
        &self.live.token.cluster
    }

    /// How the audit log names it.
    pub fn actor(&self) -> String {
        match self.live.token.name.as_str() {
            "" => format!("token/{}", self.live.token.id),
            name => format!("token/{} ({name})", self.live.token.id),
        }
    }
}
