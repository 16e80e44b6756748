//! Short commands over `outrigger ssh`, on every machine.

use std::{fs, time::Duration};

use futures::future::try_join_all;
use jiff::Timestamp;
use outrigger_client::{Filter, Kind, kinds::RunStatus};
use outrigger_model::ssh::LABEL;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use super::{CALLERS_PATIENCE, POLL, Work, insist};
use crate::{
    history::{Digest, SshCommand},
    world::SITES,
};

const LEDGER: &str = "ssh-ledger";
/// Each command costs two processes and a handshake.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// A debug build is slow to start and to shake hands.
const PATIENCE: Duration = if cfg!(debug_assertions) { Duration::from_secs(6) } else { CALLERS_PATIENCE };

fn ssh_to(machine: &str) -> String {
    format!("ssh to {machine}")
}

async fn call(work: &Work, index: usize) -> anyhow::Result<()> {
    let (site, ledger) = (&work.world.sites[index], work.file(LEDGER)?);
    let (kind, pause) = (ssh_to(&site.name), work.pace.pause(8 * POLL).max(LEAST_PAUSE));
    sleep(pause * index as u32 / SITES as u32).await;
    for id in (index..).step_by(SITES).take_while(|_| !work.is_over.get()) {
        let mut command = SshCommand { id, machine: site.name.clone(), text: String::new(), output: None };
        command.text = format!("echo $OUTRIGGER_RUN {id} $OUTRIGGER_MACHINE >>{ledger}; {}", command.script());
        let (mut ssh, began) = (Command::from(work.world.cli()), Timestamp::now());
        ssh.args(["ssh", &site.name, &command.text]).kill_on_drop(true);
        match timeout(PATIENCE, ssh.output()).await.ok().transpose()? {
            Some(done) if done.status.success() => command.output = Some(Digest::of(&done.stdout)),
            Some(done) => work.log_failure(&kind, &String::from_utf8_lossy(&done.stderr))?,
            None => work.log_failure(&kind, "it took too long")?,
        }
        if command.output.is_some() {
            work.flowed(&kind, began);
        }
        work.history.borrow_mut().ssh.commands.push(command);
        sleep(pause).await;
    }
    Ok(())
}

pub async fn work(work: &Work) -> anyhow::Result<()> {
    let (world, client) = (&work.world, work.world.client()?);
    world.sites.iter().for_each(|site| work.expect(&ssh_to(&site.name)));
    fs::write(world.dir.join(LEDGER), "")?;
    // A short retention deletes a session's run before the end, so the watch of all runs must have begun.
    while work.history.borrow().changes.is_empty() {
        sleep(POLL).await;
    }
    try_join_all((0..SITES).map(|index| call(work, index))).await?;

    // In this order, all that is in the ledger is in the rest.
    let (ledger, mut audit) = (work.read_ledger(LEDGER)?, Vec::new());
    for site in &world.sites {
        audit.extend(work.audit_of(format!("machine/{}", site.name), "ssh").await?);
    }
    let filter = Filter::new(Kind::Run).selector(LABEL);
    let listed = insist(async || client.list(&filter).await).await?.items;
    let seen = &mut work.history.borrow_mut().ssh;
    for run in listed {
        seen.runs.insert(run.metadata.name.clone(), run.status_as::<RunStatus>()?);
    }
    (seen.ledger, seen.audit) = (ledger, audit);
    Ok(())
}
