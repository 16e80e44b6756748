//! Sessions, as their machines tell of them. Rights are judged when one begins, and again each time that it is told of.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    time::Duration,
};

use outrigger_db::{
    Stored,
    apply::Note,
    ssh::{NewSession, Session, SessionEnd},
};
use outrigger_model::{
    kinds::{RunSpec, to_json},
    ssh,
};
use outrigger_proto::{
    Reason, retry_later,
    v1::{BeginSessionRequest, BeginSessionResponse, SessionNews, begin_session_request::Kind, end::Stdout},
};
use outrigger_runtime::Pace;
use serde_json::json;
use tonic::Status;
use uuid::Uuid;

use super::{certificate::Claims, may_be, seconds};
use crate::{
    authz::{Authenticator, Subject},
    features::{
        context::Context,
        placement::run_name,
        standing::{check_output, phase_of, standing_of, tidy},
    },
};

const MAX_PER_CALL: usize = 1024;
/// Twice an agent's own limit, since one that has ended there runs here until all its recording has come.
const MAX_SESSIONS: i32 = 512;
/// As much as a process can be given.
const MAX_DETAIL_CHARS: usize = 128 * 1024;
/// A session whose machine has not told of it for this long is lost.
const PATIENCE: Duration = Duration::from_secs(90);

pub fn start(context: &Context) {
    context.every("ssh sessions", Duration::from_secs(1), &[], async |context: Context| {
        // Machines could not tell of any while this replica had no database.
        let patience = if context.uptime.active_for() < PATIENCE { Duration::MAX } else { PATIENCE };
        context.db.abandon_silent_sessions(patience).await.map(Pace::again_if)
    });
}

/// The holder of a token, if that may still be this user; or else why not.
async fn judge(
    auth: &Authenticator,
    token: &str,
    machine: &Stored,
    user: &str,
) -> Result<Result<Subject, String>, Status> {
    Ok(match auth.find(token).await? {
        Some(subject) => may_be(&subject, machine, user).map(|()| subject).map_err(|status| status.message().into()),
        None => Err("its token or its sign-in was revoked, or has expired".into()),
    })
}

pub async fn begin_session(
    context: &Context,
    auth: &Authenticator,
    machine: Uuid,
    request: BeginSessionRequest,
) -> Result<BeginSessionResponse, Status> {
    let kind = match request.kind() {
        Kind::Terminal => "terminal",
        Kind::Command => "command",
        Kind::Shell => "shell",
        Kind::Sftp => "sftp",
        Kind::Copy => "copy",
        Kind::Forward => "forward",
        Kind::Unspecified => return Err(Reason::Invalid.status("this server does not know that kind of session")),
    };
    let standing = standing_of(&context.db, machine).await?;
    let shown_at = seconds(standing.now).saturating_sub(request.connected_ms / 1000);
    let Claims { token, user, .. } = Claims::read(&context.keys.signer.get(), &request.certificate, machine, shown_at)
        .map_err(|why| Reason::Forbidden.status(why))?;
    let subject = judge(auth, &token, &standing.machine, &user).await?.map_err(|why| Reason::Forbidden.status(why))?;

    // Every viewer can read a spec, and programs such as Ansible put secrets into their commands.
    let mut spec = RunSpec::handler(ssh::HANDLER, json!({"kind": kind, "recorded": request.kind() == Kind::Terminal}));
    (spec.user, spec.placement.machine) = (Some(user.clone()), Some(standing.machine.name.clone()));
    let detail: String = request.detail.replace('\0', "\u{fffd}").chars().take(MAX_DETAIL_CHARS).collect();
    let detail = format!("{kind} as {user}{}{detail}", if detail.is_empty() { "" } else { ": " });
    let run = run_name("ssh", "");
    let new = NewSession {
        machine,
        name: &run,
        labels: [(ssh::LABEL.into(), kind.into())].into(),
        spec: to_json(&spec),
        note: Note { detail, started_by: Some(subject.starter()), ..Note::default() },
        actor: subject.actor(),
        token: &token,
        login: &user,
        is_recorded: request.kind() == Kind::Terminal,
    };
    if !context.db.begin_session(&standing.project, new, MAX_SESSIONS).await? {
        let why = format!("the machine is at its limit of {MAX_SESSIONS} sessions whose end it has not told");
        return Err(retry_later(why, Duration::from_secs(5)));
    }
    Ok(BeginSessionResponse { run, recording_limit: context.config.limits.recording_bytes })
}

async fn record(context: &Context, project: &str, session: &Session, news: SessionNews) -> Result<(), Status> {
    let SessionNews { run, recording, end, lasted_ms } = news;
    match check_output(&recording, session.is_recorded.into(), context.config.limits.recording_bytes) {
        Err(why) => tracing::warn!(project, run, "part of a recording is refused: {why}"),
        Ok(()) if !recording.is_empty() => context.db.append_recording(project, session.run, &recording).await?,
        Ok(()) => {}
    }
    let Some(mut end) = end else { return Ok(()) };
    tidy(&mut end.reason);
    let end = SessionEnd {
        phase: phase_of(&end),
        stdout: session.is_recorded.then_some(if end.stdout() == Stdout::Cut { "Cut" } else { "Whole" }),
        reason: end.reason,
        exit_code: end.exit_code,
        lasted_ms: Some(lasted_ms.min(1 << 40) as i64).filter(|lasted| *lasted > 0),
    };
    Ok(context.db.end_session(project, session.run, &end).await?)
}

/// Gives the sessions that are to end, each with why.
pub async fn record_sessions(
    context: &Context,
    auth: &Authenticator,
    machine: Uuid,
    all: Vec<SessionNews>,
) -> Result<BTreeMap<String, String>, Status> {
    if all.len() > MAX_PER_CALL {
        return Err(Reason::Invalid.status(format!("one call may tell of {MAX_PER_CALL} sessions at most")));
    }
    let standing = standing_of(&context.db, machine).await?;
    let names: Vec<_> = all.iter().map(|news| &*news.run).filter(|name| !name.contains('\0')).collect();
    let sessions = context.db.heard_sessions(machine, &names).await?;
    let (mut stops, mut verdicts) = (BTreeMap::new(), HashMap::new());
    for news in all {
        let Some(session) = sessions.get(&news.run) else {
            stops.insert(news.run, "its run was deleted".into());
            continue;
        };
        if news.end.is_none() {
            let verdict = match verdicts.entry((&session.token, &session.login)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(judge(auth, &session.token, &standing.machine, &session.login).await?.err())
                }
            };
            stops.extend(session.stop.clone().or(verdict.clone()).map(|why| (news.run.clone(), why)));
        }
        record(context, &standing.project, session, news).await?;
    }
    Ok(stops)
}
