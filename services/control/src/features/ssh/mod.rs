//! Who may log in to a machine, and as whom.

mod certificate;
mod sessions;

use std::time::{Duration, Instant, SystemTime};

use outrigger_db::{Db, Stored};
use outrigger_model::{
    Capability, Invalid, Kind, Role,
    kinds::{MachinePhase, MachineStatus, SideState},
    names::quoted,
    ssh,
};
use outrigger_proto::{
    Reason,
    v1::{GrantSshRequest, GrantSshResponse, SshReport},
};
pub use sessions::{begin_session, record_sessions, start};
use ssh_key::PublicKey;
use tonic::Status;

use self::certificate::{Claims, LIFE};
use crate::{
    authz::{self, Subject, Target, Verb, authorise},
    features::{access, context::Context},
    store::find_one,
};

/// An agent that has just started may not have made its report yet.
const FIRST_REPORT: Duration = Duration::from_secs(6);

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn may_be(subject: &Subject, machine: &Stored, user: &str) -> Result<(), Status> {
    let machines = Target::Kind(Kind::Machine).within(&machine.location);
    authorise(subject, Verb::Ssh, machines.these(Some(&machine.name), &machine.labels.0, Some(user))).map(drop)
}

/// What the machine has told of its SSH server, and the time. Or why nobody can log in now.
async fn server_of(db: &Db, machine: &Stored) -> Result<(SshReport, SystemTime), Status> {
    let (name, status, began) = (&machine.name, machine.parse_status::<MachineStatus>()?, Instant::now());
    let refuse = |why: &str| Err(Reason::Refused.status(format!("machine {name} {why}")));
    match status.phase {
        MachinePhase::Revoked => return refuse("is revoked"),
        MachinePhase::Offline => return refuse("is offline"),
        _ => {}
    }
    let has_old_worker = status.worker.since.is_some() && status.worker.lacks(&[Capability::StandingOrders]).is_some();
    loop {
        let Some(standing) = db.standing(machine.uid).await? else { return refuse("is revoked or held") };
        let is_new = status.node.since.or(status.worker.since).is_some_and(|since| {
            jiff::Timestamp::now().duration_since(since).unsigned_abs() < FIRST_REPORT && began.elapsed() < FIRST_REPORT
        });
        match standing.report.map(|report| report.ssh) {
            Some(Some(ssh)) if !ssh.refusal.is_empty() => return refuse(&format!("takes no ssh: {}", ssh.refusal)),
            Some(Some(_)) if status.node.state != SideState::Online => {
                return refuse("is offline: its node is not connected");
            }
            Some(Some(ssh)) => return Ok((ssh, standing.now)),
            None if is_new && !has_old_worker => tokio::time::sleep(Duration::from_millis(50)).await,
            _ if status.worker.since.is_some() && !status.worker.commands => {
                return refuse("is a worker with no agent");
            }
            _ => return Err(Reason::Refused.status(Capability::Ssh.missing_on(name))),
        }
    }
}

fn choose_user(subject: &Subject, machine: &Stored, users: &[String], wanted: &str) -> Result<String, Status> {
    if wanted.is_empty() {
        let allowed = users.iter().find(|user| may_be(subject, machine, user).is_ok());
        let user = allowed.or(users.first()).cloned().unwrap_or_default();
        return may_be(subject, machine, &user).map(|()| user);
    } else if !users.iter().any(|user| user == wanted) {
        return Err(Reason::Refused.status(format!(
            "nobody can be {} on machine {}; its agent's --run-as names {}",
            quoted(wanted),
            machine.name,
            users.join(", ")
        )));
    }
    may_be(subject, machine, wanted).map(|()| wanted.to_owned())
}

/// An Ed25519 key, with no comment.
fn plain_key(text: &str) -> Option<PublicKey> {
    Some((*PublicKey::from_openssh(text.trim()).ok()?.key_data().ed25519()?).into())
}

pub async fn grant(
    context: &Context,
    subject: &Subject,
    request: &GrantSshRequest,
) -> Result<GrantSshResponse, Status> {
    let GrantSshRequest { project, machine, user, public_key, connects } = request;
    let machine = find_one(&context.db, &authz::filter(subject, Verb::Ssh, Kind::Machine, project)?, machine).await?;
    let (server, now) = server_of(&context.db, &machine).await?;
    let user = choose_user(subject, &machine, &server.users, user)?;
    // A client writes it to a file that could trust more than one key.
    let host_key = plain_key(&server.host_key).and_then(|key| key.to_openssh().ok());
    let host_key = host_key.ok_or_else(|| Reason::Refused.status("the machine's host key cannot be read"))?;

    let mut granted = GrantSshResponse { user: user.clone(), host_key, ..GrantSshResponse::default() };
    if !public_key.is_empty() {
        let key = plain_key(public_key)
            .ok_or_else(|| Invalid::new("publicKey", "give an ssh-ed25519 key, as in a .pub file"))?;
        let claims = Claims { token: subject.account().into(), machine: machine.uid, user, issued_at: seconds(now) };
        granted.certificate = claims
            .sign(&context.keys.signer.get(), &key, server.minutes_ahead)
            .map_err(|error| Reason::Internal.status(format!("the certificate cannot be made: {error}")))?;
    }
    if *connects {
        let ttl = subject.token().ttl.map_or(LIFE, |ttl| ttl.min(LIFE));
        granted.gateway_token =
            access::lesser_token(context, subject, Role::Caller, &ssh::target(&machine.name), ttl).await?.secret;
    }
    Ok(granted)
}
