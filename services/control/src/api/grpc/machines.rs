//! Joining, renewing and revoking machines, and the calls for their nodes.

use outrigger_db::{
    machines::{Joined, Joiner, Member},
    resources::Filter,
};
use outrigger_identity::{
    Peer, PeerRole,
    authority::ProvenKey,
    sealing,
    token::{Match, Token},
};
use outrigger_model::{Action, Kind, Labels, names};
use outrigger_proto::{
    Reason,
    time::millis,
    v1::{machine_service_server::MachineService, *},
};
use outrigger_runtime::grpc::{Replies, attribution, unauthenticated};
use tonic::{Request, Response, Status};

use crate::Control;

fn invalid(error: impl ToString) -> Status {
    Reason::Invalid.status(error.to_string())
}

/// The token's labels, and those of the machine's own that the token allows. Labels decide which jobs and secrets it gets.
fn labels_for(token: JoinToken, own: Labels) -> Result<Labels, Status> {
    let is_allowed = |key, value| token.allowed_labels.contains(key) || token.labels.get(key) == Some(value);
    if let Some((key, value)) = own.iter().find(|(key, value)| !is_allowed(*key, *value)) {
        return Err(Reason::Forbidden.status(format!(
            "the join token does not allow the label {key}={value}; leave it out, or make a token with --label {key}={value} or --allow-label {key}"
        )));
    }
    let labels = token.labels.into_iter().chain(own).collect();
    names::check_labels("labels", &labels).map_err(invalid)?;
    Ok(labels)
}

impl Control {
    /// The machine that holds the key of this request.
    async fn proven_member(&self, uid: &str, certificate_request: &[u8]) -> Result<(Member, ProvenKey), Status> {
        let key = ProvenKey::from_request(certificate_request).map_err(|_| unauthenticated())?;
        let member = self.db.member(uid.parse().map_err(|_| unauthenticated())?).await?;
        Ok((member.filter(|member| member.public_key == key.bytes()).ok_or_else(unauthenticated)?, key))
    }

    fn membership(&self, member: Member, key: &ProvenKey) -> Result<Membership, Status> {
        if member.is_revoked {
            return Err(Reason::Revoked
                .status("this machine was revoked; to join again, use an empty --dir and a new join token"));
        }
        if member.is_held {
            let why = "this machine is held since a restore, until an owner runs `outrigger restore confirm`";
            return Err(Reason::Refused.status(why));
        }
        let peer = Peer { role: PeerRole::Machine, uid: member.uid };
        let certificate = self.keys.machines_ca.get().certify(key, peer, self.certificate_ttl);
        Ok(Membership {
            machine_uid: member.uid.to_string(),
            name: member.name,
            project: member.project,
            cluster: member.cluster,
            certificate: certificate.map_err(|error| Reason::Internal.status(error.to_string()))?,
            ca_bundle: self.credentials.services_ca(),
            signing_keys: self.keys.signer.get().public_keys(),
            endpoints: Some(self.endpoints.clone()),
            renew_after_ms: millis(self.certificate_ttl / 3),
        })
    }
}

#[tonic::async_trait]
impl MachineService for Control {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>, Status> {
        let attribution = attribution(&request);
        let JoinRequest { secret, name, labels, certificate_request, sealing_key, version } = request.into_inner();
        let token = Token::parse(&secret).ok_or_else(unauthenticated)?;
        let (stored, project, digest) = self.db.find_join_token(token.id()).await?.ok_or_else(unauthenticated)?;
        if self.keys.peppers.get().check(token.expose(), &digest) == Match::No {
            return Err(unauthenticated());
        }

        attribution.set(&project, format!("join-token/{}", token.id()));

        names::check_name(&name).map_err(invalid)?;
        names::check_labels("labels", &labels).map_err(invalid)?;
        let labels = labels_for(stored, labels)?;
        let key = ProvenKey::from_request(&certificate_request).map_err(invalid)?;
        sealing::seal(&sealing_key, &[], "").map_err(invalid)?;
        let version: String = version.chars().take(64).collect();
        let joiner = Joiner {
            name: &name,
            labels: &labels,
            version: &version,
            public_key: key.bytes(),
            sealing_key: &sealing_key,
        };
        let uid = match self.db.join(token.id(), &project, joiner).await? {
            Joined::Machine(uid) => uid,
            Joined::TokenSpent => return Err(unauthenticated()),
            Joined::NameTaken => {
                let message = format!(
                    "a machine is named {name} already; give another --name, or run `outrigger delete machine {name}` first"
                );
                return Err(Reason::AlreadyExists.status(message));
            }
        };
        let member = self.db.member(uid).await?.ok_or_else(unauthenticated)?;
        Ok(Response::new(JoinResponse { membership: Some(self.membership(member, &key)?) }))
    }

    /// A request can be replayed, but that only gives a certificate for a key that the replayer lacks.
    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<RenewResponse>, Status> {
        let RenewRequest { machine_uid, certificate_request } = request.into_inner();
        let (member, key) = self.proven_member(&machine_uid, &certificate_request).await?;
        let uid = member.uid;
        let membership = self.membership(member, &key)?;
        self.db.renewed(uid).await?;
        Ok(Response::new(RenewResponse { membership: Some(membership) }))
    }

    async fn confirm_stopped(
        &self,
        request: Request<ConfirmStoppedRequest>,
    ) -> Result<Response<ConfirmStoppedResponse>, Status> {
        let ConfirmStoppedRequest { machine_uid, certificate_request, tokens } = request.into_inner();
        let (member, _) = self.proven_member(&machine_uid, &certificate_request).await?;
        if !member.is_revoked {
            return Err(Reason::Refused.status("this machine is not revoked; report its attempts in its session"));
        }
        self.db.confirm_stopped(member.uid, &tokens).await?;
        Ok(Response::new(ConfirmStoppedResponse {}))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Result<Response<RevokeResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let RevokeRequest { project, machine } = request.get_ref();
        let project = principal.may(Action::Administer, project)?;
        let filter = Filter { confined_to: principal.cluster().to_owned(), ..Filter::all(project, Kind::Machine) };
        let found = self.find_one(&filter, machine).await?;
        self.db.revoke_machine(project, found.uid, &principal.actor()).await?;
        tracing::info!(project, machine, "a machine was revoked");
        Ok(Response::new(RevokeResponse {}))
    }

    async fn ping_node(&self, request: Request<PingNodeRequest>) -> Result<Response<PingNodeResponse>, Status> {
        let principal = self.auth.of(&request).await?;
        let PingNodeRequest { project, machine } = request.get_ref();
        let project = principal.may(Action::Read, project)?;
        let filter = Filter { confined_to: principal.cluster().to_owned(), ..Filter::all(project, Kind::Machine) };
        Ok(Response::new(self.nodes.ping(&self.find_one(&filter, machine).await?).await?))
    }

    type RefreshStream = Replies<RefreshResponse>;

    async fn refresh(&self, request: Request<RefreshRequest>) -> Result<Response<Self::RefreshStream>, Status> {
        let principal = self.auth.of(&request).await?;
        let RefreshRequest { project, machine, cluster } = request.into_inner();
        let project = principal.may(Action::Write, &project)?;
        let filter =
            Filter { confined_to: principal.cluster().to_owned(), cluster, ..Filter::all(project, Kind::Machine) };
        Ok(Response::new(self.nodes.refresh(&filter, &machine).await?))
    }
}
