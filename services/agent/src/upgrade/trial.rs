//! The old program tries the new one as its child, and decides. Jobs and daemons go on under their supervisors meanwhile.

use std::{fs::File, path::Path, process::Stdio, time::Duration};

use anyhow::Context;
use nix::{
    sys::{
        prctl::set_pdeathsig,
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::{
    CONNECTED, Role,
    state::{Last, State, Trial},
};
use crate::departure::Signals;

/// How long the new program must last once it has reconnected.
const SETTLING: Duration = Duration::from_secs(3);

#[allow(unsafe_code)]
fn start(trial: &Trial, dir: &Path, words: &[&str]) -> std::io::Result<Child> {
    let mut command = Command::from(super::command(&trial.program.path(dir), words.len(), Role::OnTrial));
    // It holds the directory, and so must not outlive a keeper that is killed.
    // SAFETY: between fork and exec it makes one system call, allocates nothing and takes no lock.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    command.stdout(Stdio::piped()).kill_on_drop(true).spawn()
}

async fn end(child: &mut Child, signal: Signal) {
    child.id().inspect(|pid| _ = kill(Pid::from_raw(*pid as i32), signal));
    let _ = child.wait().await;
}

async fn verdict(child: &mut Child, trial: &Trial) -> Result<(), String> {
    let mut lines = BufReader::new(child.stdout.take().ok_or("it has no output")?).lines();
    let connected = async {
        while lines.next_line().await.ok()?? != CONNECTED {}
        Some(())
    };
    let patience = outrigger_model::Duration::from_millis(trial.timeout_ms);
    let proven = async {
        let connected = async {
            match connected.await {
                Some(()) => {}
                None => std::future::pending().await,
            }
        };
        let connected = tokio::time::timeout(patience.get(), connected).await;
        connected.map_err(|_| format!("the new program did not reconnect within {patience}"))?;
        tokio::time::sleep(SETTLING).await;
        Ok(())
    };
    tokio::select! {
        proven = proven => proven,
        status = child.wait() => Err(format!("the new program ended ({})", status.map_or_else(|error| error.to_string(), |it| it.to_string()))),
    }
}

/// Becomes the new program or the old one, unless it is told to stop.
pub async fn keep(dir: &Path, words: &[&str], mut signals: Signals) -> anyhow::Result<()> {
    let mut state = State::read(dir);
    let trial = state.trial.take().context("no upgrade is on trial")?;
    // While this is locked, supervisors wait for an agent however long it takes.
    let _minding = File::open(crate::supervisors(dir)).inspect(|dir| _ = dir.lock());
    tracing::info!(version = trial.program.version, "trying the new program");
    let verdict = match start(&trial, dir, words) {
        Err(error) => Err(format!("the new program cannot be started: {error}")),
        Ok(mut child) => {
            let verdict = tokio::select! {
                verdict = verdict(&mut child, &trial) => verdict,
                signal = signals.next() => {
                    // The next start tries it again.
                    let _ = state.write(dir);
                    end(&mut child, signal).await;
                    return Ok(());
                }
            };
            end(&mut child, if verdict.is_ok() { crate::departure::HAND_BACK } else { Signal::SIGKILL }).await;
            verdict
        }
    };

    let before = state.current.clone();
    let confirmed = State {
        current: Some(trial.program.clone()),
        last: Some(Last { id: trial.id.clone(), failure: None }),
        ..state.clone()
    };
    let failure =
        match verdict.and_then(|()| confirmed.write(dir).map_err(|error| format!("it cannot be recorded: {error}"))) {
            Ok(()) => {
                tracing::info!(version = trial.program.version, "the new program has reconnected, and stays");
                confirmed.tidy(dir, before.as_ref());
                format!(
                    "the new program cannot be started: {}",
                    super::become_program(&trial.program.path(dir), words.len(), Role::Chosen)
                )
            }
            Err(why) => why,
        };
    tracing::error!("{failure}; going back to the old one");
    // This makes room for the record.
    state.tidy(dir, None);
    State { last: Some(Last { id: trial.id, failure: Some(failure) }), ..state }
        .write(dir)
        .unwrap_or_else(|error| tracing::error!(%error));
    Err(super::become_self(Role::Chosen).into())
}
