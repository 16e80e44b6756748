//! An OpenTofu architecture that keeps growing, with a fault in each of its applies.
//!
//! Its resources write a ledger as they are made. So does the person who approves, of what each plan has warned of.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use nix::sys::signal::Signal;
use outrigger_client::{
    Client, Kind, NewJoinToken, Reference, Resource,
    kinds::{ArchitecturePhase, ArchitectureStatus, ChangeAction},
};
use outrigger_e2e::{PATIENCE, eventually, processes_with, until};
use rand::{RngExt, seq::SliceRandom};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    work::{Pace, insist},
    world::{Site, World, daemon::signal_all},
};

const PER_APPLY: usize = 4;
const SOURCE: &str = r#"
variable "size" {}
resource "terraform_data" "r" {
  count = var.size
  input = join("", [for n in range(64) : sha256("${count.index}/${n}")])
  provisioner "local-exec" { command = "echo made ${count.index} ${self.id} >>LEDGER; sleep 0.${1 + count.index % 4}" }
}"#;

#[derive(Args)]
pub struct Applies {
    /// Every kind comes once before any comes again.
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=200))]
    faults: u32,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillAgent,
    StopAgent,
    /// The agent and all that it has started.
    PowerCut,
    FillDisk,
    Retire,
}

struct Trial {
    world: World,
    client: Client,
    own: Reference,
    ledger: PathBuf,
}

/// Each resource is made once, and is in the state, unless an approved plan has said that it may be made again.
/// Gives how often one was.
fn check(ledger: &str, state: &BTreeMap<String, String>) -> anyhow::Result<usize> {
    let (mut made, mut allowed, mut again) = (BTreeMap::new(), BTreeSet::new(), 0);
    for line in ledger.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["approved", index] => _ = allowed.insert(index),
            ["made", index, id] => {
                let (is_again, is_allowed) =
                    (made.insert(index.to_owned(), id.to_owned()).is_some(), allowed.remove(index));
                ensure!(is_allowed || !is_again, "resource {index} was made twice, and no approved plan said so");
                again += usize::from(is_again);
            }
            _ => bail!("the ledger has {line:?}"),
        }
    }
    ensure!(made == *state, "the state has {state:?}, but these were made last: {made:?}");
    Ok(again)
}

impl Trial {
    fn made(&self) -> usize {
        fs::read_to_string(&self.ledger).unwrap_or_default().matches("made").count()
    }

    async fn status(&self) -> anyhow::Result<ArchitectureStatus> {
        let found = insist(async || self.client.get(&self.own).await).await?;
        let status: ArchitectureStatus = found.status_as()?;
        Ok(if status.observed_generation == found.metadata.generation { status } else { Default::default() })
    }

    async fn grow_to(&self, size: usize) -> anyhow::Result<()> {
        let spec = json!({
            "engine": "tofu",
            "source": {"inline": SOURCE.replace("LEDGER", &self.ledger.to_string_lossy())},
            "bindings": {"size": size},
            "env": {"TF_CLI_ARGS_apply": "-parallelism=2"},
        });
        insist(async || self.client.apply(&[Resource::new(Kind::Architecture, "grows", spec.clone())]).await).await?;
        Ok(())
    }

    async fn strike(&mut self, fault: Fault, machine: &str) -> anyhow::Result<()> {
        let site = self.world.sites.iter().find(|site| site.name == machine).context("it is on no machine")?;
        let (receipts, workspaces) =
            (self.status().await?.receipts, self.world.dir.join(machine).join("architectures"));
        match fault {
            Fault::KillAgent | Fault::PowerCut => {
                let all = matches!(fault, Fault::PowerCut).then(|| processes_with(&workspaces.to_string_lossy()));
                let all = all.unwrap_or_default();
                signal_all(&all, Signal::SIGSTOP);
                site.agent.borrow_mut().kill()?;
                signal_all(&all, Signal::SIGKILL);
                site.agent.borrow_mut().start_again()
            }
            Fault::StopAgent => {
                site.agent.borrow().signal(Signal::SIGTERM);
                until("the agent has stopped", async || site.agent.borrow_mut().check().is_err()).await;
                site.agent.borrow_mut().start_again()
            }
            Fault::FillDisk => {
                site.fill_disk()?;
                until("the apply has ended", async || {
                    self.status().await.is_ok_and(|status| status.receipts > receipts)
                })
                .await;
                site.free_disk()
            }
            Fault::Retire => {
                insist(async || self.client.delete(&Reference::new(Kind::Machine, machine)).await).await?;
                let (_, token) =
                    insist(async || self.client.create_join_token(NewJoinToken::new("local")).await).await?;
                let new = Site::start(&self.world.dir, self.world.sites.len(), &token).await?;
                self.world.sites.push(new);
                Ok(())
            }
        }
    }

    /// Approves each plan that is held, until it is applied. Gives how many had a caution.
    async fn see_through(&self) -> anyhow::Result<usize> {
        let (mut decided, mut cautions) = (None, 0);
        loop {
            let status = self.status().await?;
            if status.phase == ArchitecturePhase::Applied {
                return Ok(cautions);
            }
            if let Some(plan) =
                status.pending_plan.filter(|plan| decided.as_ref() != Some(&(plan.id.clone(), status.receipts)))
            {
                let warned = plan
                    .changes
                    .iter()
                    .filter(|change| change.action == ChangeAction::Replace || !plan.caution.is_empty());
                let lines: String = warned
                    .filter_map(|change| Some(format!("approved {}\n", change.address.split(['[', ']']).nth(1)?)))
                    .collect();
                File::options().append(true).open(&self.ledger)?.write_all(lines.as_bytes())?;
                let approved = self.client.approve(&self.own, &plan.id).await.is_ok();
                cautions += usize::from(approved && !plan.caution.is_empty());
                decided = Some((plan.id, status.receipts)).filter(|_| approved);
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// The id of each resource in the state, by its index.
    async fn state(&self) -> anyhow::Result<BTreeMap<String, String>> {
        let state: Value =
            serde_json::from_slice(&insist(async || self.client.pull_state(&self.own, None).await).await?.1)?;
        let instances = state["resources"][0]["instances"].as_array().context("the state is empty")?;
        Ok(instances
            .iter()
            .map(|it| (it["index_key"].to_string(), it["attributes"]["id"].as_str().unwrap_or_default().into()))
            .collect())
    }
}

impl Applies {
    pub async fn run(&self, dir: &Path, pace: Pace) -> anyhow::Result<()> {
        let world = World::start(dir, &[]).await?;
        let (client, own) = (world.client()?, Reference::new(Kind::Architecture, "grows"));
        let (mut trial, mut dice, mut deck) =
            (Trial { world, client, own, ledger: dir.join("ledger") }, pace.dice("applies"), Vec::new());
        let mut cautions = 0;
        for round in 1..=self.faults as usize {
            if deck.is_empty() {
                deck = vec![Fault::KillAgent, Fault::StopAgent, Fault::PowerCut, Fault::FillDisk, Fault::Retire];
                deck.shuffle(&mut dice);
            }
            let (fault, after) = (deck.remove(0), trial.made() + dice.random_range(1..=PER_APPLY));
            trial.grow_to(round * PER_APPLY).await?;
            until("the apply is under way", async || trial.made() >= after).await;
            let machine =
                eventually("it has a machine", async || trial.status().await.ok().map(|status| status.machine)).await;
            trial.strike(fault, &machine).await?;
            let Ok(held) = timeout(PATIENCE, trial.see_through()).await else {
                bail!("after {fault:?} it stays {:?}", trial.status().await?)
            };
            println!(
                "seed {}: {fault:?} on {machine}, and {} plans with a caution",
                pace.seed,
                held.as_ref().unwrap_or(&0)
            );
            cautions += held?;
            check(&fs::read_to_string(&trial.ledger)?, &trial.state().await?)
                .with_context(|| format!("after {fault:?}"))?;
        }

        let (ledger, mut state) = (fs::read_to_string(&trial.ledger)?, trial.state().await?);
        let (again, last) =
            (check(&ledger, &state)?, ledger.lines().rfind(|line| line.starts_with("made")).unwrap_or_default());
        ensure!(check(&format!("{ledger}{last}\n"), &state).is_err(), "a planted double was not caught");
        state.pop_last();
        ensure!(check(&ledger, &state).is_err(), "a planted loss was not caught");
        println!(
            "No resource was made twice or forgotten unasked through {} faults. Of {}, {again} were made again with approval; {cautions} plans had a caution.",
            self.faults,
            state.len() + 1
        );
        Ok(())
    }
}
