//! What a token may call. Control's `check_target` judges a lesser token in the same way before it makes one.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use outrigger_access::Grant;
use outrigger_model::{
    Kind,
    rights::{Reach, Verb},
    ssh,
};

use super::{Gateway, refusal::Refusal};
use crate::Edge;

/// How often a request that lasts is judged again, if a role or a label could take its right away.
const RECHECK: Duration = Duration::from_millis(500);

/// A provider, or a machine's port.
#[derive(Clone)]
pub struct Callee {
    pub kind: Kind,
    pub name: String,
    /// How a token names it.
    pub as_named: String,
    /// The built-in caller reaches it only by naming it.
    pub is_closed: bool,
}

impl Callee {
    pub fn provider(name: &str, is_closed: bool) -> Self {
        Self { kind: Kind::Provider, name: name.to_owned(), as_named: name.to_owned(), is_closed }
    }

    pub fn port(machine: &str, port: u16) -> Self {
        Self {
            kind: Kind::Machine,
            name: machine.to_owned(),
            as_named: format!("machine/{machine}:{port}"),
            is_closed: true,
        }
    }

    pub fn ssh(machine: &str) -> Self {
        Self { kind: Kind::Machine, name: machine.to_owned(), as_named: ssh::target(machine), is_closed: true }
    }

    fn is_ssh(&self) -> bool {
        self.kind == Kind::Machine && self.as_named == ssh::target(&self.name)
    }

    pub fn is_open_to(&self, edge: &Edge, grant: &Grant, reach: &Reach) -> bool {
        // Control has judged that token, and goes on judging each session.
        if self.is_ssh() {
            return grant.target == self.as_named;
        }
        let target =
            if self.kind == Kind::Provider { grant.target.strip_prefix("provider/") } else { Some(&*grant.target) };
        let named = &grant.limits.providers;
        let as_caller = reach.is_built_in && (named.contains(&self.as_named) || (named.is_empty() && !self.is_closed));
        let by_rule = || {
            let labels = edge.directory.labels(&grant.project, self.kind, &self.name);
            reach.subsets(Verb::Call, self.kind).any(|subset| subset.has(&self.name, &labels))
        };
        (grant.target.is_empty() || target == Some(&self.as_named))
            && (as_caller || (!reach.rules.is_empty() && by_rule()))
    }

    /// Why it is not.
    pub fn refusal(&self, grant: &Grant, reach: &Reach) -> String {
        let (name, plural) = (&self.name, self.kind.plural());
        match self.kind {
            _ if self.is_ssh() => "a machine's SSH server needs a token for it, which `outrigger ssh` gets".into(),
            _ if !reach.is_built_in => {
                format!("{} may not call {plural}/{name}; that takes the verb call on it", grant.actor)
            }
            Kind::Machine => "a machine's port needs a token that names it, which `outrigger forward` gets".into(),
            _ if self.is_closed && grant.target.is_empty() && grant.limits.providers.is_empty() => {
                format!("a tcp:// or udp:// provider needs a token that names it, made with --provider {name}")
            }
            _ => format!("this token is not for provider {name}"),
        }
    }
}

/// Waits until a grant is revoked, or no longer reaches all of these.
pub async fn withdrawn(edge: Arc<Edge>, grant: Arc<Grant>, callees: Vec<Callee>) {
    if callees.is_empty() || !grant.follows_policy() {
        return edge.access.withdrawn(&grant).await;
    }
    let narrowed = async {
        while edge
            .access
            .reach(&grant)
            .await
            .is_ok_and(|reach| callees.iter().all(|it| it.is_open_to(&edge, &grant, &reach)))
        {
            tokio::time::sleep(RECHECK).await;
        }
    };
    tokio::select! {
        () = edge.access.withdrawn(&grant) => {}
        () = Box::pin(narrowed) => {}
    }
}

impl Gateway {
    pub(super) async fn reach(&self, grant: &Grant) -> Result<Arc<Reach>, Refusal> {
        self.edge.access.reach(grant).await.map_err(|status| match status.code() {
            tonic::Code::Unauthenticated => Refusal::new(StatusCode::UNAUTHORIZED, status.message()),
            _ => Refusal::unavailable(status.message()),
        })
    }

    pub(super) async fn check_reaches(
        &self,
        call: &mut super::Call,
        grant: &Grant,
        callee: &Callee,
    ) -> Result<(), Refusal> {
        let reach = self.reach(grant).await?;
        match callee.is_open_to(&self.edge, grant, &reach) {
            true => Ok(()),
            false => Err(self.forbidden(call, grant, Some(callee), &callee.refusal(grant, &reach))),
        }
    }
}
