//! What a token's roles let it reach. That is asked again when its project's roles or bindings have changed, and only then.

use std::sync::Arc;

use outrigger_model::rights::Reach;
use outrigger_proto::{
    Reason,
    internal::v1::{GetReachRequest, TokenReach},
};
use outrigger_runtime::grpc::unauthenticated;
use parking_lot::Mutex;
use tonic::{Code, Status};

use crate::{Access, CHECK_TIMEOUT, Grant};

#[derive(Debug)]
pub struct Kept {
    /// With the version of the policy that it comes from, unless it never changes.
    latest: Mutex<(Arc<Reach>, Option<i64>)>,
    /// So that a token's many streams ask once.
    asking: tokio::sync::Mutex<()>,
}

fn read(wire: TokenReach) -> Result<(Arc<Reach>, Option<i64>), Status> {
    let unreadable = |_| Reason::ControlUnavailable.status("this release cannot read the token's rules");
    Ok((Arc::new(serde_json::from_str(&wire.json).map_err(unreadable)?), wire.policy))
}

impl Kept {
    pub fn new(wire: TokenReach) -> Result<Self, Status> {
        Ok(Self { latest: Mutex::new(read(wire)?), asking: Default::default() })
    }
}

impl Grant {
    /// Whether a role or a binding can change what it reaches.
    pub fn follows_policy(&self) -> bool {
        self.reach.latest.lock().1.is_some()
    }
}

impl Access {
    fn current_reach(&self, grant: &Grant) -> Option<Arc<Reach>> {
        let (reach, version) = grant.reach.latest.lock().clone();
        version
            .is_none_or(|own| self.0.policies.borrow().get(&grant.project).is_none_or(|now| own >= *now))
            .then_some(reach)
    }

    /// Rules that are known to be out of date are never used, so this fails if control cannot give the new ones.
    pub async fn reach(&self, grant: &Grant) -> Result<Arc<Reach>, Status> {
        match self.current_reach(grant) {
            Some(reach) => Ok(reach),
            None => Box::pin(self.ask_reach(grant)).await,
        }
    }

    async fn ask_reach(&self, grant: &Grant) -> Result<Arc<Reach>, Status> {
        let _turn = grant.reach.asking.lock().await;
        if let Some(reach) = self.current_reach(grant) {
            return Ok(reach);
        }
        let request = GetReachRequest { account: grant.account().to_owned(), has_target: !grant.target.is_empty() };
        let answer = match tokio::time::timeout(CHECK_TIMEOUT, self.0.control.clone().get_reach(request)).await {
            Ok(Ok(answer)) => read(answer.into_inner())?,
            Ok(Err(status)) if status.code() == Code::NotFound => return Err(unauthenticated()),
            _ => {
                return Err(
                    Reason::ControlUnavailable.status("the token's roles have changed, and control cannot say how")
                );
            }
        };
        *grant.reach.latest.lock() = answer.clone();
        Ok(answer.0)
    }

    /// Waits until what a grant reaches is no longer as it `holds`, or cannot be known.
    pub async fn reach_changes(&self, grant: &Grant, holds: impl Fn(&Reach) -> bool) -> Result<Arc<Reach>, Status> {
        let mut policies = self.0.policies.subscribe();
        loop {
            let reach = self.reach(grant).await?;
            if !holds(&reach) {
                return Ok(reach);
            }
            let _ = policies.changed().await;
        }
    }
}
