//! Who a token is, and what it may do.

use std::sync::Arc;

use outrigger_db::{
    Batcher, Db,
    access::{LiveToken, TokenLookup},
};
use outrigger_identity::token::{Match, Peppers, Token};
use outrigger_model::{Action, DEFAULT_PROJECT, Role, names::quoted};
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
pub struct Principal {
    live: LiveToken,
    role: Role,
    /// Of the call that it came with.
    pub traceparent: String,
}

impl Authenticator {
    pub fn new(db: &Db, peppers: Reloading<Peppers>) -> Self {
        Self { db: db.clone(), lookups: Batcher::new(db), peppers }
    }

    pub fn of<T>(&self, request: &Request<T>) -> impl Future<Output = Result<Principal, Status>> + use<'_, T> {
        let token = grpc::bearer(request).ok().and_then(Token::parse);
        let (attribution, traceparent) = (grpc::attribution(request), grpc::traceparent(request));
        async move {
            let principal = self.check(&token.ok_or_else(unauthenticated)?).await?.ok_or_else(unauthenticated)?;
            attribution.set(&principal.live.token.project, principal.actor());
            Ok(Principal { traceparent, ..principal })
        }
    }

    /// For a call whose message has not been read yet.
    pub fn vouch(self: Arc<Self>) -> grpc::Vouch {
        Box::new(move |headers| {
            let request = Request::from_parts(MetadataMap::from_headers(headers.clone()), Default::default(), ());
            let auth = self.clone();
            Box::pin(async move { auth.of(&request).await.map(drop) })
        })
    }

    /// Asks the database each time, so that a revocation holds from its commit.
    pub async fn check(&self, token: &Token) -> Result<Option<Principal>, Status> {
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
        Ok(live.token.role.parse().ok().map(|role| Principal { live, role, traceparent: String::new() }))
    }

    /// For a stream that has lasted a while.
    pub async fn still_holds(&self, principal: &Principal) -> Result<(), Status> {
        self.lookups.call("", TokenLookup(principal.live.token.id.clone())).await?.map(drop).ok_or_else(unauthenticated)
    }
}

impl Principal {
    pub fn token(&self) -> &LiveToken {
        &self.live
    }

    /// The token whose use it counts as: the one that it was traded for, if any.
    pub fn account(&self) -> &str {
        self.live.parent.as_ref().unwrap_or(&self.live.token.id)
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

    /// Gives the project that a request means, if the token may do this there.
    pub fn may(&self, action: Action, project: &str) -> Result<&str, Status> {
        let own = &self.live.token.project;
        if !project.is_empty() && project != own {
            return Err(
                Reason::Forbidden.status(format!("this token belongs to project {own}, not {}", quoted(project)))
            );
        }
        if !self.role.allows(action) {
            let verb = match action {
                Action::Read => "read",
                Action::Write | Action::WriteInCluster => "change this",
                Action::Call => "use providers",
                Action::Approve => "decide on a plan; it takes an approver or an owner",
                Action::Administer => "do this; it takes an owner",
            };
            return Err(Reason::Forbidden.status(format!("a token with the role {} may not {verb}", self.role)));
        }
        Ok(own)
    }

    /// Refuses a change to what is not confined to the token's cluster.
    pub fn may_change(&self, scope: &str) -> Result<(), Status> {
        if self.cluster().is_empty() || self.cluster() == scope { Ok(()) } else { Err(self.out_of_cluster()) }
    }

    /// Secrets belong to the whole project, and whoever can name one in a run can read it.
    pub fn may_name_secrets(&self) -> Result<(), Status> {
        self.may_change("").map_err(|_| {
            Reason::Forbidden
                .status("a token with a cluster may not name secrets; it may start a stored job that does, unchanged")
        })
    }

    /// Gives the project, if the token may see what its callers use.
    pub fn may_read_usage(&self, project: &str) -> Result<&str, Status> {
        let own = self.may(Action::Read, project)?;
        let refusal = |_| Reason::Forbidden.status("usage is of the whole project, and this token has a cluster");
        self.may_change("").map(|()| own).map_err(refusal)
    }

    pub fn out_of_cluster(&self) -> Status {
        Reason::Forbidden.status(format!(
            "this token may change only what is in cluster {0}, or has placement.cluster {0}",
            self.cluster()
        ))
    }

    /// For what concerns the whole project, whatever the cluster.
    pub fn may_administer(&self, project: &str) -> Result<&str, Status> {
        let own = self.may(Action::Administer, project)?;
        self.may_change("").map(|()| own)
    }

    /// The default project's owners make projects, and manage the tokens of all.
    pub fn may_manage_projects(&self) -> Result<(), Status> {
        let refusal = |_| Reason::Forbidden.status("only an owner of the default project may do this");
        self.may_administer(DEFAULT_PROJECT).map(drop).map_err(refusal)
    }

    /// Gives the project whose tokens a request means, if this token may manage them.
    pub fn may_manage_tokens<'a>(&'a self, project: &'a str) -> Result<&'a str, Status> {
        if !project.is_empty() && self.may_manage_projects().is_ok() {
            Ok(project)
        } else {
            self.may_administer(project)
        }
    }
}
