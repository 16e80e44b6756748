//! `upgrade`.

use std::collections::HashMap;

use clap::Args;
use outrigger_agent::{parse_label, parse_name};
use outrigger_client::{
    Kind, Resource,
    kinds::{OnMachine, UpgradePhase, UpgradeSpec, UpgradeStatus},
};
use outrigger_model::Duration;

use crate::{
    Exit, Scope,
    output::{Output, listing, note, print},
};

const POLL: Duration = Duration::from_millis(500);

/// Upgrades agents: one first, and then a few at a time. It stops at the first machine that goes back to its old program.
/// Jobs and daemons go on, and machines that are off upgrade when they return. It takes an owner.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  outrigger upgrade --to 0.2.0 --on role=till --max-parallel 10\n  outrigger get upgrades"
)]
pub struct Upgrade {
    /// As `release list` shows it.
    #[arg(long, value_name = "VERSION")]
    to: String,
    /// Only machines that have this label.
    #[arg(long, value_name = "K=V", value_parser = parse_label, value_delimiter = ',')]
    on: Vec<(String, String)>,
    /// Only this machine.
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    machine: Option<String>,
    /// How many machines may be upgrading at once [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_parallel: Option<u32>,
    /// How long a new program has to reconnect [default: 2m]
    #[arg(long, value_name = "D")]
    timeout: Option<Duration>,
    /// How long a machine waits for its ssh sessions to end, before it ends them [default: 15m]
    #[arg(long, value_name = "D")]
    wait_for_sessions: Option<Duration>,
    /// Prints the upgrade's name, and does not wait.
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    output: Output,
}

impl Upgrade {
    fn spec(&self, scope: &Scope) -> Result<UpgradeSpec, crate::Usage> {
        let mut spec = UpgradeSpec::to(self.to.trim().trim_start_matches('v'));
        (spec.max_parallel, spec.timeout, spec.wait_for_sessions) =
            (self.max_parallel, self.timeout, self.wait_for_sessions);
        (spec.placement.machine, spec.placement.cluster) = (self.machine.clone(), scope.cluster.clone());
        for (key, value) in &self.on {
            if spec.placement.labels.insert(key.clone(), value.clone()).is_some_and(|other| other != *value) {
                return Err(crate::Usage(format!("--on gives {key} two values, and no machine has both")));
            }
        }
        Ok(spec)
    }

    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (spec, client) = (self.spec(scope)?, scope.client()?);
        let name =
            format!("{}-{}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M"), outrigger_identity::random_hex::<2>());
        client.apply(&[Resource::new(Kind::Upgrade, &name, serde_json::json!(spec))]).await?;
        if self.detach {
            return Ok(print(format!("{name}\n"))?);
        }
        note(format_args!(
            "Upgrade {name} has begun. It goes on if you leave; `outrigger delete upgrade {name}` stops it."
        ));

        let mut told = HashMap::new();
        let (upgrade, status) = loop {
            let upgrade = match client.get(&scope.filter(Kind::Upgrade).named(&name)).await {
                Err(error) if error.is_unreachable() => None,
                found => Some(found?),
            };
            if let Some(upgrade) = upgrade {
                let status: UpgradeStatus = upgrade.status_as()?;
                for on in
                    status.machines.iter().filter(|on| ["Upgrading", "Upgraded", "RolledBack"].contains(&&*on.state))
                {
                    let news = if on.reason.contains("ssh sessions") { &on.reason } else { &on.state };
                    if told.insert(on.name.clone(), news.clone()).as_ref() != Some(news) {
                        note(format_args!("{}: {news}", on.name));
                    }
                }
                if status.phase != UpgradePhase::Running {
                    break (upgrade, status);
                }
            }
            tokio::time::sleep(POLL.get()).await;
        };
        let row = |on: &OnMachine| [&on.name, &on.state, &on.version, &on.reason].map(String::clone);
        self.output
            .print(&upgrade, || listing("machines", "MACHINE STATE VERSION REASON", status.machines.iter().map(row)))?;
        note(format_args!("{} of {} machines have this build of {}.", status.upgraded, status.desired, spec.version));
        let has_failed = status.machines.iter().any(|on| ["Refused", "TooOld"].contains(&&*on.state));
        if has_failed || status.phase == UpgradePhase::Failed {
            note(format_args!("error: {}", status.reason));
            return Err(Exit(1).into());
        }
        Ok(())
    }
}
