//! How a machine joins, and renews its certificate. It proves itself by a join token or by its key, and has no role.

use std::{sync::Arc, time::Duration};

use outrigger_db::{
    Db,
    machines::{Joined, Joiner, Member},
};
use outrigger_identity::{
    Peer, PeerRole,
    authority::ProvenKey,
    sealing,
    token::{Match, Token},
};
use outrigger_model::{Kind, Labels, names};
use outrigger_proto::{
    Reason,
    time::millis,
    v1::{ConfirmStoppedRequest, Endpoints, JoinRequest, JoinToken, Membership, RenewRequest},
};
use outrigger_runtime::{Attribution, Credentials, grpc::unauthenticated};
use tonic::Status;

use super::rename::is_reserved;
use crate::{authz::Subject, keys::Keys, store::Space};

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

pub struct Members {
    pub db: Db,
    pub space: Arc<Space>,
    pub keys: Keys,
    pub credentials: Credentials,
    pub endpoints: Endpoints,
    pub certificate_ttl: Duration,
}

impl Members {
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
        Ok(Membership {
            machine_uid: member.uid.to_string(),
            name: member.name,
            project: member.project,
            cluster: member.cluster,
            release_keys: self.keys.release_keys().unwrap_or_default(),
            ..self.certify(Peer { role: PeerRole::Machine, uid: member.uid }, key)?
        })
    }

    fn certify(&self, peer: Peer, key: &ProvenKey) -> Result<Membership, Status> {
        let certificate = self.keys.machines_ca.get().certify(key, peer, self.certificate_ttl);
        Ok(Membership {
            certificate: certificate.map_err(|error| Reason::Internal.status(error.to_string()))?,
            ca_bundle: self.credentials.services_ca(),
            signing_keys: self.keys.signer.get().public_keys(),
            endpoints: Some(self.endpoints.clone()),
            renew_after_ms: millis(self.certificate_ttl / 3),
            ..Membership::default()
        })
    }

    /// An operator's node is no machine: nothing can be placed on it, and it is given no secret.
    pub fn certify_operator(&self, operator: &Subject, certificate_request: &[u8]) -> Result<Membership, Status> {
        let key = ProvenKey::from_request(certificate_request).map_err(invalid)?;
        Ok(Membership {
            project: operator.project().to_owned(),
            cluster: operator.cluster().to_owned(),
            ..self.certify(Peer::of_operator(operator.account()), &key)?
        })
    }

    pub async fn join(&self, request: JoinRequest, attribution: &Attribution) -> Result<Membership, Status> {
        let JoinRequest { secret, name, labels, certificate_request, sealing_key, version } = request;
        let token = Token::parse(&secret).ok_or_else(unauthenticated)?;
        let (stored, project, digest) = self.db.find_join_token(token.id()).await?.ok_or_else(unauthenticated)?;
        if self.keys.peppers.get().check(token.expose(), &digest) == Match::No {
            return Err(unauthenticated());
        }

        attribution.set(&project, format!("join-token/{}", token.id()));

        names::check_name(&name).map_err(invalid)?;
        names::check_labels("labels", &labels).map_err(invalid)?;
        let picks_name = stored.uses_left > 0 && stored.replaces.is_empty();
        let labels = labels_for(stored, labels)?;
        let key = ProvenKey::from_request(&certificate_request).map_err(invalid)?;
        sealing::seal(&sealing_key, &[], "").map_err(invalid)?;
        self.space.admit_one(&project, Kind::Machine, &name).await?;
        let version: String = version.chars().take(64).collect();
        let joiner = Joiner {
            name: &name,
            labels: &labels,
            version: &version,
            public_key: key.bytes(),
            sealing_key: &sealing_key,
            is_reserved: picks_name && is_reserved(&self.db, &project, &name).await?,
        };
        let uid = match self.db.join(token.id(), &project, joiner).await? {
            Joined::Machine(uid) => uid,
            Joined::TokenSpent => return Err(unauthenticated()),
            Joined::NameReserved => {
                let message = format!(
                    "machine {name} was deleted, and secrets or providers are still placed on that name; give another --name, or join with a token from `outrigger join-token create --replace {name}`"
                );
                return Err(Reason::AlreadyExists.status(message));
            }
            Joined::NameTaken => {
                let message = format!(
                    "a machine is named {name} already; give another --name, or join with a token from `outrigger join-token create --replace {name}`"
                );
                return Err(Reason::AlreadyExists.status(message));
            }
        };
        let member = self.db.member(uid).await?.ok_or_else(unauthenticated)?;
        self.membership(member, &key)
    }

    /// A request can be replayed, but that only gives a certificate for a key that the replayer lacks.
    pub async fn renew(&self, request: RenewRequest) -> Result<Membership, Status> {
        let RenewRequest { machine_uid, certificate_request, dry_run } = request;
        let (member, key) = self.proven_member(&machine_uid, &certificate_request).await?;
        let uid = member.uid;
        let membership = self.membership(member, &key)?;
        if dry_run {
            return Ok(Membership::default());
        }
        self.db.renewed(uid).await?;
        Ok(membership)
    }

    pub async fn confirm_stopped(&self, request: ConfirmStoppedRequest) -> Result<(), Status> {
        let ConfirmStoppedRequest { machine_uid, certificate_request, tokens } = request;
        let (member, _) = self.proven_member(&machine_uid, &certificate_request).await?;
        if !member.is_revoked {
            return Err(Reason::Refused.status("this machine is not revoked; report its attempts in its session"));
        }
        self.db.confirm_stopped(member.uid, &tokens).await?;
        Ok(())
    }
}
