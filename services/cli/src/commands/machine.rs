//! `top` and `rename`.

use clap::Args;
use outrigger_agent::parse_name;
use outrigger_client::{
    Kind, Resource,
    kinds::{MachinePhase, MachineStatus},
};
use serde_json::json;

use super::selector;
use crate::{
    Scope,
    output::{Output, age, listing, print},
};

fn only_machines(text: &str) -> Result<Kind, String> {
    Some(text.parse()?).filter(|kind| *kind == Kind::Machine).ok_or_else(|| "this is only for machines".into())
}

/// Shows each machine's load, memory, fullest disk and GPUs, as it last told them.
#[derive(Args)]
#[command(after_help = "Examples:\n  outrigger top machines\n  outrigger top machines -l gpu=true -o json")]
pub struct Top {
    /// `machines`.
    #[arg(value_parser = only_machines)]
    kind: Kind,
    /// Only this one.
    #[arg(conflicts_with = "selector")]
    name: Option<String>,
    /// Only those whose labels match, as in team=web.
    #[arg(short = 'l', long, value_name = "SELECTOR", value_parser = selector)]
    selector: Option<String>,
    #[command(flatten)]
    output: Output,
}

fn share(used: u64, total: u64) -> String {
    format!("{:.1}/{:.1}Gi", used as f64 / f64::from(1 << 30), total as f64 / f64::from(1 << 30))
}

fn row(machine: &Resource) -> Vec<String> {
    let status: MachineStatus = machine.status_as().unwrap_or_default();
    let mut cells = vec![machine.metadata.name.clone(), machine.phase().into()];
    let Some((facts, usage)) = status.facts.zip(status.usage) else {
        let why = if status.phase == MachinePhase::Online { "its agent is too old to tell" } else { "never" };
        cells.extend(["-", "-", "-", "-", "-", why].map(str::to_owned));
        return cells;
    };
    let fullest = usage.disks.iter().max_by_key(|disk| disk.percent());
    let gpus = usage.gpus.iter().zip(&facts.gpus);
    let gpus: Vec<_> = gpus
        .map(|(used, gpu)| format!("{}% {}", used.percent, share(used.memory_used_bytes, gpu.memory_bytes)))
        .collect();
    cells.extend([
        format!("{}% of {}", usage.cpu_percent, facts.cpus),
        usage.load.iter().map(|load| format!("{load:.2}")).collect::<Vec<_>>().join(" "),
        share(usage.memory_used_bytes, facts.memory_bytes),
        fullest.map_or("-".into(), |disk| format!("{}% {}", disk.percent(), disk.mount)),
        if gpus.is_empty() { "-".into() } else { gpus.join(", ") },
        usage.at.map(|at| format!("{} ago", age(at))).unwrap_or_default(),
    ]);
    cells
}

impl Top {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let (client, filter) = (scope.client()?, scope.filter(self.kind));
        let mut machines = match self.name {
            Some(name) => vec![client.get(&filter.named(name)).await?],
            None => client.list(&filter.selector(self.selector.unwrap_or_default())).await?.items,
        };
        machines.retain(|machine| machine.phase() != "Revoked");
        let item = |it: &Resource| json!({"name": it.metadata.name, "phase": it.phase(), "facts": it.status["facts"], "usage": it.status["usage"]});
        self.output.print(&json!({"items": machines.iter().map(item).collect::<Vec<_>>()}), || {
            listing("machines", "NAME PHASE CPU LOAD MEMORY DISK GPUS SEEN", machines.iter().map(row))
        })
    }
}

/// Gives a machine another name. It keeps its labels and its keys, and its work goes on. It takes an owner.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger rename machine ubuntu till-4")]
pub struct Rename {
    /// `machine`.
    #[arg(value_parser = only_machines)]
    kind: Kind,
    /// Its name now.
    machine: String,
    /// Its new name.
    #[arg(value_parser = parse_name)]
    name: String,
    /// Even if jobs, daemons, providers or architectures name it. They then match no machine until they are changed. Also takes a deleted machine's name, with the secrets and providers that are placed on it.
    #[arg(long)]
    force: bool,
}

impl Rename {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        scope.client_for(self.kind, &self.machine).await?.rename_machine(&self.machine, &self.name, self.force).await?;
        Ok(print(format!("machine/{} is now machine/{}\n", self.machine, self.name))?)
    }
}
