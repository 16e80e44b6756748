//! `status`.

use clap::Args;
use outrigger_client::{ServiceState, ServiceStatus};
use serde_json::json;

use crate::{
    Exit, Scope,
    output::{Output, listing, note},
};

/// Shows each service as ready, unavailable or stopped, with its evidence. It exits 1 unless all are ready.
#[derive(Args)]
#[command(after_help = "Example:\n  outrigger status -o json")]
pub struct Status {
    #[command(flatten)]
    output: Output,
}

fn state(service: &ServiceStatus) -> &'static str {
    match service.state() {
        ServiceState::Ready => "ready",
        ServiceState::Stopped => "stopped",
        _ => "unavailable",
    }
}

fn rows(service: &ServiceStatus) -> impl Iterator<Item = [String; 3]> {
    let mut lead = [service.service.clone(), state(service).to_owned()];
    let evidence = service.evidence.iter().map(|(name, value)| format!("{name}: {value}"));
    let reason = service.evidence.is_empty().then(|| service.reason.clone());
    reason.into_iter().chain(evidence).map(move |line| {
        let [name, state] = std::mem::take(&mut lead);
        [name, state, line]
    })
}

impl Status {
    pub async fn execute(self, scope: &Scope) -> anyhow::Result<()> {
        let services = scope.client()?.status().await?;
        let data = services.iter().map(|service| json!({"name": service.service, "state": state(service), "reason": service.reason, "evidence": service.evidence}));
        self.output.print(&json!({"services": data.collect::<Vec<_>>()}), || {
            listing("services", "SERVICE STATE EVIDENCE", services.iter().flat_map(rows))
        })?;
        if services.iter().all(|service| service.state() == ServiceState::Stopped) {
            note("No service answers. `outrigger dev` starts a local stack.");
        }
        if services.iter().all(|service| service.state() == ServiceState::Ready) { Ok(()) } else { Err(Exit(1).into()) }
    }
}
