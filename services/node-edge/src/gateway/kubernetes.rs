//! Requests for Kubernetes's API. The edge passes on control's word of who calls, and the operator judges that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use hyper::body::Incoming;
use outrigger_access::Grant;
use outrigger_model::{
    kubernetes::{self, FLEET},
    names::quoted,
};
use outrigger_tunnel::{Seen, protocol_of};

use super::{
    Answer, Call, Gateway, carry::Return, deliver::attempt, heads, refusal::Refusal, route::ToKubernetes, tally::Tally,
    upload::Upload,
};
use crate::{queue::Slot, slots::SeatId};

/// At once, at each replica.
pub const REQUESTS_PER_TOKEN: u32 = 256;
/// A node that has just left one replica is at another within this time.
const MOVE_PATIENCE: Duration = Duration::from_secs(2);

impl Gateway {
    pub(super) async fn kubernetes(self: &Arc<Self>, mut call: Call, route: ToKubernetes, body: Incoming) -> Answer {
        let (wanted, target) = match route {
            ToKubernetes::Cluster { name, target } => (Some(kubernetes::target(&name)), target),
            ToKubernetes::Fleet { target } => (Some(FLEET.to_owned()), target),
            ToKubernetes::AsToken { target } => (None, target),
            ToKubernetes::Unknown => {
                let why = "a cluster is at /k8s/clusters/NAME/, and all of them together at /k8s/fleet/";
                return Err(Refusal::new(StatusCode::NOT_FOUND, why));
            }
        };
        let (grant, secret) = self.admit_for(&mut call, wanted.as_deref()).await?;
        match kubernetes::cluster_of(&grant.target) {
            Some(name) => self.cluster(call, grant.clone(), name, target, body).await,
            None => self.fleet(call, secret, target).await,
        }
    }

    /// Gives the caller's grant and its token, if that is held to `wanted`, or else to any cluster or to the fleet.
    async fn admit_for(&self, call: &mut Call, wanted: Option<&str>) -> Result<(Arc<Grant>, String), Refusal> {
        let advice = "authentication failed; use the kubeconfig that `outrigger kubeconfig` prints";
        let secret = super::access::take_token(&mut call.parts.headers, false).unwrap_or_default();
        let grant = self.grant_of(call.caller, &secret, advice).await?;
        let is_for_kubernetes = grant.target == FLEET || kubernetes::cluster_of(&grant.target).is_some();
        if !wanted.map_or(is_for_kubernetes, |wanted| wanted == grant.target) {
            let why = format!(
                "this token is not for {}; use the kubeconfig that `outrigger kubeconfig` prints",
                wanted.map_or("Kubernetes".into(), quoted)
            );
            return Err(self.forbidden(call, &grant, None, &why));
        }
        // To go on without it would do as the caller what was meant to be tried as another.
        if call.parts.headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
            let why = "a request through Outrigger acts as its caller, so --as and --as-group cannot be used";
            return Err(self.forbidden(call, &grant, None, why));
        }
        call.count_in(&self.kubernetes_requests, &grant)?;
        Ok((grant, secret))
    }

    async fn cluster(
        self: &Arc<Self>,
        mut call: Call,
        grant: Arc<Grant>,
        name: &str,
        target: String,
        body: Incoming,
    ) -> Answer {
        let mut head = heads::request(&mut call, target, "", &body)?;
        if !head.upgrade.is_empty() && protocol_of(&head.upgrade).is_none() {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "a cluster's API is reached only over HTTP"));
        }
        head.kubernetes_caller.clone_from(&grant.kubernetes_caller);
        let mut revocation = self.revocation(Some(&grant), Vec::new());
        let deliver = async {
            let (began, mut upload) = (Instant::now(), Upload::streamed(body));
            loop {
                let (node, place) =
                    self.edge.directory.cluster_node(&grant.project, name).map_err(Refusal::unavailable)?;
                let slot = Slot::free(&place, SeatId { machine: node, provider: "".into() });
                upload = match attempt(&slot, head.clone(), upload).await {
                    Ok(answered) => return Ok(answered),
                    Err((broken, Some(upload))) if broken.seen == Seen::NotYet && began.elapsed() < MOVE_PATIENCE => {
                        upload
                    }
                    Err((broken, _)) => {
                        let doubt = if broken.seen == Seen::Perhaps { "; it may have got the request" } else { "" };
                        return Err(Refusal::unavailable(format!("cluster {name} did not answer: {broken}{doubt}")));
                    }
                };
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let answered = revocation.unless(deliver).await?;
        let tally = Tally::new(self, &grant.project, Some(&grant));
        let way = Return { provider: None, prefix: "", is_shared: true, upgrade: &head.upgrade, revocation, tally };
        self.carry_back(call, answered, way)
    }
}
