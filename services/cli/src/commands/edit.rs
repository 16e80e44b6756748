//! `label` and `drain`, which change part of a resource.

use std::time::Duration;

use clap::Args;
use outrigger_agent::parse_label;
use outrigger_client::{Client, Kind, Outcome, Reason, Reference, Resource, kinds::MachineStatus};
use outrigger_model::names::check_label_key;

use super::{Target, name_of};
use crate::{
    Scope, Usage,
    output::{note, print},
};

/// A resource whose status changes all the time may need several.
const TRIES: usize = 20;
const POLL: Duration = Duration::from_millis(500);

/// Says whether that changed it. It starts over if someone else wrote in between.
pub async fn edit(client: &Client, reference: &Reference, change: impl Fn(&mut Resource)) -> anyhow::Result<bool> {
    let mut tries = 0..TRIES;
    loop {
        let mut resource = client.get(reference).await?;
        change(&mut resource);
        match client.replace(&[resource]).await {
            Err(error) if error.reason() == Some(Reason::Conflict) && tries.next().is_some() => {}
            applied => return Ok(applied?.iter().any(|applied| applied.outcome != Outcome::Unchanged)),
        }
    }
}

/// Sets or removes labels of a resource.
#[derive(Args)]
#[command(
    override_usage = "outrigger label [OPTIONS] <KIND> <NAME> <K=V|K->...",
    after_help = "Examples:\n  outrigger label machine berlin-1 gpu=true role=db\n  outrigger label machine/berlin-1 gpu-"
)]
pub struct Label {
    /// KIND NAME or KIND/NAME, and then K=V to set a label, or K- to remove one.
    #[arg(required = true, num_args = 2..)]
    words: Vec<String>,
}

impl Label {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (named, changes) = self.words.split_at(if self.words[0].contains('/') { 1 } else { 2 });
        let target = Target { kind: named[0].clone(), name: named.get(1).cloned() };
        let (kind, name) = target.one()?;
        let parse = |word: &String| match word.strip_suffix('-').filter(|_| !word.contains('=')) {
            Some(key) => check_label_key(key).map(|()| (key.to_owned(), None)),
            None => parse_label(word).map(|(key, value)| (key, Some(value))).map_err(|why| format!("{word}: {why}")),
        };
        let changes = changes.iter().map(parse).collect::<Result<Vec<_>, _>>().map_err(Usage)?;
        if changes.is_empty() {
            return Err(Usage("give K=V to set a label, or K- to remove one".into()).into());
        }
        let change = |resource: &mut Resource| {
            for (key, value) in &changes {
                resource.metadata.labels.remove(key);
                resource.metadata.labels.extend(value.clone().map(|value| (key.clone(), value)));
            }
        };
        let client = scope.client()?;
        let changed = edit(&client, &scope.to_write(&client, kind, name).await?, change).await?;
        Ok(print(format!("{}/{name} {}\n", kind.singular(), if changed { "labelled" } else { "unchanged" }))?)
    }
}

/// Gives a machine no more runs. Those that it has go on, and so do its tunnels, unless you give --providers.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger drain berlin-1 --wait\n  outrigger drain berlin-1 --undo")]
pub struct Drain {
    /// The machine's name.
    #[arg(value_parser = name_of(Kind::Machine))]
    machine: String,
    /// Also gives its providers no more requests here. Those that they have go on, and so does ssh.
    #[arg(long)]
    providers: bool,
    /// Returns only once the machine has no run left, and with --providers no request.
    #[arg(long)]
    wait: bool,
    /// Lets it take runs and requests again.
    #[arg(long, conflicts_with = "wait")]
    undo: bool,
}

impl Drain {
    async fn await_requests(
        &self,
        client: &outrigger_client::Client,
        machine: &outrigger_client::Reference,
    ) -> anyhow::Result<()> {
        let mut told = 0;
        loop {
            // Its providers leave its status once the edge has heard.
            let machine = client.get(machine).await?;
            anyhow::ensure!(
                machine.spec["node"]["drained"] == true,
                "the drain of machine {} was undone",
                self.machine
            );
            let node = machine.status_as::<MachineStatus>()?.node;
            if node.state != outrigger_client::kinds::SideState::Online {
                return Ok(());
            } else if node.providers.is_empty() {
                let requests = client.in_flight(&self.machine).await?;
                if requests > 0 && std::mem::replace(&mut told, requests) != requests {
                    note(format_args!("requests and connections still on machine {}: {requests}", self.machine));
                }
                if requests == 0 || !self.wait {
                    return Ok(());
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, machine) = (scope.client()?, scope.filter(Kind::Machine).named(&self.machine));
        edit(&client, &machine, |machine| {
            machine.spec["drained"] = (!self.undo).into();
            if self.providers || self.undo {
                machine.spec["node"]["drained"] = (!self.undo).into();
            }
        })
        .await?;
        if self.providers && !self.undo {
            self.await_requests(&client, &machine).await?;
        }
        let mut told = 0;
        while !self.undo
            && let runs @ 1.. = client.get(&machine).await?.status_as::<MachineStatus>()?.worker.runs
        {
            if std::mem::replace(&mut told, runs) != runs {
                note(format_args!("runs still on machine {}: {runs}", self.machine));
            }
            if !self.wait {
                break;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(print(format!("machine/{} {}\n", self.machine, if self.undo { "takes runs again" } else { "drained" }))?)
    }
}
